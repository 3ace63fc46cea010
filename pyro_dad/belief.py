"""Fills the tables of a `Belief` network from a model."""

import math

import torch
from torch import Tensor

from .methods.one_step import count_outcomes
from .networks import Belief
from .policy import Policy
from .tracing.trial import Trial

_PARTICLES, _DESIGNS, _MOST_OUTCOMES = 1536, 384, 4


@torch.no_grad()
def belief_policy(trial: Trial) -> Policy | None:
    """A greedy policy held in tables, or None if tables cannot describe the model."""
    space, model = trial.space, trial.model
    changes = model.takes_past or model.max_uses
    if changes or trial.targeted or trial.cost * trial.width > 500 or count_outcomes(trial) > _MOST_OUTCOMES:
        return None
    position = space.start(16 * _DESIGNS)
    allowed = space.candidates[space.base_weights > -math.inf]
    if space.free or len(allowed) > 2 * _DESIGNS:
        drawn = space.sample(position)
        designs = drawn[_evenly(drawn, _DESIGNS)]
    else:
        designs = allowed
    latents, outcomes, context = trial.prior.sample(16 * _PARTICLES), trial.outcome_values(), position.context[:1]
    latents = latents[_evenly(latents, _PARTICLES)]
    chances = trial.log_likelihood(
        latents[None, None], designs[:, None, None], outcomes[None, :, None], context[None, None]
    )
    policy = Policy(trial, trial.T, Belief(_PARTICLES, len(designs), len(outcomes)))
    points = policy.seen(space.encode(designs, context), space.index(designs))
    policy.network.fill(points, policy.outcome_encoder(outcomes), chances.exp())
    return policy


def _evenly(draws: Tensor, count: int) -> Tensor:
    """The numbers of `count` rows, spaced evenly by rank in the first column."""
    return draws[:, 0].argsort()[torch.linspace(0, len(draws) - 1, count + 2)[1:-1].long()]
