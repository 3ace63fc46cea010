"""The trained policy: a design network, and all that it needs to speak the model's units."""

import copy
import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .encoding import CandidateCodebook, OutcomeEncoder
from .networks import Recurrent, Sizes
from .process import seeded
from .strategy import RandomDesigns, Strategy, play, require_supply
from .tracing.space import REACH, DesignSpace, Position
from .tracing.trial import Trial


class Check(NamedTuple):
    """One point of a training curve: a lower bound on the information, in nats, from held-back rollouts."""

    step: int
    seconds: float
    information: float
    se: float


class Policy(Strategy, nn.Module):
    """A network that maps the trials so far to the next design. `policy(history)` gives that design by site name.

    A new policy is untrained: use `dad.fit`, or `SVI(model, policy, optim, loss=dad.SequentialPCE(T))`. It holds its
    own copy of `network`, which is `dad.networks.Recurrent()` by default.

    Attributes:
        T: The number of trials that it is made for.
        gradient: The estimator that trained it, or None.
        curve: The `Check`s that `fit` made.
        training_seconds: The time that `fit` took.
    """

    def __init__(self, model: Any, T: int, network: nn.Module | None = None) -> None:
        trial = Trial.of(model, T)
        self._assemble(trial.space, trial.T, Recurrent() if network is None else network)
        with seeded(0), torch.no_grad():
            require_supply(trial)
            latents = trial.prior.sample(math.ceil((128 if trial.looped else 4096) / trial.T))
            trials = play(trial, RandomDesigns(trial.space, trial.T), latents)
            self.outcome_encoder.calibrate(trials.outcomes.flatten(0, 1))
            if self.codebook:
                self.codebook.calibrate(trial)

    @classmethod
    def blank(cls, space: DesignSpace, T: int, network: nn.Module) -> "Policy":
        """A policy made without a model, ready for `load_state_dict`."""
        policy = cls.__new__(cls)
        policy._assemble(space, T, network)
        return policy

    def _assemble(self, space: DesignSpace, T: int, network: nn.Module) -> None:
        nn.Module.__init__(self)
        methods = ("start", "propose", "update")
        if not isinstance(network, nn.Module) or not all(hasattr(network, name) for name in methods):
            raise TypeError(
                "network must be an nn.Module with start, propose and update methods, such as "
                f"dad.networks.SumPool(), not {network!r}."
            )
        self.space, self.T = space, T
        self.gradient: str | None = None
        self.curve: list[Check] = []
        self.training_seconds = 0.0
        self.outcome_encoder = OutcomeEncoder(space.outcomes)
        self.codebook = CandidateCodebook(len(space.candidates)).float() if space.finite else None
        self.sizes = Sizes(space.free + (self.codebook.size if self.codebook else 0), self.outcome_encoder.size, T)
        self.network: Any = copy.deepcopy(network)
        getattr(self.network, "build", lambda sizes: None)(self.sizes)
        self.network.float()
        # The width of the random offsets that training adds where the model has no usable gradient.
        self.log_exploration = nn.Parameter(torch.zeros(T, space.free, dtype=torch.float32))
        self.eval()

    def clock(self, position: Position) -> Tensor:
        """The trial number that the network sees. Past T it stays at the last one."""
        return position.context[0, 0].clamp(max=self.T - 1).long()

    def emit(self, memory: Any, position: Position) -> Tensor:
        """The network's point: x for the continuous designs, then a place in the codebook for the finite ones."""
        point = self.network.propose(memory, self.clock(position))
        if point.shape != (position.context.shape[0], self.sizes.design):
            raise ValueError(f"The network must propose (n, {self.sizes.design}) numbers, not {tuple(point.shape)}.")
        if self.training:  # `Roller` decides what gradient a clamped point gets
            return point.detach().clamp(-REACH, REACH) + (point - point.detach())
        return point.clamp(-REACH, REACH)

    def logits(self, point: Tensor, position: Position) -> Tensor:
        """Scores for the candidates, with -inf for those not allowed now."""
        assert self.codebook is not None
        scores = self.codebook.scores(point[:, self.space.free :])
        return scores.masked_fill(self.space.log_weights(position) == -math.inf, -math.inf)

    def remember(self, memory: Any, position: Position, x: Tensor, index: Tensor, outcome: Tensor) -> Any:
        """The network's state after a trial whose design had the point x and the candidate number `index`."""
        return self.network.update(memory, self.seen(x, index), self.outcome_encoder(outcome), self.clock(position))

    def seen(self, x: Tensor, index: Tensor) -> Tensor:
        """A design as the network sees it."""
        return torch.cat([x.float(), self.codebook.features[index]], 1) if self.codebook else x.float()

    def begin(self, n: int) -> Any:
        return self.network.start(n)

    def choose(self, memory: Any, position: Position) -> Tensor:
        point = self.emit(memory, position)
        index = self.logits(point, position).argmax(1) if self.codebook else point.new_zeros(1, dtype=torch.int64)
        return self.space.decode(point[:, : self.space.free], index, position.context)

    def absorb(self, memory: Any, position: Position, design: Tensor, outcome: Tensor, answered: Tensor | None) -> Any:
        x = self.space.encode(design, position.context)
        after = self.remember(memory, position, x, self.space.index(design), outcome)
        if answered is None:
            return after
        return tree_map(lambda new, old: new.where(answered.reshape(-1, *[1] * (new.ndim - 1)), old), after, memory)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a data-only file that `dad.load` opens without the model's code."""
        from .storage import save

        save(self, path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained ONNX file that works in the model's own units."""
        from .export import export

        export(self, path)
