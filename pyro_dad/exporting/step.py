"""One trial of a live experiment as a pure function of tensors, with no branches, so that it can be exported."""

import functools
import math
import operator

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..strategy import State, Strategy
from ..tracing.space import DesignSpace

INPUTS = ("state", "design", "outcome", "missed")
OUTPUTS = ("next_state", "next_design", "accepted", "done")


class Step:
    """Records a trial, if it is a valid one, and proposes the next. docs/deployment.md describes the interface.

    The whole state is one row of numbers that starts as zeros, so a caller needs to know nothing of what is in it.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.space = strategy, strategy.space
        self.dtype = self.space.designs.dtype
        start = strategy.start(1)
        self._leaves, self._structure = tree_flatten(start)
        self._first = self._pack(start)
        self._zero_start = not self._first.any()
        self._choices = _choices(self.space)

    def opening(self) -> tuple[Tensor, ...]:
        """The inputs that ask for the first design: a state of zeros, and no trial to record."""
        design, outcome = (
            torch.full((1, layout.size), math.nan, dtype=self.dtype)
            for layout in (self.space.designs, self.space.outcomes)
        )
        return torch.zeros_like(self._first), design, outcome, torch.zeros(1, 1, dtype=torch.bool)

    def __call__(self, row: Tensor, shown: Tensor, outcome: Tensor, missed: Tensor) -> tuple[Tensor, ...]:
        space = self.space
        if not self._zero_start:
            row = row.where(row[:, :1] > 0, self._first)  # the first entry counts the trials
        before = self._unpack(row)
        design, outcome = self._nearest(shown), outcome.masked_fill(missed, 0)
        admitted = self._admitted(design, outcome, before.position.context)
        accepted = (design == shown).all(1, keepdim=True) & (admitted | missed)
        row = self._pack(self.strategy.update(before, design, outcome, ~missed[0])).where(accepted, row)

        position, memory = self._unpack(row)
        proposal = self.strategy.choose(memory, position).to(self.dtype)
        if space.weigh or space.max_uses:
            proposal = proposal.where(space.log_weights(position).amax(1, keepdim=True) > -math.inf, math.nan)
        return row, proposal, accepted, position.context[:, :1] >= self.strategy.T

    def _admitted(self, design: Tensor, outcome: Tensor, context: Tensor) -> Tensor:
        if self._choices:
            return functools.reduce(operator.or_, (outcome == choice for choice in self._choices))
        return self.space.admits(design, outcome, context).bool().all(1, keepdim=True)

    def _nearest(self, design: Tensor) -> Tensor:
        """`design` itself if it is valid. Otherwise a valid one, which is safe to compute with, even as an index."""
        space, design = self.space, design.where(design.abs() < math.inf, 0)
        if not space.finite:
            return design
        member = space.candidates[space.index(design)]
        return member.where(space.designs.columns(discrete=True), design) if space.free else member

    def _pack(self, state: State) -> Tensor:
        return torch.cat([leaf.reshape(1, -1).to(self.dtype) for leaf in tree_flatten(state)[0] if leaf.numel()], 1)

    def _unpack(self, row: Tensor) -> State:
        parts = iter(row.split([leaf.numel() for leaf in self._leaves if leaf.numel()], 1))
        leaves = [next(parts).reshape(leaf.shape).to(leaf.dtype) if leaf.numel() else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)


def _choices(space: DesignSpace) -> list[int]:
    """The allowed outcomes, if they are always the same few. Comparing with those is quicker than the general test."""
    site, (design, _, context, *_) = space.outcomes.sites[0], space.admits.nodes()
    if design.users or context.users or space.outcomes.size > 1 or not site.discrete or site.upper - site.lower > 3:
        return []
    values = torch.arange(site.lower, site.upper + 1, dtype=space.outcomes.dtype)[:, None]
    admitted = space.admits(space.candidates[:1], values, space.start(1).context)
    return values[admitted > 0].long().tolist()
