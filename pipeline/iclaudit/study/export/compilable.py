"""Markers for the functions of an export that a server may compile with XLA.

TF Serving refuses a function that must be compiled, unless a flag allows it. So by default an
export only gives such functions a special name, by which `iclaudit_serving.rewriting` finds them.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from iclaudit.study.attacks.engine import Step, take
from iclaudit.study.attacks.problem import Problem
from iclaudit_serving.rewriting import FUNCTION_NAME, SWITCH_NAME


def compilable(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """Wrap `function` in a `tf.function` that a server may compile with XLA, or must if `xla`."""

    def marked(*arguments: Any) -> Any:
        return function(*arguments)

    # TensorFlow names the graph function after the Python one.
    marked.__name__ = FUNCTION_NAME
    # False would forbid compilation, whereas None leaves it open.
    jit_compile = True if xla else None
    graph: Callable[..., Any] = tf.function(marked, jit_compile=jit_compile, autograph=False)
    return graph


def one_prompt_at_a_time(step: Any, length: int, xla: bool) -> Step:
    """Wrap an attack's step so that XLA need compile it for one shape only: a single prompt.

    Where the server compiles, prompts of `length` rows go through the compiled step one by one.
    Other lengths, and a server without XLA, run the whole batch through the plain graph. So no
    request can cause a new compilation, which takes seconds and is never freed.

    Args:
        step: A `tf.function` of a `Problem`, and then of scalars and per-prompt tensors.
        length: The number of rows to compile for.
        xla: Whether the server must compile the step. Otherwise it may choose to.
    """
    compiled = compilable(step, xla)

    def run(problem: Problem, *arguments: Any) -> Any:
        batch_outputs = step.get_concrete_function(problem, *arguments).structured_outputs

        def answer_one(index: tf.Tensor) -> Any:
            alone = take((problem, *arguments), tf.range(index, index + 1))
            return tf.nest.map_structure(lambda part: part[0], compiled(*alone))

        def one_by_one() -> Any:
            types = tf.nest.map_structure(lambda part: part.dtype, batch_outputs)
            indices = tf.range(tf.shape(problem.cells)[0])
            return tf.map_fn(answer_one, indices, parallel_iterations=1, fn_output_signature=types)

        # A server that compiles the marked functions finds this constant by name, and sets it.
        is_compiled = tf.constant(xla, name=SWITCH_NAME) & (tf.shape(problem.cells)[1] == length)
        outputs = tf.cond(is_compiled, one_by_one, lambda: step(problem, *arguments))
        return tf.nest.map_structure(
            lambda part, like: tf.ensure_shape(part, like.shape), outputs, batch_outputs
        )

    return run
