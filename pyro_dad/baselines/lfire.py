"""Likelihood-free estimates of log p(y | θ, design) / p(y | design), by logistic regression."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..encoding import OutcomeEncoder
from ..process import seeded
from ..tracing.trial import Trial


class Ratios:
    """Tells simulated pairs (θ, y) from shuffled ones. The classifier's logit is the log ratio.

    One regression serves all particles. It sees each particle through the first two moments of `repeats` outcomes
    simulated there, so its size does not grow with the number of latents.
    """

    def __init__(self, trial: Trial, repeats: int) -> None:
        self.trial, self.repeats = trial, repeats
        self._encoder = OutcomeEncoder(trial.outcomes)
        with seeded(0):
            self._encoder.calibrate(trial.survey.part(trial.outcomes, trial.survey.draws.values))

    def information(self, particles: Tensor, design: Tensor, context: Tensor) -> float:
        """The mean log ratio of fresh outcomes, for equally weighted particles `(K, D)`."""
        log_ratio = self.fit(particles, design, context)
        return float(log_ratio(self._simulate(particles, design, context, min(4, self.repeats))).mean())

    def fit(self, particles: Tensor, design: Tensor, context: Tensor, care: int = 1) -> Callable[[Tensor], Tensor]:
        """A function from outcomes `(m, K or 1, size)` to log ratios `(m, K)`. `care` multiplies the simulations."""
        from sklearn.linear_model import LogisticRegression

        raw = self._encode(self._simulate(particles, design, context, care * (self.repeats + 1)))
        centre, spread = raw.mean((0, 1)), raw.std((0, 1)).clamp(min=1e-6)
        own, repeated = ((raw - centre) / spread).split([care, care * self.repeats])
        mean, square = repeated.mean(0), repeated.square().mean(0)
        summary = torch.stack([torch.ones_like(mean), mean, mean**2, mean**3, square], -1)

        def features(y: Tensor) -> Tensor:
            y = y.clamp(-6, 6)
            powers = torch.stack([torch.ones_like(y), y, y**2, y**3], -1)
            return (powers[..., :, None] * summary[..., None, :]).flatten(2)

        rows = features(torch.cat([own, own[:, torch.randperm(len(particles))]])).flatten(0, 1)
        scale = rows.square().mean(0).sqrt().clamp(min=1e-6)
        paired = torch.arange(len(rows)) < len(rows) // 2
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a design that tells nothing makes the features collinear
            classifier = LogisticRegression(C=30.0, solver="newton-cholesky", tol=1e-3, fit_intercept=False)
            classifier.fit((rows / scale).numpy(), paired.numpy())
        weights = torch.from_numpy(classifier.coef_[0]) / scale

        def log_ratio(outcome: Tensor) -> Tensor:
            logits = features((self._encode(outcome) - centre) / spread) @ weights
            return logits.clamp(max=math.log(len(particles)))  # true ratios average 1 over the particles

        return log_ratio

    def _simulate(self, particles: Tensor, design: Tensor, context: Tensor, count: int) -> Tensor:
        return self.trial.draw_outcome(particles.expand(count, -1, -1), design[None, None], context[None, None])

    def _encode(self, outcome: Tensor) -> Tensor:
        return self._encoder(outcome.flatten(0, 1)).unflatten(0, outcome.shape[:2]).double().nan_to_num(0.0, 0.0, 0.0)
