import dataclasses
import json
import os
import pickle
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch
from deployed import MODELS, NETWORKS, Gru, T, branching, policy_for, random_trials, schedule, traced
from torch import distributions as td

import pyro_dad as dad
from pyro_dad import storage
from pyro_dad.graph_data import from_data, to_data
from pyro_dad.policy import Check
from pyro_dad.tracing.graphs import trace

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:The model runs in a plain loop")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.safetensors"


def assert_same_proposals(policy, loaded, model):
    trials = random_trials(model, 8)
    for t in range(T):
        assert torch.equal(*(each.propose(each.replay(trials.first(t))) for each in (policy, loaded)))


def rewrite(path, change):
    """Edits a file's header in place, with its settings parsed."""
    with safetensors.safe_open(path, "pt") as file:
        header, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    header["settings"] = json.loads(header["settings"])
    change(header)
    safetensors.torch.save_file(tensors, path, header | {"settings": json.dumps(header["settings"])})


@pytest.mark.parametrize(
    "model, network",
    [(model, "Recurrent") for model in MODELS if model not in ("branching", "discounting")]
    + [("discounting", name) for name in NETWORKS],
)
def test_a_loaded_policy_proposes_exactly_as_the_original_without_the_model(model, network, path):
    policy = policy_for(model, network)
    policy.save(path)
    random_state = torch.get_rng_state()
    loaded = dad.load(path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_proposals(policy, loaded, model)
    loaded.save(path)
    assert_same_proposals(policy, dad.load(path, model=traced(model)), model)


def test_a_loaded_policy_keeps_its_constraints_and_supports(path):
    policy_for("pairs").save(path)
    run = dad.Run(dad.load(path))
    with pytest.raises(ValueError, match="'y'"):
        run.record({"y": 3})
    asked = []
    while not run.done:
        asked.append(tuple(run.propose().values()))
        run.record({"y": 1})
    assert sorted(asked) == [(sooner, later) for sooner in range(4) for later in range(sooner + 1, 4)]


def test_evaluate_gives_a_loaded_policy_the_same_estimate(path):
    policy = policy_for("discounting")
    policy.save(path)
    options = {"rollouts": 32, "L": 32, "bounds": "contrastive", "seed": 0}
    assert dad.evaluate(traced("discounting"), dad.load(path), **options) == dad.evaluate(
        traced("discounting"), policy, **options
    )


def test_settings_are_versioned_strict_json_and_training_records_survive(path, monkeypatch):
    policy = dad.Policy(traced("location"), T, dad.networks.SumPool(hidden=8))
    policy.gradient, policy.training_seconds = "pathwise", 1.5
    policy.curve = [Check(0, 0.1, 1.0, float("inf")), Check(10, 1.2, 2.5, 0.25)]
    policy.save(path)
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])["__metadata__"]
    settings = json.loads(header["settings"], parse_constant=pytest.fail)
    assert (header["format"], header["version"], settings["T"]) == ("pyro_dad.policy", "1", T)
    assert (settings["network"]["class"], settings["network"]["settings"]["hidden"]) == ("SumPool", 8)
    assert [(site["name"], site["shape"]) for site in settings["space"]["designs"]] == [("xi", [2])]
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.delattr(module, name)
    loaded = dad.load(path)
    assert (loaded.T, loaded.gradient, loaded.training_seconds, loaded.curve) == (T, "pathwise", 1.5, policy.curve)


def test_the_version_1_file_still_gives_its_proposals():
    policy = dad.load(FIXTURES / "version1.safetensors")
    run = dad.Run(policy)
    for trial in json.loads((FIXTURES / "version1.json").read_text()):
        assert run.propose() == pytest.approx(trial["design"], rel=1e-4)
        run.record(trial["outcome"])
    assert run.done


def test_extra_data_shares_the_file_and_does_not_reach_the_policy(path):
    policy = policy_for("location")
    storage.save(policy, path, extra=({"network.clock": torch.eye(3).T}, {"step": 7}))
    tensors, settings = storage.load_extra(path)
    assert settings == {"step": 7} and list(tensors) == ["network.clock"]
    assert torch.equal(tensors["network.clock"], torch.eye(3))
    assert_same_proposals(policy, dad.load(path), "location")
    policy.save(path)
    assert storage.load_extra(path) == ({}, {})


def test_a_users_network_must_be_given_and_must_match(path):
    policy = policy_for("discounting", "Gru")
    policy.save(path)
    for wrong in (None, Gru(gain=2.0), dad.networks.Recurrent()):
        with pytest.raises(ValueError, match=r"Gru with the settings \{'gain': 1.0\}"):
            dad.load(path, network=wrong)
    assert_same_proposals(policy, dad.load(path, network=Gru()), "discounting")


def test_a_users_network_is_not_taken_for_the_built_in_one_of_its_name(path):
    class SumPool(dad.networks.SumPool):
        def propose(self, state, t):
            return -super().propose(state, t)

    dad.Policy(traced("location"), T, SumPool(hidden=4)).save(path)
    with pytest.raises(ValueError, match="network="):
        dad.load(path)


