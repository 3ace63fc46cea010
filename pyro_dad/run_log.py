"""A run's trials as a CSV file that survives a kill at any moment.

Once it holds a trial, the file changes in only two ways: a row is appended, or a complete new file is renamed over
it. So a kill can leave nothing worse than a half-written last line. Every row ends with the policy's fingerprint, which
shows that it is whole.
"""

import csv
import io
import os
import re
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .atomic import write_atomically
from .columns import as_text, site_columns, unused
from .errors import warn
from .tracing.space import DesignSpace

FINGERPRINT = re.compile(r"dad-[0-9a-f]{16}")
_SYNC_DELAY = 0.05
_REMEDY = (
    "It was left as it is. To go on from its trials, start a new log: "
    "dad.Run(policy, history=dad.read_trials(old_path, model), log=new_path)."
)


class Row(NamedTuple):
    """One trial, as flat lists of Python numbers."""

    proposed: list[float] | None  # None if the run was given this trial to start from
    shown: list[float]
    outcome: list[float] | None  # None if it was missed
    stopped: str = ""


class Table:
    """The columns of a log, and its rows as text. Sites keep their own names; our columns give way to them."""

    def __init__(self, space: DesignSpace, fingerprint: str, seed: int | None) -> None:
        self.fingerprint, self.seed = fingerprint, seed
        designs, outcomes = site_columns(space.designs), site_columns(space.outcomes)
        self._sizes = len(designs), len(outcomes)
        sites, ours = [*designs, *outcomes], list[str]()
        for name in ("trial", *(f"proposed_{name}" for name in designs), "missed", "stopped", "seed", "policy"):
            ours.append(unused(name, sites + ours))
        self.header = [*ours[:-4], *map(as_text, sites), *ours[-4:]]

    def text(self, rows: Sequence[Row]) -> bytes:
        """A whole file. While there is no row to hold the seed and the fingerprint, the header does."""
        labels = [f"{name}={value}" for name, value in zip(self.header[-2:], self._identity())]
        out = io.StringIO()
        csv.writer(out).writerow(self.header if rows else self.header[:-2] + labels)
        return out.getvalue()[:-2].encode() + b"\n" + b"".join(self.line(i, row) for i, row in enumerate(rows, 1))

    def opening(self) -> bytes:
        """The start of the header, which is the same with rows and without."""
        return self.text([]).rpartition(f",{self.header[-2]}=".encode())[0]

    def line(self, number: int, row: Row) -> bytes:
        designs, outcomes = self._sizes
        values = (*(row.proposed or ("",) * designs), *row.shown, *(row.outcome or ("",) * outcomes))
        cells = (number, *values, int(row.outcome is None), row.stopped, *self._identity())
        return ",".join(map(str, cells)).encode() + b"\n"

    def parse(self, number: int, cells: list[str]) -> Row:
        """The inverse of `line`. Raises `ValueError` for anything else."""
        designs, outcomes = self._sizes
        if len(cells) != len(self.header) or cells[0] != str(number):
            raise ValueError(f"it should be trial {number}, in {len(self.header)} columns")
        proposed, shown = cells[1 : 1 + designs], cells[1 + designs : 1 + 2 * designs]
        outcome, missed, stopped = cells[-4 - outcomes : -4], cells[-4], cells[-3]
        if missed != str(int(not any(outcome))) or not re.fullmatch(r"\w*", stopped):
            raise ValueError(f"{self.header[-4]} or {self.header[-3]} does not agree with the rest of the row")
        return Row(_numbers(proposed) if any(proposed) else None, _numbers(shown), _numbers(outcome) or None, stopped)

    def _identity(self) -> tuple[str, str]:
        return "" if self.seed is None else str(self.seed), self.fingerprint


def _numbers(cells: Iterable[str]) -> list[float]:
    cells = list(cells)
    return [int(cell) if cell.lstrip("-").isdigit() else float(cell) for cell in cells] if any(cells) else []


def split_torn(text: str) -> tuple[str, str]:
    """A log's whole lines, and the half-written row after them, if there is one."""
    text = text.rstrip("\0")  # what a power cut leaves of data that had not reached the disk
    start = max(text.rfind("\n"), text.rfind("\r")) + 1
    return (text, "") if not start or FINGERPRINT.search(text, start) else (text[:start], text[start:])


