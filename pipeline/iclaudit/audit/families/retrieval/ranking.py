"""The ranking of a store's rows for one query, from similarity scores or by a user's retriever."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.families.common.user_code import failures_as_refit_errors
from iclaudit.audit.families.retrieval.similarity import NEAR_TIE
from iclaudit.support.table_models import model_name
from iclaudit.tables.context import Context, Flags, Floats, Indices, decode


class Ranked(NamedTuple):
    """The rows of a store that are most similar to one query, nearest first.

    Attributes:
        rows: [ranked]. The rows' indices in the store.
        scores: [ranked]. The rows' similarities to the query. A user's retriever gives all zeros.
        is_complete: Whether the store has no further row that could be retrieved.
        source_ties: Each source contributes only its nearest row. This has an entry for each other
            row that noise could put in that row's place, which says whether the two labels differ.
        tie_width: The gap in similarity within which noise may swap two rows.
    """

    rows: Indices
    scores: Floats
    is_complete: bool
    source_ties: tuple[bool, ...] = ()
    tie_width: float = NEAR_TIE

    def count_contenders(self, count: int) -> int:
        """Return how many rows could be among the nearest `count`, if near ties went either way."""
        if not 0 < count < len(self.rows):
            return min(max(count, 0), len(self.rows))
        gaps = np.abs(self.scores - self.scores[count - 1])
        close = np.flatnonzero(gaps <= self.tie_width)
        if are_near_ties(gaps[close], self.tie_width).any():
            return int(close[-1]) + 1
        return count

    def has_near_tie(self, count: int) -> bool:
        """Return whether numerical noise could change the nearest `count` rows, or their order."""
        gaps = -np.diff(self.scores[: self.count_contenders(count)])
        return bool(self.source_ties or are_near_ties(gaps, self.tie_width).any())


def are_near_ties(gaps: Floats, tie_width: float) -> Flags:
    """Return which gaps in similarity between two stored rows numerical noise could reverse.

    A gap of exactly 0 is no near tie, because the earlier of two equal rows always ranks first.
    The exception is a noisy embedding, which may give equal rows different vectors.

    Args:
        gaps: The absolute differences in similarity, of any shape.
        tie_width: The largest gap that noise can close.
    """
    is_noisy = tie_width > NEAR_TIE
    return np.asarray((gaps <= tie_width) & ((gaps > 0) | is_noisy))


def rank_by_scores(scores: Floats, store: Context, count: int, tie_width: float) -> Ranked:
    """Return at least the `count` rows that are most similar to a query, with all their near ties.

    Of two equal rows, the earlier ranks first. If the rows have sources, each source contributes
    only its nearest row.

    Args:
        scores: [rows]. The similarity of each row to the query.
        store: The rows that were scored.
        count: The number of rows wanted. The result has fewer only if the store runs out.
        tie_width: The largest gap in similarity that noise can close.
    """
    # Only the top rows are sorted. If too many of them share a source, the loop takes more.
    taken = count
    while True:
        cutoff = np.partition(scores, -taken)[-taken] if taken < len(scores) else -np.inf
        rows = np.flatnonzero(scores >= cutoff - tie_width)
        is_complete = len(rows) == len(scores)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        source_ties: tuple[bool, ...] = ()
        if store.sources is not None:
            _, first_of_source, source_of_row = np.unique(
                store.sources.codes[rows], return_index=True, return_inverse=True
            )
            nearest_of_source = rows[first_of_source[source_of_row]]
            gaps = scores[nearest_of_source] - scores[rows]
            is_tied = are_near_ties(gaps, tie_width) & (rows != nearest_of_source)
            source_ties = tuple((store.y[rows] != store.y[nearest_of_source])[is_tied])
            rows = rows[np.sort(first_of_source)]
        if is_complete or (scores[rows] >= cutoff).sum() >= count:
            return Ranked(rows, scores[rows], is_complete, source_ties, tie_width)
        taken *= 4


def call_retriever(
    retriever: Callable[..., Any], store: Context, query: Floats, max_rows: int | None
) -> Indices:
    """Run a user's retriever on one query, and return the row indices that it gives, validated.

    Args:
        retriever: A function from the store's features, as a DataFrame, and the query, as a Series,
            to row indices. It may give none.
        store: The rows to retrieve from. The retriever sees any sources, but not the labels.
        query: [features].
        max_rows: The most rows that the retriever may give, or None for no limit.

    Raises:
        RefitError: If the retriever fails, or gives anything but distinct indices of the store.
    """
    name = f"retriever {model_name(retriever)}"
    shown = store.with_source_column()
    query_row = decode(store.features, query[None].copy())
    if store.sources is not None:
        query_row[store.sources.column.name] = None
    with failures_as_refit_errors(f"with the {name}"):
        rows = decode(shown.features, shown.x.copy())
        found = np.asarray(list(retriever(rows, query_row.iloc[0])))
    if found.shape == (0,):
        return np.empty(0, np.intp)
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise RefitError(
            f"The {name} must give a list of row positions, not {found.tolist()!r:.60}."
        )
    out_of_range = found[(found < 0) | (found >= len(store))]
    if len(out_of_range):
        raise RefitError(
            f"The {name} gave the position {out_of_range[0]}, which is outside the store. It must "
            f"give positions from 0 to {len(store) - 1}."
        )
    indices, counts = np.unique(found, return_counts=True)
    if counts.max() > 1:
        raise RefitError(
            f"The {name} gave the position {indices[counts.argmax()]} twice. It must give each "
            "row at most once."
        )
    if max_rows and len(found) > max_rows:
        raise RefitError(
            f"The {name} gave {len(found)} rows, but --retrieve is {max_rows}. Raise --retrieve, "
            "or leave it out."
        )
    return found.astype(np.intp)
