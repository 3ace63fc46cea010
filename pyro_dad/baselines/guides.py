"""Automatic guides for the estimators of `pyro.contrib.oed`, each for n beliefs and J designs at once.

A guide starts from the moments of a pilot simulation, so the few steps that the estimator then trains it for suffice.
Its `weights` are what those steps change.
"""

import math
from typing import Any

import pyro
import torch
from torch import Tensor

from ..encoding import OutcomeEncoder
from ..oed import Assembled, compact
from ..tracing.trial import Trial
from .elbo import Normals, targets_first, times

TARGETS, NUISANCE, OUTCOME = "targets", "nuisance", "outcome"
_LOWEST = -1e6  # stands in for a log likelihood of -inf, which the estimators would drop without a word


class NextTrial:
    """The Pyro model of one more trial, with the beliefs as its prior. Designs are `(*samples, n, J, size)`.

    The J designs share their latents and their noise, which makes their ranking less noisy.
    """

    def __init__(self, trial: Trial, belief: Normals, designs: Tensor, context: Tensor) -> None:
        self.trial, self.designs, self.context = trial, _long_axes_last(designs.nan_to_num()), context[:, None]
        self.belief = belief.rows((slice(None), None))
        self.targets, self._places = self.belief.leading(int((~trial.prior.nuisance).sum())), targets_first(trial)

    def __call__(self, design: Tensor) -> None:
        batch = (*design.shape[:-2], 1)
        latents = pyro.sample(TARGETS, distribution(self.targets, batch))
        if self.trial.targeted:
            rest = self.belief.given(compact(latents, latents.ndim - 1))
            latents = torch.cat([latents, pyro.sample(NUISANCE, distribution(rest, batch))], -1)
        fn = Assembled(
            design.shape[:-1],
            [self.trial.outcomes.size],
            lambda y: self.score(latents, y),
            lambda _: self.draw(latents),
        )
        pyro.sample(OUTCOME, fn)

    def latents(self, count: int) -> Tensor:
        return self.belief.sample((count, len(self.designs), 1))

    def draw(self, latents: Tensor) -> Tensor:
        u, designs, context = self._aligned(latents)
        noise, outcomes = torch.get_rng_state(), []
        for design in designs.split(1, -2):
            torch.set_rng_state(noise)
            outcomes.append(self.trial.draw_outcome(u, design, context))
        return torch.cat(outcomes, -2).nan_to_num(0.0, 0.0, 0.0)

    def score(self, latents: Tensor, outcome: Tensor) -> Tensor:
        u, design, context, outcome = self._aligned(latents, outcome)
        return self.trial.log_likelihood(u, design, outcome, context).nan_to_num(_LOWEST, _LOWEST, _LOWEST)

    def _aligned(self, latents: Tensor, *more: Tensor) -> list[Tensor]:
        parts = [_long_axes_last(latents[..., self._places]), self.designs, self.context, *more]
        axes = max(part.ndim for part in parts)
        return [part[(None,) * (axes - part.ndim)] for part in parts]


def _long_axes_last(value: Tensor) -> Tensor:
    """The same tensor, laid out so that operations on a site's few elements vectorise over the batch."""
    return value.movedim(-1, 0).contiguous().movedim(0, -1)


def distribution(belief: Normals, batch: Any) -> Assembled:
    return Assembled(batch, belief.loc.shape[-1:], belief.log_prob, belief.sample, has_rsample=True)


class MarginalGuide:
    """q(y | design). Subclasses write `log_prob`, for outcomes `(N, n, J, size)`."""

    weights: list[Tensor]

    def log_prob(self, outcome: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, design: Tensor, observation_labels: Any, target_labels: Any) -> None:
        pyro.sample(OUTCOME, Assembled(design.shape[:-1], [1], self.log_prob))


