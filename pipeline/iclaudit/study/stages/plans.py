"""The functions that list each stage's jobs for a config. Nothing here imports TensorFlow.

Each public function takes the config and the jobs of the earlier stages, and yields its own.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from iclaudit.study.config.base import check_batch_size
from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.config.run import Config, ResolvedModel, ScoredTask
from iclaudit.study.config.splits import check_unseen
from iclaudit.study.config.stages import (
    ATTACKS,
    AttackOptions,
    AttackSettings,
    ExtraSweep,
    ShiftSettings,
    Sweep,
    in_running_order,
)
from iclaudit.study.runs.job import Job
from iclaudit.study.stages import jobs
from iclaudit.study.stages.jobs import SweepCell
from iclaudit.support import plugins
from iclaudit.support.errors import InputError
from iclaudit.support.hashing import file_hash

# The predictions of these learners without weights have changed between releases. Their entry goes
# into the cache key, so that a stored run scores them anew.
_REVISED_LEARNERS = {"trimmed": "version 2"}


def _job(name: str, settings: jobs.JobSettings, **rest: Any) -> Job:
    """Return the job called `name` that has these `settings`, and the other fields in `rest`."""
    return Job(name, settings.work, settings.plain(), **rest)


def _model_settings(model: ResolvedModel, task: ScoredTask | None = None) -> dict[str, Any]:
    """Return the settings that identify `model` in each of its jobs.

    They include the `task` that the job scores it on, by default the one that it was trained on.
    """
    return {
        "model": model.name,
        "group": model.group,
        "seed": model.seed,
        "architecture": model.architecture,
        "task": task.settings if task else model.task,
    }


def _columns(model: ResolvedModel, task: ScoredTask) -> dict[str, Any]:
    """Return the constant columns of a job's results: the model's grid values and the task's name.

    The seed is left out, since every row has it already.
    """
    grid = {key: value for key, value in model.grid.items() if key != "seed"}
    return {**grid, "task": task.name}


def _task_sources(task: TaskSettings) -> list[str]:
    """Return a list with the hash of a task's plug-in code or data file, if it has either."""
    if task.kind != "table":
        return [plugins.source_hash(task.kind)] if task.is_plugin else []
    if not (content := file_hash(Path(task.options["path"]))):
        raise InputError(f"task.path must name a table, but {task.options['path']} is not a file.")
    return [content]


def _check_job(model: ResolvedModel, name: str, **parts: Any) -> Job:
    """Return a job that always runs, and outdates its dependants if the user's code has changed.

    Args:
        model: The model that uses the code.
        name: The last part of the job's name.
        **parts: Further fields of `jobs.CodeCheck`, which say what is to be checked.
    """
    first = model
    while first.parent:
        first = first.parent
    settings = jobs.CodeCheck(
        model=model.name,
        architecture=model.architecture,
        task=model.task,
        seed=model.seed,
        is_trained=bool(first.training or first.path),
        **parts,
    )
    return _job(f"check/{model.name}/{name}", settings, always_runs=True)


def _train_job(config: Config, model: ResolvedModel) -> Job:
    """Return the job that builds and trains `model`, with its parent's training as an input."""
    adversary = model.training.adversary if model.training else None
    parts = (model.architecture, model.task, adversary)
    users_parts = [part for part in parts if part and part.is_plugin]
    sources = [plugins.source_hash(part.kind) for part in users_parts]
    if model.task.kind == "table":
        sources += _task_sources(model.task)
    if model.architecture.kind in _REVISED_LEARNERS:
        sources.append(_REVISED_LEARNERS[model.architecture.kind])
    if model.path:
        sources.append(read_card(model.path).model_hash)
    settings = jobs.Train(
        **_model_settings(model),
        training=model.training,
        path=model.path,
        parent=model.parent.name if model.parent else None,
        prompt_seed=config.seed,
    )
    inputs = {"parent": _train_job(config, model.parent)} if model.parent else {}
    if users_parts:
        inputs["check"] = _check_job(model, "code", adversary=adversary)
    columns = _columns(model, config.named_task(model.task))
    job = _job(f"train/{model.name}", settings, inputs=inputs, sources=sources, columns=columns)
    # Version 2 of this job scores a model in another way, but trains it as version 1 did, so it
    # takes over that version's training. It cannot if the user's code is involved, since nothing
    # shows that the code still does what it did then.
    if users_parts or (model.parent and not inputs["parent"].earlier):
        return job
    older_inputs = {role: each.earlier for role, each in inputs.items() if each.earlier}
    earlier = dataclasses.replace(job, work=job.work._replace(version=1), inputs=older_inputs)
    return dataclasses.replace(job, earlier=earlier)


