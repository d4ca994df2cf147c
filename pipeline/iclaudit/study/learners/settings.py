"""Base classes that let a program assign a learner's settings, as in `ridge.penalty = 100`.

The value is validated as in a config, and the learner's model card is updated. Graphs read such
settings from variables, as they read weights, so no graph that was traced earlier can go stale.
"""

import copy
from typing import Any, ClassVar, Self

import tensorflow as tf
from typing_extensions import override

from iclaudit.study.config.card import attached_card
from iclaudit.study.config.components import LearnerSettings
from iclaudit.study.learners.cards import card_of, set_card
from iclaudit.support.errors import InputError
from iclaudit.support.wording import as_call, plural


class ModelCardMixin:
    """A mixin for built-in learners that updates the model card when a setting is assigned.

    Attributes:
        adjustable: The names of the settings that may change once the learner is built. Changing
            any other setting raises an `InputError`.
    """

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
            set_card(learner, card_of(learner))  # This brings the card's hash up to date.
        self._store_attribute(name, value)

    def _store_attribute(self, name: str, value: Any) -> None:
        """Set an attribute that has passed validation. Subclasses override this to react to it."""
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        """Return the learner's settings, the size of its prompts and its steps of training."""
        name = type(self).__name__
        card = attached_card(self)
        if card is None:
            return f"<{name}>"
        steps = card.training_steps
        if not getattr(self, "weights", None):
            training = ""
        elif steps:
            training = f", trained for {plural(steps, 'step')}"
        else:
            training = ", not trained"
        return (
            f"<{as_call(name, card.architecture.options)} for "
            f"{plural(card.task.length, 'row')} of {plural(card.task.dimension, 'feature')}"
            f"{training}>"
        )


class ClassicalLearner(ModelCardMixin):
    """The base class of learners without trained weights, such as ridge, which fit each prompt.

    Each adjustable setting is mirrored in a `tf.Variable`, so that traced graphs see later changes.
    """

    def setting_tensor(self, name: str, dtype: tf.DType = tf.float64) -> tf.Tensor:
        """Return the adjustable setting `name` as a tensor of `dtype`, read when the graph runs."""
        return tf.cast(tf.convert_to_tensor(vars(self)[f"_{name}"], tf.float64), dtype)

    @override
    def _store_attribute(self, name: str, value: Any) -> None:
        super()._store_attribute(name, value)
        if name not in self.adjustable:
            return
        stored = vars(self).get(f"_{name}")
        if isinstance(stored, tf.Variable):
            stored.assign(float(value))
        elif tf.executing_eagerly():
            vars(self)[f"_{name}"] = tf.Variable(float(value), trainable=False, dtype=tf.float64)
        else:  # A learner that is made inside a graph does not outlive it, so a constant will do.
            vars(self)[f"_{name}"] = float(value)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # Two learners must not share a variable.
