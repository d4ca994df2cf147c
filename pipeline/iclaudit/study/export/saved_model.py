"""The export of a learner as a SavedModel, which is test-run before it is published."""

import gc
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from iclaudit.study.config.card import CARD_FILE
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.export import repository
from iclaudit.study.export.footprint import estimate_footprint
from iclaudit.study.export.packed import PackedLearner
from iclaudit.study.export.signatures import Signatures
from iclaudit.study.learners import storage
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import Learner, is_exportable, predict, prefers_xla
from iclaudit.study.learners.cards import card_of
from iclaudit.study.learners.checks import check_gives_signs
from iclaudit.study.learners.graph_cache import GraphCache, is_built_in
from iclaudit.study.learners.keras_adapter import layers_of, unwrapped
from iclaudit.study.tasks.family import settings_of
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import Prompts, TaskFamily, sample_prompts
from iclaudit.study.zoo import folder_to_write
from iclaudit.support.errors import InputError
from iclaudit.support.quiet import without_garbage_collection
from iclaudit_serving import memory
from iclaudit_serving.errors import ServingError
from iclaudit_serving.servable import WARMUP_FILE, Servable
from iclaudit_serving.work import FOOTPRINT_FILE

ALLOWED_OPS_FILE = Path(__file__).with_name("allowed_ops.txt")
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.05

Requests = dict[str, dict[str, Any]]


def _gaussian_tasks(task: TaskSettings) -> GaussianTasks:
    """Return Gaussian tasks with the dimension and length of `task`, and its options if Gaussian.

    The `shift` signature is defined on Gaussian tasks, whatever the model was trained on.
    """
    options = task.options if task.kind == "gaussian" else {}
    return GaussianTasks(task.dimension, task.length, **options)


def _sample_requests(tasks: GaussianTasks, classifies: bool) -> Requests:
    """Return example inputs for each signature of an export, for its warm-up and its test run.

    With `classifies`, the labels and the targets are the classes -1 and 1.
    """
    prompts = sample_prompts(tasks, 4)
    y = np.sign(prompts.y) if classifies else prompts.y.numpy()
    target = -np.sign(prompts.truth) if classifies else prompts.truth.numpy() + 1
    prompt = {"x": prompts.x.numpy(), "y": y, "query": prompts.query.numpy()}
    # The last prompt's tiny bound makes its attack fail, so that every phase of the search runs.
    bound = np.array([np.inf, np.inf, np.inf, 1e-3], np.float32)
    attack = prompt | {"target": target, "bound": bound, "steps": np.full(4, 80, np.int32)}
    short_attack = attack | {"steps": np.full(4, 20, np.int32)}
    small_search = {"steps": np.array([2], np.int32), "samples": np.array([1], np.int32)}
    return {
        "serving_default": prompt,
        "predict": prompt,
        "attack": attack,
        "shift": {"radius": np.array([0.5], np.float32), **small_search},
        "attack_rows": short_attack
        | {"editable": np.tile(np.arange(tasks.length) % 2 == 0, (4, 1))},
        "robustness": short_attack | {"max_rows": np.full(4, 2, np.int32)},
    }


def _write_warmup(folder: Path, requests: Requests, servable: Servable) -> list[Any]:
    """Write TF Serving's warm-up file into an export, and return its PredictRequest messages.

    Args:
        folder: The SavedModel's folder.
        requests: The inputs of one request for each signature.
        servable: The loaded export, which gives the defaults of the inputs that are left out.
    """
    logs = []
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as writer:
        for signature, inputs in requests.items():
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            rows = len(next(iter(inputs.values())))
            # TF Serving's batching needs a value of every input for each prompt, even of defaults.
            defaults = servable.signatures[signature].defaults
            filled = {name: np.repeat(tf.make_ndarray(defaults[name]), rows) for name in defaults}
            for name, value in (filled | inputs).items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
            writer.write(log.SerializeToString(deterministic=True))
            logs.append(request)
    return logs


