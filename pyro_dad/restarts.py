"""Spends the budget of a fit that has stopped improving on fresh starts."""

import math
from typing import Any

import torch
from torch import Tensor

from . import team
from .optim import Soap
from .policy import Policy
from .process import fresh_seed, seeded

_STRETCH = 0.12  # of the budget, for each fresh start. The first has twice that, to show that it gains nothing.
_LAST_START = 0.65
_FEWEST_STEPS = 100  # behind a score
_FLAT = 0.01  # of the information
_HEADROOM = 0.3  # nats below the ceiling of the training estimate, within which it hides any gain


class Restarts:
    """Gradients cannot move a trial from one good design to a distant one, so a fit can stall at a poor local optimum.

    If doubling its steps has gained it next to nothing, four new networks each get a stretch of the budget, and the
    best of the five gets the rest. They are scored on their training rollouts, which far outnumber the held-back ones.

    Args:
        ceiling: The most that the training estimate can read. With None, the fit never restarts.
    """

    def __init__(self, policy: Policy, optim: Soap, ceiling: float | None) -> None:
        self.policy, self.optim, self.ceiling = policy, optim, ceiling or 0.0
        self.stage = "last" if ceiling is None else "first"  # with "fresh" in between
        self._began, self._best_score = 0.0, 0.0
        self._readings: list[list[float]] = [[], []]  # from the second half of a stretch, and from beyond it
        self._best_weights: dict[str, Tensor] = {}

    def progress(self, done: float) -> float:
        """How far along its schedule the present network is, when this share of the budget is done."""
        self._began = min(self._began, done)  # a resumed fit may have a larger budget
        return (done - self._began) / (1 - self._began if self.stage == "last" else 1)

    def note(self, done: float, information: float) -> None:
        """Takes a step's estimate, and may then replace the policy's weights."""
        age = done - self._began
        if self.stage == "last":
            return
        if age >= _STRETCH / 2 and math.isfinite(information):
            self._readings[age >= _STRETCH].append(information)
        if self.stage == "first" and age >= 2 * _STRETCH and not (done < _LAST_START and self._stalled()):
            self.stage, self._readings = "last", [[], []]
        elif age >= _STRETCH * (2 if self.stage == "first" else 1):
            self._move_on(done)

    def _stalled(self) -> bool:
        if min(map(len, self._readings)) < _FEWEST_STEPS:
            return False
        early, late = map(torch.tensor, self._readings)
        gain = late.mean() - early.mean() + (early.var() / len(early) + late.var() / len(late)).sqrt()
        headroom = self.ceiling - late.mean()
        return bool(headroom > _HEADROOM and gain < _FLAT * min(late.mean(), 3 * headroom))

    def _move_on(self, done: float) -> None:
        network, scored = self.policy.network, self._readings[0]
        score = sum(scored) / max(1, len(scored))
        if self.stage == "first" or score > self._best_score:
            self._best_score, self._best_weights = score, {k: v.clone() for k, v in network.state_dict().items()}
        self.stage, self._began, self._readings = "fresh" if done < _LAST_START else "last", done, [[], []]
        network.load_state_dict(self._fresh_weights() if self.stage == "fresh" else self._best_weights)
        self.optim.forget()

    def _fresh_weights(self) -> dict[str, Tensor]:
        with seeded(team.agree(fresh_seed())):
            return Policy.blank(self.policy.space, self.policy.T, self.policy.network).network.state_dict()

    def get_state(self) -> tuple[dict[str, Tensor], list[Any]]:
        return self._best_weights, [self.stage, self._began, self._best_score, self._readings]

    def set_state(self, weights: dict[str, Tensor], settings: list[Any] | None) -> None:
        """Checkpoints from before version 0.2.1 have no settings, and carry on without restarts."""
        self._best_weights = weights
        self.stage, self._began, self._best_score, self._readings = settings or ["last", 0.0, 0.0, [[], []]]
