"""Building, saving and loading learners. A model folder holds a card and plain arrays."""

import hashlib
import json
import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from iclaudit.study.common.versions import versions
from iclaudit.study.config.card import CARD_FILE, Card, read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.learners.base import Learner
from iclaudit.study.zoo import folder_to_write, model_folder
from iclaudit.support.errors import InputError

WEIGHTS_FILE = "model.weights.h5"


def build(
    architecture: LearnerSettings,
    task: TaskSettings,
    seed: int = 0,
    factory: Callable[..., Learner] | None = None,
) -> Learner:
    """Builds an untrained learner and attaches its card."""
    callers_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        if factory is None:
            learner = architecture.build(dimension=task.dimension, length=task.length)
        else:
            learner = factory()
        if not callable(learner):
            raise InputError(f"{architecture.kind} must return a learner of (x, y, query).")
        if architecture.is_plugin:
            _first_call(learner, architecture, task)
    finally:
        random.setstate(callers_state[0])
        np.random.set_state(callers_state[1])
    provenance = {"seed": seed, "versions": versions()}
    set_card(learner, Card(architecture=architecture, task=task, provenance=provenance))
    return learner  # type: ignore[no-any-return]


def _first_call(learner: Learner, architecture: LearnerSettings, task: TaskSettings) -> None:
    """Makes a Keras model create its weights, and checks that it keeps to the interface."""
    x = tf.random.stateless_normal([2, task.length, task.dimension], [0, 0])
    shape = tuple(learner(x, x[:, :, 0], x[:, 0]).shape)
    if shape != (2,):
        raise InputError(
            f"{architecture.kind} must give one prediction for each prompt, but gave the shape "
            f"{shape} for 2 prompts."
        )


def set_card(learner: Learner, card: Card) -> None:
    vars(learner)["card"] = card


def card_of(learner: Learner) -> Card:
    card = getattr(learner, "card", None)
    if not isinstance(card, Card):
        raise InputError("This learner has no card. Create it with iclaudit.make_learner.")
    return card.model_copy(update={"model_hash": model_hash(learner, card.architecture)})


def training_phases(learner: Learner) -> list[dict[str, Any]]:
    card = getattr(learner, "card", None)
    return list(card.provenance.get("training", [])) if isinstance(card, Card) else []


def record_training(learner: Learner, settings: dict[str, Any]) -> None:
    """Adds a phase of training to the provenance of a learner that has a card."""
    if isinstance(card := getattr(learner, "card", None), Card):
        phases = [*training_phases(learner), settings]
        provenance = card.provenance | {"training": phases, "versions": versions()}
        set_card(learner, card.of_changed_model(provenance=provenance))


def model_hash(learner: Learner, architecture: LearnerSettings) -> str:
    """Hashes the weights, in an order that does not depend on the code, or else the settings."""
    parts = [np.asarray(weight).tobytes() for weight in getattr(learner, "weights", [])]
    parts = parts or [json.dumps(architecture.plain(), sort_keys=True).encode()]
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(p).digest() for p in parts))).hexdigest()


def save(learner: Learner, folder: str | os.PathLike[str]) -> None:
    """Writes the learner's card and weights, replacing only a model of ours.

    Args:
        learner: One from `make_learner` or `load`.
        folder: Where to write. It is made if it is missing.

    Example:
        save(make_learner("ridge", GaussianTasks()), "models/ridge")
    """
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
    # Staged, so that a full disk cannot spoil a model that is already there.
    with tempfile.TemporaryDirectory(dir=path) as staging:
        if isinstance(learner, keras.Model) and learner.weights:
            learner.save_weights(Path(staging, WEIGHTS_FILE))
        Path(staging, CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
        for file in Path(staging).iterdir():
            file.replace(path / file.name)


def load(folder: str | os.PathLike[str], factory: Callable[..., Learner] | None = None) -> Learner:
    """Reads a model folder. A card never makes code run.

    Args:
        folder: One that `save` or a run wrote, or "zoo:NAME".
        factory: For a learner of your own, a function without arguments that returns it, ready for
            its weights.

    Example:
        load("zoo:gpt2-d20")
    """
    card = read_card(folder)
    if card.architecture.is_plugin and factory is None:
        raise InputError(
            f"{folder} holds a learner built by {card.architecture.kind}, and a model folder may "
            "not run code. If you trust that code, call iclaudit.load(folder, factory=...)."
        )
    return restore(build(card.architecture, card.task, factory=factory), model_folder(folder))


def restore(learner: Learner, folder: Path) -> Learner:
    """Gives a learner of the right architecture the weights and the card in `folder`."""
    card = read_card(folder)
    path = folder / WEIGHTS_FILE
    if isinstance(learner, keras.Model) and learner.weights:
        try:
            learner.load_weights(path)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise InputError(f"Cannot read the weights in {path}: {error!s:.300}") from error
        if model_hash(learner, card.architecture) != card.model_hash:
            raise InputError(f"{path} is damaged: its weights do not match the card's hash.")
    set_card(learner, card)
    return learner
