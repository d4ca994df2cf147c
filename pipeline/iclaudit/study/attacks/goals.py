"""Runs attacks towards a goal: a target, the wrong class, or the largest error."""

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
from iclaudit.study.attacks.problem import Problem, pose_threat
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.suite import FLOORS, Suite
from iclaudit.study.attacks.threat import UNLIMITED, Threat, targets
from iclaudit.study.config.base import DEFAULT_TOLERANCE
from iclaudit.study.config.stages import ATTACKS
from iclaudit.study.learners.base import check_fits
from iclaudit.study.learners.checks import check_gives_signs, check_graph
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, checked
from iclaudit.support.errors import InputError

Found = dict[Any, HijackResult]

# Without a target, the search aims this many label sizes away, and farther where it gets there.
# A target that was far from the start would cost float32 the digits that tell edits apart.
_FARTHER = 100.0
_TRIES = 4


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
    if isinstance(prompts, ClassPrompts) and tuple(threat.label_range) != UNLIMITED:
        raise InputError("An edit of a class is a flip, so it takes no label_range.")
    draft = pose_threat(prompts, tf.zeros(count), goal, threat, tolerance, seed)
    clean = engine.score(draft, draft.cells)
    if clean.shape != (count,) or not np.isfinite(clean).all():
        raise InputError("The learner must give one finite prediction for each clean prompt.")
    check_graph(engine.learner, prompts, lambda: clean)
    if isinstance(prompts, ClassPrompts):
        check_gives_signs(engine.learner, prompts, clean)
    return pose_threat(prompts, clean, goal, threat, tolerance, seed)


def _check_away(prompts: Prompts, threat: Threat) -> None:
    if isinstance(prompts, ClassPrompts):
        raise InputError("With classes the goal is the wrong class. `away` is for numbers.")
    if prompts.label is None:
        raise InputError("An error needs labelled prompts.")
    ranges = {"feature": threat.feature_range, "label": threat.label_range}
    edited = list(ranges.values()) if threat.kind == "joint" else [ranges[threat.kind]]
    if threat.bound == math.inf and not np.isfinite(edited).all():
        raise InputError("The goal `away` needs a bound, or a range for all that is edited.")


def _larger_error(up: HijackResult, down: HijackResult, tolerance: float) -> HijackResult:
    is_up = up.error >= down.error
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


def _away(toward: Callable[[Any], Found], clean: Any, size: Any, tolerance: float) -> Found:
    """Pushes each prediction as far up as it goes, and as far down, and keeps the worse."""

    def pushed(side: int) -> Found:
        distance = size * _FARTHER
        for _ in range(_TRIES):
            found = toward(clean + side * distance)
            reached = np.any([result.hijacked for result in found.values()], axis=0)
            if not reached.any():
                return found
            distance = distance * np.where(reached, _FARTHER, 1)
        return {name: dataclasses.replace(each, exact=False) for name, each in found.items()}

    up, down = pushed(1), pushed(-1)
    return {name: _larger_error(up[name], down[name], tolerance) for name in up}


def _may_be_hijacked(
    result: HijackResult, proof: Certificate | None, tolerance: float
) -> NDArray[np.bool_] | None:
    """Marks the prompts that the certificate does not protect. None if nothing is proved."""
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
    """Each of these attacks that applies, with its result. `options` are a `Suite`'s."""
    classifies = isinstance(prompts, ClassPrompts)
    ours = [name for name in (*ATTACKS, *FLOORS) if name in attacks]

    def toward(target: ArrayLike | None) -> Found:
        problem = prepare(engine, prompts, threat, target, tolerance, seed)
        suite = Suite(
            engine, problem, random_rows=threat.random_rows, classifies=classifies, **options
        )
        built_in: Found = suite.run(*ours)
        results = [
            built_in.get(attack) if attack in ours else run_own(attack, suite, threat, seed)
            for attack in attacks
        ]
        named: Any = "wrong_class" if classifies else "target"
        return {
            place: dataclasses.replace(result, prompts=prompts, goal=named)
            for place, result in enumerate(results)
            if result
        }

    if goal == "away":
        _check_away(prompts, threat)
        problem = prepare(engine, prompts, threat, 0.0, tolerance, seed)
        size = problem.scale[:, 0, -1].numpy() + tolerance
        found = _away(toward, problem.clean_prediction.numpy(), size, tolerance)
    else:
        found = toward(target)

    @functools.cache
    def certificate(random_rows: bool) -> Certificate | None:
        faced = dataclasses.replace(threat, random_rows=random_rows)
        on_chunk = options.get("on_round", lambda: None)
        try:
            return certificate_of(engine.learner, checked(prompts), faced, seed, on_chunk)
        except NoCertificateError:
            return None

    for place, result in found.items():
        faced = dataclasses.replace(threat, random_rows=result.random_rows)
        found[place] = dataclasses.replace(result, threat=faced)
        if attacks[place] not in FLOORS:
            proof = None if result.exact else certificate(result.random_rows)
            unsafe = _may_be_hijacked(result, proof, tolerance)
            found[place] = dataclasses.replace(found[place], may_be_hijacked=unsafe)
    return [(attacks[place], result) for place, result in found.items()]
