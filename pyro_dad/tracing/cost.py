"""A prediction of how long a compiled likelihood term takes. It reads the graph, so no size depends on a clock."""

import torch
from torch import fx

from .graphs import Batched
from .recording import downstream, varying
from .rewrites import aten

# Nanoseconds for one float32 element on one core.
_PLAIN = 0.02
_SLOWER: dict[object, float] = {
    **dict.fromkeys([aten.exp, aten.log, aten.log1p, aten.expm1, aten.sigmoid, aten.cos, aten.sin], 0.5),
    **dict.fromkeys([aten.erf, aten.tanh, aten.softplus, aten.logsumexp, aten._softmax, aten._log_softmax], 1.5),
    **dict.fromkeys([aten.erfc, aten.lgamma, aten.xlogy, aten.atan2], 3.0),
}
_HOISTED = 0.1  # what depends on only the latents, or only the trial, is shared between many terms


def term_cost(density: Batched) -> float:
    """`density` takes the latents first."""
    nodes = density.nodes()
    inputs = [node for node in nodes if node.op == "placeholder"]
    mixed = downstream(nodes, inputs[:1].__contains__) & downstream(nodes, inputs[1:].__contains__)
    live = varying(nodes)
    return max(1.0, sum(_node_cost(node) * (1 if node in mixed else _HOISTED) for node in nodes if node in live))


def _node_cost(node: fx.Node) -> float:
    each = _SLOWER.get(getattr(node.target, "overloadpacket", None), _PLAIN)
    if node.target in (aten.pow.Tensor_Tensor, aten.pow.Scalar):
        each = 3.0
    elif node.target in (aten.mm.default, aten.mv.default, aten.addmm.default):
        each = _PLAIN * max(1, node.all_input_nodes[-1].meta.get("type", [(1,)])[0][0])
    wide = node.meta.get("type", (None, None))[1] is torch.float64
    return each * node.meta.get("size", 1) * (4 if wide else 1)
