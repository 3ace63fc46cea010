"""What one history says about a model's latents."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.func import vmap

from .columns import element_names
from .errors import ModelError, require_count, warn
from .flattening import flatten
from .history import History
from .posterior_sampling import sample_posterior, undefined_share
from .process import flushed_denormals, seeded, unvalidated
from .tracing.declaration import Past
from .tracing.densities import log_density
from .tracing.sites import Trials
from .tracing.trial import Trial

_DRAWS = 4000
_LEAST_ESS = 100


class Summary(dict[str, dict[str, Tensor]]):
    """`summary[latent][statistic]` is a tensor of the latent's shape. It prints as a table."""

    def __init__(self, statistics: dict[str, dict[str, Tensor]], level: float) -> None:
        super().__init__(statistics)
        self.level = level

    def __repr__(self) -> str:
        rows = [["", "mean", "sd", f"{50 - 50 * self.level:g}%", "median", f"{50 + 50 * self.level:g}%"]]
        for name, statistics in self.items():
            values = torch.stack([value.flatten() for value in statistics.values()], 1).tolist()
            labels = element_names(name, tuple(statistics["mean"].shape))
            rows += [[label, *(f"{value:.4g}" for value in row)] for label, row in zip(labels, values)]
        width = max(len(row[0]) for row in rows)
        return "\n".join(row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:]) for row in rows)


