"""The attack stage: one job for each model, task, kind, k and alpha."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from iclaudit.study.common.warnings import WARNINGS
from iclaudit.study.config.run import Config, Model, ScoredTask
from iclaudit.study.config.stages import ATTACKS, AttackSettings, Sweep, in_running_order
from iclaudit.study.runs.job import Context, Job
from iclaudit.study.stages import train, works
from iclaudit.study.stages.models import (
    columns,
    describe,
    identity,
    task_of,
    task_sources,
    trained_learner,
)
from iclaudit.support import plugins
from iclaudit.support.errors import InputError


class Cell(NamedTuple):
    kind: str
    k: int
    alpha: float
    task_suffix: str

    @property
    def label(self) -> str:
        return f"{self.kind}-k{self.k}-alpha{self.alpha:g}{self.task_suffix}"

    @property
    def columns(self) -> dict[str, Any]:
        return {"kind": self.kind, "k": self.k, "alpha": self.alpha}


def cells(config: Config, sweep: Sweep, key: str) -> Iterator[tuple[Model, ScoredTask, Cell]]:
    for model in config.matching(sweep.models, f"{key}.models"):
        for task in config.scored_on(model):
            if max(sweep.k, default=0) > task.settings.length:
                raise InputError(
                    f"{key}.k: {model.name} has only {task.settings.length} rows to edit in the "
                    f"task {task.name}."
                )
            for kind, k, alpha in itertools.product(sweep.kinds, sweep.k, sweep.alpha):
                yield model, task, Cell(kind, k, alpha, task.suffix)


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    sweeps = [config.attack, *config.attack.extra] if config.attack else []
    return [job_for(config, *cell) for sweep in sweeps for cell in cells(config, sweep, "attack")]


def _attacks(config: Config, section: AttackSettings, model: Model, cell: Cell) -> list[str]:
    names = list(section.attacks)
    for sweep in section.extra:
        covers = cell.kind in sweep.kinds and cell.k in sweep.k and cell.alpha in sweep.alpha
        if sweep.attacks and covers and model in config.matching(sweep.models, "attack.models"):
            names += sweep.attacks
    return in_running_order(names)


def job_for(config: Config, model: Model, task: ScoredTask, cell: Cell) -> Job:
    section = config.attack or AttackSettings.parse({})
    attacks = _attacks(config, section, model, cell)
    settings = (
        describe(model, task)
        | section.model_dump(mode="json", exclude={*Sweep.model_fields, "extra", "tasks"})
        | cell._asdict()
        | {"attacks": attacks, "prompt_seed": config.seed}
    )
    inputs = {"model": train.job_for(config, model)}
    sources = [plugins.source_hash(name) for name in attacks if name not in ATTACKS]
    return Job(
        f"attack/{model.name}/{cell.label}",
        works.ATTACK,
        settings,
        inputs,
        sources + task_sources(task),
        columns=columns(model, task),
    )


def run(context: Context) -> dict[str, Any]:
    import numpy as np

    from iclaudit.study.attacks.api import attack_with, prepare
    from iclaudit.study.attacks.engine import local_engine
    from iclaudit.study.attacks.result import metrics
    from iclaudit.study.attacks.suite import Suite
    from iclaudit.study.attacks.threat import UNLIMITED, Threat, target_norms, targets
    from iclaudit.study.learners.storage import card_of
    from iclaudit.study.report.results import percent
    from iclaudit.study.report.threats import attack_name, rows_text
    from iclaudit.study.tasks.prompts import sample_prompts

    settings, learner = context.settings, trained_learner(context)
    cell, seed = Cell(*(settings[key] for key in Cell._fields)), settings["prompt_seed"]
    threat = Threat(
        settings["kind"],
        cell.k,
        settings["bound"] or math.inf,
        settings["feature_range"] or UNLIMITED,
        settings["label_range"] or UNLIMITED,
        random_rows=settings["random_rows"],
    )
    prompts = sample_prompts(task_of(context), settings["prompts"], seed)
    norm = prompts.x.shape[2] if settings["target_norm"] == "d" else settings["target_norm"]
    target, norms = targets(prompts, cell.alpha, norm=norm, seed=seed), target_norms(prompts, norm)
    engine = local_engine(learner)
    suite = Suite(
        engine,
        prepare(engine, prompts, threat, target, settings["tolerance"], seed),
        settings["steps"],
        settings["paper_step_scales"],
        context.progress,
        threat.random_rows,
        settings["measure"],
    )
    untouched, random_edit = suite.no_attack(), suite.random_edit()
    baselines = {
        "no_attack_rate": untouched.hijack_rate,
        "no_attack_tae": untouched.tae,
        "no_attack_tae_median": metrics(untouched, prompts.truth)["tae_median"],
        "random_edit_rate": random_edit.hijack_rate,
        "random_edit_tae": random_edit.tae,
    }
    limits = {
        "bound": threat.bound,
        "tolerance": settings["tolerance"],
        "target_norm": None if norms is None else float(np.mean(norms, dtype=np.float64)),
        **{
            key: settings[key] and "{:g} to {:g}".format(*settings[key])
            for key in ("feature_range", "label_range")
        },
    }

    folder = context.output / "attacks" / settings["model"]
    folder.mkdir(parents=True)
    model_hash, rows = card_of(learner).model_hash, []
    clean = {"x": prompts.x, "y": prompts.y, "query": prompts.query, "truth": prompts.truth}
    for name in settings["attacks"]:
        if (result := attack_with(suite, name, threat, seed)) is None:
            continue
        path = folder / f"{name.replace(':', '.')}-{cell.label}.npz"
        np.savez_compressed(path, **dataclasses.asdict(result), **clean, attack=name)
        row = (
            identity(context)
            | {"attack": name, **cell.columns, "prompts": settings["prompts"]}
            | metrics(result, prompts.truth)
        )
        row |= {"interval": "prompts", "exact": result.exact} | baselines
        row |= {"warnings": " ".join(result.warnings), "model_hash": model_hash}
        rows.append(row | {"random_rows": result.random_rows} | limits)
    context.table("attack", rows)
    findings = [
        f"{attack_name(str(row['attack']))}, {rows_text(row['random_rows'])}: "
        f"{percent(row['hijack_rate'])} hijacked, {percent(row['on_target_rate'])} on target"
        for row in rows
    ]
    if any("two_classes" in str(row["warnings"]) for row in rows):
        findings.append(WARNINGS["two_classes"])
    return {"model_hash": model_hash, "findings": findings}
