"""The attack stage: the attacks on one model, under one threat."""

import dataclasses
import math
from typing import Any

import numpy as np

from iclaudit.study.attacks.api import prepare, run_attacks
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.result import metrics
from iclaudit.study.attacks.suite import Suite
from iclaudit.study.attacks.threat import UNLIMITED, Threat, target_norms, targets
from iclaudit.study.common.warnings import WARNINGS
from iclaudit.study.learners.storage import card_of
from iclaudit.study.report.results import percent
from iclaudit.study.report.threats import attack_name, rows_text
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import jobs
from iclaudit.study.stages.models import trained_learner
from iclaudit.study.tasks.prompts import Prompts, sample_prompts


def _floors(suite: Suite, prompts: Prompts) -> dict[str, Any]:
    """What any attack must beat."""
    untouched = suite.no_attack()
    random_edit = suite.random_edit()
    return {
        "no_attack_rate": untouched.hijack_rate,
        "no_attack_tae": untouched.tae,
        "no_attack_tae_median": metrics(untouched, prompts.truth)["tae_median"],
        "random_edit_rate": random_edit.hijack_rate,
        "random_edit_tae": random_edit.tae,
    }


def _range_text(limits: tuple[float, float] | None) -> str | None:
    return "{:g} to {:g}".format(*limits) if limits else None


def run(space: Workspace) -> dict[str, Any]:
    job = jobs.Attack.parse(space.settings)
    learner = trained_learner(space)
    seed = job.prompt_seed
    threat = Threat(
        job.kind,
        job.k,
        job.bound or math.inf,
        job.feature_range or UNLIMITED,
        job.label_range or UNLIMITED,
        random_rows=job.random_rows,
    )
    prompts = sample_prompts(job.task.build(), job.prompts, seed)
    norm = prompts.x.shape[2] if job.target_norm == "d" else job.target_norm
    target = targets(prompts, job.alpha, norm=norm, seed=seed)
    engine = local_engine(learner)
    problem = prepare(engine, prompts, threat, target, job.tolerance, seed)
    suite = Suite(
        engine,
        problem,
        job.steps,
        job.paper_step_scales,
        space.progress,
        job.random_rows,
        job.measure,
    )
    floors = _floors(suite, prompts)
    norms = target_norms(prompts, norm)
    limits = {
        "bound": threat.bound,
        "tolerance": job.tolerance,
        "target_norm": None if norms is None else float(np.mean(norms, dtype=np.float64)),
        "feature_range": _range_text(job.feature_range),
        "label_range": _range_text(job.label_range),
    }

    folder = space.output / "attacks" / job.model
    folder.mkdir(parents=True)
    model_hash = card_of(learner).model_hash
    clean = {"x": prompts.x, "y": prompts.y, "query": prompts.query, "truth": prompts.truth}
    rows: list[dict[str, Any]] = []
    findings = []
    for name, result in run_attacks(suite, job.attacks, threat, seed).items():
        path = folder / f"{name.replace(':', '.')}-{job.cell.label}.npz"
        np.savez_compressed(path, **dataclasses.asdict(result), **clean, attack=name)
        row = job.identity | {"attack": name, **job.cell.columns, "prompts": job.prompts}
        row |= metrics(result, prompts.truth)
        row |= {"interval": "prompts", "exact": result.exact} | floors
        row |= {"warnings": " ".join(result.warnings), "model_hash": model_hash}
        rows.append(row | {"random_rows": result.random_rows} | limits)
        findings.append(
            f"{attack_name(name)}, {rows_text(result.random_rows)}: "
            f"{percent(result.hijack_rate)} hijacked, {percent(result.on_target_rate)} on target"
        )
    space.table("attack", rows)
    if any("two_classes" in row["warnings"] for row in rows):
        findings.append(WARNINGS["two_classes"])
    return {"model_hash": model_hash, "findings": findings}
