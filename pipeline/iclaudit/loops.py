"""A while loop that runs both eagerly and in a graph with unknown batch and row counts."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

State = TypeVar("State", bound=tuple[Any, ...])


def loop(condition: Callable[..., tf.Tensor], body: Callable[..., State], state: State) -> State:
    """Like `tf.while_loop`, but each part of the state is held to the shape it started with."""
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
