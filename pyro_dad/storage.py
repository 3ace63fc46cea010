"""Saves a policy as one safetensors file of tensors and JSON, and loads it again. docs/deployment.md has the format."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from . import networks
from .atomic import write_atomically
from .compatibility import require_compatible
from .errors import ModelError, require_count
from .graph_data import from_word, to_word
from .policy import Check, Policy
from .process import seeded
from .space_data import PIECES, describe_piece, space_from_data, space_to_data
from .tracing.space import DesignSpace
from .tracing.trial import Trial

FORMAT, VERSION = "pyro_dad.policy", 1

Extra = tuple[dict[str, Tensor], dict[str, Any]]


def save(policy: Policy, path: str | os.PathLike[str], *, extra: Extra | None = None) -> None:
    """Writes `policy` atomically. `extra` is further tensors and JSON settings, which only `load_extra` reads."""
    space, space_tensors = space_to_data(policy.space)
    extra_tensors, extra_settings = extra or ({}, {})
    groups = {"policy": policy.state_dict(), "space": space_tensors, "extra": extra_tensors}
    if space["needs_model"]:
        groups["probe"] = {"designs": _probe(policy)}
    settings = {
        "T": policy.T,
        "network": _describe_network(policy.network),
        "gradient": policy.gradient,
        "training_seconds": policy.training_seconds,
        "curve": [[to_word(value) for value in check] for check in policy.curve],
        "space": space,
    }
    tensors = {
        f"{group}.{name}": value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for group, members in groups.items()
        for name, value in members.items()
    }
    header = {"format": FORMAT, "version": str(VERSION), "settings": json.dumps(settings)}
    if extra is not None:
        header["extra"] = json.dumps(extra_settings)
    write_atomically(path, safetensors.torch.save(tensors, header))


def load(path: str | os.PathLike[str], model: Any = None, network: nn.Module | None = None) -> Policy:
    """Opens a file from `policy.save`. The file holds only data, and nothing in it is run as code.

    Args:
        model: If given, it is checked against the policy. It is needed only where part of the design space could not
            be saved as data, and the error then says so.
        network: For a policy with your own network class, an instance with the same settings as in training.
    """
    header, tensors = _read(path)
    with _decoding(path), seeded(0):
        settings = json.loads(header["settings"])
        T = require_count("T", settings["T"])
        space = space_from_data(settings["space"], group_of(tensors, "space"))
        missing = [piece for piece in PIECES if piece in settings["space"]["needs_model"]]
        saved = {key: settings["network"][key] for key in ("class", "built_in", "settings")}
        default = _built_in()[saved["class"]](**saved["settings"]) if saved["built_in"] else None
    network = default if network is None and default is not None else _checked(network, saved)
    if model is not None:
        space = _joined(space, Trial.of(model, T).space, missing)
    elif missing:
        raise ModelError(
            f"The file does not hold {describe_piece(space, missing[0])}, because that part of the model could not be "
            "saved as data. Pass the model too: dad.load(path, model=model)."
        )
    with _decoding(path), seeded(0):
        policy = Policy.blank(space, T, network)
        policy.gradient, policy.training_seconds = settings["gradient"], float(settings["training_seconds"])
        policy.curve = [Check(*map(from_word, check)) for check in settings["curve"]]
        expected = tensors["probe.designs"] if missing else None
    try:
        policy.load_state_dict(group_of(tensors, "policy"))
    except RuntimeError as error:
        raise ValueError(f"The weights in {os.fspath(path)!r} do not fit the network. {error}") from None
    if expected is not None and not torch.allclose(_probe(policy), expected, 1e-3, 1e-5, equal_nan=True):
        raise ModelError(
            f"The model differs from the one that the policy was saved with in {describe_piece(space, missing[0])}. "
            "Pass the original model, or fit a policy for this one."
        )
    return policy


def load_extra(path: str | os.PathLike[str]) -> Extra:
    """The `extra` that was given to `save`. Both parts are empty if there was none."""
    header, tensors = _read(path)
    with _decoding(path):
        return group_of(tensors, "extra"), json.loads(header.get("extra", "{}"))


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, str], dict[str, Tensor]]:
    name = os.fspath(path)
    with open(name, "rb"):  # for Python's own errors about a missing or unreadable file
        pass
    try:
        with safetensors.safe_open(name, "pt") as file:
            header = file.metadata() or {}
            version = header.get("version", "")
            if header.get("format") != FORMAT or not version.isdecimal():
                raise ValueError(f"{name!r} is a safetensors file, but not one from policy.save.")
            if int(version) > VERSION:
                raise ValueError(
                    f"{name!r} is in format version {version}, and this pyro_dad reads up to version {VERSION}. "
                    "Upgrade pyro_dad."
                )
            return header, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name!r} is truncated, or is not a file from policy.save ({error}).") from None


@contextmanager
def _decoding(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load the policy in {os.fspath(path)!r}, which may be damaged: {error!r}") from error


def group_of(tensors: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
    return {key.removeprefix(group + "."): value for key, value in tensors.items() if key.startswith(group + ".")}


def _built_in() -> dict[str, Any]:
    members = {name: getattr(networks, name) for name in networks.__all__}
    return {name: kind for name, kind in members.items() if isinstance(kind, type) and issubclass(kind, nn.Module)}


def _describe_network(network: Any) -> dict[str, Any]:
    kind = type(network)
    try:
        settings = json.loads(json.dumps(network.settings() if hasattr(network, "settings") else {}))
    except TypeError as error:
        raise TypeError(f"{kind.__name__}.settings() must return plain data. {error}.") from None
    return {"class": kind.__name__, "built_in": _built_in().get(kind.__name__) is kind, "settings": settings}


def _checked(network: nn.Module | None, saved: Mapping[str, Any]) -> nn.Module:
    """Weights of the right shapes would load into a network that computes something else, so the rest must match."""
    wanted = f"{saved['class']} with the settings {saved['settings']}"
    if not isinstance(network, nn.Module):
        raise ValueError(f"The policy's network is a {wanted}. Pass an instance: dad.load(path, network=...).")
    given = _describe_network(network)
    if (given["class"], given["settings"]) != (saved["class"], saved["settings"]):
        raise ValueError(f"The policy's network is a {wanted}, not a {given['class']} with {given['settings']}.")
    return network


def _joined(saved: DesignSpace, traced: DesignSpace, missing: list[str]) -> DesignSpace:
    """The saved space, checked against the model's, and completed from it."""
    borrowed = {piece: getattr(traced, piece) for piece in missing}
    space = dataclasses.replace(saved, draw=traced.draw, **borrowed)
    require_compatible(space, traced)
    if missing and saved.designs.dtype != traced.designs.dtype:
        raise ModelError(f"The policy works in {saved.designs.dtype}, but the model in {traced.designs.dtype}.")
    return space


@torch.no_grad()
def _probe(policy: Policy) -> Tensor:
    """The first few designs for one made-up history. They show whether a model supplies the pieces that it did."""
    outcomes = policy.space.outcomes
    ones = {site.name: torch.ones(site.shape).clamp(site.lower, site.upper) for site in outcomes}
    state, designs = policy.start(1), []
    for _ in range(min(3, policy.T)):
        designs.append(policy.choose(state.memory, state.position))
        state = policy.update(state, designs[-1], outcomes.pack(ones, (1,)))
    return torch.cat(designs)
