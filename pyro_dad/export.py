"""Writes a policy as one ONNX file. docs/deployment.md describes the file's interface."""

import json
import math
import os
from typing import Any

import torch

from .atomic import write_atomically
from .errors import ModelError
from .exporting.step import INPUTS, OUTPUTS, Step
from .flattening import allowed_values
from .graph_data import Unlisted, to_data
from .policy import Policy
from .process import seeded
from .space_data import PIECES, describe_piece, site_to_data
from .tracing.recording import record
from .tracing.sites import Site
from .tracing.space import DesignSpace

try:
    import onnxruntime

    from .exporting.convert import convert
except ModuleNotFoundError as error:
    raise ImportError(f'policy.export needs {error.name}. Install the "onnx" extra of pyro_dad.') from error

VERSION = 1


def export(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Writes the file atomically, and only after onnxruntime has run it and agreed with torch."""
    _require_traced(policy.space)
    with seeded(0), torch.no_grad():
        step = Step(policy)
        try:
            model = convert(record(step, *step.opening()), step.opening(), INPUTS, OUTPUTS)
            model.metadata_props.add(key="pyro_dad", value=json.dumps(_interface(policy)))
            data = model.SerializeToString()
            _require_agreement(step, data)
        except Exception as error:
            raise ModelError(
                f"Cannot export the policy for design {' and '.join(map(repr, policy.space.designs.names))}: "
                f"{_first_cause(error)}. Write the network, and the design sites' bounds, with operations that ONNX "
                "has, and without branching on a tensor's value. Or use policy.save, which needs torch to run."
            ) from error
    write_atomically(path, data)


def _require_traced(space: DesignSpace) -> None:
    for piece in PIECES:
        try:
            if function := getattr(space, piece):
                to_data(function)
        except Unlisted as reason:
            raise ModelError(
                f"Cannot export {describe_piece(space, piece)}, because {reason}. Write it with plain tensor "
                "operations, such as torch.where for `if`. Or use policy.save, and dad.load(path, model=model)."
            ) from None


def _first_cause(error: BaseException) -> str:
    return _first_cause(error.__cause__) if error.__cause__ else str(error).strip().split("\n")[0].rstrip(".")


def _interface(policy: Policy) -> dict[str, Any]:
    space = policy.space

    def describe(site: Site) -> dict[str, Any]:
        listed = space.candidates[:, space.designs.slices.get(site.name, slice(0))]
        whole = site.discrete and bool((listed % 1 == 0).all())
        return site_to_data(site) | {"size": site.size, "integer": whole, "allowed": allowed_values(space, site)}

    return {
        "version": VERSION,
        "T": policy.T,
        "designs": [describe(site) for site in space.designs],
        "outcomes": [describe(site) for site in space.outcomes],
        "max_uses": space.max_uses,
    }


def _require_agreement(step: Step, data: bytes) -> None:
    """Plays a few made-up trials through both forms, from the same state each time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    space, inputs, differences = step.space, step.opening(), 0
    for number in range(10):
        expected = step(*inputs)
        found = session.run(None, {name: value.numpy() for name, value in zip(INPUTS, inputs)})
        differences += not all(
            torch.allclose(torch.tensor(a).double(), b.double(), 1e-3, 1e-3, equal_nan=True)
            for a, b in zip(found, expected)
        )
        outcome = space.outcomes.pack({site.name: _made_up(site, number) for site in space.outcomes}, (1,))
        inputs = (*expected[:2], outcome, torch.tensor([[number % 4 == 3]]))
    if differences > 1:  # rounding may break one near tie between candidates
        raise ValueError("onnxruntime's results differ from torch's")


def _made_up(site: Site, number: int) -> torch.Tensor:
    """A value within the site's fixed bounds."""
    if site.discrete:
        return torch.full(site.shape, float(number % 2), dtype=torch.float64).clamp(site.lower, site.upper)
    lower = site.lower if math.isfinite(site.lower) else min(-1, site.upper - 2)
    upper = site.upper if math.isfinite(site.upper) else lower + 2
    return lower + (upper - lower) * torch.rand(site.shape, dtype=torch.float64)
