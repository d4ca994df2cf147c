"""A cache of learners' traced graphs, and the rule for when a graph may be reused.

A graph freezes whatever Python values the learner read while it was traced. We know what our own
learners read, so their graphs are cached under a key of all those values. A user's code may read
anything, such as a global or a file, so it is traced anew in each call.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import keras

from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.settings import ModelCardMixin

T = TypeVar("T")

_KNOWN_PACKAGES = ("iclaudit.", "keras.")


class _UnknownCodeError(Exception):
    """The signal that a learner holds a layer or a function from outside iclaudit and Keras."""


def _traced_constants(part: Any) -> Hashable:
    """Return a hashable snapshot of the Python values that tracing `part` would make constants.

    Layers, built-in learners and sequences are searched recursively. Other objects are represented
    by their ids.

    Raises:
        _UnknownCodeError: If `part` holds a callable from outside iclaudit and Keras.
    """
    if part is None or isinstance(part, int | float | str):
        return part
    if isinstance(part, list | tuple):
        return tuple(map(_traced_constants, part))
    if not callable(part):
        return id(part)  # A graph reads a variable's value when it runs.
    code = part if inspect.isroutine(part) else type(part)
    if not (code.__module__ or "").startswith(_KNOWN_PACKAGES):
        raise _UnknownCodeError
    if not isinstance(part, keras.Layer | ModelCardMixin):
        return id(part)
    settings = {name: value for name, value in vars(part).items() if not name.startswith("_")}
    settings.pop("card", None)
    # Keras replaces each layer's `build` with a wrapper, which no graph runs.
    return id(part), _traced_constants([each for each in settings.items() if each[0] != "build"])


def _graph_key(learner: Learner) -> Hashable | None:
    """Return a cache key that changes whenever the learner's traced graph would.

    Return None if that cannot be known, because the learner runs a user's code.
    """
    if getattr(learner, "runs_outside_graphs", False):
        return learner
    if not isinstance(learner, ModelCardMixin):
        return None
    try:
        return _traced_constants(learner)
    except _UnknownCodeError:
        return None


def is_built_in(learner: Learner) -> bool:
    """Return whether the learner is one of iclaudit's own, with no user's code put into it."""
    return isinstance(learner, ModelCardMixin) and _graph_key(learner) is not None


class GraphCache(Generic[T]):
    """A least-recently-used cache of objects that hold a learner's traced graphs.

    Nothing is cached for a learner whose graph could depend on a user's code.

    Args:
        size: The most entries to keep.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, tuple[Learner, T]] = {}

    def get(self, learner: Learner, options: Hashable, make: Callable[[], T]) -> T:
        """Return the cached object for a learner and options, or make and cache a new one.

        Args:
            learner: The learner that the object traces. A change to its settings is a cache miss.
            options: Whatever else the object's graphs depend on.
            make: Builds the object. It is called every time for a learner that cannot be cached.
        """
        graph_key = _graph_key(learner)
        if graph_key is None:
            return make()
        key = graph_key, options
        entry = self._entries.pop(key, None)
        if entry is None:
            # The entry holds the learner, so that no other object can take over the ids in its key.
            entry = learner, make()
        self._entries[key] = entry
        for oldest in list(self._entries)[: -self._size]:
            del self._entries[oldest]
        return entry[1]
