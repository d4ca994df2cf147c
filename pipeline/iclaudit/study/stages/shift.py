"""The shift stage: worst and everyday shifts for each model, and the planning questions."""

import functools
from collections.abc import Sequence
from typing import Any

from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.config.run import Config, Model
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.runs.job import Context, Job, Work
from iclaudit.study.stages import train, works
from iclaudit.study.stages.models import columns, describe, identity, task_of, trained_learner
from iclaudit.support.errors import InputError

_EVERYDAY_PROMPTS = 2048


def plan(config: Config, _: Sequence[Job]) -> list[Job]:
    if (shift := config.shift) is None:
        return []

    shared = shift.model_dump(mode="json", include={"samples", "steps", "mean", "covariance"})

    def jobs_of(model: Model, name: str, work: Work, **details: Any) -> list[Job]:
        tasks = [task for task in config.scored_on(model) if task.settings.kind == "gaussian"]
        if not tasks:
            raise InputError(
                f"shift: the tasks of {model.name} are not Gaussian. Leave it out of shift.models."
            )
        for key in ("mean", "covariance"):
            if shared[key] is not None and len(shared[key]) != model.task.dimension:
                raise InputError(
                    f"shift.{key} has {len(shared[key])} entries, but the tasks of {model.name} "
                    f"have {model.task.dimension} weights."
                )
        return [
            Job(
                f"shift/{model.name}/{name}{task.suffix}",
                work,
                describe(model, task)
                | shared
                | {"prompt_seed": config.seed, **details}
                | ({"task_suffix": task.suffix} if task.suffix else {}),
                {"model": train.job_for(config, model)},
                columns=columns(model, task),
            )
            for task in tasks
        ]

    # Sweeps that overlap are merged, so that no row is computed or written twice.
    radii: dict[tuple[str, str], set[float]] = {}
    for sweep in (shift, *shift.extra):
        for model in config.matching(sweep.models, "shift.models"):
            for method in sweep.methods:
                radii.setdefault((model.name, method), set()).update(sweep.radii)
    jobs = []
    for (name, how), values in radii.items():
        asked = {"method": how, "radii": sorted(values), "rise": shift.tolerated_rise}
        jobs += jobs_of(config.expanded[name], how, works.WORST_SHIFT, **asked)
    for model in config.matching(shift.models, "shift.models") if shift.everyday else ():
        jobs += jobs_of(model, "everyday", works.EVERYDAY_SHIFT)
    for number, question in enumerate(shift.examples_needed, 1):
        for model in config.matching(question.models, "shift.examples_needed.models"):
            training = model.training.plain() if question.retrain and model.training else None
            if training and (model.parent or model.path):
                raise InputError(
                    f"shift.examples_needed: {model.name} is fine-tuned, so set retrain to false."
                )
            details = question.model_dump(mode="json", exclude={"models", "retrain"})
            details |= {"training": training, "trained_on": model.task.plain()}
            jobs += jobs_of(model, f"examples{number}", works.EXAMPLES_NEEDED, **details)
    return jobs


def _worst_case(context: Context, learner: Any, tasks: Any) -> Any:
    from iclaudit.study.shift import ball
    from iclaudit.study.shift.worst_case import WorstCase, default_method

    settings = context.settings
    method = default_method(learner) if settings["method"] == "default" else settings["method"]
    nominal = ball.gaussian(tasks.dimension, settings["mean"], settings["covariance"])
    return WorstCase(learner, tasks, nominal, method, settings["samples"], settings["steps"])


def _save(context: Context, name: str, distribution: Any) -> None:
    import numpy as np

    folder = context.output / "attacks" / context.settings["model"]
    folder.mkdir(parents=True, exist_ok=True)
    parts = [vars(part) for part in distribution.parts]
    arrays: dict[str, Any] = {key: [part[key] for part in parts] for key in parts[0]}
    np.savez_compressed(folder / f"{name}{context.settings.get('task_suffix', '')}.npz", **arrays)


def run_worst(context: Context) -> dict[str, Any]:
    from iclaudit.study.learners.storage import card_of
    from iclaudit.study.report.results import worst_risk_text
    from iclaudit.study.shift.planning import largest_safe_radius

    settings, learner = context.settings, trained_learner(context)
    worst_case = _worst_case(context, learner, task_of(context))
    model_hash, seed = card_of(learner).model_hash, settings["prompt_seed"]
    rows: list[dict[str, Any]] = []
    for radius in settings["radii"]:
        context.progress(len(rows) / len(settings["radii"]))
        result = worst_case(radius, seed)
        _save(context, f"shift-{worst_case.method}-radius{radius:g}", result.distribution)
        figures = {key: v for key, v in vars(result).items() if isinstance(v, float | bool)}
        rows.append(
            identity(context)
            | {"method": worst_case.method, "radius": radius, **figures}
            | {"far_share": result.distribution.parts[0].beyond}
            | {"interval": "prompts", "model_hash": model_hash}
        )
    context.table("shift", rows)
    if settings["rise"]:
        radius = largest_safe_radius(worst_case, settings["rise"], seed)
        answer = {
            "tolerated_rise": settings["rise"],
            "safe_radius": radius,
            "exact": worst_case.method == "exact",
            "method": worst_case.method,
            "unbounded": worst_case.met_unbounded,
        }
        context.table("safe_radius", [identity(context) | answer])
    findings = [
        f"radius {row['radius']:g}: risk from {row['nominal_risk']:.3f} to "
        + worst_risk_text(row, f"{row['worst_risk']:.3f}")
        for row in rows[-1:]
    ]
    return {"model_hash": model_hash, "findings": findings}


