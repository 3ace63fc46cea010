"""Design spaces are honoured on every proposal, and compared by what they allow."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_dad as dad
from pyro_dad.compatibility import require_compatible
from pyro_dad.strategy import RandomDesigns, play
from pyro_dad.tracing.trial import Trial

ONE, ENDS = torch.ones(2), torch.tensor([0.0, 1.5])


def asking(ask, design="x", prior=1.0, outcome=lambda mean: pyro.sample("y", dist.Normal(mean, 1.0)), **options):
    """A model in which `ask(past)` draws the design sites and returns one number."""

    @dad.experiment(design, options.pop("name", "y"), **options)
    def model(past):
        outcome(pyro.sample("theta", dist.Normal(0.0, prior)) * ask(past))

    return model


def choice(name, count):
    return pyro.sample(name, dist.Categorical(torch.ones(count)))


def between(name, low, high):
    return pyro.sample(name, dist.Uniform(low, high))


def times(T, gap, end=24.0):
    return asking(lambda past: between("x", past.last("x", 0.0) + gap, end - gap * (T - 1 - past.t)))


def proposals(model, T, n=200):
    """Designs by name, (rollouts, T), from the random baseline and from a policy that swings between the edges."""
    trial = Trial(model, T)
    assert not trial.looped and trial.space.to_design.obstacle is None
    policy = dad.Policy(trial, T)
    for weight in policy.parameters():
        weight.data.normal_(0, 0.3)
    runs = [play(trial, rule, trial.prior.sample(n)).designs for rule in (RandomDesigns(trial.space, T), policy)]
    return trial.designs.unpack(torch.cat(runs))


def test_a_bank_of_5000_items_asks_nothing_twice():
    difficulty = torch.linspace(-3, 3, 5000)
    model = asking(lambda past: difficulty[choice("x", 5000)], max_uses=1)
    items = proposals(model, 4, n=50)["x"]
    assert items.dtype == torch.int64 and items.min() >= 0 and items.max() < 5000
    assert (items.sort(1).values.diff(dim=1) > 0).all()
    assert Trial(model, 1).width < 10  # a look-up does not cost the table's length


def test_max_uses_can_use_up_the_list_exactly():
    items = proposals(asking(lambda past: choice("x", 3), max_uses=2), 6)["x"]
    assert (items.sort(1).values == torch.tensor([0, 0, 1, 1, 2, 2])).all()


def test_mixed_designs_with_bounds_that_follow_the_finite_one():
    tops = torch.tensor([1.0, 10.0, 100.0])

    def ask(past):
        top = tops[pyro.sample("drug", dist.Categorical(torch.tensor([0.5, 0.0, 0.5])))]
        return between("dose", top / 2, top) / top

    found = proposals(asking(ask, ["drug", "dose"]), 3)
    share = found["dose"] / tops[found["drug"]]
    assert set(found["drug"].unique().tolist()) == {0, 2} and share.min() >= 0.5 and share.max() <= 1


AMOUNTS = [5, 10, 20, 40]


@pytest.mark.parametrize(
    "constraint",
    [
        lambda sooner, later: sooner < later,
        lambda sooner, later: ~(sooner >= later),
        lambda sooner, later: (later - sooner).sign() == 1,
        lambda design: design["sooner"] < design["later"],
        lambda later, sooner: later > 0 and AMOUNTS[sooner] < AMOUNTS[later],
        lambda sooner, later: (sooner, later) in {(a, b) for b in range(4) for a in range(b)},
    ],
)
def test_a_constraint_holds_on_every_proposal(constraint):
    model = asking(lambda past: choice("sooner", 4) - choice("later", 4), ["sooner", "later"], constraint=constraint)
    found = proposals(model, 2)
    assert (found["sooner"] < found["later"]).all()
    assert len((4 * found["sooner"] + found["later"]).unique()) == 6


def test_a_bound_that_is_another_design():
    found = proposals(asking(lambda past: between("sooner", 0.0, between("later", 1.0, 9.0)), ["sooner", "later"]), 2)
    assert (found["sooner"] <= found["later"]).all()


@pytest.mark.parametrize(("T", "gap"), [(6, 1.0), (30, 0.1)])
def test_ordered_times_keep_their_gap_and_window(T, gap):
    found = proposals(times(T, gap), T)["x"]
    assert found.diff(dim=1).min() > gap - 1e-5 and found.min() >= gap and found.max() <= 24


def test_a_finite_design_that_may_not_repeat_the_last():
    model = asking(lambda past: pyro.sample("x", dist.Categorical((torch.arange(3) != past.last("x", -1)) * 1.0)))
    assert (proposals(model, 5)["x"].diff(dim=1) != 0).all()


def test_a_bound_that_follows_the_last_outcome():
    model = asking(lambda past: between("x", past.last("y", 0.0), past.last("y", 0.0) + 1).tanh())
    trial = Trial(model, 3)
    trials = play(trial, dad.Policy(trial, 3), trial.prior.sample(100))
    step = trials.designs[:, 1:] - trials.outcomes[:, :-1]
    assert step.min() >= 0 and step.max() <= 1 + 1e-5


def test_a_limit_holds_however_rarely_it_applies():
    def ask(past):
        alarm = past.last("y", 0.0) > 50
        pyro.sample("drug", dist.Categorical(torch.stack([1.0 * ~alarm, 1.0 * alarm])))
        return between("dose", 0.0, torch.where(alarm, 1e-3, 1.0))

    history = dad.History({"drug": [0], "dose": [0.5]}, {"y": [60.0]})
    found = dad.Policy(asking(ask, ["drug", "dose"]), 2)(history)
    assert found["drug"] == 1 and found["dose"] <= 1e-3


def rising(past):
    return pyro.sample("x", dist.Categorical((torch.arange(40) > past.last("x", -1)) * 1.0))


IMPOSSIBLE = {
    "too few items": (asking(lambda past: choice("x", 3), max_uses=1), "'x' has no allowed value left on trial 4"),
    "too few allowed": (
        asking(lambda past: choice("x", 9), max_uses=1, constraint=lambda x: x < 2),
        "'x' has no allowed value left on trial 3",
    ),
    "none allowed": (asking(lambda past: choice("x", 3), constraint=lambda x: x > 5), "'x' satisfies the constraint"),
    "no room reserved": (
        asking(lambda past: between("x", past.last("x", 0.0) + 0.5, 24.0)),
        r"'x' has an empty range.*T - 1 - past.t",
    ),
    "rising items": (asking(rising), "'x' has no allowed value left.*reserve room"),
    "bound past another": (
        asking(lambda past: between("b", 0.01, between("a", 0.0, 9.0)), ["a", "b"]),
        "'b' has an empty range",
    ),
    "constraint on a continuous site": (
        asking(lambda past: choice("a", 3) * between("b", 0.0, 1.0), ["a", "b"], constraint=lambda b: b < 0.5),
        "constraint takes 'b'",
    ),
    "finite after continuous": (
        asking(lambda past: pyro.sample("b", dist.Bernoulli(between("a", 0.0, 1.0))), ["a", "b"]),
        "'b' depends on a continuous",
    ),
    "gaps": (
        asking(
            lambda past: pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(ONE), dist.Uniform(ENDS, ENDS + 1)))
        ),
        "'x' has gaps",
    ),
    "too many candidates": (
        asking(lambda past: choice("a", 5000) * choice("b", 5000) / 1e7, ["a", "b"]),
        "25,000,000 possible values",
    ),
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_impossible_space_is_refused_before_training(name):
    model, message = IMPOSSIBLE[name]
    with pytest.raises(dad.ModelError, match=message):
        dad.Policy(model, 4)


def test_going_past_T_gives_a_valid_design_or_says_why_not():
    history = dad.History({"x": torch.tensor([0.5, 0.7])}, {"y": torch.zeros(2)})
    assert 0 < dad.Policy(asking(lambda past: between("x", 0.0, 1.0 + past.t)), 2)(history)["x"] < 3
    with pytest.raises(dad.ModelError, match=r"'x'.*trial 3.*past.t"):
        dad.Policy(asking(lambda past: between("x", 0.0, ONE[past.t])), 2)(history)


def drawn(fn, **options):
    return asking(lambda past: pyro.sample("x", fn).sum().float().tanh(), **options)


UNIT, ITEMS = drawn(dist.Uniform(0.0, 1.0)), drawn(dist.Categorical(torch.ones(4)))
SHIFTED = dist.TransformedDistribution(dist.Normal(0.0, 1.0), dist.transforms.AffineTransform(5.0, 2.0))
ALIKE = {
    "prior": (UNIT, drawn(dist.Uniform(0.0, 1.0), prior=3.0)),
    "likelihood": (UNIT, drawn(dist.Uniform(0.0, 1.0), outcome=lambda m: pyro.sample("y", dist.StudentT(3.0, m)))),
    "design weights": (UNIT, drawn(dist.Beta(2.0, 5.0))),
    "dtype": (UNIT, drawn(dist.Uniform(torch.zeros((), dtype=torch.float64), 1.0))),
    "item weights": (ITEMS, drawn(dist.Categorical(torch.arange(1.0, 5.0)))),
    "the whole line": (drawn(dist.Normal(0.0, 1.0)), drawn(SHIFTED)),
    "positive": (drawn(dist.LogNormal(0.0, 2.0)), drawn(dist.Exponential(1.0))),
    "simplex": (drawn(dist.Dirichlet(torch.ones(3))), drawn(dist.Dirichlet(torch.arange(1.0, 4.0)))),
    "ordered times": (times(3, 0.5), times(3, 0.5)),
    "short table": tuple(asking(lambda past: between("x", 0.0, torch.ones(3)[past.t])) for _ in range(2)),
}
UNLIKE = {
    "design name": (UNIT, asking(lambda past: between("z", 0.0, 1.0), "z")),
    "outcome name": (
        UNIT,
        drawn(dist.Uniform(0.0, 1.0), name="z", outcome=lambda m: pyro.sample("z", dist.Normal(m, 1))),
    ),
    "design shape": (UNIT, drawn(dist.Uniform(0 * ONE, ONE))),
    "outcome shape": (UNIT, drawn(dist.Uniform(0.0, 1.0), outcome=lambda m: pyro.sample("y", dist.Normal(m, ONE)))),
    "outcome kind": (UNIT, drawn(dist.Uniform(0.0, 1.0), outcome=lambda m: pyro.sample("y", dist.Poisson(m.exp())))),
    "range": (UNIT, drawn(dist.Uniform(0.0, 2.0))),
    "one element's range": (drawn(dist.Uniform(0 * ONE, ONE)), drawn(dist.Uniform(0 * ONE, torch.tensor([1.0, 0.9])))),
    "box and simplex": (drawn(dist.Uniform(0 * ONE, ONE)), drawn(dist.Dirichlet(ONE))),
    "list": (ITEMS, drawn(dist.Categorical(torch.ones(5)))),
    "max_uses": (ITEMS, drawn(dist.Categorical(torch.ones(4)), max_uses=1)),
    "constraint": (ITEMS, drawn(dist.Categorical(torch.ones(4)), constraint=lambda x: x != 2)),
    "gap": (times(3, 0.5), times(3, 1.0)),
    "third trial": tuple(asking(lambda past, k=k: between("x", 0.0, 2.0 + past.t + k * (past.t == 2))) for k in (0, 1)),
    "repeats": (
        ITEMS,
        asking(lambda past: pyro.sample("x", dist.Categorical(1.0 * (torch.arange(4) != past.last("x", 9))))),
    ),
}


@pytest.mark.parametrize("name", ALIKE)
def test_the_same_design_space_is_compatible(name):
    first, second = (Trial(model, 3) for model in ALIKE[name])
    require_compatible(first.space, second.space)
    require_compatible(second.space, first.space)
    assert play(second, RandomDesigns(first.space, 3), second.prior.sample(4)).outcomes.isfinite().all()


@pytest.mark.parametrize("name", UNLIKE)
def test_another_design_space_is_refused(name):
    spaces = [Trial(model, 3).space for model in UNLIKE[name]]
    for pair in (spaces, spaces[::-1]):
        with pytest.raises(dad.ModelError, match=r"'[xyz]'"):
            require_compatible(*pair)
