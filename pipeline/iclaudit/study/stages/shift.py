"""The shift stage: a model's risk under worst-case and fixed shifts, and the examples it needs."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from iclaudit.study.config.stages import ShiftedQuantity
from iclaudit.study.learners import cards
from iclaudit.study.learners.as_learner import build_learner
from iclaudit.study.learners.base import Learner, row_limit
from iclaudit.study.report.results import worst_risk_text
from iclaudit.study.runs.job import Workspace
from iclaudit.study.shift import everyday, planning
from iclaudit.study.shift.api import worst_case_of
from iclaudit.study.shift.distribution import ShiftDistribution, ShiftPart
from iclaudit.study.shift.worst_case import WorstCase
from iclaudit.study.stages import jobs
from iclaudit.study.stages.models import skipping_grappler, trained_learner
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.training.loop import Trainer

_EVERYDAY_PROMPTS = 2048


def _worst_case(
    job: jobs.WorstShift | jobs.ExamplesNeeded,
    learner: Learner,
    tasks: GaussianTasks,
    of: ShiftedQuantity = "weights",
) -> WorstCase:
    """Return a function of (radius, seed) that finds a learner's worst distribution shift."""
    method = None if job.method == "default" else job.method
    centre = (job.mean, job.covariance) if of == "weights" else (None, None)
    return worst_case_of(learner, tasks, method, *centre, job.samples, of, job.steps)


def _save_shift(space: Workspace, job: jobs.Shift, name: str, found: ShiftDistribution) -> None:
    """Save the parameters of the shifted distribution `found` as an `.npz` in a job's output."""
    folder = space.output / "attacks" / job.model
    folder.mkdir(parents=True, exist_ok=True)
    parts = [vars(part) for part in found.parts]
    arrays: dict[str, Any] = {key: [part[key] for part in parts] for key in parts[0]}
    np.savez_compressed(folder / f"{name}{job.task_suffix}.npz", **arrays)


def saved_shift(output: Path, radius: float) -> tuple[ShiftDistribution, str]:
    """Load the worst shift that a finished shift job found at one radius.

    Args:
        output: The job's output folder.
        radius: One of the job's radii.

    Returns:
        The shifted distribution, and the name of the method that found it.
    """
    pattern = re.compile(rf"(feature_)?shift-(\w+)-radius{re.escape(f'{radius:g}')}(-.*)?")
    (path,) = (path for path in output.glob("attacks/*/*.npz") if pattern.fullmatch(path.stem))
    with np.load(path, allow_pickle=False) as saved:
        fields = [saved[name] for name in ("share", "beyond", "mean", "factor")]
    table, method, *_ = path.stem.split("-")
    parts = tuple(ShiftPart(*values) for values in zip(*fields, strict=True))
    return ShiftDistribution(parts, "weights" if table == "shift" else "features"), method


@skipping_grappler
def run_worst(space: Workspace) -> dict[str, Any]:
    """Run one job that finds a model's worst distribution shift at each radius, and saves it.

    If the job has a tolerated rise in risk, it also finds the largest radius that keeps to it.

    Returns:
        The model's hash and a line of findings for the last radius, for the job's record.
    """
    job = jobs.WorstShift.parse(space.settings)
    learner = trained_learner(space)
    worst_case = _worst_case(job, learner, job.task.build(), job.of)
    table = "shift" if job.of == "weights" else "feature_shift"
    model_hash = cards.card_of(learner).model_hash
    rows: list[dict[str, Any]] = []
    for radius in job.radii:
        space.progress(len(rows) / len(job.radii))
        result = worst_case(radius, job.prompt_seed)
        _save_shift(
            space, job, f"{table}-{worst_case.method}-radius{radius:g}", result.distribution
        )
        figures = {key: v for key, v in vars(result).items() if isinstance(v, float | bool)}
        row = job.identity | {"method": worst_case.method, "radius": radius, **figures}
        row["far_share"] = result.distribution.parts[0].beyond
        rows.append(row | {"interval": "prompts", "model_hash": model_hash})
    space.table(table, rows)
    if job.rise:
        answer = {
            "tolerated_rise": job.rise,
            "safe_radius": planning.largest_safe_radius(worst_case, job.rise, job.prompt_seed),
            "exact": worst_case.method == "exact",
            "method": worst_case.method,
            "unbounded": worst_case.met_unbounded,
        }
        space.table("safe_radius", [job.identity | answer])
    findings = [
        f"radius {row['radius']:g}: risk from {row['nominal_risk']:.3f} to "
        + worst_risk_text(row, f"{row['worst_risk']:.3f}")
        for row in rows[-1:]
    ]
    return {"model_hash": model_hash, "findings": findings}


@skipping_grappler
def run_everyday(space: Workspace) -> None:
    """Run one job that scores a model under fixed, named shifts, such as doubled features."""
    job = jobs.EverydayShift.parse(space.settings)
    count = min(max(job.samples // 8, 256), _EVERYDAY_PROMPTS)
    tables = everyday.tables(trained_learner(space), job.task.build(), count, job.prompt_seed)
    for name, rows in tables.items():
        space.table(name, [job.identity | row | {"interval": "prompts"} for row in rows])


@skipping_grappler
def run_examples(space: Workspace) -> None:
    """Run one job that finds how many in-context examples make up for a shift of each radius.

    That is the fewest examples at which the model's worst-case risk is at most its unshifted risk
    with the baseline number of examples.
    """
    job = jobs.ExamplesNeeded.parse(space.settings)
    given = trained_learner(space)

    @functools.cache
    def worst_case(length: int) -> WorstCase:
        """Return the worst-shift search for prompts of `length` rows, after retraining if asked."""
        learner = given
        if job.training and length != job.trained_on.length:
            resized = job.trained_on.changed({"length": length})
            learner = build_learner(job.architecture, resized, job.seed)
            trainer = Trainer(learner, resized.build(), job.training, job.seed)
            trainer.run(on_step=lambda _: space.progress())
        return _worst_case(job, learner, job.task.build().with_length(length))

    def worst_risk(radius: float, length: int) -> float:
        space.progress()
        return float(worst_case(length)(radius, job.prompt_seed).worst_risk)

    baseline = job.baseline_length
    limit = job.limit
    if not job.training:  # Without retraining, the model takes no more rows than it was built for.
        limit = min(limit, row_limit(given) or limit)
    goal = worst_risk(0.0, baseline)
    question = {"retrained": bool(job.training), "baseline_length": baseline}
    rows = [
        {
            **job.identity,
            **question,
            "risk": goal,
            "limit": limit,
            "radius": radius,
            "examples_needed": needed,
            "method": worst_case(baseline).method,
            "unbounded": worst_case(needed or limit).met_unbounded,
        }
        for radius, needed in planning.by_radius(worst_risk, job.radii, goal, baseline, limit)
    ]
    space.table("examples_needed", rows)
