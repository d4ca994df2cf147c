"""Building, saving and loading of learners.

A model folder holds a JSON model card and, for a Keras model, a file of plain weight arrays.
"""

import contextlib
import functools
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from iclaudit.study.common.versions import versions
from iclaudit.study.config.card import CARD_FILE, Card, attached_card, read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.cards import card_of, model_hash, set_card
from iclaudit.study.learners.keras_adapter import KerasLearner, float32_layers, unwrapped
from iclaudit.study.tasks.family import settings_of
from iclaudit.study.tasks.prompts import TaskFamily
from iclaudit.study.zoo import folder_to_write, model_folder
from iclaudit.support import plugins
from iclaudit.support.errors import InputError

WEIGHTS_FILE = "model.weights.h5"


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and Keras for a block, and then restore Python's and NumPy's state."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def build(
    architecture: LearnerSettings,
    task: TaskSettings,
    seed: int = 0,
    factory: Callable[..., Learner] | None = None,
) -> Learner:
    """Build an untrained learner and attach its model card.

    Args:
        architecture: The learner's kind and options.
        task: The task settings, which give the number of features and rows.
        seed: The seed of the initial weights.
        factory: Called without arguments to make the learner, in place of the one that
            `architecture` names.

    Raises:
        InputError: If a user's factory returns something that is not a learner.
    """
    precision = contextlib.nullcontext() if architecture.is_plugin else float32_layers()
    with seeded(seed), precision:
        if factory is None:
            learner = architecture.build(dimension=task.dimension, length=task.length)
        else:
            learner = factory()
        if not callable(learner):
            raise InputError(f"{architecture.kind} must return a learner of (x, y, query).")
        if architecture.is_plugin:
            _build_and_check(learner, architecture.kind, task)
    _attach_new_card(learner, architecture, task, seed=seed)
    return learner  # type: ignore[no-any-return]


def _attach_new_card(
    learner: Learner, architecture: LearnerSettings, task: TaskSettings, **provenance: Any
) -> None:
    """Attach a new model card to the learner, with `provenance` and the libraries' versions."""
    provenance["versions"] = versions()
    set_card(learner, Card(architecture=architecture, task=task, provenance=provenance))


def check_tasks_fit_card(learner: Learner, tasks: TaskFamily | None) -> None:
    """Refuse `tasks` with another number of features than the `learner`'s model card gives."""
    card = attached_card(learner)
    if tasks is None or card is None:
        return
    dimension = settings_of(tasks).dimension
    if card.task.dimension != dimension:
        raise InputError(
            f"The model was made for tasks of dimension {card.task.dimension}, but tasks= has "
            f"dimension {dimension}. Leave out tasks=, or make a new model for those tasks."
        )


def prepare_user_model(learner: Learner, tasks: TaskFamily | None, seed: int = 0) -> None:
    """Create the weights of a model that the user built, and attach a model card to it.

    Args:
        learner: The user's model. If it has a card already, nothing happens.
        tasks: The task family that gives the size of the prompts. If None, nothing happens.
        seed: The seed of any weights that have not been created yet.
    """
    if tasks is None or attached_card(learner):
        return
    model, task = unwrapped(learner), settings_of(tasks)
    name = plugins.reference_to(model)
    with seeded(seed):
        _build_and_check(model, name, task)
    _attach_new_card(model, LearnerSettings.parse(name), task)


def _build_and_check(learner: Learner, name: str, task: TaskSettings) -> None:
    """Call a learner on two sample prompts, and check that it gives one prediction for each.

    The call also makes a Keras model create its weights.

    Args:
        learner: The learner to call.
        name: What to call the learner in an error message.
        task: The task settings, which give the size of the sample prompts.
    """
    x = tf.random.stateless_normal([2, task.length, task.dimension], [0, 0])
    prompt = x, x[:, :, 0], x[:, 0]
    model = unwrapped(learner)
    if isinstance(model, keras.Layer):
        learner = KerasLearner(model)
        learner.create_weights(*prompt)
    shape = tuple(learner(*prompt).shape)
    if shape != (2,):
        raise InputError(
            f"{name} must give one prediction for each prompt, but gave the shape {shape} for 2 "
            "prompts."
        )


class _LayerHolder(keras.Model):  # type: ignore[misc]
    """A Keras model around a bare layer, which lacks `save_weights` and `load_weights` itself."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__()
        self.layer = layer
        self.built = True


def _keras_model(learner: Learner) -> keras.Model | None:
    """Return a Keras model that saves and loads the learner's weights; None if Keras holds none."""
    model = unwrapped(learner)
    if not (isinstance(model, keras.Layer) and model.weights):
        return None
    return model if isinstance(model, keras.Model) else _LayerHolder(model)


