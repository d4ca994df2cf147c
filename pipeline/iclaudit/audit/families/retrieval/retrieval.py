"""From similarities, or from a user's own retriever, to the rows that a query gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.families.common.user_code import failures_as_refit_errors
from iclaudit.audit.families.retrieval.similarity import NEAR_TIE
from iclaudit.support.table_models import model_name
from iclaudit.tables.context import Context, Flags, Floats, Indices, decode


class Ranked(NamedTuple):
    """A query's nearest rows, in order. If `is_whole`, the store offers no others.

    `twins` has an entry for each row that only noise keeps from being the one that its source
    offers: whether its label differs from that one's. Rows whose scores differ by no more than
    `tie` may change places.
    """

    rows: Indices
    scores: Floats
    is_whole: bool
    twins: tuple[bool, ...] = ()
    tie: float = NEAR_TIE

    def reach(self, count: int) -> int:
        """How many rows could be among the first `count`, if near ties went either way."""
        if not 0 < count < len(self.rows):
            return min(max(count, 0), len(self.rows))
        gaps = np.abs(self.scores - self.scores[count - 1])
        close = np.flatnonzero(gaps <= self.tie)
        return int(close[-1]) + 1 if are_near_ties(gaps[close], self.tie).any() else count

    def has_near_tie(self, count: int) -> bool:
        """Whether noise could change which are the first `count` rows, or their order."""
        gaps = -np.diff(self.scores[: self.reach(count)])
        return bool(self.twins or are_near_ties(gaps, self.tie).any())


def are_near_ties(gaps: Floats, tie: float) -> Flags:
    """Returns which gaps between stored rows noise could reverse.

    Of two equal rows the earlier is nearer, unless the embedding is noisy and would part them.
    """
    return np.asarray((gaps <= tie) & ((gaps > 0) | (tie > NEAR_TIE)))


def rank(scores: Floats, store: Context, count: int, tie: float) -> Ranked:
    """At least the `count` nearest, with all that tie. Of equal rows, the earlier is nearer.

    Each source offers only its nearest row.
    """
    wanted = count
    while True:
        cut = np.partition(scores, -wanted)[-wanted] if wanted < len(scores) else -np.inf
        rows = np.flatnonzero(scores >= cut - tie)
        is_whole = len(rows) == len(scores)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        twins: tuple[bool, ...] = ()
        if store.sources is not None:
            _, firsts, owners = np.unique(store.sources.codes[rows], True, True)
            offered = rows[firsts[owners]]
            is_twin = are_near_ties(scores[offered] - scores[rows], tie) & (rows != offered)
            twins = tuple((store.y[rows] != store.y[offered])[is_twin])
            rows = rows[np.sort(firsts)]
        if is_whole or (scores[rows] >= cut).sum() >= count:
            return Ranked(rows, scores[rows], is_whole, twins, tie)
        wanted *= 4


def ask_retriever(
    retriever: Callable[..., Any], store: Context, query: Floats, most: int | None
) -> Indices:
    """The positions that a user's `retriever` gives, checked. There may be none."""
    name = f"retriever {model_name(retriever)}"
    with failures_as_refit_errors(f"with the {name}"):
        asked = decode(store.features, query[None].copy()).iloc[0]
        found = np.asarray(list(retriever(decode(store.features, store.x.copy()), asked)))
    if found.shape == (0,):
        return np.empty(0, np.intp)
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise RefitError(
            f"The {name} must give a list of row positions, not {found.tolist()!r:.60}."
        )
    if len(outside := found[(found < 0) | (found >= len(store))]):
        raise RefitError(
            f"The {name} gave the position {outside[0]}, and the store's run from 0 to "
            f"{len(store) - 1}."
        )
    positions, counts = np.unique(found, return_counts=True)
    if counts.max() > 1:
        raise RefitError(f"The {name} gave the position {positions[counts.argmax()]} twice.")
    if most and len(found) > most:
        raise RefitError(f"The {name} gave {len(found)} rows, and --retrieve is {most}.")
    return found.astype(np.intp)