def _scoring_job(
    name: str,
    settings: jobs.ModelJobSettings,
    config: Config,
    task: ScoredTask,
    sources: Sequence[str] = (),
    inputs: dict[str, Job] | None = None,
) -> Job:
    """Return a job that evaluates a trained model on a task, with the model's training as an input.

    A job that uses the user's own attack or evaluation task also depends on a check of that code.

    Args:
        name: The job's name.
        settings: The job's settings, which name the model.
        config: The run's config.
        task: The task that the model is evaluated on.
        sources: Hashes of the plug-ins and files that the job reads.
        inputs: Further input jobs, by role.
    """
    model = config.expanded[settings.model]
    inputs = (inputs or {}) | {"model": _train_job(config, model)}
    attacks = [name for name in getattr(settings, "attacks", ()) if name not in ATTACKS]
    if attacks or (task.settings.is_plugin and task.settings != model.task):
        parts = {"scored_on": task.settings, "attacks": attacks}
        inputs["check"] = _check_job(model, f"scoring{task.suffix}", **parts)
    return _job(name, settings, inputs=inputs, sources=sources, columns=_columns(model, task))


def train(config: Config, _: Sequence[Job]) -> Iterator[Job]:
    """Yield the train stage's jobs: one for each model, whether or not it has weights to train.

    If any model is scored on a task other than its own, each model also gets a job for its clean
    error on each of its evaluation tasks.

    Raises:
        InputError: If a model would be scored on rows of a table that it was trained on.
    """
    models = config.expanded.values()
    yield from (_train_job(config, model) for model in models)
    for model in models:
        if tables := model.tables_trained_on:
            for scored in (model.task, *(task.settings for task in config.scored_on(model))):
                check_unseen(model.name, tables, scored.with_file_hash())
    pairs = [(model, task) for model in models for task in config.scored_on(model)]
    if all(task.settings == model.task for model, task in pairs):
        return  # Training scores each model on its own task.
    for model, task in pairs:
        is_own = task.settings == model.task
        settings = jobs.Score(
            **_model_settings(model, task), prompt_seed=config.seed, is_own_task=is_own
        )
        name = f"train/{model.name}/clean-error{task.suffix}"
        yield _scoring_job(name, settings, config, task, _task_sources(task.settings))


def _cells(
    config: Config, sweep: Sweep, key: str
) -> Iterator[tuple[ResolvedModel, ScoredTask, SweepCell]]:
    """Yield each combination of model, evaluation task and threat that `sweep` asks to attack.

    `key` is the sweep's place in the config, for error messages.
    """
    for model in config.matching_models(sweep.models, f"{key}.models"):
        for task in config.scored_on(model):
            if isinstance(sweep, ExtraSweep) and not sweep.covers(task.name):
                continue
            if max(sweep.k, default=0) > task.settings.length:
                raise InputError(
                    f"{key}.k: {model.name} has only {task.settings.length} rows to edit in the "
                    f"task {task.name}. Lower k."
                )
            for kind, k, alpha in itertools.product(sweep.kinds, sweep.k, sweep.alpha):
                yield model, task, SweepCell(kind, k, alpha, task.suffix)


