import functools
import json
import logging
import math
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from deployed import NETWORKS, Gru, T, policy_for, random_trials, traced
from onnx import TensorProto, helper, numpy_helper

import pyro_dad as dad
from pyro_dad.exporting.compact import compact
from pyro_dad.exporting.convert import convert
from pyro_dad.tracing.recording import record

EXAMPLE = Path(__file__).parents[1] / "examples" / "onnx_runtime.py"
Experiment = runpy.run_path(str(EXAMPLE))["Experiment"]
pytestmark = pytest.mark.filterwarnings("ignore:The model runs in a plain loop")


@functools.cache
def exported(model, network):
    with tempfile.TemporaryDirectory() as folder:
        policy_for(model, network).export(Path(folder) / "policy.onnx")
        (file,) = Path(folder).iterdir()
        return file.read_bytes()


def both(model, network="Recurrent"):
    return dad.Run(policy_for(model, network)), Experiment(exported(model, network))


def assert_same_proposal(run, experiment):
    expected, found = run.propose(), experiment.propose()
    assert list(found) == list(expected)
    for name in expected:
        assert type(found[name]) is type(expected[name])
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)


def plain(layout, flat):
    return {name: value.tolist() for name, value in layout.unpack(flat).items()}


@pytest.mark.parametrize(
    "model, network",
    [(model, "Recurrent") for model in ("pairs", "schedule", "mixture")]
    + [("discounting", name) for name in NETWORKS]
    + [("location", "Gru")],
)
def test_onnxruntime_gives_pythons_designs_with_shown_designs_and_missed_trials(model, network):
    space, trials = traced(model).space, random_trials(model, 8)
    for number, (designs, outcomes, _, weights) in enumerate(zip(*trials)):
        run, experiment = both(model, network)
        for design, outcome, answered in zip(designs, outcomes, weights):
            assert not experiment.done
            assert_same_proposal(run, experiment)
            shown, outcome = plain(space.designs, design), plain(space.outcomes, outcome)
            if number % 2:  # these follow the policy
                shown = None
                outcome |= {"count": min(outcome["count"], 5)} if "count" in outcome else {}  # any tube holds 5
            run.record(outcome, shown) if answered else run.skip(shown)
            experiment.record(outcome if answered else None, shown)
        assert run.done and experiment.done


@pytest.mark.parametrize(
    "model, good, bad",
    [
        ("discounting", ({"y": 1}, {"now": 120, "delay": -3}), [({"y": y}, None) for y in (2, 0.5, -1, math.nan, [1])]),
        ("discounting", ({"y": 0}, {"now": 0, "delay": 0}), [({"y": 1}, {"now": x}) for x in (math.nan, math.inf)]),
        ("pairs", ({"y": 2}, {"sooner": 3}), [({"y": 3}, None), ({"y": 1.5}, None), ({"y": math.inf}, None)]),
        ("pairs", ({"y": 0}, None), [({"y": 0}, {"later": later}) for later in (99, -1, 1.5, math.nan)]),
        (
            "schedule",
            ({"count": 10, "level": 1e-9}, {"tube": 1}),
            [({"count": 6, "level": 1}, {"tube": 0}), ({"count": 1, "level": 0}, None), ({"count": 1}, None)],
        ),
        ("mixture", ({"y": 0.1}, {"heat": 50.0}), [({"y": 0.1 - 1e-12}, None), ({"y": 0.3}, {"blend": [1.0]})]),
        ("mixture", ({"y": 0.7}, {"blend": [1, 0, 0], "dose": 0}), [({"y": 0.7 + 1e-12}, None)]),
    ],
)
def test_both_forms_refuse_the_same_trials_and_change_nothing(model, good, bad):
    run, experiment = both(model)
    for _ in range(2):
        before = experiment.propose()
        for trial in bad:
            for form in (run, experiment):
                with pytest.raises(ValueError, match=r"must be|keys"):
                    form.record(*trial)
            assert experiment.propose() == before
        run.record(*good)
        experiment.record(*good)
        assert_same_proposal(run, experiment)


@pytest.mark.parametrize("model, shown", [("pairs", [None] * T), ("schedule", [{"time": 23.5}])])
def test_both_forms_refuse_to_propose_from_an_exhausted_space(model, shown):
    run, experiment = both(model)
    for design in shown:
        run.skip(design)
        experiment.record(None, design)
    run.extend()
    for form in (run, experiment):
        with pytest.raises(ValueError, match=r"no allowed|empty range"):
            form.propose()


def test_designs_stay_the_same_past_T():
    run, experiment = both("discounting")
    run.extend(T + 3)
    for t in range(T + 3):
        assert experiment.done == (t >= T)
        assert_same_proposal(run, experiment)
        run.record({"y": t % 2})
        experiment.record({"y": t % 2})


