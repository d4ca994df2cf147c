"""What happens when a program assigns a learner's setting, as in `ridge.penalty = 100`.

The value is checked as in a config and the card follows it. Graphs read such settings from
variables, as they read weights, so none that was traced earlier can go stale.
"""

import copy
from typing import Any, ClassVar, Self

import tensorflow as tf

from iclaudit.study.config.card import attached_card
from iclaudit.study.config.components import LearnerSettings
from iclaudit.study.learners.cards import card_of, set_card
from iclaudit.support.errors import InputError
from iclaudit.support.wording import as_call, plural


class KeepsCard:
    """Keeps the card true. Only the `adjustable` settings may change once a learner is built."""

    adjustable: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        learner: Any = self
        card = vars(self).get("card")
        if card and not card.architecture.is_plugin and name in card.architecture.option_names:
            architecture = LearnerSettings.parse(card.architecture.plain() | {name: value})
            if name not in self.adjustable and architecture != card.architecture:
                raise InputError(
                    f"{name} is fixed once a learner is built. Make another with make_learner."
                )
            value = architecture.options.get(name, value)
            set_card(learner, card.model_copy(update={"architecture": architecture}))
            set_card(learner, card_of(learner))
        self._apply(name, value)

    def _apply(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        """Gives the settings, the size of the tasks and the length of the training so far."""
        name = type(self).__name__
        if (card := attached_card(self)) is None:
            return f"<{name}>"
        steps = card.training_steps
        trained = f", trained for {plural(steps, 'step')}" if steps else ", not trained"
        return (
            f"<{as_call(name, card.architecture.options)} for "
            f"{plural(card.task.length, 'row')} of {plural(card.task.dimension, 'feature')}"
            f"{trained if getattr(self, 'weights', None) else ''}>"
        )


class Classical(KeepsCard):
    """A learner without weights. Its graph reads the adjustable settings through `live`."""

    def live(self, name: str, dtype: tf.DType = tf.float64) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(vars(self)[f"_{name}"], tf.float64), dtype)

    def _apply(self, name: str, value: Any) -> None:
        super()._apply(name, value)
        if name not in self.adjustable:
            return
        if isinstance(stored := vars(self).get(f"_{name}"), tf.Variable):
            stored.assign(float(value))
        elif tf.executing_eagerly():
            vars(self)[f"_{name}"] = tf.Variable(float(value), trainable=False, dtype=tf.float64)
        else:  # A learner that is made inside a graph lives and dies with it.
            vars(self)[f"_{name}"] = float(value)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # Two learners must not share a variable.
