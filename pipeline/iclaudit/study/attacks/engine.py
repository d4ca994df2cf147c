"""The steps of an attack, bound to one learner and prepared for where they run.

The searches call a learner only through an `Engine`. From Python, each step is a graph that is fed
in chunks of prompts (`local_engine`). In a SavedModel, the steps are part of one graph (`bind`).
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks.false_task import inverse_gram_products
from iclaudit.study.attacks.gradient_descent import (
    GradientDescentState,
    gradient_descent,
    start_from_zero,
)
from iclaudit.study.attacks.newton import DescentResult, descend, differentiate, zero_non_finite
from iclaudit.study.attacks.probing import ProbeSettings, probe
from iclaudit.study.attacks.problem import (
    Differentiator,
    Nest,
    Problem,
    ScoredEdit,
    Scorer,
    from_cells,
    to_cells,
)
from iclaudit.study.common.graphs import as_graph, cpu_threads, has_gpu, python_errors
from iclaudit.study.learners.base import (
    CachesPrefix,
    Learner,
    for_gradients,
    is_traceable,
    prefers_xla,
)
from iclaudit.study.learners.graph_cache import GraphCache, is_built_in
from iclaudit.study.learners.traced import TracedLearner

Step = Callable[..., Any]
"""One step of an attack: a function of a `Problem` and of further tensors."""

# Each length of cached prefix is a compilation of each step, which only a large model repays.
_WEIGHTS_FOR_PREFIXES = 1_000_000
_PREFIX_LENGTHS = 8

# With XLA on a CPU, a chunk of prompts is small enough for the processor's cache. A learner with
# at least `_WEIGHTS_FOR_TINY_CHUNKS` weights gets the smallest size.
_WEIGHTS_FOR_TINY_CHUNKS = 100_000
_TINY_CHUNK = 2
_SMALL_CHUNK = 16
_LARGEST_CHUNK = 256
_CHUNK_BYTES = 2**31
# What a backward pass keeps for each unit of a transformer's width, and for each pair of rows.
_BYTES_PER_ACTIVATION = 100
_BYTES_PER_PAIR = 1000


@dataclasses.dataclass(frozen=True)
class Engine:
    """The basic steps from which attacks are built, each bound to one learner.

    Each step takes a `Problem`, and then scalars and tensors with one entry for each prompt.

    Attributes:
        learner: The model under attack.
        score: Returns the predictions [B] for edited rows [B, n, d + 1].
        probe: The random search `probing.probe`, without its first argument.
        descend: The trust-region descent `newton.descend`, without its first argument.
        gradient_descent: `gradient_descent.gradient_descent`, without its first argument.
        compiles_ahead: Whether a spare core may compile a step before the step is needed.
    """

    learner: Learner
    score: Callable[[Problem, tf.Tensor], tf.Tensor]
    probe: Callable[..., ScoredEdit]
    descend: Callable[..., DescentResult]
    gradient_descent: Callable[..., GradientDescentState]
    compiles_ahead: bool = False


def scorer(learner: Learner, problem: Problem, fixed_rows: int = 0) -> Scorer:
    """Return a function from edited rows [B, n, d + 1] to the learner's predictions [B].

    Args:
        learner: The model to call.
        problem: Supplies the queries, and the clean values of the fixed rows.
        fixed_rows: How many leading rows no edit will change. A learner that can cache a prefix
            reads those rows only once.
    """
    if fixed_rows and isinstance(learner, CachesPrefix):
        rest = learner.after_prefix(*from_cells(problem.cells[:, :fixed_rows]))
        return lambda cells: rest(*from_cells(cells[:, fixed_rows:]), problem.query)
    return lambda cells: learner(*from_cells(cells), problem.query)


def bind(
    learner: Learner,
    wrap: Callable[[Step], Step] = lambda step: step,
    traced: TracedLearner | None = None,
) -> Engine:
    """Return an `Engine` whose attack steps call the given learner.

    Args:
        learner: The model under attack.
        wrap: A decorator for each step, such as one that turns the step into a graph.
        traced: The learner's own graphs, which spare each step from tracing the learner again.
    """

    def make_scorer(problem: Problem, fixed_rows: int) -> Scorer:
        if traced is None or fixed_rows:
            return scorer(learner, problem, fixed_rows)
        return scorer(traced.predict, problem, fixed_rows)

    def make_differentiator(problem: Problem, fixed_rows: int) -> Differentiator:
        if traced is None or fixed_rows:
            score = scorer(for_gradients(learner), problem, fixed_rows)
            return functools.partial(differentiate, score)

        def with_gradient(cells: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            prediction, by_x, by_y, _ = traced.with_gradients(*from_cells(cells), problem.query)
            return prediction, zero_non_finite(to_cells(by_x, by_y))

        return with_gradient

    def bind_step(step: Step, make_model: Callable[[Problem, int], Any]) -> Step:
        def run(problem: Problem, *arguments: Any, fixed_rows: int = 0) -> Any:
            return step(make_model(problem, fixed_rows), problem, *arguments)

        return wrap(run)

    return Engine(
        learner,
        score=bind_step(lambda score, _, cells: score(cells), make_scorer),
        probe=bind_step(probe, make_scorer),
        descend=bind_step(descend, make_differentiator),
        gradient_descent=bind_step(gradient_descent, make_differentiator),
    )


def take(nest: Nest, indices: tf.Tensor) -> Nest:
    """Gather the `indices` along the batch axis of each tensor in the structure `nest`.

    Scalars are shared by the whole batch, and are returned unchanged.
    """
    taken: Nest = tf.nest.map_structure(
        lambda part: tf.gather(part, indices) if part.shape.rank else part, nest
    )
    return taken


def update_where(mask: tf.Tensor, state: Nest, change: Callable[..., Nest], *inputs: Any) -> Nest:
    """Return `state` with the masked prompts' entries replaced by `change(state, *inputs)`.

    `change` sees only the masked prompts, so the others cost nothing.

    Args:
        mask: Marks the prompts to update, [B].
        state: A structure of tensors, each [B, ...].
        change: Returns the new state of the prompts that it is given.
        *inputs: Further arguments of `change`, as structures of scalars and tensors [B, ...].
    """
    indices = tf.where(mask)

    def scatter(whole: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(whole, indices, part)

    def changed() -> Any:
        return tf.nest.map_structure(scatter, state, change(*take((state, *inputs), indices[:, 0])))

    updated: Nest = tf.cond(tf.reduce_any(mask), changed, lambda: state)
    return updated


def _max_prompts_in_memory(learner: Learner, rows: int, columns: int) -> int:
    """Estimate how many prompts of this size fit the memory limit of one backward pass."""
    activations = getattr(learner, "activations_per_row", None)
    if activations:
        attention = _BYTES_PER_PAIR * rows**2
        per_prompt: int = _BYTES_PER_ACTIVATION * rows * activations + attention
    else:
        per_prompt = _BYTES_PER_ACTIVATION * rows * columns
    return max(_CHUNK_BYTES // per_prompt, 1)


def _in_chunks(
    step: Step, learner: Learner, max_chunk: int, pad: bool, cache_prefix: bool, threads: int
) -> Step:
    """Wrap an attack step so that it takes a batch of any size, and runs on it in chunks.

    Args:
        step: The step to wrap.
        learner: The model under attack, whose memory use may make the chunks smaller.
        max_chunk: The largest number of prompts in one call of the step.
        pad: Whether to pad every chunk to a fixed size, which keeps XLA's compilations few.
        cache_prefix: Whether to group the prompts by how many leading rows cannot be edited, so
            that the learner reads those rows only once in each call.
        threads: How many chunks may run in parallel.
    """

    def run(problem: Problem, *arguments: Any) -> Any:
        inputs = tf.nest.map_structure(np.asarray, (problem, *arguments))
        count, rows, columns = problem.cells.shape
        size = min(max_chunk, _max_prompts_in_memory(learner, rows, columns))
        if pad and count <= _SMALL_CHUNK:
            size = min(size, _SMALL_CHUNK)
        prefix_lengths = np.zeros(count, int)
        if cache_prefix:
            stride = -(-rows // _PREFIX_LENGTHS)
            prefix_lengths = np.argmax(problem.editable_rows, axis=1) // stride * stride
        order = np.argsort(prefix_lengths, kind="stable")

        def run_chunk(indices: Any) -> Any:
            padded = np.resize(indices, size) if pad else indices
            chunk = tf.nest.map_structure(
                lambda part: tf.constant(part[padded] if part.ndim else part), inputs
            )
            # The prompts are sorted, so the first one's prefix is the shortest in the chunk.
            outputs = step(*chunk, fixed_rows=int(prefix_lengths[indices[0]]))
            return tf.nest.map_structure(lambda part: part.numpy()[: len(indices)], outputs)

        pieces = np.split(order, range(size, count, size))
        with python_errors(), ThreadPoolExecutor(threads) as pool:
            if threads > 1:
                chunks = list(pool.map(run_chunk, pieces))
            else:
                chunks = [run_chunk(piece) for piece in pieces]
        return tf.nest.map_structure(
            lambda *parts: tf.constant(np.concatenate(parts)[np.argsort(order)]), *chunks
        )

    return run


_engines: GraphCache[Engine] = GraphCache(size=16)


def local_engine(learner: Learner, chunk: int | None = None, xla: bool | None = None) -> Engine:
    """Return an engine for attacking a learner from Python, reusing a cached one where possible.

    Only the engines of built-in learners are cached, which saves tracing and compiling them again.

    Args:
        learner: The model under attack.
        chunk: The most prompts in one call. The default suits the learner and the device.
        xla: Whether to compile the steps. By default the learner decides.
    """
    return _engines.get(learner, (chunk, xla), lambda: new_engine(learner, chunk, xla))


def new_engine(learner: Learner, chunk: int | None = None, xla: bool | None = None) -> Engine:
    """Build an engine for attacking a learner from Python. Each step is traced on its first use.

    Args:
        learner: The model under attack.
        chunk: The most prompts in one call. The default suits the learner and the device.
        xla: Whether to compile the steps. By default the learner decides.
    """
    xla = prefers_xla(learner) if xla is None else xla
    weight_count = sum(np.prod(weight.shape) for weight in getattr(learner, "weights", []))
    can_cache = isinstance(learner, CachesPrefix) and learner.caches_prefix
    cache_prefix = can_cache and weight_count >= _WEIGHTS_FOR_PREFIXES
    xla_on_cpu = xla and not has_gpu()
    if chunk is None:
        if not xla_on_cpu:
            chunk = _LARGEST_CHUNK
        elif weight_count >= _WEIGHTS_FOR_TINY_CHUNKS:
            chunk = _TINY_CHUNK
        else:
            chunk = _SMALL_CHUNK

    # XLA keeps a chunk's small products on one core, so several chunks run side by side.
    threads = cpu_threads() if xla_on_cpu and is_traceable(learner) else 1

    def wrap(step: Step) -> Step:
        if is_traceable(learner):
            step = as_graph(step, xla=xla, any_shape=not xla)
        return _in_chunks(step, learner, chunk, xla, cache_prefix, threads)

    traced = TracedLearner.of(learner) if xla and is_built_in(learner) else None
    engine = bind(learner, wrap, traced)
    compiles_ahead = threads > 1 and is_built_in(learner) and not cache_prefix
    return dataclasses.replace(engine, compiles_ahead=compiles_ahead)


@contextlib.contextmanager
def compiling_ahead(engine: Engine, problem: Problem, *, with_paper: bool) -> Iterator[None]:
    """Compile an attack's later steps in a background thread while the `with` block runs.

    The block meanwhile compiles and runs the descent, which a search needs first. The thread
    compiles a step by calling it on one prompt for zero iterations.

    Args:
        engine: The steps to compile. Nothing happens unless `engine.compiles_ahead` is set.
        problem: Gives the shapes to compile for.
        with_paper: Whether to compile the gradient descent of Anwar et al.'s attack too, after the
            random search.
    """
    if not engine.compiles_ahead:
        yield
        return
    first, no_steps = take(problem, tf.range(1)), tf.constant(0)
    with ThreadPoolExecutor(1) as pool:
        # Only shapes and types matter here, so the target stands in for any float vector.
        settings = ProbeSettings(
            keys=first.key,
            local=first.target,
            false_task=tf.constant(False),
            solved=inverse_gram_products(first),
            heaviness=first.target,
        )
        pool.submit(engine.probe, first, first.clean, settings, no_steps)
        if with_paper:
            start = start_from_zero(first)
            pool.submit(engine.gradient_descent, first, start, first.scale, no_steps)
        try:
            yield
        finally:
            pool.shutdown(cancel_futures=True)
