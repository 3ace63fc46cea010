"""Sequential PCE as a Pyro loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer import ELBO

from . import team
from .compatibility import require_compatible
from .devices import CPU, Device, require_device
from .errors import ModelError, require_count
from .methods.offload import Offloaded, twin_of
from .methods.rollout import Roller
from .methods.sizes import default_sizes, require_memory
from .methods.stepwise import Stepwise
from .methods.whole_history import Enumerate, Estimator, Objective, Pathwise, Score
from .param_store import register
from .policy import Policy
from .process import flushed_denormals
from .strategy import play
from .tracing.jumps import find_jumps, is_smooth
from .tracing.relocation import relocated
from .tracing.trial import Trial

GRADIENTS = ("auto", "pathwise", "enumerate", "score")
_STEPS_BEFORE_COMPILING = 50
_MOST_SKIPPED = 20
_MOST_TRIALS = 5000
_GPU_SCALE = 8


class SequentialPCE(ELBO):
    """The negative of sequential prior contrastive estimation (Foster et al., 2021), a lower bound on information:

        sPCE = E log [ p(h | θ₀) / mean(p(h | θ₀), …, p(h | θ_L)) ]

    for a history h of T trials that the policy makes under θ₀, and L further draws of the prior.

    >>> policy = dad.Policy(model, T=10)
    >>> svi = SVI(model, policy, pyro.optim.Adam({"lr": 2e-3}), loss=dad.SequentialPCE(T=10))
    >>> losses = [svi.step() for _ in range(500)]

    A step whose gradient is not finite changes nothing. Twenty more of those than of good ones raise `ModelError`.

    Args:
        T: The number of trials.
        gradient: "pathwise", "enumerate" and "score" are the paper's plain, unbiased estimators. "auto" picks
            "posterior-pathwise" for smooth models with continuous outcomes, and "stepwise" for all others.
        batch, L: The rollouts in a step, and the contrastives that they share. The defaults suit the model's cost.
        draws: The posterior draws that are differentiated, for each history or, if stepwise, for each trial.
        moves: The Metropolis steps that "auto" applies to those draws.
        look_ahead: How much the stepwise gradient weighs later trials. 1 is the full gradient and 0 the one-step one.
        overrides: The share of designs that stepwise training replaces at random, as a lab might.
        compile: Whether to compile. By default that happens after 50 steps.
        device: "cuda" makes the rollouts and their gradient on a GPU, with a larger batch. The policy stays on the CPU.
    """

    def __init__(
        self,
        T: int,
        gradient: str = "auto",
        *,
        batch: int | None = None,
        L: int | None = None,
        draws: int | None = None,
        moves: int | None = None,
        look_ahead: float = 1.0,
        overrides: float = 0.0,
        compile: bool | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        if gradient not in GRADIENTS:
            raise ValueError(f"gradient must be one of {GRADIENTS}, not {gradient!r}.")
        self.T, self.gradient, self.compile = require_count("T", T), gradient, compile
        if self.T > _MOST_TRIALS:
            raise ValueError(f"T is {self.T:,}, and the limit for training is {_MOST_TRIALS:,} trials.")
        given = {"batch": (batch, 2), "L": (L, 1), "draws": (draws, 2), "moves": (moves, 0)}
        self._sizes = {name: require_count(name, n, least) for name, (n, least) in given.items() if n is not None}
        self.look_ahead, self.overrides, self.curiosity = look_ahead, overrides, 0.01
        self.leash = 0.0  # see `Roller`
        self.device = require_device(device)
        self.scale = 1 if self.device == CPU else _GPU_SCALE  # of the default batch
        self._bound: tuple[Any, Policy, Estimator] | None = None
        self._trial: Trial
        self._measure: Callable[[], Objective]
        self._steps = self._skipped = 0
        self.succeeded = False  # whether any step has been finite

    def estimator(self, model: Any, policy: Policy) -> Estimator:
        """The estimator for this model and policy, made on first use."""
        if self._bound is None or self._bound[0] is not model or self._bound[1] is not policy:
            if not isinstance(policy, Policy):
                raise TypeError(f"SequentialPCE trains a dad.Policy in the guide's place, not {policy!r}.")
            if policy.T != self.T:
                raise ValueError(f"The policy was made for T={policy.T}, but the loss is for T={self.T}.")
            trial = Trial.of(model, self.T)
            require_compatible(policy.space, trial.space)
            policy.gradient, estimator = self._choose(trial, policy)
            self._bound, self._trial = (model, policy, estimator), trial
            self._measure = estimator if self.device == CPU else Offloaded(estimator, policy, self.device)
        return self._bound[2]

    @property
    def sharp(self) -> bool:
        """Whether stepwise training has met posteriors too sharp for its pool."""
        return self._bound is not None and self._bound[2].sharp

    def differentiable_loss(self, model: Any, guide: Policy) -> torch.Tensor:
        """The loss for one batch, as a tensor whose gradient is the estimator's."""
        surrogate, information = self._objective(model, guide)
        return -(information + (surrogate - surrogate.detach()))

    def loss(self, model: Any, guide: Policy) -> float:  # type: ignore[override]
        with torch.no_grad():
            return -float(self._objective(model, guide).information)

    @flushed_denormals()
    @torch.enable_grad()
    def loss_and_grads(self, model: Any, guide: Policy) -> float:
        guide.zero_grad()
        surrogate, information = self._objective(model, guide)
        if surrogate.requires_grad:
            (-surrogate).backward()
        grads = [p.grad for p in guide.parameters() if p.grad is not None]
        team.average([*grads, information])
        norm = float(torch.nn.utils.get_total_norm(grads))
        if self.gradient == "auto":
            self.estimator(model, guide).note_gradient(norm)
        if math.isfinite(norm) and not information.isnan():
            self._skipped, self.succeeded = max(0, self._skipped - 1), True
            register(guide)
        else:
            guide.zero_grad()
            self._skipped += 1
            if self._skipped >= _MOST_SKIPPED:
                self.explain_failure(self._trial, guide)
        return -float(information)

    def _objective(self, model: Any, policy: Policy) -> Objective:
        estimator = self.estimator(model, policy)
        self._steps += 1
        estimator.trial.switch.on = self._steps > _STEPS_BEFORE_COMPILING if self.compile is None else self.compile
        estimator.roller.leash = self.leash
        if isinstance(estimator, Stepwise):
            estimator.look_ahead, estimator.curiosity = self.look_ahead, self.curiosity
        policy.train()
        try:
            return self._measure()
        finally:
            policy.eval()

    def _choose(self, trial: Trial, policy: Policy) -> tuple[str, Estimator]:
        jumps, smooth, space = find_jumps(trial), is_smooth(trial), policy.space
        randomised = jumps.design and space.free > 0
        name = self.gradient if self.gradient != "auto" else "posterior-pathwise" if smooth else "stepwise"
        if name == "pathwise" and not smooth:
            raise _no_gradient(
                trial, name, (*trial.scored, *(trial.outcomes.names if jumps.outcome and not randomised else ()))
            )
        if name == "enumerate" and (randomised or space.finite):
            raise _no_gradient(trial, name, ())
        sizes = default_sizes(trial, name == "stepwise", self.scale)._replace(**self._sizes)
        require_memory(trial, sizes, name in ("stepwise", "score"), self.device)
        trial = relocated(trial, self.device)
        policy = policy if self.device == CPU else twin_of(policy, trial, self.device)
        batch, L, draws, moves, _ = sizes
        with self.device:
            if name == "stepwise":
                roller = Roller(trial, policy, False, randomised, clip=False, overrides=self.overrides)
                return name, Stepwise(trial, roller, *sizes, reparameterised=not any(jumps))
            plain = name != "posterior-pathwise"
            roller = Roller(trial, policy, name.endswith("pathwise"), randomised, clip=not plain)
            if name.endswith("pathwise"):
                return name, Pathwise(trial, roller, batch, L, draws, 0 if plain else moves)
            return name, (Score if name == "score" else Enumerate)(trial, roller, batch, L)

    def explain_failure(self, trial: Trial, policy: Policy) -> None:
        """Raises the `ModelError` that best explains why steps are not finite."""
        self._skipped = 0
        trials = play(trial, policy, trial.prior.sample(8 if trial.looped else 1024))
        others = trial.prior.sample(1, 1, 4 if trial.looped else 16)
        trial.require_valid(others, trials.designs[:, :, None], trials.contexts[:, :, None])
        raise ModelError(
            f"The gradient through {' and '.join(map(repr, trial.outcomes.names))} is persistently not finite. Look "
            "for a square root, norm, power or logarithm that reaches zero, also in the unused branch of a "
            "torch.where, and add a small constant inside it."
        )

    def _get_trace(self, *args: Any) -> Any:
        raise NotImplementedError("SequentialPCE scores rollouts, not traces.")


def _no_gradient(trial: Trial, name: str, outcomes: tuple[str, ...]) -> ModelError:
    why = (
        f"outcome {outcomes[0]!r}, which is discrete, censored, or has a support that moves"
        if outcomes
        else f"design {trial.designs.names[0]!r}, which is finite, or enters {trial.outcomes.names[0]!r} through a "
        "step, the edge of its support, or code that cannot be traced"
    )
    return ModelError(f"gradient={name!r} cannot differentiate through {why}. Use gradient='auto' or 'score'.")
