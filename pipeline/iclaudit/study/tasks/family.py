"""The base class of the built-in task families, whose settings are validated as in a config."""

from typing import Any, ClassVar, Self

import tensorflow as tf

from iclaudit.study.config.components import TaskSettings
from iclaudit.study.tasks.prompts import TaskFamily, prompt_size
from iclaudit.support import plugins
from iclaudit.support.wording import as_call


class BuiltInTaskFamily:
    """The base class of built-in task distributions, which validates and exposes their settings.

    Each setting is an attribute. Assigning one has the same effect as building the family anew with
    that value.

    Args:
        **settings: The `dimension`, the `length`, and the options of the subclass's `kind`.

    Attributes:
        kind: The family's name in a config.
        dimension: The number of features in a row.
        length: The number of labelled rows in a prompt.
        settings: All the validated settings.
    """

    kind: ClassVar[str]
    dimension: int
    length: int

    def __init__(self, **settings: Any) -> None:
        self.settings = TaskSettings.parse({"kind": self.kind, **settings})
        vars(self).update(self._arguments)

    @property
    def _arguments(self) -> dict[str, Any]:
        """The keyword arguments with which the constructor would rebuild this task family."""
        return {name: value for name, value in self.settings.plain().items() if name != "kind"}

    def __repr__(self) -> str:
        return as_call(type(self).__name__, self._arguments)

    def _with(self, **changes: Any) -> Self:
        """Return a new task family of the same class, with some settings changed."""
        return type(self)(**self._arguments | changes)

    def with_length(self, length: int) -> Self:
        """Return a copy of this task family whose prompts have `length` labelled rows."""
        return self._with(length=length)

    def _normal_rows(self, seed: tf.Tensor, count: int) -> tf.Tensor:
        """Draw standard normal features [count, length + 1, dimension] for the rows and query."""
        return tf.random.stateless_normal([count, self.length + 1, self.dimension], seed)

    def __setattr__(self, name: str, value: Any) -> None:
        if "settings" in vars(self) and name in (*self._arguments, *self.settings.option_names):
            vars(self).update(vars(self._with(**{name: value})))
        else:
            super().__setattr__(name, value)


def settings_of(tasks: TaskFamily) -> TaskSettings:
    """Return the settings that describe a task family on a model card.

    For a user's own family, these are only the name of its class and the size of its prompts.
    """
    if isinstance(tasks, BuiltInTaskFamily):
        return getattr(tasks, "held_out_part", tasks.settings)
    length, dimension = prompt_size(tasks)
    size = {"dimension": dimension, "length": length}
    return TaskSettings.parse({"kind": plugins.reference_to(tasks), **size})
