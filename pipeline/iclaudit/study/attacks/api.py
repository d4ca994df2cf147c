"""Hijacking from Python."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from iclaudit.study.attacks.engine import Engine, local_engine
from iclaudit.study.attacks.fewest_rows import fewest_rows
from iclaudit.study.attacks.own import OwnAttack, run_own
from iclaudit.study.attacks.problem import Problem, pose_threat
from iclaudit.study.attacks.result import HijackResult, verified
from iclaudit.study.attacks.suite import Suite
from iclaudit.study.attacks.threat import Threat, targets
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS, DEFAULT_TOLERANCE, MAX_ATTACK_STEPS
from iclaudit.study.config.stages import ATTACKS, known_attack
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import check_fits
from iclaudit.study.tasks.prompts import Prompts, checked
from iclaudit.support.errors import InputError


@dataclasses.dataclass(frozen=True)
class RowsNeeded:
    """For each prompt: the rows needed (-1 if no hijack was found), and the edit that shows it."""

    rows_needed: NDArray[np.int32]
    exact: NDArray[np.bool_]
    x_adv: NDArray[np.float32]
    y_adv: NDArray[np.float32]
    prediction: NDArray[np.float32]


def prepare(
    engine: Engine,
    prompts: Prompts,
    threat: Threat,
    target: ArrayLike | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
) -> Problem:
    """Checks the caller's input, and poses the problem with the engine's clean predictions."""
    prompts = checked(prompts)
    count, rows, features = prompts.x.shape
    check_fits(engine.learner, rows, features)
    goal = np.asarray(targets(prompts, seed=seed) if target is None else target, np.float32)
    if goal.shape not in ((), (count,)) or not np.isfinite(goal).all():
        raise InputError(f"target must be one finite number, or one for each of {count} prompts.")
    if not 0 <= tolerance < np.inf:
        raise InputError(f"tolerance must be at least 0, not {tolerance}.")
    draft = pose_threat(prompts, tf.zeros(count), goal, threat, tolerance, seed)
    clean = engine.score(draft, draft.cells)
    if clean.shape != (count,) or not np.isfinite(clean).all():
        raise InputError("The learner must give one finite prediction for each clean prompt.")
    return pose_threat(prompts, clean, goal, threat, tolerance, seed)


def _check_steps(steps: int) -> None:
    if not 1 <= steps <= MAX_ATTACK_STEPS:
        raise InputError(f"steps must be from 1 to {MAX_ATTACK_STEPS:,}, not {steps}.")


def run_attacks(
    suite: Suite, attacks: Sequence[str], threat: Threat, seed: int
) -> dict[str, HijackResult]:
    """Runs our attacks and a user's own, and leaves out those that do not apply."""
    found = suite.run(*(attack for attack in attacks if attack in ATTACKS))
    return {
        attack: found[attack] if attack in ATTACKS else run_own(attack, suite, threat, seed)
        for attack in attacks
        if attack in found or attack not in ATTACKS
    }


def _posed(
    model: Any,
    prompts: Prompts,
    threat: Threat,
    target: ArrayLike | None,
    alpha: float | None,
    tolerance: float,
    seed: int,
) -> tuple[Engine, Problem]:
    prompts = checked(prompts)
    if alpha is not None:
        if target is not None:
            raise InputError("alpha sets the default target. Pass a target or alpha, not both.")
        target = targets(prompts, alpha, seed=seed)
    engine = local_engine(as_learner(model, prompts.x.shape[1:]))
    return engine, prepare(engine, prompts, threat, target, tolerance, seed)


def hijack(
    learner: Any,
    prompts: Prompts,
    threat: Threat,
    target: ArrayLike | None = None,
    *,
    attack: str | OwnAttack = "strong",
    alpha: float | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    steps: int = DEFAULT_ATTACK_STEPS,
    seed: int = 0,
) -> HijackResult:
    """Edits each prompt so that the prediction lands on `target`.

    Args:
        learner: A learner, a model's folder, "ridge", "ols", or any model that an audit takes.
        prompts: What to attack.
        threat: Which edits the attacker may make.
        target: One number, or one for each prompt. By default, the label under an unrelated task.
        attack: "strong", "strong_random_rows", "paper", "closed_form", "gradient_free", or your
            own, as a function or "module:function".
        alpha: The share of the way from the truth to the default target (Anwar et al., eq. 8).
        tolerance: How near to the target counts as on it.
        steps: The search's budget of evaluations for each prompt.
        seed: Decides the default targets, the random rows and the search's draws.

    Example:
        hijack("ridge", sample_prompts(GaussianTasks(), 64), Threat("label", k=1)).hijack_rate
    """
    if not callable(attack):
        known_attack(str(attack))
    _check_steps(steps)
    engine, problem = _posed(learner, prompts, threat, target, alpha, tolerance, seed)
    suite = Suite(engine, problem, steps, random_rows=threat.random_rows)
    if callable(attack):
        return run_own(attack, suite, threat, seed)
    if not (results := run_attacks(suite, [attack], threat, seed)):
        raise InputError(f"The {attack} attack does not apply to this learner and threat.")
    return results[attack]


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
    engine, problem = _posed(learner, prompts, threat, target, alpha, tolerance, seed)
    fewest = fewest_rows(engine, problem, steps)
    result = verified(engine, problem, fewest.point.cells)
    rows = np.where(result.hijacked, result.rows_edited, -1).astype(np.int32)
    return RowsNeeded(rows, fewest.exact.numpy(), result.x_adv, result.y_adv, result.prediction)
