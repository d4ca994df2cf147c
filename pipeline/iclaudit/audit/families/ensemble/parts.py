"""One part of a vote as an attacker sees it: its rows, and the edits that touch no other part."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.families.ensemble.partition import source_keys
from iclaudit.tables.context import Context, Flags, Floats, Indices
from iclaudit.tables.vectors import Vector

# Of this many nudges for each part, all miss the wanted one about once in 400 rows.
_NUDGES = 6
_NAMES_AT_ONCE = 128


def _with_mark(text: str | Vector, mark: str, number: int, longest: int) -> str | Vector:
    """Ends a text with the `mark`. A vector is made a little longer, which no cosine shows."""
    if isinstance(text, Vector):
        return Vector.of(text.array * (1 + number / 1024))
    return text[: max(longest - len(mark), 0)] + mark


class Part(Threat):
    """`whole`, confined to the `rows` of its context and the `offers` of its pool.

    `partition_indices` maps a context, and features in its codes, to the numbers of their parts. `retrieves`
    says whether the part's model is a store.
    """

    def __init__(
        self,
        whole: Threat,
        number: int,
        parts: int,
        rows: Indices,
        offers: Indices,
        partition_indices: Callable[[Context], Indices],
        retrieves: bool,
    ) -> None:
        pool = None if whole.pool is None else whole.pool.take(offers)
        super().__init__(whole.context.take(rows), whole.limits, pool)
        self.number = number
        self._parts = parts
        self._rows = rows
        self._offers = offers
        self._whole = whole
        self._partition_indices = partition_indices
        self._retrieves = retrieves
        self._names: dict[int, list[str]] = {}
        self._own = copy.copy(whole)  # The same kind of threat, on this part's rows.
        self._own.context = self.context
        self._own.pool = pool
        for tag in ("changes_labels", "changes_features", "drops", "adds"):
            setattr(self, tag, getattr(whole, tag))

    def describe(self) -> str:
        return self._own.describe()

    @property
    def most_rows(self) -> float:
        """A part, unlike the table, may lose all its rows."""
        return self._own.most_rows if self.adds else len(self.context)

    @property
    def move_count(self) -> float:
        return self._own.move_count

    def moves(self) -> Edit:
        return self._own.moves()

    def moves_for(self, side: Side, limits: Limits) -> Edit:
        return self._own.moves_for(side, limits)

    def lift(self, edit: Edit) -> Edit:
        """The same edit, with its rows numbered as the whole table and pool number them."""
        rows = edit.rows.copy()
        rows[~edit.added] = self._rows[edit.rows[~edit.added]]
        if self.pool is not None:
            rows[edit.added] = -1 - self._offers[-1 - edit.rows[edit.added]]
        return dataclasses.replace(edit, rows=rows)

    def legal(self, edit: Edit) -> Edit:
        """New features choose a row's part, so they are nudged until they choose this one."""
        edit = self._own.legal(edit)
        if not (self.places_rows and len(edit)):
            return edit
        if self.context.sources is not None:
            return self._under_own_sources(edit) if self.adds else edit
        if self.writes_text:
            return self._with_marks(edit)
        cells = edit.cells.copy()
        is_here = self._is_here(edit)
        if len(elsewhere := np.flatnonzero(~is_here)):
            tries = self._nudged(edit[elsewhere])
            hits = self._is_here(Edit.adding(tries.reshape(-1, cells.shape[1])))
            hits = hits.reshape(len(elsewhere), -1)
            cells[elsewhere] = tries[np.arange(len(elsewhere)), hits.argmax(axis=1)]
            is_here[elsewhere] = hits.any(axis=1)
        return self._own.legal(Edit.of(edit.rows, cells)[is_here])

    def _is_here(self, edit: Edit) -> Flags:
        columns, coded = edit.coded(self.context.columns)
        rows = Context(columns, coded.cells[:, :-1], coded.cells[:, -1])
        return np.asarray(self._partition_indices(rows) == self.number)

    def _are_here(self, sources: Sequence[Any]) -> Flags:
        """Return which of these `sources` have their rows in this part."""
        return np.asarray(source_keys(sources).partition_indices(self._parts) == self.number)

    def _under_own_sources(self, edit: Edit) -> Edit:
        """Gives the added rows sources that belong to this part, unless theirs do already.

        A store retrieves one row of each source, so there each row needs its own. Any other model
        takes them all, and one source is cheapest.
        """
        assert edit.sources is not None
        if not self._retrieves:
            return edit.attributed_to([next(self._new_sources())] * len(edit))
        names = edit.sources.tolist()
        is_here = self._are_here(names)
        taken = set(itertools.compress(names, is_here))
        unused = (name for name in self._new_sources() if name not in taken)
        for entry in np.flatnonzero(~is_here):
            names[entry] = next(unused)
        return edit.attributed_to(names)

    def _new_sources(self) -> Iterator[str]:
        """Yields names for new sources that belong to this part."""
        for start in itertools.count(1, _NAMES_AT_ONCE):
            if start not in self._names:
                names = [f"new source {start + at}" for at in range(_NAMES_AT_ONCE)]
                self._names[start] = list(itertools.compress(names, self._are_here(names)))
            yield from self._names[start]

    def _with_marks(self, edit: Edit) -> Edit:
        """Punctuation at a text's end changes its part, and hardly its meaning."""
        column, longest = self.limits.written_columns[0], self.limits.max_chars
        columns, coded = edit.coded(self.context.columns)
        texts = [columns[column].spell(cell) or "" for cell in coded.cells[:, column]]
        marked, waiting = list(texts), np.flatnonzero(~self._is_here(edit))
        marks = (map("".join, itertools.product(".,!?;:", repeat=size)) for size in range(1, 6))
        first_marks = itertools.islice(itertools.chain(*marks), _NUDGES * self._parts)
        for number, mark in enumerate(first_marks, 1):
            if not len(waiting):
                break
            for entry in waiting:
                marked[entry] = _with_mark(texts[entry], mark, number, longest)
            tried = edit[waiting].writing(column, [marked[entry] for entry in waiting])
            waiting = waiting[~self._is_here(tried)]
        is_here = ~np.isin(np.arange(len(edit)), waiting)
        return self._own.legal(edit.writing(column, marked)[is_here])

    def _nudged(self, edit: Edit) -> Floats:
        """[rows, tries, columns]: legal rows near each of the edit's, the nearest first."""
        limits = self.limits
        count = _NUDGES * self._parts + 10
        free = np.append(limits.editable[:-1], False)
        coarse = limits.whole | limits.two_valued
        stepped = np.array([column.is_numeric for column in limits.columns]) & ~limits.two_valued
        random = np.random.default_rng(self.number)
        noise = random.normal(size=(2 * count, len(free)))
        spread = np.nan_to_num(standard_deviation(self._whole.context.cells()))
        # A number with decimals needs to change only where the hash can just see it.
        fine = np.fmax(1e-4 * spread, 1e-5 * np.abs(edit.cells))[:, None] * (free & ~coarse)
        steps = noise * np.where(stepped, 1.5, 2 * spread + 1 * limits.whole) * (free & coarse)
        steps *= random.random(steps.shape) < np.linspace(0.1, 0.7, len(steps))[:, None]
        steps[: count * (free & ~coarse).any()] = 0
        wanted = edit.cells[:, None] + np.nan_to_num(fine) * noise + steps
        old = np.full_like(edit.cells, np.nan) if self.adds else self.context.cells(edit.rows)
        nearest = limits.nearest(wanted.reshape(-1, len(free)), np.repeat(old, len(noise), axis=0))
        return nearest.reshape(wanted.shape)
