"""What a user should hear about a policy that has just been fitted."""

import torch

from .errors import warn
from .monitor import Monitor, clearly_above
from .policy import Policy
from .strategy import RandomDesigns, play
from .tracing.space import REACH


@torch.no_grad()
def advise(policy: Policy, monitor: Monitor) -> None:
    """Warns if the policy sticks at a bound, ignores outcomes, or does no better than random designs."""
    trial, space = monitor.trial, policy.space
    designs, _, contexts, _ = play(trial, policy, trial.prior.sample(8 if trial.looped else 128))
    x, index = space.encode(designs, contexts), space.index(designs)

    low, middle, high = (space.decode(torch.full_like(x, side * REACH), index, contexts) for side in (-1, 0, 1))
    at_bound = ((designs - low).abs() < 0.03 * (middle - low).abs()) | (
        (designs - high).abs() < 0.03 * (middle - high).abs()
    )
    stuck = at_bound.float().mean((0, 1)) > 0.9
    if stuck.any():
        warn(
            f"The policy sticks at a bound of design {space.designs.first_flagged(stuck)!r} on nearly every trial. If "
            "the experiment allows more, widen that range. If it has no bound, give it the one that your apparatus has."
        )

    varies = (designs.std(0) > 0.005 * (space.decode(torch.ones_like(x), index, contexts) - middle).abs().mean(0)).any()
    if trial.T > 1 and not varies:
        warn(
            "The policy ignores outcomes: it asks the same designs whatever the answers. That is best for some models, "
            "such as linear ones. Otherwise, train for longer."
        )

    random = monitor.score(baseline := RandomDesigns(space, trial.T))
    if not clearly_above(monitor.best_scores, random) and not monitor.near_ceiling(baseline, random):
        warn(
            f"The policy does no better than random designs on held-back rollouts ({monitor.best_scores.mean():.2f} "
            f"against {random.mean():.2f} nats). Train for longer, and check that the design affects the outcome and "
            "that the prior is not so narrow that there is nothing to learn."
        )