class Log:
    """The file. No handle stays open, so nothing needs closing, and a file that was swapped or edited is noticed."""

    def __init__(self, path: str | os.PathLike[str], table: Table) -> None:
        self.path, self.table = os.path.realpath(path), table
        self._content, self._count = bytearray(), 0
        self._syncer = ThreadPoolExecutor(1, "pyro_dad-log")
        self._syncer.submit(int)  # starts its thread now, and not during a trial
        self._due, self._in_use = threading.Event(), threading.Lock()

    def create(self, rows: Sequence[Row]) -> None:
        try:
            open(self.path, "xb").close()
        except FileExistsError:
            raise FileExistsError(
                f"The log {self.path} exists. Pass resume=True to continue it, or choose another name."
            ) from None
        try:
            self._write(0, self.table.text(rows), len(rows))
        except OSError:
            os.remove(self.path)
            raise

    def read(self) -> list[Row]:
        """The whole rows of an existing log. Takes on its seed, and changes nothing in the file."""
        with open(self.path, "rb") as file:
            self._content = bytearray(file.read())
        table = self.table
        text, torn = split_torn(self._content.decode("utf-8-sig", errors="replace"))
        opening = table.opening()
        if not re.search(r"[\r\n]", text) and opening.startswith(self._content.rstrip(b"\0")[: len(opening)]):
            return []  # not even the header was finished
        try:
            header, *records = [cells for cells in csv.reader(io.StringIO(text, newline="")) if any(cells)] or [[]]
        except csv.Error as error:
            raise ValueError(f"{self.path} is not a log: {error}. {_REMEDY}") from None
        labels = [cell.partition("=") for cell in header[-2:]]
        if header[:-2] + [label[0] for label in labels] != table.header:
            raise ValueError(
                f"{self.path} is not a log of this policy, or another program has changed its layout: its columns "
                f"should be {','.join(table.header)}. {_REMEDY}"
            )
        rows = []
        for number, cells in enumerate(records, 1):
            try:
                rows.append(table.parse(number, cells))
            except ValueError as error:
                raise ValueError(f"Row {number} of {self.path} cannot be resumed: {error}. {_REMEDY}") from None
        identities = [cells[-2:] for cells in records] or [[label[2] for label in labels]]
        if any(fingerprint != table.fingerprint for _, fingerprint in identities) and identities != [["", ""]]:
            raise ValueError(f"{self.path} was made with another policy than this one, {table.fingerprint}. {_REMEDY}")
        if torn:
            start = f"{len(rows) + 1},"
            if not start.startswith(torn[: len(start)]):
                raise ValueError(f"{self.path} ends in {torn[:80]!r}, which is not part of a trial. {_REMEDY}")
            warn(f"The log ended in a half-written row, {torn!r}. That trial will be asked again.")
        if table.seed is not None and identities[-1][0].isdecimal():
            table.seed = int(identities[-1][0])
        return rows

    def adopt(self, rows: Sequence[Row], logged: int) -> None:
        """Gets a file that was `read` ready for more. Its `logged` whole rows keep every byte; the rest are added."""
        if not logged:
            return self.rewrite(rows)
        torn = split_torn(self._content.decode("utf-8-sig", errors="replace"))[1]
        whole = bytes(self._content).rstrip(b"\0").removesuffix(torn.encode())
        added = b"".join(self.table.line(i, row) for i, row in enumerate(rows[logged:], logged + 1))
        self._replace(whole + (b"" if whole.endswith((b"\n", b"\r")) else b"\n") + added, len(rows))

    def append(self, rows: Sequence[Row], row: Row) -> None:
        """Adds `row` after `rows`."""
        if len(rows) != self._count:  # Ctrl-C came between a write and the run's own note of it
            self.rewrite([*rows, row])
        elif rows:
            self._write(len(self._content), self.table.line(len(rows) + 1, row), len(rows) + 1)
        else:
            start = len(self.table.opening())
            self._write(start, self.table.text([row])[start:], 1)

    def rewrite(self, rows: Sequence[Row]) -> None:
        """Makes the file hold `rows`, all at once or not at all."""
        self._replace(self.table.text(rows), len(rows))

    def _write(self, start: int, data: bytes, count: int) -> None:
        """Writes in place, from `start` to past the end. If that fails, the file is as it was."""
        with open(self.path, "r+b", buffering=0) as file:
            checked = file.seek(max(0, start - 1024))
            self._require_ours(file.read(len(self._content) - checked + 1) == self._content[checked:])
            try:
                file.seek(start)
                written = 0
                while written < len(data):
                    written += file.write(data[written:])
            except BaseException:
                file.truncate(len(self._content))
                file.seek(start)
                file.write(self._content[start:])
                raise
            self._content[start:], self._count = data, count
        if count:
            self._sync_soon()

    def _replace(self, content: bytes, count: int) -> None:
        with self._in_use:
            with open(self.path, "r+b") as file:
                self._require_ours(file.read() == self._content)
            if content != self._content:
                write_atomically(self.path, content)
                self._sync_soon()
        self._content, self._count = bytearray(content), count

    def _require_ours(self, unchanged: bool) -> None:
        if not unchanged:
            raise OSError(
                f"Another run or program has changed {self.path}, so nothing was written. "
                "Open it again with dad.Run(policy, log=..., resume=True)."
            )

    def _sync_soon(self) -> None:
        """Forcing data to disk can take longer than a video frame, so it happens beside the trials."""
        if not self._due.is_set():
            self._due.set()
            self._syncer.submit(self._sync)

    def _sync(self) -> None:
        time.sleep(_SYNC_DELAY)
        self._due.clear()
        try:
            with self._in_use, open(self.path, "r+b") as file:  # Windows cannot rename over an open file
                os.fsync(file.fileno())
            if os.name == "posix":
                folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
        except FileNotFoundError:
            pass  # the finished log was moved
        except OSError as error:
            warn(f"{self.path} could not be forced to disk, so a power cut may lose its last trials: {error}")
