"""Wrappers that trace a learner once for all its callers, and that run it in chunks of prompts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from iclaudit.study.common.graphs import as_graph, cpu_threads, has_gpu, map_in_chunks
from iclaudit.study.learners.base import Learner, is_traceable, prefers_xla
from iclaudit.study.learners.graph_cache import GraphCache, is_built_in
from iclaudit_serving.options import SHIFT_CHUNK

_GPU_CHUNK = 64
Kernel = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], Any]


def _with_gradients(learner: Learner, *prompt: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Return the learner's predictions, and their gradients with respect to x, y and the query."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(prompt)
        prediction = learner(*prompt)
    zero = tf.UnconnectedGradients.ZERO
    gradients = tape.gradient(prediction, prompt, unconnected_gradients=zero)
    return prediction, *map(tf.convert_to_tensor, gradients)


@dataclasses.dataclass(frozen=True)
class TracedLearner:
    """A learner traced as two TensorFlow functions, one without and one with input gradients.

    Each takes x [B, n, d], y [B, n] and query [B, d]. The learner is traced once, however many
    graphs call these functions.

    Attributes:
        predict: Gives the predictions [B].
        with_gradients: Gives the predictions, and then their gradients by x, y and the query.
    """

    predict: Kernel
    with_gradients: Kernel

    @classmethod
    def of(cls, learner: Learner, graph: Callable[[Kernel], Kernel] = as_graph) -> "TracedLearner":
        """Make a `learner`'s prediction and gradient functions, wrapping each with `graph`."""
        return cls(
            graph(lambda x, y, query: learner(x, y, query)),
            graph(functools.partial(_with_gradients, learner)),
        )


@dataclasses.dataclass(frozen=True)
class ChunkedLearner:
    """A learner that accepts any batch size, and computes a few prompts at a time in a graph loop.

    Its memory therefore does not grow with the batch, and XLA compiles it for one shape only.

    Attributes:
        traced: The functions that compute one chunk.
        size: The number of prompts in a chunk.
        threads: How many chunks may run in parallel.
    """

    traced: TracedLearner
    size: int = SHIFT_CHUNK
    threads: int = 1

    def _in_chunks(self, kernel: Kernel, output_types: Any, *prompt: tf.Tensor) -> Any:
        return map_in_chunks(kernel, prompt, self.size, output_types, self.threads)

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return the predictions [B] for a batch of prompts, computed one chunk at a time."""
        prediction = self._in_chunks(self.traced.predict, tf.float32, x, y, query)
        return tf.ensure_shape(prediction, x.shape[:1])

    def expecting_gradients(self) -> Learner:
        """Return an equivalent learner that can be differentiated once, by its inputs only."""

        def linearised(*prompt: tf.Tensor) -> tf.Tensor:
            fixed = [tf.stop_gradient(part) for part in prompt]
            types = (tf.float32,) * 4
            prediction, *slopes = self._in_chunks(self.traced.with_gradients, types, *fixed)
            # Each added term has the value 0, and the gradient that was computed in the chunks.
            for part, value, slope in zip(prompt, fixed, slopes, strict=True):
                prediction += tf.reduce_sum(slope * (part - value), range(1, part.shape.rank))
            return tf.ensure_shape(prediction, prompt[0].shape[:1])

        return linearised


def compiled_in_chunks(learner: Learner) -> Learner:
    """Return the learner compiled with XLA and run in chunks, for use inside other graphs.

    A learner that cannot be traced, or gains nothing from XLA, is returned unchanged.
    """
    if not (prefers_xla(learner) and is_traceable(learner)):
        return learner
    traced = TracedLearner.of(learner, functools.partial(as_graph, xla=True))
    return (
        ChunkedLearner(traced, _GPU_CHUNK)
        if has_gpu()
        else ChunkedLearner(traced, threads=cpu_threads())
    )


_scoring_graphs: GraphCache[Learner] = GraphCache(size=4)


def for_scoring(learner: Learner) -> Learner:
    """Return a built-in transformer as one cached graph for every batch size and prompt length.

    Called eagerly, a transformer spends most of its time in Python. Any other learner is returned
    unchanged.
    """
    if not (prefers_xla(learner) and is_built_in(learner)):
        return learner

    def graph() -> Any:
        features = getattr(learner, "dimension", None)
        shapes = [None, None, features], [None, None], [None, features]
        specs = [tf.TensorSpec(shape) for shape in shapes]
        return tf.function(lambda *prompt: learner(*prompt), specs, autograph=False)

    return _scoring_graphs.get(learner, None, graph)
