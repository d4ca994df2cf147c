"""Edits grown a few rows at a time, each against the surrogate as the earlier ones have left it.

Ranking rows once by their influence would miss those that mask each other.
"""

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.search.influence import best_move_of_each_row
from iclaudit.audit.search.surrogate import SurrogateTarget, largest
from iclaudit.tables.context import Floats, Indices

MOST_ROWS_PLACED = 5000
_CLIMBS = 10


def choose(target: SurrogateTarget, moves: Edit, most: int) -> Edit:
    """Drops rows, or adds rows of a pool."""
    points = target.surrogate.site_points[moves.rows]
    values = target.value(moves.cells[:, -1])
    signs = np.where(moves.dropped, -1.0, 1.0)
    chosen = np.empty(0, np.intp)
    while len(chosen) < min(most, len(moves)):
        added = chosen[~moves.dropped[chosen]]
        inverse, weights = target.solve(moves.rows[chosen], points[added], values[added])
        leverage = np.einsum("ij,ij->i", points @ inverse, points)
        # Sherman and Morrison: what adding or dropping each row alone does to the prediction.
        gains = signs * (points @ (inverse @ target.point)) * (values - points @ weights)
        gains /= np.maximum(1 + signs * leverage, 1e-9)
        gains[chosen] = -np.inf
        if target.point @ weights >= target.far or not gains.max() > 0:
            break
        chosen = np.append(chosen, largest(gains, min(1 + len(chosen) // 30, (gains > 0).sum())))
    return moves[chosen[:most]]


def place(target: SurrogateTarget, most: int) -> Edit:
    """Moves rows to new features, or adds rows anywhere within the limits."""
    unused = np.argsort(target.values, kind="stable")
    edit = Edit.empty(target.context)
    while len(unused) and len(edit) < min(most, MOST_ROWS_PLACED):
        inverse, weights = target.after(edit)
        if target.point @ weights >= target.far:
            break
        count = 1 + len(edit) // 10
        # The most extreme labels have most to give; each is tried on both sides of the fit.
        ends = np.union1d(unused[: 2 * count + 16], unused[-2 * count - 16 :])
        ends = -1 - len(edit) - np.arange(count) if target.threat.adds else ends
        rows, sides = np.tile(ends, 2), np.repeat([1.0, -1.0], len(ends))
        labels = target.labels_for(rows, sides)
        scaled, gains = _climb(target, rows, target.value(labels), sides, inverse, weights)
        if not target.threat.adds:  # What the row did before is gone.
            old = target.fit.rows[rows]
            gains -= (target.values[rows] - old @ weights) * (old @ (inverse @ target.point))
        chosen = best_move_of_each_row(rows, gains, np.ones(len(rows), bool))[:count]
        edit += target.edit_of(rows[chosen], scaled[chosen], labels[chosen])
        unused = unused[~np.isin(unused, rows[chosen])]
    return target.threat.legal(edit)[:most]


def _climb(
    target: SurrogateTarget,
    rows: Indices,
    values: Floats,
    sides: Floats,
    inverse: Floats,
    weights: Floats,
) -> tuple[Floats, Floats]:
    """For each label, the features with which one more row does most, and what it does.

    From the corner that pulls hardest, it takes Frank and Wolfe's steps toward better corners.
    """
    low, high = target.box(rows)
    pull = inverse @ target.point

    def effect(scaled: Floats) -> tuple[Floats, Floats]:
        points = target.fit.whiten(scaled)
        solved = points @ inverse
        residual = (values - points @ weights)[:, None]
        own_pull = (points @ pull)[:, None]
        gain = residual * own_pull / (1 + (solved * points).sum(axis=1, keepdims=True))
        slope = residual * pull - own_pull * weights - 2 * gain * solved
        return gain[:, 0], slope[:, :-1] @ target.fit.basis.T

    scaled = target.corner(sides[:, None] * (target.fit.basis @ pull[:-1]), low, high)
    gain, slope = effect(scaled)
    for climb in range(_CLIMBS):
        trial = scaled + 2 / (climb + 2) * (target.corner(slope, low, high) - scaled)
        trial_gain, trial_slope = effect(trial)
        better = trial_gain > gain
        scaled[better], gain[better] = trial[better], trial_gain[better]
        slope[better] = trial_slope[better]
    return scaled, gain
