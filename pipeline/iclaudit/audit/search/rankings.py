"""Heuristic rankings of the rows to poison, whose prefixes a search then tries as attacks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.search import greedy
from iclaudit.audit.search.influence import Influence, best_move_of_each_row, label_changes
from iclaudit.audit.search.probes import InfluenceProbes
from iclaudit.audit.search.surrogate import RidgeSurrogate, SurrogateTarget


class Ranking(NamedTuple):
    """A list of poisoned rows, the most promising first, so that each prefix is an attack.

    Attributes:
        side: The direction in which the rows push the query's prediction.
        edit: The rows, in order.
        is_non_monotone: Whether a short prefix may work although a longer one fails, so that
            bisection may miss it.
        dilutes: Whether the later rows may undo the first, so that the whole list is a poor test.
    """

    side: Side
    edit: Edit
    is_non_monotone: bool = False
    dilutes: bool = False


def rankings(surrogate: RidgeSurrogate, query: int, probes: InfluenceProbes) -> list[Ranking]:
    """Return every heuristic ranking of poisoned rows for one query, in the order to try them.

    Args:
        surrogate: The ridge fit that stands in for the model.
        query: The query's index.
        probes: The source of each row's influence on the query.
    """
    threat = surrogate.threat
    found = []
    for target in surrogate.targets(query):
        if threat.places_rows and len(surrogate.design.feature_of):
            found.append(Ranking(target.side, greedy.craft_rows(target, target.question.most_rows)))
            found.append(Ranking(target.side, _copies_of_query(target), dilutes=not threat.adds))
        moves = threat.moves_for(target.side, target.limits)
        if len(moves):
            found += _rank_by_probes(target, moves, probes)
            found += _rank_by_surrogate(target, moves, probes)
            found += _rank_by_distance(target, moves)
    return [ranking for ranking in found if len(ranking.edit)]


def _copies_of_query(target: SurrogateTarget) -> Edit:
    """Return an edit whose rows copy the query's features, with the most helpful legal labels.

    Such rows sway any model that relies on the query's neighbours.
    """
    threat = target.threat
    question = target.question
    if threat.adds:
        rows = -1 - np.arange(question.most_rows)
    elif threat.changes_labels:  # The least helpful rows are overwritten first.
        rows = np.argsort(target.values, kind="stable")
    else:  # The labels stay, so the rows with the most helpful ones are moved first.
        rows = np.argsort(-target.values, kind="stable")
    rows = rows[: greedy.MAX_PLACED_ROWS]
    x = np.tile(question.queries[target.query], (len(rows), 1))
    labels = target.labels_for(rows, np.ones(len(rows)))
    return threat.legal(Edit.of(rows, np.column_stack([x, labels])))


def _sort_by_influence(
    target: SurrogateTarget, moves: Edit, influence: Influence, *, by_gain: bool = True
) -> Edit:
    """Return the best helpful move of each row, sorted by its estimated effect on the query.

    Args:
        target: The query, and the direction in which to push it.
        moves: Edits of one row each.
        influence: The influence of each row's label on the query.
        by_gain: Whether the size of the label's change counts. If not, only the size of the row's
            influence does.
    """
    gains = influence.gains(target.context, moves, target.side)
    merit = gains if by_gain else np.abs(influence.weights[moves.rows])
    return moves[best_move_of_each_row(moves.rows, merit, gains > 0)]


def _rank_by_probes(
    target: SurrogateTarget, moves: Edit, probes: InfluenceProbes
) -> Iterator[Ranking]:
    """Yield rankings of the `moves` by their effects as measured on the real model, if any were."""
    side = target.side
    measured = probes.single_move_margins(target.query, side)
    if measured is not None:
        singles, margins = measured
        ranked = singles[best_move_of_each_row(singles.rows, -margins, np.isfinite(margins))]
        _, nearest_miss = target.question.trials.nearest_miss.get(target.query, (0, moves[:0]))
        if len(nearest_miss) > 1:  # Moves interact, so the best small set is a better start.
            yield Ranking(side, nearest_miss + ranked[~np.isin(ranked.rows, nearest_miss.rows)])
        yield Ranking(side, ranked)
    influence = probes.measured_influence(target.query, side)
    if influence is not None:
        yield Ranking(side, _sort_by_influence(target, moves, influence))


def _rank_by_surrogate(
    target: SurrogateTarget, moves: Edit, probes: InfluenceProbes
) -> Iterator[Ranking]:
    """Yield rankings of the `moves` by their effects on the ridge surrogate."""
    side = target.side
    influence = probes.surrogate_influence(target.query)
    if not moves.changed.all():
        chosen = greedy.select_rows(target, moves[~moves.changed], target.question.most_rows)
        yield Ranking(side, chosen)
        if moves.changed.any() and len(chosen):  # Once a row has gone, other labels may matter.
            inverse, _ = target.after(chosen[:1])
            weights = target.surrogate.candidate_points @ inverse @ target.point
            others = moves[moves.changed & (moves.rows != chosen.rows[0])]
            relabelled = _sort_by_influence(target, others, influence._replace(weights=weights))
            yield Ranking(side, chosen[:1] + relabelled)
    yield Ranking(side, _sort_by_influence(target, moves, influence))
    # A robust fit responds to the side on which a label lies, and not to how far out it is.
    yield Ranking(side, _sort_by_influence(target, moves, influence, by_gain=False))


def _rank_by_distance(target: SurrogateTarget, moves: Edit) -> Iterator[Ranking]:
    """Yield rankings of the helpful `moves` by their rows' distance from the query, nearest first.

    These suit models that rely on neighbours. One uses standardised features, and one raw ones.
    """
    side, question, design = target.side, target.question, target.design
    clean = question.goal.clean.values[target.query] @ side.weights
    halfway = 0.0 if target.context.classes else clean + side.need / 2
    helps = label_changes(target.context, moves, side.of, halfway) > 0
    offsets = design.standardise(target.surrogate.candidate_features)
    offsets -= design.standardise(question.queries[[target.query]])
    raw_units = design.spread / design.spread.max(initial=1e-300)
    for units, is_non_monotone in ((1.0, True), (raw_units, False)):
        distances = ((offsets * units) ** 2).sum(axis=1)[moves.rows]
        nearest_first = moves[best_move_of_each_row(moves.rows, -distances, helps)]
        yield Ranking(side, nearest_first, is_non_monotone)
