"""What both sides of the speed benchmark share."""

import json
import time
from typing import NamedTuple

TARGET_ERROR = 0.05
CHECK_EVERY = 50
CHECK_PROMPTS = 1024
# Our method of training, which the baseline is also given in one comparison.
MOMENTUM = 0.7
LATE_EMPHASIS = 2
CURRICULUM = {"start": 3, "every": 80}
REPEATS = 3
PEAK_SIZE = 2048


class Shape(NamedTuple):
    dimension: int
    length: int
    layers: int
    width: int
    heads: int
    init_std: float
    batch: int
    calls: int  # Steps in one timing.

    def forward_flops(self):
        tokens = 2 * self.length + 1
        return self.batch * tokens * self.layers * (24 * self.width**2 + 4 * tokens * self.width)


SMALL = Shape(5, 15, 3, 32, 4, 0.1, 32, 100)
PAPER = Shape(20, 40, 8, 256, 8, 0.02, 64, 1)
SHAPES = {"small": SMALL, "paper": PAPER}


def as_garg(shape):
    """The baseline's label has a coordinate of its own, which reads as one more feature."""
    sizes = {"n_dims": shape.dimension + 1, "n_positions": shape.length + 1, "n_embd": shape.width}
    return {"family": "gpt2", **sizes, "n_layer": shape.layers, "n_head": shape.heads}


class Stopwatch:
    """Adds up the time spent inside `with`."""

    seconds = 0.0

    def __enter__(self):
        self._started = time.perf_counter()

    def __exit__(self, *_):
        self.seconds += time.perf_counter() - self._started


def timed(work, calls):
    """The seconds for one call, measured REPEATS times after a call that warms up."""
    work()
    clocks = [Stopwatch() for _ in range(REPEATS)]
    for clock in clocks:
        with clock:
            for _ in range(calls):
                work()
    return [clock.seconds / calls for clock in clocks]


def gigaflops(square):
    """The best rate at which `square` multiplies a matrix of PEAK_SIZE rows by itself."""
    return 2 * PEAK_SIZE**3 / min(timed(square, 3)) / 1e9


def serve(functions, name, arguments):
    print(json.dumps(functions[name](**json.loads(arguments))))
