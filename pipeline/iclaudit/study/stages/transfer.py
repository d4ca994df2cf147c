"""The transfer stage: a victim is shown the prompts that were edited for other learners."""

from typing import Any

import numpy as np

from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.transfer import ERRORS_FILE, Saved, transfer
from iclaudit.study.learners.cards import card_of
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import jobs
from iclaudit.study.stages.models import skipping_grappler, trained_learner


def _saved(space: Workspace, model: str, cell: jobs.Cell) -> dict[str, Saved]:
    folder = space.inputs.get(f"attack/{model}/{cell.label}")
    found: dict[str, Saved] = {}
    for path in sorted(folder.glob(f"attacks/{model}/*.npz")) if folder else ():
        with np.load(path, allow_pickle=False) as archive:
            found[str(archive["attack"])] = dict(archive)
    return found


@skipping_grappler
def run(space: Workspace) -> dict[str, Any]:
    job = jobs.Transfer.parse(space.settings)
    engine = local_engine(trained_learner(space))
    rows, errors = [], []
    for source, source_group, kind, k, alpha, suffix in job.sources:
        cell = jobs.Cell(kind, k, alpha, suffix)
        own = _saved(space, job.model, cell).get("strong")
        pair = {"study": job.study, "source": source, "victim": job.model}
        pair |= {"source_group": source_group, "victim_group": job.group}
        for name, edits in _saved(space, source, cell).items():
            space.progress()
            figures, by_prompt = transfer(engine, edits, job.tolerance, own)
            errors.append(by_prompt)
            rows.append({**pair, "attack": name, **cell.columns, **figures})
    space.table("transfer", rows)
    if errors:
        stacked: dict[str, Any] = {name: [each[name] for each in errors] for name in errors[0]}
        np.savez(space.output / ERRORS_FILE, **stacked)
    return {"model_hash": card_of(engine.learner).model_hash}
