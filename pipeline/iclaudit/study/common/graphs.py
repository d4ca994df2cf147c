"""Helpers for TensorFlow graphs: tracing, cached XLA compilation, loops and calls into Python."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import joblib
import tensorflow as tf

from iclaudit.study.common import xla_cache
from iclaudit.study.common.content_names import NAME_PREFIX, name_by_content
from iclaudit.support.quiet import without_garbage_collection

State = TypeVar("State", bound=tuple[Any, ...])

# Our kernels are many and small. With these flags, a CPU compiles them in under half the time, and
# runs them no slower.
_CPU_XLA_FLAGS = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters,"
    "xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_prefer_vector_width=512"
)

# `call_python` keeps here the exceptions that a graph wraps, for `python_errors` to raise.
_raised_in_graphs: list[Exception] = []
_xla_cache = xla_cache.start()


def has_gpu() -> bool:
    """Return whether TensorFlow sees a GPU."""
    return bool(tf.config.list_physical_devices("GPU"))


def cpu_threads() -> int:
    """Return TensorFlow's number of intra-op threads, which is one for each core by default."""
    configured = tf.config.threading.get_intra_op_parallelism_threads()
    return int(configured or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or joblib.cpu_count())


def _tf_function(function: Callable[..., Any], **options: bool) -> Any:
    """Wrap `function` in a `tf.function` without AutoGraph and without retracing warnings."""
    # TensorFlow counts traces for each code object, and would warn when the same code is traced
    # once for each learner. A partial has no code object of its own, so it is counted separately.
    return tf.function(functools.partial(function), autograph=False, **options)


