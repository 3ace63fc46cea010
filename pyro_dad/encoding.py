"""How a network sees outcomes and finite designs."""

import math

import torch
from torch import Tensor, nn

from .tracing.sites import Layout, Site
from .tracing.survey import centre_and_spread
from .tracing.trial import Trial

_MOST_CLASSES = 32
_FEATURES = 12


class OutcomeEncoder(nn.Module):
    """Outcomes as float32 features of unit scale: unconstrained, standardised, and with their tails drawn in."""

    centre: Tensor
    spread: Tensor

    def __init__(self, outcomes: Layout) -> None:
        super().__init__()
        self.outcomes = outcomes
        self.size = self._unconstrain(torch.zeros(1, outcomes.size, dtype=outcomes.dtype)).shape[1]
        self.register_buffer("centre", torch.zeros(self.size, dtype=outcomes.dtype))
        self.register_buffer("spread", torch.ones(self.size, dtype=outcomes.dtype))
        self._tailed = any(site.upper - site.lower > 1 or not site.discrete for site in outcomes)

    def calibrate(self, outcomes: Tensor) -> None:
        features = self._unconstrain(outcomes)
        centre, spread = centre_and_spread(features)
        binary = ((features == 0) | (features == 1)).all(0)
        self.centre.copy_(centre.where(~binary, 0.5))
        self.spread.copy_(spread.where(~binary, 0.5))

    def forward(self, outcome: Tensor) -> Tensor:
        z = ((self._unconstrain(outcome) - self.centre) / self.spread).float()
        if not self._tailed:
            return z
        inner = z.clamp(-3, 3)
        return inner + (z - inner).sign() * (z - inner).abs().log1p()

    def _unconstrain(self, outcome: Tensor) -> Tensor:
        parts = [_features(site, outcome[:, self.outcomes.slices[site.name]]) for site in self.outcomes]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _features(site: Site, value: Tensor) -> Tensor:
    width = site.upper - site.lower
    if site.discrete:
        if width <= 1:
            return value
        if not site.dtype.is_floating_point and width < _MOST_CLASSES:
            return (value[..., None] == torch.arange(site.lower, site.upper + 1)).flatten(1).to(value.dtype)
        return torch.cat([value, value.abs().log1p()], 1)
    if math.isfinite(site.lower):
        above = (value - site.lower).clamp(min=1e-30).log()
        return above - (site.upper - value).clamp(min=1e-7 * width).log() if math.isfinite(width) else above
    return value


class CandidateCodebook(nn.Module):
    """A point in a small space for each finite design. The network emits a point there, and nearer ones score higher.

    The points start as the principal components of each candidate's likelihood over probe latents, so candidates that
    ask alike sit together, whatever their order in the list. Training then adjusts them.
    """

    features: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.size = min(_FEATURES, count)
        self.register_buffer("features", torch.zeros(count, self.size))
        self.mix = nn.Parameter(torch.eye(self.size))
        self.shift = nn.Parameter(torch.zeros(count, self.size))
        self.bias = nn.Parameter(torch.zeros(count))
        self.log_sharpness = nn.Parameter(torch.zeros(()))

    def calibrate(self, trial: Trial) -> None:
        space, survey = trial.space, trial.survey
        count = len(space.candidates)
        probes = int(min(256, max(4, 4e9 / trial.cost / count), max(16, 2**23 // (count * trial.width))))
        values, contexts = (field[None, :probes] for field in survey.draws)
        probes = values.shape[1]
        x = torch.zeros(1, 1, space.free, dtype=trial.dtype)
        designs = space.decode(x, torch.arange(count)[:, None], contexts)
        scores = trial.log_likelihood(
            trial.prior.sample(1, probes), designs, survey.part(trial.outcomes, values), contexts
        )
        scores = scores.double().nan_to_num(-1e4).clamp(-1e4, 1e4).asinh()
        allowed = space.base_weights > -math.inf
        scores = (scores - scores[allowed].mean(0)) * allowed[:, None]
        points, strength, _ = torch.linalg.svd(scores, full_matrices=False)
        # Weak components are raised, as the fine differences between candidates often live there.
        scale = (strength / strength[0].clamp(min=1e-30)).sqrt() * allowed.sum().sqrt()
        leading = (points * scale)[:, : self.size].clamp(-4, 4)
        self.features[:, : leading.shape[1]] = leading
        self.features += 0.02 * torch.randn(self.features.shape)  # tells identical candidates apart

    def scores(self, point: Tensor) -> Tensor:
        places = self.features @ self.mix + self.shift
        nearness = torch.addmm(self.bias - 0.5 * places.square().sum(1), point, places.T)
        return nearness * (3 * self.log_sharpness).exp()
