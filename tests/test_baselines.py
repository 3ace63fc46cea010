import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import assert_brackets, linear_gaussian, linear_information, logistic
from torch.utils._pytree import tree_leaves

import pyro_dad as dad
from pyro_dad.baselines import Badapted, Fixed, Frye, Greedy, Kirby, Listed, Random, Rule
from pyro_dad.baselines.discounting import _reduce
from pyro_dad.baselines.roster import _FIXED_STEPS
from pyro_dad.baselines.search import Search
from pyro_dad.strategy import play
from pyro_dad.tracing.sites import Trials
from pyro_dad.tracing.trial import Trial


@dad.experiment(design=["low", "high", "time"], outcome="y", constraint=lambda low, high: low < high, max_uses=1)
def awkward(past):
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    low = pyro.sample("low", dist.Categorical(torch.ones(4)))
    high = pyro.sample("high", dist.Categorical(torch.ones(4)))
    last = past.last("time", 0.0)
    time = pyro.sample("time", dist.Uniform(last + 1, last + 2))
    pyro.sample("y", dist.Bernoulli(logits=(high - low) * theta - 0.2 * time))


@pytest.fixture(scope="module")
def mixed():
    return Trial(awkward, 4)


@pytest.fixture(scope="module")
def yes_no():
    return Trial(logistic, 4)


@pytest.fixture(scope="module")
def discounting():
    return Trial(dad.models.discounting(), 8)


def gains_on_grid(x, y, candidates):
    """The exact one-step information of each candidate in the logistic model."""
    theta = torch.linspace(-6, 6, 601)
    log_likelihood = dist.Bernoulli(logits=2 * (x[:, None] - theta)).log_prob(y[:, None]).sum(0)
    weights = (log_likelihood - theta**2 / 2).softmax(0)
    logits = 2 * (candidates[:, None] - theta)
    return dist.Bernoulli(logits.sigmoid() @ weights).entropy() - dist.Bernoulli(logits=logits).entropy() @ weights


def test_greedy_matches_exact_greedy_on_a_grid(yes_no):
    x, y = 1.5 * torch.randn(24, 6), torch.rand(24, 6).round()
    missed = torch.rand(24, 6) < 0.25
    chosen = Greedy(yes_no, 4)(dad.History({"x": x}, {"y": y.masked_fill(missed, math.nan)}, missed))["x"]
    shares = []
    for design, *trials, kept in zip(chosen, x, y, ~missed):
        gains = gains_on_grid(*(part[kept] for part in trials), torch.cat([design[None], torch.linspace(-5, 5, 201)]))
        shares.append(gains[0] / gains.max())
    assert min(shares) > 0.95 and sum(shares) / len(shares) > 0.99


def test_greedy_tries_every_finite_design_and_asks_none_twice():
    @dad.experiment(design="item", outcome="y", max_uses=1)
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        item = pyro.sample("item", dist.Categorical(torch.ones(60)))
        slope = 3.0 * (item == 17) + 1.5 * (item == 41) + 0.5 * (item == 3)
        pyro.sample("y", dist.Bernoulli(logits=slope * theta))

    trial = Trial(model, 3)
    assert play(trial, Greedy(trial, 3), trial.prior.sample(2)).designs[..., 0].tolist() == [[17, 41, 3]] * 2


def test_greedy_tells_close_designs_apart_by_drawn_counts():
    @dad.experiment(design="plate", outcome="y")
    def model():
        theta, plate = (
            pyro.sample("theta", dist.Normal(0.0, 1.0)),
            pyro.sample("plate", dist.Categorical(torch.ones(6))),
        )
        pyro.sample("y", dist.Poisson((20.0 + 15 * (plate == 4)) * (0.5 * theta).exp()))  # about 0.25 nats apart

    chosen = Greedy(model, 1)(dad.History({"plate": torch.zeros(32, 0)}, {"y": torch.zeros(32, 0)}))["plate"]
    assert (chosen == 4).sum() >= 29


@pytest.mark.parametrize("binary", [True, False])
def test_greedy_seeks_the_targets_alone(binary):
    def model():
        target, nuisance = pyro.sample("target", dist.Normal(0.0, 1.0)), pyro.sample("nuisance", dist.Normal(0.0, 4.0))
        mix = pyro.sample("mix", dist.Uniform(0.0, 1.0))
        mean = (1 - mix) * target + mix * nuisance
        pyro.sample("y", dist.Bernoulli(logits=2 * mean) if binary else dist.Normal(mean, 1.0))

    history = dad.History({"mix": torch.zeros(4, 1)}, {"y": torch.ones(4, 1)})
    assert Greedy(dad.experiment("mix", "y", targets="target")(model), 2)(history)["mix"].max() < 0.15
    assert Greedy(dad.experiment("mix", "y")(model), 2)(history)["mix"].min() > 0.7


