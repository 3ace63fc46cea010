"""The variational posterior: a mixture of Normals for each history, fitted by Pyro's SVI."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pyro.infer import SVI
from pyro.optim import PyroOptim
from torch import Tensor

from ..methods.particles import Particles, resample
from ..methods.whole_history import centred
from ..tracing.densities import pick
from ..tracing.sites import Trials
from ..tracing.trial import Trial

_DEEPEST = 12.0  # how far a draw's log weight may fall below its component's median, so that outliers cannot rule


class Ascent(PyroOptim):
    """Adam with a rate that falls linearly, on tensors that never enter the param store. It drops NaN gradients."""

    def __init__(self, weights: Sequence[Tensor], rate: float, steps: int) -> None:
        self._weights, self._rate, self._steps, self._done = weights, rate, steps, 0
        self._moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in weights]

    @torch.no_grad()
    def __call__(self, params: Any = (), *args: Any, **kwargs: Any) -> None:
        rate = self._rate * (1 - self._done / self._steps)
        self._done += 1
        rate *= math.sqrt(1 - 0.9**self._done) / (1 - 0.6**self._done)
        for weight, (mean, power) in zip(self._weights, self._moments):
            if weight.grad is not None:
                grad, weight.grad = weight.grad.nan_to_num(0.0, 0.0, 0.0).clamp(-1e15, 1e15), None
                weight.addcdiv_(mean.lerp_(grad, 0.4), power.lerp_(grad.square(), 0.1).sqrt() + 1e-12, value=-rate)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Broadcasts without copying the matrices, as `@` would."""
    return torch.einsum("...ij,...j->...i", matrix, vector)


class Normals(NamedTuple):
    """Mixtures of K Normals in D dimensions. The fields' batch axes broadcast."""

    log_share: Tensor  # (*batch, K)
    loc: Tensor  # (*batch, K, D)
    root: Tensor  # (*batch, K, D, D), the Cholesky factors

    def rows(self, index: Any) -> "Normals":
        return Normals(*(field[index] for field in self))

    def sample(self, shape: Sequence[int]) -> Tensor:
        """`(*shape, D)`, reparameterised in `loc` and `root`. `shape` ends in the batch shape."""
        size = self.loc.shape[-1]
        points = self.loc + times(self.root, torch.randn(*shape, 1, size, dtype=self.loc.dtype))
        chosen = pick(self.log_share.detach().expand(*shape, -1))
        return points.gather(-2, chosen[..., None, None].expand(*shape, 1, size))[..., 0, :]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._parts(self._whiten(value)).logsumexp(-1)

    def leading(self, size: int) -> "Normals":
        """The marginal of the first coordinates."""
        return Normals(self.log_share, self.loc[..., :size], self.root[..., :size, :size])

    def given(self, value: Tensor) -> "Normals":
        """The other coordinates, when the first ones are `value`."""
        size = value.shape[-1]
        first = self.leading(size)
        white = first._whiten(value)
        loc = self.loc[..., size:] + times(self.root[..., size:, :size], white)
        return Normals(first._parts(white).log_softmax(-1), loc, self.root[..., size:, size:])

    def inverse(self) -> Tensor:
        identity = torch.eye(self.loc.shape[-1], dtype=self.loc.dtype)
        return torch.linalg.solve_triangular(self.root, identity, upper=False)

    def log_peak(self) -> Tensor:
        """Each component's share times its density at its own centre."""
        log_volume = self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return self.log_share - log_volume - 0.5 * self.loc.shape[-1] * math.log(2 * math.pi)

    def _whiten(self, value: Tensor) -> Tensor:
        return times(self.inverse(), value[..., None, :] - self.loc)

    def _parts(self, white: Tensor) -> Tensor:
        return self.log_peak() - 0.5 * white.square().sum(-1)


def targets_first(trial: Trial) -> Tensor:
    """For each entry of u, its place in a belief, which holds the targets first."""
    return trial.prior.nuisance.int().argsort(stable=True).argsort()


