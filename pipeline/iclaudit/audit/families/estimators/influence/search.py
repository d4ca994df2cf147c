"""Edit the rows that pull hardest on the query, refit, ask again, and repeat."""

import abc
import functools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.estimators.model import EstimatorModel, FittedEstimator
from iclaudit.audit.search.hill_climbing import take_turns
from iclaudit.audit.search.influence import Influence, best_move_of_each_row
from iclaudit.audit.search.prefixes import PrefixBisection
from iclaudit.audit.search.surrogate import RidgeSurrogate, SurrogateTarget
from iclaudit.tables.context import Context, Floats

# A later side is given up if, at its pace, it would need this many times the best edit's rows.
_TOO_SLOW = 2
_LAST_ROUNDS = 4


Steps = Generator[Edit, tuple[Floats, Influence | None], None]
"""Yields edits, and is sent the query's answer and the pulls after each."""


class _Climb:
    """The search for one query."""

    def __init__(
        self, surrogate: RidgeSurrogate, query: int, pulls: Influence, growth: float
    ) -> None:
        self._growth = growth
        self._question = surrogate.question
        self._query = query
        self._goal = self._question.goal[[query]]
        self._surrogate = surrogate
        self._start = self._goal.clean.values[0], pulls

    def steps(self) -> Steps:
        for target in sorted(self._surrogate.targets(self._query), key=self._rows_expected):
            yield from self._climb(target)

    def _ranked(
        self, target: SurrogateTarget, edit: Edit, values: Floats, pulls: Influence
    ) -> tuple[Edit, Floats]:
        """The moves that would help after `edit`, best first, and their running total."""
        side = target.side
        moves = target.threat.moves_for(side, target.limits)
        moves = moves[~np.isin(moves.rows, edit.rows)]
        # Rows that are near enough to matter are expected to have the query's own prediction.
        expected = 0.0 if target.context.classes else float(values @ side.weights)
        gains = pulls.gains(target.context, moves, side, expected)
        order = best_move_of_each_row(moves.rows, gains, gains > 0)
        return moves[order], np.cumsum(gains[order])

    def _rows_expected(self, target: SurrogateTarget) -> float:
        _, total = self._ranked(target, Edit.empty(target.context), *self._start)
        if not len(total):
            return np.inf
        if target.context.classes:  # Their scores are not in the labels' units.
            return float(target.side.need / total[0])
        return float(np.interp(target.side.need, total, np.arange(len(total)), right=len(total)))

    def _has_worked(self, edit: Edit) -> bool:
        return self._question.rows_to_try(self._query) < len(edit)

    def _climb(self, target: SurrogateTarget) -> Steps:
        question = self._question
        values, pulls = self._start
        need = self._goal.shortfall(target.side, values)
        edit = Edit.empty(question.context)
        promised = 0.0
        while (most := question.rows_to_try(self._query)) > len(edit):
            lack = self._goal.shortfall(target.side, values)
            done = need - lack
            is_beaten = most < question.most_rows and done * most * _TOO_SLOW < need * len(edit)
            if self._goal.every:
                farthest = self._goal.side_margins(values[None])[0].argmax()
                target = SurrogateTarget(
                    self._surrogate, self._query, self._goal.sides(0)[farthest]
                )
            moves, total = self._ranked(target, edit, values, pulls)
            if is_beaten or not len(moves):
                return
            # The pulls promise more or less than they give, and the rate so far corrects that.
            to_go = promised * lack / done if done > 0 else np.inf
            count = max(min(self._rows_to_add(total, to_go, len(edit)), most - len(edit)), 1)
            promised += total[count - 1]
            short = len(edit)
            edit += moves[:count]
            values, found = yield edit
            if self._has_worked(edit):
                yield from self._shortest_prefix(edit, short)
                return
            if found is None:
                return
            pulls = found

    def _rows_to_add(self, total: Floats, to_go: float, so_far: int) -> int:
        """Those that go half the way, or all of it once the budget is nearly spent."""
        question = self._question
        if question.trials.left < _LAST_ROUNDS * len(question.queries):
            return min(int(np.searchsorted(total, 1.2 * to_go)) + 1, len(total), 8 * so_far)
        return min(int(np.searchsorted(total, to_go / 2)), int(self._growth * so_far))

    def _shortest_prefix(self, edit: Edit, short: int) -> Steps:
        bisection = PrefixBisection(short, len(edit), first=None)
        while (length := bisection.next_length(len(edit))) is not None:
            yield edit[:length]
            bisection.record(length, works=self._has_worked(edit[:length]))


class InfluenceSearch(Search):
    """For estimators whose last step a subclass `can_read`."""

    cost = 3.5
    growth = 0.5  # The most rows to add without a refit, as a share of those that are edited.

    @abc.abstractmethod
    def can_read(self, last_step: Any) -> bool: ...

    @abc.abstractmethod
    def pulls(self, fit: FittedEstimator, sites: Floats, queries: Floats) -> list[Influence]:
        """For each of the `queries`, those of the rows with the features `sites`."""

    def applies(self, question: Question) -> bool:
        model = question.model
        if not isinstance(model, EstimatorModel) or question.threat.places_rows:
            return False
        is_plain = model.takes_labels(question.context) and question.context.sources is None
        return is_plain and self.can_read(model.last_step)

    def _refit(
        self,
        model: EstimatorModel,
        queries: Floats,
        sites: Floats,
        context: Context,
        own: list[int],
    ) -> tuple[Prediction, list[Influence]]:
        prediction, fit = model.opened(context, queries)
        try:
            return prediction, self.pulls(fit, sites, queries[own])
        except Exception:  # They only steer, and the search for any model comes next.
            return prediction, []

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        model, trials, context = question.model, question.trials, question.context
        assert isinstance(model, EstimatorModel)
        surrogate = RidgeSurrogate(question)
        everyone = np.arange(len(question.queries))
        refit = functools.partial(self._refit, model, question.queries, surrogate.sites)

        def refit_after(
            calls: list[tuple[Edit, list[int]]],
        ) -> list[tuple[Floats, list[Influence]]]:
            """Refit after each edit, and return all predictions and some queries' influences."""
            outcomes = []
            for (edit, _), found in zip(calls, model.each(refit, context, calls), strict=True):
                prediction, pulls = found or (Prediction.none(len(everyone), context), [])
                slack = prediction.rounding + hooks.batch_rounding(model, context, question.queries)
                trials.record([edit], everyone, Prediction(prediction.values[None], slack[None]))
                outcomes.append((prediction.values, pulls))
            return outcomes

        def run(edits: dict[int, Edit], _: list[int]) -> dict[int, tuple[Floats, Influence | None]]:
            outcomes = refit_after([(edit, [query]) for query, edit in edits.items()])
            return {
                query: (values[query], next(iter(pulls), None))
                for query, (values, pulls) in zip(edits, outcomes, strict=True)
            }

        unsettled = question.unsettled().tolist()
        _, clean_pulls = refit_after([(Edit.empty(context), unsettled)])[0]
        running = {
            query: _Climb(surrogate, query, pulls, self.growth).steps()
            for query, pulls in zip(unsettled, clean_pulls, strict=False)
        }
        take_turns(question, running, run, len(running))
        yield from trials.proposals()
