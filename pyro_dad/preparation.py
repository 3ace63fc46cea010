"""A policy made ready for live use: its fingerprint, and one whole trial as a single call."""

import copy
import hashlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.func import vmap
from torch.utils import _pytree as pytree

from .flattening import bad_designs
from .policy import Policy
from .process import seeded
from .strategy import State, Strategy
from .tracing.recording import record
from .tracing.trial import Trial

Leaves = list[Tensor]


class RecordedStep:
    """Checks a trial, updates the state and proposes. States go in and out as their tensors alone, which is quicker."""

    def __init__(self, run: Callable[..., tuple[Tensor, ...]], structure: pytree.TreeSpec) -> None:
        self._run, self._structure = run, structure

    def __call__(self, state: State | Leaves, design: Tensor, outcome: Tensor) -> tuple[Leaves, Tensor] | None:
        """The next state and design, or None if the trial needs a closer look."""
        leaves = pytree.tree_leaves(state) if isinstance(state, State) else state
        try:
            with torch.inference_mode(), torch.jit.optimized_execution(False):
                fine, proposal, *after = self._run(design, outcome, *leaves)
        except (RuntimeError, IndexError):  # a bad value used as an index
            return None
        return (after, proposal) if fine else None

    def state(self, leaves: Leaves) -> State:
        return pytree.tree_unflatten(leaves, self._structure)


class Prepared(NamedTuple):
    policy: Strategy
    fingerprint: str
    step: RecordedStep | None


_prepared: weakref.WeakKeyDictionary[Policy, Prepared] = weakref.WeakKeyDictionary()


def prepare(policy: Strategy) -> Prepared:
    """A network is copied, so that further training cannot change a run. Runs on the same weights share the copy."""
    mark = fingerprint(policy)
    if not isinstance(policy, Policy):
        return Prepared(policy, mark, None)
    if policy not in _prepared or _prepared[policy].fingerprint != mark:
        frozen = copy.deepcopy(policy, {id(policy.space): policy.space}).eval().requires_grad_(False)
        _prepared[policy] = Prepared(frozen, mark, _record_step(frozen))
    return _prepared[policy]


def fingerprint(policy: Strategy) -> str:
    """A digest of a policy's kind, weights and design space, which saving and loading leave the same."""
    space = policy.space
    sites = [(s.name, tuple(s.shape), float(s.lower), float(s.upper)) for s in (*space.designs, *space.outcomes)]
    digest = hashlib.sha256(repr((sites, space.max_uses)).encode())
    for part in (space.centre, space.spread, space.candidates, space.base_weights, *_contents(policy)):
        digest.update(part.double().numpy(force=True).tobytes() if isinstance(part, Tensor) else part.encode())
    return "dad-" + digest.hexdigest()[:16]


def _contents(policy: Strategy | nn.Module) -> Iterator[Any]:
    yield type(policy).__name__
    if isinstance(policy, nn.Module):
        yield from (value for _, value in sorted(policy.state_dict().items()) if isinstance(value, Tensor))
        return
    for name, value in sorted(vars(policy).items()):
        if isinstance(value, Strategy | nn.Module):
            yield from _contents(value)
        elif isinstance(value, Trial):  # a baseline that computes from its model changes with the prior
            yield value.survey.findings.log_density[:16]
        elif isinstance(value, Tensor) and not name.startswith("_"):
            yield value
        elif isinstance(value, int | float | str) and not name.startswith("_") and name != "T":
            yield f"{name}={value}"
        elif callable(value) and not name.startswith("_"):
            yield getattr(value, "__qualname__", "")


def _record_step(policy: Policy) -> RecordedStep | None:
    """Checking, updating and proposing are some 150 tiny operations, so Python's overhead is nearly all their cost.

    Recorded, and run by torch's own interpreter, they take a quarter of the time, with no wait for a compiler. A
    network that branches on values, draws random numbers or has a growing state gets None, and runs as it is written.
    """
    space = policy.space

    def advance(design: Tensor, outcome: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
        before = pytree.tree_unflatten(leaves, structure)
        after = policy.update(before, design, outcome)
        proposal = policy.choose(after.memory, after.position)
        fine = space.admits(design, outcome, before.position.context).all() & (proposal == proposal).all()
        if space.finite:
            fine = fine & ~bad_designs(space, design).any() & (space.log_weights(after.position).amax() > -torch.inf)
        return fine, proposal, *pytree.tree_leaves(after)

    if any(part and part.obstacle for part in (space.to_design, space.to_coordinates, space.admits, space.weigh)):
        return None
    try:
        with seeded(0), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's notices about its tracer
            state = policy.start(1)
            leaves, structure = pytree.tree_flatten(state)
            outcome = [min(max(1.0, site.lower), site.upper) for site in space.outcomes for _ in range(site.size)]
            example = policy.propose(state), torch.tensor([outcome], dtype=space.outcomes.dtype), *leaves
            # vmap refuses whatever a recording would silently freeze, such as .item() and .numpy().
            results = vmap(advance)(*(value[None].clone() for value in example))
            if [(new.shape[1:], new.dtype) for new in results[2:]] != [(old.shape, old.dtype) for old in leaves]:
                return None
            graph = _without_literals(record(advance, *example))
            step = RecordedStep(
                torch.jit.freeze(torch.jit.trace(graph, example, check_trace=False).eval()).forward, structure
            )
    except Exception:
        return None
    step(state, *example[:2])  # the first call is the slow one
    return step


def _without_literals(module: fx.GraphModule) -> fx.GraphModule:
    """Builds constant tensors once, and not on each call."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.full.default):
        module.register_buffer(node.name, torch.ops.aten.full(*node.args, **node.kwargs))
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(module.graph.get_attr(node.name))
        module.graph.erase_node(node)
    module.recompile()
    return module
