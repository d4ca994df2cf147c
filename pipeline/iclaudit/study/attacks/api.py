"""The public functions that attack an in-context learner: `hijack` and `rows_needed`."""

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
from iclaudit.study.attacks.verification import verified_result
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
    """Return an attack engine for a user's `model`, and the `given` prompts after validation.

    Raises:
        InputError: If the prompts are malformed, or come from rows that the model was trained on.
    """
    prompts = checked(given)
    learner = as_learner(model, prompts.x.shape[1:])
    table = getattr(given.x, "drawn_from", None)
    if table and (card := attached_card(learner)):
        check_unseen("The learner", card.tables_trained_on, table)
    return local_engine(learner), prompts


def _resolve_target(
    prompts: Prompts,
    target: ArrayLike | None,
    alpha: float | None,
    seed: int,
    norm: float | Literal["d"] | None = None,
) -> Any:
    """Return the attack's target: the user's own, or a default one set by `alpha` and `norm`.

    The result is None, which stands for the plain default, if none of the three is given.

    Raises:
        InputError: If a target is given together with `alpha` or `norm`, or for classes.
    """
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
    """Estimate how many rounds the default attack takes, as the total of a progress bar."""
    # The gradient-free search adds a fifth to the budget, and the paper's attack five rounds.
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
    """Edit a few rows of each prompt so that the learner predicts a target, or the wrong class.

    This is the hijacking attack of Anwar et al., "Understanding In-Context Learning of Linear
    Models in Transformers Through an Adversarial Lens": data poisoning of a prompt's examples.

    Args:
        learner: The model to attack: a learner, a model's folder, "zoo:NAME", "ridge", "ols", or
            any model that an audit takes.
        prompts: The clean prompts.
        threat: Which edits the attacker may make.
        target: The wanted prediction, as one number or one for each prompt. By default it is the
            query's label under an unrelated task.
        attack: The method. "strong" is an ensemble of the others and of a multi-start gradient
            search, and "strong_random_rows" is that ensemble on random rows. "paper" is Anwar et
            al.'s gradient descent (section 4.2). "closed_form" solves for the edit of a linear
            learner (their eq. 17 and 18, or the optimal labels). "gradient_free" is a random
            search. Pass your own attack as a function, or as "module:function".
        goal: "target", or "away" to maximise the error with no target. The result's `error` is
            then the largest that was found.
        alpha: How far the default target lies from the true label (0) towards the unrelated task's
            label (1), as in Anwar et al., eq. 8. The default is 1.
        tolerance: How near to the target a prediction must come to count as on target.
        steps: The search's budget of evaluations of the learner, for each prompt.
        seed: Decides the default targets, the random rows and the search's draws.
        target_norm: The norm of the unrelated task's weights. By default it is √d, as for an
            ordinary task. Pass "d" for the value in the paper's text.
        paper_step_scales: The multiples of its published step sizes that the "paper" attack tries.
            Pass 1 for the attack as published.

    Returns:
        The edited prompts, rescored and checked against the threat, with the hijack rate.

    Raises:
        InputError: If an argument is invalid, or the attack does not apply to this learner and
            threat.

    Example:
        hijack("ridge", sample_prompts(GaussianTasks(), 64), Threat("label", k=1)).hijack_rate
    """
    if not callable(attack):
        known_attack(str(attack))
    _check_steps(steps)
    if goal not in get_args(Goal):
        raise InputError(f"Unknown goal {goal!r}. {suggest(str(goal), get_args(Goal))}")
    if goal == "away" and any(each is not None for each in (target, alpha, target_norm)):
        raise InputError(
            "The goal `away` takes no target, so leave out target, alpha and target_norm."
        )
    parsed = AttackOptions.parse(
        {"target_norm": target_norm, "paper_step_scales": paper_step_scales}
    )
    options: dict[str, Any] = {"goal": goal, "tolerance": tolerance, "seed": seed, "steps": steps}
    options["step_scales"] = parsed.paper_step_scales
    total = _expected_rounds(steps, goal) if attack in ("strong", "strong_random_rows") else None
    with progress_bar("Attacking", total) as bar:
        engine, prompts = _engine_and_prompts(learner, prompts)
        target = _resolve_target(prompts, target, alpha, seed, parsed.target_norm)
        options["on_round"] = bar.advance
        results = run_attacks(engine, prompts, threat, [attack], target, **options)
    if not results:
        raise InputError(
            f"The {attack} attack does not apply to this learner and threat. Pass "
            'attack="strong", which always applies.'
        )
    _, result = results[0]
    return result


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
    """Search for the fewest edited rows, up to `threat.k`, that hijack each prompt's prediction.

    Args:
        learner: The model to attack, in any form that `hijack` takes.
        prompts: The clean prompts.
        threat: Which edits the attacker may make. Its `k` is the most rows to try.
        target: The wanted prediction, as one number or one for each prompt. By default it is the
            query's label under an unrelated task, or the wrong class.
        alpha: How far the default target lies from the true label (0) towards the unrelated task's
            label (1), as in Anwar et al., eq. 8. The default is 1.
        tolerance: How near to the target a prediction must come to count as on target.
        steps: The budget of evaluations of the learner, for each prompt and each search.
        seed: Decides the default targets, the random rows and the search's draws.

    Returns:
        Each prompt's count, the edit that achieves it, and whether the count is provably minimal.

    Raises:
        InputError: If an argument is invalid.

    Example:
        rows_needed("ridge", prompts, Threat("label", k=5, bound=2)).rows_needed
    """
    _check_steps(steps)
    engine, prompts = _engine_and_prompts(learner, prompts)
    target = _resolve_target(prompts, target, alpha, seed)
    problem = prepare(engine, prompts, threat, target, tolerance, seed)
    only_flips = isinstance(prompts, ClassPrompts) and threat.kind == "label"
    with progress_bar("Finding the fewest rows"):
        if only_flips and not isinstance(engine.learner, LinearInLabels):
            point, exact = flips.best_flips(engine, problem, max(steps, flips.MAX_SETS_PER_SIZE))
        else:
            _, exact, point = fewest_rows(engine, problem, steps)
    result = verified_result(engine, problem, point.cells)
    rows = np.where(result.hijacked, result.rows_edited, -1).astype(np.int32)
    # A count is no proof if the learner, called again, disagrees with the search on the hijack.
    confirmed = result.hijacked == problem.hijacked(point.prediction).numpy()
    exact = np.asarray(exact) & confirmed & (not result.warnings)
    return RowsNeeded(rows, exact, result.x_adv, result.y_adv, result.prediction, threat)
