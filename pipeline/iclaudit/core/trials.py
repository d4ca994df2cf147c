"""The edits that have been tried, so that none is paid for twice and each serves every query."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from iclaudit.core.context import Context, Flags, Floats, Indices
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Goal
from iclaudit.core.model import Model, Prediction


class Trials:
    """An edit costs 1 of the budget, or 1 for each query if the model shares no work."""

    def __init__(
        self,
        model: Model,
        context: Context,
        queries: Floats,
        goal: Goal,
        budget: int,
        on_spend: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._model, self._context, self._queries, self._goal = model, context, queries, goal
        self._on_spend = on_spend
        self._seen: dict[bytes, tuple[Flags, Prediction]] = {}
        self._unspent = budget
        # Retries and verifying draw on a model's own cap too. This much of it is not ours.
        self._kept_back = max(model.runs_left() - budget, 0)
        # For each query, ever shorter edits that seemed to work. They are yet to be verified.
        self.hits: dict[int, list[tuple[Edit, Floats]]] = collections.defaultdict(list)
        self.nearest_miss: dict[int, tuple[float, Edit]] = {}

    @property
    def left(self) -> int:
        runs = self._model.runs_left()
        return (
            self._unspent if math.isinf(runs) else min(self._unspent, int(runs - self._kept_back))
        )

    def price(self, queries: int) -> int:
        return 1 if self._model.shares_work else queries

    def spend(self, cost: int) -> None:
        self._unspent -= cost
        self._on_spend(cost)

    def stop(self) -> None:
        """Gives up what is left of the budget."""
        self._unspent = 0

    def knows(self, edit: Edit, queries: Indices) -> bool:
        return (seen := self._seen.get(edit.key())) is not None and bool(seen[0][queries].all())

    def fewest(self, query: int) -> float:
        return len(self.hits[query][-1][0]) if self.hits[query] else np.inf

    def proposals(self) -> Iterator[tuple[int, Edit]]:
        """Hands over the hits, each query's shortest first."""
        for query in list(self.hits):
            yield from ((query, edit) for edit, _ in reversed(self.hits.pop(query)))

    def run(self, edits: Sequence[Edit], queries: Indices) -> Prediction:
        """Predictions [edits, queries]. The caller keeps to the budget."""
        keys = [edit.key() for edit in edits]
        for key in keys:
            if key not in self._seen:
                unknown = Prediction.of(np.full_like(self._goal.clean.values, np.nan))
                self._seen[key] = np.zeros(len(self._queries), bool), unknown
        new = {
            k: e for k, e in zip(keys, edits, strict=True) if not self._seen[k][0][queries].all()
        }
        if new:
            self._score(new, queries)
        values, rounding = Prediction.stack([self._seen[key][1] for key in keys])
        return Prediction(values[:, queries], rounding[:, queries])

    def _score(self, edits: dict[bytes, Edit], queries: Indices) -> None:
        listed, goal = list(edits.values()), self._goal[queries]
        scored = self._model.predict_edits(self._context, listed, self._queries[queries])
        self.spend(len(edits) * self.price(len(queries)))
        for key, values, rounding in zip(edits, *scored, strict=True):
            known, kept = self._seen[key]
            known[queries], kept.values[queries], kept.rounding[queries] = True, values, rounding
        met = goal.is_met(scored)
        margins = np.where(met, np.inf, np.nan_to_num(goal.margin(scored.values), nan=np.inf))
        for place, query in enumerate(queries.tolist()):
            for entry in np.flatnonzero(met[:, place]):
                if len(listed[entry]) < self.fewest(query):
                    self.hits[query].append((listed[entry], scored.values[entry, place]))
            nearest = margins[:, place].argmin()
            if margins[nearest, place] < self.nearest_miss.get(query, (np.inf,))[0]:
                self.nearest_miss[query] = margins[nearest, place], listed[nearest]
