"""The attack steps bound to one learner, in the form that suits where they run."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks.gradient_descent import Progress, gradient_descent
from iclaudit.study.attacks.newton import Descent, descend
from iclaudit.study.attacks.probing import probe
from iclaudit.study.attacks.problem import Nest, Point, Problem, Scorer, from_cells
from iclaudit.study.common.graphs import as_graph, cpu_threads, has_gpu, python_errors
from iclaudit.study.learners.base import (
    CachesPrefix,
    DifferentiatesItself,
    Learner,
    is_traceable,
    prefers_xla,
)

Step = Callable[..., Any]

_WEIGHTS_FOR_SMALL_CHUNKS = 100_000
# Each length of cached prefix is a compilation of each step, which only a large model repays.
_WEIGHTS_FOR_PREFIXES = 1_000_000
_PREFIX_LENGTHS = 8


@dataclasses.dataclass(frozen=True)
class Engine:
    """Each step takes a Problem, then scalars and tensors with one entry for each prompt."""

    learner: Learner
    score: Callable[[Problem, tf.Tensor], tf.Tensor]
    probe: Callable[..., Point]
    descend: Callable[..., Descent]
    gradient_descent: Callable[..., Progress]


def scorer(learner: Learner, problem: Problem, fixed_rows: int = 0) -> Scorer:
    """Scores edits that leave the first `fixed_rows` rows alone."""
    if fixed_rows and isinstance(learner, CachesPrefix):
        rest = learner.after_prefix(*from_cells(problem.cells[:, :fixed_rows]))
        return lambda cells: rest(*from_cells(cells[:, fixed_rows:]), problem.query)
    return lambda cells: learner(*from_cells(cells), problem.query)


def bind(learner: Learner, wrap: Callable[[Step], Step] = lambda step: step) -> Engine:
    def bound(step: Step, learner: Learner) -> Step:
        def run(problem: Problem, *arguments: Any, fixed_rows: int = 0) -> Any:
            return step(scorer(learner, problem, fixed_rows), problem, *arguments)

        return wrap(run)

    differentiated = (
        learner.expecting_gradients() if isinstance(learner, DifferentiatesItself) else learner
    )
    return Engine(
        learner,
        score=bound(lambda score, _, cells: score(cells), learner),
        probe=bound(probe, learner),
        descend=bound(descend, differentiated),
        gradient_descent=bound(gradient_descent, differentiated),
    )


def take(nest: Nest, indices: tf.Tensor) -> Nest:
    """Gathers some prompts from each tensor. Scalars are shared by all prompts."""
    taken: Nest = tf.nest.map_structure(
        lambda part: tf.gather(part, indices) if part.shape.rank else part, nest
    )
    return taken


def update(mask: tf.Tensor, state: Nest, change: Callable[..., Nest], *inputs: Any) -> Nest:
    """Applies `change(state, *inputs)` to the masked prompts alone, so the rest cost nothing."""
    indices = tf.where(mask)

    def scatter(whole: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(whole, indices, part)

    def changed() -> Any:
        return tf.nest.map_structure(scatter, state, change(*take((state, *inputs), indices[:, 0])))

    updated: Nest = tf.cond(tf.reduce_any(mask), changed, lambda: state)
    return updated


def _in_chunks(step: Step, size: int, pad: bool, cache_prefix: bool, threads: int) -> Step:
    """Feeds a step chunks that fit the cache. Padding keeps XLA to one compilation."""

    def run(problem: Problem, *arguments: Any) -> Any:
        inputs = tf.nest.map_structure(np.asarray, (problem, *arguments))
        count, rows = problem.cells.shape[:2]
        fixed = np.zeros(count, int)
        if cache_prefix:
            stride = -(-rows // _PREFIX_LENGTHS)
            fixed = np.argmax(problem.open_rows, axis=1) // stride * stride
        order = np.argsort(fixed, kind="stable")

        def run_chunk(indices: Any) -> Any:
            filled = np.resize(indices, size) if pad else indices
            chunk = tf.nest.map_structure(
                lambda part: tf.constant(part[filled] if part.ndim else part), inputs
            )
            outputs = step(*chunk, fixed_rows=int(fixed[indices[0]]))
            return tf.nest.map_structure(lambda part: part.numpy()[: len(indices)], outputs)

        pieces = np.split(order, range(size, count, size))
        with python_errors(), ThreadPoolExecutor(threads) as pool:
            chunks = list((pool.map if threads > 1 else map)(run_chunk, pieces))
        return tf.nest.map_structure(
            lambda *parts: tf.constant(np.concatenate(parts)[np.argsort(order)]), *chunks
        )

    return run


def local_engine(learner: Learner, chunk: int | None = None, xla: bool | None = None) -> Engine:
    """The engine for attacks driven from Python. It is cached, and with it its compilations."""
    # A graph holds a learner's plain attributes as constants, so a changed one needs a new graph.
    settings = tuple(
        (name, value)
        for name, value in getattr(learner, "__dict__", {}).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    )
    return _cached_engine(learner, chunk, xla, settings)


@functools.lru_cache(maxsize=16)
def _cached_engine(learner: Learner, chunk: int | None, xla: bool | None, _: Any) -> Engine:
    xla = prefers_xla(learner) if xla is None else xla
    weights = sum(np.prod(weight.shape) for weight in getattr(learner, "weights", []))
    can_cache = isinstance(learner, CachesPrefix) and learner.caches_prefix
    cache_prefix = can_cache and weights >= _WEIGHTS_FOR_PREFIXES
    if chunk is None:
        chunk = 256 if has_gpu() or not xla else 4 if weights >= _WEIGHTS_FOR_SMALL_CHUNKS else 16

    # XLA keeps a chunk's small products on one core, so several chunks run side by side.
    threads = cpu_threads() if xla and is_traceable(learner) and not has_gpu() else 1

    def wrap(step: Step) -> Step:
        if is_traceable(learner):
            step = as_graph(step, xla=xla, any_shape=not xla)
        return _in_chunks(step, chunk, xla, cache_prefix, threads)

    return bind(learner, wrap)
