"""A greedy poisoning search: edit the most influential rows, refit, re-estimate, and repeat.

Subclasses of `InfluenceSearch` supply the estimate of influence for one kind of estimator. A move
is an edit of one row, and a side is one way to meet the goal, such as raising the prediction.
"""

import abc
import functools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from typing_extensions import override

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

# A side is given up if, at its pace so far, it would need this many times the best edit's rows.
_GIVE_UP_FACTOR = 2
# With fewer refits than this left for each query, a step aims to reach the goal at once.
_LAST_ROUNDS = 4

RefitOutcome = tuple[Floats, Influence | None]
"""A query's prediction after a refit, [outputs], and the rows' influence on it, if available."""

EditProposals = Generator[Edit, RefitOutcome, None]
"""A generator that yields edits to try, and is sent the outcome of the refit after each."""


class _InfluenceClimb:
    """The greedy search for one query, which grows an edit by the most influential rows.

    Args:
        surrogate: Supplies the question, and the sides of the goal that are worth trying.
        query: The index of the query.
        influence: The rows' influence on the query before any edit.
        growth: The most rows to add without a refit, as a multiple of the rows edited so far.
    """

    def __init__(
        self, surrogate: RidgeSurrogate, query: int, influence: Influence, growth: float
    ) -> None:
        self._growth = growth
        self._question = surrogate.question
        self._query = query
        self._goal = self._question.goal[[query]]
        self._surrogate = surrogate
        self._clean_values = self._goal.clean.values[0]
        self._clean_influence = influence

    def proposals(self) -> EditProposals:
        """Yield edits to try for each way of meeting the goal, the most promising way first."""
        for target in sorted(self._surrogate.targets(self._query), key=self._estimate_rows_needed):
            yield from self._climb(target)

    def _ranked_moves(
        self, target: SurrogateTarget, edit: Edit, values: Floats, influence: Influence
    ) -> tuple[Edit, Floats]:
        """Return the helpful edits of one further row each, best first, and their cumulative gain.

        Args:
            target: The side of the goal to move towards.
            edit: The edit so far, whose rows are not edited again.
            values: The query's prediction after that edit, [outputs].
            influence: The rows' influence on the query after that edit.
        """
        side = target.side
        moves = target.threat.moves_for(side, target.limits)
        moves = moves[~np.isin(moves.rows, edit.rows)]
        # Rows that are near enough to matter are expected to have the query's own prediction.
        expected = 0.0 if target.context.classes else float(values @ side.weights)
        gains = influence.gains(target.context, moves, side, expected)
        order = best_move_of_each_row(moves.rows, gains, gains > 0)
        return moves[order], np.cumsum(gains[order])

    def _estimate_rows_needed(self, target: SurrogateTarget) -> float:
        """Estimate from the clean influences how many edited rows reach a `target`, for ranking."""
        _, total_gains = self._ranked_moves(
            target, Edit.empty(target.context), self._clean_values, self._clean_influence
        )
        count = len(total_gains)
        if not count:
            return np.inf
        if target.context.classes:
            # Class scores are not in the units of the gains, so only this ratio can be compared.
            return float(target.side.need / total_gains[0])
        return float(np.interp(target.side.need, total_gains, np.arange(count), right=count))

    def _has_worked(self, edit: Edit) -> bool:
        """Return whether the `edit` just tried, or one no longer than it, has met the goal."""
        return self._question.rows_to_try(self._query) < len(edit)

    def _climb(self, target: SurrogateTarget) -> EditProposals:
        """Yield ever longer edits towards a `target`, and then prefixes of the first that works."""
        question = self._question
        values, influence = self._clean_values, self._clean_influence
        clean_shortfall = self._goal.shortfall(target.side, values)
        edit = Edit.empty(question.context)
        predicted_gain = 0.0
        while (max_rows := question.rows_to_try(self._query)) > len(edit):
            shortfall = self._goal.shortfall(target.side, values)
            progress = clean_shortfall - shortfall
            has_edit_to_beat = max_rows < question.most_rows
            is_too_slow = progress * max_rows * _GIVE_UP_FACTOR < clean_shortfall * len(edit)
            if self._goal.every:  # Every side must be met, so the farthest one is worked on.
                farthest = self._goal.side_margins(values[None])[0].argmax()
                target = SurrogateTarget(
                    self._surrogate, self._query, self._goal.sides(0)[farthest]
                )
            moves, total_gains = self._ranked_moves(target, edit, values, influence)
            if (has_edit_to_beat and is_too_slow) or not len(moves):
                return
            # Influence over- or underestimates the real effect, so the shortfall is converted to
            # its units by the ratio of predicted to real progress so far.
            gain_needed = predicted_gain * shortfall / progress if progress > 0 else np.inf
            count = self._rows_to_add(total_gains, gain_needed, len(edit))
            count = max(min(count, max_rows - len(edit)), 1)
            predicted_gain += total_gains[count - 1]
            too_short = len(edit)
            edit += moves[:count]
            values, new_influence = yield edit
            if self._has_worked(edit):
                yield from self._shortest_prefix(edit, too_short)
                return
            if new_influence is None:
                return
            influence = new_influence

    def _rows_to_add(self, total_gains: Floats, gain_needed: float, rows_so_far: int) -> int:
        """Return how many of the best-ranked rows to add to the edit before the next refit.

        They are to give half the gain that is needed, or a little more than all of it once the
        budget is nearly spent.

        Args:
            total_gains: [moves]. The cumulative estimated gain of the ranked moves.
            gain_needed: The estimated gain that would meet the goal.
            rows_so_far: The length of the edit, which limits how fast it may grow.
        """
        question = self._question
        if question.trials.left < _LAST_ROUNDS * len(question.queries):
            all_the_way = int(np.searchsorted(total_gains, 1.2 * gain_needed)) + 1
            return min(all_the_way, len(total_gains), 8 * rows_so_far)
        half_the_way = int(np.searchsorted(total_gains, gain_needed / 2))
        return min(half_the_way, int(self._growth * rows_so_far))

    def _shortest_prefix(self, edit: Edit, too_short: int) -> EditProposals:
        """Yield prefixes of a successful `edit`, bisecting down to a length that is `too_short`."""
        bisection = PrefixBisection(too_short, len(edit), first=None)
        while (length := bisection.next_length(len(edit))) is not None:
            yield edit[:length]
            bisection.record(length, works=self._has_worked(edit[:length]))


