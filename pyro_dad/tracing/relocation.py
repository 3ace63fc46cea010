"""Copies a traced model to another device. The model itself only ever runs on the CPU, so it needs no change."""

import copy
from typing import Any

import torch
from torch import Tensor, fx

from ..errors import ModelError
from .graphs import Batched
from .prior import Prior
from .space import DesignSpace
from .trial import Trial


def relocated(trial: Trial, device: torch.device) -> Trial:
    """A twin whose functions take and give tensors on `device`. It shares the original's `switch`."""
    if device.type == "cpu":
        return trial
    trial.trace_for_methods()
    return _moved(trial, device, trial)


def _moved(value: Any, device: torch.device, trial: Trial) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, Batched):
        if not isinstance(value.fn, fx.GraphModule):
            raise ModelError(
                f"The model of {' and '.join(map(repr, trial.outcomes.names))} cannot run on {device}, because this "
                f"cannot be batched: {value.obstacle}. Rewrite that with tensor operations, or leave out device."
            )
        return Batched(_moved_graph(value.fn, device), value.random, fusable=value.fusable)
    if isinstance(value, Trial | Prior | DesignSpace):
        twin = copy.copy(value)
        vars(twin).update({name: _moved(part, device, trial) for name, part in vars(value).items()})
        return twin
    return value


def _moved_graph(module: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
        if "device" in node.kwargs or (not node.all_input_nodes and any(a.name == "device" for a in arguments)):
            node.update_kwarg("device", device)
    return fx.GraphModule({name: value.to(device) for name, value in module.named_buffers()}, graph)
