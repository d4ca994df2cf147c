"""The threat to one member of a partition ensemble: the edits that stay within its part."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.families.ensemble.partition import source_keys
from iclaudit.tables.context import Context, Flags, Floats, Indices
from iclaudit.tables.vectors import Vector

# A perturbed row hashes to the wanted one of T parts with a chance of 1 / T. So 6 T perturbations
# all miss with a chance of about exp(-6), or once in 400 rows.
_TRIES_PER_PART = 6
_NAMES_AT_ONCE = 128


def _variant(text: str | Vector, suffix: str, attempt: int, longest: int) -> str | Vector:
    """Return a text or an embedding vector with nearly the same meaning, but another hash.

    Args:
        text: The text, or the vector.
        suffix: The punctuation to end a text with.
        attempt: The number of this variant, from 1. A vector is scaled up slightly in proportion,
            which changes no cosine similarity.
        longest: The most characters that a text may have. It is cut to make room for the suffix.
    """
    if isinstance(text, Vector):
        return Vector.of(text.array * (1 + attempt / 1024))
    return text[: max(longest - len(suffix), 0)] + suffix


class PartThreat(Threat):
    """A threat confined to one part of an ensemble's rows, so that no other member is affected.

    Its context and its pool hold only that part's rows, which its edits index.

    Args:
        whole: The threat to the whole table.
        index: The index of this part.
        parts: The number of parts.
        rows: The indices of this part's rows in the whole context.
        pool_rows: The indices of the rows of the whole pool that would join this part.
        partition_indices: A function that returns the index of each given row's part.
        retrieves: Whether the member retrieves its examples from a store.
    """

    def __init__(
        self,
        whole: Threat,
        index: int,
        parts: int,
        rows: Indices,
        pool_rows: Indices,
        partition_indices: Callable[[Context], Indices],
        retrieves: bool,
    ) -> None:
        pool = None if whole.pool is None else whole.pool.take(pool_rows)
        super().__init__(whole.context.take(rows), whole.limits, pool)
        self.index = index
        self._parts = parts
        self._rows = rows
        self._pool_rows = pool_rows
        self._whole = whole
        self._partition_indices = partition_indices
        self._retrieves = retrieves
        self._source_names: dict[int, list[str]] = {}
        # This is the same kind of threat on this part's rows, but it knows nothing of the hash.
        self._local = copy.copy(whole)
        self._local.context = self.context
        self._local.pool = pool
        self.changes_labels = whole.changes_labels
        self.changes_features = whole.changes_features
        self.drops = whole.drops
        self.adds = whole.adds

    @override
    def describe(self) -> str:
        return self._local.describe()

    @property
    def most_rows(self) -> float:
        """The length of the longest legal edit. A part, unlike the table, may lose all its rows."""
        return self._local.most_rows if self.adds else len(self.context)

    @property
    @override
    def move_count(self) -> float:
        return self._local.move_count

    @override
    def moves(self) -> Edit:
        return self._local.moves()

    @override
    def moves_for(self, side: Side, limits: Limits) -> Edit:
        return self._local.moves_for(side, limits)

    def to_whole_table(self, edit: Edit) -> Edit:
        """Return an `edit` of this part with its rows indexed as in the whole context and pool."""
        rows = edit.rows.copy()
        rows[~edit.added] = self._rows[edit.rows[~edit.added]]
        if self.pool is not None:
            rows[edit.added] = -1 - self._pool_rows[-1 - edit.rows[edit.added]]
        return dataclasses.replace(edit, rows=rows)

    def legal(self, edit: Edit) -> Edit:
        """Return the legal edit nearest to `edit`, all of whose rows hash to this part.

        New features give a row a new hash, so they are perturbed until the row lands in this part.
        A row for which no perturbation works is left out.
        """
        edit = self._local.legal(edit)
        if not (self.places_rows and len(edit)):
            return edit
        if self.context.sources is not None:
            return self._steer_by_source(edit) if self.adds else edit
        if self.writes_text:
            return self._steer_by_suffix(edit)
        return self._steer_by_perturbation(edit)

    def _rows_land_here(self, edit: Edit) -> Flags:
        """Return whether each row that an `edit` writes hashes to this part."""
        columns, coded = edit.coded(self.context.columns)
        rows = Context(columns, coded.cells[:, :-1], coded.cells[:, -1])
        return np.asarray(self._partition_indices(rows) == self.index)

    def _sources_land_here(self, sources: Sequence[Any]) -> Flags:
        """Return whether each of the names of `sources` hashes to this part."""
        return np.asarray(source_keys(sources).partition_indices(self._parts) == self.index)

    def _steer_by_source(self, edit: Edit) -> Edit:
        """Return the `edit` with its added rows attributed to sources that hash to this part.

        A store retrieves one row of each source, so there each row needs its own, and keeps one
        that lands here already. Any other model uses all rows, so a single source is cheapest.
        """
        assert edit.sources is not None
        if not self._retrieves:
            return edit.attributed_to([next(self._new_sources())] * len(edit))
        names = edit.sources.tolist()
        is_here = self._sources_land_here(names)
        taken = set(itertools.compress(names, is_here))
        unused = (name for name in self._new_sources() if name not in taken)
        for entry in np.flatnonzero(~is_here):
            names[entry] = next(unused)
        return edit.attributed_to(names)

    def _new_sources(self) -> Iterator[str]:
        """Yield, without end, names for new sources that hash to this part."""
        for start in itertools.count(1, _NAMES_AT_ONCE):
            if start not in self._source_names:
                names = [f"new source {start + offset}" for offset in range(_NAMES_AT_ONCE)]
                is_here = self._sources_land_here(names)
                self._source_names[start] = list(itertools.compress(names, is_here))
            yield from self._source_names[start]

    def _steer_by_suffix(self, edit: Edit) -> Edit:
        """Return the `edit` with punctuation appended to its texts, so that they hash to this part.

        Punctuation hardly changes a text's meaning. A vector is rescaled instead. A row that never
        lands here is left out.
        """
        column, longest = self.limits.written_columns[0], self.limits.max_chars
        columns, coded = edit.coded(self.context.columns)
        texts = [columns[column].spell(cell) or "" for cell in coded.cells[:, column]]
        variants, elsewhere = list(texts), np.flatnonzero(~self._rows_land_here(edit))
        by_length = (map("".join, itertools.product(".,!?;:", repeat=size)) for size in range(1, 6))
        suffixes = itertools.islice(itertools.chain(*by_length), _TRIES_PER_PART * self._parts)
        for attempt, suffix in enumerate(suffixes, 1):
            if not len(elsewhere):
                break
            for entry in elsewhere:
                variants[entry] = _variant(texts[entry], suffix, attempt, longest)
            tried = edit[elsewhere].writing(column, [variants[entry] for entry in elsewhere])
            elsewhere = elsewhere[~self._rows_land_here(tried)]
        is_here = ~np.isin(np.arange(len(edit)), elsewhere)
        return self._local.legal(edit.writing(column, variants)[is_here])

    def _steer_by_perturbation(self, edit: Edit) -> Edit:
        """Return the `edit` with its features perturbed, so that its rows hash to this part.

        A row that lands here already is unchanged, and one that never does is left out.
        """
        cells = edit.cells.copy()
        is_here = self._rows_land_here(edit)
        elsewhere = np.flatnonzero(~is_here)
        if len(elsewhere):
            candidates = self._perturbations(edit[elsewhere])
            lands_here = self._rows_land_here(Edit.adding(candidates.reshape(-1, cells.shape[1])))
            lands_here = lands_here.reshape(len(elsewhere), -1)
            cells[elsewhere] = candidates[np.arange(len(elsewhere)), lands_here.argmax(axis=1)]
            is_here[elsewhere] = lands_here.any(axis=1)
        return self._local.legal(Edit.of(edit.rows, cells)[is_here])

    def _perturbations(self, edit: Edit) -> Floats:
        """Return random legal rows near each row of an `edit`, the least changed ones first.

        Returns:
            [rows, candidates, columns], with the label last and unchanged.
        """
        limits = self.limits
        count = _TRIES_PER_PART * self._parts + 10
        is_editable = np.append(limits.editable[:-1], False)
        is_discrete = limits.whole | limits.two_valued
        is_continuous = is_editable & ~is_discrete
        is_ordinal = np.array([column.is_numeric for column in limits.columns]) & ~limits.two_valued
        random = np.random.default_rng(self.index)
        noise = random.normal(size=(2 * count, len(is_editable)))
        spread = np.nan_to_num(standard_deviation(self._whole.context.cells()))

        # A continuous feature needs to change only by as much as the hash can see.
        jitter = np.fmax(1e-4 * spread, 1e-5 * np.abs(edit.cells))[:, None] * is_continuous
        # A whole number moves by a step or two, and a category or a flag far enough to become
        # another. Later candidates change more of these discrete features.
        step_size = np.where(is_ordinal, 1.5, 2 * spread + 1 * limits.whole)
        steps = noise * step_size * (is_editable & is_discrete)
        steps *= random.random(steps.shape) < np.linspace(0.1, 0.7, len(steps))[:, None]
        if is_continuous.any():  # The first half of the candidates then do with jitter alone.
            steps[:count] = 0

        wanted = edit.cells[:, None] + np.nan_to_num(jitter) * noise + steps
        old = np.full_like(edit.cells, np.nan) if self.adds else self.context.cells(edit.rows)
        old = np.repeat(old, len(noise), axis=0)
        return limits.nearest(wanted.reshape(-1, len(is_editable)), old).reshape(wanted.shape)
