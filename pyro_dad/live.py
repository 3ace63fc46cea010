"""One real experiment: a policy proposes designs, and the lab records what happened."""

import hashlib
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import require_count
from .flattening import allowed_values, flatten, require_designs, require_outcomes, unflatten
from .history import History
from .preparation import Leaves, prepare
from .process import fresh_seed, seeded
from .run_log import Log, Row, Table
from .stopping import Precision
from .strategy import State, Strategy
from .tracing.sites import Layout, Site, Trials

_SEEDS = 2**32  # few enough digits to come back from a spreadsheet unchanged
_random_stream = threading.RLock()  # torch has one stream for all threads, and runs take turns to borrow it


@dataclass
class _Point:
    """The run after some number of trials, with what has been worked out there so far."""

    state: State | Leaves
    proposal: list[float] | None = None
    precise: bool | None = None


class Run:
    """Runs a policy, or a baseline, on one participant or instrument. A call that raises changes nothing.

    Args:
        log: A CSV file, which holds each trial by the time `record` or `skip` returns.
        resume: Continue `log` if it exists. Without this, an existing log raises `FileExistsError`.
        history: Trials to start from, whatever chose their designs. They count towards `max_trials`.
        max_trials: When the run is done. By default, the policy's T. Missed trials count.
        precision: `{latent: width}`. Stops early once these latents' posterior intervals are no wider, under `model`.
        level: The probability in those intervals.
        min_trials: How many answered trials `precision` waits for.
        seed: For a policy that draws random numbers. A resumed run keeps the seed in its log.
    """

    def __init__(
        self,
        policy: Strategy,
        log: str | os.PathLike[str] | None = None,
        resume: bool = False,
        *,
        history: History | None = None,
        max_trials: int | None = None,
        precision: Mapping[str, float] | None = None,
        model: Any = None,
        level: float = 0.9,
        min_trials: int = 1,
        seed: int | None = None,
    ) -> None:
        if not isinstance(policy, Strategy):
            raise TypeError(f"Expected a policy from dad.fit, dad.load or dad.baselines, not {policy!r}.")
        if resume and log is None:
            raise ValueError("resume=True needs the log to continue: pass log= too.")
        self.min_trials = require_count("min_trials", min_trials, least=0)
        self.max_trials = require_count("max_trials", policy.T if max_trials is None else max_trials, self.min_trials)
        seed = None if seed is None else require_count("seed", seed, least=0)
        self._space = space = policy.space
        self._rule = None if precision is None else Precision(model, space, self.max_trials, precision, level)
        self._policy, fingerprint, self._step = prepare(policy)
        whole = space.candidates == space.candidates.floor()
        self._integers = {
            *(site.name for site in space.outcomes if site.discrete),
            *(site.name for site in space.designs if site.discrete and whole[:, space.designs.slices[site.name]].all()),
        }
        seed = None if self._step else (fresh_seed() if seed is None else seed) % _SEEDS
        self._table = Table(space, fingerprint, seed)
        self._rows: list[Row] = []
        self._log: Log | None = None
        self._open(log, resume, [] if history is None else self._rows_of(history))

    def propose(self) -> dict[str, Any]:
        """The next design by site name, as numbers or nested lists. It stays the same until a trial is recorded."""
        self._require_unfinished()
        flat, layout = self._proposed(), self._space.designs
        return {
            s.name: np.reshape(flat[place], s.shape).tolist() if s.shape else flat[place.start]
            for s, place in zip(layout, layout.slices.values())
        }

    def record(self, outcomes: Mapping[str, Any], shown: Mapping[str, Any] | None = None) -> None:
        """Records the response. `shown` gives any design site whose real value differed from the proposal."""
        self._require_unfinished()
        self._add(self._row(self._flat("Outcome", outcomes, self._space.outcomes), shown))

    def skip(self, shown: Mapping[str, Any] | None = None) -> None:
        """Records a trial with no response. It counts towards `max_trials`, `past` and `max_uses`."""
        self._require_unfinished()
        self._add(self._row(None, shown))

    def undo(self) -> None:
        """Takes back the last trial, from the log too."""
        if not self._rows or self._rows[-1].proposed is None:
            raise ValueError("There is nothing to undo: this run has recorded no trial of its own.")
        if self._log:
            self._log.rewrite(self._rows[:-1])
        del self._rows[-1], self._points[-1]

    def extend(self, trials: int = 1) -> None:
        """Goes on for exactly this many more trials, past T or the precision rule if need be."""
        self.max_trials, self._rule = len(self._rows) + require_count("trials", trials), None

    @property
    def t(self) -> int:
        """The number of trials so far, missed ones included."""
        return len(self._rows)

    @property
    def done(self) -> bool:
        return self.stop_reason is not None

    @property
    def stop_reason(self) -> str | None:
        """Why the run is done: "max_trials" or "precision". None while it goes on."""
        if len(self._rows) >= self.max_trials:
            return "max_trials"
        if self._rule is None:
            return None
        point = self._points[-1]
        if point.precise is None:  # worked out here, and not in `record`, so that no response waits for a posterior
            answered = sum(row.outcome is not None for row in self._rows)
            with _random_stream:
                precise = answered >= self.min_trials and self._rule(self._trials())
            if precise and self._rows:
                rows = [*self._rows[:-1], self._rows[-1]._replace(stopped="precision")]
                if self._log:
                    self._log.rewrite(rows)
                self._rows = rows
            point.precise = precise
        return "precision" if point.precise else None

    @property
    def history(self) -> History:
        """A copy of the trials so far, with the designs as they were shown."""
        return unflatten(Trials(*(field[0] for field in self._trials())), self._space)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes the table that `log=` would have kept, to a new file."""
        Log(path, self._table).create(self._rows)

    def _open(self, path: str | os.PathLike[str] | None, resume: bool, given: list[Row]) -> None:
        """Replays the starting trials, and touches the file only once they are known to be good."""
        log = None if path is None else Log(path, self._table)
        resumed = log is not None and resume and os.path.exists(log.path)
        logged = log.read() if log and resumed else []
        if any(not _same_trial(ours, theirs) for ours, theirs in zip(logged, given)):
            raise ValueError(f"The log {path} does not start with this history. Leave history= out to resume it.")
        with self._stream("start"):
            self._points = [_Point(self._policy.start(1))]
        for row in logged + given[len(logged) :]:
            self._add(row)
        if len(self._rows) < self.max_trials:
            self._proposed()
        if log and resumed:
            log.adopt(self._rows, len(logged))
        elif log:
            log.create(self._rows)
        self._log = log

    def _rows_of(self, history: History) -> list[Row]:
        trials, batch = flatten(history, self._space)
        if batch:
            raise ValueError(f"A run starts from one history, not a batch of {batch}.")
        designs, outcomes = self._space.designs, self._space.outcomes
        return [
            Row(None, self._plain(design, designs), self._plain(outcome, outcomes) if weight else None)
            for design, outcome, weight in zip(
                *(f[0].tolist() for f in (trials.designs, trials.outcomes, trials.weights))
            )
        ]

    def _row(self, outcome: list[float] | None, shown: Mapping[str, Any] | None) -> Row:
        proposed = self._proposed()
        design = proposed if shown is None else self._flat("Design", shown, self._space.designs, proposed)
        return Row(proposed, design, outcome, "max_trials" if len(self._rows) + 1 >= self.max_trials else "")

    def _add(self, row: Row) -> None:
        space = self._space
        design = torch.tensor([row.shown], dtype=space.designs.dtype)
        outcome = torch.tensor([row.outcome or [0] * space.outcomes.size], dtype=space.outcomes.dtype)
        ordinary = row.outcome and all(abs(value) < 1e38 for value in row.shown)
        stepped = self._step(self._points[-1].state, design, outcome) if self._step and ordinary else None
        if stepped:
            point = _Point(stepped[0], self._plain(stepped[1].tolist()[0], space.designs))
        else:
            state = self._state()
            require_designs(space, design)
            if row.outcome:
                require_outcomes(space, design, outcome, state.position.context)
            answered = None if row.outcome else torch.tensor([False])
            with self._stream("update"):
                point = _Point(self._policy.update(state, design, outcome, answered))
        if self._log:
            self._log.append(self._rows, row)
        self._rows.append(row)
        self._points.append(point)

    def _state(self) -> State:
        state = self._points[-1].state
        if isinstance(state, State):
            return state
        assert self._step is not None
        return self._step.state(state)

    def _proposed(self) -> list[float]:
        point = self._points[-1]
        if point.proposal is None:
            with self._stream("propose"):
                point.proposal = self._plain(self._policy.propose(self._state()).tolist()[0], self._space.designs)
        return point.proposal

    @contextmanager
    def _stream(self, purpose: str) -> Iterator[None]:
        """Random numbers that depend only on the seed and the trial, so that undoing and resuming repeat them."""
        key = hashlib.sha256(f"{self._table.seed} {len(self._rows)} {purpose}".encode()).digest()
        with _random_stream, seeded(int.from_bytes(key[:4], "little")):
            yield

    def _trials(self) -> Trials:
        designs, outcomes, rows = self._space.designs, self._space.outcomes, self._rows
        return Trials.of(
            torch.tensor([row.shown for row in rows], dtype=designs.dtype).reshape(1, len(rows), designs.size),
            torch.tensor([row.outcome or [0] * outcomes.size for row in rows], dtype=outcomes.dtype).reshape(
                1, len(rows), outcomes.size
            ),
            torch.tensor([[row.outcome is not None for row in rows]], dtype=torch.bool),
        )

    def _plain(self, values: list[float], layout: Layout) -> list[float]:
        """Turns the entries of integer sites into ints."""
        for name in self._integers.intersection(layout.names):
            values[layout.slices[name]] = map(int, values[layout.slices[name]])
        return values

    def _flat(self, role: str, given: Any, layout: Layout, defaults: list[float] | None = None) -> list[float]:
        """The user's values as one list, at the precision that they came in."""
        names = given.keys() if isinstance(given, Mapping) else None
        if names is None or names - layout.slices.keys() or (defaults is None and len(names) < len(layout.names)):
            raise ValueError(f"Give {role.lower()}s as a dict with the keys {list(layout.names)}, not {given!r}.")
        flat = list(defaults or [0] * layout.size)
        for site in layout:
            if site.name in given:
                values = _elements(given[site.name], site, site.name in self._integers)
                if values is None:
                    each = f", in each element of shape {site.shape}" if site.shape else ""
                    raise ValueError(
                        f"{role} {site.name!r} cannot be {given[site.name]!r}. It must be "
                        f"{allowed_values(self._space, site)}{each}."
                        + (" For a trial with no response, call skip()." if defaults is None else "")
                    )
                flat[layout.slices[site.name]] = values
        return flat

    def _require_unfinished(self) -> None:
        if reason := self.stop_reason:
            raise RuntimeError(f"The run is done ({reason}) after {self.t} trials. To go on, call run.extend(trials).")


def _elements(value: Any, site: Site, whole: bool) -> list[float] | None:
    """A site's value as a flat list, or None unless it is finite numbers in the site's shape."""
    if type(value) in (int, float) and not site.shape and abs(value) < 1e300:
        values = [float(value)]
    else:
        try:
            array = np.asarray(value.tolist() if isinstance(value, Tensor) else value)
        except (ValueError, TypeError, RuntimeError):
            return None
        if array.dtype.kind not in "biuf" or array.shape != site.shape or not np.isfinite(array).all():
            return None
        values = array.astype(float).ravel().tolist()
    if not whole:
        return values
    return [int(number) for number in values] if all(number.is_integer() for number in values) else None


def _same_trial(a: Row, b: Row) -> bool:
    """Whether two rows agree, up to a spreadsheet's rounding."""
    ours, theirs = ([*row.shown, *(row.outcome or ())] for row in (a, b))
    return len(ours) == len(theirs) and all(math.isclose(x, y, rel_tol=1e-5) for x, y in zip(ours, theirs))
