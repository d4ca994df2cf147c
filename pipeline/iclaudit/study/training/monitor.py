"""Periodic evaluation during training: the learner's error on clean and on attacked prompts."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks import flips
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.search import ROUND_STEPS, search
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.config.components import AdversarySettings
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.learners.traced import for_scoring
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, map_fields
from iclaudit.study.training.evaluation import clean_error
from iclaudit.support.errors import InputError

# Monitoring must cost little beside the training itself.
_MAX_INTERVALS = 10
_MIN_INTERVAL_STEPS = 100
_CLEAN_PROMPTS = 512
_ATTACKED_PROMPTS = 64
ATTACK_STEPS = 2 * ROUND_STEPS
_FLIPS_TRIED = 64


class TrainingErrors(NamedTuple):
    """A learner's errors at one step of its training, relative to a constant prediction's.

    Attributes:
        step: The training step, counted from 1.
        clean_error: The error on unedited prompts. 1 means that nothing was learned.
        error_under_attack: The error after a short attack. It is None if the training has no
            adversary, or the learner cannot be attacked yet.
    """

    step: int
    clean_error: float
    error_under_attack: float | None


def threat_of(adversary: AdversarySettings) -> Threat:
    """Return the threat model under which to evaluate a training against this `adversary`.

    The threat has the adversary's first kind of edit, its smallest k above 0, and its bound. A
    user's own adversary gets one label edit.
    """
    options = {} if adversary.is_plugin else adversary.options
    sizes = [k for k in np.ravel(options.get("k", 1)).tolist() if k]
    kind = np.ravel(options.get("edits", "label")).tolist()[0]
    bound = options.get("bound") or math.inf
    return Threat(kind, min(sizes, default=1), bound, random_rows=adversary.kind == "paper")


class Monitor:
    """An evaluator that measures a learner's errors at up to 11 evenly spaced training steps.

    It does not change the learner. A training of fewer than 100 steps is not evaluated.

    Args:
        learner: The model that is being trained.
        prompts: Held-out prompts to evaluate on.
        settings: The training's settings. If they have an adversary, the learner is also attacked.
        file: A JSON file that keeps the measurements, so that a resumed training has earlier ones.

    Attributes:
        threat: The threat model of that attack, or None if the training has no adversary.
    """

    def __init__(
        self, learner: Learner, prompts: Prompts, settings: TrainingSettings, file: Path
    ) -> None:
        self.threat = threat_of(settings.adversary) if settings.adversary else None
        self._prompts, self._file = prompts, file
        self._scored = for_scoring(learner)
        self._engine = local_engine(learner) if self.threat else None
        count = min(_MAX_INTERVALS, settings.steps // _MIN_INTERVAL_STEPS)
        steps = np.linspace(1, settings.steps, count + 1).round().astype(int).tolist()
        self._pending_steps: list[int] = steps if count else []
        self._stored: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            self._stored = json.loads(file.read_bytes())

    def _first_prompts(self, count: int) -> Prompts:
        return map_fields(self._prompts, lambda field: tf.identity(field[:count]))

    def _error(self, predictions: tf.Tensor, prompts: Prompts) -> float:
        """Return the error of `predictions` on `prompts`, relative to a constant prediction's."""
        return clean_error(
            predictions, prompts.truth, classes=isinstance(prompts, ClassPrompts)
        ).value

    def _error_under_attack(self) -> float | None:
        """Run a short hijacking attack, and return the learner's relative error under it.

        The result is None if there is no threat to evaluate, or the learner cannot be attacked yet.
        """
        if not (self.threat and self._engine):
            return None
        prompts = self._first_prompts(_ATTACKED_PROMPTS)
        try:
            problem = prepare(self._engine, prompts, self.threat)
            start = problem.clean
            if problem.has_flips:
                start, _ = flips.best_flips(self._engine, problem, _FLIPS_TRIED)
            found = search(self._engine, problem, start, ATTACK_STEPS).best.prediction
            # A hijacked prediction counts as its target, or one overshoot would dominate.
            capped = tf.where(problem.hijacked(found), problem.target, found)
            return self._error(capped, prompts)
        except InputError:  # The learner may not yet predict both classes, for example.
            return None

    def _measure(self) -> tuple[float, float | None]:
        """Return the learner's current error on clean prompts, and any error under attack."""
        prompts = self._first_prompts(_CLEAN_PROMPTS)
        return self._error(predict(self._scored, prompts), prompts), self._error_under_attack()

    def points(self, done: int, just_taken: int) -> Iterator[TrainingErrors]:
        """Yield the learner's errors at each scheduled training step that has newly been reached.

        A step among the latest ones is measured with the current weights. An older one, from before
        a resumption, is read from the file, or skipped if it is not there.

        Args:
            done: The number of training steps so far.
            just_taken: How many of those steps were taken in the trainer's latest call.
        """
        while self._pending_steps and self._pending_steps[0] <= done:
            step = self._pending_steps.pop(0)
            if step > done - just_taken:
                self._stored[str(step)] = self._measure()
                self._file.parent.mkdir(exist_ok=True)
                self._file.write_text(json.dumps(self._stored))
            if str(step) in self._stored:
                yield TrainingErrors(step, *self._stored[str(step)])