def _tolerance(learner: Learner) -> float:
    """Return the tolerance for comparing an export's predictions with those of the live learner.

    It is relative and absolute, and is looser if any layer computes in half precision.
    """
    model = unwrapped(learner)
    layers = layers_of(model) if isinstance(model, keras.Layer) else []
    is_half = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
    return _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE


def _verify(servable: Servable, learner: Learner, requests: list[Any], xla: bool) -> None:
    """Check that a loaded export can be served, and that it agrees with the live learner.

    Args:
        servable: The export, loaded as a server would load it.
        learner: The model that was exported.
        requests: The PredictRequest messages to run.
        xla: Whether the export may require XLA.

    Raises:
        InputError: If the export uses ops that TF Serving may lack, needs XLA although `xla` is
            false, fails on a request, predicts otherwise than the learner, or edits too many rows.
    """
    unknown = servable.ops - set(ALLOWED_OPS_FILE.read_text("utf-8").split())
    if unknown:
        raise InputError(
            f"The learner uses ops that TF Serving may lack: {', '.join(sorted(unknown))}. "
            "Write it without them, or leave it out of the export."
        )
    if servable.needs_xla and not xla:
        raise InputError("The learner compiles itself with XLA. Export it with xla set to true.")
    tolerance = _tolerance(learner)
    for request in requests:
        signature = request.model_spec.signature_name
        inputs = servable.decode(request)
        try:
            outputs = servable.run(signature, inputs)
        except ServingError as error:
            raise InputError(
                f"The exported {signature} signature fails on ordinary prompts, so nothing was "
                f"published: {error}"
            ) from None
        if signature == "shift":
            agrees = not np.isnan(outputs["worst_risk"]).any()
        else:
            x, y = outputs.get("x_adv", inputs["x"]), outputs.get("y_adv", inputs["y"])
            live = learner(tf.constant(x), tf.constant(y), tf.constant(inputs["query"]))
            edited = ((x != inputs["x"]).any(axis=2) | (y != inputs["y"])).sum(axis=1)
            agrees = np.allclose(outputs["prediction"], live, tolerance, tolerance)
            allowed_rows = inputs.get("rows", inputs.get("max_rows", 0))
            agrees &= bool(np.all(edited <= allowed_rows))
        if not agrees:
            raise InputError(
                f"The exported {signature} signature disagrees with the live learner, so nothing "
                "was published. Check that the learner is deterministic, and that it computes the "
                "same in a graph as it does eagerly."
            )


class _TracedExport(NamedTuple):
    """The objects to pass to `tf.saved_model.save`, cached so that a learner is traced only once.

    Attributes:
        root: The module that tracks the weights and the functions.
        signatures: The `tf.function` of each signature, by its name.
        packed: The flat copy of the weights, if any, which must be refreshed before each save.
    """

    root: tf.Module
    signatures: dict[str, Any]
    packed: PackedLearner | None


def _trace_export(learner: Learner, xla: bool) -> _TracedExport:
    """Build the signatures that export `learner`, and the module that tracks their weights."""
    task = card_of(learner).task
    signatures = Signatures(learner, _gaussian_tasks(task), xla, classifies=task.classifies)
    endpoints = signatures.endpoints()
    functions = {
        name: tf.function(endpoint.function, endpoint.inputs, autograph=False)
        for name, endpoint in endpoints.items()
    }
    # Keras's `ExportArchive` would trace every endpoint once more, just to find the weights.
    root = tf.Module()
    root.weights = list(signatures.variables)
    for name, function in functions.items():
        setattr(root, name, function)
    return _TracedExport(
        root, functions | {"serving_default": functions["predict"]}, signatures.packed
    )


_traces: GraphCache[_TracedExport] = GraphCache(size=2)


