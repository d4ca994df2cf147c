"""Any edit of a vote: a row changes only its own part, and with new features one more.

Counting votes says how many parts must turn. Where a part's edits can be listed, trying them all
says how many rows each of those parts costs.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from iclaudit.core.context import Floats
from iclaudit.core.model import RefitError
from iclaudit.core.question import Question
from iclaudit.defences.canvass import Canvass, canvass_of, cheapest, votes

COST = 0
_SETS_SHARE = 0.6  # Of the budget. The rest is the search's.


def applies(question: Question) -> bool:
    return votes(question)


def _parts_to_elect(canvass: Canvass, query: int) -> int:
    """To pass every rival at once, each turned part takes a vote from only one of them."""
    lack = canvass.lack(canvass.least_rows(query)[0], query)
    return next(parts for parts in itertools.count() if np.maximum(lack - parts, 0).sum() <= parts)


def _parts_for_a_share(leans: Floats, share: float) -> float:
    """Turning a part that is against does most, and after those one that is silent."""
    turned = np.arange((leans < 1).sum() + 1)
    favour = (leans > 0).sum() + turned
    cast = favour + np.maximum((leans < 0).sum() - turned, 0)
    return float(min(turned[favour >= share * cast], default=math.inf))


def rows_needed(question: Question, query: int) -> float:
    """By what is known so far, which at first is the votes alone."""
    canvass = canvass_of(question)
    leans, least = canvass.least_rows(query)
    lack = canvass.lack(leans, query)
    by_side = [cheapest(least[:, side], need)[0] for side, need in enumerate(lack)]
    if question.goal.is_on_a_score:
        parts = map(_parts_for_a_share, leans.T, canvass.shares_needed(query))
        by_side = list(map(max, by_side, parts))
    rows = question.goal.fewest(by_side)
    if question.goal.every:
        rows = max(rows, _parts_to_elect(canvass, query))
    return float(np.ceil(rows / 2)) if question.threat.changes_features else rows


def _open_parts(question: Question, canvass: Canvass) -> list[int]:
    """Those in which some gain has been neither shown nor ruled out."""
    least = np.stack([canvass.least_rows(query)[1] for query in question.unsettled()], axis=1)
    untried = least == (canvass.depth + 1)[:, None, None, None]
    return np.flatnonzero(untried.any(axis=(1, 2, 3))).tolist()


def _try_sets(question: Question, canvass: Canvass) -> None:
    room = int(_SETS_SHARE * question.trials.left) // question.trials.price(len(question.queries))
    if question.threat.move_count > room:
        return
    waiting = set(range(canvass.model.parts))
    while parts := [part for part in _open_parts(question, canvass) if part in waiting]:
        for part in sorted(parts, key=lambda part: canvass.parts[part].move_count):
            edits = list(itertools.islice(canvass.next_sets(part), room + 1))
            if len(edits) > room or canvass.is_stuck:
                waiting.remove(part)
            else:
                room -= len(edits)
                canvass.deepen(question, part, edits)


def _ask_again(question: Question, canvass: Canvass) -> None:
    """The parts must repeat themselves. Their median or majority might do so by luck."""
    if "repeats" not in canvass.model.checks:
        try:
            again = canvass.model.poll(question.context, question.queries)
        except RefitError:
            again = canvass.clean._replace(values=np.full_like(canvass.clean.values, np.nan))
        question.compare(canvass.clean.predictions, again.predictions)
        canvass.model.checks.add("repeats")


def prove(question: Question) -> Iterator[tuple[int, float]]:
    canvass = canvass_of(question)
    _ask_again(question, canvass)
    if question.model.repeats and math.isfinite(question.threat.move_count):
        _try_sets(question, canvass)
    for query in question.unsettled():
        yield query, rows_needed(question, query)
