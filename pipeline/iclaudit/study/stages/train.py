"""The train stage, which builds or loads each model, trains it if asked, and measures its error."""

import math
import shutil
from pathlib import Path
from typing import Any

from iclaudit.study.config.base import MAX_VALUES, NOT_LEARNT
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners import cards, rescaling, storage
from iclaudit.study.learners.as_learner import as_learner, build_learner, wraps_torch
from iclaudit.study.learners.base import Learner, check_fits, predict
from iclaudit.study.learners.checks import check_gives_signs
from iclaudit.study.learners.traced import for_scoring
from iclaudit.study.report import tensorboard
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import jobs
from iclaudit.study.stages.models import skipping_grappler, stored_learner, trained_learner
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, sample_prompts
from iclaudit.study.training import evaluation
from iclaudit.study.training.monitor import Monitor
from iclaudit.study.training.reuse import trainer_for
from iclaudit.study.zoo import model_folder
from iclaudit.support import quiet
from iclaudit.support.errors import InputError

_EVALUATION_PROMPTS = 4096


def _evaluation_prompts(task: TaskSettings, seed: int) -> Prompts:
    """Draw the prompts on which clean error is measured: 4,096, or as many as fit in one batch."""
    fitting = MAX_VALUES // ((task.length + 1) * task.dimension)
    return sample_prompts(task.build(), min(_EVALUATION_PROMPTS, fitting), seed)


def _initial_learner(space: Workspace, job: jobs.Train) -> Learner:
    """Return the learner that a training job starts from, which is loaded or newly built.

    In order of preference, that is an earlier release's result of the same job, the parent model,
    the stored model at the job's `path`, or a new one.
    """

    def stored(folder: Path) -> Learner:
        return stored_learner(folder, job.architecture, shared=False)

    if space.earlier:
        return stored(space.earlier / "models" / job.model)
    if job.parent:
        learner = stored(space.inputs["parent"] / "models" / job.parent)
    elif job.path:
        learner = stored(model_folder(job.path))
    else:
        learner = build_learner(job.architecture, job.task.with_file_hash(), job.seed)
    if job.training and wraps_torch(learner):
        raise InputError(
            "A PyTorch module cannot be trained here. Train it yourself, load its weights in the "
            "factory, and leave out `training`."
        )
    return learner


def _with_rescaling(plain: Learner, job: jobs.Train, prompts: Prompts) -> Learner:
    """Return the learner `plain` with label rescaling added if the job asks for it, or else as is.

    The rescaling is calibrated on prompts of the learner's training task where those can be drawn,
    and otherwise on `prompts`.
    """
    card = cards.card_of(plain)
    if card.architecture == job.architecture:
        return plain
    if card.architecture.is_plugin:
        raise InputError(
            "rescale cannot be added to a trained learner of your own. Leave `rescale` out."
        )
    # The weights expect labels of the size that they were trained on. But a card may not make us
    # run code or read a file, so only a built-in synthetic task is drawn from.
    is_synthetic = not card.task.is_plugin and card.task.kind != "table"
    if is_synthetic and len(cards.training_phases(plain)) <= 1:
        prompts = _evaluation_prompts(card.task, job.prompt_seed)
    learner = storage.build(job.architecture, card.task)
    rescaling.copy_weights_into_rescaled(learner, plain, prompts.y)
    cards.set_card(learner, card.of_changed_model(architecture=job.architecture))
    return learner


def _train(
    space: Workspace, job: jobs.Train, start: Learner, training: TrainingSettings, prompts: Prompts
) -> Learner:
    """Train a learner with checkpoints and TensorBoard logs, and write its loss curve.

    If an earlier release has finished this training, its logs are copied and nothing is trained.

    Args:
        space: The job's workspace.
        job: The job's settings.
        start: The learner to train.
        training: The hyperparameters.
        prompts: The evaluation prompts, on which errors are monitored during training.

    Returns:
        The trained learner.
    """
    if space.earlier:
        # The earlier job's losses still hold, in its table and in its first TensorBoard log. The
        # other tables are written anew.
        shutil.copytree(space.earlier / "results", space.output / "results")
        space.logs.mkdir(parents=True)
        event_files = sorted(space.earlier.glob("tensorboard/train/*/events.*"))
        if event_files:
            shutil.copy(event_files[0], space.logs)
        return start
    trainer = trainer_for(start, job.task.build(), training, job.seed)
    learner = as_learner(trainer.learner)
    monitor = Monitor(learner, prompts, training, space.scratch / "monitor" / "points.json")
    with tensorboard.training_log(space.logs, training) as log:

        def on_step(losses: list[float]) -> None:
            log(losses)
            for point in monitor.points(len(losses), trainer.steps_per_call):
                tensorboard.log_errors(point, monitor.threat)
            space.progress(len(losses) / training.steps)

        trainer.run(space.scratch / "checkpoints", on_step)
    curve = evaluation.loss_curve(trainer.losses)
    space.table("training_curve", [job.identity | point for point in curve])
    return learner


