"""The driver that runs attacks towards a goal: a target, the wrong class, or the largest error.

It checks the caller's input, runs the attacks, and adds any certified bound to their results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from iclaudit.study.attacks.certificates.api import certificate_of
from iclaudit.study.attacks.certificates.certificate import Certificate, NoCertificateError
from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.own import OwnAttack, run_own
from iclaudit.study.attacks.problem import Problem, problem_from_threat
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.suite import BASELINES, Suite
from iclaudit.study.attacks.threat import UNLIMITED, Threat, targets
from iclaudit.study.config.base import DEFAULT_TOLERANCE
from iclaudit.study.config.stages import ATTACKS
from iclaudit.study.learners.base import check_fits
from iclaudit.study.learners.checks import check_gives_signs, check_graph
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, checked
from iclaudit.support.errors import InputError

ResultsByIndex = dict[int, HijackResult]
"""Each attack's result, under the attack's index in the caller's list."""

# An untargeted attack aims this many label sizes away, and this many times farther whenever it gets
# there. A target that was far from the start would cost float32 the digits that tell edits apart.
_DISTANCE_FACTOR = 100.0
_MAX_DISTANCES_TRIED = 4


def prepare(
    engine: Engine,
    prompts: Prompts,
    threat: Threat,
    target: ArrayLike | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
) -> Problem:
    """Validate an attack's input, compute the clean predictions, and return the `Problem`.

    Args:
        engine: The attack steps, bound to the learner under attack.
        prompts: The clean prompts.
        threat: Which edits the attacker may make.
        target: The wanted prediction, as one number or [B]. By default `targets` draws it.
        tolerance: How far short of the target still counts as a hijack.
        seed: Decides the default targets, the random rows and the attack's draws.

    Raises:
        InputError: If an argument is invalid, or the learner's clean predictions are unusable.
    """
    prompts = checked(prompts)
    count, rows, features = prompts.x.shape
    check_fits(engine.learner, rows, features)
    if target is None:
        target = targets(prompts, seed=seed)
    wanted = np.asarray(target, np.float32)
    if wanted.shape not in ((), (count,)) or not np.isfinite(wanted).all():
        raise InputError(f"target must be one finite number, or one for each of {count} prompts.")
    if not 0 <= tolerance < np.inf:
        raise InputError(f"tolerance must be at least 0, not {tolerance}.")
    if isinstance(prompts, ClassPrompts) and tuple(threat.label_range) != UNLIMITED:
        raise InputError(
            "An edit of a class is a flip, to which no range applies. Leave out label_range."
        )
    # The engine scores only problems, so a draft with placeholder predictions comes first.
    draft = problem_from_threat(prompts, tf.zeros(count), wanted, threat, tolerance, seed)
    clean = engine.score(draft, draft.cells)
    if clean.shape != (count,) or not np.isfinite(clean).all():
        raise InputError("The learner must give one finite prediction for each clean prompt.")
    check_graph(engine.learner, prompts, lambda: clean)
    if isinstance(prompts, ClassPrompts):
        check_gives_signs(engine.learner, prompts, clean)
    return problem_from_threat(prompts, clean, wanted, threat, tolerance, seed)


def _check_untargeted(prompts: Prompts, threat: Threat) -> None:
    """Check that an attack for the largest error has numeric true labels and a bounded threat."""
    if isinstance(prompts, ClassPrompts):
        raise InputError(
            "The goal `away` is for numbers, and these prompts have classes. Leave out the goal "
            "to aim at the wrong class."
        )
    if prompts.label is None:
        raise InputError(
            "The goal `away` measures the error from each query's true label, but the prompts "
            "have no `label`. Give them one."
        )
    edited_ranges = {
        "feature": [threat.feature_range],
        "label": [threat.label_range],
        "joint": [threat.feature_range, threat.label_range],
    }[threat.kind]
    if threat.bound == math.inf and not np.isfinite(edited_ranges).all():
        raise InputError(
            "The goal `away` needs a bound, since the error may otherwise have no limit. Set the "
            "threat's bound, or a finite feature_range or label_range for all that it edits."
        )


def _merge_by_larger_error(up: HijackResult, down: HijackResult, tolerance: float) -> HijackResult:
    """Merge an upward and a downward attack, keeping for each prompt the edit of larger error.

    The merged result has no target, and counts a prompt as hijacked if its error is above
    `tolerance`.
    """
    is_up = up.error >= down.error
    # Transposing puts the prompts on the last axis, where the mask broadcasts.
    arrays: dict[str, Any] = {
        name: np.where(is_up, part.T, vars(down)[name].T).T
        for name, part in vars(up).items()
        if isinstance(part, np.ndarray)
    }
    arrays |= {
        "target": np.full_like(up.target, np.nan),
        "on_target": np.zeros_like(is_up),
        "hijacked": np.maximum(up.error, down.error) > tolerance,
    }
    warnings = tuple(dict.fromkeys(up.warnings + down.warnings))
    exact = up.exact and down.exact
    return dataclasses.replace(up, **arrays, goal="away", warnings=warnings, exact=exact)


