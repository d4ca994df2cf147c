"""BFGS with a weak Wolfe line search, which keeps going at kinks where library versions stop."""

from collections.abc import Callable

import numpy as np

from iclaudit.tables.context import Floats

_TRIES = 8
_IDLE = 0.01


def descend(
    function: Callable[[Floats], tuple[float, Floats]],
    start: Floats,
    inverse: Floats,
    calls: int,
    enough: float,
) -> tuple[Floats, Floats]:
    """A lower point, and the new estimate of the inverse Hessian. It stops once below `enough`."""
    point, (value, slope), idle = start, function(start), 0
    while calls > 0 and idle < 4 and enough <= value < np.inf:
        way = -inverse @ slope
        rate, short, long, step, best = float(way @ slope), 0.0, np.inf, 1.0, None
        if not rate < 0:
            break
        for _ in range(_TRIES):
            calls -= 1
            new_value, new_slope = function(point + step * way)
            if not new_value <= value + 1e-4 * step * rate:
                long = step
            else:
                short, best = step, (new_value, new_slope)
                if way @ new_slope >= 0.9 * rate or new_value < enough:
                    break
            step = 3 * step if long == np.inf else short + 0.3 * (long - short)
        if best is None:
            break
        moved, turned = short * way, best[1] - slope
        # Steps that close next to none of the gap mean that it will not be closed.
        idle = idle + 1 if value - best[0] < _IDLE * (value - enough) else 0
        point, (value, slope) = point + moved, best
        if (curve := moved @ turned) > 0:
            keep = np.eye(len(point)) - np.outer(moved, turned) / curve
            inverse = keep @ inverse @ keep.T + np.outer(moved, moved) / curve
    return point, inverse
