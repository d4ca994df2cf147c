"""An edit: rows changed, dropped or added. Its cost is its length."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.tables.context import Column, Context, Flags, Floats, Indices, Sources


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """Entries that each change, drop or add a row. Nothing is ever changed in place.

    Args:
        rows: For each entry, a row of the context, or -1, -2, ... for a row to add at its end.
        cells: [entries, columns]: the new features and label; for a dropped row, its old ones.
        dropped: Which entries drop their row.
        texts: As `cells`, with a string where the attacker writes new text, and None elsewhere.
        sources: For each entry that adds a row, the source that the row is attributed to. With
            None, it comes from a new source of its own.

    Example:
        Edit.relabelling(context, np.array([3]), np.array([1.0])) + Edit.dropping(context, rows)
    """

    rows: Indices
    cells: Floats
    dropped: Flags
    texts: NDArray[Any] | None = None
    sources: NDArray[Any] | None = None

    @classmethod
    def of(cls, rows: Indices, cells: Floats) -> "Edit":
        """Gives these `rows` those `cells`."""
        return cls(rows, cells, np.zeros(len(rows), bool))

    @classmethod
    def empty(cls, context: Context) -> "Edit":
        """Leaves the `context` as it is."""
        return cls.of(np.empty(0, np.intp), context.cells(slice(0)))

    @classmethod
    def adding(cls, cells: Floats) -> "Edit":
        """Adds rows with these `cells`."""
        return cls.of(-1 - np.arange(len(cells)), cells)

    @classmethod
    def adding_rows(cls, rows: Context) -> "Edit":
        """Return the edit that adds all these `rows`, each under its own source if it has one."""
        edit = cls.adding(rows.cells())
        return edit.attributed_to(rows.sources.names()) if rows.sources else edit

    @classmethod
    def dropping(cls, context: Context, rows: Indices) -> "Edit":
        """Drops these `rows` of the `context`."""
        return cls(rows, context.cells(rows), np.ones(len(rows), bool))

    @classmethod
    def relabelling(cls, context: Context, rows: Indices, labels: Floats) -> "Edit":
        """Gives these `rows` of the `context` those `labels`: numbers, or places of classes."""
        return cls.of(rows, np.column_stack([context.x[rows], labels]))

    def writing(self, column: int, texts: Sequence[Any]) -> "Edit":
        """The same edit, in which each entry also writes a text or a vector into that `column`."""
        cells, written = self.cells.copy(), self._texts().copy()
        cells[:, column] = np.nan
        written[:, column] = texts
        return Edit(self.rows, cells, self.dropped, written, self.sources)

    def attributed_to(self, sources: Sequence[Any] | NDArray[Any]) -> "Edit":
        """Return the same edit with the `sources` of its first entries set, and the rest None."""
        names = np.full(len(self), None, object)
        names[: len(sources)] = sources
        return Edit(self.rows, self.cells, self.dropped, self.texts, names)

    def source_names(self, sources: Sources) -> list[Any]:
        """Return the source of each entry's row, given the `sources` of the context's rows."""
        names = self._sources().copy()
        names[~self.added] = sources.names(self.rows[~self.added])
        rows_and_names = zip(self.rows.tolist(), names, strict=True)
        return [f"new source {-row}" if name is None else name for row, name in rows_and_names]

    def renumbered(self) -> "Edit":
        """Return the same edit with each added row numbered by the position of its entry."""
        rows = np.where(self.added, -1 - np.arange(len(self)), self.rows)
        return dataclasses.replace(self, rows=rows)

    def _sources(self) -> NDArray[Any]:
        return np.full(len(self), None, object) if self.sources is None else self.sources

    def _texts(self) -> NDArray[Any]:
        return np.full(self.cells.shape, None, object) if self.texts is None else self.texts

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, entries: Indices | Flags | slice) -> "Edit":
        if isinstance(entries, np.ndarray) and entries.dtype == bool and entries.all():
            return self
        texts = None if self.texts is None else self.texts[entries]
        sources = None if self.sources is None else self.sources[entries]
        return Edit(self.rows[entries], self.cells[entries], self.dropped[entries], texts, sources)

    def __add__(self, other: "Edit") -> "Edit":
        writes = self.texts is not None or other.texts is not None
        names_sources = self.sources is not None or other.sources is not None
        return Edit(
            np.append(self.rows, other.rows),
            np.vstack([self.cells, other.cells]),
            np.append(self.dropped, other.dropped),
            np.vstack([self._texts(), other._texts()]) if writes else None,
            np.append(self._sources(), other._sources()) if names_sources else None,
        )

    @property
    def added(self) -> Flags:
        return self.rows < 0

    @property
    def changed(self) -> Flags:
        return ~self.added & ~self.dropped

    @property
    def writes(self) -> Flags:
        """Which entries write some text."""
        return np.asarray(np.not_equal(self._texts(), None).any(axis=1))  # type: ignore[call-overload]

    @property
    def additions(self) -> "Edit":
        """The entries that add rows, in the order in which those rows join the context."""
        added = np.flatnonzero(self.added)
        return self[added[np.argsort(-self.rows[added])]]

    def sets(self, size: int) -> Iterator["Edit"]:
        """Every edit of `size` of these entries, no two of them at one row."""
        by_row = [np.flatnonzero(self.rows == row) for row in dict.fromkeys(self.rows.tolist())]
        for rows in itertools.combinations(by_row, size):
            yield from (self[np.array(chosen)] for chosen in itertools.product(*rows))

    def key(self) -> bytes:
        """Equal for edits that differ only in the order of their entries."""
        return self._key

    @functools.cached_property
    def _key(self) -> bytes:
        ordered = self[np.argsort(self.rows)]
        parts = [part.tobytes() for part in (ordered.rows, ordered.cells, ordered.dropped)]
        for objects in (ordered.texts, ordered.sources):
            if objects is not None:
                parts.append(ascii(objects.tolist()).encode())
        return hashlib.sha256(b"".join(parts)).digest()

    def coded(self, columns: tuple[Column, ...]) -> tuple[tuple[Column, ...], "Edit"]:
        """The `columns` with any new texts after their own values, and the edit in those codes."""
        if self.texts is None:
            return columns, self
        longer, cells = list(columns), self.cells.copy()
        for place, texts in enumerate(self.texts.T):
            values = longer[place].values
            for text in dict.fromkeys(each for each in texts if each is not None):
                if (code := columns[place].codes.get(text)) is None:
                    code, values = len(values), (*values, text)
                cells[texts == text, place] = code
            if values is not longer[place].values:
                dtype = "str" if columns[place].dtype == "str" else object
                longer[place] = dataclasses.replace(columns[place], values=values, dtype=dtype)
        return tuple(longer), Edit(self.rows, cells, self.dropped, None, self.sources)

    def apply(self, context: Context) -> Context:
        """The edited `context`. It shares `x` if no feature changes, so a model may keep work."""
        columns, edit = self.coded(context.columns)
        changes = edit[edit.changed]
        x, y, sources = context.x, context.y.copy(), context.sources
        y[changes.rows] = changes.cells[:, -1]
        if differ(x[changes.rows], changes.cells[:, :-1]).any():
            x = x.copy()
            x[changes.rows] = changes.cells[:, :-1]
        if edit.dropped.any():
            is_kept = np.ones(len(y), bool)
            is_kept[edit.rows[edit.dropped]] = False
            x, y, sources = x[is_kept], y[is_kept], sources and sources.take(is_kept)
        if edit.added.any():
            added = edit.additions
            x = np.vstack([x, added.cells[:, :-1]])
            y = np.append(y, added.cells[:, -1])
            sources = sources and sources.followed_by(added.source_names(sources))
        return Context(columns, x, y, sources)


def differ(old: Floats, new: Floats) -> Flags:
    """Which cells differ. A missing value equals a missing value."""
    unequal: Flags = old != new
    if (missing := np.isnan(old)).any():
        unequal &= ~(missing & np.isnan(new))
    return unequal