def test_search_homes_in_by_orders_of_magnitude(discounting):
    space, n = discounting.space, 32
    position, peak = space.start(n), torch.randn(n, 1, 2)
    context = position.context[:, None]
    earlier = space.decode(peak + 3e-3 * torch.randn(n, 1, 2), torch.zeros(n, 1, dtype=torch.int64), context)
    trials = Trials.of(earlier, torch.zeros(n, 1, 1))
    best = Search(space, 32, 6, 8)(
        lambda designs: -(space.encode(designs, context) - peak).norm(dim=2), trials, position
    )
    assert (space.encode(best, position.context) - peak[:, 0]).norm(dim=1).median() < 5e-4


def test_greedy_states_are_values(yes_no):
    greedy = Greedy(yes_no, 4)
    state = greedy.start(3)
    for _ in range(3):
        state = greedy.update(state, greedy.propose(state), torch.ones(3, 1))
    before = [leaf.clone() for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    design = greedy.propose(state)
    greedy.propose(greedy.update(state, design - 6, torch.ones(3, 1)))
    assert all(map(torch.equal, before, filter(torch.is_tensor, tree_leaves(state))))
    assert greedy.propose(state).equal(design)


@pytest.mark.parametrize("kind", [Greedy, Badapted, Frye, Kirby])
def test_a_live_run_can_skip_and_undo(discounting, kind):
    run = dad.Run(kind(discounting, 8))
    run.propose()
    run.skip()
    asked = run.propose()
    run.record({"y": 1})
    assert run.propose() != asked
    run.undo()
    assert run.propose() == asked


def test_greedy_runs_a_model_that_cannot_be_batched():
    @dad.experiment(design="x", outcome="y")
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Categorical(torch.ones(3)))
        pyro.sample("y", dist.Bernoulli(0.95 if theta > 0 and x == 1 else 0.05))

    with pytest.warns(dad.DesignWarning, match="plain loop"):
        greedy = Greedy(model, 2)
    assert greedy(dad.History({"x": [0, 2]}, {"y": [0.0, 0.0]}))["x"] == 1


@pytest.mark.parametrize("make", [Random, Greedy, lambda *job: Fixed(*job, steps=2, progress=False)])
def test_proposals_stay_in_an_awkward_space_even_past_T(mixed, make):
    strategy, asked = make(mixed, 4), []
    state = strategy.start(5)
    for t in range(6):
        asked.append(strategy.propose(state))
        state = strategy.update(state, asked[-1], torch.ones(5, 1), torch.arange(5) != t)
    low, high, time = torch.stack(asked, 1).unbind(2)
    assert (low < high).all()
    assert (4 * low + high).sort(1).values.diff().min() > 0
    gaps = time.diff(prepend=torch.zeros(5, 1))
    assert gaps.min() > 1 - 1e-4 and gaps.max() < 2 + 1e-4
    with pytest.raises(dad.ModelError, match="no allowed value left on trial 7"):
        strategy.propose(state)


@pytest.mark.parametrize("kind", [Random, Greedy])
def test_too_few_designs_are_refused_at_the_start(kind):
    with pytest.raises(dad.ModelError, match="no allowed value left"):
        kind(awkward, 7)


def test_fixed_finds_the_optimal_static_design():
    trial = Trial(linear_gaussian(2, 1.0), 2)
    fixed = Fixed(trial, 2, steps=_FIXED_STEPS, seed=0, progress=False)
    designs = play(trial, fixed, trial.prior.sample(2)).designs
    assert designs[0].equal(designs[1])
    assert linear_information(designs[0], 1.0) > 0.95 * math.log(3)  # two corners at right angles


def test_a_list_gives_its_closed_form():
    trial, designs = Trial(linear_gaussian(2, 1.0), 2), [[1.0, -1.0], [0.5, 1.0]]
    estimate = dad.evaluate(trial, Listed(trial, 2, designs), rollouts=2048, L=1024, seed=0)
    assert_brackets(estimate, linear_information(torch.tensor(designs), 1.0))


def test_a_list_takes_rows_or_columns_and_starts_again(yes_no):
    history = dad.History({"x": torch.zeros(5)}, {"y": torch.zeros(5)})
    for designs in ([1, 2, 3, 4], torch.arange(1, 5), {"x": [1, 2, 3, 4]}, [{"x": x} for x in (1, 2, 3, 4)]):
        assert Listed(yes_no, 4, designs)(history) == {"x": 2}


