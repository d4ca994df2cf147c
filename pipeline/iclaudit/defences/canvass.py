"""What is known of each part's vote, shared by the proof and the search.

For one side of a goal, a part leans +1 if it votes the attacker's way, -1 if against, and 0 if
neither. A class passes its rival by the sum of the leanings. A median reaches its target only if
that sum is at least 0.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.core.context import Floats, Indices
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Goal
from iclaudit.core.model import Prediction
from iclaudit.core.question import Question
from iclaudit.defences.parts import Part
from iclaudit.defences.voting import Voting

GAINS = np.array([1, 2])
# In float32, a prediction depends by about this share on the batch that it is computed in.
_BATCH_NOISE = 1e-4


class Tried(NamedTuple):
    """Edits of one part, the shortest first, and its votes after each: [edits, queries, ...]."""

    edits: list[Edit]
    votes: Prediction


def leaning(goal: Goal, values: Floats, doubt: Floats | float = 0.0) -> Floats:
    """From votes [..., queries, outputs] to [..., queries, sides]. Doubt helps the attacker."""
    doubt = np.asarray(doubt)[..., None]
    if values.shape[-1] == 1:
        leans = np.where(goal.side_margins(values) <= doubt, 1.0, -1.0)
    else:
        may_win = np.arange(values.shape[-1]) == values.argmax(axis=-1)[..., None]
        may_win |= (doubt > 0) & (values + 2 * doubt >= values.max(axis=-1, keepdims=True))
        leans = np.where(may_win[..., None, :], goal.weights, -1.0).max(axis=-1)
    return np.where(np.isnan(values[..., :1]), 0.0, leans)


def cheapest(costs: Floats, need: int) -> tuple[float, Indices]:
    """The least cost of gaining `need`, and each part's gain. `costs` is [parts, GAINS]."""
    need = max(need, 0)
    least, choices = np.append(0.0, np.full(need, math.inf)), []
    before = np.maximum(np.arange(need + 1) - np.arange(3)[:, None], 0)
    for own in np.column_stack([np.zeros(len(costs)), costs]):
        options = least[before] + own[:, None]
        least = options.min(axis=0)
        choices.append(options.argmin(axis=0))
    total, gains = float(least[need]), np.zeros(len(costs), np.intp)
    for part in reversed(range(len(costs))):
        gains[part] = choices[part][need]
        need = max(need - gains[part], 0)
    return total, gains


class Canvass:
    """In each part, every edit of up to `depth` rows has been tried."""

    def __init__(self, model: Voting, question: Question) -> None:
        self.model, self.goal, threat = model, question.goal, question.threat
        context, self._resolution = question.context, question.resolution
        self.clean = model.poll(context, question.queries)
        homes = functools.partial(model.homes, context)
        offered = np.empty(0, np.intp) if threat.pool is None else homes(threat.pool.x)
        self.parts = [
            Part(threat, number, model.parts, rows, np.flatnonzero(offered == number), homes)
            for number, rows in enumerate(model.split(context))
        ]
        self.depth, self.is_stuck = np.zeros(model.parts, np.intp), False
        none = Prediction(self.clean.values[:0], self.clean.rounding[:0])
        self.tried = [Tried([], none) for _ in self.parts]
        scale = 1.0 if context.classes else float(np.ptp(context.y))
        self._noise = 0.0 if model.shares_work else _BATCH_NOISE * scale
        # New features can send a row to any part, even an empty one.
        reach = [math.inf if threat.changes_features else part.most_rows for part in self.parts]
        self._reach = np.array(reach)

    def hopeful(self, votes: Prediction, query: int) -> Floats:
        """[..., sides]: the most that these votes on all queries could lean, for one of them."""
        goal, doubt = self.goal[[query]], votes.rounding[..., [query]] + self._noise
        if votes.values.shape[-1] == 1:
            doubt = doubt + goal.clean.rounding + self._resolution
        return leaning(goal, votes.values[..., [query], :], doubt)[..., 0, :]

    def lack(self, leans: Floats, query: int) -> Indices:
        """For each side, what the leanings [parts, sides] must gain at the least."""
        tie_fails = self.goal.strict[query] & (self.clean.values.shape[-1] > 1)
        return np.asarray(tie_fails - leans.sum(axis=0), np.intp)

    def least_rows(self, query: int) -> tuple[Floats, Floats]:
        """The leanings, and the rows that each gain is proved to need: [parts, sides, GAINS]."""
        leans = self.hopeful(Prediction(*self.clean[:2]), query)
        beyond = np.where(self.depth < self._reach, self.depth + 1.0, math.inf)
        least = np.where(leans[..., None] + GAINS <= 1, beyond[:, None, None], math.inf)
        for part, (edits, votes) in enumerate(self.tried):
            if edits:
                gains = (self.hopeful(votes, query) - leans[part])[..., None]
                sizes = np.array([len(edit) for edit in edits])[:, None, None]
                shown = np.where(gains >= GAINS, sizes, math.inf).min(axis=0)
                least[part] = np.minimum(least[part], shown)
        return leans, least

    def next_sets(self, part: int) -> Iterator[Edit]:
        """Every edit of this part that has one row more than those tried."""
        moves = self.parts[part].moves()
        by_row = [np.flatnonzero(moves.rows == row) for row in np.unique(moves.rows)]
        for rows in itertools.combinations(by_row, self.depth[part] + 1):
            yield from (moves[np.array(chosen)] for chosen in itertools.product(*rows))

    def deepen(self, question: Question, part: int, edits: list[Edit]) -> None:
        """Tries `next_sets`, on every query."""
        known, context = self.tried[part], self.parts[part].context
        if not edits:
            self._reach[part] = self.depth[part]
            return
        votes = self.model.voter.predict_edits(context, edits, question.queries)
        question.trials.spend(len(edits) * question.trials.price(len(question.queries)))
        if self.model.needs_every_vote and np.isnan(votes.values).any():
            self.is_stuck = True
            return
        joined = (np.concatenate(pair) for pair in zip(known.votes, votes, strict=True))
        self.tried[part] = Tried(known.edits + edits, Prediction(*joined))
        self.depth[part] += 1


_CANVASSES: weakref.WeakKeyDictionary[Question, Canvass] = weakref.WeakKeyDictionary()


def votes(question: Question) -> bool:
    return isinstance(question.model, Voting)


def canvass_of(question: Question) -> Canvass:
    assert isinstance(question.model, Voting)
    if question not in _CANVASSES:
        _CANVASSES[question] = Canvass(question.model, question)
    return _CANVASSES[question]