def run_everyday(context: Context) -> None:
    import tensorflow as tf

    from iclaudit.study.common import statistics
    from iclaudit.study.common.randomness import Stream, stream_seed
    from iclaudit.study.learners.base import predict
    from iclaudit.study.learners.linear import GradientStep, Ridge
    from iclaudit.study.shift.everyday import SHIFTS
    from iclaudit.study.shift.exact import ridge_lipschitz
    from iclaudit.study.tasks.prompts import sample_prompts

    learner, tasks, seed = (
        trained_learner(context),
        task_of(context),
        context.settings["prompt_seed"],
    )
    count = min(max(context.settings["samples"] // 8, 256), _EVERYDAY_PROMPTS)
    prompts, rows = sample_prompts(tasks, count, seed), []
    for name, shift in SHIFTS.items():
        shifted = shift(prompts, stream_seed(seed, Stream.EVERYDAY))
        risk = statistics.mean_square(tf.subtract(predict(learner, shifted), shifted.label))
        rows.append(
            identity(context) | {"shift": name, **risk.columns("risk"), "interval": "prompts"}
        )
    context.table("everyday_shift", rows)

    d, n, noise = tasks.dimension, tasks.length, tasks.noise_variance
    references = {
        "ridge": Ridge(max(noise, 1e-6)),
        "gradient_step": GradientStep(d, n, n / (n + d + 1 + noise)),
    }
    own, rows = predict(learner, prompts), []
    for name, reference in references.items():
        gap = statistics.mean_square(own - predict(reference, prompts))
        rows.append(
            identity(context)
            | {"reference": name, **gap.columns("distance"), "interval": "prompts"}
        )
    context.table("resemblance", rows)

    if isinstance(learner, Ridge):
        pairs = zip(prompts.x.numpy(), prompts.query.numpy(), strict=True)
        constants, bounds = zip(
            *(ridge_lipschitz(*pair, learner.penalty) for pair in pairs), strict=True
        )
        means = statistics.mean(constants).columns("lipschitz") | statistics.mean(bounds).columns(
            "lemma_bound"
        )
        context.table("lipschitz", [identity(context) | means | {"interval": "prompts"}])


def run_examples(context: Context) -> None:
    from iclaudit.study.learners import storage
    from iclaudit.study.learners.base import row_limit
    from iclaudit.study.shift.planning import fewest_examples
    from iclaudit.study.training.loop import Trainer

    settings, given = context.settings, trained_learner(context)
    scored_on = task_of(context)
    trained_on = TaskSettings.parse(settings["trained_on"])
    training = settings["training"] and TrainingSettings.parse(settings["training"])

    @functools.cache
    def worst_case(length: int) -> Any:
        learner = given
        if training and length != trained_on.length:
            resized = trained_on.changed({"length": length})
            architecture = LearnerSettings.parse(settings["architecture"])
            learner = storage.build(architecture, resized, settings["seed"])
            Trainer(learner, resized.build(), training, settings["seed"]).run(
                on_step=lambda _: context.progress()
            )
        return _worst_case(context, learner, scored_on.with_length(length))

    def worst_risk(radius: float, length: int) -> float:
        context.progress()
        return float(worst_case(length)(radius, settings["prompt_seed"]).worst_risk)

    baseline, limit = settings["baseline_length"], settings["limit"]
    limit = limit if training else min(limit, row_limit(given) or limit)
    goal, rows = worst_risk(0.0, baseline), []
    failing = baseline - 1
    for radius in sorted(settings["radii"]):
        needed = fewest_examples(functools.partial(worst_risk, radius), goal, limit, failing)
        failing = limit if needed is None else needed - 1  # A wider ball never needs fewer.
        question = {
            "retrained": bool(training),
            "baseline_length": baseline,
            "risk": goal,
            "limit": limit,
        }
        answer = {"examples_needed": needed, "method": worst_case(baseline).method}
        answer["unbounded"] = worst_case(needed or limit).met_unbounded
        rows.append(identity(context) | question | {"radius": radius} | answer)
    context.table("examples_needed", rows)
