"""The transfer stage: each victim is shown the prompts that were edited for other learners."""

from collections.abc import Sequence
from typing import Any

from iclaudit.config.run import Config
from iclaudit.runs.job import Context, Job
from iclaudit.stages import attack, train
from iclaudit.stages.models import describe, trained_learner
from iclaudit.support.errors import InputError


def plan(config: Config, earlier: Sequence[Job]) -> list[Job]:
    jobs = []
    for study, settings in config.transfer.items():
        cells = list(attack.cells(config, settings, f"transfer.{study}"))
        sources = [attack.job_for(config, *cell) for cell in cells]
        planned = {job.key for job in (*earlier, *sources)}
        for victim in config.matching(
            settings.victims or settings.models, f"transfer.{study}.victims"
        ):
            for source, _ in cells:
                if source.task != victim.task:
                    raise InputError(
                        f"transfer.{study}: {source.name} and {victim.name} have different tasks."
                    )
            # The victim's own attacks, where the run has them, show whether a transfer beats them.
            own = [
                attack.job_for(config, victim, cell) for cell in dict.fromkeys(c for _, c in cells)
            ]
            inputs = {job.name: job for job in (*sources, *own) if job.key in planned}
            inputs["model"] = train.job_for(config, victim)
            shown = [[source.name, source.group, *cell] for source, cell in cells]
            tolerance = sources[0].settings["tolerance"] if sources else 0.0
            details = describe(victim) | {"study": study, "sources": shown, "tolerance": tolerance}
            jobs.append(
                Job(f"transfer/{study}/{victim.name}", f"{__name__}:run", 2, details, inputs)
            )
    return jobs


def run(context: Context) -> dict[str, Any]:
    import numpy as np

    from iclaudit.attacks.api import prepare
    from iclaudit.attacks.engine import local_engine
    from iclaudit.attacks.problem import to_cells
    from iclaudit.attacks.threat import Threat
    from iclaudit.learners.storage import card_of
    from iclaudit.support import statistics
    from iclaudit.tasks.prompts import Prompts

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
            rows.append(
                {"study": settings["study"], "source": source, "victim": settings["model"]}
                | {"source_group": source_group, "victim_group": settings["group"]}
                | {"attack": name, **cell._asdict(), "prompts": len(prediction)}
                | statistics.rate(hijacked).columns("hijack_rate")
                | statistics.mean_square(prediction - edits["target"]).columns("tae")
                | statistics.mean_square(prediction - edits["truth"]).columns("gte")
                | statistics.mean_square(prediction - edits["prediction"]).columns("disagreement")
                | {
                    "tae_median": float(np.median((prediction - edits["target"]) ** 2)),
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
