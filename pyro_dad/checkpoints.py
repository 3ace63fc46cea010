"""Lets a long fit stop and carry on. A checkpoint is a saved policy, with the rest of the fit's state beside it."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import team
from .budget import Budget
from .methods.whole_history import Estimator
from .monitor import Monitor
from .optim import Soap
from .restarts import Restarts
from .schedule import Schedule
from .storage import group_of, load, load_extra, save


def saved_network(path: str | os.PathLike[str] | None, model: Any) -> nn.Module | None:
    """A network like a checkpoint's own. A fit that carries on keeps it, whatever its new budget would have chosen."""
    if path is None or not team.agree(os.path.exists(path)) or "streams" not in load_extra(path)[0]:
        return None
    network = load(path, model).network
    return type(network)(**network.settings())


@dataclass
class Checkpoint:
    path: str | os.PathLike[str]
    budget: Budget
    schedule: Schedule
    monitor: Monitor
    optim: Soap
    estimator: Estimator
    restarts: Restarts

    def write(self) -> None:
        streams = torch.stack(team.gather([torch.get_rng_state()]))
        if team.rank():
            return
        tensors = {"streams": streams, "model": self._fingerprint()}
        monitor_tensors, monitor = self.monitor.get_state()
        best_start, restarts = self.restarts.get_state()
        for group, members in {
            "optim": self.optim.get_state(),
            "monitor": monitor_tensors,
            "start": best_start,
        }.items():
            tensors |= {f"{group}.{name}": value for name, value in members.items()}
        settings: dict[str, object] = {
            "budget": self.budget.get_state(),
            "schedule": vars(self.schedule),
            "monitor": monitor,
            "restarts": restarts,
            **self.estimator.get_state(),
        }
        save(self.monitor.policy, self.path, extra=(tensors, settings))

    def resume(self) -> None:
        """Carries on from the file if there is one. Otherwise writes it, so that a bad path fails at once."""
        if not team.agree(os.path.exists(self.path)):
            return self.write()
        policy, name = self.monitor.policy, os.fspath(self.path)
        tensors, settings = load_extra(self.path)
        if "streams" not in tensors:
            raise FileExistsError(f"{name!r} holds a saved policy, not a checkpoint. Choose another path.")
        saved = load(self.path, self.monitor.trial.model, policy.network)
        ours, theirs = self._fingerprint(), tensors["model"]
        same_model = ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-4, 1e-4, equal_nan=True)
        if not same_model or (saved.T, saved.gradient, len(tensors["streams"])) != (
            policy.T,
            policy.gradient,
            team.size(),
        ):
            raise ValueError(
                f"{name!r} is the checkpoint of a fit with another model, T, gradient or number of processes. "
                "Choose another path."
            )
        policy.load_state_dict(saved.state_dict())
        policy.curve = saved.curve
        vars(self.schedule).update(settings["schedule"])
        self.estimator.set_state(settings)
        self.budget.set_state(settings["budget"])
        self.optim.set_state(group_of(tensors, "optim"))
        self.monitor.set_state(group_of(tensors, "monitor"), settings["monitor"])
        self.restarts.set_state(group_of(tensors, "start"), settings.get("restarts"))
        torch.set_rng_state(tensors["streams"][team.rank()].clone())

    def _fingerprint(self) -> Tensor:
        """Densities of a few seeded draws, which change with any constant of the model."""
        return self.monitor.trial.survey.findings.log_density[:32].double()
