"""Guesses at how to meet a goal: lists of edited rows, the most promising first."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.core.context import Flags, Floats
from iclaudit.core.edit import Edit
from iclaudit.core.goal import Side
from iclaudit.searches import growing
from iclaudit.searches.measuring import Influence, Measurements
from iclaudit.searches.surrogate import Push, Surrogate


class Ranking(NamedTuple):
    side: Side
    edit: Edit
    uneven: bool = False  # Whether a shorter prefix may work where a longer one does not.
    dilutes: bool = False  # Whether its later rows undo its first.


def _ranked(moves: Edit, merit: Floats, helps: Flags) -> Edit:
    """Each row's best move, in order of merit."""
    order = np.flatnonzero(helps)[np.argsort(-merit[helps], kind="stable")]
    return moves[order[np.sort(np.unique(moves.rows[order], return_index=True)[1])]]


def _label_change(push: Push, moves: Edit, fitted: Floats | float) -> Floats:
    """What each move does to the labels' sum, if the fit is `fitted` where its row lies."""
    old = push.side.of(push.context.y[np.maximum(moves.rows, 0)])
    new = np.where(moves.dropped, fitted, push.side.of(moves.cells[:, -1]))
    return np.asarray(new - np.where(moves.added, fitted, old))


def _by_influence(push: Push, moves: Edit, influence: Influence, *, by_size: bool = True) -> Edit:
    pull, fitted = influence.pull[moves.rows], influence.fitted[moves.rows] @ push.side.weights
    gains = pull * _label_change(push, moves, fitted)
    return _ranked(moves, gains if by_size else np.abs(pull), gains > 0)


def _among_moves(push: Push, moves: Edit, measured: Measurements) -> Iterator[Ranking]:
    side, question, design = push.side, push.question, push.design
    if (singles := measured.singles(push.query, side)) is not None:
        ranked = _ranked(singles[0], -singles[1], np.isfinite(singles[1]))
        nearest = question.trials.nearest_miss.get(push.query, (0, moves[:0]))[1]
        if len(nearest) > 1:  # Moves interact, so the best small set is a better start.
            yield Ranking(side, nearest + ranked[~np.isin(ranked.rows, nearest.rows)])
        yield Ranking(side, ranked)
    if (influence := measured.influence(push.query, side)) is not None:
        yield Ranking(side, _by_influence(push, moves, influence))
    if not moves.changed.any():
        yield Ranking(side, growing.choose(push, moves, question.most_rows))
    linear = measured.linear(push.query)
    yield Ranking(side, _by_influence(push, moves, linear))
    # A robust fit heeds only the side on which a label lies, not how far out.
    yield Ranking(side, _by_influence(push, moves, linear, by_size=False))

    # Models that look at neighbours heed the nearest rows, by one distance or the other.
    clean = question.goal.clean.values[push.query] @ side.weights
    helps = _label_change(push, moves, 0.0 if push.context.classes else clean + side.need / 2) > 0
    offsets = design.standardise(push.surrogate.sites)
    offsets -= design.standardise(question.queries[[push.query]])
    for units, uneven in ((1.0, True), (design.spread / design.spread.max(initial=1e-300), False)):
        distances = ((offsets * units) ** 2).sum(axis=1)[moves.rows]
        yield Ranking(side, _ranked(moves, -distances, helps), uneven)


def _copies_of_query(push: Push) -> Edit:
    """They sway any model that looks at neighbours, if their labels are telling."""
    threat, question = push.threat, push.question
    rows = np.argsort(push.values if threat.changes_labels else -push.values, kind="stable")
    rows = (-1 - np.arange(question.most_rows) if threat.adds else rows)[: growing.MOST_ROWS_PLACED]
    x = np.tile(question.queries[push.query], (len(rows), 1))
    labels = push.labels_for(rows, np.ones(len(rows)))
    return threat.legal(Edit.of(rows, np.column_stack([x, labels])))


def rankings(surrogate: Surrogate, query: int, measured: Measurements) -> list[Ranking]:
    threat, found = surrogate.threat, []
    for push in surrogate.pushes(query):
        if threat.places_rows:
            found.append(Ranking(push.side, growing.place(push, push.question.most_rows)))
            found.append(Ranking(push.side, _copies_of_query(push), dilutes=not threat.adds))
        if len(moves := threat.moves_for(push.side, push.limits)):
            found += _among_moves(push, moves, measured)
    return [ranking for ranking in found if len(ranking.edit)]