def test_bounds_that_cannot_be_traced_need_the_same_model(path):
    policy = policy_for("branching")
    policy.save(path)
    assert b"deployed.py" not in path.read_bytes()
    with pytest.raises(dad.ModelError, match=r"'x'.*model="):
        dad.load(path)
    assert_same_proposals(policy, dad.load(path, model=traced("branching")), "branching")
    with pytest.raises(dad.ModelError, match="'x'"):
        dad.load(path, model=branching(step=1.5))


def test_an_unlisted_operation_needs_the_model(path):
    policy = policy_for("location")
    unlisted = trace(lambda design, context: design + 0 * torch.i0(design), torch.ones(2, 2), torch.ones(2, 5))
    space = dataclasses.replace(policy.space, to_coordinates=unlisted)
    changed = dad.Policy.blank(space, T, dad.networks.Static())
    changed.save(path)
    with pytest.raises(dad.ModelError, match="model="):
        dad.load(path)
    assert_same_proposals(changed, dad.load(path, model=traced("location")), "location")


def test_a_model_with_other_sites_shapes_or_supports_is_refused(path):
    policy_for("location").save(path)
    with pytest.raises(dad.ModelError, match=r"'xi'.*'now'"):
        dad.load(path, model=traced("discounting"))
    with pytest.raises(dad.ModelError, match=r"'xi'.*\(2,\).*\(3,\)"):
        dad.load(path, model=dad.models.location_finding(dim=3))
    policy_for("schedule").save(path)
    with pytest.raises(dad.ModelError, match="'time'"):
        dad.load(path, model=schedule(gap=2.0))


def test_truncated_foreign_and_newer_files_are_refused(path):
    policy_for("location").save(path)
    data = path.read_bytes()
    rewrite(path, lambda header: header.update(version="2"))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        dad.load(path)
    for bad in (b"", data[:5], data[:200], data[:-1], b"trial,y\n1,0\n" * 9, pickle.dumps({"T": 3})):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="truncated, or is not a file from"):
            dad.load(path)
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not one from"):
        dad.load(path)
    with pytest.raises(FileNotFoundError):
        dad.load(path.with_name("absent"))


@pytest.mark.parametrize(
    "step",
    [
        {"op": "builtins.print", "args": []},
        {"op": "aten.from_file.default", "args": []},
        {"op": "aten.add_.Tensor", "args": [{"value": 0}, 1]},
        {"op": "aten.add.Tensor", "args": [{"value": 0}, "some text"]},
        {"op": "aten.add.Tensor", "args": [{"value": 0}, 1], "kwargs": {"some_text": 1}},
        {"op": "aten.add.Tensor", "args": [{"value": "some text"}, 1]},
        {"op": "aten.add.Tensor", "args": [{"value": 10**6}, 1]},
        {"op": "getitem", "args": [{"value": 0}, "__class__"]},
    ],
)
def test_a_graph_with_anything_off_the_list_is_refused(step, path):
    policy_for("discounting").save(path)
    rewrite(path, lambda header: header["settings"]["space"]["graphs"]["admits"]["steps"].append(step))
    with pytest.raises(ValueError, match="damaged"):
        dad.load(path)


@pytest.mark.parametrize("name", ["torch", "Sizes", "__builtins__", "os.system"])
def test_only_a_built_in_network_can_be_named(name, path):
    policy_for("location").save(path)
    rewrite(path, lambda header: header["settings"]["network"].update({"class": name}))
    with pytest.raises(ValueError, match="damaged"):
        dad.load(path)


def test_a_failed_save_leaves_the_old_file_and_a_good_one_keeps_its_permissions(path, monkeypatch):
    path.write_bytes(b"old")
    path.chmod(0o600)
    mode = path.stat().st_mode

    def full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        policy_for("location").save(path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]
    policy_for("location").save(path)
    assert dad.load(path).T == T and path.stat().st_mode == mode


@pytest.mark.parametrize(
    "fn",
    [
        td.StickBreakingTransform(),
        lambda x: td.SoftplusTransform().inv(td.TanhTransform()(x).exp()),
        lambda x: td.CumulativeDistributionTransform(td.Normal(0.0, 2.0)).inv(x.sigmoid()),
        lambda x: td.CorrCholeskyTransform()(x).flatten(),
        lambda x: td.constraints.simplex.check(x.softmax(0))[None] + x.sort().values.cumsum(0).flip(0),
        lambda x: td.Binomial(9, logits=x).log_prob(x.abs().round()) + td.Poisson(x.exp()).log_prob(x.abs().floor()),
        lambda x: td.NegativeBinomial(3, logits=x).log_prob(x.abs().round()),
        lambda x: torch.tensor([1.0, 2.0, 4.0])[x.argmax()] * x.div(0.3, rounding_mode="floor").clamp(max=torch.inf),
        lambda x: torch.bucketize(x, torch.tensor([-1.0, 1.0])) + x @ torch.eye(3).flip(0) + x.norm() + x.max(0).values,
    ],
)
def test_ordinary_transforms_and_supports_are_saved_as_data(fn):
    x = torch.randn(5, 3)
    function = trace(fn, x)
    data, constants = to_data(function)
    assert torch.equal(from_data(json.loads(json.dumps(data, allow_nan=False)), constants)(x), function(x))