def _attack_job(
    config: Config,
    model: ResolvedModel,
    task: ScoredTask,
    cell: SweepCell,
    bound: float | None = None,
    shift: tuple[Job, float] | None = None,
) -> Job:
    """Return the job that attacks one model on one task under one threat.

    Args:
        config: The run's config.
        model: The model to attack.
        task: The task that the prompts come from.
        cell: The kind of edit, k and alpha.
        bound: The most that an edit may change one value. By default, the config's widest bound.
        shift: The job that finds the worst shift to draw the prompts from, and that shift's radius.
            By default, the prompts are not shifted.
    """
    section = config.attack or AttackSettings.parse({})
    names = list(section.attacks)
    for sweep in section.extra:
        covers = cell.kind in sweep.kinds and cell.k in sweep.k and cell.alpha in sweep.alpha
        covers &= sweep.covers(task.name)
        if (
            sweep.attacks
            and covers
            and model in config.matching_models(sweep.models, "attack.models")
        ):
            names += sweep.attacks
    options = section.model_dump(include=set(AttackOptions.model_fields))
    options["attacks"] = in_running_order(names)
    options["bound"] = bound or section.bounds[0]
    options["shift_radius"] = shift[1] if shift else None
    check_batch_size(section.prompts, task.settings.length, task.settings.dimension)
    if section.goal == "away" and cell.alpha != 1:
        raise InputError("attack.alpha: the goal `away` has no target, so leave alpha out.")
    settings = jobs.Attack(
        **_model_settings(model, task), **options, **cell._asdict(), prompt_seed=config.seed
    )
    sources = [plugins.source_hash(name) for name in settings.attacks if name not in ATTACKS]
    sources += _task_sources(task.settings)
    inputs = {"shift": shift[0]} if shift else {}
    name = f"attack/{model.name}/{cell.label}"
    return _scoring_job(name, settings, config, task, sources, inputs)


def _shifts_to_attack(
    section: AttackSettings, worst: Sequence[Job], model: ResolvedModel, task: ScoredTask
) -> Iterator[tuple[Job, float]]:
    """Yield each shift job, with a radius, whose shifted prompts are to be attacked too.

    Args:
        section: The config's `attack` section, whose `shift_radii` are wanted.
        worst: All of the run's jobs that search for a worst shift.
        model: The model that the shift must be found for.
        task: The task that it must be a shift of.
    """
    of_model = [job for job in worst if job.settings["model"] == model.name]
    for radius in section.shift_radii:
        if not any(radius in job.settings["radii"] for job in worst):
            raise InputError(f"attack.shift_radii: add {radius:g} to shift.radii too.")
        for job in of_model:
            if radius in job.settings["radii"] and job.columns["task"] == task.name:
                yield job, radius


def attack(config: Config, _: Sequence[Job]) -> Iterator[Job]:
    """Yield the attack stage's jobs: one for each model, task, kind of edit, k and alpha.

    Each is repeated for every narrower bound, and for every shift in `attack.shift_radii`.
    """
    if (section := config.attack) is None:
        return
    worst = list(_worst_shifts(config, config.shift)) if config.shift else []
    for sweep in (section, *section.extra):
        for model, task, cell in _cells(config, sweep, "attack"):
            yield _attack_job(config, model, task, cell)
            # A flipped class label has no size, so no bound changes its result.
            only_flips = task.settings.classifies and cell.kind == "label"
            if not only_flips:
                for bound in section.bounds[1:]:
                    narrower = cell._replace(task_suffix=f"_bound{bound:g}{task.suffix}")
                    yield _attack_job(config, model, task, narrower, bound)
            for job, radius in _shifts_to_attack(section, worst, model, task):
                shifted = cell._replace(task_suffix=f"_radius{radius:g}-{job.name.split('/')[-1]}")
                yield _attack_job(config, model, task, shifted, shift=(job, radius))


