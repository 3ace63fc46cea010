"""Differentiable rollouts of a policy in training."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..policy import Policy
from ..tracing.densities import pick
from ..tracing.sites import Trials
from ..tracing.space import REACH, Position
from ..tracing.trial import Trial

_SLACK = 3.0  # standard deviations within which the leash does not pull
_OUTLIER = 4.0  # times the median rollout's gradient
_ROUNDING = 0.1  # the coarsest grid, in standard deviations: about 2% of a design's range


class Rollout(NamedTuple):
    """Histories, and how the policy came to each design. Fields after the first are `(n, T, ...)`."""

    trials: Trials
    centre: Tensor  # the point x that the network proposed
    x: Tensor  # the one that was used
    candidate: Tensor  # the number of the candidate that was used
    log_shares: Tensor  # the log probability of each candidate; no columns without finite designs
    overridden: Tensor  # whether a random design took the proposal's place


class Roller:
    """Plays a policy against a model. Finite designs are drawn from the softmax of their scores.

    Args:
        reparameterised: Whether gradients flow through the outcomes.
        randomised: Whether continuous designs get Normal offsets, and pass no gradient on.
        clip: Whether each rollout's gradient at each design is cut to the batch's mean norm.
        overrides: The share of designs to replace at random, so that the policy learns to cope with a lab that does.
            If there are any, designs are also rounded.
    """

    def __init__(
        self, trial: Trial, policy: Policy, reparameterised: bool, randomised: bool, clip: bool, overrides: float = 0.0
    ) -> None:
        self.trial, self.policy, self.space = trial, policy, policy.space
        self.reparameterised, self.randomised, self.clip, self.overrides = reparameterised, randomised, clip, overrides
        self.leash = 0.0
        self.tamed = False  # whether each rollout's gradient is clipped at the network's state too
        self._step = self._kernel()

    def randomise(self) -> None:
        if self.space.free and not self.randomised:
            self.randomised, self._step = True, self._kernel()

    def _kernel(self) -> Callable[..., tuple[Tensor, Any, Position, tuple[Tensor, ...]]]:
        return self.trial.kernel(self._step_eagerly, self.trial.sampler, self.space.to_design, self.space.weigh)

    def __call__(self, u: Tensor, forced: Tensor | None = None) -> Rollout:
        """One experiment for each row of latents. With `forced` outcomes, `(n, T, size)`, none are drawn."""
        n, T = len(u), self.trial.T
        position, memory = self.space.start(n), self.policy.begin(n)
        point = self.policy.emit(memory, position)
        overridden = self._overridden(n, T)
        steps = []
        for t in range(T):
            if point.requires_grad:
                point.register_hook(functools.partial(self._shape_gradient, point.detach()))
            # Every trial then looks the same to the compiler, which would otherwise treat the first apart.
            memory, position = (
                tree_map(_differentiable, memory),
                position._replace(context=_differentiable(position.context)),
            )
            for part in tree_leaves(memory) if self.tamed else ():
                if part.requires_grad:
                    part.register_hook(_clip_outliers)
            given = () if forced is None else (forced[:, t],)
            point, memory, position, made = self._step(
                _differentiable(point), memory, position, u, overridden[:, t], *given
            )
            steps.append(made)
        design, outcome, centre, x, index, log_shares = (torch.stack(field, 1) for field in zip(*steps))
        return Rollout(Trials.of(design, outcome), centre, x, index, log_shares, overridden)

    def spread(self) -> Tensor:
        """(T, free): the standard deviation of the offsets, which is learned."""
        return 0.5 * (2 * self.policy.log_exploration).clamp(-6, 1).exp()

    def log_choice(self, rollout: Rollout, x: Tensor, index: Tensor) -> Tensor:
        """(n, T, J): the policy's log probability of J designs at each trial, as far as it is random."""
        total = torch.zeros(index.shape, dtype=torch.float32)
        if self.space.finite:
            total = total + rollout.log_shares.gather(2, index)
        if self.randomised:
            spread = self.spread()[:, None]
            total = total - (0.5 * ((x.detach() - rollout.centre[:, :, None]) / spread).square() + spread.log()).sum(-1)
        return total

    def _shape_gradient(self, point: Tensor, grad: Tensor | None) -> Tensor | None:
        """Far out, a design has no gradient to bring it back from an overshoot. So `leash` pulls on those far out."""
        if grad is None:
            return None
        grad = grad * (point.abs() < REACH)
        grad = _clip_each_rollout(grad) if self.clip or self.tamed else grad
        if self.leash:
            x = point[:, : self.space.free]
            grad[:, : self.space.free] += (x - x.clamp(-_SLACK, _SLACK)) * (self.leash / len(point))
        return grad

    def _overridden(self, n: int, T: int) -> Tensor:
        return torch.rand(n, T) < 2 * self.overrides * _disturbed(n)

    def _step_eagerly(
        self,
        point: Tensor,
        memory: Any,
        position: Position,
        u: Tensor,
        overridden: Tensor,
        outcome: Tensor | None = None,
    ) -> tuple[Tensor, Any, Position, tuple[Tensor, ...]]:
        policy, space, n = self.policy, self.space, len(point)
        x = centre = point[:, : space.free]
        if self.randomised:
            spread = self.spread().index_select(0, policy.clock(position).reshape(1))
            x = (centre + spread * torch.randn(centre.shape, dtype=torch.float32)).detach()
        log_shares, index = point.new_zeros(n, 0), torch.zeros(n, dtype=torch.int64)
        if space.finite:
            log_shares = policy.logits(point, position).log_softmax(1)
            index = pick(torch.where(overridden[:, None], space.log_weights(position), log_shares))
        if self.overrides:
            # Each rollout keeps one grid throughout, of its own coarseness, as a lab would.
            grid = _ROUNDING * (0.618034 * torch.arange(x.numel(), dtype=torch.float32).view(x.shape) % 1) + 1e-4
            rounding = ((x / grid).round() * grid - x).detach() * _disturbed(n)
            x = torch.where(overridden[:, None], torch.randn(x.shape, dtype=torch.float32), x + rounding)
        used = x.clamp(-REACH, REACH) if self.randomised else x
        design = space.decode(used, index, position.context)
        if outcome is None:
            outcome = self.trial.draw_outcome(u, design, position.context)
            outcome = outcome if self.reparameterised else outcome.detach()
        memory = policy.remember(memory, position, used, index, outcome)
        position = space.advance(position, design, outcome)
        return policy.emit(memory, position), memory, position, (design, outcome, centre * 1, x * 1, index, log_shares)


