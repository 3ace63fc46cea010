"""`compare`: a policy beside what one would otherwise do, on the same prior, trials and latent draws."""

import html
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy
import torch
from tqdm.auto import tqdm

from . import team
from .baselines.roster import DEFAULTS, affordable_rollouts, build, roster
from .devices import Device, require_device
from .errors import DesignWarning, require_count
from .evaluation import Estimate, choose_effort, default_rollouts, measure, simulate, with_enough_moves
from .flattening import unflatten
from .history import History
from .methods.bounds import Bounds, Effort
from .process import flushed_denormals, fresh_seed, seeded
from .strategy import Strategy
from .tracing.sites import Trials
from .tracing.trial import Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SECONDS_TO_SCORE = 30.0  # for each policy, as `Trial.cost` predicts it
_SECONDS_TO_TIME = 2.0
_CURVE_ROLLOUTS, _CURVE_POINTS = 256, 10


@dataclass(frozen=True)
class Entry(Estimate):
    """An estimate, with the seconds spent before the first experiment, and between the trials of each one."""

    training_seconds: float
    deployment_seconds: float
    deployment_extrapolated: bool  # whether only the first trials were timed


@dataclass
class _Played:
    """Some of the rollouts behind an entry."""

    trial: Trial
    truth: torch.Tensor
    trials: Trials
    effort: Effort
    lower: float
    seed: int

    @cached_property
    def curve(self) -> dict[int, float]:
        """The lower bound after a few numbers of trials. The whole history, known better, is a control variate."""
        trial, judge, T = self.trial, Bounds(self.trial), self.trial.T
        counts = torch.linspace(0, T, min(T, _CURVE_POINTS) + 1).round().long().tolist()
        groups = torch.arange(len(self.truth)).split(32)
        trial.switch.on = len(counts) * len(self.truth) * self.effort.terms(T) * trial.cost > 3e8

        def after(count: int) -> torch.Tensor:
            trials = self.trials._replace(weights=self.trials.weights * (torch.arange(T) < count))
            with seeded(self.seed), flushed_denormals():
                return torch.cat([judge(self.truth[rows], trials.rows(rows), self.effort)[0] for rows in groups])

        values = torch.stack([after(count) for count in counts[1:]])
        trial.switch.on = False
        spread = values - values.mean(1, keepdim=True)
        slopes = (spread @ spread[-1] / spread[-1].square().sum()).nan_to_num(0.0)
        means = values.mean(1) + slopes * (self.lower - values[-1].mean())
        return dict(zip(counts, [0.0, *means.tolist()]))