def _run_untargeted(
    run_targeted: Callable[[Any], ResultsByIndex],
    clean_prediction: Any,
    label_size: Any,
    tolerance: float,
) -> ResultsByIndex:
    """Maximise each prediction's error, by targeted attacks far above and far below it.

    Args:
        run_targeted: Runs every attack towards the given targets, [B].
        clean_prediction: The predictions without any edit, [B].
        label_size: The unit of the targets' distance from the clean predictions, [B].
        tolerance: The error above which a prompt counts as hijacked.
    """

    def push(side: int) -> ResultsByIndex:
        distance = label_size * _DISTANCE_FACTOR
        for _ in range(_MAX_DISTANCES_TRIED):
            found = run_targeted(clean_prediction + side * distance)
            reached = np.any([result.hijacked for result in found.values()], axis=0)
            if not reached.any():
                return found
            distance = distance * np.where(reached, _DISTANCE_FACTOR, 1)
        # Some prediction reached even the farthest target, so it might go farther still.
        return {index: dataclasses.replace(each, exact=False) for index, each in found.items()}

    up, down = push(1), push(-1)
    return {index: _merge_by_larger_error(up[index], down[index], tolerance) for index in up}


def _may_be_hijacked(
    result: HijackResult, proof: Certificate | None, tolerance: float
) -> NDArray[np.bool_] | None:
    """Return a mask [B] of the prompts that are not proved safe, or None if nothing is proved.

    A prompt is safe if an exact attack failed on it, or if no prediction within its certified
    range would count as a hijack.
    """
    if result.exact:
        return result.hijacked
    # An edit that leaves the range would show that the proof is not about this learner.
    if proof is None or np.any((result.prediction < proof.low) | (result.prediction > proof.high)):
        return None
    assert result.prompts is not None
    if result.goal == "target":
        rises = result.target >= result.clean_prediction
        gap = np.where(rises, result.target - proof.high, proof.low - result.target)
        return np.asarray(result.hijacked | (gap <= tolerance))
    truth = np.asarray(result.prompts.truth)
    if result.goal == "wrong_class":
        return np.asarray(result.hijacked | np.where(truth > 0, proof.low <= 0, proof.high >= 0))
    error = np.maximum(proof.high - truth, truth - proof.low)
    return np.asarray(result.hijacked | (error > tolerance))


def run_attacks(
    engine: Engine,
    prompts: Prompts,
    threat: Threat,
    attacks: Sequence[str | OwnAttack],
    target: ArrayLike | None,
    *,
    goal: str,
    tolerance: float,
    seed: int,
    **options: Any,
) -> list[tuple[Any, HijackResult]]:
    """Run several attacks on the same prompts, and add any certified bound to their results.

    Args:
        engine: The attack steps, bound to the learner under attack.
        prompts: The clean prompts.
        threat: Which edits the attacker may make.
        attacks: Names of built-in attacks or baselines, and users' attacks, each as a function or
            as "module:function".
        target: The wanted prediction, as one number or [B], or None for the default.
        goal: "target", or "away" to ignore `target` and maximise the error.
        tolerance: How far short of the target still counts as a hijack. With "away", the error
            above which a prompt counts as hijacked.
        seed: Decides the default targets, the random rows and the attacks' draws.
        **options: Further arguments of `Suite`, such as `steps`.

    Returns:
        A pair (attack, result) for each attack that applies to this learner and threat, in the
        order of `attacks`.
    """
    classifies = isinstance(prompts, ClassPrompts)
    built_in = [name for name in (*ATTACKS, *BASELINES) if name in attacks]

    def run_targeted(target: ArrayLike | None) -> ResultsByIndex:
        problem = prepare(engine, prompts, threat, target, tolerance, seed)
        suite = Suite(
            engine, problem, random_rows=threat.random_rows, classifies=classifies, **options
        )
        built_in_results: dict[Any, HijackResult] = suite.run(*built_in)
        result_goal: Any = "wrong_class" if classifies else "target"
        results = {}
        for index, attack in enumerate(attacks):
            if attack in built_in:
                result = built_in_results.get(attack)
            else:
                result = run_own(attack, suite, threat, seed)
            if result is not None:
                results[index] = dataclasses.replace(result, prompts=prompts, goal=result_goal)
        return results

    if goal == "away":
        _check_untargeted(prompts, threat)
        problem = prepare(engine, prompts, threat, 0.0, tolerance, seed)
        label_size = problem.scale[:, 0, -1].numpy() + tolerance
        clean_prediction = problem.clean_prediction.numpy()
        found = _run_untargeted(run_targeted, clean_prediction, label_size, tolerance)
    else:
        found = run_targeted(target)

    @functools.cache
    def certificate(random_rows: bool) -> Certificate | None:
        actual_threat = dataclasses.replace(threat, random_rows=random_rows)
        on_chunk = options.get("on_round", lambda: None)
        try:
            return certificate_of(engine.learner, checked(prompts), actual_threat, seed, on_chunk)
        except NoCertificateError:
            return None

    for index, result in found.items():
        # Some attacks edit random rows even where the threat would let them choose.
        actual_threat = dataclasses.replace(threat, random_rows=result.random_rows)
        found[index] = dataclasses.replace(result, threat=actual_threat)
        if attacks[index] not in BASELINES:
            proof = None if result.exact else certificate(result.random_rows)
            unsafe = _may_be_hijacked(result, proof, tolerance)
            found[index] = dataclasses.replace(found[index], may_be_hijacked=unsafe)
    return [(attacks[index], result) for index, result in found.items()]
