"""Thin wrappers that hold this project's conventions for TensorFlow graphs."""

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

# Our kernels are many and small. With these, a CPU compiles them in under half the time, and runs
# them no slower.
_CPU_XLA_FLAGS = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters,"
    "xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_prefer_vector_width=512"
)

_raised_in_graphs: list[Exception] = []
_xla_cache = xla_cache.start()


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def cpu_threads() -> int:
    """How many threads TensorFlow was told that it may use; by default, one for each core."""
    told = tf.config.threading.get_intra_op_parallelism_threads()
    return int(told or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or joblib.cpu_count())


def _tf_function(function: Callable[..., Any], **options: bool) -> Any:
    # TensorFlow counts traces for each code object, and would warn of the one for each learner.
    # A partial has none of its own.
    return tf.function(functools.partial(function), autograph=False, **options)


@without_garbage_collection()
def _call_by_content(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Adds a compiled call of `function` to the graph being traced, under its content's name."""
    leaves = tf.nest.flatten((arguments, named))
    tensors = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]

    def of_tensors(*given: tf.Tensor) -> Any:
        following = iter(given)
        filled = [next(following) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]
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
    """Stores in the user's cache what XLA compiles within the block.

    Args:
        owner: For graphs that were not traced here, a hash of the file that they come from.
    """
    if owner and not has_gpu():
        os.environ.setdefault("XLA_FLAGS", _CPU_XLA_FLAGS)
    name = owner and f"{NAME_PREFIX}{owner:.32}"
    if _xla_cache and name:
        _xla_cache.stage(name)
    try:
        yield
    finally:
        if _xla_cache:
            _xla_cache.collect(name)


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Turns off Grappler, TensorFlow's graph optimiser, in the whole process for the block."""
    was_off = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": was_off})


def _compiled_for_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles with XLA, but only what neither this process nor the cache has compiled yet."""
    os.environ.setdefault("XLA_FLAGS", _CPU_XLA_FLAGS)
    graph = _tf_function(functools.partial(_call_by_content, function))

    def call(*arguments: Any, **named: Any) -> Any:
        with keeping_compilations() if tf.executing_eagerly() else contextlib.nullcontext():
            return graph(*arguments, **named)

    return call


def as_graph(
    function: Callable[..., Any], *, xla: bool = False, any_shape: bool = False
) -> Callable[..., Any]:
    """Returns `function` as a `tf.function` without AutoGraph.

    Args:
        function: It takes and returns structures of tensors.
        xla: Whether to compile it. Its calls can then not be differentiated.
        any_shape: Whether sizes that vary share a trace.
    """
    if xla and not has_gpu():
        return _compiled_for_the_cpu(function)
    traced: Callable[..., Any] = _tf_function(function, jit_compile=xla, reduce_retracing=any_shape)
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


def map_in_chunks(
    function: Callable[..., Any],
    inputs: Sequence[tf.Tensor],
    size: tf.Tensor | int,
    output_types: Any,
    threads: int = 1,
) -> Any:
    """Applies a function of a batch to `size` prompts at a time, in a graph's loop.

    Args:
        function: It takes a chunk of each input. The last chunk is filled up with other prompts.
        inputs: Each has one entry for each prompt.
        size: The prompts in a chunk.
        output_types: The type of each tensor that the function returns.
        threads: How many chunks may run side by side.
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
