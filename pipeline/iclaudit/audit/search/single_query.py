"""Trials of edits on one query at a time, for models that share little work between queries."""

from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.trials import Allowance
from iclaudit.audit.search.prefixes import PrefixBisection

_MAX_SIDES = 2


class QueryTrials:
    """A runner of edits on one query, within that query's allowance of the budget.

    An edit that works is recorded in the question's trials, from which the search proposes it.

    Args:
        question: The question that the query belongs to.
        query: The query's index.
        allowance: The budget for this query.
    """

    def __init__(self, question: Question, query: int, allowance: Allowance) -> None:
        self.question = question
        self.query = query
        self._allowance = allowance

    @property
    def most_rows(self) -> int:
        """The length of the longest edit that is still worth a try, or 0 if the budget is spent."""
        return self.question.rows_to_try(self.query) if self._allowance.left > 0 else 0

    def sides(self) -> list[Side]:
        """Return the nearest sides of the query's goal, or the farthest if all must be met."""
        sides = sorted(self.question.goal.sides(self.query), key=lambda side: side.need)
        return sides[-1:] if self.question.goal.every else sides[:_MAX_SIDES]

    def margin(self, edit: Edit) -> float:
        """Run the legal edit nearest to `edit`, and return its margin: at most 0 on success."""
        edit = self.question.threat.legal(edit)
        if not len(edit):
            return np.inf
        values = self.question.trials.run([edit], np.array([self.query])).values[0]
        return float(np.nan_to_num(self.question.goal[[self.query]].margin(values)[0], nan=np.inf))

    def shorten(self, edit: Edit) -> None:
        """Find the shortest prefix of a ranked `edit` that works, then try it without each row."""
        bisection = PrefixBisection()
        while (length := bisection.next_length(min(self.most_rows, len(edit)))) is not None:
            bisection.record(length, works=self.margin(edit[:length]) <= 0)
        # Written rows are copies of one text, so leaving out one is like a shorter prefix.
        if bisection.enough is None or edit.texts is not None:
            return
        edit = edit[: bisection.enough]
        for row in edit.rows[:-1]:
            rest = edit[edit.rows != row]
            if self.most_rows >= len(rest) and self.margin(rest) <= 0:
                edit = rest


def each_query(question: Question, share: float) -> Iterator[QueryTrials]:
    """Yield the trials of each unsettled query of a `question`, within a `share` of its budget."""
    for query, allowance in question.trials.divide(question.unsettled(), share):
        yield QueryTrials(question, query, allowance)