def transfer(config: Config, earlier: Sequence[Job]) -> Iterator[Job]:
    """Yield the transfer stage's jobs: one for each study, victim model and task.

    Args:
        config: The run's config.
        earlier: The jobs of the earlier stages, among which a victim's own attacks may be.
    """
    for study, section in config.transfer.items():
        cells = list(_cells(config, section, f"transfer.{study}"))
        planned = {job.key for job in earlier} | {_attack_job(config, *c).key for c in cells}
        victims = config.matching_models(
            section.victims or section.models, f"transfer.{study}.victims"
        )
        for victim in victims:
            tasks = config.scored_on(victim)
            for source, _, _ in cells:
                if not any(task in tasks for task in config.scored_on(source)):
                    raise InputError(
                        f"transfer.{study}: {source.name} and {victim.name} have different tasks. "
                        "Choose models and victims that are scored on the same task."
                    )
            for task in tasks:
                if shown := [(source, cell) for source, other, cell in cells if other == task]:
                    yield _transfer_job(config, study, victim, task, shown, planned)


def _transfer_job(
    config: Config,
    study: str,
    victim: ResolvedModel,
    task: ScoredTask,
    shown: list[tuple[ResolvedModel, SweepCell]],
    planned: set[str],
) -> Job:
    """Return the job that scores a victim model on the prompts that were edited for other models.

    Args:
        config: The run's config.
        study: The name of the transfer study.
        victim: The model that is shown the edited prompts.
        task: The task that the prompts come from.
        shown: The source model and the threat of each attack whose edits are shown.
        planned: The keys of the jobs that the run has. No other attack on the victim is added.
    """
    sources = [_attack_job(config, source, task, cell) for source, cell in shown]
    # The victim's own attacks, where the run has them, show whether a transfer beats them.
    own = [_attack_job(config, victim, task, cell) for _, cell in shown]
    inputs = {job.name: job for job in (*sources, *own) if job.key in planned}
    settings = jobs.Transfer(
        **_model_settings(victim, task),
        study=study,
        sources=[(source.name, source.group, *cell) for source, cell in shown],
        tolerance=sources[0].settings["tolerance"],
    )
    name = f"transfer/{study}/{victim.name}{task.suffix.replace('-', '/', 1)}"
    return _scoring_job(name, settings, config, task, inputs=inputs)


def _shift_jobs(
    config: Config,
    section: ShiftSettings,
    model: ResolvedModel,
    name: str,
    kind: type[jobs.Shift],
    **details: Any,
) -> Iterator[Job]:
    """Yield one job of the shift stage for each Gaussian task that a model is scored on.

    Args:
        config: The run's config.
        section: Its `shift` section.
        model: The model to evaluate.
        name: The last part of the jobs' names, before the task's suffix.
        kind: The class of the jobs' settings.
        **details: The settings that only this class has.
    """
    tasks = [task for task in config.scored_on(model) if task.settings.kind == "gaussian"]
    if not tasks:
        raise InputError(
            f"shift: the tasks of {model.name} are not Gaussian, and only the kind `gaussian` can "
            "be shifted. Leave it out of shift.models, or remove `shift` if no model has that kind."
        )
    for key, centre in (("mean", section.mean), ("covariance", section.covariance)):
        if centre is not None and len(centre) != model.task.dimension:
            raise InputError(
                f"shift.{key} has {len(centre)} entries, but the tasks of {model.name} have "
                f"{model.task.dimension} weights."
            )
    details |= section.model_dump(include={"samples", "steps", "mean", "covariance"})
    for task in tasks:
        settings = kind(
            **_model_settings(model, task),
            **details,
            prompt_seed=config.seed,
            task_suffix=task.suffix,
        )
        yield _scoring_job(f"shift/{model.name}/{name}{task.suffix}", settings, config, task)


