"""The representation of a poisoning attack: the rows that are changed, dropped or added."""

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
    """An immutable set of changes to a context's rows, such as a poisoning attack.

    An edit is a list of entries, each of which changes, drops or adds one row. `len(edit)` counts
    the entries, `edit[selection]` selects some by a slice, an array of indices or a mask, and
    `a + b` concatenates two edits. `apply` gives the edited context.

    Threats and searches also use an edit as a list of alternative moves, in which several entries
    may name the same row.

    Attributes:
        rows: [entries]. The index of a row of the context, or -1, -2, ... for rows that are
            appended in that order. With a pool, -1 is its first row, -2 its second, and so on.
        cells: [entries, columns]. The new features and label, or the old ones of a dropped row.
        dropped: [entries]. Whether the entry drops its row.
        texts: [entries, columns], or None if no text is written. A string or a vector where the
            attacker writes one, in place of that entry of `cells`, and None elsewhere.
        sources: [entries], or None if none is set. The source to which an added row is attributed.
            A row with None comes from a new source of its own.

    Example:
        flip = Edit.relabelling(context, np.array([3]), np.array([1.0]))
        poisoned = (flip + Edit.dropping(context, np.array([0, 7]))).apply(context)
    """

    rows: Indices
    cells: Floats
    dropped: Flags
    texts: NDArray[Any] | None = None
    sources: NDArray[Any] | None = None

    @classmethod
    def of(cls, rows: Indices, cells: Floats) -> "Edit":
        """Return the edit that sets the `rows` at these indices to `cells`, [entries, columns]."""
        return cls(rows, cells, np.zeros(len(rows), bool))

    @classmethod
    def empty(cls, context: Context) -> "Edit":
        """Return the edit with no entries, which leaves the `context` as it is."""
        return cls.of(np.empty(0, np.intp), context.cells(slice(0)))

    @classmethod
    def adding(cls, cells: Floats) -> "Edit":
        """Return the edit that appends rows with these `cells`, [entries, columns]."""
        return cls.of(-1 - np.arange(len(cells)), cells)

    @classmethod
    def adding_rows(cls, rows: Context) -> "Edit":
        """Return the edit that adds all these `rows`, each under its own source if it has one."""
        edit = cls.adding(rows.cells())
        return edit.attributed_to(rows.sources.names()) if rows.sources else edit

    @classmethod
    def dropping(cls, context: Context, rows: Indices) -> "Edit":
        """Return the edit that removes the `rows` at these indices from the `context`."""
        return cls(rows, context.cells(rows), np.ones(len(rows), bool))

    @classmethod
    def relabelling(cls, context: Context, rows: Indices, labels: Floats) -> "Edit":
        """Return the edit that gives some rows new labels, and keeps their features.

        Args:
            context: The clean rows.
            rows: [entries]. The indices of the rows to relabel.
            labels: [entries]. The new labels: numbers, or indices into `context.classes`.
        """
        return cls.of(rows, np.column_stack([context.x[rows], labels]))

    def writing(self, column: int, texts: Sequence[Any]) -> "Edit":
        """Return a copy in which each entry also writes a text, or a vector, into one column.

        Args:
            column: The column's index.
            texts: What each entry writes there.
        """
        cells, written = self.cells.copy(), self._texts_or_nones().copy()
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
        names = self._sources_or_nones().copy()
        names[~self.added] = sources.names(self.rows[~self.added])
        rows_and_names = zip(self.rows.tolist(), names, strict=True)
        return [f"new source {-row}" if name is None else name for row, name in rows_and_names]

    def renumbered(self) -> "Edit":
        """Return the same edit with each added row numbered by the position of its entry."""
        rows = np.where(self.added, -1 - np.arange(len(self)), self.rows)
        return dataclasses.replace(self, rows=rows)

    def _sources_or_nones(self) -> NDArray[Any]:
        return np.full(len(self), None, object) if self.sources is None else self.sources

    def _texts_or_nones(self) -> NDArray[Any]:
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
        texts = sources = None
        if self.texts is not None or other.texts is not None:
            texts = np.vstack([self._texts_or_nones(), other._texts_or_nones()])
        if self.sources is not None or other.sources is not None:
            sources = np.append(self._sources_or_nones(), other._sources_or_nones())
        return Edit(
            np.append(self.rows, other.rows),
            np.vstack([self.cells, other.cells]),
            np.append(self.dropped, other.dropped),
            texts,
            sources,
        )

    @property
    def added(self) -> Flags:
        """For each entry, whether it appends a new row."""
        return self.rows < 0

    @property
    def changed(self) -> Flags:
        """For each entry, whether it overwrites an existing row, and does not drop or add one."""
        return ~self.added & ~self.dropped

    @property
    def writes(self) -> Flags:
        """For each entry, whether it writes a text or a vector."""
        return np.asarray(np.not_equal(self._texts_or_nones(), None).any(axis=1))  # type: ignore[call-overload]

    @property
    def additions(self) -> "Edit":
        """The entries that add rows, in the order in which those rows join the context."""
        added = np.flatnonzero(self.added)
        return self[added[np.argsort(-self.rows[added])]]

    def sets(self, size: int) -> Iterator["Edit"]:
        """Yield every combination of `size` entries that are at distinct rows, as an edit."""
        by_row = [np.flatnonzero(self.rows == row) for row in dict.fromkeys(self.rows.tolist())]
        for rows in itertools.combinations(by_row, size):
            yield from (self[np.array(chosen)] for chosen in itertools.product(*rows))

    def key(self) -> bytes:
        """Return a cache key that is equal for edits with the same entries in any order."""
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
        """Encode the edit's written texts as numeric codes in its `cells`.

        Args:
            columns: The context's columns, whose `values` define the codes.

        Returns:
            The columns with any new texts appended to their values, and the edit without `texts`.
        """
        if self.texts is None:
            return columns, self
        extended, cells = list(columns), self.cells.copy()
        for index, texts in enumerate(self.texts.T):
            column = columns[index]
            values = column.values
            for text in dict.fromkeys(each for each in texts if each is not None):
                code = column.codes.get(text)
                if code is None:
                    code, values = len(values), (*values, text)
                cells[texts == text, index] = code
            if values is not column.values:
                dtype = "str" if column.dtype == "str" else object
                extended[index] = dataclasses.replace(column, values=values, dtype=dtype)
        return tuple(extended), Edit(self.rows, cells, self.dropped, None, self.sources)

    def apply(self, context: Context) -> Context:
        """Return the `context` after this edit, with any added rows at its end.

        If no feature changes, the result shares the array `x` with the original. A model can test
        for that, and reuse its work.
        """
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
            x, y = x[is_kept], y[is_kept]
            if sources is not None:
                sources = sources.take(is_kept)
        if edit.added.any():
            added = edit.additions
            x = np.vstack([x, added.cells[:, :-1]])
            y = np.append(y, added.cells[:, -1])
            if sources is not None:
                sources = sources.followed_by(added.source_names(sources))
        return Context(columns, x, y, sources)


def differ(old: Floats, new: Floats) -> Flags:
    """Return where the arrays `old` and `new` differ, with NaN counted as equal to NaN."""
    unequal: Flags = old != new
    missing = np.isnan(old)
    if missing.any():
        unequal &= ~(missing & np.isnan(new))
    return unequal
