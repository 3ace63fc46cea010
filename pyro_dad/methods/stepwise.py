"""The default gradient wherever the pathwise one does not hold: total information, one trial at a time."""

import torch
from torch import Tensor

from ..tracing.sites import Trials
from ..tracing.space import REACH
from ..tracing.trial import Trial
from .one_step import OneStep
from .particles import Particles, resample, shaped_jumps, take
from .rollout import Roller, Rollout
from .whole_history import CROWDED, Estimator, Objective, centred, gradient_only

_CROWDED_TRIALS = 0.04  # θ₀'s mean share over all trials, most of which have broad posteriors
_MOVED_DRAWS = 16
_MOVED_TRIALS = 30


class Stepwise(Estimator):
    """Total information is Σ_t E[I(θ; y_t | earlier trials)], and each term is a sum over one trial's outcomes.

    The gradient has two parts. The one-step part moves each design towards a larger gain on its own trial. The
    look-ahead part, weighted by `look_ahead`, makes outcomes and designs likelier that lead to larger gains later.
    With weight 1 the sum is the full gradient, up to O(1 / `draws`), the number of particles for each trial.

    Finite designs, and continuous ones where the model jumps, have no gradient through the model. There the policy is
    random, and `rivals` of its designs are compared on each trial. `curiosity` weighs a bonus for its entropy.

    The policy also turns random once posteriors are sharp, if a continuous outcome has no pathwise gradient. The score
    of a precise reading is mostly noise, and the chance that it is censored is all but a step.
    """

    def __init__(
        self,
        trial: Trial,
        roller: Roller,
        batch: int,
        L: int,
        draws: int,
        moves: int,
        rivals: int,
        reparameterised: bool,
    ) -> None:
        super().__init__(trial, roller, batch, L)
        self.draws, self.moves, self._rivals_if_random = draws, moves, rivals
        self.look_ahead, self.curiosity = 1.0, 0.0
        self._one_step = OneStep(trial, sampled=max(2, draws // 2), reparameterised=reparameterised)
        self._scores_readings = any(not trial.outcomes[name].discrete for name in trial.scored)
        self._own = trial.kernel(self.sources[0].each_eagerly)

    @property
    def rivals(self) -> int:
        return self._rivals_if_random if self.roller.randomised or self.roller.space.finite else 1

    def __call__(self) -> Objective:
        if self.sharp and self._scores_readings:
            self.roller.randomise()
        truth = self.trial.prior.sample(self.batch)
        rollout = self.roller(truth)
        trials, (n, T) = rollout.trials, rollout.candidate.shape
        x, index, designs = self._rivals(rollout)
        contexts = trials.contexts
        if self.roller.randomised or not self.roller.space.free:
            designs, contexts = designs.detach(), contexts.detach()

        def measure(source: Particles) -> tuple[Tensor, ...]:
            particles, weights = self._posteriors(source, truth, trials.detach())
            found = self._one_step(particles, designs.flatten(0, 1), contexts.flatten(0, 1))
            return tuple((part * weights[:, None]).unflatten(0, (n, T)) for part in found)

        gains, own_gains = self.net(measure)
        information = gains[..., 0].detach().sum(1)
        proposed = ~rollout.overridden
        surrogate = gains.mean(2).sum(1)
        chosen = gradient_only(self.roller.log_choice(rollout, x, index)) * proposed[..., None]
        if self.rivals > 1:
            surrogate = surrogate + (centred(gains, 2) * chosen).mean(2).sum(1)
        if self.curiosity and self.roller.space.finite:
            shares = rollout.log_shares.clamp(min=-60)
            surrogate = surrogate - self.curiosity * information.mean() / T * gradient_only(
                (shares.exp() * shares).sum((1, 2))
            )
        if self.look_ahead and T > 1:
            surrogate = surrogate + self.look_ahead * self._later(
                truth, rollout, chosen[..., 0], gains[..., 0], own_gains[..., 0]
            )
        undisturbed = proposed.all(1)
        return Objective(surrogate.mean(), information.where(undisturbed, 0).sum() / undisturbed.sum())

    def regime(self) -> tuple[bool, ...]:
        return *super().regime(), self.sharp, bool(self.look_ahead), bool(self.curiosity)

    def sharpen(self) -> None:
        """Sharp posteriors give some rollouts wild gradients, and a few moved particles beat many unmoved ones."""
        super().sharpen()
        self.roller.clip, self.draws = True, min(self.draws, _MOVED_DRAWS)

    def _later(self, truth: Tensor, rollout: Rollout, chosen: Tensor, gains: Tensor, own_gains: Tensor) -> Tensor:
        def to_go(rewards: Tensor) -> Tensor:
            return centred(rewards.sum(1, keepdim=True) - rewards.cumsum(1))

        surrogate = to_go(gains) * chosen
        if self.roller.space.free and not self.roller.randomised:
            # An outcome's score depends on θ₀, so its reward must be θ₀'s own share of the later gains.
            surrogate = surrogate + to_go(own_gains) * gradient_only(
                self._own(truth[..., None], rollout.trials)[..., 0]
            )
        return surrogate.sum(1)

    def _rivals(self, rollout: Rollout) -> tuple[Tensor, Tensor, Tensor]:
        """The points, candidates and designs to compare, each (n, T, rivals, ...). The first is the one used."""
        x, index = rollout.x[:, :, None], rollout.candidate[..., None]
        if self.rivals == 1:
            return x, index, rollout.trials.designs[:, :, None]
        space, more = self.roller.space, self.rivals - 1
        if space.finite:
            mass = rollout.log_shares.detach().exp().cumsum_(2)
            levels = torch.rand(*index.shape[:2], more, dtype=mass.dtype) * mass[..., -1:] * (1 - 1e-6)
            index = torch.cat([index, torch.searchsorted(mass, levels, right=True).clamp(max=mass.shape[2] - 1)], 2)
        if self.roller.randomised:
            noise = torch.randn(*x.shape[:2], more, space.free, dtype=torch.float32)
            x = torch.cat([x, rollout.centre[:, :, None] + self.roller.spread()[:, None] * noise], 2).detach()
        index = index.expand(-1, -1, self.rivals)
        return x, index, space.decode(x.clamp(-REACH, REACH), index, rollout.trials.contexts[:, :, None])

    @torch.no_grad()
    def _posteriors(self, source: Particles, truth: Tensor, trials: Trials) -> tuple[Tensor, Tensor]:
        """Particles `(n * T, D, draws)` of the posterior before each trial, and the weight of each such posterior.

        The first particle is θ₀, which is one such draw.
        """
        (n, T), truth = trials.weights.shape, truth[..., None]
        pool = self.pool(source, truth[..., 0])
        pool = take(pool, pool[:, 0].argsort(1))  # so that systematic resampling spreads the draws evenly
        each, own = source.each(pool, trials), source.each_eagerly(truth, trials)
        before = each.new_zeros(n, T, self.L + 1)
        for t in range(1, T):
            torch.add(before[:, t - 1, :-1], each[:, t - 1], out=before[:, t, :-1])
        before[:, 1:, -1:] = own[:, :-1].cumsum(1)
        index = torch.cat([torch.full((n, T, 1), self.L), resample(before, self.draws - 1)], 2)
        particles = torch.where(
            index.flatten(1)[:, None] == self.L, truth, take(pool, index.flatten(1).clamp(max=self.L - 1))
        )
        particles = particles.unflatten(2, (T, self.draws)).transpose(1, 2).reshape(n * T, -1, self.draws)
        return self._spread_out(source, particles, trials, (index[..., 1:] == self.L).float().mean(2).flatten())

    def _spread_out(
        self, source: Particles, particles: Tensor, trials: Trials, crowding: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Moves the particles of those posteriors that the pool was too small for, where θ₀ crowds out the rest.

        Each move scores a whole history. So in a long experiment a random few stand for all, which keeps a step O(T).
        """
        weights = torch.ones_like(crowding)
        if not (self.moves and self.choose(source, crowding.mean() >= _CROWDED_TRIALS)):
            return particles, weights
        if not self.sharp:
            self.sharpen()
            particles = particles[..., torch.linspace(0, particles.shape[2] - 1, self.draws).long()]
        moves = self.moves if self.choose((source, "badly"), crowding.mean() > 2 * CROWDED) else max(1, self.moves // 2)
        T = trials.weights.shape[1]
        worst = crowding.topk(max(1, len(crowding) * 2 // 3)).indices
        if T > _MOVED_TRIALS:
            few = worst[torch.rand(len(worst)).topk(max(1, len(worst) * _MOVED_TRIALS // T)).indices]
            weights, worst = weights.index_fill(0, worst, 0).index_fill(0, few, len(worst) / len(few)), few
        earlier = trials.rows(worst // T)._replace(weights=(torch.arange(T) < (worst % T)[:, None]).to(particles.dtype))
        sensitivities = (
            source.sensitivities(particles[::T, :, 0], trials)[worst // T] * earlier.weights[..., None, None]
        )
        moved = source.move(particles[worst], earlier, shaped_jumps(particles[worst], moves, sensitivities))
        particles[worst, :, 1:] = moved[..., 1:]
        return particles, weights
