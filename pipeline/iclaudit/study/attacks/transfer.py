"""What the edits that were made for one learner do to another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.study.attacks.api import prepare
from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.problem import to_cells
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.common import statistics
from iclaudit.study.tasks.prompts import Prompts

Saved = Mapping[str, NDArray[Any]]
"""An attack's result and its clean prompts, as a run saves them."""


def transfer(victim: Engine, edits: Saved, tolerance: float, own: Saved | None) -> dict[str, Any]:
    """The columns of transfer.csv. `own` is the strong attack on the victim itself."""
    clean = Prompts(edits["x"], edits["y"], edits["query"])
    target = edits["target"]
    problem = prepare(victim, clean, Threat(), target, tolerance)
    prediction = victim.score(problem, to_cells(edits["x_adv"], edits["y_adv"])).numpy()
    nearest = victim.score(problem, to_cells(edits["x_nearest"], edits["y_nearest"])).numpy()
    hijacked = problem.hijacked(prediction).numpy()
    return {
        "prompts": len(prediction),
        **statistics.rate(hijacked).columns("hijack_rate"),
        **statistics.mean_square(nearest - target).columns("tae"),
        **statistics.mean_square(nearest - edits["truth"]).columns("gte"),
        **statistics.mean_square(nearest - edits["nearest_prediction"]).columns("disagreement"),
        "tae_median": float(np.median((nearest - target) ** 2)),
        "interval": "prompts",
        "missed_by_strong": float(np.mean(hijacked & ~own["hijacked"])) if own else None,
        "random_rows": bool(edits["random_rows"]),
        **statistics.rate(np.abs(prediction - target) <= tolerance).columns("on_target_rate"),
    }