class Refitter:
    """Fits beliefs, with a batch shape of `(n,)`, by maximising the ELBO.

    The gradient is a score-function one, with `draws` from every component. It needs no derivative of the model, so it
    is right for discrete latents, for supports that move with the latents and for models that run in a plain loop.
    """

    def __init__(self, trial: Trial, components: int, draws: int, steps: int) -> None:
        self.trial, self.components, self.draws, self.steps = trial, components, draws, steps
        self._particles, self._places = Particles(trial), targets_first(trial)

    def standard(self, n: int) -> Normals:
        """Standard Normals, which the prior roughly is in the coordinates u."""
        size, dtype = self.trial.prior.size, self.trial.dtype
        log_share = torch.full((n, self.components), -math.log(self.components), dtype=dtype)
        loc = torch.zeros(n, self.components, size, dtype=dtype)
        return Normals(log_share, loc, torch.eye(size, dtype=dtype).expand(n, self.components, -1, -1))

    def footprint(self, t: int) -> int:
        """Roughly the most numbers that one history of t trials holds in a single tensor."""
        count = self.components + 1
        return 4 * count * self.draws * max(t * self.trial.width, count * self.trial.prior.size)

    @torch.enable_grad()
    def __call__(self, earlier: Normals, trials: Trials | None, patience: int = 1) -> Normals:
        """The posterior after `trials`, or the prior if None, from an `earlier` belief. `patience` multiplies steps."""

        def log_joint(points: Tensor) -> Tensor:
            u = points[:, self._places]
            total = self._particles.log_prior(u) if self.trial.prior.has_density else -0.5 * u.square().sum(1)
            return total if trials is None else total + self._particles.total_eagerly(u, trials)

        start = self._restart(earlier, log_joint)
        size = start.loc.shape[-1]
        weights = [torch.zeros_like(part, requires_grad=True) for part in (start.log_share, start.loc, start.loc)]
        weights.append(torch.zeros(start.root.shape, dtype=start.root.dtype, requires_grad=True))

        def guide() -> Normals:
            """Steps are measured in each component's own scale, so one rate suits every width of posterior."""
            share, shift, stretch, shear = weights
            change = stretch.exp()[..., None, :] * (torch.eye(size, dtype=shear.dtype) + shear.tril(-1) / size**0.5)
            loc = start.loc + 1.5 * times(start.root, shift)
            return Normals((start.log_share + 2 * share).log_softmax(-1), loc, start.root @ change)

        steps = patience * self.steps
        svi = SVI(log_joint, guide, Ascent(weights, 3 / max(steps, 12), steps), self._negative_elbo)
        for _ in range(steps):
            svi.step()
        return Normals(*(field.detach() for field in guide()))

    def _negative_elbo(self, log_joint: Callable[[Tensor], Tensor], guide: Callable[[], Normals]) -> Tensor:
        """A surrogate with its gradient. Each component's part is divided by its share, so that small ones move too."""
        belief = guide()
        points, gains = self._weigh(belief, log_joint, self.draws)
        middle = gains.median(2, keepdim=True).values.maximum(gains.amax(2, keepdim=True) - 100 * _DEEPEST)
        gains = (gains - middle).clamp(min=-_DEEPEST)
        white = belief.inverse() @ (points - belief.loc[..., None])
        own = (belief.log_peak() - belief.log_share)[..., None] - 0.5 * white.square().sum(2)
        pull = centred(gains, 2)
        pull = pull / (1 + pull.square().mean(2, keepdim=True).sqrt())
        worth = middle[..., 0] + gains.mean(2)
        worth = (worth - worth.amax(1, keepdim=True)).clamp(min=-_DEEPEST)
        return -(pull * own).mean(2).sum() - (belief.log_share.exp() * worth).sum()

    @staticmethod
    @torch.no_grad()
    def _weigh(belief: Normals, log_joint: Callable[[Tensor], Tensor], draws: int) -> tuple[Tensor, Tensor]:
        """Draws from each component, `(n, K, D, draws)`, and their log importance weights under the mixture."""
        n, count, size = belief.loc.shape
        noise = torch.randn(n, count, size, draws // 2, dtype=belief.loc.dtype)
        points = belief.loc[..., None] + belief.root @ torch.cat([noise, -noise], 3)
        flat = points.transpose(1, 2).reshape(n, size, -1)
        white = belief.inverse() @ (flat[:, None] - belief.loc[..., None])
        parts = belief.log_peak()[..., None] - 0.5 * white.square_().sum(2)
        top = parts.amax(1)
        log_q = top + parts.sub_(top[:, None]).clamp_(min=-50).exp_().sum(1).log()
        return points, (log_joint(flat) - log_q).nan_to_num(-1e30, -1e30, -1e30).reshape(n, count, -1)

    @torch.no_grad()
    def _restart(self, earlier: Normals, log_joint: Callable[[Tensor], Tensor]) -> Normals:
        """Components that the new outcome refutes would never recover, so new ones grow from resampled draws."""
        n, count, size = earlier.loc.shape
        wide = self.standard(n).rows((slice(None), slice(1)))  # finds modes that were lost
        pool = Normals(*(torch.cat(pair, 1) for pair in zip(earlier, wide)))
        points, gains = self._weigh(pool, log_joint, 4 * self.draws)
        log_weights = (pool.log_share[..., None] + gains).flatten(1)
        chosen, rows = resample(0.7 * log_weights, count), torch.arange(n)[:, None]
        loc = points.mT.reshape(n, -1, size)[rows, chosen]
        root = 0.7 * pool.root[rows, chosen // gains.shape[2]]
        finest = 8 * torch.finfo(loc.dtype).eps * (1 + loc.abs())
        log_share = (0.3 * log_weights[rows, chosen]).log_softmax(1)
        return Normals(log_share, loc, root + finest.diag_embed())
