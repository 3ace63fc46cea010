import csv
import io
import math

import pytest
import torch
from known import assert_brackets, linear_gaussian, linear_information, logistic

import pyro_dad as dad
from pyro_dad.baselines import Listed, roster
from pyro_dad.tracing.trial import Trial

HOSTILE = "_<b>$x^$</b>"
STRENGTHS = {"dad": 0.75, HOSTILE: 0.5, "strong": 1.0}


@pytest.fixture(scope="module")
def trial():
    return Trial(linear_gaussian(1, 0.5), 4)


@pytest.fixture(scope="module")
def policy(trial):
    return Listed(trial, 4, [[0.75]] * 4)


@pytest.fixture(scope="module")
def result(trial, policy):
    baselines = {HOSTILE: [[0.5]] * 4, "strong": lambda history: [1.0], "chance": "random"}
    return dad.compare(trial, policy, baselines, rollouts={"strong": 1024}, seed=0, progress=False)


def information(strength, trials):
    return linear_information(torch.full((trials, 1), strength), 0.5)


def test_each_entry_brackets_its_closed_form(result):
    assert list(result) == [*STRENGTHS, "chance"]
    assert (result["dad"].rollouts, result["strong"].rollouts) == (2048, 1024)
    for label, strength in STRENGTHS.items():
        assert_brackets(result[label], information(strength, 4))


def test_methods_meet_the_same_latents(result):
    for label, strength in STRENGTHS.items():
        noise = torch.stack(
            [result.history(label, i).outcomes["y"] - strength * result.latents(i)["theta"] for i in range(64)]
        )
        assert noise.std() == pytest.approx(0.5, abs=4 * 0.5 / math.sqrt(2 * noise.numel()))


def test_information_by_trial_and_trials_saved(result):
    curve = result.by_trial()
    assert curve[4] == pytest.approx(result["dad"].lower)
    assert curve == pytest.approx({t: information(0.75, t) for t in range(5)}, abs=0.15)
    # The information depends on trials × strength², so a design of strength s needs 4 (weaker / s)² trials.
    saved = result.trials_saved()
    assert saved[HOSTILE] == pytest.approx(4 - 4 * (0.5 / 0.75) ** 2, abs=0.5)
    assert saved["strong"] == pytest.approx(4 * 0.75**2 - 4, abs=0.5)


def test_table_rows_and_html(result):
    assert f"{result['dad'].lower:.3f} ± {result['dad'].lower_se:.3f}" in str(result).splitlines()[1]
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    rows = result.rows()
    csv.DictWriter(text := io.StringIO(), rows[0]).writerows(rows)
    assert text.getvalue().startswith(f"dad,{result['dad'].lower},")
    assert all(row["deployment_seconds"] > 0 == row["training_seconds"] for row in rows)


def test_a_seed_repeats_and_leaves_the_random_stream(trial, policy):
    before = torch.get_rng_state()
    first, second = (
        dad.compare(trial, policy, names, rollouts=16, seed=1, progress=False)
        for names in (["random"], {"other": "random", "random": "random"})
    )
    assert first["random"].lower == second["random"].lower
    assert torch.get_rng_state().equal(before)


def test_an_unavailable_default_leaves_the_table(trial, policy, monkeypatch):
    def refuse(*job, **options):
        raise dad.ModelError("Site 'theta' will not do.")

    for name in ("fixed", "variational", "greedy"):
        monkeypatch.setitem(roster._NAMED, name, refuse)
    result = dad.compare(trial, policy, rollouts=8, progress=False)
    assert list(result) == ["dad", "random"]
    assert "greedy is unavailable: ModelError: Site 'theta'" in str(result)
    with pytest.raises(dad.ModelError):
        dad.compare(trial, policy, ["greedy"], progress=False)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"baselines": ["best"]}, "no baseline called"),
        ({"baselines": [[0.5]] * 4}, "in a dict"),
        ({"baselines": {"dad": "random"}}, "label"),
        ({"baselines": {"ours": 3}}, "must be a name"),
        ({"baselines": {"ours": [[2.0]] * 4}}, "outside the range"),
        ({"rollouts": 1}, "at least 2"),
        ({"rollouts": {"kirby": 8}}, "rollouts names 'kirby'"),
    ],
)
def test_bad_arguments(trial, policy, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dad.compare(trial, policy, **options)


def test_plots_draw_the_results(result):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = result.plot()
    figure.savefig(io.BytesIO())
    information, designs = figure.axes
    assert list(information.lines[0].get_ydata()) == list(result.by_trial().values())
    assert len(information.get_legend().get_texts()) == len(result)
    assert list(designs.lines[0].get_ydata()) == [0.75] * 4
    pyplot.close(figure)
    with pytest.raises(ValueError, match="training curve"):
        result.plot("training")


def test_the_default_comparison(monkeypatch):
    monkeypatch.setattr(roster, "_FIXED_STEPS", 10)
    trial = Trial(logistic, 2)
    result = dad.compare(trial, dad.Policy(trial, 2), rollouts=8, seed=0, progress=False)
    assert list(result) == ["dad", "random", "fixed", "variational", "greedy"]
    assert result["fixed"].training_seconds > 0
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = result.plot("training")
    assert list(figure.axes[0].lines[0].get_ydata()) == [check.information for check in result.policies["fixed"].curve]
    pyplot.close(figure)
