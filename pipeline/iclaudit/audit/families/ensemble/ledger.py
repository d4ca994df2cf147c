"""What is known of each part's vote under edits, which the proof and the search share."""

import math
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.families.ensemble.counting import (
    BATCH_NOISE,
    GAINS,
    lack_of_share,
    leaning,
    shares_needed,
)
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.parts import Part
from iclaudit.tables.context import Floats, Indices


class Tried(NamedTuple):
    """Edits of one part, the shortest first, and its votes after each: [edits, queries, ...]."""

    edits: list[Edit]
    votes: Prediction


class Ledger:
    """In each part, every edit of up to `depth` rows has been tried."""

    def __init__(self, question: Question) -> None:
        assert isinstance(question.model, VoteModel)
        self.model = model = question.model
        self.goal = question.goal
        self._resolution = question.resolution
        threat = question.threat
        context = question.context
        self.clean = model.recall(context, question.queries)
        offered = model.partition_indices(threat.pool) if threat.pool else np.empty(0, np.intp)
        self.parts = [
            Part(
                threat,
                number,
                model.parts,
                rows,
                np.flatnonzero(offered == number),
                model.partition_indices,
                model.traits.retrieves,
            )
            for number, rows in enumerate(model.split(context))
        ]
        self.depth = np.zeros(model.parts, np.intp)
        self.is_stuck = False  # Whether a server gave no vote, so that no more sets are tried.
        none = Prediction(self.clean.values[:0], self.clean.rounding[:0])
        self.tried = [Tried([], none) for _ in self.parts]
        scale = 1.0 if context.classes else float(np.ptp(context.y))
        self._noise = hooks.batch_rounding(model.voter, context, question.queries)
        if not (model.traits.shares_work or model.traits.is_exact):
            self._noise += BATCH_NOISE * scale
        # New features can send a row to any part, even an empty one.
        most_rows = [math.inf if threat.changes_features else part.most_rows for part in self.parts]
        self._most_rows = np.array(most_rows)

    def worst_case_votes(self, votes: Prediction, query: int) -> Floats:
        """[..., sides]: the most that these votes on all queries could lean, for one of them."""
        goal = self.goal[[query]]
        rounding = votes.rounding[..., [query]] + self._noise
        if votes.values.shape[-1] == 1:
            rounding = rounding + goal.clean.rounding + self._resolution
        return leaning(goal, votes.values[..., [query], :], rounding)[..., 0, :]

    def lack(self, leans: Floats, query: int) -> Indices:
        """For each side, what the leanings [parts, sides] must gain at the least."""
        if self.goal.is_on_a_score:
            shares = shares_needed(self.goal[[query]])
            return np.array([lack_of_share(*side) for side in zip(leans.T, shares, strict=True)])
        tie_fails = self.goal.strict[query] & (self.clean.values.shape[-1] > 1)
        return np.asarray(tie_fails - leans.sum(axis=0), np.intp)

    def least_rows(self, query: int) -> tuple[Floats, Floats]:
        """The leanings, and the rows that each gain is proved to need: [parts, sides, GAINS]."""
        leans = self.worst_case_votes(self.clean.predictions, query)
        # A gain that no tried edit showed needs a longer edit, if the part has room for one.
        beyond = np.where(self.depth < self._most_rows, self.depth + 1.0, math.inf)
        least = np.where(leans[..., None] + GAINS <= 1, beyond[:, None, None], math.inf)
        for part, (edits, votes) in enumerate(self.tried):
            if edits:
                # A refit that failed was not tried, so it might have voted the attacker's way.
                size = len(self.parts[part].context)
                emptied = np.array([len(edit) == edit.dropped.sum() == size for edit in edits])
                failed = np.isnan(votes.values[:, query, 0]) & ~emptied
                after = np.where(failed[:, None], 1.0, self.worst_case_votes(votes, query))
                gains = (after - leans[part])[..., None]
                sizes = np.array([len(edit) for edit in edits])[:, None, None]
                shown = np.where(gains >= GAINS, sizes, math.inf).min(axis=0)
                least[part] = np.minimum(least[part], shown)
        return leans, least

    def deepen(self, question: Question, part: int, edits: list[Edit]) -> None:
        """Tries on every query these `edits`: all that have one row more than those tried."""
        known = self.tried[part]
        context = self.parts[part].context
        if not edits:
            self._most_rows[part] = self.depth[part]
            return
        votes = question.trials.probe(edits, question.queries, (self.model.voter, context))
        if self.model.voter.trainer.needs_every_vote and np.isnan(votes.values).any():
            self.is_stuck = True
            return
        joined = (np.concatenate(pair) for pair in zip(known.votes, votes, strict=True))
        self.tried[part] = Tried(known.edits + edits, Prediction(*joined))
        self.depth[part] += 1


def ledger_of(question: Question) -> Ledger:
    return question.state.keep_for(question, Ledger)