def save(
    learner: Learner, folder: str | os.PathLike[str], *, tasks: TaskFamily | None = None
) -> None:
    """Save a learner's model card and weights to a folder.

    A model that iclaudit saved there is replaced, but no other file is overwritten.

    Args:
        learner: A learner from `make_learner` or `load`, or any Keras model or layer.
        folder: The folder to write to. It is made if it is missing.
        tasks: The tasks that a Keras model of your own is for, if `train` has not seen it.

    Raises:
        InputError: If the learner cannot be saved, or another file is in the way.

    Example:
        save(make_learner("ridge", GaussianTasks()), "models/ridge")
    """
    if not (isinstance(unwrapped(learner), keras.Layer) or attached_card(learner)):
        raise InputError(
            "Only a Keras model or layer, or a learner from make_learner, can be saved."
        )
    check_tasks_fit_card(learner, tasks)
    prepare_user_model(learner, tasks)
    card = card_of(learner)
    path = folder_to_write(folder)
    for file in filter(Path.exists, (path / CARD_FILE, path / WEIGHTS_FILE)):
        try:
            read_card(path)
        except InputError:
            raise InputError(
                f"{file} is in the way, and is not part of a model that iclaudit can read. "
                "Move it, or choose another folder."
            ) from None
    path.mkdir(parents=True, exist_ok=True)
    # The files are staged, so that a full disk cannot spoil a model that is already there.
    with tempfile.TemporaryDirectory(dir=path) as staging:
        model = _keras_model(learner)
        if model:
            model.save_weights(Path(staging, WEIGHTS_FILE))
        else:
            # The model that this one replaces may have had weights.
            (path / WEIGHTS_FILE).unlink(missing_ok=True)
        Path(staging, CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
        for file in Path(staging).iterdir():
            file.replace(path / file.name)


def load(folder: str | os.PathLike[str], factory: Callable[..., Learner] | None = None) -> Learner:
    """Load a learner from a model folder, without running any code that the folder names.

    Args:
        folder: A folder that `save` or a run wrote, or "zoo:NAME" for a model that ships with
            iclaudit.
        factory: For a learner of your own, its class or a function that returns it, ready for its
            weights. It is passed those of the stored options, `dimension` and `length` that its
            signature names.

    Raises:
        InputError: If the folder is missing or damaged, or needs a `factory` and none is given.

    Example:
        load("zoo:gpt2-d20")
    """
    card = read_card(folder)
    if card.architecture.is_plugin and factory is None:
        raise InputError(
            f"{folder} holds a learner built by {card.architecture.kind}, and a model folder may "
            "not run code. If you trust that code, pass it as `factory=`."
        )
    stored = {"dimension": card.task.dimension, "length": card.task.length}
    stored |= card.architecture.options
    make = None
    if factory is not None:
        make = functools.partial(plugins.call, factory, "the factory", {}, **stored)
    return restore(build(card.architecture, card.task, factory=make), model_folder(folder))


def restore(learner: Learner, folder: Path) -> Learner:
    """Load the weights and model card in `folder` into a built `learner`, and return the learner.

    Raises:
        InputError: If the weights cannot be read, do not fit the learner's architecture, or do not
            match the hash on the card.
    """
    card = read_card(folder)
    path = folder / WEIGHTS_FILE
    model = _keras_model(learner)
    if model and (path.exists() or not card.architecture.is_plugin):
        try:
            model.load_weights(path)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise InputError(f"Cannot read the weights in {path}: {error!s:.300}") from error
    has_weights = bool(getattr(learner, "weights", None))
    should_have_weights = card.architecture.is_plugin and path.exists()
    is_checked = has_weights or should_have_weights
    if is_checked and model_hash(learner, card.architecture) != card.model_hash:
        raise InputError(_hash_mismatch_message(folder, card))
    set_card(learner, card)
    return learner


def _hash_mismatch_message(folder: Path, card: Card) -> str:
    """Return the error message for a loaded learner whose weights differ from its card's hash."""
    path = folder / WEIGHTS_FILE
    if not card.architecture.is_plugin:
        return f"{path} is damaged: its weights do not match the card's hash."
    if path.exists():
        return (
            f"The factory's learner does not take the weights in {path}, or they are damaged. "
            "Check that the factory builds the same model that was saved."
        )
    return (
        f"{folder} holds no weights, and the factory gives other weights than the learner had when "
        "it was saved. If its checkpoint has changed, save it or run the study again."
    )