class Comparison(Mapping[str, Entry]):
    """Maps "dad" and each baseline's label to its `Entry`. It prints as a table.

    Attributes:
        policies: Each policy by label, ready for `evaluate` or a live run.
        unavailable: Why each default baseline that is missing could not treat the model.
    """

    def __init__(self, T: int) -> None:
        self.T = T
        self.policies: dict[str, Strategy] = {}
        self.unavailable: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}
        self._played: dict[str, _Played] = {}

    def __getitem__(self, label: str) -> Entry:
        if label in self.unavailable:
            raise KeyError(f"{label} is unavailable: {self.unavailable[label]}")
        return self._entries[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def rows(self) -> list[dict[str, Any]]:
        """One dict of plain values for each method, as `pandas.DataFrame` and `csv.DictWriter` take them."""
        return [{"method": label, **asdict(entry)} for label, entry in self.items()]

    def by_trial(self, label: str = "dad") -> dict[int, float]:
        """The lower bound after each number of trials, or after ten of them. It is worked out on first use."""
        return dict(self._played[label].curve)

    def trials_saved(self) -> dict[str, float]:
        """How many trials early the policy reaches each baseline's total. Negative if the baseline is the early one."""

        def spare(label: str, level: float) -> float:
            counts, values = zip(*self.by_trial(label).items())
            return self.T - float(numpy.interp(level, numpy.maximum.accumulate(values), counts))

        ours = self["dad"].lower
        return {
            label: spare("dad", entry.lower) if entry.lower <= ours else -spare(label, ours)
            for label, entry in self.items()
            if label != "dad"
        }

    def history(self, label: str = "dad", rollout: int = 0) -> History:
        """One simulated experiment. Each `rollout` number has the same latents under every method."""
        played = self._played[label]
        return unflatten(Trials(*(field[rollout] for field in played.trials)), played.trial.space)

    def latents(self, rollout: int = 0) -> dict[str, torch.Tensor]:
        """The latents behind that rollout."""
        played = self._played["dad"]
        return played.trial.prior.values(played.truth[rollout])

    def plot(self, kind: str = "all") -> "Figure":
        """Draws "information" against trial number, the "designs" of one rollout, the "training" curve, or "all"."""
        from .plots import plot

        return plot(self, kind)

    def _cells(self) -> list[list[str]]:
        cells = [["method", "lower bound", "upper bound", "rollouts", "training", "per experiment"]]
        for label, e in self.items():
            bounds = f"{e.lower:.3f} ± {e.lower_se:.3f}", f"{e.upper:.3f} ± {e.upper_se:.3f}"
            deployment = "~" * e.deployment_extrapolated + _duration(e.deployment_seconds)
            cells.append([label, *bounds, f"{e.rollouts:,}", _duration(e.training_seconds), deployment])
        return cells

    def _notes(self) -> list[str]:
        notes = [f"Expected information in nats, ± one standard error, after T={self.T} trials."]
        if any(entry.deployment_extrapolated for entry in self.values()):
            notes.append("~ Extrapolated from the first trials.")
        if wide := [label for label, entry in self.items() if entry.wide]:
            notes.append(f"The bounds are far apart for {', '.join(wide)}. Try dad.evaluate with a larger L.")
        return notes + [f"{label} is unavailable: {reason}" for label, reason in self.unavailable.items()]

    def __repr__(self) -> str:
        cells = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells))
        lines = ["  ".join([label.ljust(first), *map(str.rjust, rest, widths)]) for label, *rest in cells]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        head, *body = self._cells()
        rows = "".join(f"<tr>{tagged('td', row)}</tr>" for row in body)
        table = f"<table><thead><tr>{tagged('th', head)}</tr></thead><tbody>{rows}</tbody></table>"
        return table + tagged("p", self._notes())


def compare(
    model: Any,
    policy: Strategy,
    baselines: Iterable[str] | Mapping[str, Any] | None = None,
    *,
    rollouts: int | Mapping[str, int] | None = None,
    seed: int | None = None,
    device: Device = None,
    progress: bool = True,
) -> Comparison:
    """Evaluates `policy`, labelled "dad", and some baselines, with the same T, prior and latent draws.

    Args:
        baselines: Names from "random", "fixed", "variational", "greedy", "seqbed", "kirby", "frye" and "badapted". Or
            a dict from labels to names, policies, lists of designs or functions of the `History`. By default the first
            four run, and one that cannot treat the model is listed as unavailable.
        rollouts: The number of simulated experiments, for all methods or by label. By default slow ones get fewer.
        seed: Makes all but the times repeatable.
        device: "cuda" trains Fixed and scores all histories on a GPU. Every method chooses its designs on the CPU.
    """
    if not isinstance(policy, Strategy):
        raise TypeError(f"Expected a policy from dad.fit, dad.load or dad.baselines, not {policy!r}.")
    wanted = {"dad": policy, **roster(DEFAULTS if baselines is None else baselines)}
    asked = rollouts if isinstance(rollouts, Mapping) else {} if rollouts is None else dict.fromkeys(wanted, rollouts)
    counts = {label: require_count("rollouts", count, least=2) for label, count in asked.items()}
    for label in counts.keys() - wanted.keys():
        raise ValueError(f"rollouts names {label!r}, but the methods are {list(wanted)}.")
    with seeded(seed):
        latent_seed, training_seed, scoring_seed = team.agree([fresh_seed() for _ in range(3)])
    place, trial, result = require_device(device), Trial.of(model, policy.T), Comparison(policy.T)
    judge = Bounds(trial, place)

    def prepare(label: str) -> None:
        with seeded(training_seed), warnings.catch_warnings():
            warnings.simplefilter("ignore", DesignWarning)  # advice on training a baseline, which the table outdoes
            result.policies[label] = build(trial, wanted[label], place, progress)

    def enter(label: str) -> None:
        if label not in result.policies:
            prepare(label)
        with seeded(scoring_seed), flushed_denormals(), torch.no_grad():
            found = _assess(judge, result.policies[label], counts.get(label), latent_seed, progress)
        result._entries[label], result._played[label] = found

    # A mistake in the user's own list shows before any long job starts.
    for label, given in wanted.items():
        if label == "dad" or (baselines is not None and not (isinstance(given, str) and given == "fixed")):
            prepare(label)
    with tqdm(wanted, unit="method", disable=not progress, leave=False) as bar:
        for label in bar:
            bar.set_description(f"compare: {label}")
            try:
                enter(label)
            except Exception as error:
                if label == "dad" or baselines is not None:
                    raise
                result.policies.pop(label, None)
                result.unavailable[label] = f"{type(error).__name__}: {error}"
            finally:
                trial.switch.on = False
    return result