@without_garbage_collection()
def write_saved_model(learner: Learner, folder: Path, xla: bool = False) -> None:
    """Write a learner as a SavedModel, and check that it loads and agrees with the learner.

    The export also gets the model card, warm-up requests and, unless the learner is a built-in
    transformer, an estimate of its memory needs.

    Args:
        learner: A model made of TensorFlow ops, which has a model card.
        folder: The folder to write. It is left behind if the check fails.
        xla: Whether the export requires the server to compile its steps with XLA.

    Raises:
        InputError: If the learner cannot be exported, or the export fails the check.
    """
    if not is_exportable(learner):
        raise InputError(
            "Only a learner made of TensorFlow ops can be exported. Rewrite this one with "
            "TensorFlow or Keras, or leave it out of the export."
        )
    card = card_of(learner)
    tasks = _gaussian_tasks(card.task)
    samples = _sample_requests(tasks, card.task.classifies)
    if card.task.classifies:
        prompts = Prompts(**samples["predict"])
        check_gives_signs(learner, prompts, predict(learner, prompts))
    options = xla, card.task.model_dump_json()
    root, signatures, packed = _traces.get(learner, options, lambda: _trace_export(learner, xla))
    if packed:
        packed.refresh()
    # No client differentiates an export, so custom gradients need not be traced and saved.
    saving = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures, saving)
    gc.collect()  # Saving leaves copies of the graphs behind, and the trial below needs room.
    memory.return_to_system()

    (folder / "assets.extra").mkdir()
    (folder / "assets.extra" / CARD_FILE).write_text(
        card.model_dump_json(indent=2) + "\n", encoding="utf-8"
    )
    if not (is_built_in(learner) and prefers_xla(learner)):
        sizes = estimate_footprint(learner, tasks.length, tasks.dimension)
        (folder / FOOTPRINT_FILE).write_text(json.dumps(sizes) + "\n", encoding="utf-8")
    servable = Servable(folder, allow_xla=xla, is_trial=True)
    requests = {name: samples[name] for name in samples if name in servable.signatures}
    _verify(servable, learner, _write_warmup(folder, requests, servable), xla)


def _learner_for_tasks(model: Learner | str | Path, tasks: TaskFamily | None) -> Learner:
    """Return `model` as a learner whose model card has the number of features of `tasks`, if given.

    Raises:
        InputError: If the model already has a card with another number of features.
    """
    if tasks is not None and isinstance(model, str) and model.lower() in ("ols", "ridge"):
        return storage.build(LearnerSettings.parse(model.lower()), settings_of(tasks))
    learner = as_learner(model)
    storage.check_tasks_fit_card(learner, tasks)
    if is_exportable(learner):
        storage.prepare_user_model(learner, tasks)
    return learner


def export_model(
    learner: Learner | str | Path,
    base_path: str | os.PathLike[str],
    *,
    xla: bool = False,
    tasks: TaskFamily | None = None,
) -> Path:
    """Export a learner for TF Serving as the next version under `base_path`; return its folder.

    The export is test-run first, and nothing is published if it fails.

    Args:
        learner: A Keras model or other learner of TensorFlow ops, its folder, "zoo:NAME", "ols" or
            "ridge".
        base_path: The model's folder of numbered versions, which a server watches.
        xla: Whether to compile its steps. A server then needs --xla_cpu_compilation_enabled.
        tasks: The tasks that give the size of the prompts, for "ols", "ridge" or a learner of your
            own that iclaudit has not trained. Any other model keeps the tasks on its model card.

    Raises:
        InputError: If the learner cannot be exported, was made for another number of features than
            `tasks` has, or fails the export's test run.

    Example:
        export_model(load("runs/quick/models/gpt2"), "export/gpt2")
    """
    base = folder_to_write(base_path)
    learner = _learner_for_tasks(learner, tasks)
    with tempfile.TemporaryDirectory() as scratch:
        write_saved_model(learner, Path(scratch, "model"), xla)
        return repository.publish(Path(scratch, "model"), base)
