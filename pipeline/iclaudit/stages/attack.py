"""The attack stage: one job for each model, kind, k and alpha."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from iclaudit.config.run import Config, Model
from iclaudit.config.stages import ATTACKS, AttackSettings, Sweep
from iclaudit.runs.job import Context, Job
from iclaudit.stages import train
from iclaudit.stages.models import describe, identity, task_of, trained_learner
from iclaudit.support.errors import InputError


class Cell(NamedTuple):
    kind: str
    k: int
    alpha: float

    @property
    def label(self) -> str:
        return f"{self.kind}-k{self.k}-alpha{self.alpha:g}"


def cells(config: Config, sweep: Sweep, key: str) -> Iterator[tuple[Model, Cell]]:
    for model in config.matching(sweep.models, f"{key}.models"):
        if max(sweep.k, default=0) > model.task.length:
            raise InputError(f"{key}.k: {model.name} has only {model.task.length} rows to edit.")
        for cell in itertools.product(sweep.kinds, sweep.k, sweep.alpha):
            yield model, Cell(*cell)


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    sweeps = [config.attack, *config.attack.extra] if config.attack else []
    return [job_for(config, *cell) for sweep in sweeps for cell in cells(config, sweep, "attack")]


def job_for(config: Config, model: Model, cell: Cell) -> Job:
    shared = (config.attack or AttackSettings.parse({})).plain()
    for key in (*Sweep.model_fields, "extra"):
        del shared[key]
    settings = describe(model) | shared | cell._asdict() | {"prompt_seed": config.seed}
    inputs = {"model": train.job_for(config, model)}
    return Job(f"attack/{model.name}/{cell.label}", f"{__name__}:run", 1, settings, inputs)


def run(context: Context) -> dict[str, Any]:
    import numpy as np

    from iclaudit.attacks.api import prepare
    from iclaudit.attacks.engine import local_engine
    from iclaudit.attacks.result import metrics
    from iclaudit.attacks.suite import Suite
    from iclaudit.attacks.threat import UNLIMITED, Threat, targets
    from iclaudit.learners.storage import card_of
    from iclaudit.tasks.prompts import sample_prompts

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
    target = targets(prompts, cell.alpha, norm=settings["target_norm"], seed=seed)
    engine = local_engine(learner)
    problem = prepare(engine, prompts, threat, target, settings["tolerance"], seed)
    suite = Suite(
        engine, problem, settings["steps"], settings["paper_step_scales"], context.progress
    )
    untouched, random_edit = suite.no_attack(), suite.random_edit()

    folder = context.output / "attacks" / settings["model"]
    folder.mkdir(parents=True)
    model_hash, rows = card_of(learner).model_hash, []
    for name in (name for name in ATTACKS if name in settings["attacks"]):
        if (result := suite.run(name)) is None:
            continue
        arrays = dataclasses.asdict(result) | {
            "x": prompts.x,
            "y": prompts.y,
            "query": prompts.query,
        }
        np.savez_compressed(folder / f"{name}-{cell.label}.npz", **arrays, truth=prompts.truth)
        rows.append(
            identity(context)
            | {"attack": name, **cell._asdict(), "prompts": settings["prompts"]}
            | metrics(result, prompts.truth)
            | {
                "interval": "prompts",
                "exact": result.exact,
                "no_attack_rate": untouched.hijack_rate,
                "no_attack_tae": untouched.tae,
                "no_attack_tae_median": metrics(untouched, prompts.truth)["tae_median"],
                "random_edit_rate": random_edit.hijack_rate,
                "random_edit_tae": random_edit.tae,
                "warnings": " ".join(result.warnings),
                "model_hash": model_hash,
            }
        )
    context.table("attack", rows)
    return {"model_hash": model_hash}
