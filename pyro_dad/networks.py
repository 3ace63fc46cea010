"""Design networks. They work in standardised coordinates and never see Pyro."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .errors import require_count

__all__ = ["Belief", "DesignNetwork", "Recurrent", "Sizes", "Static", "SumPool"]


@dataclass(frozen=True)
class Sizes:
    """What follows from the model: the lengths of an encoded design and outcome, and the number of trials."""

    design: int
    outcome: int
    T: int


class DesignNetwork(nn.Module):
    """The protocol: a start state, an update and a proposal, so that a rollout costs O(T).

    Any `nn.Module` with these four methods will do. A state is a tensor or a tuple of tensors, each with one row for
    each of n experiments. Designs `x` are `(n, sizes.design)` and outcomes `y` are `(n, sizes.outcome)`: both are
    float32 and of about unit scale. `t` is the number of trials done, as an int64 tensor with no axes.
    """

    def build(self, sizes: Sizes) -> None:
        """Creates the layers. Each policy calls this once, on its own copy of the network."""

    def start(self, n: int) -> Any:
        """The state before any trial."""
        raise NotImplementedError

    def propose(self, state: Any, t: Tensor) -> Tensor:
        """The next design."""
        raise NotImplementedError

    def update(self, state: Any, x: Tensor, y: Tensor, t: Tensor) -> Any:
        """The state after design `x` gave outcome `y`."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as plain data."""
        return {}


def _row(table: Tensor, t: Tensor) -> Tensor:
    """`table[t]`, without reading `t` into Python."""
    return table.index_select(0, t.reshape(1))


class SumPool(DesignNetwork):
    """The network of Foster et al. (2021): emitter(Σ encoder(x, y)). By their Theorem 3 the order of trials need not
    matter to an optimal policy, and this one ignores it. The defaults are the paper's, for location finding.

    Args:
        hidden: The width of each hidden layer.
        encoding: The length of the summed vector.
        encoder_layers, emitter_layers: The number of hidden layers before and after the sum.
    """

    def __init__(self, hidden: int = 256, encoding: int = 16, encoder_layers: int = 1, emitter_layers: int = 0) -> None:
        super().__init__()
        self.hidden, self.encoding = require_count("hidden", hidden), require_count("encoding", encoding)
        self.encoder_layers = require_count("encoder_layers", encoder_layers, least=0)
        self.emitter_layers = require_count("emitter_layers", emitter_layers, least=0)

    def build(self, sizes: Sizes) -> None:
        self.encoder = self._stack(sizes.design + sizes.outcome, self.encoder_layers, self.encoding)
        self.emitter = self._stack(self.encoding, self.emitter_layers, sizes.design)
        *_, weight, _ = self.emitter.parameters()
        weight.data /= sizes.T**0.5  # the sum grows with each trial

    def _stack(self, inputs: int, layers: int, outputs: int) -> nn.Sequential:
        widths = [inputs, *[self.hidden] * layers]
        body = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
        return nn.Sequential(*body, nn.Linear(widths[-1], outputs))

    def start(self, n: int) -> Tensor:
        return torch.zeros(n, self.encoding, dtype=torch.float32)

    def propose(self, state: Tensor, t: Tensor) -> Tensor:
        return self.emitter(state)

    def update(self, state: Tensor, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        return state + self.encoder(torch.cat([x, y], 1))

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("hidden", "encoding", "encoder_layers", "emitter_layers")}


