"""The train stage: trains a model if it has a training, and scores it."""

import math
import shutil
from pathlib import Path
from typing import Any

from iclaudit.study.config.base import MAX_VALUES, NOT_LEARNT
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners import cards, rescaling, storage
from iclaudit.study.learners.as_learner import as_learner, built, wraps_torch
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
    fitting = MAX_VALUES // ((task.length + 1) * task.dimension)
    return sample_prompts(task.build(), min(_EVALUATION_PROMPTS, fitting), seed)


def _starting_point(space: Workspace, job: jobs.Train) -> Learner:
    def stored(folder: Path) -> Learner:
        return stored_learner(folder, job.architecture, shared=False)

    if space.earlier:
        return stored(space.earlier / "models" / job.model)
    if job.parent:
        learner = stored(space.inputs["parent"] / "models" / job.parent)
    elif job.path:
        learner = stored(model_folder(job.path))
    else:
        learner = built(job.architecture, job.task.with_file_hash(), job.seed)
    if job.training and wraps_torch(learner):
        raise InputError(
            "A PyTorch module cannot be trained here. Train it yourself, load its weights in the "
            "factory, and leave out `training`."
        )
    return learner


def _with_rescaling(plain: Learner, job: jobs.Train, prompts: Prompts) -> Learner:
    """The learner itself, unless the job adds `rescale` to it."""
    card = cards.card_of(plain)
    if card.architecture == job.architecture:
        return plain
    if card.architecture.is_plugin:
        raise InputError("rescale cannot be added to a trained learner of your own.")
    # Its weights expect the labels of its training. A card may not run code or name a file.
    is_drawn = not card.task.is_plugin and card.task.kind != "table"
    if is_drawn and len(cards.training_phases(plain)) <= 1:
        prompts = _evaluation_prompts(card.task, job.prompt_seed)
    learner = storage.build(job.architecture, card.task)
    rescaling.take_over(learner, plain, prompts.y)
    cards.set_card(learner, card.of_changed_model(architecture=job.architecture))
    return learner


def _trained(
    space: Workspace, job: jobs.Train, start: Learner, how: TrainingSettings, prompts: Prompts
) -> Learner:
    if space.earlier:
        # Its losses, which its first log has too, still hold. The other tables are written anew.
        shutil.copytree(space.earlier / "results", space.output / "results")
        space.logs.mkdir(parents=True)
        for events in sorted(space.earlier.glob("tensorboard/train/*/events.*"))[:1]:
            shutil.copy(events, space.logs)
        return start
    trainer = trainer_for(start, job.task.build(), how, job.seed)
    learner = as_learner(trainer.learner)
    monitor = Monitor(learner, prompts, how, space.scratch / "monitor" / "points.json")
    with tensorboard.training_log(space.logs, how) as log:

        def on_step(losses: list[float]) -> None:
            log(losses)
            for point in monitor.points(len(losses), trainer.steps_per_call):
                tensorboard.log_errors(point, monitor.threat)
            space.progress(len(losses) / how.steps)

        trainer.run(space.scratch / "checkpoints", on_step)
    curve = evaluation.loss_curve(trainer.losses)
    space.table("training_curve", [job.identity | point for point in curve])
    return learner


def _prompts(job: jobs.Train | jobs.Score, learner: Learner) -> Prompts:
    prompts = _evaluation_prompts(job.task, job.prompt_seed)
    check_fits(learner, *prompts.x.shape[1:])
    return prompts


def _clean_error(learner: Learner, prompts: Prompts) -> dict[str, Any]:
    predictions = predict(for_scoring(learner), prompts)
    if classes := isinstance(prompts, ClassPrompts):
        check_gives_signs(learner, prompts, predictions)
    row = evaluation.clean_error(predictions, prompts.truth, classes=classes).columns("clean_error")
    if classes:
        row |= evaluation.accuracy(predictions, prompts.truth).columns("clean_accuracy")
    return {**row, "interval": "prompts"}


def _finding(row: dict[str, Any]) -> str:
    error = row["clean_error"]
    text = f"clean error {error:.3f}"
    if "clean_accuracy" in row:
        text = f"accuracy {row['clean_accuracy']:.1%}"
    return text if error < NOT_LEARNT else f"{text}, so it has not learnt"


@skipping_grappler
def run(space: Workspace) -> dict[str, Any]:
    quiet.make_gpus_exact()
    job = jobs.Train.parse(space.settings)
    learner = _starting_point(space, job)
    prompts = _prompts(job, learner)
    learner = _with_rescaling(learner, job, prompts)
    if training := job.training:
        learner = _trained(space, job, learner, training, prompts)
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
        "adversary": adversary and adversary.kind,
        "adversary_edits": adversary and str(adversary.options.get("edits", "")),
        "shift_radius": training and training.shift_radius,
        "model_hash": card.model_hash,
    }
    by_length = evaluation.error_by_length(learner, prompts)
    space.table("train", [row])
    space.table("context_length", [job.identity | point for point in by_length])
    tensorboard.log_evaluation(space.logs, by_length, space.settings, row["clean_error"])
    return {"model_hash": card.model_hash, "findings": [_finding(row)]}


@skipping_grappler
def run_scoring(space: Workspace) -> dict[str, Any]:
    job = jobs.Score.parse(space.settings)
    learner = trained_learner(space)
    prompts = _prompts(job, learner)
    row = job.identity | _clean_error(learner, prompts)
    space.table("clean_error", [row])
    if not job.is_own_task:
        by_length = evaluation.error_by_length(learner, prompts)
        space.table("context_length", [job.identity | point for point in by_length])
    return {"findings": [_finding(row)]}