@pytest.mark.parametrize(
    "last, message",
    [
        ({"now": 100.5, "delay": 1}, "Trial 8 asks .* 'now' is outside"),
        ({"now": 50, "delay": -1}, "'delay' is outside"),
        ({"now": math.nan, "delay": 1}, "finite number"),
        ({"now": 50}, "keys"),
        ({"now": [1, 2], "delay": 1}, "shape"),
        ({"now": "ten", "delay": 1}, "must be numbers"),
    ],
)
def test_a_bad_list_is_refused_when_made(discounting, last, message):
    edges = [{"now": 0, "delay": 1e6}, {"now": 100, "delay": 1e-6}] * 4
    Listed(discounting, 8, edges)
    with pytest.raises(ValueError, match="7 designs"):
        Listed(discounting, 8, edges[:7])
    with pytest.raises(ValueError, match=message):
        Listed(discounting, 8, [*edges[:7], last])


@pytest.mark.parametrize(
    "design, message",
    [((2, 1, 3.0), "ruled out"), ((0, 1, 3.0), "ruled out"), ((0, 2, 2.0), "outside"), ((0, 2.5, 3.0), "whole number")],
)
def test_a_function_may_not_leave_the_space(mixed, design, message):
    history = dad.History({"low": [0], "high": [1], "time": [1.5]}, {"y": [1.0]})
    assert Rule(mixed, 4, lambda _: {"low": 0, "high": 2, "time": 3.5})(history)["time"] == 3.5
    with pytest.raises(ValueError, match=message):
        Rule(mixed, 4, lambda _: dict(zip(("low", "high", "time"), design)))(history)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_sees_the_history(yes_no, batched):
    def rule(history):
        return history.outcomes["y"].nansum(-1) + 10 * history.missed.sum(-1) + history.designs["x"].sum(-1)

    history = dad.History({"x": [[0.25, 0.25], [0.0, 0.0]]}, {"y": torch.ones(2, 2)}, [[False, False], [True, False]])
    assert Rule(yes_no, 4, rule, batched=batched)(history)["x"].tolist() == [2.5, 11]


def test_kirby_keeps_each_indifference_rate(discounting):
    now, delay = play(discounting, Kirby(discounting, 8), discounting.prior.sample(1)).designs[0, 3]
    assert (100 / now - 1) / delay == pytest.approx((30 / 11 - 1) / 7)


def test_frye_bisects_each_delay_and_repeats_a_missed_question(discounting):
    frye, asked = Frye(discounting, 8, delays=(7, 30), each=3), []
    state = frye.start(1)
    for answer in (1, None, 0, 0, 0, 1, 1, 1):
        asked.append(frye.propose(state))
        state = frye.update(state, asked[-1], torch.tensor([[answer or 0.0]]), torch.tensor([answer is not None]))
    expected = [[50, 7], [75, 7], [75, 7], [62.5, 7], [50, 30], [25, 30], [37.5, 30], [50, 7]]
    assert torch.cat(asked).tolist() == expected


def test_badapted_reduction_matches_a_plain_loop():
    doubt = 0.5 * torch.rand(5, 1000) ** torch.tensor([1, 4, 7, 40, 2000])[:, None]
    for row, index, kept in zip(doubt, *_reduce(doubt)):
        threshold = 0.05 * 1.05
        while (row >= threshold).sum() > 200 and threshold < 0.25:
            threshold *= 1.05
        wanted = (row >= threshold).nonzero()[:, 0] if (row >= threshold).sum() > 10 else row.topk(10).indices
        assert set(index[kept].tolist()) <= set(wanted.tolist()) and kept.sum() == min(200, len(wanted))


def test_badapted_keeps_to_its_grid_and_beats_kirby(discounting):
    badapted = Badapted(discounting, 8)
    now = play(discounting, badapted, discounting.prior.sample(4)).designs[..., 0]
    assert torch.allclose(now, now.round()) and now.min() >= 5 and now.max() <= 95
    ours, theirs = (
        dad.evaluate(discounting, policy, rollouts=48, L=2048, bounds="contrastive", seed=0)
        for policy in (badapted, Kirby(discounting, 8))
    )
    assert ours.lower - theirs.upper > 3 * math.hypot(ours.lower_se, theirs.upper_se)


@pytest.mark.parametrize("kind", [Kirby, Frye, Badapted])
def test_discounting_baselines_name_the_sites_they_need(yes_no, kind):
    with pytest.raises(dad.ModelError, match="'now' and 'delay'"):
        kind(yes_no, 4)
