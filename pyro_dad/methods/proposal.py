"""A heavy-tailed mixture fitted to posterior particles, from which the tight bounds draw their contrastives."""

import math

import torch
from torch import Tensor

_FREEDOM = 6


class Mixture:
    """For each of n histories, a mixture of multivariate Student-t densities over `(n, D, K)` points.

    Gaussian EM finds the components. A last one covers the whole cloud, twice as wide, in case they missed a part.
    """

    def __init__(self, particles: Tensor, rounds: int = 6) -> None:
        points = particles.double().mT
        n, count, size = points.shape
        components = max(1, min(12, count // (8 * size + 8)))
        whole = self._moments(points, points.new_ones(n, 1, count))
        seeds = points[:, torch.randperm(count)[:components]]
        member = torch.nn.functional.one_hot(torch.cdist(points, seeds).argmin(2), components).mT.double()
        for _ in range(rounds if components > 1 else 0):
            self.log_share, self.mean, self.root = self._moments(points, member)
            member = (self._log_scale() - 0.5 * self._distances(points)).softmax(1)
        log_share, mean, root = self._moments(points, member)
        self.log_share = torch.cat([log_share + math.log(0.9), whole[0] + math.log(0.1)], 1)
        self.mean, self.root = torch.cat([mean, whole[1]], 1), torch.cat([1.1 * root, 2 * whole[2]], 1)

    @staticmethod
    def _moments(points: Tensor, member: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's log share, mean and Cholesky factor, given `(n, components, K)` memberships."""
        size = points.shape[2]
        member = member + 1e-12
        mass = member.sum(2, keepdim=True)
        mean = member @ points / mass
        offsets = points[:, None] - mean[:, :, None]
        covariance = (offsets * (member / mass)[..., None]).mT @ offsets
        variance = covariance.diagonal(dim1=2, dim2=3)
        # A component of few points is widened along each axis, as its covariance is too thin to trust.
        padding = variance * (1e-9 + (2 * size / mass).clamp(max=1) ** 6) + 1e-26 + 1e-15 * mean.square()
        root = torch.linalg.cholesky_ex(covariance + padding.diag_embed()).L
        return (mass[..., 0] / mass.sum(1)).log(), mean, root

    def _log_scale(self) -> Tensor:
        return (self.log_share - self.root.diagonal(dim1=2, dim2=3).log().sum(2))[..., None]

    def _distances(self, points: Tensor) -> Tensor:
        """(n, components, K) squared Mahalanobis distances."""
        n, components, size = self.mean.shape
        inverse = torch.linalg.solve_triangular(self.root, torch.eye(size, dtype=points.dtype), upper=False)
        shift = (inverse @ self.mean[..., None]).reshape(n, -1, 1)
        white = torch.baddbmm(shift, inverse.reshape(n, -1, size), points.mT, beta=-1)
        return white.square_().reshape(n, components, size, -1).sum(2)

    def sample(self, count: int) -> Tensor:
        n, _, size = self.mean.shape
        chosen = torch.multinomial(self.log_share.exp(), count, replacement=True)
        rows = torch.arange(n)[:, None]
        chi_square = -2 * torch.rand(_FREEDOM // 2, n, count, 1).clamp(min=1e-12).log().sum(0)
        noise = (torch.randn(n, count, size) * (_FREEDOM / chi_square).sqrt()).double()
        points = self.mean[rows, chosen]
        for column in range(size):
            points = points.addcmul_(self.root[rows, chosen, :, column], noise[..., column, None])
        return points.mT

    def log_density(self, particles: Tensor) -> Tensor:
        size = self.mean.shape[2]
        power = (_FREEDOM + size) / 2
        constant = math.lgamma(power) - math.lgamma(_FREEDOM / 2) - size / 2 * math.log(_FREEDOM * math.pi)
        terms = self._log_scale() - power * (self._distances(particles.double().mT) / _FREEDOM).log1p()
        return constant + terms.logsumexp(1)
