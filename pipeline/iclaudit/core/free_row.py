"""How far one row can move a linear fit when some of its features have no limits.

Without the row, the fit is `w` and the inverse Gram matrix `K`. A new row `v` with residual `e`
makes it `w + K p`, where `p = e v`. That `e` is the residual says `e² - e y + p . (w + K p) = 0`,
and `p` gives `e`, since the attacker cannot scale the intercept's column. So `p` may lie anywhere
on an ellipsoid, and the prediction is linear in it.
"""

from typing import NamedTuple

import numpy as np

from iclaudit.core.context import Flags, Floats
from iclaudit.core.linear import Fit
from iclaudit.core.threat import Threat

_LEAST_SLACK = 1e-6  # One less the leverage. Without a row below this, there is no single fit.


def free_features(threat: Threat) -> Flags:
    limits = threat.limits
    return np.asarray(np.isinf(limits.low) & np.isinf(limits.largest_change))[:-1]


class Reach(NamedTuple):
    """For each row: the most it can add to the prediction, and the change of cells that does it."""

    move: Floats
    doubt: Floats  # How far `move` may be out, given the relative error of the coordinates.
    change: Floats


def reach(
    fit: Fit, free: Flags, point: Floats, labels: Floats, new_labels: Floats, error: float
) -> Reach:
    """`fit` must be complete, and the labels centred. A row that the fit needs gets NaN."""
    columns = free[fit.design.sources]
    axes, triangle = np.linalg.qr(np.pad(fit.basis[columns], [(0, 0), (0, 1)]).T)
    fixed = fit.rows - fit.rows @ axes @ axes.T
    length = np.linalg.norm(fixed, axis=1)

    def seen(vector: Floats) -> Floats:
        """In each row's own space: the free axes, then the direction of its fixed part."""
        return np.column_stack([np.tile(vector @ axes, (len(fixed), 1)), fixed @ vector / length])

    def dot(first: Floats, second: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", first, second))

    own, weights = np.column_stack([fit.rows @ axes, length]), fit.rows.T @ labels
    slack, pull = 1 - dot(own, own), fit.rows @ point
    slack[slack < _LEAST_SLACK] = np.nan
    left_out = (labels - fit.rows @ weights) / slack
    centre = seen(weights) - own * left_out[:, None]
    centre[:, -1] -= new_labels / length
    aim = seen(point) + own * (pull / slack)[:, None]
    last = np.eye(own.shape[1])[-1] - own * length[:, None]
    to_centre, to_aim = (
        each - own * dot(own, each)[:, None] - last * dot(last, each)[:, None]
        for each in (centre, aim)
    )
    radius, gain = np.abs(dot(centre, to_centre)), np.abs(dot(aim, to_aim))
    move = (np.sqrt(radius * gain) - dot(aim, to_centre)) / 2 - pull * left_out

    size = (dot(centre, centre) + labels @ labels) * error / slack
    aim_size = (dot(aim, aim) + point @ point) * error / slack
    doubt = np.sqrt((radius + size) * (gain + aim_size)) - np.sqrt(radius * gain)
    with np.errstate(all="ignore"):
        best = to_aim * np.sqrt(radius / gain)[:, None] - to_centre
        step = best[:, :-1] * (length / best[:, -1])[:, None] - own[:, :-1]
        change = step @ np.linalg.inv(triangle).T * fit.design.spread[columns]
    return Reach(move, doubt + np.sqrt(size * aim_size), change)
