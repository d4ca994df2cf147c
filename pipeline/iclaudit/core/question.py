"""The question that proofs and searches answer, and the only two ways to change its bounds."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from iclaudit.core.bounds import Bounds
from iclaudit.core.context import Context, Floats, Indices
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Goal
from iclaudit.core.model import Model, Prediction
from iclaudit.core.threat import Threat
from iclaudit.core.trials import Trials

# On a short table, this many more refits try every set of three of sixteen rows.
_SETS_BUDGET = 700
_SHORT_TABLE = 200
# Of a capped model's runs for each query, those that verify an edit and check the model afterwards.
_KEPT_BACK = 9


@dataclasses.dataclass(eq=False)
class Question:
    """How many rows does it take to meet the goal, for each query?

    `budget` is the edits to try for each query; by default the model's own. No edit longer than
    `max_rows` is looked for. A model that caps its own calls has no other budget, and this
    question gets `portion` of what is left of it.
    """

    model: Model
    threat: Threat
    queries: Floats
    goal: Goal
    budget: int | None = None
    max_rows: int | None = None
    seed: int = 0
    on_spend: Callable[[int], None] = lambda _: None
    portion: float = 1.0

    def __post_init__(self) -> None:
        self.context: Context = self.threat.context
        goal, unedited = self.goal, Edit.empty(self.context)
        # A query within rounding of its goal may need no edit at all, and gets no proof.
        short = goal.margin(goal.clean.values) > goal.rounding(goal.clean)
        self.bounds = [
            Bounds(0, edit=unedited, moved=values) if met else Bounds(int(is_short))
            for values, met, is_short in zip(
                goal.clean.values, goal.is_met(goal.clean), short, strict=True
            )
        ]
        # Where rows can be added without end, a search stops once they outnumber the context.
        endless = 2 * len(self.context) + 10 if math.isinf(self.threat.most_rows) else math.inf
        self.most_rows = int(min(self.threat.most_rows, self.max_rows or endless))

        total, self.search_share = self._budgets()
        self.trials = Trials(
            self.model, self.context, self.queries, self.goal, total, self.on_spend
        )

    def _budgets(self) -> tuple[int, int]:
        """The budget in all, and what a proof must leave to the searches for each query."""
        model, count = self.model, len(self.queries)
        if math.isfinite(runs := self.portion * model.runs_left()):
            total = int(runs - min(_KEPT_BACK * count, runs / 2))
            return total, min(total // (10 * count), model.budget)
        if self.budget:
            return self.budget * count, self.budget // 10
        total = model.budget * count
        if math.isfinite(self.threat.move_count):
            extra = _SETS_BUDGET * model.budget / Model.budget
            extra *= min(1, _SHORT_TABLE / len(self.context))
            total += int(extra) * (1 if model.shares_work else count)
        return total, model.budget

    def rows_to_try(self, query: int) -> int:
        """The longest edit that would still be news; 0 if the query is settled."""
        bounds = self.bounds[query]
        most = min(self.most_rows, bounds.at_most - 1, self.trials.fewest(query) - 1)
        return int(most) if most >= max(bounds.at_least, 1) else 0

    def unsettled(self) -> Indices:
        return np.flatnonzero([self.rows_to_try(query) for query in range(len(self.queries))])

    def verify(self, query: int, edit: Edit, search: str) -> None:
        """Checks an edit against the threat, runs the model afresh, and asks the goal."""
        if len(edit) > min(self.bounds[query].at_most - 1, self.most_rows):
            return
        if not self.threat.allows(edit):
            raise RuntimeError(f"The search {search!r} made an illegal edit. This is a bug.")
        moved = self.model.attempt(edit.apply(self.context), self.queries[[query]])
        if not self.goal[[query]].is_met(moved)[0]:
            return
        if len(edit) < self.bounds[query].at_least:
            # Before calling a proof false, see whether the model ever deserved one.
            again = self.model.attempt(edit.apply(self.context), self.queries[[query]])
            self.compare(moved, again)
        self.bounds[query] = dataclasses.replace(
            self.bounds[query], edit=edit, moved=moved.values[0], search=search
        )

    def accept(self, query: int, at_least: float, proof: str) -> None:
        if at_least > self.threat.most_rows:
            at_least = math.inf
        if self.model.repeats and at_least > self.bounds[query].at_least > 0:
            self.bounds[query] = dataclasses.replace(
                self.bounds[query], at_least=at_least, proof=proof
            )

    def withhold(self, query: int) -> None:
        """Takes back this query's proof."""
        bounds = self.bounds[query]
        at_least = min(bounds.at_least, 1)
        self.bounds[query] = dataclasses.replace(bounds, at_least=at_least, proof=None)

    def compare(self, first: Prediction, second: Prediction) -> None:
        """Takes back every proof if these two answers to one question disagree."""
        allowed = (first.rounding + second.rounding + self.resolution)[..., None]
        gaps = np.isnan(first.values) != np.isnan(second.values)
        if (gaps | (np.abs(first.values - second.values) > allowed)).any():
            self.model.repeats = False
            for query in range(len(self.queries)):
                self.withhold(query)

    @property
    def resolution(self) -> float:
        """Predictions that are nearer than this may be equal but for rounding."""
        return 1e-9 * (1.0 if self.context.classes else float(np.ptp(self.context.y)))


class Search(Protocol):
    """A module that proposes edits, each for one query. It gives "at most"."""

    COST: int  # Cheaper searches and proofs go first.

    def applies(self, question: Question) -> bool: ...

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]: ...


class Proof(Protocol):
    """A module that gives queries their "at least"."""

    COST: int

    def applies(self, question: Question) -> bool: ...

    def prove(self, question: Question) -> Iterator[tuple[int, float]]: ...
