"""Reads a table of trials, as lab software and spreadsheets save them, into a `History`."""

import csv
import io
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .cells import decimal_mark, is_blank, number, truth
from .columns import as_text, element_names, loosely
from .errors import warn
from .flattening import allowed_values, bad_designs, unflatten
from .history import History
from .run_log import FINGERPRINT, split_torn
from .tracing.sites import Site, Trials
from .tracing.space import DesignSpace
from .tracing.trial import Trial

_DELIMITERS = ",;\t| "
_MOST_TITLE_ROWS = 100


class _Column(NamedTuple):
    site: Site
    header: str


class _Record(NamedTuple):
    line: int
    cells: list[str]  # one for each column that was asked for
    surplus: list[str]  # those past the end of the header


def read_trials(
    path: str | os.PathLike[str],
    model: Any,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    *,
    labels: Mapping[str, Mapping[str, float]] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> History:
    """The trials in a text table with one to a row. Blank responses are missed trials; other columns are ignored.

    One `ValueError` lists every bad row and value. Values are the sites' own, so a Categorical's is its index.

    Args:
        columns: `{site: header}`, for the sites whose header is not their name. A site with several elements has a
            column for each: give a list of headers, or the stem of `header[0]`, `header[1]`, ….
        labels: `{site: {text: value}}`, for sites that the file holds as words or in another coding.
        decimal: "." or ",". It is needed only where the file's numbers leave that in doubt.
        encoding: The file's text encoding.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    with open(path, encoding=encoding, errors="replace") as file:
        text = file.read()
    if FINGERPRINT.search(text) and text.startswith("trial"):  # a run's own log, which a kill may have cut short
        text, torn = split_torn(text)
        if torn:
            warn(f"{path} ends in a half-written row, {torn[:200]!r}, which was left out.")
    space = Trial.of(model, max(1, text.count("\n"))).space
    wanted, labels = _columns(space, columns or {}, labels or {}), labels or {}
    delimiter, records = _records(text, [column.header for column in wanted], path)
    try:
        decimal = decimal or decimal_mark((cell for record in records for cell in record.cells), delimiter)
    except ValueError as error:
        raise ValueError(f"In {path}, {error}") from None
    codes = [{str(k).strip().casefold(): v for k, v in labels.get(c.site.name, {}).items()} for c in wanted]
    rows = [[_value(*each, decimal) for each in zip(record.cells, wanted, codes)] for record in records]
    values = torch.tensor(rows, dtype=torch.float64).reshape(len(rows), len(wanted))
    size = space.designs.size
    answered = torch.tensor(
        [
            any(not is_blank(c) or c.casefold() in code for c, code in zip(r.cells[size:], codes[size:]))
            for r in records
        ],
        dtype=torch.bool,
    )
    trials, bad = _check(space, values, answered)
    problems = [
        f"row {row + 1} (line {records[row].line}): {problem}"
        for row, flags in enumerate(bad.tolist())
        for problem in _problems(space, wanted, records[row], flags)
    ]
    if problems:
        raise ValueError(f"{path} has values that cannot be read:\n  " + "\n  ".join(problems))
    return unflatten(Trials(*(field[0] for field in trials)), space)


def _columns(space: DesignSpace, columns: Mapping[str, Any], labels: Mapping[str, Any]) -> list[_Column]:
    sites = (*space.designs, *space.outcomes)
    names = [site.name for site in sites]
    for name in {*columns, *labels}.difference(names):
        raise ValueError(f"columns and labels take the site names {names} as their keys, not {name!r}.")
    wanted = []
    for site in sites:
        given = columns.get(site.name, site.name)
        headers = element_names(given, site.shape) if isinstance(given, str) else given
        if not isinstance(headers, Sequence) or len(headers) != site.size or not all(type(h) is str for h in headers):
            raise ValueError(f"Site {site.name!r} needs a header, or a flat list of {site.size}, not {given!r}.")
        wanted += [_Column(site, header) for header in headers]
    return wanted


def _rows(text: str, delimiter: str, strict: bool, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row after the first `skip` lines, with the number of its last line."""
    lines = itertools.islice(io.StringIO(text), skip, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((skip + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def _places(header: list[str], name: str) -> list[int]:
    exact = [i for i, cell in enumerate(header) if cell in (name, as_text(name))]
    return exact or [i for i, cell in enumerate(header) if loosely(cell) == loosely(name)]


def _records(text: str, names: list[str], path: object) -> tuple[str, list[_Record]]:
    """The header is the first row that holds every name, under any delimiter."""
    best: tuple[int, bool, int] = (-1, False, 0)
    header, start, delimiter = list[str](), 0, ","
    line = 0
    try:
        for candidate in _DELIMITERS:
            for line, cells in itertools.islice(_rows(text, candidate, strict=False), _MOST_TITLE_ROWS):
                rank = sum(bool(_places(cells, name)) for name in names), candidate != " " and len(cells) > 1, -line
                if rank > best:
                    best, header, start, delimiter = rank, cells, line, candidate
        places = _locate(header, names, path)
        records, line = [], start
        for end, cells in _rows(text, delimiter, strict=True, skip=start):
            if any(cells):
                padded = cells + [""] * (len(header) - len(cells))
                surplus = [cell for cell in cells[len(header) :] if cell]
                records.append(_Record(line + 1, [padded[place] for place in places], surplus))
            line = end
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read after line {line}: {error}. Check its quotation marks.") from None
    return delimiter, records


def _locate(header: list[str], names: list[str], path: object) -> list[int]:
    found = [_places(header, name) for name in names]
    absent = [name for name, places in zip(names, found) if not places]
    if absent:
        garbled = any("\0" in cell or "\ufffd" in cell for cell in header)
        raise ValueError(
            f"{path} has no column {' or '.join(map(repr, absent))}; "
            + (
                "it is not text in this encoding. Save it as CSV in UTF-8, or pass encoding=, such as 'utf-16'."
                if garbled
                else f"its header seems to be {[cell[:40] for cell in header[:40]]}. Pass columns={{site: header}}."
            )
        )
    for name, places in zip(names, found):
        if len(places) > 1:
            raise ValueError(f"{path} has {len(places)} columns called {name!r}. Rename all but one.")
        if found.count(places) > 1:
            raise ValueError(f"Column {header[places[0]]!r} of {path} would serve two sites. Give each its own.")
    return [places[0] for places in found]


def _value(cell: str, column: _Column, codes: Mapping[str, float], decimal: str) -> float:
    """NaN for a cell that is blank or cannot be read."""
    site = column.site
    if codes:
        return float(codes.get(cell.casefold(), math.nan))
    value = number(cell, decimal)
    if value is None and site.discrete and (site.lower, site.upper) == (0, 1):
        value = truth(cell)
    return math.nan if value is None else value


def _check(space: DesignSpace, values: torch.Tensor, answered: torch.Tensor) -> tuple[Trials, torch.Tensor]:
    """The trials, and a flag for each bad value. Those are replaced, so that the model's own checks can still run."""
    designs, outcomes = values.to(space.designs.dtype).split([space.designs.size, space.outcomes.size], 1)
    if not len(values):
        return Trials.of(designs[None], outcomes[None]), values.bool()
    wrong_design = bad_designs(space, designs)
    designs = designs.where(~wrong_design.any(1, keepdim=True), space.candidates[space.base_weights.argmax()])
    lower, upper, whole = torch.tensor(
        [(site.lower, site.upper, site.discrete) for site in space.outcomes for _ in range(site.size)],
        dtype=outcomes.dtype,
    ).T
    fraction = (whole > 0) & (values[:, space.designs.size :] % 1 != 0)
    wrong = answered[:, None] & ~(outcomes.isfinite() & (outcomes >= lower) & (outcomes <= upper) & ~fraction)
    usable = answered & ~wrong.any(1)
    trials = Trials.of(designs[None], outcomes.where(usable[:, None], 0)[None], usable[None])
    asked = usable & ~wrong_design.any(1)
    if asked.any():
        refused = space.admits(*(field[0, asked] for field in trials[:3])) == 0
        wrong[asked] = refused.repeat_interleave(torch.tensor([site.size for site in space.outcomes]), 1)
    return trials, torch.cat([wrong_design, wrong], 1)


def _problems(space: DesignSpace, wanted: list[_Column], record: _Record, flags: list[bool]) -> Iterator[str]:
    if record.surplus:
        yield f"{record.surplus} lies past the last column. Is there a delimiter inside a value?"
        return
    for column, cell, bad in zip(wanted, record.cells, flags):
        if bad:
            rule = allowed_values(space, column.site)
            if column.site.name in space.outcomes.names and is_blank(cell):
                rule += ", unless every response in the row is blank"
            elif column.site.name in space.outcomes.names and not math.isfinite(column.site.upper - column.site.lower):
                rule += ", within the support that the model gives it"
            yield f"{column.header} is {repr(cell[:80]) if cell else 'blank'}, but must be {rule}"
