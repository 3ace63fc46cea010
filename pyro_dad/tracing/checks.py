"""Refuses the models that we would misread, and so give a plausible wrong number for."""

import difflib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import pyro.distributions as dist
import torch
from pyro.distributions import Empirical
from torch import Tensor

from ..errors import ModelError
from ..process import seeded
from .graphs import Batched, loop
from .recording import is_random
from .supports import core, is_discrete

if TYPE_CHECKING:
    from .survey import Survey

_REPEATS = 4
_LARGE_COUNT = 1e5


def require_roles(survey: "Survey") -> None:
    model, order = survey.model, list(survey.reference)
    for name, fn in survey.distributions.items():
        if isinstance(core(fn), dist.Wishart | dist.ProjectedNormal):  # their draws are not known to match log_prob
            raise ModelError(
                f"Site {name!r} draws from {type(core(fn)).__name__}, which is not supported. Draw simpler sites "
                "instead, such as Normal, VonMises or LKJCholesky ones."
            )
    for name in (*model.design, *model.outcome, *model.targets, *model.per_trial):
        if name not in order:
            close = difflib.get_close_matches(name, order, 1)
            raise ModelError(
                f"The model never draws a site named {name!r} with pyro.sample; it draws {order}. "
                + (f"Did you mean {close[0]!r}?" if close else "Name one of those in dad.experiment.")
            )
    outcome, design = min(model.outcome, key=order.index), max(model.design, key=order.index)
    if order.index(outcome) < order.index(design):
        raise ModelError(f"Outcome {outcome!r} is drawn before design {design!r}. Draw every design first.")
    latents = [name for name in order if name not in (*model.design, *model.outcome, *model.per_trial)]
    if not latents:
        raise ModelError("The model has no latent site to learn about. Draw its unknowns with pyro.sample.")
    start = min(map(order.index, model.design))
    for name in latents:
        if order.index(latents[0]) < start < order.index(name) and name not in model.targets:
            raise _doubtful(name, "is drawn after the design, while other latents come before it")
    for name in model.per_trial:
        if not is_discrete(survey.distributions[name]):
            raise ModelError(
                f"Site {name!r} is continuous and per_trial, which cannot be summed out. Fold it into the "
                "outcome's distribution (two Normals make one wider Normal), or draw it from a discrete grid."
            )


def require_independence(survey: "Survey") -> None:
    latents, designs = survey.latents.names, survey.designs.names
    for i, name in enumerate(survey.sites.names):
        if name in latents and not (survey.findings.valid[:, i] > 0).all():
            raise ModelError(f"Site {name!r} has invalid parameters, such as a negative scale. Check its prior.")
    others = set(survey.sites.names).difference(latents)
    for name in set(latents).intersection(survey.dependants(others, past=True)):
        raise _doubtful(name, "depends on the design, the past or a per-trial site")
    for name in set(designs).intersection(survey.dependants((*latents, *survey.per_trial.names))):
        raise ModelError(
            f"Design {name!r} depends on a latent site, which the experimenter cannot know. "
            "Let its distribution depend only on constants, other designs and `past`."
        )
    nuisance = set(latents).difference(survey.model.targets) if survey.model.targets else set()
    for name in set(survey.model.targets).intersection(survey.dependants(nuisance)):
        raise ModelError(
            f"The prior of target {name!r} depends on a latent that is not a target. Add that latent to targets, "
            "or write the target's marginal prior first and the other latent given it."
        )


def require_repeatable(
    survey: "Survey", simulate: Callable[[Tensor], Tensor], inspect: Batched, used_others: Callable[[], bool]
) -> None:
    """Refuses randomness outside `pyro.sample`, which a graph would freeze, or which no density would account for."""
    names, contexts = survey.sites.names, survey.examples.contexts
    runs = []
    for _ in range(_REPEATS):
        with seeded(1):
            runs.append(loop(simulate, contexts))
    flags = ~torch.stack([torch.isclose(run, runs[0], 0, 0, equal_nan=True) for run in runs])
    densities, ends = [], []
    for seed in range(2):
        with seeded(seed):
            start = torch.get_rng_state()
            densities.append(loop(survey.inspect_one, *survey.examples)[:, : len(names)])
            ends.append(torch.get_rng_state())
    differs = ~torch.isclose(densities[0], densities[1], 0, 0, equal_nan=True).all(0)
    # A draw that nothing uses, such as the initial value of a fitted pyro.param, leaves no trace in the graph.
    draws = not start.equal(ends[1]) if inspect.obstacle else any(map(is_random, inspect.nodes()))
    if differs.any() or flags.any() or draws or ends[0].equal(ends[1]) or used_others():
        name = survey.sites.first_flagged(flags) if flags.any() else survey.outcomes.names[0]
        raise ModelError(
            f"Site {names[int(differs.int().argmax())] if differs.any() else name!r} depends on randomness or state "
            "that Pyro cannot see, such as Python's random, numpy.random, torch.randn, a seed or dropout. Draw every "
            "random quantity with pyro.sample, and put networks in eval() mode."
        )


def require_precision(survey: "Survey") -> None:
    """Refuses an outcome whose draws are so rounded that they no longer follow its density."""
    values, contexts = (field[: 48 if survey.obstacle else 1024] for field in survey.draws)
    for site in survey.outcomes:
        fn, place = survey.distributions[site.name], survey.sites.slices[site.name]
        large = (values[:, place].abs() > (_LARGE_COUNT if site.discrete else 0)).all(1)
        if not (site.dtype.is_floating_point and large.any()) or isinstance(core(fn), Empirical):
            continue
        moved, densities = values.clone(), []
        for _ in range(3):
            old = moved[:, place].to(site.dtype)
            moved[:, place] = old.nextafter(old + math.inf).maximum(old + site.discrete).where(large[:, None], old)
            densities.append(survey.inspect((moved, contexts)).log_density[:, survey.sites.names.index(site.name)])
        bend = torch.stack(densities).diff(2, 0).abs()  # (step / noise)² for a Normal, plus any rounding error
        if (bend.nan_to_num(0, 0) > 0.25 * site.size).float().mean() > 0.25:
            raise ModelError(
                f"The noise of outcome {site.name!r} is lost to rounding in {site.dtype}. Write the model in float64, "
                "or subtract the outcome's typical value."
            )
        seen = survey.draws.values[:, place]
        seen = seen[seen.isfinite().all(1) & (survey.findings.valid > 0).all(1)]
        if len(seen) and core(fn).has_rsample and not site.discrete and core(fn).support.event_dim < 2:
            piled = torch.maximum((seen == seen.amin(0)).sum(0), (seen == seen.amax(0)).sum(0))
            if piled.max() > 4 + len(seen) / 100:
                raise ModelError(
                    f"Draws of outcome {site.name!r} pile up on one value, where its density does not describe them. "
                    "Wrap it in dad.distributions.Censored, with limits just inside its range, or observe it before "
                    "the transform that saturates."
                )


def _doubtful(name: str, why: str) -> ModelError:
    return ModelError(
        f"Site {name!r} {why}. If it is drawn once per experiment, draw it before the design, from a fixed prior. "
        f"If it is redrawn on each trial, pass per_trial={name!r}. If it is measured, list it in outcome."
    )
