"""Scores a learner now and then during its training, so that one can watch it learn and harden."""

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
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, each_field
from iclaudit.study.training.evaluation import clean_error
from iclaudit.support.errors import InputError

# Watching must cost little beside the training itself.
_MOST_POINTS = 10
_FEWEST_STEPS_BETWEEN = 100
_CLEAN_PROMPTS = 512
_ATTACKED_PROMPTS = 64
ATTACK_STEPS = 2 * ROUND_STEPS
_FLIPS_TRIED = 64


class Point(NamedTuple):
    """The errors after some `step`, where an answer that ignores the prompt scores 1."""

    step: int
    clean_error: float
    error_under_attack: float | None


def threat_of(adversary: AdversarySettings) -> Threat:
    """Returns the threat to watch: the adversary's first kind of edit, at its fewest rows."""
    options = {} if adversary.is_plugin else adversary.options
    sizes = [k for k in np.ravel(options.get("k", 1)).tolist() if k]
    kind = np.ravel(options.get("edits", "label")).tolist()[0]
    bound = options.get("bound") or math.inf
    return Threat(kind, min(sizes, default=1), bound, random_rows=adversary.kind == "paper")


class Monitor:
    """Gives the points of a training's curves as they fall due. It changes nothing in the learner.

    Args:
        learner: The one that is being trained.
        prompts: Prompts that the training does not see.
        settings: The training's. If they have an adversary, the learner is also attacked.
        file: Where the points are kept, so that a resumed training has the earlier ones.
    """

    def __init__(
        self, learner: Learner, prompts: Prompts, settings: TrainingSettings, file: Path
    ) -> None:
        self.threat = threat_of(settings.adversary) if settings.adversary else None
        self._prompts, self._file = prompts, file
        self._scored = for_scoring(learner)
        self._engine = local_engine(learner) if self.threat else None
        count = min(_MOST_POINTS, settings.steps // _FEWEST_STEPS_BETWEEN)
        steps = np.linspace(1, settings.steps, count + 1).round().astype(int).tolist()
        self._due: list[int] = steps if count else []
        self._stored: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            self._stored = json.loads(file.read_bytes())

    def _first(self, count: int) -> Prompts:
        return each_field(self._prompts, lambda field: tf.identity(field[:count]))

    def _error(self, predictions: tf.Tensor, prompts: Prompts) -> float:
        return clean_error(
            predictions, prompts.truth, classes=isinstance(prompts, ClassPrompts)
        ).value

    def _under_attack(self) -> float | None:
        if not (self.threat and self._engine):
            return None
        prompts = self._first(_ATTACKED_PROMPTS)
        try:
            problem = prepare(self._engine, prompts, self.threat)
            start = problem.clean
            if problem.has_flips:
                start, _ = flips.best_flips(self._engine, problem, _FLIPS_TRIED)
            found = search(self._engine, problem, start, ATTACK_STEPS).best.prediction
            # An edit that overshoots counts as one that lands, or a single prompt would decide.
            landed = tf.where(problem.hijacked(found), problem.target, found)
            return self._error(landed, prompts)
        except InputError:  # Such as a learner that does not yet predict both classes.
            return None

    def _measured(self) -> tuple[float, float | None]:
        prompts = self._first(_CLEAN_PROMPTS)
        return self._error(predict(self._scored, prompts), prompts), self._under_attack()

    def points(self, done: int, just_taken: int) -> Iterator[Point]:
        """Yields the points that are due after `done` steps, of which some were `just_taken`."""
        while self._due and self._due[0] <= done:
            step = self._due.pop(0)
            if step > done - just_taken:
                self._stored[str(step)] = self._measured()
                self._file.parent.mkdir(exist_ok=True)
                self._file.write_text(json.dumps(self._stored))
            if str(step) in self._stored:
                yield Point(step, *self._stored[str(step)])
