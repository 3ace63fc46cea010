"""The optimiser that `fit` uses by default."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

_BETAS = (0.9, 0.99)
_REFRESH = 10
_WIDEST = 512


class Soap(PyroOptim):
    """Adam, run for each weight matrix in the eigenbases of its gradients' row and column covariances.

    This is SOAP (Vyas et al., 2024). Design networks are small, so the rotations cost little beside a rollout, and they
    save many steps. The gradient is first clipped to unit norm. Set `rate` before each step to follow a schedule.
    """

    def __init__(self, weights: Iterable[Tensor], rate: float) -> None:
        self.rate, self._weights = rate, list(weights)
        self.forget()

    def forget(self) -> None:
        """Drops all that it has learned of the gradients."""
        self._state: dict[str, Tensor] = {"steps": torch.zeros(())}

    @torch.no_grad()
    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if not params:
            return
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        steps = int(self._state["steps"].add_(1))
        rate = self.rate * (1 - _BETAS[1] ** steps) ** 0.5 / (1 - _BETAS[0] ** steps)
        for number, weight in enumerate(self._weights):
            if weight.grad is not None and weight.numel():
                weight.sub_(self._direction(str(number), weight.grad, steps), alpha=rate)

    def _direction(self, key: str, grad: Tensor, steps: int) -> Tensor:
        mean = self._kept(f"{key}.mean", grad).lerp_(grad, 1 - _BETAS[0])
        power = self._kept(f"{key}.power", grad)
        if grad.ndim != 2 or max(grad.shape) > _WIDEST:
            return mean / (power.lerp_(grad.square(), 1 - _BETAS[1]).sqrt() + 1e-12)
        rows, columns = (self._basis(key, axis, grad, power, steps) for axis in (0, 1))
        power.lerp_((rows.T @ grad @ columns).square_(), 1 - _BETAS[1])
        return rows @ ((rows.T @ mean @ columns) / (power.sqrt() + 1e-12)).clamp_(-3, 3) @ columns.T

    def _basis(self, key: str, axis: int, grad: Tensor, power: Tensor, steps: int) -> Tensor:
        """Eigenvectors of one side's running covariance, kept up by an occasional step of power iteration."""
        outer = grad.T @ grad if axis else grad @ grad.T
        covariance = self._kept(f"{key}.covariance{axis}", outer).lerp_(outer, 1 - _BETAS[1])
        name = f"{key}.basis{axis}"
        if name not in self._state:
            self._state[name] = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).to(grad.dtype).contiguous()
        elif steps % _REFRESH == 0 or steps < _REFRESH:
            image = covariance @ self._state[name]
            order = (self._state[name] * image).sum(0).argsort(descending=True)
            power.copy_(power.index_select(axis, order))
            self._state[name] = torch.linalg.qr((image + 1e-20 * self._state[name])[:, order]).Q.contiguous()
        return self._state[name]

    def _kept(self, name: str, like: Tensor) -> Tensor:
        if name not in self._state:
            self._state[name] = torch.zeros_like(like)
        return self._state[name]

    def get_state(self) -> dict[str, Tensor]:
        return {name: value.clone(memory_format=torch.contiguous_format) for name, value in self._state.items()}

    def set_state(self, state_dict: dict[str, Tensor]) -> None:
        self._state = {name: value.clone() for name, value in state_dict.items()}
