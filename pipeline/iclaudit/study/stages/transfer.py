"""The transfer stage, which scores a victim model on prompts that were edited for other models."""

from typing import Any

import numpy as np

from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.transfer import ERRORS_FILE, Saved, transfer
from iclaudit.study.learners.cards import card_of
from iclaudit.study.runs.job import Workspace
from iclaudit.study.stages import jobs
from iclaudit.study.stages.models import skipping_grappler, trained_learner


def _saved_attacks(space: Workspace, model: str, cell: jobs.SweepCell) -> dict[str, Saved]:
    """Load the saved result of each attack on `model` under the threat `cell`, by attack name.

    The result is empty if that attack job is not among this job's inputs.
    """
    folder = space.inputs.get(f"attack/{model}/{cell.label}")
    if folder is None:
        return {}
    found: dict[str, Saved] = {}
    for path in sorted(folder.glob(f"attacks/{model}/*.npz")):
        with np.load(path, allow_pickle=False) as archive:
            found[str(archive["attack"])] = dict(archive)
    return found


@skipping_grappler
def run(space: Workspace) -> dict[str, Any]:
    """Run one transfer job: score the victim on each source's edited prompts, and write the table.

    Returns:
        The victim's hash, for the job's record.
    """
    job = jobs.Transfer.parse(space.settings)
    engine = local_engine(trained_learner(space))
    rows, errors = [], []
    for source, source_group, kind, k, alpha, suffix in job.sources:
        cell = jobs.SweepCell(kind, k, alpha, suffix)
        own = _saved_attacks(space, job.model, cell).get("strong")
        pair = {"study": job.study, "source": source, "victim": job.model}
        pair |= {"source_group": source_group, "victim_group": job.group}
        for name, edits in _saved_attacks(space, source, cell).items():
            space.progress()
            figures, by_prompt = transfer(engine, edits, job.tolerance, own)
            errors.append(by_prompt)
            rows.append({**pair, "attack": name, **cell.columns, **figures})
    space.table("transfer", rows)
    if errors:
        stacked: dict[str, Any] = {name: [each[name] for each in errors] for name in errors[0]}
        np.savez(space.output / ERRORS_FILE, **stacked)
    return {"model_hash": card_of(engine.learner).model_hash}
