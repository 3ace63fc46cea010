"""How sites are named in tables: one column for each element."""

import itertools
from collections.abc import Iterable

from .tracing.sites import Site

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """`name` for a scalar, or else `name[i]`, `name[i][j]`, … in row-major order."""
    return [name + "".join(f"[{i}]" for i in index) for index in itertools.product(*map(range, shape))]


def site_columns(sites: Iterable[Site]) -> list[str]:
    return [column for site in sites for column in element_names(site.name, site.shape)]


def as_text(header: str) -> str:
    """Guards a header that a spreadsheet would run as a formula."""
    return "'" + header if header.lstrip(" ").startswith(_FORMULA_STARTS) else header


def loosely(header: str) -> str:
    """What is left of a header without its case, spaces, underscores and formula guard."""
    return "".join(header.strip().lstrip("'").casefold().replace("_", " ").split())


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, with underscores added until it differs from all of `taken`, even to a program that ignores case."""
    folded = {other.casefold() for other in taken}
    while name.casefold() in folded:
        name += "_"
    return name
