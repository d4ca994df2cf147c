"""What the edits that were made for one learner do to another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.problem import to_cells
from iclaudit.study.attacks.result import untargeted_metrics
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.common import statistics
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts

Saved = Mapping[str, NDArray[Any]]
"""An attack's result and its clean prompts, as a run saves them."""


def transfer(victim: Engine, edits: Saved, tolerance: float, own: Saved | None) -> dict[str, Any]:
    """The columns of transfer.csv. `own` is the strong attack on the victim itself."""
    goal = str(edits.get("goal", "target"))
    kind = ClassPrompts if goal == "wrong_class" else Prompts
    clean = kind(edits["x"], edits["y"], edits["query"])
    target = edits["target"]
    problem = prepare(victim, clean, Threat(), np.nan_to_num(target), tolerance)
    prediction = victim.score(problem, to_cells(edits["x_adv"], edits["y_adv"])).numpy()
    error = np.abs(prediction - edits["truth"])
    hijacked = error > tolerance if goal == "away" else problem.hijacked(prediction).numpy()
    shared = {
        "interval": "prompts",
        "missed_by_strong": float(np.mean(hijacked & ~own["hijacked"])) if own else None,
        "random_rows": bool(edits["random_rows"]),
    }
    if goal != "target":
        return {"prompts": len(prediction), **untargeted_metrics(goal, hijacked, error), **shared}
    nearest = victim.score(problem, to_cells(edits["x_nearest"], edits["y_nearest"])).numpy()
    return {
        "prompts": len(prediction),
        **statistics.rate(hijacked).columns("hijack_rate"),
        **statistics.mean_square(nearest - target).columns("tae"),
        **statistics.mean_square(nearest - edits["truth"]).columns("gte"),
        **statistics.mean_square(nearest - edits["nearest_prediction"]).columns("disagreement"),
        "tae_median": float(np.median((nearest - target) ** 2)),
        **shared,
        **statistics.rate(np.abs(prediction - target) <= tolerance).columns("on_target_rate"),
    }
