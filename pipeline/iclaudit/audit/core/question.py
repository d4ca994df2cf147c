"""The question that proofs and searches answer, and the only ways to change its bounds."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.bounds import Bounds, Objective
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.traits import DEFAULT_BUDGET
from iclaudit.audit.core.trials import Trials
from iclaudit.support.wording import NOT_DETERMINISTIC
from iclaudit.tables.context import Context, Floats, Indices

# On a short table, this many more refits try every set of three of sixteen rows.
_SETS_BUDGET = 700
_SHORT_TABLE = 200
# Of a capped model's runs for each query, those that verify an edit and check the model afterwards.
_KEPT_BACK = 9
_WORTH_OF_A_SHARED_EDIT = 15  # It gets the budget of this many queries.


@dataclasses.dataclass(eq=False)
class Question:
    """How many rows does it take to meet each objective?

    Args:
        model: The model, bound to the threat's context.
        threat: The legal edits.
        queries: [queries, features], coded as the context is.
        goal: What counts as success for each query.
        state: The audit's state, in which this becomes the present question.
        budget: The edits to try for each query; by default the model's own.
        max_rows: No longer edit is looked for.
        seed: Decides a search's random draws.
        portion: A model that caps its own calls gives this question that share of what is left.
        shared_by: If given, there is one objective: to meet the goal on this many of the queries.
            Otherwise each query is an objective of its own.
        own_bounds: With `shared_by`, what is known of each query by itself.
    """

    model: Model
    threat: Threat
    queries: Floats
    goal: Goal
    state: AuditState
    budget: int | None = None
    max_rows: int | None = None
    seed: int = 0
    portion: float = 1.0
    shared_by: int | None = None
    own_bounds: Sequence[Bounds] = ()

    def __post_init__(self) -> None:
        self.context: Context = self.threat.context
        self.is_shared = self.shared_by is not None
        everyone = np.arange(len(self.queries))
        groups = [everyone] if self.is_shared else everyone[:, None]
        self.objectives = [Objective(queries, self.shared_by or 1) for queries in groups]
        self._set_first_bounds()
        # Where rows can be added without end, a search stops once they outnumber the context.
        endless = 2 * len(self.context) + 10 if math.isinf(self.threat.most_rows) else math.inf
        self.most_rows = int(min(self.threat.most_rows, self.max_rows or endless))
        total, self.search_share = self._budgets()
        self.trials = Trials(
            self.model, self.threat, self.queries, self.goal, self.objectives, total
        )
        self.state.begin_question()

    def _set_first_bounds(self) -> None:
        clean = self.goal.clean
        margins, rounding = self.goal.margin(clean.values), self.goal.rounding(clean)
        for objective in self.objectives:
            own = objective.queries
            if objective.margin(margins[own] + rounding[own]) <= 0:
                objective.bounds = Bounds(0, edit=Edit.empty(self.context), moved=clean.values[own])
            elif objective.margin(margins[own] - rounding[own]) <= 0:
                objective.bounds = Bounds(0)  # It may need no edit at all, and gets no proof.

    def _budgets(self) -> tuple[int, int]:
        """The budget in all, and what a proof must leave to the searches for each query."""
        traits, count = self.model.traits, len(self.queries)
        if self.is_shared and traits.shares_work:
            count = _WORTH_OF_A_SHARED_EDIT
        if traits.is_metered:
            runs = self.portion * hooks.runs_left(self.model)
            total = int(runs - min(_KEPT_BACK * count, runs / 2))
            return total, min(total // (10 * count), traits.budget)
        if self.budget:
            return self.budget * count, self.budget // 10
        total = traits.budget * count
        if math.isfinite(self.threat.move_count):
            extra = _SETS_BUDGET * traits.budget / DEFAULT_BUDGET
            extra *= min(1, _SHORT_TABLE / (traits.rows_in_use or len(self.context)))
            total += int(extra) * (1 if traits.shares_work else count)
        return total, traits.budget

    def bounds(self, objective: int) -> Bounds:
        """What is known so far of the `objective` at this place."""
        return self.objectives[objective].bounds

    def _update(self, objective: int, **changes: object) -> None:
        self.objectives[objective].bounds = dataclasses.replace(self.bounds(objective), **changes)  # type: ignore[arg-type]

    def rows_to_try(self, objective: int) -> int:
        """The longest edit that would still be news for this `objective`; 0 if it is settled."""
        bounds = self.bounds(objective)
        most = min(self.most_rows, bounds.at_most - 1, self.trials.fewest(objective) - 1)
        return int(most) if most >= max(bounds.at_least, 1) else 0

    def unsettled(self) -> Indices:
        """The places of the objectives whose bounds have not met."""
        return np.flatnonzero([self.rows_to_try(each) for each in range(len(self.objectives))])

    def verify(self, objective: int, edit: Edit, search: str) -> None:
        """Lowers "at most" if the `edit` is legal, and meets the `objective` on a fresh run."""
        bounds, own = self.bounds(objective), self.objectives[objective]
        if len(edit) > self.most_rows and self.context.sources is None:
            return
        if (cost := self.threat.cost(edit)) >= bounds.at_most or not self.threat.allows(edit):
            return
        edited, goal = edit.apply(self.context), self.goal[own.queries]
        moved = self.model.attempt(edited, self.queries[own.queries])
        if own.margin(goal.margin(moved.values) + goal.rounding(moved)) > 0:
            return
        if cost < bounds.at_least:
            # Before calling a proof false, see whether the model ever deserved one.
            self.compare(moved, self.model.attempt(edited, self.queries[own.queries]))
            self.withhold_if_in_doubt()
        self._update(objective, edit=edit, cost=cost, moved=moved.values, search=search)

    def accept(self, objective: int, at_least: float, proof: str) -> None:
        """Raises the `objective`'s lower bound to `at_least`, which the named `proof` gave."""
        if at_least > self.threat.most_rows:
            at_least = math.inf
        if not self.state.no_proof_because and at_least > self.bounds(objective).at_least > 0:
            self._update(objective, at_least=at_least, proof=proof)

    def withhold(self, objective: int, reason: str | None = None) -> None:
        """Takes back the `objective`'s proof. A `reason` of its own is shown to the user."""
        at_least = min(self.bounds(objective).at_least, 1)
        self._update(objective, at_least=at_least, proof=None, withheld_because=reason)

    def withhold_if_in_doubt(self) -> None:
        for objective in range(len(self.objectives)) if self.state.no_proof_because else ():
            self.withhold(objective)

    def compare(self, first: Prediction, second: Prediction) -> None:
        """Takes back every proof if these two answers to one question disagree."""
        allowed = (first.rounding + second.rounding + self.resolution)[..., None]
        gaps = np.isnan(first.values) != np.isnan(second.values)
        if (gaps | (np.abs(first.values - second.values) > allowed)).any():
            self.state.is_nondeterministic |= not self.state.no_proof_because
            self.state.withhold_proofs(f"not_deterministic: {NOT_DETERMINISTIC}")
            self.withhold_if_in_doubt()

    @property
    def resolution(self) -> float:
        """Predictions that are nearer than this may be equal but for rounding."""
        return 1e-9 * (1.0 if self.context.classes else float(np.ptp(self.context.y)))
