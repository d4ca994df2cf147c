"""What the built-in task families share: settings that are checked as in a config."""

from typing import Any, ClassVar, Self

import tensorflow as tf

from iclaudit.study.config.components import TaskSettings
from iclaudit.study.tasks.prompts import TaskFamily, prompt_size
from iclaudit.support import plugins
from iclaudit.support.wording import as_call


class Family:
    """Each setting is an attribute. Assigning one is the same as building the family with it."""

    kind: ClassVar[str]
    dimension: int
    length: int

    def __init__(self, **settings: Any) -> None:
        self.settings = TaskSettings.parse({"kind": self.kind, **settings})
        vars(self).update(self._arguments)

    @property
    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.plain().items() if name != "kind"}

    def __repr__(self) -> str:
        return as_call(type(self).__name__, self._arguments)

    def _with(self, **changes: Any) -> Self:
        return type(self)(**self._arguments | changes)

    def with_length(self, length: int) -> Self:
        return self._with(length=length)

    def _normal_rows(self, seed: tf.Tensor, count: int) -> tf.Tensor:
        """Standard normal features for each prompt's rows and its query."""
        return tf.random.stateless_normal([count, self.length + 1, self.dimension], seed)

    def __setattr__(self, name: str, value: Any) -> None:
        if "settings" in vars(self) and name in self._arguments:
            vars(self).update(vars(self._with(**{name: value})))
        else:
            super().__setattr__(name, value)


def settings_of(tasks: TaskFamily) -> TaskSettings:
    """Describes any task family for a card. Of a user's own, that is its name and size."""
    if isinstance(tasks, Family):
        return getattr(tasks, "held_out_part", tasks.settings)
    length, dimension = prompt_size(tasks)
    size = {"dimension": dimension, "length": length}
    return TaskSettings.parse({"kind": plugins.reference_to(tasks), **size})
