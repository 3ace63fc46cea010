"""How much a policy learns, with bounds on both sides and honest standard errors."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from . import team
from .baselines.roster import affordable_rollouts
from .compatibility import require_compatible
from .devices import Device, require_device
from .errors import require_count, warn
from .methods.bounds import Bounds, Effort
from .process import flushed_denormals, fresh_seed, seeded
from .strategy import Strategy, play
from .tracing.sites import Trials
from .tracing.trial import Trial

_SECONDS = 30.0  # the work that a default evaluation may take, as `Trial.cost` predicts it
_PAPER_L = 500_000
_PLAYED_AT_ONCE = 2048
_SMC_GROUP = 32
_MANY = 256  # rollouts, from which a pilot of SMC is worth its time


@dataclass(frozen=True)
class Estimate:
    """Bounds on the expected information of a whole experiment, in nats, with their standard errors."""

    lower: float
    lower_se: float
    upper: float
    upper_se: float
    rollouts: int
    L: int
    bounds: str
    T: int

    @property
    def wide(self) -> bool:
        """Whether the bounds are too far apart to pin the information down."""
        return not self.upper - self.lower <= max(0.1, 0.025 * self.lower)

    def __str__(self) -> str:
        names = ("sPCE", "sNMC") if self.bounds == "contrastive" else ("lower", "upper")
        text = (
            f"{names[0]} {self.lower:.3f} ± {self.lower_se:.3f}, {names[1]} {self.upper:.3f} ± {self.upper_se:.3f} "
            f"nats (T={self.T}, {self.rollouts:,} rollouts, L={self.L:,})"
        )
        remedy = "use bounds='tight' or a larger L" if self.bounds == "contrastive" else "a larger L may narrow it"
        return f"{text}. The interval is wide: {remedy}." if self.wide else text


def evaluate(
    model: Any,
    policy: Strategy,
    *,
    T: int | None = None,
    rollouts: int | None = None,
    L: int | None = None,
    bounds: str = "tight",
    seed: int | None = None,
    device: Device = None,
    progress: bool = True,
) -> Estimate:
    """Bounds the expected information that `policy` gathers about the model's latents, on fresh rollouts.

    Args:
        model: A decorated model. Its prior and likelihood may differ from those that the policy was trained on.
        T: The number of trials. By default, the policy's own.
        rollouts: The number of simulated experiments. By default, as many as take about half a minute, up to 32,768.
        L: The number of contrastives for each. Memory does not grow with it.
        bounds: "contrastive" gives the paper's sPCE and sNMC, at L=500,000 by default. sPCE cannot pass log(L + 1).
            "tight" draws the contrastives from a proposal fitted to each history whenever the prior would not do.
        seed: Makes the result repeatable, and gives every policy the same latents.
        device: "cuda" scores the histories on a GPU. The policy plays them on the CPU.
        progress: Whether to show a bar, if the job takes more than a few seconds.
    """
    if bounds not in ("tight", "contrastive"):
        raise ValueError(f"bounds must be 'tight' or 'contrastive', not {bounds!r}.")
    if not isinstance(policy, Strategy):
        raise TypeError(f"Expected a policy from dad.fit, dad.load or dad.baselines, not {policy!r}.")
    rollouts = None if rollouts is None else require_count("rollouts", rollouts, least=2)
    L = None if L is None else require_count("L", L)
    place = require_device(device)
    trial = Trial.of(model, policy.T if T is None else T)
    require_compatible(policy.space, trial.space)
    with seeded(seed), flushed_denormals(), torch.no_grad():
        latent_seed = team.agree(fresh_seed())
        judge = Bounds(trial, place)
        if bounds == "contrastive":
            effort = Effort(L or int(min(_PAPER_L, _affordable(trial, 256))))
        else:
            pilot = next(
                simulate(trial, policy, affordable_rollouts(trial, policy, 8 if trial.looped else 64), fresh_seed())
            )
            effort = with_enough_moves(judge, *pilot, choose_effort(judge, *pilot, L), rollouts or _MANY)
        rollouts = rollouts or affordable_rollouts(trial, policy, default_rollouts(trial, effort))
        batches = simulate(trial, policy, rollouts, latent_seed)
        estimate = measure(judge, batches, rollouts, effort, bounds, progress)
    if estimate.wide and bounds == "tight":
        warn(str(estimate))
    return estimate


def simulate(trial: Trial, policy: Strategy, rollouts: int, seed: int) -> Iterator[tuple[Tensor, Trials]]:
    """Latents and histories, a batch at a time. One seed gives the same latents, whatever the policy and count."""
    size = 64 if trial.looped else _PLAYED_AT_ONCE
    for number, done in enumerate(range(0, rollouts, size)):
        with seeded(seed + number):
            truth = trial.prior.sample(size)[: rollouts - done]
            trials = play(trial, policy, truth)
        yield truth, trials


def choose_effort(judge: Bounds, truth: Tensor, trials: Trials, L: int | None = None, gap: float = 0.015) -> Effort:
    """The cheapest way to bring the bounds within about `gap`, judged on pilot rollouts that are then discarded."""
    trial = judge.trial
    trial.switch.on = False
    if trial.looped:
        return Effort(L or max(16, int(_affordable(trial, 200))))
    fitted = Effort(L or 512, particles=max(384, 24 * trial.prior.size), moves=max(8, round(1.5 * trial.prior.size)))
    # A history that gains g nats leaves a gap of about log(1 + e^g / L). The pilot misses the largest g, hence the 2.
    gains = judge(truth, trials, Effort(int(min(4096, max(64, _affordable(trial, 2048))))), joint_only=True)[1]
    sizes = [L] if L else [2**power for power in range(10, 19)]
    enough = [size for size in sizes if torch.nn.functional.softplus(gains - math.log(size / 2)).mean() < gap]
    plain = Effort(min(enough, default=max(size for size in sizes if size <= max(sizes[0], _affordable(trial, 256)))))
    prior_will_do = bool(enough) and plain.terms(trial.T) < fitted.terms(trial.T)
    return team.agree(plain if prior_will_do or not trial.prior.has_density else fitted)


def with_enough_moves(judge: Bounds, truth: Tensor, trials: Trials, effort: Effort, rollouts: int) -> Effort:
    """Doubles the Metropolis moves, up to three times, while SMC loses the truth's mode in several pilot rollouts."""
    if not effort.particles or rollouts < _MANY:
        return effort
    judge.trial.switch.on = True
    for _ in range(3):
        groups = torch.arange(len(truth)).split(_SMC_GROUP)
        lower, upper = torch.cat([judge(truth[rows], trials.rows(rows), effort) for rows in groups], 1)
        if team.agree(bool((upper - lower > 1).sum() < 2)):
            break
        effort = effort._replace(moves=2 * effort.moves)
    return effort


