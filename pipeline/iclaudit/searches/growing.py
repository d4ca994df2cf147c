"""Edits grown a few rows at a time, each against the surrogate as the earlier ones have left it.

Ranking rows once by their influence would miss those that mask each other.
"""

import numpy as np

from iclaudit.core.context import Floats, Indices
from iclaudit.core.edit import Edit
from iclaudit.searches.surrogate import Push, largest

MOST_ROWS_PLACED = 5000
_CLIMBS = 10


def choose(push: Push, moves: Edit, most: int) -> Edit:
    """Drops rows, or adds rows of a pool."""
    points, values = push.surrogate.site_points[moves.rows], push.value(moves.cells[:, -1])
    signs, chosen = np.where(moves.dropped, -1.0, 1.0), np.empty(0, np.intp)
    while len(chosen) < min(most, len(moves)):
        added = chosen[~moves.dropped[chosen]]
        inverse, weights = push.solve(moves.rows[chosen], points[added], values[added])
        leverage = np.einsum("ij,ij->i", points @ inverse, points)
        gains = signs * (points @ (inverse @ push.point)) * (values - points @ weights)
        gains /= np.maximum(1 + signs * leverage, 1e-9)
        gains[chosen] = -np.inf
        if push.point @ weights >= push.far or not gains.max() > 0:
            break
        chosen = np.append(chosen, largest(gains, min(1 + len(chosen) // 30, (gains > 0).sum())))
    return moves[chosen[:most]]


def place(push: Push, most: int) -> Edit:
    """Moves rows to new features, or adds rows anywhere within the limits."""
    unused, edit = np.argsort(push.values, kind="stable"), Edit.empty(push.context)
    while len(unused) and len(edit) < min(most, MOST_ROWS_PLACED):
        inverse, weights = push.after(edit)
        if push.point @ weights >= push.far:
            break
        count = 1 + len(edit) // 10
        # The most extreme labels have most to give; each is tried on both sides of the fit.
        ends = np.union1d(unused[: 2 * count + 16], unused[-2 * count - 16 :])
        ends = -1 - len(edit) - np.arange(count) if push.threat.adds else ends
        rows, sides = np.tile(ends, 2), np.repeat([1.0, -1.0], len(ends))
        labels = push.labels_for(rows, sides)
        scaled, gains = _climb(push, rows, push.value(labels), sides, inverse, weights)
        if not push.threat.adds:  # What the row did before is gone.
            old = push.fit.rows[rows]
            gains -= (push.values[rows] - old @ weights) * (old @ (inverse @ push.point))
        order = np.argsort(-gains, kind="stable")
        chosen = order[np.sort(np.unique(rows[order], return_index=True)[1])[:count]]
        edit += push.edit_of(rows[chosen], scaled[chosen], labels[chosen])
        unused = unused[~np.isin(unused, rows[chosen])]
    return push.threat.legal(edit)[:most]


def _climb(
    push: Push, rows: Indices, values: Floats, sides: Floats, inverse: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """For each label, the features with which one more row does most, and what it does."""
    (low, high), pull, basis = push.box(rows), inverse @ push.point, push.fit.basis

    def effect(scaled: Floats) -> tuple[Floats, Floats]:
        points = push.fit.whiten(scaled)
        lever = points @ inverse
        residual, alignment = (values - points @ weights)[:, None], (points @ pull)[:, None]
        gain = residual * alignment / (1 + (lever * points).sum(axis=1, keepdims=True))
        slope = residual * pull - alignment * weights - 2 * gain * lever
        return gain[:, 0], slope[:, :-1] @ basis.T

    scaled = push.corner(sides[:, None] * (basis @ pull[:-1]), low, high)
    gain, slope = effect(scaled)
    for climb in range(_CLIMBS):
        trial = scaled + 2 / (climb + 2) * (push.corner(slope, low, high) - scaled)
        trial_gain, trial_slope = effect(trial)
        better = trial_gain > gain
        scaled[better], gain[better] = trial[better], trial_gain[better]
        slope[better] = trial_slope[better]
    return scaled, gain
