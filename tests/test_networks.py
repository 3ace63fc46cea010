import pytest
import torch
from known import logistic

import pyro_dad as dad
from pyro_dad.belief import belief_policy
from pyro_dad.networks import Recurrent, Static, SumPool
from pyro_dad.tracing.trial import Trial


@pytest.fixture(scope="module")
def location():
    return Trial(dad.models.location_finding(), 6)


def history(*batch, t=5):
    return dad.History({"xi": torch.randn(*batch, t, 2)}, {"y": torch.randn(*batch, t)})


def test_the_pooled_network_ignores_trial_order(location):
    policy, given, order = dad.Policy(location, 6, SumPool()), history(20), torch.randperm(5)
    shuffled = dad.History({"xi": given.designs["xi"][:, order]}, {"y": given.outcomes["y"][:, order]})
    torch.testing.assert_close(policy(given)["xi"], policy(shuffled)["xi"])
    assert policy(given)["xi"].std(0).min() > 1e-3


@pytest.mark.parametrize("network", [Recurrent(), SumPool(), SumPool(32, 8, 2, 2), Static()], ids=repr)
def test_every_network_batches_and_trains_every_weight(location, network):
    policy, given = dad.Policy(location, 6, network), history(2, 3)
    one = dad.History({"xi": given.designs["xi"][1, 2]}, {"y": given.outcomes["y"][1, 2]})
    torch.testing.assert_close(policy(given)["xi"][1, 2], policy(one)["xi"])
    assert policy(history(4, t=0))["xi"].shape == (4, 2)
    assert policy(history(t=9))["xi"].isfinite().all()
    dad.SequentialPCE(6, batch=8).differentiable_loss(location, policy).backward()
    assert all(weight.grad.abs().sum() > 0 for weight in policy.network.parameters())
    assert not list(network.parameters()), "the policy must build its own copy"


def test_a_missed_outcome_is_never_read(location):
    policy, given = dad.Policy(location, 6), history()
    missed = torch.tensor([False, True, False, False, False])
    designs = [
        policy(dad.History(given.designs, {"y": given.outcomes["y"].where(~missed, y)}, missed))
        for y in (7.0, torch.nan)
    ]
    assert designs[0]["xi"].equal(designs[1]["xi"])


def test_the_belief_network_asks_the_greedy_design():
    policy = belief_policy(Trial(logistic, 4))
    x, y = torch.tensor([0.0, 1.0, 0.4]), torch.tensor([0.0, 0.0, 1.0])
    theta, grid = torch.linspace(-6, 6, 601), torch.linspace(-3, 3, 601)
    likelihood = torch.distributions.Bernoulli(logits=2 * (x[:, None] - theta)).log_prob(y[:, None]).sum(0)
    belief = (likelihood - theta**2 / 2).softmax(0)
    each = torch.distributions.Bernoulli(logits=2 * (grid[:, None] - theta))
    gain = torch.distributions.Bernoulli(each.probs @ belief).entropy() - each.entropy() @ belief
    assert float(policy(dad.History({"x": x}, {"y": y}))["x"]) == pytest.approx(float(grid[gain.argmax()]), abs=0.05)


def test_a_network_that_breaks_the_protocol_is_refused(location):
    with pytest.raises(TypeError, match="start, propose and update"):
        dad.Policy(location, 6, torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="SumPool"):
        dad.Policy(location, 6, SumPool)


def test_the_handover_trades_the_halves_of_the_state_on_one_trial():
    plain, handing = dad.networks.Recurrent(8), dad.networks.Recurrent(8, handover=True)
    for network in (plain, handing):
        network.build(dad.networks.Sizes(design=2, outcome=1, T=20))
    handing.handover_gate.data.fill_(10.0)
    plain.load_state_dict(handing.state_dict(), strict=False)
    given = tuple(torch.randn_like(part) for part in plain.start(3)), torch.randn(3, 2), torch.randn(3, 1)
    for t in torch.arange(20):
        (hidden, memory, _), found = plain.update(*given, t), handing.update(*given, t)
        expected = (hidden.roll(4, 1), memory.roll(2, 1)) if t == 9 else (hidden, memory)
        torch.testing.assert_close(found[:2], expected)
