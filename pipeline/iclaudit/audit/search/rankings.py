"""Guesses at how to meet a goal: lists of edited rows, the most promising first."""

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
    side: Side
    edit: Edit
    uneven: bool = False  # Whether a shorter prefix may work where a longer one does not.
    dilutes: bool = False  # Whether its later rows undo its first.


def _by_influence(
    target: SurrogateTarget, moves: Edit, influence: Influence, *, by_size: bool = True
) -> Edit:
    gains = influence.gains(target.context, moves, target.side)
    merit = gains if by_size else np.abs(influence.weights[moves.rows])
    return moves[best_move_of_each_row(moves.rows, merit, gains > 0)]


def _among_moves(
    target: SurrogateTarget, moves: Edit, measured: InfluenceProbes
) -> Iterator[Ranking]:
    """By what was measured on the model, then by the surrogate, then by nearness to the query."""
    side = target.side
    question = target.question
    if (singles := measured.singles(target.query, side)) is not None:
        probes, lack = singles
        ranked = probes[best_move_of_each_row(probes.rows, -lack, np.isfinite(lack))]
        nearest = question.trials.nearest_miss.get(target.query, (0, moves[:0]))[1]
        if len(nearest) > 1:  # Moves interact, so the best small set is a better start.
            yield Ranking(side, nearest + ranked[~np.isin(ranked.rows, nearest.rows)])
        yield Ranking(side, ranked)
    if (influence := measured.influence(target.query, side)) is not None:
        yield Ranking(side, _by_influence(target, moves, influence))
    if not moves.changed.all():
        chosen = greedy.choose(target, moves[~moves.changed], question.most_rows)
        yield Ranking(side, chosen)
        if moves.changed.any() and len(chosen):  # Once a row has gone, other labels may matter.
            inverse, _ = target.after(chosen[:1])
            pull = target.surrogate.site_points @ inverse @ target.point
            others = moves[moves.changed & (moves.rows != chosen.rows[0])]
            influence = measured.linear(target.query)._replace(weights=pull)
            yield Ranking(side, chosen[:1] + _by_influence(target, others, influence))
    linear = measured.linear(target.query)
    yield Ranking(side, _by_influence(target, moves, linear))
    # A robust fit heeds only the side on which a label lies, not how far out.
    yield Ranking(side, _by_influence(target, moves, linear, by_size=False))

    # Models that look at neighbours heed the nearest rows, by one distance or the other.
    clean = question.goal.clean.values[target.query] @ side.weights
    halfway = 0.0 if target.context.classes else clean + side.need / 2
    helps = label_changes(target.context, moves, side.of, halfway) > 0
    design = target.design
    offsets = design.standardise(target.surrogate.sites)
    offsets -= design.standardise(question.queries[[target.query]])
    for units, uneven in ((1.0, True), (design.spread / design.spread.max(initial=1e-300), False)):
        distances = ((offsets * units) ** 2).sum(axis=1)[moves.rows]
        yield Ranking(side, moves[best_move_of_each_row(moves.rows, -distances, helps)], uneven)


def _copies_of_query(target: SurrogateTarget) -> Edit:
    """They sway any model that looks at neighbours, if their labels are telling."""
    threat = target.threat
    question = target.question
    rows = np.argsort(target.values if threat.changes_labels else -target.values, kind="stable")
    rows = (-1 - np.arange(question.most_rows) if threat.adds else rows)[: greedy.MOST_ROWS_PLACED]
    x = np.tile(question.queries[target.query], (len(rows), 1))
    labels = target.labels_for(rows, np.ones(len(rows)))
    return threat.legal(Edit.of(rows, np.column_stack([x, labels])))


def rankings(surrogate: RidgeSurrogate, query: int, measured: InfluenceProbes) -> list[Ranking]:
    threat = surrogate.threat
    found = []
    for target in surrogate.targets(query):
        if threat.places_rows and len(surrogate.design.feature_of):
            found.append(Ranking(target.side, greedy.place(target, target.question.most_rows)))
            found.append(Ranking(target.side, _copies_of_query(target), dilutes=not threat.adds))
        if len(moves := threat.moves_for(target.side, target.limits)):
            found += _among_moves(target, moves, measured)
    return [ranking for ranking in found if len(ranking.edit)]
