"""Transfer attacks: the effect on one learner of the edits that were made against another."""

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
"""The arrays of an attack's result and of its clean prompts, by name, as a run saves them."""
SquaredErrors = dict[str, NDArray[np.float64]]
"""For each measure, such as "tae", the squared error on each prompt, [B]."""
ERRORS_FILE = "errors.npz"  # A transfer job saves its squared errors here, for the report.


def squared_errors(attacked: Any, clean: Any, target: Any, truth: Any) -> SquaredErrors:
    """Return each prompt's squared distance to the target and to the truth, with and without edits.

    Args:
        attacked: The predictions on the edited prompts, [B].
        clean: The predictions on the unedited prompts, [B].
        target: The attack's targets, [B].
        truth: The queries' true labels, [B].

    Returns:
        The targeted attack errors "tae" and "no_attack_tae", and the ground-truth errors "gte" and
        "no_attack_gte".
    """
    gaps = {"tae": attacked - target, "gte": attacked - truth}
    gaps |= {"no_attack_tae": clean - target, "no_attack_gte": clean - truth}
    return {name: np.square(gap, dtype=np.float64) for name, gap in gaps.items()}


def transfer(
    victim: Engine, edits: Saved, tolerance: float, own: Saved | None
) -> tuple[dict[str, Any], SquaredErrors]:
    """Measure how well the edits that were made against another learner hijack a victim learner.

    Args:
        victim: The attack steps, bound to the learner that is shown the edits.
        edits: The saved result of an attack on the other learner.
        tolerance: How near to the target a prediction must come to count as on target.
        own: The saved result of the `strong` attack on the victim itself, if the run has one. It
            gives the share of prompts that only the transferred edits hijack.

    Returns:
        The columns of a row of transfer.csv, and each prompt's squared errors. The errors are empty
        unless the attack had a target.
    """
    goal = str(edits.get("goal", "target"))
    clean = Prompts(edits["x"], edits["y"], edits["query"])
    if goal == "wrong_class":
        clean = ClassPrompts(*clean)
    target = edits["target"]
    # The goal "away" saves NaN as its target, which `prepare` would refuse.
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
