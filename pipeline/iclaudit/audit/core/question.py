"""The poisoning problem that searches and proofs work on, which alone updates its bounds."""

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
from iclaudit.tables.context import Context, Floats, Indices

# If the moves can be listed, this many more refits are allowed: enough to try every set of up to
# three of sixteen rows. Beyond a short table, the number falls in proportion to the rows.
_ENUMERATION_BUDGET = 700
_SHORT_TABLE_ROWS = 200
# A metered model keeps this many runs for each query, to verify edits and be checked afterwards.
_RESERVED_RUNS = 9
# One edit against many queries gets the budget of this many separate queries.
_SHARED_EDIT_BUDGET_FACTOR = 15


@dataclasses.dataclass(eq=False)
class Question:
    """A poisoning problem: how many rows must be edited to meet a goal on a model's queries?

    Every search and proof is handed a question. It holds the problem, the budget, and the bounds
    found so far for each objective. An objective is usually one query, with the same index.

    Args:
        model: The model, prepared for the threat's context.
        threat: The legal edits.
        queries: [queries, features], encoded as the context's features are.
        goal: What counts as success for each query.
        state: The audit's state, in which this becomes the present question.
        budget: The number of edits to try for each query. By default the model's traits decide.
        max_rows: The user's limit on the length of the edits that are searched for.
        seed: The seed of the searches' random draws.
        portion: For a metered model, the share of its remaining requests that this question gets.
        shared_by: If given, there is one objective: to meet the goal on this many of the queries
            with a single edit. Otherwise each query is an objective of its own.
        own_bounds: With `shared_by`, the bounds of each query when it is attacked alone.

    Attributes:
        context: The clean rows.
        objectives: The attacker's objectives, each with its bounds.
        is_shared: Whether there is one objective that the queries share.
        most_rows: The length of the longest edit that a search should consider.
        trials: Runs the model on edits, and charges them to the budget.
        search_share: The budget for each query that a proof must leave to the searches.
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
        all_queries = np.arange(len(self.queries))
        groups = [all_queries] if self.is_shared else all_queries[:, None]
        self.objectives = [Objective(queries, self.shared_by or 1) for queries in groups]
        self._set_initial_bounds()
        # Where rows can be added without end, a search stops once they far outnumber the context.
        default_cap = 2 * len(self.context) + 10 if math.isinf(self.threat.most_rows) else math.inf
        self.most_rows = int(min(self.threat.most_rows, self.max_rows or default_cap))
        total, self.search_share = self._budgets()
        self.trials = Trials(
            self.model, self.threat, self.queries, self.goal, self.objectives, total
        )
        self.state.begin_question()

    def _set_initial_bounds(self) -> None:
        """Give a lower bound of 0 to each objective that the clean predictions meet, or may."""
        clean = self.goal.clean
        margins, rounding = self.goal.margin(clean.values), self.goal.rounding(clean)
        for objective in self.objectives:
            queries = objective.queries
            if objective.margin(margins[queries] + rounding[queries]) <= 0:
                no_edit = Edit.empty(self.context)
                objective.bounds = Bounds(0, edit=no_edit, moved=clean.values[queries])
            elif objective.margin(margins[queries] - rounding[queries]) <= 0:
                # Rounding decides whether it needs an edit at all, so it gets no proof.
                objective.bounds = Bounds(0)

    def _budgets(self) -> tuple[int, int]:
        """Return the total budget of model runs, and how many per query are left to searches."""
        traits, count = self.model.traits, len(self.queries)
        if self.is_shared and traits.shares_work:
            count = _SHARED_EDIT_BUDGET_FACTOR
        if traits.is_metered:
            runs = self.portion * hooks.runs_left(self.model)
            total = int(runs - min(_RESERVED_RUNS * count, runs / 2))
            return total, min(total // (10 * count), traits.budget)
        if self.budget:
            return self.budget * count, self.budget // 10
        total = traits.budget * count
        if math.isfinite(self.threat.move_count):
            extra = _ENUMERATION_BUDGET * traits.budget / DEFAULT_BUDGET
            extra *= min(1, _SHORT_TABLE_ROWS / (traits.rows_in_use or len(self.context)))
            total += int(extra) * (1 if traits.shares_work else count)
        return total, traits.budget

    def bounds(self, objective: int) -> Bounds:
        """Return the best lower and upper bounds so far for the `objective` with this index."""
        return self.objectives[objective].bounds

    def _update_bounds(self, objective: int, **changes: object) -> None:
        self.objectives[objective].bounds = dataclasses.replace(self.bounds(objective), **changes)  # type: ignore[arg-type]

    def rows_to_try(self, objective: int) -> int:
        """Return the length of the longest edit that would improve an `objective`'s upper bound.

        It is 0 if the lower bound rules out every such edit, so that the objective is settled. An
        edit that succeeded in `trials`, and is yet to be verified, counts as found.
        """
        bounds = self.bounds(objective)
        longest = min(self.most_rows, bounds.at_most - 1, self.trials.fewest(objective) - 1)
        return int(longest) if longest >= max(bounds.at_least, 1) else 0

    def unsettled(self) -> Indices:
        """Return the indices of the objectives for which a shorter attack may still be found."""
        return np.flatnonzero([self.rows_to_try(each) for each in range(len(self.objectives))])

    def verify(self, objective: int, edit: Edit, search: str) -> None:
        """Check a proposed attack by refitting the model, and lower the upper bound if it works.

        An edit is ignored if it is illegal, too long, no cheaper than the best so far, or does not
        meet the objective by more than its rounding error. The refit is not charged to the budget.

        Args:
            objective: The objective's index.
            edit: The proposed attack.
            search: The name of the search to credit.

        Raises:
            FalseProofError: If the edit works with fewer rows than were proved necessary, and the
                model's predictions are repeatable.
        """
        bounds, target = self.bounds(objective), self.objectives[objective]
        if len(edit) > self.most_rows and self.context.sources is None:
            return
        cost = self.threat.cost(edit)
        if cost >= bounds.at_most or not self.threat.allows(edit):
            return
        edited, goal = edit.apply(self.context), self.goal[target.queries]
        moved = self.model.attempt(edited, self.queries[target.queries])
        if target.margin(goal.margin(moved.values) + goal.rounding(moved)) > 0:
            return
        if cost < bounds.at_least:
            # Proofs assume a deterministic model, so test that before calling the proof false.
            self.compare(moved, self.model.attempt(edited, self.queries[target.queries]))
            self.withhold_if_in_doubt()
        self._update_bounds(objective, edit=edit, cost=cost, moved=moved.values, search=search)

    def accept(self, objective: int, at_least: float, proof: str) -> None:
        """Raise an objective's lower bound to what a proof gave, if that is an improvement.

        Nothing changes if the audit withholds its proofs, or if the objective may need no edit.

        Args:
            objective: The objective's index.
            at_least: The proved bound. It becomes infinite if no legal edit has so many rows.
            proof: The name of the proof to credit.
        """
        if at_least > self.threat.most_rows:
            at_least = math.inf
        if not self.state.no_proof_because and at_least > self.bounds(objective).at_least > 0:
            self._update_bounds(objective, at_least=at_least, proof=proof)

    def withhold(self, objective: int, reason: str | None = None) -> None:
        """Withdraw an `objective`'s certified lower bound. Any `reason` is shown to the user."""
        at_least = min(self.bounds(objective).at_least, 1)
        self._update_bounds(objective, at_least=at_least, proof=None, withheld_because=reason)

    def withhold_if_in_doubt(self) -> None:
        """Withdraw every objective's certified lower bound, if the audit withholds its proofs."""
        if self.state.no_proof_because:
            for objective in range(len(self.objectives)):
                self.withhold(objective)

    def compare(self, first: Prediction, second: Prediction) -> None:
        """Check that the model is deterministic, and withdraw all of the audit's proofs if not.

        Args:
            first: The predictions of one run of the model.
            second: Those of another run on the same input, which must agree up to rounding.
        """
        tolerance = (first.rounding + second.rounding + self.resolution)[..., None]
        only_one_failed = np.isnan(first.values) != np.isnan(second.values)
        if (only_one_failed | (np.abs(first.values - second.values) > tolerance)).any():
            self.state.is_nondeterministic |= not self.state.no_proof_because
            self.state.withhold_proofs(
                "not_deterministic: The model gave two different predictions for the same rows and "
                "query, so its randomness may be mistaken for the effect of an edit. Fix its seed."
            )
            self.withhold_if_in_doubt()

    @property
    def resolution(self) -> float:
        """The tolerance within which two predictions may be equal but for rounding."""
        scale = 1.0 if self.context.classes else float(np.ptp(self.context.y))
        return 1e-9 * scale
