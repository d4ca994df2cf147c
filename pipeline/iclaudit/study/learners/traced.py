"""A learner that is traced once however many graphs call it, and one that runs in chunks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from iclaudit.study.common.graphs import as_graph, cpu_threads, has_gpu, map_in_chunks
from iclaudit.study.learners.base import Learner, is_traceable, prefers_xla
from iclaudit.study.learners.reuse import GraphCache, is_built_in
from iclaudit_serving.options import SHIFT_CHUNK

_GPU_CHUNK = 64
Kernel = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], Any]


def _with_gradients(learner: Learner, *prompt: tf.Tensor) -> tuple[tf.Tensor, ...]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(prompt)
        prediction = learner(*prompt)
    zero = tf.UnconnectedGradients.ZERO
    gradients = tape.gradient(prediction, prompt, unconnected_gradients=zero)
    return prediction, *map(tf.convert_to_tensor, gradients)


@dataclasses.dataclass(frozen=True)
class Traced:
    """A learner's two graphs. Each takes x [B, n, d], y [B, n] and query [B, d].

    Attributes:
        predict: Gives the predictions.
        with_gradients: Gives them, and then their gradients by x, y and the query.
    """

    predict: Kernel
    with_gradients: Kernel

    @classmethod
    def of(cls, learner: Learner, graph: Callable[[Kernel], Kernel] = as_graph) -> "Traced":
        """Makes both functions of the `learner`, each wrapped by `graph`."""
        return cls(
            graph(lambda x, y, query: learner(x, y, query)),
            graph(functools.partial(_with_gradients, learner)),
        )


@dataclasses.dataclass(frozen=True)
class InChunks:
    """A learner that takes any batch, and computes a few prompts at a time in a graph's loop.

    So its memory does not grow with the batch, and XLA compiles it for one shape only.

    Attributes:
        size: The prompts in a chunk.
        threads: How many chunks may run side by side.
    """

    traced: Traced
    size: int = SHIFT_CHUNK
    threads: int = 1

    def _in_chunks(self, kernel: Kernel, output_types: Any, *prompt: tf.Tensor) -> Any:
        return map_in_chunks(kernel, prompt, self.size, output_types, self.threads)

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        prediction = self._in_chunks(self.traced.predict, tf.float32, x, y, query)
        return tf.ensure_shape(prediction, x.shape[:1])

    def expecting_gradients(self) -> Learner:
        """Returns the form that can be differentiated, once, by its inputs."""

        def linearised(*prompt: tf.Tensor) -> tf.Tensor:
            fixed = [tf.stop_gradient(part) for part in prompt]
            types = (tf.float32,) * 4
            prediction, *slopes = self._in_chunks(self.traced.with_gradients, types, *fixed)
            # Each term is 0, and has the gradient that was computed in the chunks.
            for part, value, slope in zip(prompt, fixed, slopes, strict=True):
                prediction += tf.reduce_sum(slope * (part - value), range(1, part.shape.rank))
            return tf.ensure_shape(prediction, prompt[0].shape[:1])

        return linearised


def compiled_in_chunks(learner: Learner) -> Learner:
    """Returns the learner compiled for use inside graphs, or itself if compiling does not pay."""
    if not (prefers_xla(learner) and is_traceable(learner)):
        return learner
    traced = Traced.of(learner, functools.partial(as_graph, xla=True))
    return InChunks(traced, _GPU_CHUNK) if has_gpu() else InChunks(traced, threads=cpu_threads())


_scoring_graphs: GraphCache[Learner] = GraphCache(size=4)


def for_scoring(learner: Learner) -> Learner:
    """Returns one of our transformers as one graph for every batch and length, and others as is.

    Called eagerly, a transformer spends most of its time in Python.
    """
    if not (prefers_xla(learner) and is_built_in(learner)):
        return learner

    def graph() -> Any:
        features = getattr(learner, "dimension", None)
        shapes = [None, None, features], [None, None], [None, features]
        specs = [tf.TensorSpec(shape) for shape in shapes]
        return tf.function(lambda *prompt: learner(*prompt), specs, autograph=False)

    return _scoring_graphs.get(learner, None, graph)
