"""Hands a graph to torch's compiler, with the settings that suit likelihoods scored over many particles."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from ..errors import warn

_LANES = 8
_STORED_ANYWAY = (torch.ops.aten.exp.default, torch.ops.aten.sigmoid.default)


class _Hoist(CustomGraphPass):
    """Stores each value that is about to be broadcast widely.

    Left alone, the compiler recomputes it in the innermost loop: a latent's transform once for every trial, or an
    outcome's log factorial once for every particle.
    """

    def __call__(self, graph: fx.Graph) -> None:
        wide = set()
        for node in graph.nodes:
            if _is_pointwise(node) and node.meta["val"].numel() >= 2**14:
                if node.target in _STORED_ANYWAY and _strides(node.meta["val"]) != node.meta["val"].stride():
                    wide.add(node)
                sources = map(_behind_views, node.all_input_nodes)
                wide |= {
                    s for s in sources if _is_pointwise(s) and 4 * s.meta["val"].numel() <= node.meta["val"].numel()
                }
        for node in [node for node in graph.nodes if node in wide]:
            with graph.inserting_after(node):
                stored = graph.call_function(inductor_prims.force_stride_order, (node, _strides(node.meta["val"])))
            stored.meta = dict(node.meta)
            node.replace_all_uses_with(stored, functools.partial(lambda new, user: user is not new, stored))

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _strides(value: Tensor) -> tuple[int, ...]:
    """The value's own layout, but with short axes outermost, since the compiler vectorises along the innermost one."""
    axes = sorted(range(value.ndim), key=lambda axis: (value.shape[axis] < _LANES, value.stride(axis)))
    inner = min((axis for axis in axes if value.shape[axis] > 1), key=value.stride, default=None)
    if inner is None or value.shape[inner] >= _LANES or max(value.shape) < _LANES:
        return value.stride()
    return torch.empty_permuted(value.shape, axes[::-1], device="meta").stride()


def _is_pointwise(node: fx.Node) -> bool:
    converts = node.target is torch.ops.prims.convert_element_type.default
    return (converts or torch.Tag.pointwise in getattr(node.target, "tags", ())) and isinstance(
        node.meta.get("val"), Tensor
    )


def _behind_views(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


_OPTIONS = {
    "compile_threads": min(8, os.cpu_count() or 1),
    "size_asserts": False,
    "pattern_matcher": False,  # it looks for attention and the like, which only costs time here
    "post_grad_custom_post_pass": _Hoist(),
    # Higher thresholds fuse a whole likelihood into its sum over trials, with no tensor of terms in between.
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 100,
}


def _vector_options(narrow: bool) -> dict[str, Any]:
    """Every C++ compiler knows these vectors, so torch's trial builds of each kind would only cost seconds."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return {}
    return {"cpp.vec_isa_ok": True, **({"cpp.simdlen": 32 * _LANES} if narrow else {})}


@functools.cache
def has_compiler() -> bool:
    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        warn("No C++ compiler was found, so pyro_dad runs uncompiled and several times slower. Install g++ or clang.")
        return False
    return True


def compile_graph(module: fx.GraphModule, inputs: list[Tensor], narrow: bool) -> Callable[..., Any]:
    """Compiles the graph and its backward pass now. Where that is impossible, returns it as it is."""
    if not has_compiler():
        return module
    try:
        with warnings.catch_warnings(), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            warnings.simplefilter("ignore")  # torch's notices about its own internals
            return torch._inductor.standalone_compile(
                module,
                list(inputs),
                dynamic_shapes="from_example_inputs",
                options={"config_patches": _OPTIONS | _vector_options(narrow)},
            )
    except Exception as error:
        warn(f"torch could not compile part of this job, so that part runs more slowly: {str(error)[:300]}")
        return module
