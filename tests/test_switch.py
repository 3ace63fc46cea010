"""Which kernels a fit compiles, on a clock that the tests move."""

from types import SimpleNamespace

import pytest
import torch

import pyro_dad as dad
from pyro_dad.budget import Budget
from pyro_dad.monitor import CheckTime, Monitor
from pyro_dad.plan import make_plan
from pyro_dad.tracing import compiler, kernels
from pyro_dad.tracing.switch import Switch
from pyro_dad.tracing.trial import Trial


@pytest.fixture
def clock(monkeypatch):
    """A process that has compiled nothing, with a compiler that takes 10 s to start."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("tracing.switch", "tracing.kernels", "budget"):
        monkeypatch.setattr(f"pyro_dad.{module}.time", clock)
    monkeypatch.setattr(Switch, "warm", False)
    monkeypatch.setattr("pyro_dad.tracing.switch._start_up", lambda: 0 if Switch.warm else 10)
    return clock


def watched(clock, left):
    """A thrifty switch after 4 s of work."""
    switch = Switch()
    clock.now += 4
    switch.on, switch.thrifty, switch.until = True, True, clock.now + left
    return switch


def test_a_kernel_is_compiled_only_if_it_saves_more_than_it_costs(clock):
    switch = watched(clock, left=100)
    assert switch.repays("busy", 3, spent=2)
    assert not switch.repays("idle", 3, spent=0.04)
    assert watched(clock, left=1000).repays("idle", 3, spent=0.1)


def test_kernels_share_the_start_up(clock):
    switch = watched(clock, left=40)
    assert not switch.repays("first", 2, spent=1)
    assert switch.repays("second", 2, spent=1)


@pytest.mark.parametrize("thrifty", [True, False])
def test_no_compilation_starts_that_could_overrun_the_budget(clock, thrifty):
    switch = watched(clock, left=20)
    switch.thrifty = thrifty
    assert not switch.repays("all the work", 3, spent=4)


def test_code_found_on_disk_makes_the_rest_look_cheap(clock):
    switch = watched(clock, left=60)
    assert not switch.repays("costly", 12, spent=0.4)
    with switch.waiting(predicted=3):
        clock.now += 10.2
    assert switch.repays("costly", 12, spent=0.4)


def test_a_kernel_compiles_once_in_mid_job_and_leaves_the_random_stream_alone(clock, monkeypatch):
    compiled = []
    monkeypatch.setattr(kernels, "_compiled", type(kernels._compiled)())
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, *_: compiled.append(torch.rand(1)) or graph)
    switch, x = watched(clock, left=1000), torch.arange(3.0)
    kernel, stream = kernels.Kernel(lambda x: x * 2, switch), torch.get_rng_state()
    assert kernel(x).tolist() == [0, 2, 4] and not compiled

    def slow():
        clock.now += 0.1
        return clock.now

    clock.monotonic = slow
    assert [kernel(x + shift).tolist() for shift in range(4)] == [[2 * s, 2 * s + 2, 2 * s + 4] for s in range(4)]
    assert len(compiled) == 1 and torch.get_rng_state().equal(stream)


@pytest.mark.parametrize("left, compiling", [(40, False), (180, True)])
def test_only_a_long_job_counts_on_a_compiler_that_it_has_not_started(clock, left, compiling):
    assert watched(clock, left).compiling == compiling


def test_compiling_does_not_skip_part_of_the_schedule(clock):
    budget, switch = Budget(100, None), Switch()
    with budget.stepping(lambda: switch.waited):
        clock.now += 1
        with switch.waiting():
            clock.now += 47
    assert budget.done == pytest.approx(1 / 50, rel=0.05)


@pytest.mark.parametrize(
    "seconds, steps, on, thrifty", [(None, 9, 0, 0), (None, 9999, 1, 0), (2, None, 0, 1), (20, None, 1, 1)]
)
def test_a_clock_has_a_say_only_with_a_budget_in_seconds(seconds, steps, on, thrifty):
    trial = Trial(dad.models.location_finding(1, 1), 3)
    make_plan(trial, Budget(seconds, steps), dad.SequentialPCE(3), None)
    assert (trial.switch.on, trial.switch.thrifty) == (on, thrifty)


def test_checks_are_small_while_they_would_run_uncompiled(clock):
    trial = Trial(dad.models.discounting(), 3)
    policy, sizes = dad.Policy(trial, 3), []
    for on in (False, True):
        trial.switch.on, trial.switch.until = on, 5
        sizes.append(len(Monitor(trial, policy, CheckTime(0.1, 6.0)).score(policy)))
    assert sizes[0] == sizes[1] and not Switch.warm
