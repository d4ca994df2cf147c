"""The budget of a question, and the edits that have been tried on it.

Every run of the model that a search or a proof asks for is charged here. No edit is paid for twice,
and an edit that is tried for one query is scored for the others that it was run on.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.bounds import Objective
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Goal
from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.core.threat import Threat
from iclaudit.tables.context import Context, Flags, Floats, Indices


class _Outcome(NamedTuple):
    """The predictions after one edit, and for each query whether it has been run yet."""

    is_known: Flags
    prediction: Prediction


class Trials:
    """A runner of the model on edits, with a budget, a cache, and a record of what succeeded.

    An edit costs 1 of the budget, or 1 for each query if the model shares no work between queries.

    Args:
        model: The model, prepared for the threat's context.
        threat: The legal edits, and the clean context.
        queries: [queries, features].
        goal: What counts as success for each query.
        objectives: One for each query, or one that all share.
        budget: What may be spent in all.

    Attributes:
        on_spend: A function that is told each cost, such as a progress bar's.
        hits: For each objective, the ever shorter edits that met it, each with its predictions.
            They are yet to be verified.
        nearest_miss: For each objective, the smallest margin of an edit that failed, and that edit.
    """

    def __init__(
        self,
        model: Model,
        threat: Threat,
        queries: Floats,
        goal: Goal,
        objectives: Sequence[Objective],
        budget: int,
    ) -> None:
        self._model = model
        self._threat = threat
        self._context = threat.context
        self._queries = queries
        self._goal = goal
        self._objectives = objectives
        self.on_spend: Callable[[int], None] = lambda _: None
        self._outcomes: dict[bytes, _Outcome] = {}
        self._unspent = budget
        # Retries and verification draw on a metered model's cap too. This much is left to them.
        self._kept_back = max(hooks.runs_left(self._model) - budget, 0)
        self.hits: dict[int, list[tuple[Edit, Floats]]] = collections.defaultdict(list)
        self.nearest_miss: dict[int, tuple[float, Edit]] = {}

    @property
    def left(self) -> int:
        """The budget that has not been spent yet."""
        if not self._model.traits.is_metered:
            return self._unspent
        return min(self._unspent, int(hooks.runs_left(self._model) - self._kept_back))

    def price(self, queries: int) -> int:
        """Return what it costs to try one edit on a number of `queries`."""
        return 1 if self._model.traits.shares_work else queries

    def spend(self, cost: int) -> None:
        """Take a `cost` from the budget. The methods that run the model do so themselves."""
        self._unspent -= cost
        self.on_spend(cost)

    def divide(self, queries: Indices, share: float = 1) -> Iterator[tuple[int, "Allowance"]]:
        """Yield each query in turn with an equal allowance of the budget that is left by then.

        Args:
            queries: The indices of the queries.
            share: The share of the budget to hand out.
        """
        for done, query in enumerate(queries.tolist()):
            yield query, Allowance(self, int(share * self.left / (len(queries) - done)))

    def shrink(self, factor: int) -> None:
        """Divide the unspent budget by a `factor`, and count the rest as spent."""
        left = max(self.left, 0)
        self.spend(left - left // factor)

    def stop(self) -> None:
        """Give up what is left of the budget."""
        self._unspent = 0

    def knows(self, edit: Edit, queries: Indices) -> bool:
        """Return whether the `edit` has been run on all these `queries`, so that it is free."""
        outcome = self._outcomes.get(edit.key())
        return outcome is not None and bool(outcome.is_known[queries].all())

    def fewest(self, objective: int) -> float:
        """Return the length of the shortest unverified edit that met an `objective`, or inf."""
        return len(self.hits[objective][-1][0]) if self.hits[objective] else np.inf

    def proposals(self) -> Iterator[tuple[int, Edit]]:
        """Yield and forget each edit that met an objective, with that objective, shortest first."""
        for objective in list(self.hits):
            yield from ((objective, edit) for edit, _ in reversed(self.hits.pop(objective)))

    def run(self, edits: Sequence[Edit], queries: Indices) -> Prediction:
        """Return the predictions after each edit, and run the model on those that are new.

        It is for the caller to keep within `left`.

        Args:
            edits: The edits to try.
            queries: The indices of the queries to predict.

        Returns:
            A prediction of the shape [edits, queries, outputs].
        """
        distinct = {edit.key(): edit for edit in edits}.values()
        new = [edit for edit in distinct if not self.knows(edit, queries)]
        if new:
            asked = self._queries[queries]
            self.record(new, queries, self._model.predict_edits(self._context, new, asked))
        values, rounding = Prediction.stack([self._outcomes[e.key()].prediction for e in edits])
        return Prediction(values[:, queries], rounding[:, queries])

    def run_again(self, edit: Edit, queries: Indices) -> Prediction:
        """Refit the model after an `edit`, with no shortcut or memory, and predict `queries`."""
        self.spend(self.price(len(queries)))
        return self._model.attempt(edit.apply(self._context), self._queries[queries])

    def probe(
        self,
        edits: Sequence[Edit],
        points: Floats,
        member: tuple[Model, Context] | None = None,
    ) -> Prediction:
        """Pay for predictions that inform a search or a proof, but are no attempt on an objective.

        Args:
            edits: The edits to apply, which need not be legal.
            points: [points, features], at which to predict.
            member: A member of an ensemble and its rows, to run in place of the whole model.

        Returns:
            A prediction of the shape [edits, points, outputs].
        """
        model, context = member or (self._model, self._context)
        self.spend(len(edits) * self.price(len(points)))
        return model.predict_edits(context, edits, points)

    def record(self, edits: list[Edit], queries: Indices, scored: Prediction) -> None:
        """Pay for runs of the model that the caller made, and note any objective that they meet.

        Args:
            edits: The edits that were run.
            queries: The indices of the queries that were predicted.
            scored: The predictions, [edits, queries, outputs].
        """
        self.spend(len(edits) * self.price(len(queries)))
        for edit, values, rounding in zip(edits, *scored, strict=True):
            outcome = self._outcomes.setdefault(edit.key(), self._blank_outcome())
            outcome.is_known[queries] = True
            outcome.prediction.values[queries] = values
            outcome.prediction.rounding[queries] = rounding
        if any(map(len, edits)):  # The clean context is neither a hit nor a miss.
            self._note_hits_and_misses(edits, queries, scored)

    def _blank_outcome(self) -> _Outcome:
        clean = self._goal.clean.values
        return _Outcome(np.zeros(len(clean), bool), Prediction.of(np.full_like(clean, np.nan)))

    def _note_hits_and_misses(
        self, edits: list[Edit], queries: Indices, scored: Prediction
    ) -> None:
        """Update `hits` and `nearest_miss` for each objective whose queries were all predicted."""
        goal = self._goal[queries]
        margins, rounding = goal.margin(scored.values), goal.rounding(scored)
        column_of = np.full(len(self._queries), -1)
        column_of[queries] = np.arange(len(queries))
        touched = [0] if len(self._objectives) == 1 else queries.tolist()
        for index in touched:
            objective = self._objectives[index]
            columns = column_of[objective.queries]
            if columns.min() < 0:
                continue
            met = objective.margin(margins[:, columns] + rounding[:, columns]) <= 0
            for entry in np.flatnonzero(met):
                if len(edits[entry]) < self.fewest(index) and self._threat.allows(edits[entry]):
                    self.hits[index].append((edits[entry], scored.values[entry, columns]))
            misses = np.where(met, np.inf, objective.margin(margins[:, columns]))
            if misses.min() < self.nearest_miss.get(index, (np.inf,))[0]:
                self.nearest_miss[index] = misses.min(), edits[misses.argmin()]


class Allowance:
    """The part of a question's budget that is set aside for one query.

    Args:
        trials: The question's trials, whose spending from now on counts against the allowance.
        size: The amount that is set aside.
    """

    def __init__(self, trials: Trials, size: int) -> None:
        self._trials = trials
        self._end = trials.left - size

    @property
    def left(self) -> int:
        """The part of the allowance that has not been spent yet."""
        return self._trials.left - self._end
