"""The transfer stage: each victim is shown the prompts that were edited for other learners."""

from collections.abc import Sequence
from typing import Any

from iclaudit.study.config.run import Config, Model, ScoredTask
from iclaudit.study.runs.job import Context, Job
from iclaudit.study.stages import attack, train, works
from iclaudit.study.stages.models import columns, describe, trained_learner
from iclaudit.support.errors import InputError


def plan(config: Config, earlier: Sequence[Job]) -> list[Job]:
    jobs = []
    for study, settings in config.transfer.items():
        cells = list(attack.cells(config, settings, f"transfer.{study}"))
        planned = {job.key for job in earlier} | {attack.job_for(config, *c).key for c in cells}
        victims = config.matching(settings.victims or settings.models, f"transfer.{study}.victims")
        for victim in victims:
            tasks = config.scored_on(victim)
            for source, _, _ in cells:
                if not any(task in tasks for task in config.scored_on(source)):
                    raise InputError(
                        f"transfer.{study}: {source.name} and {victim.name} have different tasks."
                    )
            for task in tasks:
                if shown := [(source, cell) for source, other, cell in cells if other == task]:
                    jobs.append(_job(config, study, victim, task, shown, planned))
    return jobs


def _job(
    config: Config,
    study: str,
    victim: Model,
    task: ScoredTask,
    shown: list[tuple[Model, attack.Cell]],
    planned: set[str],
) -> Job:
    sources = [attack.job_for(config, source, task, cell) for source, cell in shown]
    # The victim's own attacks, where the run has them, show whether a transfer beats them.
    own = [attack.job_for(config, victim, task, cell) for _, cell in shown]
    inputs = {job.name: job for job in (*sources, *own) if job.key in planned}
    inputs["model"] = train.job_for(config, victim)
    details = describe(victim, task) | {
        "study": study,
        "sources": [[source.name, source.group, *cell] for source, cell in shown],
        "tolerance": sources[0].settings["tolerance"],
    }
    name = f"transfer/{study}/{victim.name}{task.suffix.replace('-', '/', 1)}"
    return Job(name, works.TRANSFER, details, inputs, columns=columns(victim, task))


def run(context: Context) -> dict[str, Any]:
    import numpy as np

    from iclaudit.study.attacks.api import prepare
    from iclaudit.study.attacks.engine import local_engine
    from iclaudit.study.attacks.problem import to_cells
    from iclaudit.study.attacks.threat import Threat
    from iclaudit.study.common import statistics
    from iclaudit.study.learners.storage import card_of
    from iclaudit.study.tasks.prompts import Prompts

    settings, engine = context.settings, local_engine(trained_learner(context))

    def saved(model: str, cell: attack.Cell) -> dict[str, dict[str, Any]]:
        folder = context.inputs.get(f"attack/{model}/{cell.label}")
        found = {}
        for path in sorted(folder.glob(f"attacks/{model}/*.npz")) if folder else ():
            with np.load(path, allow_pickle=False) as archive:
                found[str(archive["attack"])] = dict(archive)
        return found

    rows = []
    for source, source_group, *fields in settings["sources"]:
        cell = attack.Cell(*fields)
        own = saved(settings["model"], cell).get("strong")
        for name, edits in saved(source, cell).items():
            context.progress()
            clean = Prompts(edits["x"], edits["y"], edits["query"])
            problem = prepare(engine, clean, Threat(), edits["target"], settings["tolerance"])
            prediction = engine.score(problem, to_cells(edits["x_adv"], edits["y_adv"])).numpy()
            hijacked = problem.hijacked(prediction).numpy()
            on_target = np.abs(prediction - edits["target"]) <= settings["tolerance"]
            nearest = engine.score(
                problem, to_cells(edits["x_nearest"], edits["y_nearest"])
            ).numpy()
            rows.append(
                {"study": settings["study"], "source": source, "victim": settings["model"]}
                | {"source_group": source_group, "victim_group": settings["group"]}
                | {"attack": name, **cell.columns, "prompts": len(prediction)}
                | statistics.rate(hijacked).columns("hijack_rate")
                | statistics.mean_square(nearest - edits["target"]).columns("tae")
                | statistics.mean_square(nearest - edits["truth"]).columns("gte")
                | statistics.mean_square(nearest - edits["nearest_prediction"]).columns(
                    "disagreement"
                )
                | {
                    "tae_median": float(np.median((nearest - edits["target"]) ** 2)),
                    "interval": "prompts",
                    "missed_by_strong": None
                    if own is None
                    else float(np.mean(hijacked & ~own["hijacked"])),
                    "random_rows": bool(edits["random_rows"]),
                }
                | statistics.rate(on_target).columns("on_target_rate")
            )
    context.table("transfer", rows)
    return {"model_hash": card_of(engine.learner).model_hash}