def test_the_file_describes_itself_and_says_nothing_of_where_it_was_made():
    data = exported("schedule", "Recurrent")
    model = onnx.load_from_string(data)
    onnx.checker.check_model(model, full_check=True)
    (entry,) = model.metadata_props
    about = json.loads(entry.value, parse_constant=pytest.fail)
    assert (entry.key, about["version"], about["T"]) == ("pyro_dad", 1, T)
    assert [(site["name"], site["shape"]) for site in about["designs"]] == [("tube", []), ("time", [])]
    assert about["designs"][0]["allowed"] == "a whole number from 0 up to 2"
    assert [port.name for port in model.graph.input] == ["state", "design", "outcome", "missed"]
    assert "Unsqueeze" not in {node.op_type for node in model.graph.node}  # so it was compacted
    for trace in (b".py", b"site-packages", b"eval_with_key", str(EXAMPLE.parents[1]).encode()):
        assert trace not in data


def test_a_loaded_policy_exports_quietly_and_leaves_the_process_alone(tmp_path, capfd, caplog):
    policy_for("discounting", "Static").save(tmp_path / "policy")
    random_state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dad.load(tmp_path / "policy").export(tmp_path / "policy.onnx")
    assert capfd.readouterr() == ("", "") and all(record.levelno <= logging.DEBUG for record in caplog.records)
    assert torch.equal(torch.get_rng_state(), random_state) and logging.root.manager.disable == logging.NOTSET
    assert_same_proposal(dad.Run(policy_for("discounting", "Static")), Experiment(tmp_path / "policy.onnx"))


def test_what_cannot_be_exported_is_a_model_error_and_writes_nothing(tmp_path):
    class Branching(Gru):
        def propose(self, state, t):
            return self.out(state) * (1 if t < 2 else 2)

    with pytest.raises(dad.ModelError, match=r"design 'x'.*could not be traced"):
        policy_for("branching").export(tmp_path / "policy.onnx")
    with pytest.raises(dad.ModelError, match="without branching"):
        dad.Policy(traced("location"), T, Branching()).export(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_the_example_runs_without_torch(tmp_path):
    (tmp_path / "policy.onnx").write_bytes(exported("discounting", "Recurrent"))
    for name in ("torch", "pyro", "pyro_dad", "onnx"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    (tmp_path / "example.py").write_bytes(EXAMPLE.read_bytes())
    replies = ["1", "2", "yes", "", *["0"] * (T - 2)]
    command = [sys.executable, "example.py", "policy.onnx"]
    result = subprocess.run(command, cwd=tmp_path, input="\n".join(replies), text=True, capture_output=True, check=True)
    assert result.stdout.count("'now':") == len(replies) and "'y' must be 0 or 1" in result.stdout


def test_operations_that_onnx_lacks_and_small_or_wide_constants_keep_their_values():
    def fn(x):
        return x.lgamma(), x.erf(), x.cumprod(0), (x - x + 1e-20).log(), (x * 0.1).clamp(max=0.7)

    x, names = torch.tensor([0.01, 0.5, 1, 2, 3.5, 40, 1e4], dtype=torch.float64), list("abcde")
    model = convert(record(fn, x), (x,), ["x"], names)
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(names, {"x": x.numpy()})
    for result, expected, tolerance in zip(found, fn(x), (2e-6, 1e-6, 1e-14, 1e-14, 0)):
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("seed", range(40))
def test_compacting_a_random_graph_keeps_its_results(seed):
    random = np.random.default_rng(seed)
    values, nodes, constants = {"x": random.normal(size=(2, 3, 4)).astype(np.float32)}, [], []

    def add(result, op, *inputs, **settings):
        names = [each if isinstance(each, str) else f"c{len(nodes)}_{n}" for n, each in enumerate(inputs)]
        constants.extend(numpy_helper.from_array(np.array(v), n) for n, v in zip(names, inputs) if n is not v)
        nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"], **settings))
        values[nodes[-1].output[0]] = np.asarray(result)

    while len(nodes) < 40:
        first, second = map(str, random.choice(list(values), 2))
        a, b, kind = values[first], values[second], random.integers(7)
        axis = int(random.integers(max(1, a.ndim)))
        if kind == 0 and a.ndim < 4:
            add(np.expand_dims(a, axis), "Unsqueeze", first, [axis])
        elif kind == 1:
            add(a.ravel(), "Reshape", first, [-1])
        elif kind == 2 and a.ndim > 1:
            add(a.T, "Transpose", first)
        elif kind == 3 and a.ndim:
            index = random.integers(a.shape[axis], size=[(), (2,)][random.integers(2)])
            add(a.take(index, axis), "Gather", first, index, axis=axis)
        elif kind == 4 and a.ndim and a.size < 100:
            second = second if a.shape == b.shape else first
            add(np.concatenate([a, values[second]], axis), "Concat", first, second, axis=axis)
        elif kind == 5 and a.ndim:
            add(a.max(axis), "ReduceMax", first, [axis], keepdims=0)
        elif kind == 6 and all(1 in (m, n) or m == n for m, n in zip(a.shape[::-1], b.shape[::-1])):
            add(a - b, "Sub", first, second)

    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in values.items()]
    graph = helper.make_graph(nodes, "random", ports[:1], ports[1:], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    original = model.SerializeToString()
    compact(model)
    assert model.SerializeToString() != original
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values.pop("x")})
    for result, expected in zip(found, values.values(), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
