"""The rows that a deployed vote's answers need, by counting the votes of a poll."""

import numpy as np

from iclaudit.audit.core.goal import Goal
from iclaudit.audit.vote.ledger import leaning, shares_needed
from iclaudit.audit.vote.proof import parts_for_a_share
from iclaudit.audit.vote.tally import Poll
from iclaudit.tables.context import Floats

_BATCH_NOISE = 1e-4  # In float32, a number depends by about this share on its batch.


def parts_to_turn(poll: Poll, goal: Goal, query: int) -> float:
    """A part that is against gains 2 for the attacker, and a silent one 1."""
    goal, values = goal[[query]], poll.values[:, [query]]
    rounding = poll.rounding[:, [query]]
    if not poll.of_classes:
        rounding = rounding + goal.clean.rounding + _BATCH_NOISE * np.nan_to_num(values).std()
    leans: Floats = leaning(goal, values, rounding)[:, 0]
    if goal.is_on_a_score:
        return max(1.0, min(map(parts_for_a_share, leans.T, shares_needed(goal))))
    lack = (goal.strict[0] & poll.of_classes) - leans.sum(axis=0)
    against, silent = (leans < 0).sum(axis=0), (leans == 0).sum(axis=0)
    parts = np.maximum(np.ceil(lack / 2), lack - against)
    return max(1.0, float(np.where(parts <= against + silent, parts, np.inf).min()))
