"""A stand-in for a GPU. Its tensors compute on the CPU, but claim another device and refuse to mix with CPU ones."""

import contextlib

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pyro_dad.process import seeded

DEVICE = torch.device("meta")
aten = torch.ops.aten
TRANSFERS = (aten._to_copy.default, aten.copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
READS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.is_nonzero.default, aten.equal.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError(f"{op} met a remote tensor after the job had ended")


class Machine(TorchDispatchMode):
    """Counts the operations on the device. While `capturing`, it forbids what a CUDA graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.capturing, self.operations, self.captures, self.replays = False, 0, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = any(isinstance(tensor, Remote) for tensor in tensors)
        lands = kwargs["device"] == DEVICE if kwargs.get("device") else remote
        if not (remote or lands):
            assert not (self.capturing and torch.Tag.nondeterministic_seeded in op.tags), f"{op} draws on the CPU"
            return op(*args, **kwargs)
        self.operations += 1
        mixed = any(not isinstance(tensor, Remote) and tensor.ndim for tensor in tensors)
        assert not mixed or op in TRANSFERS or (op in INDEXING and isinstance(args[0], Remote)), f"{op} mixes devices"
        if self.capturing:
            masked = op in INDEXING and any(part is not None and part.dtype == torch.bool for part in args[1])
            assert lands and not (mixed or masked or op in READS), f"{op} needs the host"
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        inner_args, inner_kwargs = tree_map_only(Remote, lambda tensor: tensor.inner, (args, kwargs))
        result = op(*inner_args, **inner_kwargs)
        if torch.Tag.inplace_view in op.tags:
            with no_dispatch():
                op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, Remote, result) if lands else result

    def queue(self):
        return contextlib.nullcontext()

    def capture(self, step):
        self.captures += 1
        self.capturing = True
        try:
            step()
        finally:
            self.capturing = False

        def replay():
            self.replays += 1
            return step()

        return replay


@contextlib.contextmanager
def pretend_gpu(monkeypatch):
    """Within this, device="cuda" means the stand-in."""
    machine = Machine()
    for module in ("loss", "evaluation", "comparison"):
        monkeypatch.setattr(f"pyro_dad.{module}.require_device", lambda name: DEVICE if name else torch.device("cpu"))
    monkeypatch.setattr("pyro_dad.devices._seeded", lambda device, seed: seeded(seed))
    monkeypatch.setattr("pyro_dad.methods.offload.Recorder", lambda device: machine)
    monkeypatch.setattr("pyro_dad.methods.offload._FIRST_CAPTURE", 2)
    monkeypatch.setattr("pyro_dad.tracing.kernels.Kernel.__call__", lambda self, *args: self.fn(*args))
    with machine:
        yield machine
