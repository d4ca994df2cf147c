"""Hijacking from Python."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from iclaudit.study.attacks import flips
from iclaudit.study.attacks.engine import Engine, local_engine
from iclaudit.study.attacks.fewest_rows import fewest_rows
from iclaudit.study.attacks.goals import prepare, run_attacks
from iclaudit.study.attacks.own import OwnAttack
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.rows_needed import RowsNeeded
from iclaudit.study.attacks.search import ROUND_STEPS
from iclaudit.study.attacks.threat import Threat, targets
from iclaudit.study.attacks.verification import verified
from iclaudit.study.config.base import (
    DEFAULT_ATTACK_STEPS,
    DEFAULT_TOLERANCE,
    MAX_ATTACK_STEPS,
    PAPER_STEP_SCALES,
)
from iclaudit.study.config.card import attached_card
from iclaudit.study.config.splits import check_unseen
from iclaudit.study.config.stages import AttackOptions, Goal, known_attack
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import LinearInLabels
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, checked
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.progress import progress_bar


def _check_steps(steps: int) -> None:
    if not 1 <= steps <= MAX_ATTACK_STEPS:
        raise InputError(f"steps must be from 1 to {MAX_ATTACK_STEPS:,}, not {steps}.")


def _engine_and_prompts(model: Any, given: Prompts) -> tuple[Engine, Prompts]:
    prompts = checked(given)
    learner = as_learner(model, prompts.x.shape[1:])
    if (table := getattr(given.x, "drawn_from", None)) and (card := attached_card(learner)):
        check_unseen("The learner", card.tables_trained_on, table)
    return local_engine(learner), prompts


def _target(
    prompts: Prompts,
    target: ArrayLike | None,
    alpha: float | None,
    seed: int,
    norm: float | Literal["d"] | None = None,
) -> Any:
    if isinstance(prompts, ClassPrompts) and target is not None:
        raise InputError("With classes the goal is the wrong class, so leave out the target.")
    if alpha is None and norm is None:
        return target
    if target is not None:
        name = "target_norm" if alpha is None else "alpha"
        raise InputError(f"{name} sets the default target. Pass a target or {name}, not both.")
    length = prompts.x.shape[2] if norm == "d" else norm
    return targets(prompts, 1.0 if alpha is None else alpha, norm=length, seed=seed)


def _expected_rounds(steps: int, goal: Goal) -> float:
    """Estimates the rounds of `strong` for a progress bar: its search, and the others' tries."""
    return (1.2 * steps / ROUND_STEPS + 5) * (2 if goal == "away" else 1)


def hijack(
    learner: Any,
    prompts: Prompts,
    threat: Threat,
    target: ArrayLike | None = None,
    *,
    attack: str | OwnAttack = "strong",
    goal: Goal = "target",
    alpha: float | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    steps: int = DEFAULT_ATTACK_STEPS,
    seed: int = 0,
    target_norm: float | Literal["d"] | None = None,
    paper_step_scales: float | Sequence[float] = PAPER_STEP_SCALES,
) -> HijackResult:
    """Edits each prompt so that the prediction lands on `target` or, with classes, is wrong.

    Args:
        learner: A learner, a model's folder, "zoo:NAME", "ridge", "ols", or what an audit takes.
        prompts: What to attack.
        threat: Which edits the attacker may make.
        target: One number, or one for each prompt. By default, the label under an unrelated task.
        attack: "strong", "strong_random_rows", "paper", "closed_form", "gradient_free", or your
            own, as a function or "module:function".
        goal: With "away" there is no target. The result's `error` is then the largest found.
        alpha: The share of the way from the truth to the default target (Anwar et al., eq. 8).
        tolerance: How near to the target counts as on it.
        steps: The search's budget of evaluations for each prompt.
        seed: Decides the default targets, the random rows and the search's draws.
        target_norm: The length of the weights behind the default target. By default it is √d, as
            for an ordinary task. The paper's text has "d".
        paper_step_scales: The multiples of its published step sizes that the paper's attack tries.
            As published, it is 1.

    Example:
        hijack("ridge", sample_prompts(GaussianTasks(), 64), Threat("label", k=1)).hijack_rate
    """
    if not callable(attack):
        known_attack(str(attack))
    _check_steps(steps)
    if goal not in get_args(Goal):
        raise InputError(f"Unknown goal {goal!r}. {suggest(str(goal), get_args(Goal))}")
    if goal == "away" and any(each is not None for each in (target, alpha, target_norm)):
        raise InputError("The goal `away` takes no target and no alpha or target_norm.")
    published = AttackOptions.parse(
        {"target_norm": target_norm, "paper_step_scales": paper_step_scales}
    )
    options: dict[str, Any] = {"goal": goal, "tolerance": tolerance, "seed": seed, "steps": steps}
    options["step_scales"] = published.paper_step_scales
    total = _expected_rounds(steps, goal) if attack in ("strong", "strong_random_rows") else None
    with progress_bar("Attacking", total) as bar:
        engine, prompts = _engine_and_prompts(learner, prompts)
        target = _target(prompts, target, alpha, seed, published.target_norm)
        options["on_round"] = bar.advance
        results = run_attacks(engine, prompts, threat, [attack], target, **options)
    if not results:
        raise InputError(f"The {attack} attack does not apply to this learner and threat.")
    return results[0][1]


def rows_needed(
    learner: Any,
    prompts: Prompts,
    threat: Threat,
    target: ArrayLike | None = None,
    *,
    alpha: float | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    steps: int = DEFAULT_ATTACK_STEPS,
    seed: int = 0,
) -> RowsNeeded:
    """Finds the fewest rows, up to `threat.k`, that hijack each prompt.

    Args:
        learner, prompts, threat, target, alpha, tolerance, steps, seed: As for `hijack`.

    Example:
        rows_needed("ridge", prompts, Threat("label", k=5, bound=2)).rows_needed
    """
    _check_steps(steps)
    engine, prompts = _engine_and_prompts(learner, prompts)
    target = _target(prompts, target, alpha, seed)
    problem = prepare(engine, prompts, threat, target, tolerance, seed)
    only_flips = isinstance(prompts, ClassPrompts) and threat.kind == "label"
    with progress_bar("Finding the fewest rows"):
        if only_flips and not isinstance(engine.learner, LinearInLabels):
            point, exact = flips.best_flips(engine, problem, max(steps, flips.LISTED))
        else:
            _, exact, point = fewest_rows(engine, problem, steps)
    result = verified(engine, problem, point.cells)
    rows = np.where(result.hijacked, result.rows_edited, -1).astype(np.int32)
    exact = np.asarray(exact) & (not result.warnings)
    return RowsNeeded(rows, exact, result.x_adv, result.y_adv, result.prediction, threat)