class Recurrent(DesignNetwork):
    """The default: a gated recurrent network that remembers a few designs and works relative to them.

    It sees each design as a direction and a log distance from every remembered one, and places the next at a learned
    scale from a blend of them. So it can home in by orders of magnitude. It is not invariant to the order of trials.

    Args:
        width: The length of the hidden state.
        slots: The number of remembered designs.
        handover: Whether the two halves of the state trade places shortly before half-way, through a gate that training
            may close. What the network has learned about homing in on one thing then serves again for a second. Without
            it, a second phase appears only by chance, and no gradient can move the trial at which it begins.
    """

    def __init__(self, width: int = 64, slots: int = 4, handover: bool = False) -> None:
        super().__init__()
        self.handover = bool(handover)
        self.width, self.slots = require_count("width", width), require_count("slots", slots)

    def build(self, sizes: Sizes) -> None:
        width, slots, self.size = self.width, self.slots, sizes.design
        self.clock = nn.Parameter(0.1 * torch.randn(sizes.T, width))
        self.opening = nn.Parameter(0.3 * torch.randn(sizes.T, self.size))
        self.read = nn.Linear(self.size + sizes.outcome + slots * (self.size + 1), width)
        self.cell = nn.Linear(2 * width, 2 * width)
        self.store = nn.Linear(width, slots)
        self.think = nn.Linear(width, width)
        self.emit = nn.Linear(width, slots + 2 + 2 * self.size)
        with torch.no_grad():
            self.emit.weight.mul_(0.1)
            if self.handover:  # it starts out working from the first slot, with the second half of them spare
                self.handover_gate, self._handover_at = nn.Parameter(torch.tensor(0.5)), int(0.45 * sizes.T)
                self.emit.bias[0] += 3
                self.store.bias[(slots + 1) // 2 :] -= 3

    def start(self, n: int) -> tuple[Tensor, Tensor, Tensor]:
        zeros = self.clock.new_zeros
        return zeros(n, self.width), zeros(n, self.slots, self.size), zeros(n, self.size)

    def propose(self, state: tuple[Tensor, Tensor, Tensor], t: Tensor) -> Tensor:
        hidden, memory, last = state
        emitted = self.emit(silu(self.think(hidden) + _row(self.clock, t)))
        blend, offset, log_scale = emitted.split([self.slots + 2, self.size, self.size], 1)
        blend = blend.softmax(1)[..., None]  # of the memories, the last design and the centre of the space
        anchor = (blend[:, :-2] * memory).sum(1) + blend[:, -2] * last
        return anchor + (offset + _row(self.opening, t)) * (2 * log_scale).clamp(max=2).exp()

    def update(self, state: tuple[Tensor, Tensor, Tensor], x: Tensor, y: Tensor, t: Tensor) -> tuple[Tensor, ...]:
        hidden, memory, _ = state
        gap = x[:, None] - memory
        distance = (gap.square().sum(2, keepdim=True) + 1e-6).sqrt()
        seen = torch.cat([x, y, (gap / distance).flatten(1), distance.log().flatten(1) / 3], 1)
        seen = silu(self.read(seen) + _row(self.clock, t))
        gate, fresh = self.cell(torch.cat([seen, hidden], 1)).chunk(2, 1)
        hidden = hidden + gate.sigmoid() * (fresh.tanh() - hidden)
        memory = memory + (2 * self.store(hidden)).sigmoid()[..., None] * gap
        if self.handover:
            share = (6 * self.handover_gate).sigmoid() * (t == self._handover_at)
            hidden, memory = (part + share * (part.roll(part.shape[1] // 2, 1) - part) for part in (hidden, memory))
        return hidden, memory, x

    def settings(self) -> dict[str, Any]:
        return {"width": self.width, "slots": self.slots, **({"handover": True} if self.handover else {})}


class Static(DesignNetwork):
    """T designs that ignore all outcomes. Training it gives the Fixed baseline."""

    def build(self, sizes: Sizes) -> None:
        self.designs = nn.Parameter(0.1 * torch.randn(sizes.T, sizes.design))

    def start(self, n: int) -> Tensor:
        return self.designs.new_zeros(n, 1)

    def propose(self, state: Tensor, t: Tensor) -> Tensor:
        return state + 4 * _row(self.designs, t)  # a larger step for each unit of learning rate

    def update(self, state: Tensor, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        return state.clone()


class Belief(DesignNetwork):
    """Weights on fixed particles, and the design from a fixed list that has the most one-step information under them.

    It has tables in place of trained weights. `fit` fills them for models with few outcomes, and returns this network
    only if it clearly beats the trained one, as it does where the posterior has many modes.
    """

    points: Tensor
    answers: Tensor
    table: Tensor

    def __init__(self, particles: int, designs: int, outcomes: int) -> None:
        super().__init__()
        self.particles, self.designs = require_count("particles", particles), require_count("designs", designs)
        self.outcomes = require_count("outcomes", outcomes)

    def build(self, sizes: Sizes) -> None:
        self.register_buffer("points", torch.zeros(self.designs, sizes.design))
        self.register_buffer("answers", torch.zeros(self.outcomes, sizes.outcome))
        # For each design and particle: the chance of every outcome but the last, and then their entropy.
        self.register_buffer("table", torch.zeros(self.designs, self.outcomes, self.particles))

    def fill(self, points: Tensor, answers: Tensor, chances: Tensor) -> None:
        """Takes encoded designs and outcomes, and the chances `(designs, outcomes, particles)`."""
        self.points.copy_(points)
        self.answers.copy_(answers)
        self.table.copy_(torch.cat([chances[:, :-1], _entropy(chances)[:, None]], 1))

    def start(self, n: int) -> Tensor:
        return self.table.new_full((n, self.particles), 1 / self.particles)

    def propose(self, state: Tensor, t: Tensor) -> Tensor:
        means = (state @ self.table.flatten(0, 1).T).reshape(-1, self.designs, self.outcomes).transpose(1, 2)
        return self.points[(_entropy(_completed(means)) - means[:, -1]).argmax(1)]

    def update(self, state: Tensor, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        chances = _completed(self.table[(x[:, None] - self.points).square().sum(2).argmin(1)])
        answer = (y[:, None] - self.answers).square().sum(2).argmin(1)
        state = state * chances.gather(1, answer[:, None, None].expand(-1, 1, self.particles))[:, 0] + 1e-20
        return state / state.sum(1, keepdim=True)

    def settings(self) -> dict[str, Any]:
        return {"particles": self.particles, "designs": self.designs, "outcomes": self.outcomes}


def _completed(rows: Tensor) -> Tensor:
    """Rows of a `Belief` table, with the last outcome's chance in the entropy's place."""
    return torch.cat([rows[:, :-1], (1 - rows[:, :-1].sum(1, keepdim=True)).clamp(min=0)], 1)


def _entropy(chances: Tensor) -> Tensor:
    return -(chances * chances.clamp(min=1e-20).log()).sum(1)
