"""Thin wrappers that hold this project's conventions for TensorFlow graphs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import joblib
import tensorflow as tf

State = TypeVar("State", bound=tuple[Any, ...])

# Our kernels are many and small. With these, a CPU compiles them in under half the time, and runs
# them no slower.
_CPU_XLA_FLAGS = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters,"
    "xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_prefer_vector_width=512"
)

_raised_in_graphs: list[Exception] = []


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def cpu_threads() -> int:
    """How many threads TensorFlow was told that it may use; by default, one for each core."""
    told = tf.config.threading.get_intra_op_parallelism_threads()
    return int(told or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or joblib.cpu_count())


def as_graph(
    function: Callable[..., Any], *, xla: bool = False, any_shape: bool = False
) -> Callable[..., Any]:
    """`tf.function` without AutoGraph. With `any_shape`, sizes that vary share a trace."""
    if xla and not has_gpu():
        os.environ.setdefault("XLA_FLAGS", _CPU_XLA_FLAGS)
    # TensorFlow counts traces for each code object, and would warn of the one for each learner.
    # A partial has none of its own.
    traced: Callable[..., Any] = tf.function(
        functools.partial(function), jit_compile=xla, autograph=False, reduce_retracing=any_shape
    )
    return traced


def call_python(
    function: Callable[..., Sequence[Any]], inputs: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Calls a function of NumPy arrays, in a graph too. Its outputs are shaped `like` these."""
    if tf.executing_eagerly():
        return [tf.constant(output) for output in function(*(part.numpy() for part in inputs))]

    def remembering(*arrays: Any) -> Sequence[Any]:
        try:
            return function(*arrays)
        except Exception as error:
            _raised_in_graphs.append(error)
            raise

    outputs = tf.nest.flatten(tf.numpy_function(remembering, inputs, [part.dtype for part in like]))
    return [tf.ensure_shape(out, part.shape) for out, part in zip(outputs, like, strict=True)]


@contextlib.contextmanager
def python_errors() -> Iterator[None]:
    """Raises an error of `call_python` as itself, where a graph would wrap it in its own."""
    _raised_in_graphs.clear()
    try:
        yield
    except tf.errors.OpError:
        if _raised_in_graphs:
            error = _raised_in_graphs.pop()
            raise error from error.__cause__
        raise


def loop(condition: Callable[..., tf.Tensor], body: Callable[..., State], state: State) -> State:
    """A while loop, eager or in a graph, in which each part of the state keeps its first shape."""
    if tf.executing_eagerly():
        while condition(*state):
            state = body(*state)
        return state
    shapes = [part.shape for part in tf.nest.flatten(state)]

    def keep_shapes(*current: Any) -> Any:
        following = body(*current)
        for part, shape in zip(tf.nest.flatten(following), shapes, strict=True):
            part.set_shape(shape)
        return following

    final: State = tf.while_loop(condition, keep_shapes, state, parallel_iterations=1)
    return final
