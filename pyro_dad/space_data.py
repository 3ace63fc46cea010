"""A design space as JSON and tensors."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .errors import require_count
from .graph_data import DTYPES, Unlisted, from_data, from_word, to_data, to_word
from .tracing.sites import Layout, Site
from .tracing.space import DesignSpace

# The traced functions that a policy needs, and what each is called in a message.
PIECES = {
    "to_design": "the range of design {designs}",
    "to_coordinates": "the range of design {designs}",
    "weigh": "the allowed values of design {designs}",
    "admits": "the support of outcome {outcomes}",
}
_TENSORS = ("centre", "spread", "candidates", "base_weights")


def describe_piece(space: DesignSpace, piece: str) -> str:
    designs, outcomes = (" and ".join(map(repr, layout.names)) for layout in (space.designs, space.outcomes))
    return PIECES[piece].format(designs=designs, outcomes=outcomes)


def site_to_data(site: Site) -> dict[str, Any]:
    words = {field: to_word(getattr(site, field)) for field in ("dtype", "discrete", "lower", "upper")}
    return {"name": site.name, "shape": list(site.shape), **words}


def space_to_data(space: DesignSpace) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Pieces that cannot be written as data are only named, under "needs_model"."""
    tensors = {name: getattr(space, name) for name in _TENSORS}
    graphs, missing = {}, []
    for piece in PIECES:
        if function := getattr(space, piece):
            try:
                graphs[piece], constants = to_data(function)
            except Unlisted:  # its reason quotes the user's paths and code, which do not belong in the file
                missing.append(piece)
            else:
                tensors |= {f"{piece}.{number}": value for number, value in enumerate(constants)}
    data = {
        "designs": [site_to_data(site) for site in space.designs],
        "outcomes": [site_to_data(site) for site in space.outcomes],
        "dtype": to_word(space.designs.dtype),
        "max_uses": space.max_uses,
        "needs_model": missing,
        "graphs": graphs,
    }
    return data, tensors


def space_from_data(data: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> DesignSpace:
    """The inverse of `space_to_data`. The pieces under "needs_model" are None, for the caller to fill in."""
    pieces: dict[str, Any] = dict.fromkeys(PIECES)
    for piece in PIECES:
        if piece not in data["needs_model"] and (piece != "weigh" or piece in data["graphs"]):
            graph = data["graphs"][piece]
            pieces[piece] = from_data(graph, [tensors[f"{piece}.{number}"] for number in range(graph["constants"])])
    designs, outcomes = (
        Layout([_site_from_data(site) for site in data[role]], DTYPES[data["dtype"]])
        for role in ("designs", "outcomes")
    )
    centre, spread, candidates, weights = (tensors[name] for name in _TENSORS)
    if candidates.shape != (*weights.shape, designs.size) or centre.shape != spread.shape:
        raise ValueError("its tables do not fit its sites")
    max_uses = None if data["max_uses"] is None else require_count("max_uses", data["max_uses"])
    return DesignSpace(designs, outcomes, centre, spread, candidates, weights, max_uses, **pieces)


def _site_from_data(data: Mapping[str, Any]) -> Site:
    shape = tuple(require_count("a site's length", length, least=0) for length in data["shape"])
    lower, upper = (float(from_word(data[end])) for end in ("lower", "upper"))
    return Site(str(data["name"]), shape, DTYPES[data["dtype"]], bool(data["discrete"]), lower, upper)