def default_rollouts(trial: Trial, effort: Effort, seconds: float = _SECONDS) -> int:
    count = min(32768, max(200 if trial.looped else 256, seconds / effort.seconds(trial)))
    return int(count) if trial.looped else 2 ** int(math.log2(count))


def measure(
    judge: Bounds, batches: Iterator[tuple[Tensor, Trials]], rollouts: int, effort: Effort, bounds: str, progress: bool
) -> Estimate:
    """Rollouts share contrastives only within small groups, so the errors come from the spread between groups."""
    trial = judge.trial
    trial.switch.on = rollouts * effort.terms(trial.T) * trial.cost > 5e8
    most = min(_SMC_GROUP * judge.breadth, rollouts / 8) if effort.particles else min(64, rollouts / 32)
    group = 1 if trial.looped else 2 ** int(math.log2(max(1, most)))
    found, turns = [], itertools.cycle(range(team.size()))
    bar = tqdm(
        total=rollouts, desc="evaluate", unit="rollout", disable=not progress or team.rank() > 0, delay=3, leave=False
    )
    with bar, seeded(fresh_seed() + team.rank()):
        for truth, trials in batches:
            for start in range(0, len(truth), group):
                count = min(group, len(truth) - start)
                if next(turns) == team.rank():
                    rows = (start + torch.arange(group)).clamp(max=len(truth) - 1)  # one shape, so one compilation
                    found.append([*judge(truth[rows], trials.rows(rows), effort)[:, :count].sum(1).tolist(), count])
                bar.update(count)
    totals, sizes = torch.tensor(team.gather(found), dtype=torch.float64).split([2, 1], 1)
    mean = totals.sum(0) / rollouts
    error = ((totals - sizes * mean).square().sum(0) * len(sizes) / (len(sizes) - 1)).sqrt() / rollouts
    (lower, upper), (lower_se, upper_se) = mean.tolist(), error.nan_to_num(math.inf, math.inf).tolist()
    return Estimate(lower, lower_se, upper, upper_se, rollouts, effort.L, bounds, trial.T)


def _affordable(trial: Trial, rollouts: int) -> float:
    """How many contrastives that many rollouts can have in the default time."""
    return _SECONDS * 1e9 / (trial.cost * trial.T * rollouts * (2 if trial.targeted else 1))
