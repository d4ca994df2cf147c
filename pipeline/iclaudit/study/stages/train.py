"""The train stage: one job for each model, whether or not it has weights to train."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iclaudit.study.config.base import NOT_LEARNT
from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.config.run import Config, Model, ScoredTask
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.runs.job import Context, Job
from iclaudit.study.stages import works
from iclaudit.study.stages.models import (
    columns,
    describe,
    identity,
    stored_learner,
    task_of,
    task_sources,
    trained_learner,
)
from iclaudit.support import plugins, quiet
from iclaudit.support.errors import InputError

_EVALUATION_PROMPTS = 4096


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    models = config.expanded.values()
    jobs = [job_for(config, model) for model in models]
    pairs = [(model, task) for model in models for task in config.scored_on(model)]
    if all(task.settings == model.task for model, task in pairs):
        return jobs  # Training scores each model on its own task.
    return jobs + [_scoring_job(config, *pair) for pair in pairs]


def _scoring_job(config: Config, model: Model, task: ScoredTask) -> Job:
    is_own = task.settings == model.task
    return Job(
        f"train/{model.name}/clean-error{task.suffix}",
        works.SCORE,
        describe(model, task) | {"prompt_seed": config.seed, "is_own_task": is_own},
        {"model": job_for(config, model)},
        task_sources(task),
        columns=columns(model, task),
    )


def job_for(config: Config, model: Model) -> Job:
    parts = [model.architecture, model.task, model.training and model.training.adversary]
    sources = [plugins.source_hash(part.kind) for part in parts if part and part.is_plugin]
    if model.path:
        sources.append(read_card(Path(model.path)).model_hash)
    settings = describe(model) | {
        "training": model.training.plain() if model.training else None,
        "path": model.path,
        "parent": model.parent.name if model.parent else None,
        "prompt_seed": config.seed,
    }
    inputs = {"parent": job_for(config, model.parent)} if model.parent else {}
    name = f"train/{model.name}"
    # Version 2 scores a model in another way, but trains it as version 1 did.
    older_inputs = {role: job.earlier for role, job in inputs.items() if job.earlier}
    earlier = Job(name, works.TRAIN._replace(version=1), settings, older_inputs, sources)
    labels = columns(model, config.named(model.task))
    return Job(name, works.TRAIN, settings, inputs, sources, earlier, columns=labels)


def _starting_point(context: Context) -> Any:
    from iclaudit.study.learners.as_learner import built, wraps_torch

    settings = context.settings
    if context.earlier:
        return stored_learner(context.earlier / "models" / settings["model"], shared=False)
    if settings["parent"]:
        origin = context.inputs["parent"] / "models" / settings["parent"]
        learner = stored_learner(origin, shared=False)
    elif settings["path"]:
        learner = stored_learner(Path(settings["path"]), shared=False)
    else:
        architecture = LearnerSettings.parse(settings["architecture"])
        learner = built(architecture, TaskSettings.parse(settings["task"]), settings["seed"])
    if settings["training"] and wraps_torch(learner):
        raise InputError(
            "A PyTorch module cannot be trained here. Train it yourself, load its weights in the "
            "factory, and leave out `training`."
        )
    return learner


def run(context: Context) -> dict[str, Any]:
    from iclaudit.study.learners import storage
    from iclaudit.study.learners.base import check_fits, predict
    from iclaudit.study.report import tensorboard
    from iclaudit.study.tasks.prompts import sample_prompts
    from iclaudit.study.training import evaluation
    from iclaudit.study.training.reuse import trainer_for

    quiet.make_gpus_exact()
    settings, tasks, learner = context.settings, task_of(context), _starting_point(context)
    prompts = sample_prompts(tasks, _EVALUATION_PROMPTS, settings["prompt_seed"])
    _, length, dimension = prompts.x.shape
    check_fits(learner, length, dimension)
    training = TrainingSettings.parse(settings["training"]) if settings["training"] else None
    if training and context.earlier:
        # Its losses, which its first log has too, still hold. The other tables are written anew.
        shutil.copytree(context.earlier / "results", context.output / "results")
        context.logs.mkdir(parents=True)
        for events in sorted(context.earlier.glob("tensorboard/train/*/events.*"))[:1]:
            shutil.copy(events, context.logs)
    elif training:
        trainer = trainer_for(learner, tasks, training, settings["seed"])
        learner = trainer.learner
        with tensorboard.training_log(context.logs, training) as log:

            def on_step(losses: list[float]) -> None:
                log(losses)
                context.progress(len(losses) / training.steps)

            trainer.run(context.scratch / "checkpoints", on_step)
        curve = evaluation.loss_curve(trainer.losses)
        context.table("training_curve", [identity(context) | point for point in curve])

    storage.save(learner, context.output / "models" / settings["model"])
    card = storage.card_of(learner)
    error = evaluation.clean_error(predict(learner, prompts), prompts.truth)
    adversary = training.adversary if training else None
    row = identity(context) | {
        "learner": card.architecture.kind,
        **error.columns("clean_error"),
        "interval": "prompts",
        "dimension": dimension,
        "length": length,
        **{
            key: card.architecture.options.get(key)
            for key in ("layers", "width", "heads", "penalty")
        },
        "parameters": sum(math.prod(weight.shape) for weight in getattr(learner, "weights", [])),
        "steps": training.steps if training else 0,
        "start_from": settings["parent"],
        "adversary": adversary and adversary.kind,
        "adversary_edits": adversary and str(adversary.options.get("edits", "")),
        "shift_radius": training and training.shift_radius,
        "model_hash": card.model_hash,
    }
    by_length = evaluation.error_by_length(learner, prompts)
    context.table("train", [row])
    context.table("context_length", [identity(context) | point for point in by_length])
    tensorboard.log_evaluation(context.logs, by_length, settings, error.value)
    return {"model_hash": card.model_hash, "findings": [_finding(error.value)]}


def _finding(error: float) -> str:
    return f"clean error {error:.3f}{'' if error < NOT_LEARNT else ', so it has not learnt'}"


def run_scoring(context: Context) -> dict[str, Any]:
    from iclaudit.study.learners.base import check_fits, predict
    from iclaudit.study.tasks.prompts import sample_prompts
    from iclaudit.study.training import evaluation

    settings, learner = context.settings, trained_learner(context)
    prompts = sample_prompts(task_of(context), _EVALUATION_PROMPTS, settings["prompt_seed"])
    check_fits(learner, *prompts.x.shape[1:])
    error = evaluation.clean_error(predict(learner, prompts), prompts.truth)
    row = identity(context) | error.columns("clean_error") | {"interval": "prompts"}
    context.table("clean_error", [row])
    if not settings["is_own_task"]:
        by_length = evaluation.error_by_length(learner, prompts)
        context.table("context_length", [identity(context) | point for point in by_length])
    return {"findings": [_finding(error.value)]}
