"""An edit: rows changed, dropped or added. Its cost is its length."""

import dataclasses
import hashlib

import numpy as np

from iclaudit.core.context import Context, Flags, Floats, Indices


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """Each entry names a row of the context, or with -1, -2, ... a row to add at its end.

    `cells` holds each entry's new features and label; for a dropped row, its old ones.
    Nothing is ever changed in place.
    """

    rows: Indices
    cells: Floats
    dropped: Flags

    @classmethod
    def of(cls, rows: Indices, cells: Floats, *, dropped: bool = False) -> "Edit":
        return cls(rows, cells, np.full(len(rows), dropped))

    @classmethod
    def empty(cls, context: Context) -> "Edit":
        return cls.of(np.empty(0, np.intp), context.cells(slice(0)))

    @classmethod
    def adding(cls, cells: Floats) -> "Edit":
        return cls.of(-1 - np.arange(len(cells)), cells)

    @classmethod
    def relabelling(cls, context: Context, rows: Indices, labels: Floats) -> "Edit":
        return cls.of(rows, np.column_stack([context.x[rows], labels]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, entries: Indices | Flags | slice) -> "Edit":
        if isinstance(entries, np.ndarray) and entries.dtype == bool and entries.all():
            return self
        return Edit(self.rows[entries], self.cells[entries], self.dropped[entries])

    def __add__(self, other: "Edit") -> "Edit":
        return Edit(
            np.append(self.rows, other.rows),
            np.vstack([self.cells, other.cells]),
            np.append(self.dropped, other.dropped),
        )

    @property
    def added(self) -> Flags:
        return self.rows < 0

    @property
    def changed(self) -> Flags:
        return ~self.added & ~self.dropped

    @property
    def additions(self) -> Floats:
        """The added rows, in the order in which they join the context."""
        return self.cells[self.added][np.argsort(-self.rows[self.added])]

    def key(self) -> bytes:
        """Equal for edits that differ only in the order of their entries."""
        ordered = self[np.argsort(self.rows)]
        parts = (ordered.rows, ordered.cells, ordered.dropped)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()

    def apply(self, context: Context) -> Context:
        """The edited context. It shares `x` if no feature changes, so a model may keep its work."""
        changes = self[self.changed]
        rows, cells = changes.rows, changes.cells
        x, y = context.x, context.y.copy()
        y[rows] = cells[:, -1]
        if differ(x[rows], cells[:, :-1]).any():
            x = x.copy()
            x[rows] = cells[:, :-1]
        if self.dropped.any():
            x, y = (np.delete(part, self.rows[self.dropped], axis=0) for part in (x, y))
        if self.added.any():
            x, y = np.vstack([x, self.additions[:, :-1]]), np.append(y, self.additions[:, -1])
        return Context(context.columns, x, y)


def differ(old: Floats, new: Floats) -> Flags:
    """Which cells differ. A missing value equals a missing value."""
    unequal: Flags = old != new
    if (missing := np.isnan(old)).any():
        unequal &= ~(missing & np.isnan(new))
    return unequal
