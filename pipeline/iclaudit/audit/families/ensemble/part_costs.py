"""Lower bounds on the poisoned rows that it takes to change each ensemble member's vote.

The ensemble's proof and its search share these bounds, and the refits that they rest on. The terms
"signed vote", "side" and "gain" are defined in `counting`.
"""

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
    gain_to_reach_share,
    required_shares,
    signed_votes,
)
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.ensemble.part_threat import PartThreat
from iclaudit.tables.context import Floats, Indices


class TriedEdits(NamedTuple):
    """The edits that were tried on one part of an ensemble's rows, and its member's predictions.

    Attributes:
        edits: The edits, the shortest first.
        votes: [edits, queries, outputs]. The member's prediction after each edit.
    """

    edits: list[Edit]
    votes: Prediction


class PartCosts:
    """Lower bounds on the rows that must be edited in each part to change its member's vote.

    At first, any change of a vote is taken to cost one row. Once every edit of up to d rows of a
    part has been tried, a change that none of those edits caused is proved to cost at least d + 1.

    Args:
        question: The question that is audited, whose model must be a `VoteModel`.

    Attributes:
        clean: The members' votes on the queries, with no edit.
        parts: For each part, the attacker's threat confined to that part.
        depth: [parts]. Every edit of up to this many rows of the part has been tried.
        tried: For each part, those edits and their outcomes.
        has_server_failed: Whether a server gave no vote, after which no more edits are enumerated.
    """

    def __init__(self, question: Question) -> None:
        assert isinstance(question.model, VoteModel)
        self.model = model = question.model
        self.goal = question.goal
        self._resolution = question.resolution
        threat = question.threat
        context = question.context
        self.clean = model.cached_poll(context, question.queries)
        pool_parts = model.partition_indices(threat.pool) if threat.pool else np.empty(0, np.intp)
        self.parts = [
            PartThreat(
                threat,
                index,
                model.parts,
                rows,
                np.flatnonzero(pool_parts == index),
                model.partition_indices,
                model.traits.retrieves,
            )
            for index, rows in enumerate(model.split(context))
        ]
        self.depth = np.zeros(model.parts, np.intp)
        self.has_server_failed = False
        no_votes = Prediction(self.clean.values[:0], self.clean.rounding[:0])
        self.tried = [TriedEdits([], no_votes) for _ in self.parts]
        scale = 1.0 if context.classes else float(np.ptp(context.y))
        self._batch_noise = hooks.batch_rounding(model.part_model, context, question.queries)
        if not (model.traits.shares_work or model.traits.is_exact):
            self._batch_noise += BATCH_NOISE * scale
        # New features can send a row to any part, even an empty one.
        most_rows = [math.inf if threat.changes_features else part.most_rows for part in self.parts]
        self._most_rows = np.array(most_rows)

    def worst_case_votes(self, votes: Prediction, query: int) -> Floats:
        """Return the signed votes on one query, with all rounding counted for the attacker.

        Args:
            votes: [..., queries, outputs]. Members' predictions for all queries.
            query: The index of the query.

        Returns:
            [..., sides]. +1 for a vote that may be for the attacker, -1 against, and 0 for neither.
        """
        goal = self.goal[[query]]
        rounding = votes.rounding[..., [query]] + self._batch_noise
        if votes.values.shape[-1] == 1:
            rounding = rounding + goal.clean.rounding + self._resolution
        return signed_votes(goal, votes.values[..., [query], :], rounding)[..., 0, :]

    def shortfall(self, signs: Floats, query: int) -> Indices:
        """Return how far the sum of the signed votes must rise before each side of a goal is met.

        Args:
            signs: [parts, sides]. The members' signed votes: +1 for the attacker, and -1 against.
            query: The index of the query.

        Returns:
            [sides]. For a median, this rise is necessary but may not be enough.
        """
        if self.goal.is_on_a_score:
            shares = required_shares(self.goal[[query]])
            by_side = zip(signs.T, shares, strict=True)
            return np.array([gain_to_reach_share(votes, share) for votes, share in by_side])
        tie_fails = self.goal.strict[query] & (self.clean.values.shape[-1] > 1)
        return np.asarray(tie_fails - signs.sum(axis=0), np.intp)

    def lower_bounds(self, query: int) -> tuple[Floats, Floats]:
        """Return the clean signed votes on a query, and the rows that it takes to raise each one.

        Args:
            query: The index of the query.

        Returns:
            The worst-case signed votes, [parts, sides], and lower bounds on the rows of each part
            that must be edited to raise its signed vote by 1 and by 2, [parts, sides, 2]. A bound
            is inf if no edit can do so.
        """
        signs = self.worst_case_votes(self.clean.predictions, query)
        # A gain that no tried edit achieved needs a longer edit, if the part has room for one.
        next_size = np.where(self.depth < self._most_rows, self.depth + 1.0, math.inf)
        is_possible = signs[..., None] + GAINS <= 1
        bounds = np.where(is_possible, next_size[:, None, None], math.inf)
        for part, (edits, votes) in enumerate(self.tried):
            if edits:
                # A refit that failed settles nothing, so it counts as a vote for the attacker. A
                # part that lost all its rows did not fail: it abstains.
                part_size = len(self.parts[part].context)
                emptied = np.array([len(edit) == edit.dropped.sum() == part_size for edit in edits])
                failed = np.isnan(votes.values[:, query, 0]) & ~emptied
                signs_after = np.where(failed[:, None], 1.0, self.worst_case_votes(votes, query))
                gains = (signs_after - signs[part])[..., None]
                edit_sizes = np.array([len(edit) for edit in edits])[:, None, None]
                shortest = np.where(gains >= GAINS, edit_sizes, math.inf).min(axis=0)
                bounds[part] = np.minimum(bounds[part], shortest)
        return signs, bounds

    def try_next_size(self, question: Question, part: int, edits: list[Edit]) -> None:
        """Refit one member after every edit of the next larger size, and record its votes.

        Args:
            question: The question whose budget pays, and all of whose queries are predicted.
            part: The index of the member's part.
            edits: All legal edits of `depth[part] + 1` of that part's rows. If there are none,
                the part is known to allow no longer edit.
        """
        known = self.tried[part]
        context = self.parts[part].context
        if not edits:
            self._most_rows[part] = self.depth[part]
            return
        votes = question.trials.probe(edits, question.queries, (self.model.part_model, context))
        if self.model.part_model.trainer.needs_every_vote and np.isnan(votes.values).any():
            self.has_server_failed = True
            return
        self.tried[part] = TriedEdits(known.edits + edits, Prediction.joined([known.votes, votes]))
        self.depth[part] += 1


def part_costs_of(question: Question) -> PartCosts:
    """Return the `PartCosts` that a `question`'s proofs and searches share, made on first use."""
    return question.state.keep_for(question, PartCosts)
