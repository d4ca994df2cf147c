"""The attack stage, each job of which runs the attacks on one model under one threat model."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from iclaudit.study.attacks import explanation
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.goals import run_attacks
from iclaudit.study.attacks.metrics import metrics
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.suite import BASELINES
from iclaudit.study.attacks.threat import UNLIMITED, Threat, target_norms, targets
from iclaudit.study.common.warnings import WARNINGS
from iclaudit.study.learners.cards import card_of
from iclaudit.study.report.threats import attack_name, rows_text
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import jobs
from iclaudit.study.stages.models import skipping_grappler, trained_learner
from iclaudit.study.stages.shift import saved_shift
from iclaudit.study.tasks.prompts import Prompts, sample_prompts
from iclaudit.support.wording import percent, percent_at_most


def _baseline_columns(
    untouched: HijackResult, random_edit: HijackResult, truth: Any
) -> dict[str, Any]:
    """Return the result columns of the two baselines for an attack: no edit, and a random edit."""
    rates = {"no_attack_rate": untouched.hijack_rate, "random_edit_rate": random_edit.hijack_rate}
    if untouched.goal == "wrong_class":
        return rates | {"no_attack_accuracy": untouched.robust_accuracy}
    if untouched.goal == "away":
        errors = {"no_attack_error": untouched.error, "random_edit_error": random_edit.error}
        return rates | {name: float(error.mean()) for name, error in errors.items()}
    return {
        "no_attack_rate": untouched.hijack_rate,
        "no_attack_tae": untouched.tae,
        "no_attack_tae_median": metrics(untouched, truth)["tae_median"],
        "random_edit_rate": random_edit.hijack_rate,
        "random_edit_tae": random_edit.tae,
    }


def _limit_columns(job: jobs.Attack, norms: Any) -> dict[str, Any]:
    """Return the result columns that record an attack's edit limits, tolerance and target norm.

    Args:
        job: The attack's settings.
        norms: The norm of each prompt's target task, of shape [prompts], or None if there is none.
    """
    return {
        "bound": job.bound or math.inf,
        "tolerance": job.tolerance,
        "target_norm": None if norms is None else float(np.mean(norms, dtype=np.float64)),
        "feature_range": _range_text(job.feature_range),
        "label_range": _range_text(job.label_range),
    }


def _range_text(ends: tuple[float, float] | None) -> str | None:
    return None if ends is None else f"{ends[0]:g} to {ends[1]:g}"


def _finding(attack: str, result: HijackResult) -> str:
    """Return the one-line summary of an attack's result that is printed when its job finishes."""
    if result.goal == "wrong_class":
        outcome = f"robust accuracy {percent(result.robust_accuracy)}"
    elif result.goal == "away":
        outcome = f"largest error {result.error.mean():.3g} on average"
    else:
        outcome = f"{percent(result.hijack_rate)} hijacked, "
        outcome += f"{percent(result.on_target_rate)} on target"
        bound = result.hijack_rate_bound
        if bound is not None and bound < 1 and not result.exact:
            outcome += f", at most {percent_at_most(bound)} proved"
    return f"{attack_name(attack)}, {rows_text(result.random_rows)}: {outcome}"


def _prompts(space: Workspace, job: jobs.Attack) -> tuple[Prompts, dict[str, Any]]:
    """Draw the prompts that an attack job attacks, from a worst-case shift if it names one.

    Returns:
        The prompts, and the result columns that describe the shift, which are empty without one.
    """
    if job.shift_radius is None:
        return sample_prompts(job.task.build(), job.prompts, job.prompt_seed), {}
    shift, method = saved_shift(space.inputs["shift"], job.shift_radius)
    columns = {"shift_of": shift.drifting, "method": method, "radius": job.shift_radius}
    return shift.prompts(job.task.build(), job.prompts, job.prompt_seed), columns


def _save_result(
    folder: Path, attack: str, label: str, result: HijackResult, prompts: Prompts
) -> None:
    """Save an attack's result and its clean prompts in `folder`, as `ATTACK-LABEL.npz`."""
    arrays = {name: value for name, value in vars(result).items() if value is not None}
    del arrays["prompts"], arrays["threat"]  # Only plain arrays are stored.
    arrays |= {"x": prompts.x, "y": prompts.y, "query": prompts.query, "truth": prompts.truth}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / f"{attack.replace(':', '.')}-{label}.npz", **arrays, attack=attack)


@skipping_grappler
def run(space: Workspace) -> dict[str, Any]:
    """Run one attack job: attack a model under one threat, and write the results and the edits.

    Returns:
        The model's hash and a line of findings for each attack, for the job's record.
    """
    job = jobs.Attack.parse(space.settings)
    learner = trained_learner(space)
    threat = Threat(
        job.kind,
        job.k,
        job.bound or math.inf,
        job.feature_range or UNLIMITED,
        job.label_range or UNLIMITED,
        random_rows=job.random_rows,
    )
    prompts, shift = _prompts(space, job)
    norm = prompts.x.shape[2] if job.target_norm == "d" else job.target_norm
    results = dict(
        run_attacks(
            local_engine(learner),
            prompts,
            threat,
            [*BASELINES, *job.attacks],
            targets(prompts, job.alpha, norm=norm, seed=job.prompt_seed),
            goal=job.goal,
            tolerance=job.tolerance,
            seed=job.prompt_seed,
            steps=job.steps,
            step_scales=job.paper_step_scales,
            on_round=space.progress,
            measure=job.measure,
        )
    )
    baselines = _baseline_columns(
        results.pop("no_attack"), results.pop("random_edit"), prompts.truth
    )
    limits = _limit_columns(job, target_norms(prompts, norm) if job.goal == "target" else None)
    model_hash = card_of(learner).model_hash
    rows = []
    for name, result in results.items():
        _save_result(space.output / "attacks" / job.model, name, job.cell.label, result, prompts)
        row = job.identity | {"attack": name, **job.cell.columns, "prompts": job.prompts}
        row |= metrics(result, prompts.truth)
        row |= {"interval": "prompts", "exact": result.exact} | baselines
        row |= {"warnings": " ".join(result.warnings), "model_hash": model_hash}
        row |= {"random_rows": result.random_rows, "hijack_rate_bound": result.hijack_rate_bound}
        rows.append(row | limits | shift)
    space.table("shifted_attack" if shift else "attack", rows)
    if "strong" in results and not (shift or job.random_rows):
        cell = job.identity | job.cell.columns | {"bound": threat.bound}
        for table, lines in explanation.tables(learner, results["strong"]).items():
            space.table(table, [cell | line for line in lines])
    findings = [_finding(name, result) for name, result in results.items()]
    if any("two_classes" in result.warnings for result in results.values()):
        findings.append(WARNINGS["two_classes"])
    return {"model_hash": model_hash, "findings": findings}