def _assess(
    judge: Bounds, strategy: Strategy, rollouts: int | None, seed: int, progress: bool
) -> tuple[Entry, _Played]:
    trial = judge.trial
    trial.switch.on = False
    seconds, extrapolated = time_deployment(trial, strategy)
    count = rollouts or affordable_rollouts(trial, strategy, 64 if trial.looped else 2048)
    batches = simulate(trial, strategy, count, seed)
    truth, trials = next(batches)
    # A slow baseline has no rollouts to spare for a pilot. Any effort gives valid bounds, so it uses its first ones.
    pilot = truth[:64], trials.rows(slice(64))
    least = choose_effort(judge, *pilot)
    effort = with_enough_moves(judge, *pilot, least, count)
    if rollouts is None:
        count = min(len(truth), default_rollouts(trial, effort, _SECONDS_TO_SCORE))

    def played() -> Iterator[tuple[torch.Tensor, Trials]]:
        yield truth[:count], trials.rows(slice(count))
        yield from batches if rollouts else ()

    estimate = measure(judge, played(), count, effort, "tight", progress)
    kept = torch.arange(min(count, len(truth), _CURVE_ROLLOUTS))
    record = _Played(trial, truth[kept], trials.rows(kept), least, estimate.lower, fresh_seed())
    entry = Entry(
        **asdict(estimate),
        training_seconds=getattr(strategy, "training_seconds", 0.0),
        deployment_seconds=seconds,
        deployment_extrapolated=extrapolated,
    )
    return entry, record


def time_deployment(trial: Trial, strategy: Strategy, most: float = _SECONDS_TO_TIME) -> tuple[float, bool]:
    """The seconds that one live experiment spends choosing designs, and whether that was extrapolated.

    A slow strategy is stopped after `most` seconds, and its first trial, which may be a special case, counts once.
    """
    with seeded(0):
        truth, best = trial.prior.sample(1), math.inf
        for _ in range(3):  # the first pass warms up
            start = time.perf_counter()
            state = strategy.start(1)
            design = strategy.propose(state)
            spent = [time.perf_counter() - start]
            while len(spent) < trial.T and (len(spent) < 2 or sum(spent) < most):
                outcome = trial.draw_outcome(truth, design.to(trial.dtype), state.position.context.to(trial.dtype))
                start = time.perf_counter()
                state = strategy.update(state, design, outcome.to(design.dtype))
                design = strategy.propose(state)
                spent.append(time.perf_counter() - start)
            best = min(best, spent[0] + sum(spent[1:]) * (trial.T - 1) / max(1, len(spent) - 1))
            if best > most / 10:
                break
    return best, len(spent) < trial.T


def _duration(seconds: float) -> str:
    if not seconds:
        return "-"
    return (
        f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"
    )