class NormalMixture(MarginalGuide):
    """For continuous outcomes. The components start on slices of the pilot draws, from lowest to highest."""

    def __init__(self, model: NextTrial, draws: int, components: int = 3) -> None:
        pilot = model.draw(model.latents(components * max(2, draws // components)))
        self._centre = pilot.mean(0)
        self._spread = _deviation(pilot - self._centre, 0) + 1e-6 * self._centre.abs() + 1e-30
        pilot = (pilot - self._centre) / self._spread
        pilot = pilot.take_along_dim(pilot.sum(-1, keepdim=True).argsort(0), 0).unflatten(0, (components, -1))
        loc = 0.85 * pilot.mean(1)
        log_scale = (1.3 * _deviation(pilot - loc[:, None], 1) + 1e-3).log()
        self.weights = [part[:, None].requires_grad_() for part in (torch.zeros_like(loc[..., 0]), loc, log_scale)]

    def log_prob(self, outcome: Tensor) -> Tensor:
        logits, loc, log_scale = self.weights
        white = ((outcome - self._centre) / self._spread - loc) * (-log_scale).exp()
        peak = logits.log_softmax(0) - (log_scale + (math.sqrt(2 * math.pi) * self._spread).log()).sum(-1)
        return (peak - 0.5 * white.square().sum(-1)).logsumexp(0)


def _deviation(offsets: Tensor, axis: int) -> Tensor:
    return offsets.square().mean(axis).sqrt()


class Table(MarginalGuide):
    """For outcomes with few `values`: a probability for each, starting from the mean likelihood of some draws."""

    def __init__(self, model: NextTrial, draws: int, values: Tensor) -> None:
        chances = model.score(model.latents(draws), values[:, None, None, None]).clamp(min=-60).exp().mean(1)
        self.weights = [chances.log().requires_grad_()]
        # Numbers the outcomes in mixed radix, which makes looking one up a single step.
        self._lowest = values.amin(0)
        counts = values.amax(0) - self._lowest + 1
        self._radix = counts.cumprod(0) / counts
        self._rows = torch.zeros(int(counts.prod()), dtype=torch.int64)
        self._rows[self._code(values)] = torch.arange(len(values))

    def _code(self, outcome: Tensor) -> Tensor:
        return ((outcome - self._lowest) * self._radix).sum(-1).long().clamp(0, len(self._rows) - 1)

    def log_prob(self, outcome: Tensor) -> Tensor:
        return self.weights[0].log_softmax(0).gather(0, self._rows[self._code(outcome)])


class LikelihoodMixture(MarginalGuide):
    """For any other outcome, such as a count or a censored one: the likelihoods of some draws, with learned shares."""

    def __init__(self, model: NextTrial, draws: int) -> None:
        self._model, self._latents = model, model.latents(draws)[:, None]
        self.weights = [model.designs.new_zeros(draws, 1, *model.designs.shape[:2]).requires_grad_()]

    def log_prob(self, outcome: Tensor) -> Tensor:
        return (self.weights[0].log_softmax(0) + self._model.score(self._latents, outcome)).logsumexp(0)


class PosteriorGuide:
    """q(targets | y, design): each component of the belief, updated as if it and the outcome were jointly Normal."""

    def __init__(self, model: NextTrial, draws: int, encoder: OutcomeEncoder) -> None:
        belief, self._prior, self._encoder = model.belief, model.targets, encoder
        size, wanted, dtype = belief.loc.shape[-1], model.targets.loc.shape[-1], belief.loc.dtype
        draws = max(draws, size + 2 * encoder.size + 2)
        noise = torch.randn(draws, size, dtype=dtype)
        noise = torch.linalg.qr(noise - noise.mean(0)).Q * draws**0.5  # has exactly the moments of its distribution
        latents = belief.loc + times(belief.root, noise[:, None, None, None])
        features = self._features(model.draw(latents.movedim(-2, 0))).permute(2, 3, 0, 4, 1)  # (n, J, K, F, draws)
        self._centre = features.mean(-1)
        features = features - self._centre[..., None]
        variance = features.square().mean(-1)
        self._spread = (variance + 1e-3 * variance.mean(2, keepdim=True) + 1e-12).sqrt()
        features = features / self._spread[..., None]
        cross = features @ noise[:, :wanted] / draws
        gram = features @ features.mT / draws + 1e-3 * torch.eye(features.shape[-2], dtype=dtype)
        slope = torch.linalg.solve(gram, cross).mT
        left = (1 + 1e-4) * torch.eye(wanted, dtype=dtype) - slope @ cross
        self._root = self._prior.root @ torch.linalg.cholesky_ex(left).L
        self._slope = self._prior.root @ slope
        self.weights = [torch.zeros_like(part, requires_grad=True) for part in (slope, slope[..., 0], slope[..., 0])]

    def _features(self, outcome: Tensor) -> Tensor:
        return self._encoder(outcome.flatten(0, -2)).unflatten(0, outcome.shape[:-1]).to(outcome.dtype)

    def __call__(
        self, outcomes: dict[str, Tensor], design: Tensor, observation_labels: Any, target_labels: Any
    ) -> None:
        outcome = outcomes[OUTCOME]
        white = (self._features(compact(outcome, outcome.ndim - 1))[..., None, :] - self._centre) / self._spread
        tilt, shift, stretch = self.weights
        fit = -(3 * (white.square() / 4).log1p() + self._spread.log()).sum(-1)  # heavy-tailed, as a pilot is short
        loc = self._prior.loc + times(self._root, shift) + times(self._slope + self._root @ tilt, white)
        belief = Normals((self._prior.log_share + fit).log_softmax(-1), loc, self._root * stretch.exp()[..., None, :])
        pyro.sample(TARGETS, distribution(belief, design.shape[:-1]))
