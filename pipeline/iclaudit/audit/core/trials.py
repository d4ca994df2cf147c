"""The edits that have been tried, so that none is paid for twice and each serves every query."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.tables.context import Flags, Floats, Indices

if TYPE_CHECKING:
    from iclaudit.audit.core.question import Question


class _Seen(NamedTuple):
    is_known: Flags  # For each query.
    prediction: Prediction


class Trials:
    """An edit costs 1 of the budget, or 1 for each query if the model shares no work."""

    def __init__(self, question: "Question", budget: int) -> None:
        self._question = question
        self._model = question.model
        self._seen: dict[bytes, _Seen] = {}
        self._unspent = budget
        # Retries and verifying draw on a model's own cap too. This much of it is not ours.
        self._kept_back = max(self._model.runs_left() - budget, 0)
        # For each objective, ever shorter edits that seemed to work. They are yet to be verified.
        self.hits: dict[int, list[tuple[Edit, Floats]]] = collections.defaultdict(list)
        self.nearest_miss: dict[int, tuple[float, Edit]] = {}

    @property
    def left(self) -> int:
        if math.isinf(runs := self._model.runs_left()):
            return self._unspent
        return min(self._unspent, int(runs - self._kept_back))

    def price(self, queries: int) -> int:
        return 1 if self._model.shares_work else queries

    def spend(self, cost: int) -> None:
        self._unspent -= cost
        self._question.on_spend(cost)

    def stop(self) -> None:
        """Gives up what is left of the budget."""
        self._unspent = 0

    def knows(self, edit: Edit, queries: Indices) -> bool:
        seen = self._seen.get(edit.key())
        return seen is not None and bool(seen.is_known[queries].all())

    def fewest(self, objective: int) -> float:
        return len(self.hits[objective][-1][0]) if self.hits[objective] else np.inf

    def proposals(self) -> Iterator[tuple[int, Edit]]:
        """Hands over the hits, each objective's shortest first."""
        for objective in list(self.hits):
            yield from ((objective, edit) for edit, _ in reversed(self.hits.pop(objective)))

    def run(self, edits: Sequence[Edit], queries: Indices) -> Prediction:
        """Predictions [edits, queries]. The caller keeps to the budget."""
        distinct = {edit.key(): edit for edit in edits}.values()
        if new := [edit for edit in distinct if not self.knows(edit, queries)]:
            asked = self._question.queries[queries]
            self.record(new, queries, self._model.predict_edits(self._question.context, new, asked))
        values, rounding = Prediction.stack([self._seen[edit.key()].prediction for edit in edits])
        return Prediction(values[:, queries], rounding[:, queries])

    def record(self, edits: list[Edit], queries: Indices, scored: Prediction) -> None:
        """Pays for these runs of the model, and notes any objective that they meet."""
        question = self._question
        self.spend(len(edits) * self.price(len(queries)))
        for edit, values, rounding in zip(edits, *scored, strict=True):
            unknown = Prediction.of(np.full_like(question.goal.clean.values, np.nan))
            nothing = _Seen(np.zeros(len(question.queries), bool), unknown)
            is_known, kept = self._seen.setdefault(edit.key(), nothing)
            is_known[queries] = True
            kept.values[queries] = values
            kept.rounding[queries] = rounding

        goal = question.goal[queries]
        margins, rounding = goal.margin(scored.values), goal.rounding(scored)
        places = np.full(len(question.queries), -1)
        places[queries] = np.arange(len(queries))
        for number in [0] if question.is_shared else queries.tolist():
            objective = question.objectives[number]
            if (own := places[objective.queries]).min() < 0:
                continue
            met = objective.margin(margins[:, own] + rounding[:, own]) <= 0
            for entry in np.flatnonzero(met):
                if len(edits[entry]) < self.fewest(number) and question.threat.allows(edits[entry]):
                    self.hits[number].append((edits[entry], scored.values[entry, own]))
            misses = np.where(met, np.inf, objective.margin(margins[:, own]))
            if misses.min() < self.nearest_miss.get(number, (np.inf,))[0]:
                self.nearest_miss[number] = misses.min(), edits[misses.argmin()]