class InfluenceSearch(Search):
    """A poisoning search that edits the rows with most influence on a fitted estimator's output.

    It applies where the attacker changes labels, drops rows or adds rows from a pool. A subclass
    estimates the influence for one kind of estimator.

    Attributes:
        growth: The most rows to add without a refit, as a multiple of the rows edited so far.
    """

    cost = 3.5
    growth = 0.5

    @abc.abstractmethod
    def supports(self, last_step: Any) -> bool:
        """Return whether this search can estimate influence for a pipeline's `last_step`."""

    @abc.abstractmethod
    def influences(
        self, fit: FittedEstimator, candidates: Floats, queries: Floats
    ) -> list[Influence]:
        """Estimate, for each query, how much each candidate row's label moves its prediction.

        Args:
            fit: The estimator, fitted on the context as it has been edited so far.
            candidates: [candidates, features]. The rows of the clean context and of any pool.
            queries: [queries, features].
        """

    @override
    def applies(self, question: Question) -> bool:
        model = question.model
        if not isinstance(model, EstimatorModel) or question.threat.places_rows:
            return False
        if not model.takes_labels(question.context) or question.context.sources is not None:
            return False
        return self.supports(model.last_step)

    def _refit(
        self,
        model: EstimatorModel,
        queries: Floats,
        candidates: Floats,
        context: Context,
        attacked: list[int],
    ) -> tuple[Prediction, list[Influence]]:
        """Refit the model to a context, predict all queries, and estimate the influence on some.

        Args:
            model: The model to refit.
            queries: [queries, features].
            candidates: [candidates, features]. The rows whose influence is estimated.
            context: The edited rows.
            attacked: The indices of the queries for which to estimate the influence.

        Returns:
            The prediction, and one estimate for each attacked query, or none if estimating fails.
        """
        prediction, fit = model.predict_with_fit(context, queries)
        try:
            return prediction, self.influences(fit, candidates, queries[attacked])
        except Exception:  # Influence only steers, and the search for any model runs next.
            return prediction, []

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        model, trials, context = question.model, question.trials, question.context
        assert isinstance(model, EstimatorModel)
        surrogate = RidgeSurrogate(question)
        all_queries = np.arange(len(question.queries))
        refit = functools.partial(
            self._refit, model, question.queries, surrogate.candidate_features
        )

        def refit_after(
            calls: list[tuple[Edit, list[int]]],
        ) -> list[tuple[Floats, list[Influence]]]:
            """Refit after each edit, and return all predictions and some queries' influences."""
            outcomes = []
            results = model.map_edits(refit, context, calls)
            for (edit, _), result in zip(calls, results, strict=True):
                if result is None:
                    result = Prediction.none(len(all_queries), context), []
                prediction, influences = result
                batch_rounding = hooks.batch_rounding(model, context, question.queries)
                rounding = prediction.rounding + batch_rounding
                scored = Prediction(prediction.values[None], rounding[None])
                trials.record([edit], all_queries, scored)
                outcomes.append((prediction.values, influences))
            return outcomes

        def try_edits(edits: dict[int, Edit], _waiting: list[int]) -> dict[int, RefitOutcome]:
            """Refit after each query's edit, and return that query's prediction and influences."""
            outcomes = refit_after([(edit, [query]) for query, edit in edits.items()])
            return {
                query: (values[query], influences[0] if influences else None)
                for query, (values, influences) in zip(edits, outcomes, strict=True)
            }

        unsettled = question.unsettled().tolist()
        _, clean_influences = refit_after([(Edit.empty(context), unsettled)])[0]
        # If the influence could not be estimated, the list is empty and no climb starts.
        climbs = {
            query: _InfluenceClimb(surrogate, query, influence, self.growth).proposals()
            for query, influence in zip(unsettled, clean_influences, strict=False)
        }
        take_turns(question, climbs, try_edits, len(climbs))
        yield from trials.proposals()
