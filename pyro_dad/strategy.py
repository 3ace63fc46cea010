"""What every policy, trained or not, has in common, and how one is played against a model."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .flattening import flatten
from .history import History
from .tracing.densities import pick
from .tracing.sites import Trials, tables_checked
from .tracing.space import REACH, DesignSpace, Position
from .tracing.trial import Trial


class State(NamedTuple):
    """A batch of experiments in progress. It is a value: nothing changes it in place."""

    position: Position
    memory: Any


class Strategy:
    """A rule for choosing each design from the trials so far. Subclasses write `begin`, `choose` and `absorb`.

    `start`, `propose` and `update` work on n experiments at once, with flat designs and outcomes `(n, size)`.
    """

    space: DesignSpace
    T: int

    def begin(self, n: int) -> Any:
        """The memory before any trial."""

    def choose(self, memory: Any, position: Position) -> Tensor:
        """The next designs."""
        raise NotImplementedError

    def absorb(self, memory: Any, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None) -> Any:
        """The memory after a trial made at `position`. `answered` is a mask of the n, or None if all were."""
        return memory

    @torch.no_grad()
    def start(self, n: int) -> State:
        return State(self.space.start(n), self.begin(n))

    @torch.no_grad()
    def propose(self, state: State) -> Tensor:
        with tables_checked(self.space.designs, state.position.context[:1, 0].sum()):
            design = self.choose(state.memory, state.position)
        self.space.require_room(design, state.position)
        return design

    @torch.no_grad()
    def update(self, state: State, design: Tensor, outcome: Tensor, answered: Tensor | None = None) -> State:
        memory = self.absorb(state.memory, state.position, design, outcome, answered)
        return State(self.space.advance(state.position, design, outcome, answered), memory)

    def replay(self, trials: Trials) -> State:
        """The state after these histories, whatever chose their designs."""
        state = self.start(len(trials.designs))
        for design, outcome, weight in zip(*(f.unbind(1) for f in (trials.designs, trials.outcomes, trials.weights))):
            state = self.update(state, design, outcome, None if weight.all() else weight > 0)
        return state

    def __call__(self, history: History) -> dict[str, Tensor]:
        """The next design, by site name, for a history or a batch of them."""
        trials, batch = flatten(history, self.space)
        design = self.propose(self.replay(trials))
        return self.space.designs.unpack(design.reshape(*batch, design.shape[-1]))


class RandomDesigns(Strategy):
    """Draws each design from its site's own distribution, within `constraint` and `max_uses`."""

    def __init__(self, space: DesignSpace, T: int) -> None:
        self.space, self.T = space, T

    def choose(self, memory: None, position: Position) -> Tensor:
        return self.space.sample(position)


@torch.no_grad()
def play(trial: Trial, strategy: Strategy, u: Tensor) -> Trials:
    """Simulates one whole experiment for each row of latents."""
    state, designs, outcomes = strategy.start(len(u)), [], []
    for t in range(trial.T):
        design = strategy.propose(state)
        designs.append(design.to(trial.dtype))
        context = state.position.context.to(trial.dtype)
        trial.require_valid(u, designs[-1], context)
        outcomes.append(trial.draw_outcome(u, designs[-1], context))
        if t + 1 < trial.T:
            state = strategy.update(state, design, outcomes[-1].to(design.dtype))
    return Trials.of(torch.stack(designs, 1), torch.stack(outcomes, 1))


@torch.no_grad()
def require_supply(trial: Trial) -> None:
    """Raises `ModelError` if the design space runs out within T trials, going by its edges, where that is likeliest."""
    space = trial.space
    if not (trial.model.takes_past or space.max_uses or len(space.designs.names) > 1):
        return
    n = 8 if trial.looped else 64
    u, position = trial.prior.sample(n), space.start(n)
    for _ in range(trial.T):
        side = torch.randn(n, space.free + 1, dtype=trial.dtype).sign()
        side[0], side[1] = 1, -1  # two rollouts keep to one edge throughout
        allowed = space.log_weights(position) > -math.inf
        rank = 50 * side[:, -1:] * torch.arange(allowed.shape[1]) * (torch.arange(n) < n // 2)[:, None]
        design = space.decode(REACH * side[:, :-1], pick(rank.masked_fill(~allowed, -math.inf)), position.context)
        space.require_room(design, position)
        position = space.advance(position, design, trial.draw_outcome(u, design, position.context))