def _disturbed(n: int) -> Tensor:
    """Only every other rollout is disturbed, so that the rest still train the policy for an exact lab."""
    return (torch.arange(n) % 2)[:, None]


def _differentiable(value: Tensor) -> Tensor:
    wanted = torch.is_grad_enabled() and value.is_floating_point() and not value.requires_grad
    return value.detach().requires_grad_() if wanted else value


def _clip_each_rollout(grad: Tensor) -> Tensor:
    """A few rollouts that graze a singularity would otherwise swamp the batch."""
    norm = torch.linalg.vector_norm(grad, dim=1, keepdim=True).nan_to_num_(0.0, 0.0)
    return grad * (norm.mean() / (norm + 1e-20)).clamp_(max=1)


def _clip_outliers(grad: Tensor | None) -> Tensor | None:
    """A gentler clip, which leaves most rollouts their whole gradient, and so their long memories."""
    if grad is None:
        return None
    rows = grad.reshape(len(grad), -1)
    norm = torch.linalg.vector_norm(rows, dim=1, keepdim=True).nan_to_num_(0.0, 0.0)
    usual = norm.where(norm > 0, torch.nan).nanmedian(0).values.nan_to_num_(0.0)
    return (rows * (_OUTLIER * usual / (norm + 1e-20)).clamp_(max=1)).view(grad.shape)
