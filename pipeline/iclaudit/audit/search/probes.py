"""How much each row matters to a query, measured on the model as far as the budget allows."""

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.search.influence import Influence
from iclaudit.audit.search.ridge import FitsRidge, targets
from iclaudit.audit.search.surrogate import RidgeSurrogate
from iclaudit.tables.context import Floats

_LARGEST_SHARE = 1 / 3  # Of the budget.


class InfluenceProbes:
    def __init__(self, surrogate: RidgeSurrogate) -> None:
        self._surrogate = surrogate
        self._question = question = surrogate.question
        context = question.context
        trials = question.trials
        self._fitted = surrogate.site_points @ (surrogate.fit.rows.T @ targets(context, context.y))
        self._is_linear = isinstance(question.model, FitsRidge)
        self._mirrored: dict[int, Influence | None] = {}

        # One refit serves every query, so a short table can afford one for each row.
        self._probes = Edit.empty(context)
        self._is_listed = question.threat.move_count <= 10 * trials.left
        probes = question.threat.moves() if self._is_listed else self._farthest_labels()
        if self._is_linear or not len(probes):
            return
        queries = question.unsettled()
        affordable = len(probes) * trials.price(len(queries)) <= _LARGEST_SHARE * trials.left
        if affordable or trials.knows(probes[-1:], queries):
            singles = [probes[entry : entry + 1] for entry in range(len(probes))]
            self._probes = probes
            self._after = np.full((len(probes), *question.goal.clean.values.shape), np.nan)
            self._after[:, queries] = trials.run(singles, queries).values

    def _farthest_labels(self) -> Edit:
        context = self._surrogate.context
        threat = self._surrogate.threat
        if not threat.changes_labels or context.classes:
            return Edit.empty(context)
        low, high = context.y.min(), context.y.max()
        labels = np.where(context.y < (low + high) / 2, high, low)
        return threat.legal(Edit.relabelling(context, np.arange(len(context)), labels))

    def linear(self, query: int) -> Influence:
        """As the surrogate has it, at no cost."""
        point = self._surrogate.fit.coordinates(self._question.queries[[query]])[0]
        return Influence(self._surrogate.site_points @ point, self._fitted)

    def singles(self, query: int, side: Side) -> tuple[Edit, Floats] | None:
        """Every legal move, and what the side still lacks after it alone."""
        if not (self._is_listed and len(self._probes)):
            return None
        lack = self._question.goal[[query]].side_margins(self._after[:, [query]])
        return self._probes, lack[:, 0, side.position]

    def influence(self, query: int, side: Side) -> Influence | None:
        """As the model has it: from each label's own probe, or else by `_mirror`."""
        if len(self._probes) and not self._is_listed:
            rows = self._probes.rows
            pull = np.zeros(len(self._fitted))
            moved = self._after[:, query, 0] - self._question.goal.clean.values[query, 0]
            pull[rows] = moved / (self._probes.cells[:, -1] - self._question.context.y[rows])
            return Influence(np.nan_to_num(pull), self._fitted)
        if query not in self._mirrored:
            self._mirrored[query] = self._mirror(query, side)
        return self._mirrored[query]

    def _mirror(self, query: int, side: Side) -> Influence | None:
        """Every row's pull on the query, in two refits.

        For linear and kernel methods, a row pulls on the query as the query, were it a row, would
        pull on that row. For other models it is a fair guess.
        """
        question = self._question
        context = question.context
        affordable = 2 * len(question.queries) <= _LARGEST_SHARE * question.trials.left
        if self._is_linear or not (affordable and question.model.traits.shares_work):
            return None
        nudge = side.weights[0] * self._surrogate.spread[-1] / 2 * np.array([1, -1])
        labels = question.goal.clean.values[query, 0] + nudge
        if context.classes:
            labels = np.array([side.weights.argmax(), side.weights.argmin()], np.float64)
        copies = [Edit.adding(np.append(question.queries[query], y)[None]) for y in labels]
        up, down = question.trials.probe(copies, self._surrogate.sites).values
        fitted = (up + down) / 2
        if context.classes and not question.model.traits.gives_probabilities:
            fitted = np.exp(fitted - fitted.max(axis=1, keepdims=True))
            fitted /= fitted.sum(axis=1, keepdims=True)
        pull = (up - down) @ side.weights
        return Influence(pull, fitted) if np.isfinite(pull).all() else None
