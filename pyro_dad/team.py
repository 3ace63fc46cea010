"""Several processes on one job, under `torchrun`. With one process, every function here changes nothing."""

import atexit
import os
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

Value = TypeVar("Value")


def size() -> int:
    """The number of processes. The first call under `torchrun` joins them, unless the script already has."""
    if not distributed.is_available():
        return 1
    if not distributed.is_initialized() and "TORCHELASTIC_RUN_ID" in os.environ:
        distributed.init_process_group("gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def agree(value: Value) -> Value:
    """The first process's value."""
    box = [value]
    if size() > 1:
        distributed.broadcast_object_list(box)
    return box[0]


def gather(values: list[Any]) -> list[Any]:
    """Every process's values, end to end."""
    if size() == 1:
        return values
    parts: list[Any] = [None] * size()
    distributed.all_gather_object(parts, values)
    return [value for part in parts for value in part]


def average(tensors: list[Tensor]) -> None:
    """Replaces each tensor, in place, by its mean over the processes."""
    if size() > 1:
        flat = torch.cat([tensor.flatten().float() for tensor in tensors]) / size()
        distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(mean.view_as(tensor))
