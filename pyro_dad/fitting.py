"""`fit`: a loop over `SVI.step`, with a budget, a schedule and held-back checks."""

import math
import os
from typing import Any

import torch
from pyro.infer import SVI
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor, nn
from tqdm.auto import tqdm

from . import team
from .advice import advise
from .belief import belief_policy
from .budget import Budget
from .checkpoints import Checkpoint, saved_network
from .devices import Device
from .loss import SequentialPCE
from .monitor import Monitor, clearly_above, summarise
from .networks import Static
from .optim import Soap
from .param_store import release
from .plan import Plan, make_plan
from .policy import Check, Policy
from .process import flushed_denormals, fresh_seed, seeded
from .restarts import Restarts
from .schedule import Schedule
from .tracing.trial import Trial


def fit(
    model: Any,
    T: int,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    network: nn.Module | None = None,
    optim: PyroOptim | None = None,
    gradient: str = "auto",
    seed: int | None = None,
    device: Device = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Policy:
    """Trains a policy for T trials of `model`, and returns the best one seen on held-back rollouts.

    Ctrl-C ends training early, and returns the best so far.

    Args:
        model: A Pyro model of one trial, decorated with `dad.experiment`.
        seconds: A limit on the whole call, compilation included.
        steps: A limit on the gradient steps. With neither limit, a number that suits the model.
        network: See `dad.networks`. The policy trains a copy.
        optim: Any `pyro.optim` optimiser or scheduler, in place of the default and its learning-rate schedule.
        gradient: See `dad.SequentialPCE`.
        seed: Makes the fit repeatable on one machine, unless `seconds` is given.
        device: "cuda" trains on a GPU, with a larger batch and network. The policy that is returned is on the CPU.
        progress: Whether to show a bar, with the held-back information in nats.
        checkpoint: A file that is rewritten up to 12 times. If it exists, the fit carries on from it, and the limits
            count what was spent before.
    """
    budget, loss = Budget(seconds, steps), SequentialPCE(T, gradient, device=device)
    _require_options(optim, checkpoint)
    with seeded(seed), flushed_denormals():
        trial = Trial.of(model, T)
        plan = make_plan(trial, budget, loss, saved_network(checkpoint, trial) if network is None else network)
        plan = plan._replace(may_restart=network is None and optim is None and not trial.targeted)
        with seeded(team.agree(fresh_seed())):
            policy = Policy(trial, T, plan.network)
            monitor = Monitor(trial, policy, plan.check_time, loss.device)
            loss.estimator(trial, policy)
            rival = belief_policy(trial) if network is None and gradient == "auto" and plan.thorough else None
        rival_scores = monitor.score(rival) if rival else torch.zeros(0)  # now, so that its time counts in the budget
        try:
            with seeded(fresh_seed() + team.rank()):
                finished = _train(loss, optim, monitor, budget, plan, progress and not team.rank(), checkpoint)
        finally:
            release(policy)
        monitor.restore_best()
        policy.load_state_dict(team.agree(policy.state_dict()))
        if finished and rival:
            policy = _better_of(policy, rival, rival_scores, monitor, budget)
        if finished and not isinstance(network, Static) and not team.rank():
            advise(policy, monitor)
        trial.switch.reset()
    policy.training_seconds = budget.elapsed
    return policy


def _train(
    loss: SequentialPCE,
    optim: PyroOptim | None,
    monitor: Monitor,
    budget: Budget,
    plan: Plan,
    progress: bool,
    path: str | os.PathLike[str] | None,
) -> bool:
    """Runs until the budget ends, and says whether it got that far."""
    policy, trial, schedule = monitor.policy, monitor.trial, Schedule(loss.T, plan.rate, plan.warm_up)
    default = Soap(policy.parameters(), schedule.rate(0))
    svi = SVI(trial, policy, optim or default, loss)
    estimator = loss.estimator(trial, policy)
    may_restart = plan.may_restart and policy.gradient == "posterior-pathwise"
    restarts = Restarts(policy, default, math.log(estimator.L + 1) if may_restart else None)
    checkpoint = None if path is None else Checkpoint(path, budget, schedule, monitor, default, estimator, restarts)
    if checkpoint:
        checkpoint.resume()
        trial.switch.until = budget.end

    def check() -> None:
        policy.curve.append(last := Check(budget.step, budget.elapsed, *monitor.check(team.agree(budget.left))))
        if optim is None and team.agree(monitor.best_scores.mean() > 1.25 * last.information + 4 * last.se):
            monitor.restore_best()  # training has diverged
            schedule.peak_rate /= 2
        budget.note_check(monitor.seconds_taken)
        bar.set_postfix_str(f"{last.information:.2f} ± {last.se:.2f} nats")

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, initial=budget.done, desc="fit", bar_format=layout, disable=not progress) as bar:
        try:
            while (done := budget.done) < 1:
                default.rate = schedule.rate(restarts.progress(done))
                schedule.apply(loss, restarts.progress(done))
                with budget.stepping(lambda: trial.switch.waited):
                    value = svi.step()
                schedule.note(done, -value)
                restarts.note(done, -value)
                if isinstance(optim, PyroLRScheduler):
                    optim.step(*[value][: optim.pt_scheduler_constructor is torch.optim.lr_scheduler.ReduceLROnPlateau])
                bar.update(budget.done - bar.n)
                if budget.done == 1 and not loss.succeeded:
                    loss.explain_failure(trial, policy)
                if math.floor(budget.done * plan.checks) > math.floor(done * plan.checks):
                    if budget.done == 1 or (restarts.stage != "fresh" and budget.allows_check()):
                        check()
                    if checkpoint:
                        checkpoint.write()
        except KeyboardInterrupt:
            trial.switch.until = 0
            check()
            return False
    return True


def _better_of(policy: Policy, rival: Policy, scores: Tensor, monitor: Monitor, budget: Budget) -> Policy:
    """The trained policy, which is faster to run, unless the rival's `scores` are clearly more than 1% better."""
    if not team.agree(len(scores) == len(monitor.best_scores) and clearly_above(scores, 1.01 * monitor.best_scores)):
        return policy
    monitor.best_scores = scores
    rival.gradient = policy.gradient
    rival.curve = [*policy.curve, Check(budget.step, budget.elapsed, *summarise(scores))]
    return rival


def _require_options(optim: object, checkpoint: object) -> None:
    if optim is not None and not isinstance(optim, PyroOptim):
        raise TypeError(f"optim must come from pyro.optim, such as pyro.optim.Adam({{'lr': 1e-3}}), not {optim!r}.")
    if optim is not None and checkpoint is not None:
        raise ValueError("A checkpoint can hold only the default optimiser's state. Leave out optim or checkpoint.")
