"""Conversion of any model that a user gives into a learner of batches `(x, y, query)`."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from iclaudit.study.common.graphs import as_graph
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.learners import storage
from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.forward_only import ForwardOnly, per_prompt_learner
from iclaudit.study.learners.graph_cache import is_built_in
from iclaudit.study.learners.keras_adapter import KerasLearner
from iclaudit.study.zoo import model_folder
from iclaudit.support import plugins
from iclaudit.support.errors import InputError
from iclaudit.support.table_models import model_name


def is_torch_module(model: Any) -> bool:
    """Return whether `model` is a `torch.nn.Module`, without importing PyTorch.

    If PyTorch has not been imported, it cannot have made the model.
    """
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def as_learner(model: Any, shape: Sequence[int] | None = None) -> Learner:
    """Wrap any supported model as a learner, a callable from `(x, y, query)` to predictions.

    Keras and PyTorch models keep their gradients.

    Args:
        model: A Keras model or layer, a PyTorch module, an estimator with `fit` and `predict`, a
            function, or a name: "ols", "ridge", a model folder, "zoo:NAME", "module:factory" or a
            model server's address.
        shape: The prompts' (rows, features). If given, a function that does not accept a batch of
            tensors is tried as a NumPy function `(x, y, queries)` of one table, as an audit calls
            it.

    Raises:
        InputError: If the model cannot be found, or cannot be called in any supported way.
    """
    if isinstance(model, str | os.PathLike):
        model = _resolve_name(os.fspath(model))
    if is_torch_module(model):
        from iclaudit.study.learners.torch import TorchLearner

        return TorchLearner(model)
    if isinstance(model, keras.Layer):
        return model if is_built_in(model) else KerasLearner(model)
    if not callable(model) or (hasattr(model, "fit") and not isinstance(model, KerasLearner)):
        return per_prompt_learner(model)
    is_function = inspect.isroutine(model) or isinstance(model, functools.partial)
    if shape and is_function and not hasattr(model, "forward_only"):
        return _function_as_learner(model, *shape)
    learner: Learner = model
    return learner


def _resolve_name(name: str) -> Any:
    """Return the model that a string names: a baseline, a folder, a server or a Python object."""
    if name.lower() in ("ols", "ridge"):
        return _classical_learner(name.lower())
    if model_folder(name).is_dir():
        return storage.load(name)
    address = plugins.ADDRESS.fullmatch(name)
    if address:
        from iclaudit_serving import Client

        return ForwardOnly(Client(address["server"], address["name"]).predict)
    return plugins.resolve_model(name)


@functools.cache
def _classical_learner(kind: str) -> Learner:
    """Return the "ols" or "ridge" learner with default settings, which fits prompts of any size.

    The result is cached, so that repeated calls share its traced graphs.
    """
    return storage.build(LearnerSettings.parse(kind), TaskSettings.parse({}))


def _function_as_learner(function: Callable[..., Any], rows: int, features: int) -> Learner:
    """Return a user's function as a learner, after a trial call shows which inputs it accepts.

    Args:
        function: Returned unchanged if it can be traced on a batch of tensors `(x, y, query)`.
            Otherwise it is wrapped as a NumPy function `(x, y, queries)` of one table.
        rows: The number of rows in the trial prompts.
        features: The number of features in the trial prompts.

    Raises:
        InputError: If the function fails on both kinds of input.
    """
    x = np.random.default_rng(0).normal(size=(2, rows, features)).astype(np.float32)
    prompt = x, x.sum(axis=2), x[:, 0]
    try:
        as_graph(function)(*prompt)
    except Exception as error:
        learner = per_prompt_learner(function)
        try:
            learner(*prompt)
        except InputError as other:
            raise InputError(
                f"The model {model_name(function)} takes neither a batch of tensors "
                f"({type(error).__name__}: {error!s:.200}) nor one table ({other}). Wrap a NumPy "
                "function of a batch in iclaudit.ForwardOnly."
            ) from error
        return learner
    return function


def build_learner(architecture: LearnerSettings, task: TaskSettings, seed: int) -> Learner:
    """Build the untrained learner that a config describes, whether built in or a user's plug-in.

    Args:
        architecture: The learner's kind and options. A plug-in's factory may return any model that
            `as_learner` accepts.
        task: The task settings, which give the number of features and rows.
        seed: The seed of the initial weights.
    """
    if not architecture.is_plugin:
        return storage.build(architecture, task, seed)

    def factory() -> Learner:
        def make() -> Any:
            return architecture.build(dimension=task.dimension, length=task.length)

        plugins.resolve(architecture.kind)  # Importing the plug-in may be what imports PyTorch.
        if "torch" not in sys.modules:
            model = make()
            if not is_torch_module(model):
                return as_learner(model, (task.length, task.dimension))
        # Each job builds a PyTorch module anew, so its random weights must follow the seed. A
        # factory that imports PyTorch only when it is called is therefore called a second time.
        torch = sys.modules["torch"]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return as_learner(make(), (task.length, task.dimension))

    return storage.build(architecture, task, seed, factory)


class Native(NamedTuple):
    """A model in its own framework, with converters between NumPy and that framework's arrays.

    Attributes:
        model: The user's PyTorch module, or the learner itself for any other model.
        from_numpy: Converts a NumPy array to an input of the model.
        to_numpy: Converts one of the framework's arrays to a float32 NumPy array.
        precision: The machine epsilon of the model's dtype, or float32's if that is larger.
    """

    model: Any
    from_numpy: Callable[[NDArray[Any]], Any] = np.array
    to_numpy: Callable[[Any], NDArray[Any]] = functools.partial(np.asarray, dtype=np.float32)
    precision: float = float(np.finfo(np.float32).eps)


def wraps_torch(learner: Learner) -> bool:
    """Return whether the learner is a wrapper around a PyTorch module."""
    return is_torch_module(getattr(learner, "module", None))


@contextlib.contextmanager
def native_form(learner: Any) -> Iterator[Native]:
    """Yield a learner's model in its own framework, so that a user's attack can call it directly.

    A PyTorch module is unwrapped, and is in eval mode within the block. Any other learner is passed
    on as it is.
    """
    native = Native(learner)
    if not wraps_torch(learner):
        yield native
        return
    from iclaudit.study.learners import torch as adapter

    precision = max(
        native.precision, sys.modules["torch"].finfo(learner.reference_tensor().dtype).eps
    )
    with learner.evaluating():
        yield Native(learner.module, learner.from_numpy, adapter.to_numpy, precision)
