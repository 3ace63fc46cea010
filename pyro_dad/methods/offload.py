"""Runs an estimator, forwards and backwards, on an accelerator, and replays that as one CUDA graph."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..devices import working_on
from ..errors import warn
from ..policy import Policy
from ..tracing.trial import Trial
from .whole_history import Estimator, Objective

_FIRST_CAPTURE = 16  # steps
_MOST_REPLAYS = 400


def twin_of(policy: Policy, trial: Trial, device: torch.device) -> Policy:
    """A copy of the policy on the device where `trial` is."""
    return copy.deepcopy(policy, {id(policy.space): trial.space}).to(device).train()


class Offloaded:
    """Gives the `Objective` of an estimator that works on a twin of `policy`.

    The policy stays on the CPU, where it is optimised, checked and saved. Each step sends one vector of weights, and
    receives one of gradients. A graph freezes the estimator's choices and its schedule's weights, so now and then a
    step runs plainly to make them anew, and is captured again.
    """

    def __init__(self, estimator: Estimator, policy: Policy, device: torch.device) -> None:
        self.estimator, self.policy, self.device = estimator, policy, device
        self._twin, self._recorder = estimator.roller.policy, Recorder(device)
        self._weights = self._flat_weights().detach().to(device)
        self._replay: Callable[[], Tensor] | None = None
        self._regime: object = None
        self._steps = self._stale_at = 0
        self._capturable = True
        self._used: list[bool] = []

    def __call__(self) -> Objective:
        weights = self._flat_weights()
        with working_on(self.device), self._recorder.queue(), torch.enable_grad():
            self._weights.copy_(weights.detach())
            result = self._run().cpu()
            for ours, theirs in zip(self.policy.network.buffers(), self._twin.network.buffers()):
                ours.copy_(theirs)  # such as a batch norm's running statistics
        trained = [weight for weight in self.policy.parameters() if weight.requires_grad]
        grads = result[:-1].split([weight.numel() for weight in trained])
        terms = [weight.flatten() @ grad for weight, grad, used in zip(trained, grads, self._used) if used]
        return Objective(sum(terms, torch.zeros(())), result[-1])

    def _flat_weights(self) -> Tensor:
        return torch.nn.utils.parameters_to_vector(self.policy.parameters())

    def _run(self) -> Tensor:
        self._steps += 1
        if self._replay and self._steps < self._stale_at and self._regime == self.estimator.regime():
            return self._replay()
        self._replay, self._regime = None, self.estimator.regime()
        result = self._step()  # this also compiles what the capture needs, unless the step changes the regime
        if self._capturable and self._steps >= _FIRST_CAPTURE and self._regime == self.estimator.regime():
            self._stale_at = self._steps + min(self._steps, _MOST_REPLAYS)
            try:
                with self.estimator.repeating_choices():
                    self._replay = self._recorder.capture(self._step)
            except RuntimeError as error:
                self._capturable = False
                warn(f"The step cannot be captured in a CUDA graph, so it runs more slowly: {str(error)[:300]}")
        return result

    def _step(self) -> Tensor:
        """The gradient and then the information, as one vector. Nothing here reads a tensor's value."""
        weights = list(self._twin.parameters())
        with torch.no_grad():
            for weight, value in zip(weights, self._weights.split([weight.numel() for weight in weights])):
                weight.copy_(value.view_as(weight))
        trained = [weight for weight in weights if weight.requires_grad]
        surrogate, information = self.estimator()
        grads = torch.autograd.grad(surrogate, trained, allow_unused=True) if surrogate.requires_grad else ()
        found: list[Tensor | None] = [*grads] if grads else [None for _ in trained]
        self._used = [grad is not None for grad in found]
        parts = [torch.zeros_like(weight) if grad is None else grad for weight, grad in zip(trained, found)]
        return torch.cat([part.flatten().float() for part in (*parts, information)])


class Recorder:
    """All that is particular to CUDA. Plain steps share the capture's stream, as autograd remembers streams."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def queue(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
