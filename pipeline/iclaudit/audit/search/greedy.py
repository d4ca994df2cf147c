"""Greedy attacks on the ridge surrogate, which is refitted after each few poisoned rows.

Ranking rows once by their influence would miss those that mask each other.

Both attacks rest on the Sherman-Morrison formula. Let G be the Gram matrix, w the weights and q the
query. Adding a row p with the target v turns G into G + p p', and changes the prediction q'w by

    (p' G^-1 q) (v - p'w) / (1 + p' G^-1 p),

which is its influence times its residual, over one plus its leverage. Dropping a row is the same
with G - p p', so the change and the leverage both take a minus sign.
"""

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.search.influence import best_move_of_each_row
from iclaudit.audit.search.surrogate import SurrogateTarget
from iclaudit.tables.context import Floats, Indices

MAX_PLACED_ROWS = 5000
_FRANK_WOLFE_STEPS = 10


def select_rows(target: SurrogateTarget, moves: Edit, max_rows: int) -> Edit:
    """Greedily choose the rows to drop, or to add from a pool, that most raise a prediction.

    Args:
        target: The surrogate's prediction to raise.
        moves: The candidates, each of which drops or adds one row.
        max_rows: The most rows to choose. It stops sooner if the surrogate reaches its goal, or if
            no move helps.

    Returns:
        The moves in the order in which they were chosen.
    """
    points = target.surrogate.candidate_points[moves.rows]
    values = target.value(moves.cells[:, -1])
    signs = np.where(moves.dropped, -1.0, 1.0)
    chosen = np.empty(0, np.intp)
    while len(chosen) < min(max_rows, len(moves)):
        added = chosen[~moves.dropped[chosen]]
        inverse, weights = target.solve(moves.rows[chosen], points[added], values[added])
        leverage = np.einsum("ij,ij->i", points @ inverse, points)
        # The Sherman-Morrison formula gives the exact effect of each move by itself.
        gains = signs * (points @ (inverse @ target.point)) * (values - points @ weights)
        gains /= np.maximum(1 + signs * leverage, 1e-9)
        gains[chosen] = -np.inf
        if target.point @ weights >= target.goal_value or not gains.max() > 0:
            break
        batch_size = min(1 + len(chosen) // 30, (gains > 0).sum())
        chosen = np.append(chosen, _top_indices(gains, batch_size))
    return moves[chosen[:max_rows]]


def _top_indices(gains: Floats, count: int) -> Indices:
    """Return the indices of the `count` largest `gains`, largest first, without a full sort."""
    top = np.flatnonzero(gains >= np.partition(gains, -count)[-count])
    return top[np.argsort(-gains[top], kind="stable")[:count]]


def craft_rows(target: SurrogateTarget, max_rows: int) -> Edit:
    """Greedily craft poisoned rows, with the features and labels that most raise a prediction.

    The rows are appended if the threat adds rows, and otherwise overwrite existing ones.

    Args:
        target: The surrogate's prediction to raise.
        max_rows: The most rows to craft. It stops sooner if the surrogate reaches its goal.

    Returns:
        A legal edit, with its rows in the order in which they were chosen.
    """
    unused = np.argsort(target.values, kind="stable")
    edit = Edit.empty(target.context)
    while len(unused) and len(edit) < min(max_rows, MAX_PLACED_ROWS):
        inverse, weights = target.after(edit)
        if target.point @ weights >= target.goal_value:
            break
        batch_size = 1 + len(edit) // 10
        if target.threat.adds:
            candidates = -1 - len(edit) - np.arange(batch_size)
        else:  # The rows with the most extreme labels have the most to give.
            per_end = 2 * batch_size + 16
            candidates = np.union1d(unused[:per_end], unused[-per_end:])
        # Each candidate is tried twice: with a positive influence on the query, and a negative one.
        rows, signs = np.tile(candidates, 2), np.repeat([1.0, -1.0], len(candidates))
        labels = target.labels_for(rows, signs)
        scaled, gains = _best_features(target, rows, target.value(labels), signs, inverse, weights)
        if not target.threat.adds:  # Overwriting a row also removes what it contributed before.
            old = target.fit.rows[rows]
            gains -= (target.values[rows] - old @ weights) * (old @ (inverse @ target.point))
        chosen = best_move_of_each_row(rows, gains, np.ones(len(rows), bool))[:batch_size]
        edit += target.edit_of(rows[chosen], scaled[chosen], labels[chosen])
        unused = unused[~np.isin(unused, rows[chosen])]
    return target.threat.legal(edit)[:max_rows]


def _best_features(
    target: SurrogateTarget,
    rows: Indices,
    values: Floats,
    signs: Floats,
    inverse: Floats,
    weights: Floats,
) -> tuple[Floats, Floats]:
    """Find the features with which one more row most raises the prediction, by Frank-Wolfe steps.

    Each row starts at the corner of its box with the greatest influence of the wanted sign, and
    takes only the steps that improve its gain.

    Args:
        target: The surrogate's prediction to raise.
        rows: [candidates]. The rows whose limits apply, each of which is optimised by itself.
        values: [candidates]. Their regression targets.
        signs: [candidates]. The sign of the influence that each should have on the query.
        inverse: The inverse Gram matrix of the present fit.
        weights: The present fit's weights.

    Returns:
        The standardised features, [candidates, encoded columns], and the rise in the prediction
        that each would give as an added row, [candidates].
    """
    low, high = target.box(rows)
    solved_query = inverse @ target.point

    def gain_and_slope(scaled: Floats) -> tuple[Floats, Floats]:
        """Return each row's Sherman-Morrison gain, and its gradient up to a positive factor."""
        points = target.fit.whiten(scaled)
        solved = points @ inverse
        residual = (values - points @ weights)[:, None]
        influence = (points @ solved_query)[:, None]
        gain = residual * influence / (1 + (solved * points).sum(axis=1, keepdims=True))
        slope = residual * solved_query - influence * weights - 2 * gain * solved
        return gain[:, 0], slope[:, :-1] @ target.fit.basis.T

    scaled = target.corner(signs[:, None] * (target.fit.basis @ solved_query[:-1]), low, high)
    gain, slope = gain_and_slope(scaled)
    for step in range(_FRANK_WOLFE_STEPS):
        trial = scaled + 2 / (step + 2) * (target.corner(slope, low, high) - scaled)
        trial_gain, trial_slope = gain_and_slope(trial)
        better = trial_gain > gain
        scaled[better], gain[better] = trial[better], trial_gain[better]
        slope[better] = trial_slope[better]
    return scaled, gain