def _worst_shifts(config: Config, section: ShiftSettings) -> Iterator[Job]:
    """Yield the jobs that search for worst-case shifts, by model, method and shifted quantity."""
    # Sweeps that overlap are merged, so that no row is computed or written twice.
    radii: dict[tuple[str, str, str], set[float]] = {}
    for sweep in (section, *section.extra):
        for model in config.matching_models(sweep.models, "shift.models"):
            for of, method in itertools.product(sweep.of, sweep.methods):
                radii.setdefault((model.name, of, method), set()).update(sweep.radii)
    for (model_name, drifting, search), values in radii.items():
        asked: dict[str, Any] = {"of": drifting, "method": search, "radii": sorted(values)}
        asked["rise"] = section.tolerated_rise if drifting == "weights" else None
        name = search if drifting == "weights" else f"features-{search}"
        model = config.expanded[model_name]
        yield from _shift_jobs(config, section, model, name, jobs.WorstShift, **asked)


def shift(config: Config, _: Sequence[Job]) -> Iterator[Job]:
    """Yield the shift stage's jobs: worst-case shifts, fixed shifts and the examples needed."""
    if (section := config.shift) is None:
        return
    yield from _worst_shifts(config, section)
    if section.everyday:
        for model in config.matching_models(section.models, "shift.models"):
            yield from _shift_jobs(config, section, model, "everyday", jobs.EverydayShift)
    for number, question in enumerate(section.examples_needed, 1):
        for model in config.matching_models(question.models, "shift.examples_needed.models"):
            training = model.training if question.retrain else None
            if training and (model.parent or model.path):
                raise InputError(
                    f"shift.examples_needed: {model.name} is fine-tuned, so set retrain to false."
                )
            asked = question.model_dump(exclude={"models", "retrain"})
            asked |= {"training": training, "trained_on": model.task}
            name = f"examples{number}"
            yield from _shift_jobs(config, section, model, name, jobs.ExamplesNeeded, **asked)


def text(config: Config, _: Sequence[Job]) -> Iterator[Job]:
    """Yield the text stage's jobs: one for each width and seed of a head on sentence embeddings.

    All of them have one input, the job that embeds the sentences.
    """
    if (section := config.text) is None:
        return
    content = None if section.path is None else file_hash(Path(section.path))
    if section.path is None or not content:
        missing = f", but {section.path} is not a file" if section.path else ""
        raise InputError(
            f"text.path must name a file of labelled sentences{missing}. Pass --set=text.path=FILE."
        )
    reading = section.model_dump(include=set(jobs.Embed.model_fields))
    embed = _job("text/embed", jobs.Embed(**reading, seed=config.seed), sources=[content])
    shared = section.model_dump(include=set(jobs.TextHead.model_fields))
    for width, seed in itertools.product(section.widths, section.seeds):
        yield _job(
            f"text/width{width}-seed{seed}",
            jobs.TextHead(**shared, width=width, seed=seed),
            inputs={"embeddings": embed},
            columns={"task": Path(section.path).name},
        )


def export(config: Config, _: Sequence[Job]) -> Iterator[Job]:
    """Yield the export stage's jobs: one for each model that is to be written as a SavedModel."""
    if config.export is None:
        return
    for model in config.matching_models(config.export.models, "export.models"):
        settings = jobs.Export(**_model_settings(model), xla=config.export.xla)
        yield _job(f"export/{model.name}", settings, inputs={"model": _train_job(config, model)})


def report(config: Config, earlier: Sequence[Job]) -> Iterator[Job]:
    """Yield the job that writes the report for `config` from the results of the `earlier` jobs."""
    inputs = {job.name: job for job in earlier if job.stage not in ("check", "export")}
    models = config.expanded.values()
    attacks = config.attack or AttackSettings.parse({})
    settings = jobs.Report(
        tasks={task.name: task.settings for model in models for task in config.scored_on(model)},
        order=list(inputs),
        columns=[dict(job.columns) for job in inputs.values()],
        grid=list(dict.fromkeys(key for model in models for key in model.grid)),
        measure=attacks.measure,
        step_scales=list(attacks.paper_step_scales),
    )
    yield _job("report/page", settings, inputs=inputs)


# Each function maps the config, and the jobs of the stages before it, to its own stage's jobs.
PLANS: tuple[Callable[[Config, Sequence[Job]], Iterator[Job]], ...] = (
    train,
    attack,
    transfer,
    shift,
    text,
    export,
    report,
)
