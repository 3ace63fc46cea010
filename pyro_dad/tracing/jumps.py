"""Finds where a model jumps. A gradient taken through a jump misses it, and can be exactly zero."""

import operator
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ..process import seeded
from .graphs import Batched
from .recording import downstream
from .rewrites import aten
from .space import REACH
from .trial import Trial

_STAIRS = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.floor_divide, aten.bucketize, aten.searchsorted}
_SWITCHES = {aten.lt, aten.le, aten.gt, aten.ge, aten.sign, aten.sgn, aten.heaviside, aten.argmax, aten.argmin}
_WRAPS = {aten.remainder, aten.fmod, aten.frac}
_FOLDS = {aten.abs, aten.atan2}  # x / |x| jumps, and so does an angle, where x changes sign
_CUTS = {aten.threshold, aten.hardshrink}
_PAIRS, _HALVINGS = 1024, 16


class Jumps(NamedTuple):
    design: bool  # the likelihood of a given outcome jumps with a continuous design
    outcome: bool  # it jumps with a reparameterised outcome


_found: weakref.WeakKeyDictionary[Trial, Jumps] = weakref.WeakKeyDictionary()


def is_smooth(trial: Trial) -> bool:
    """Whether a gradient can flow through every design and outcome."""
    return not (trial.scored or trial.space.finite or any(find_jumps(trial)))


def find_jumps(trial: Trial) -> Jumps:
    """A model that could not be traced is taken to jump everywhere."""
    if trial not in _found:
        _found[trial] = _search(trial)
    return _found[trial]


@torch.no_grad()
def _search(trial: Trial) -> Jumps:
    survey, space = trial.survey, trial.space
    if trial.looped or trial.sampler.obstacle or space.to_design.obstacle:
        return Jumps(True, True)
    with seeded(0):
        rows = torch.randint(len(survey.draws.values), (_PAIRS,))
        values, context = (field[rows] for field in survey.draws)
        index = space.index(survey.part(trial.designs, values))
        x = torch.randn(_PAIRS, space.free) * torch.logspace(0, 0.7, _PAIRS)[torch.randperm(_PAIRS), None]
        x = x.clamp(-REACH, REACH).to(trial.dtype)
        design, u = space.decode(x, index, context), trial.prior.sample(_PAIRS)
        outcome = trial.draw_outcome(u, design.nan_to_num(), context)

    designs = trial.designs.columns(discrete=False)
    outcomes = torch.tensor([site.name not in trial.scored for site in trial.outcomes for _ in range(site.size)])
    clock = torch.zeros(2, dtype=torch.bool)
    past_designs, past_outcomes = (
        torch.cat([clock, designs, outcomes & False]),
        torch.cat([clock, designs & False, outcomes]),
    )
    likelihood = trial.prior.coordinates(u), survey.part(survey.per_trial, values), design, outcome, context
    decoding = space.centre + space.spread * x, space.candidates[index], context

    def through(past: Tensor, in_likelihood: dict[int, Tensor], in_decoding: dict[int, Tensor]) -> bool:
        return (
            _jumps(trial.density, likelihood, {**in_likelihood, 4: past})
            or _jumps(space.to_design, decoding, {**in_decoding, 2: past})
            or (space.weigh is not None and _jumps(space.weigh, decoding[1:], {1: past}))
        )

    everywhere = torch.ones(space.free, dtype=torch.bool)
    return Jumps(through(past_designs, {2: designs}, {0: everywhere}), through(past_outcomes, {3: outcomes}, {}))


def _jumps(fn: Batched, args: tuple[Tensor, ...], movable: dict[int, Tensor]) -> bool:
    """Whether `fn` jumps as the marked columns of the numbered arguments move.

    Many comparisons are harmless, as in `where(x > 0, x, 0)`, so the graph only says where to look. We then bisect
    between pairs of rows for a change that stays much larger than its neighbours.
    """
    movable = {i: columns for i, columns in movable.items() if columns.any()}
    if fn.obstacle or not movable:
        return bool(movable)
    nodes = fn.nodes()
    sources = [node for i, node in enumerate(nodes[: len(args)]) if i in movable]
    moved = downstream(nodes, lambda node: node in sources)
    steps = [node for node in nodes if node in moved and (_is_stair(node) or _is_switch(node))]
    if not steps:
        return False
    probe = _exposing(fn, steps)
    rounded = [given for node in steps if _is_stair(node) for given in node.all_input_nodes if given in moved]
    inputs = _exposing(fn, rounded, sides=False)

    def at(share: Tensor, view: Batched = probe) -> Tensor:
        mixed = [
            torch.where(movable[i], a.lerp(a.roll(1, 0), share), a) if i in movable else a for i, a in enumerate(args)
        ]
        return view(*mixed).double().nan_to_num(torch.nan, 1e30, -1e30)

    width = fn(*(arg[:1] for arg in args)).shape[-1]
    low = args[0].new_zeros(_PAIRS, 1)
    high = low + 1
    if ((at(low, inputs) - at(high, inputs))[:, width:].abs() > 0).any():
        return True
    start = at(low)[:, width:]
    crossing = ((at(high)[:, width:] - start).abs() > 0).any(1, keepdim=True)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        crossed = ((at(middle)[:, width:] - start).abs() > 0).any(1, keepdim=True)
        low, high = low.where(crossed, middle), middle.where(crossed, high)
    gap = 16 * (high - low)
    before, left, right, after = (at(share)[:, :width] for share in (low - gap, low, high, high + gap))
    typical = (left - left.nanmedian(0).values).abs().nanmedian(0).values.clamp(max=1)
    smooth = 4 * ((left - before).abs() + (after - right).abs()) + 1e-4 * (typical + left.abs())
    return bool((crossing & ((right - left).abs() > smooth)).any())


def _kind(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_switch(node: fx.Node) -> bool:
    is_index = node.target is operator.getitem and not node.meta["float"]  # from sort, topk or max over an axis
    return is_index or _kind(node) in _SWITCHES | _WRAPS | _FOLDS | _CUTS


def _is_stair(node: fx.Node) -> bool:
    """Whether the node rounds a number. Rounding is a jump however fine it is, as its gradient is always zero."""
    if _kind(node) is aten._to_copy:
        return node.all_input_nodes[0].meta["float"] and not node.meta["float"]
    return _kind(node) in _STAIRS or node.kwargs.get("rounding_mode") is not None


def _side(kind: object, taken: Tensor, given: Tensor, period: Tensor | float = 1) -> Tensor:
    if kind in _WRAPS:
        return ((given - taken) / period).round()
    if kind in _CUTS:
        return given == taken
    return given > 0 if kind in _FOLDS else taken


def _exposing(fn: Batched, steps: list[fx.Node], sides: bool = True) -> Batched:
    """`fn`, with the side that each of `steps` took, or else its value, appended to its result."""
    assert isinstance(fn.fn, fx.GraphModule)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    result = graph.graph_copy(fn.fn.graph, copies)
    graph.output((result, [(copies[step], fx.map_arg(step.args[:2], copies.__getitem__)) for step in steps]))
    module = fx.GraphModule(fn.fn, graph)

    def call(*args: Tensor) -> Tensor:
        value, found = module(*args)
        parts = [value]
        for step, (taken, given) in zip(steps, found):
            parts.append(_side(_kind(step), taken, *given) if sides else taken)
        return torch.cat([part.reshape(-1).to(value.dtype) for part in parts])

    return Batched(call, fusable=False)