def _checked_prompts(job: jobs.Train | jobs.Score, learner: Learner) -> Prompts:
    """Draw a job's evaluation prompts, and check that `learner` takes prompts of their size."""
    prompts = _evaluation_prompts(job.task, job.prompt_seed)
    check_fits(learner, *prompts.x.shape[1:])
    return prompts


def _clean_error(learner: Learner, prompts: Prompts) -> dict[str, Any]:
    """Return the result columns of a learner's error on unattacked prompts, with its interval.

    For classification, the columns include the accuracy.
    """
    predictions = predict(for_scoring(learner), prompts)
    classes = isinstance(prompts, ClassPrompts)
    if classes:
        check_gives_signs(learner, prompts, predictions)
    row = evaluation.clean_error(predictions, prompts.truth, classes=classes).columns("clean_error")
    if classes:
        row |= evaluation.accuracy(predictions, prompts.truth).columns("clean_accuracy")
    return {**row, "interval": "prompts"}


def _finding(row: dict[str, Any]) -> str:
    """Return the line that is printed about a model's clean error or accuracy when its job ends."""
    error = row["clean_error"]
    text = f"clean error {error:.3f}"
    if "clean_accuracy" in row:
        text = f"accuracy {row['clean_accuracy']:.1%}"
    return text if error < NOT_LEARNT else f"{text}, so it has not learnt"


@skipping_grappler
def run(space: Workspace) -> dict[str, Any]:
    """Run one training job: build or load a model, train it if asked, save it and score it.

    Returns:
        The model's hash and a line of findings, for the job's record.
    """
    quiet.make_gpus_exact()
    job = jobs.Train.parse(space.settings)
    learner = _initial_learner(space, job)
    prompts = _checked_prompts(job, learner)
    learner = _with_rescaling(learner, job, prompts)
    if training := job.training:
        learner = _train(space, job, learner, training, prompts)
    storage.save(learner, space.output / "models" / job.model)
    card = cards.card_of(learner)
    options = card.architecture.options
    adversary = training.adversary if training else None
    row: dict[str, Any] = {
        **job.identity,
        "learner": card.architecture.kind,
        **_clean_error(learner, prompts),
        "dimension": prompts.x.shape[2],
        "length": prompts.x.shape[1],
        **{key: options.get(key) for key in ("layers", "width", "heads", "penalty")},
        "parameters": sum(math.prod(weight.shape) for weight in getattr(learner, "weights", [])),
        "steps": training.steps if training else 0,
        "start_from": job.parent,
        "adversary": adversary.kind if adversary else None,
        "adversary_edits": str(adversary.options.get("edits", "")) if adversary else None,
        "shift_radius": training.shift_radius if training else None,
        "model_hash": card.model_hash,
    }
    by_length = evaluation.error_by_length(learner, prompts)
    space.table("train", [row])
    space.table("context_length", [job.identity | point for point in by_length])
    tensorboard.log_evaluation(space.logs, by_length, space.settings, row["clean_error"])
    return {"model_hash": card.model_hash, "findings": [_finding(row)]}


@skipping_grappler
def run_scoring(space: Workspace) -> dict[str, Any]:
    """Run one job that measures a trained model's error on one task, without any attack.

    Returns:
        A line of findings, for the job's record.
    """
    job = jobs.Score.parse(space.settings)
    learner = trained_learner(space)
    prompts = _checked_prompts(job, learner)
    row = job.identity | _clean_error(learner, prompts)
    space.table("clean_error", [row])
    if not job.is_own_task:
        by_length = evaluation.error_by_length(learner, prompts)
        space.table("context_length", [job.identity | point for point in by_length])
    return {"findings": [_finding(row)]}
