"""Estimates of each row's influence on a query, measured on the model if the budget allows."""

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.search.influence import Influence
from iclaudit.audit.search.ridge import FitsRidge
from iclaudit.audit.search.surrogate import RidgeSurrogate
from iclaudit.tables.context import Floats

_MAX_BUDGET_SHARE = 1 / 3


class InfluenceProbes:
    """A source of estimates of how much each row of the context moves each query's prediction.

    A probe is a refit of the model after an edit of one row. The constructor runs a probe for every
    legal move, or for every numeric label, if that fits in a third of the budget. A linear model is
    never probed, since the surrogate already has its influences.

    Args:
        surrogate: The ridge fit that stands in for the model of its question.
    """

    def __init__(self, surrogate: RidgeSurrogate) -> None:
        self._surrogate = surrogate
        self._question = question = surrogate.question
        trials = question.trials
        self._fitted = surrogate.fitted_values()
        self._is_linear = isinstance(question.model, FitsRidge)
        self._by_symmetry: dict[int, Influence | None] = {}

        # One refit serves every query, so a short table can afford one for each row.
        self._probes = Edit.empty(question.context)
        self._probes_every_move = question.threat.move_count <= 10 * trials.left
        probes = question.threat.moves() if self._probes_every_move else self._farthest_labels()
        if self._is_linear or not len(probes):
            return
        queries = question.unsettled()
        affordable = len(probes) * trials.price(len(queries)) <= _MAX_BUDGET_SHARE * trials.left
        # If enumeration has already run the last probe, it has run the others too, so all are free.
        if affordable or trials.knows(probes[-1:], queries):
            singles = [probes[entry : entry + 1] for entry in range(len(probes))]
            self._probes = probes
            self._predictions = np.full((len(probes), *question.goal.clean.values.shape), np.nan)
            self._predictions[:, queries] = trials.run(singles, queries).values

    def _farthest_labels(self) -> Edit:
        """Return moves that send each numeric label towards the far end of the labels' range.

        There are none for classes, or if labels may not change.
        """
        context = self._surrogate.context
        threat = self._surrogate.threat
        if not threat.changes_labels or context.classes:
            return Edit.empty(context)
        low, high = context.y.min(), context.y.max()
        labels = np.where(context.y < (low + high) / 2, high, low)
        return threat.legal(Edit.relabelling(context, np.arange(len(context)), labels))

    def surrogate_influence(self, query: int) -> Influence:
        """Return each row's influence on a `query` in the ridge surrogate, which costs no refit."""
        point = self._surrogate.fit.coordinates(self._question.queries[[query]])[0]
        return Influence(self._surrogate.candidate_points @ point, self._fitted)

    def single_move_margins(self, query: int, side: Side) -> tuple[Edit, Floats] | None:
        """Return every legal edit of one row, and how far each leaves a query from its goal.

        Args:
            query: The query's index.
            side: The side of the goal to measure the margin on.

        Returns:
            The moves and their margins, [moves], or None if they were not all run on the model.
        """
        if not (self._probes_every_move and len(self._probes)):
            return None
        margins = self._question.goal[[query]].side_margins(self._predictions[:, [query]])
        return self._probes, margins[:, 0, side.position]

    def measured_influence(self, query: int, side: Side) -> Influence | None:
        """Return each row's influence on a query as measured on the model, or None if it is not.

        It is a finite difference if each numeric label was probed. Otherwise it is estimated from
        two further refits, once for each query.

        Args:
            query: The query's index.
            side: The direction in which the query is attacked.
        """
        if len(self._probes) and not self._probes_every_move:
            rows = self._probes.rows
            weights = np.zeros(len(self._fitted))
            moved = self._predictions[:, query, 0] - self._question.goal.clean.values[query, 0]
            weights[rows] = moved / (self._probes.cells[:, -1] - self._question.context.y[rows])
            return Influence(np.nan_to_num(weights), self._fitted)
        if query not in self._by_symmetry:
            self._by_symmetry[query] = self._influence_by_symmetry(query, side)
        return self._by_symmetry[query]

    def _influence_by_symmetry(self, query: int, side: Side) -> Influence | None:
        """Estimate every row's influence on a `query` from two refits that add it as a row.

        For linear and kernel methods, a row's influence on the query equals the influence that the
        query, as a row, would have on the prediction at that row. So the query is added with a
        label that helps the `side`, and then with one that hurts it, and the predictions at all
        rows are compared. For other models this is a heuristic.

        Returns:
            None if the model is linear, if the refits cost too much, or if one of them fails.
        """
        question = self._question
        context = question.context
        affordable = 2 * len(question.queries) <= _MAX_BUDGET_SHARE * question.trials.left
        if self._is_linear or not (affordable and question.model.traits.shares_work):
            return None
        if context.classes:
            labels = np.array([side.weights.argmax(), side.weights.argmin()], np.float64)
        else:
            nudge = side.weights[0] * self._surrogate.spread[-1] / 2 * np.array([1, -1])
            labels = question.goal.clean.values[query, 0] + nudge
        copies = [Edit.adding(np.append(question.queries[query], y)[None]) for y in labels]
        up, down = question.trials.probe(copies, self._surrogate.candidate_features).values
        fitted = (up + down) / 2
        if context.classes and not question.model.traits.gives_probabilities:
            # A softmax puts the scores on the scale of one-hot labels.
            fitted = np.exp(fitted - fitted.max(axis=1, keepdims=True))
            fitted /= fitted.sum(axis=1, keepdims=True)
        weights = (up - down) @ side.weights
        return Influence(weights, fitted) if np.isfinite(weights).all() else None