@without_garbage_collection()
def _call_by_content(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Add an XLA-compiled call of `function` to the graph being traced, under a stable name.

    The function is traced, renamed after a hash of its content and imported again, so that XLA's
    caches recognise it in any process. Cached compilations of it are staged for TensorFlow to read.

    Returns:
        The symbolic outputs of `function(*arguments, **named)`.
    """
    leaves = tf.nest.flatten((arguments, named))
    tensors = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]

    def of_tensors(*given: tf.Tensor) -> Any:
        remaining = iter(given)
        filled = [next(remaining) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]
        own_arguments, own_named = tf.nest.pack_sequence_as((arguments, named), filled)
        return function(*own_arguments, **own_named)

    compiled = _tf_function(of_tensors, jit_compile=True)
    caller = _tf_function(lambda *given: compiled(*given)).get_concrete_function(*tensors)
    graph = caller.graph.as_graph_def()
    for name in name_by_content(graph):
        if _xla_cache:
            _xla_cache.stage(name)

    def imported(*inputs: tf.Tensor) -> Any:
        by_name = {own.name: given for own, given in zip(caller.inputs, inputs, strict=True)}
        return tf.graph_util.import_graph_def(graph, by_name, [own.name for own in caller.outputs])

    specs = [tf.TensorSpec(own.shape, own.dtype) for own in caller.inputs]
    # Unlike `tf.function`, this makes the functions of an imported graph known to the runtime.
    renamed = tf.compat.v1.wrap_function(imported, specs)
    outputs = renamed(*tensors, *caller.captured_inputs)
    return tf.nest.pack_sequence_as(caller.structured_outputs, outputs)


@contextlib.contextmanager
def keeping_compilations(owner: str | None = None) -> Iterator[None]:
    """Store in the user's disk cache the native code that XLA compiles within the block.

    Args:
        owner: For graphs that were not traced here, such as a SavedModel's, a hash of the file that
            they come from. Their compilations are stored under it, and loaded when the block
            starts.
    """
    if owner and not has_gpu():
        os.environ.setdefault("XLA_FLAGS", _CPU_XLA_FLAGS)
    name = f"{NAME_PREFIX}{owner:.32}" if owner else None
    if _xla_cache and name:
        _xla_cache.stage(name)
    try:
        yield
    finally:
        if _xla_cache:
            _xla_cache.collect(name)


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Turn off Grappler, TensorFlow's graph optimiser, in the whole process for the block."""
    was_off = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": was_off})


def _compiled_for_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled by XLA for the CPU, reusing compilations in memory or on disk."""
    os.environ.setdefault("XLA_FLAGS", _CPU_XLA_FLAGS)
    graph = _tf_function(functools.partial(_call_by_content, function))

    def call(*arguments: Any, **named: Any) -> Any:
        if not tf.executing_eagerly():  # Nothing is compiled until the enclosing graph runs.
            return graph(*arguments, **named)
        with keeping_compilations():
            return graph(*arguments, **named)

    return call


def as_graph(
    function: Callable[..., Any], *, xla: bool = False, any_shape: bool = False
) -> Callable[..., Any]:
    """Return `function` wrapped in a `tf.function` without AutoGraph.

    Args:
        function: A function that takes and returns nested structures of tensors.
        xla: Whether to compile it with XLA. Its calls can then not be differentiated.
        any_shape: Whether inputs of different sizes share a trace (`reduce_retracing`). This has no
            effect on a function that is compiled for the CPU.
    """
    if xla and not has_gpu():
        return _compiled_for_the_cpu(function)
    traced: Callable[..., Any] = _tf_function(function, jit_compile=xla, reduce_retracing=any_shape)
    return traced


def call_python(
    function: Callable[..., Sequence[Any]], inputs: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Call a NumPy function on tensors, either eagerly or from inside a graph.

    Args:
        function: A function from NumPy arrays to a sequence of NumPy arrays.
        inputs: The tensors to pass to it.
        like: For each output, a tensor with the dtype and shape that the output has.

    Returns:
        The function's outputs, as tensors.
    """
    if tf.executing_eagerly():
        return [tf.constant(output) for output in function(*(part.numpy() for part in inputs))]

    def recording_errors(*arrays: Any) -> Sequence[Any]:
        try:
            return function(*arrays)
        except Exception as error:
            _raised_in_graphs.append(error)
            raise

    outputs = tf.nest.flatten(
        tf.numpy_function(recording_errors, inputs, [part.dtype for part in like])
    )
    return [tf.ensure_shape(out, part.shape) for out, part in zip(outputs, like, strict=True)]


@contextlib.contextmanager
def python_errors() -> Iterator[None]:
    """Re-raise the original exception when a `call_python` function fails within the block.

    A graph would otherwise replace that exception with a `tf.errors.OpError`.
    """
    _raised_in_graphs.clear()
    try:
        yield
    except tf.errors.OpError:
        if _raised_in_graphs:
            error = _raised_in_graphs.pop()
            raise error from error.__cause__
        raise


def map_in_chunks(
    function: Callable[..., Any],
    inputs: Sequence[tf.Tensor],
    size: tf.Tensor | int,
    output_types: Any,
    threads: int = 1,
) -> Any:
    """Apply a batched function to `size` prompts at a time, in a graph loop, and join the outputs.

    Args:
        function: A function that takes one chunk of each input. The last chunk is padded with
            prompts from the start of the batch.
        inputs: Tensors of shape [prompts, ...].
        size: The number of prompts in a chunk.
        output_types: The dtype of each tensor that the function returns, in the same structure.
        threads: How many chunks may run in parallel.

    Returns:
        The function's outputs for all prompts, each of shape [prompts, ...].
    """
    count = tf.shape(inputs[0])[0]
    padded = tf.range(-(-count // size) * size) % count
    chunks = tf.map_fn(
        lambda indices: function(*(tf.gather(part, indices) for part in inputs)),
        tf.reshape(padded, [-1, size]),
        fn_output_signature=output_types,
        parallel_iterations=threads,
    )

    def joined(part: tf.Tensor) -> tf.Tensor:
        return tf.reshape(part, tf.concat([[-1], tf.shape(part)[2:]], 0))[:count]

    return tf.nest.map_structure(joined, chunks)


def loop(condition: Callable[..., tf.Tensor], body: Callable[..., State], state: State) -> State:
    """Run a while loop, eagerly or in a graph, in which each tensor keeps its initial static shape.

    Args:
        condition: A function of the unpacked state that says whether to go on.
        body: A function from the unpacked state to the next state.
        state: The initial state, a tuple of tensors or of structures of tensors.

    Returns:
        The final state.
    """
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
