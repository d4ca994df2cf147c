"""BFGS with a weak Wolfe line search, which keeps going at kinks where library versions stop."""

from collections.abc import Callable

import numpy as np

from iclaudit.tables.context import Floats

_TRIES = 8
_IDLE = 0.01


def descend(
    function: Callable[[Floats], tuple[float, Floats]],
    point: Floats,
    inverse: Floats,
    calls: int,
    enough: float,
) -> tuple[Floats, Floats]:
    """A lower point, and the new estimate of the inverse Hessian. It stops once below `enough`."""
    value, slope = function(point)
    idle = 0
    while calls > 0 and idle < 4 and enough <= value < np.inf:
        way = -inverse @ slope
        if not (rate := float(way @ slope)) < 0:
            break
        short, long = 0.0, np.inf  # Steps that are known to be too short, and too long.
        step = 1.0
        best = None
        for _ in range(_TRIES):
            calls -= 1
            new_value, new_slope = function(point + step * way)
            if not new_value <= value + 1e-4 * step * rate:
                long = step
            else:
                short = step
                best = new_value, new_slope
                if way @ new_slope >= 0.9 * rate or new_value < enough:
                    break
            step = 3 * step if long == np.inf else short + 0.3 * (long - short)
        if best is None:
            break
        moved = short * way
        turned = best[1] - slope
        # Steps that close next to none of the gap mean that it will not be closed.
        idle = idle + 1 if value - best[0] < _IDLE * (value - enough) else 0
        point = point + moved
        value, slope = best
        if (curve := moved @ turned) > 0:
            keep = np.eye(len(point)) - np.outer(moved, turned) / curve
            inverse = keep @ inverse @ keep.T + np.outer(moved, moved) / curve
    return point, inverse
