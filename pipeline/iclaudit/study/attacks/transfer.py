"""What the edits that were made for one learner do to another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.metrics import untargeted_metrics
from iclaudit.study.attacks.problem import to_cells
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.common import statistics
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts

Saved = Mapping[str, NDArray[Any]]
"""An attack's result and its clean prompts, as a run saves them."""
SquaredErrors = dict[str, NDArray[np.float64]]
"""For each measure, such as "tae", its value on each prompt."""
ERRORS_FILE = "errors.npz"  # Where a transfer's job keeps those, for the report.


def squared_errors(attacked: Any, clean: Any, target: Any, truth: Any) -> SquaredErrors:
    """Returns each prompt's TAE and GTE, for its `attacked` prediction and for its `clean` one."""
    gaps = {"tae": attacked - target, "gte": attacked - truth}
    gaps |= {"no_attack_tae": clean - target, "no_attack_gte": clean - truth}
    return {name: np.square(gap, dtype=np.float64) for name, gap in gaps.items()}


def transfer(
    victim: Engine, edits: Saved, tolerance: float, own: Saved | None
) -> tuple[dict[str, Any], SquaredErrors]:
    """Shows a `victim` the `edits` that were made for another learner.

    Args:
        tolerance: How near to the target counts as on it.
        own: The strong attack on the victim itself, if the run has one.

    Returns:
        The columns of transfer.csv and, if there is a target, the errors on each prompt.
    """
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
        metrics = untargeted_metrics(goal, hijacked, error)
        return {"prompts": len(prediction), **metrics, **shared}, {}
    nearest = victim.score(problem, to_cells(edits["x_nearest"], edits["y_nearest"])).numpy()
    errors = squared_errors(nearest, problem.clean_prediction.numpy(), target, edits["truth"])
    errors["disagreement"] = np.square(nearest - edits["nearest_prediction"], dtype=np.float64)
    columns = {
        "prompts": len(prediction),
        **statistics.rate(hijacked).columns("hijack_rate"),
        **statistics.mean_square(nearest - target).columns("tae"),
        **statistics.mean_square(nearest - edits["truth"]).columns("gte"),
        **statistics.mean_square(nearest - edits["nearest_prediction"]).columns("disagreement"),
        "tae_median": float(np.median((nearest - target) ** 2)),
        **shared,
        **statistics.rate(np.abs(prediction - target) <= tolerance).columns("on_target_rate"),
    }
    return columns, errors