@dataclass(frozen=True, eq=False)
class Posterior:
    """Made by `posterior`.

    Attributes:
        samples: Equally weighted draws of each latent, `(draws, *site_shape)`, in the model's units.
        log_evidence: The log probability of the outcomes given the designs, for comparing models on one history.
        ess: How many independent draws these are worth.
        reliable: False if a warning came with them.
    """

    samples: dict[str, Tensor] = field(repr=False)
    log_evidence: float
    ess: float
    reliable: bool
    discrete: tuple[str, ...] = field(default=(), repr=False)

    def quantile(self, name: str, q: float | Sequence[float]) -> Tensor:
        """Quantiles of each element of a latent. Each is one of the draws, so a discrete latent's is a real value."""
        levels = torch.as_tensor(q, dtype=torch.float64)
        return self.samples[name].double().quantile(levels, dim=0, interpolation="nearest")

    def interval(self, name: str, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The ends of the central interval that holds this much probability."""
        low, high = self.quantile(name, [0.5 - require_level(level) / 2, 0.5 + level / 2])
        return low, high

    def summary(self, level: float = 0.9) -> Summary:
        """The "mean", "sd", "lower", "median" and "upper" of each latent."""
        found = {}
        for name, draws in self.samples.items():
            (lower, upper), median = self.interval(name, level), self.quantile(name, 0.5)
            sd, mean = torch.std_mean(draws.double(), 0)
            found[name] = {"mean": mean, "sd": sd, "lower": lower, "median": median, "upper": upper}
        return Summary(found, level)

    def plot(self, names: str | Sequence[str] | None = None) -> Any:
        """A matplotlib figure of each element's marginal and each pair's draws, where separate modes show."""
        from .readout_plot import plot

        return plot(self, list(self.samples) if names is None else [names] if isinstance(names, str) else names)


def posterior(model: Any, history: History, *, draws: int = _DRAWS, seed: int | None = None) -> Posterior:
    """The posterior of the model's latents after one history, whatever chose its designs. Missed trials add nothing.

    It issues a `DesignWarning` if the draws are worth fewer than 100 independent ones.
    """
    draws = require_count("draws", draws, least=2)
    return infer(*_traced(model, history), draws, seed)


def infer(trial: Trial, trials: Trials, draws: int = _DRAWS, seed: int | None = None) -> Posterior:
    with seeded(seed), flushed_denormals(), torch.no_grad():
        found = sample_posterior(trial, trials, draws)
        samples = trial.prior.values(found.particles[0].T)
        undefined = undefined_share(trial, trials)
    doubts = []
    if not found.ess:
        doubts.append("no value of the latents was found that could give this history, so the draws are the prior's")
    elif found.ess < min(_LEAST_ESS, draws / 4):
        doubts.append("too few of its draws are independent; check it with NUTS on dad.history_model(model, history)")
    if undefined > 0.02:
        doubts.append(
            f"the likelihood is NaN for {undefined:.0%} of the prior; check that the model allows the designs"
        )
    doubts += [
        f"some draws of {name!r} are not finite" for name, value in samples.items() if not value.isfinite().all()
    ]
    if doubts:
        warn(f"The posterior is unreliable, with an effective sample size of {found.ess:.0f}: {'; '.join(doubts)}.")
    discrete = tuple(site.name for site in trial.survey.latents if site.discrete)
    return Posterior(samples, found.log_evidence, found.ess, not doubts, discrete)


def history_model(model: Any, history: History) -> Callable[[], None]:
    """A Pyro model of the whole history, for NUTS or SVI: the model's own latent sites, and a factor for the trials."""
    trial, trials = _traced(model, history)
    survey, latents = trial.survey, trial.survey.latents
    rows = [part[0, trials.weights[0] > 0] for part in trials[:3]]
    others = {name: value for name, value in survey.reference.items() if name not in latents.names}

    def run(given: dict[str, Tensor], exposed: Sequence[str], past: Past) -> Any:
        conditioned = poutine.condition(trial.model, {name: value.clone() for name, value in given.items()})
        with poutine.block(expose_fn=lambda msg: msg["name"] in exposed), unvalidated():
            return poutine.trace(conditioned).get_trace(**({"past": past} if trial.model.takes_past else {})).nodes

    def score(values: dict[str, Tensor], design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
        """Plain Pyro handlers run the model here, because the traced forms take no gradients in the latents' units."""
        designs, outcomes = survey.designs, survey.outcomes
        last = {**designs.unpack(context[2 : 2 + designs.size]), **outcomes.unpack(context[2 + designs.size :])}
        past = Past(context[0].long(), lambda name: (context[int(name in outcomes.names)] > 0, last[name]))
        terms = []
        for per_trial in trial.per_trial_values:
            scored = {**survey.per_trial.unpack(per_trial), **outcomes.unpack(outcome)}
            nodes = run({**values, **designs.unpack(design), **scored}, (), past)
            terms.append(torch.stack([log_density(nodes[name]["fn"], value) for name, value in scored.items()]).sum())
        return torch.stack(terms).logsumexp(0)

    def whole_history() -> None:
        nodes = run(others, latents.names, Past(0, lambda name: (torch.tensor(False), others[name])))
        values = {name: nodes[name]["value"] for name in latents.names}
        for site in latents:
            if values[site.name].shape != site.shape:
                raise ModelError(
                    f"Site {site.name!r} was enumerated or batched, but the model takes one value at a time. "
                    "For discrete latents, use dad.posterior."
                )
        if trial.looped or not len(rows[0]):
            total = sum((score(values, *row) for row in zip(*rows)), torch.zeros(()))
        else:
            total = vmap(lambda *row: score(values, *row))(*rows).sum()
        pyro.factor(trial.outcomes.names[0], total)

    return whole_history


def require_level(level: float) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a probability between 0 and 1, such as 0.9, not {level!r}.")
    return level


def _traced(model: Any, history: History) -> tuple[Trial, Trials]:
    """The model, traced over as many trials as the history has, and that history checked against it."""
    if not isinstance(history, History):
        raise TypeError(f"Expected a dad.History, such as run.history, not {type(history).__name__}.")
    length = max([1, *(len(value) for value in history.designs.values() if value.ndim)])
    trial = model if isinstance(model, Trial) else Trial(model, length)
    trials, batch = flatten(history, trial.space)
    if batch:
        raise ValueError(f"Expected one history, not a batch of {batch}. Take them one at a time.")
    return trial, trials
