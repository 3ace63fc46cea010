import math

import pytest
import torch
from known import linear_gaussian
from test_fit import fit, interrupt_at, weights

import pyro_dad as dad
from pyro_dad.optim import Soap
from pyro_dad.restarts import Restarts
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore::pyro_dad.DesignWarning")


@pytest.fixture(scope="module")
def trial():
    return Trial(linear_gaussian(2, 1.0), 2)


def run(trial, information, steps=2000):
    """Feeds in noisy readings of `information(start, done)`. Gives each start's weights, the last, and progress."""
    torch.manual_seed(0)
    policy = dad.Policy(trial, 2, dad.networks.Recurrent(4))
    restarts, starts, progress = Restarts(policy, Soap(policy.parameters(), 0.1), math.log(257)), [weights(policy)], []
    for step, noise in enumerate((0.1 * torch.randn(steps)).tolist()):
        progress.append(restarts.progress(step / steps))
        restarts.note(step / steps, information(len(starts) - 1, step / steps) + noise)
        if not any(weights(policy).equal(start) for start in starts):
            starts.append(weights(policy))
    return starts, weights(policy), progress


@pytest.mark.parametrize("best", range(5))
def test_a_stalled_fit_ends_with_the_best_of_five_starts_on_a_whole_schedule(trial, best):
    starts, last, progress = run(trial, lambda start, done: 3 + 0.06 * (start == best))
    assert len(starts) == 5 and last.equal(starts[best])
    assert min(progress[1400:]) < 0.01 and progress[-1] > 0.99


@pytest.mark.parametrize(
    "information, steps",
    [(lambda _, done: 3 + done, 2000), (lambda *_: 5.4, 2000), (lambda *_: 3, 500), (lambda *_: math.nan, 2000)],
    ids=["still improving", "at the ceiling", "too few steps to tell", "not finite"],
)
def test_other_fits_are_left_alone(trial, information, steps):
    starts, _, progress = run(trial, information, steps)
    assert len(starts) == 1 and progress == [step / steps for step in range(steps)]


def test_a_checkpoint_between_starts_carries_on_to_the_same_weights(trial, tmp_path, monkeypatch):
    path = tmp_path / "fit.safetensors"
    monkeypatch.setattr("pyro_dad.fitting.make_plan", lambda *a: dad.plan.make_plan(*a)._replace(checks=5))
    plain = fit(trial, 2, 50)
    monkeypatch.setattr(Restarts, "_stalled", lambda self: True)
    whole = fit(trial, 2, 50)
    assert not weights(whole).equal(weights(plain)) and [check.step for check in whole.curve] == [10, 40, 50]
    interrupt_at(monkeypatch, 33)
    assert fit(trial, 2, 50, checkpoint=path).curve[-1].step == 33
    assert weights(fit(trial, 2, 50, checkpoint=path)).equal(weights(whole))
    assert fit(trial, 2, 200, checkpoint=path).curve[-1].step == 200


def test_a_users_own_network_is_never_replaced(trial, monkeypatch):
    monkeypatch.setattr(Restarts, "_stalled", lambda self: pytest.fail("considered a restart"))
    assert fit(trial, 2, 10, network=dad.networks.Recurrent(4)).curve[-1].step == 10
