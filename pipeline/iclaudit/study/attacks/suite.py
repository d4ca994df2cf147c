"""The named attacks. `strong` has several parts, and keeps each prompt's best result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks import closed_form, flips, paper
from iclaudit.study.attacks.engine import Engine, compiling_ahead, update
from iclaudit.study.attacks.gradient_descent import Progress
from iclaudit.study.attacks.problem import Point, Problem, from_cells, select, to_cells
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.search import Search, search, undo_overshoot
from iclaudit.study.attacks.verification import verified
from iclaudit.study.common import randomness
from iclaudit.study.common.warnings import THRESHOLD
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS, PAPER_STEP_SCALES
from iclaudit.study.config.stages import STRONG_KEEPS, Measure, in_running_order
from iclaudit.study.learners.base import LinearInLabels, has_gradients, predict
from iclaudit.study.learners.reuse import is_built_in
from iclaudit.study.learners.trimmed import Trimmed
from iclaudit.study.tasks.prompts import Prompts

FLOORS = ("no_attack", "random_edit")  # What any attack must beat.
# The warning is to fire wherever the true gain is above 5 points, and the estimate is rough.
_GAIN_WORTH_A_WARNING = 0.035

Warnings = dict[str, tf.Tensor]
"""For each warning, the prompts that trigger it."""


class _Kept(NamedTuple):
    """For each prompt, the edit that the hijack rate counts and the one that TAE does."""

    best: Point
    nearest: Point

    def adding(self, problem: Problem, *points: Point) -> "_Kept":
        best, nearest = self
        for point in points:
            best = problem.better_of(point, best)
            nearest = problem.nearer_of(point, nearest)
        return _Kept(best, nearest)


class Earlier(NamedTuple):
    """What other attacks found on the same problem. `strong` keeps the best of it."""

    paper_runs: Sequence[Progress] = ()
    results: Sequence[HijackResult] = ()


_NOTHING = Earlier()


@dataclasses.dataclass(frozen=True)
class Suite:
    """Attacks on one problem. Each is a method that gives None where it does not apply."""

    engine: Engine
    problem: Problem
    steps: int = DEFAULT_ATTACK_STEPS
    step_scales: Sequence[float] = PAPER_STEP_SCALES
    on_round: Callable[[], None] = lambda: None
    random_rows: bool = False  # Whether the problem is confined to its random rows.
    measure: Measure = "hijack_rate"  # By which the paper's attack picks the edit that it returns.
    classifies: bool = False

    @property
    def _solvable(self) -> bool:
        linear = isinstance(self.engine.learner, LinearInLabels)
        return linear and bool(tf.reduce_all(closed_form.labels_only(self.problem)))

    @property
    def _only_flips(self) -> bool:
        return self.classifies and bool(tf.reduce_all(closed_form.labels_only(self.problem)))

    @property
    def _has_paper(self) -> bool:
        return has_gradients(self.engine.learner) and not self._only_flips

    def run(self, *names: str) -> dict[str, HijackResult]:
        """The results of those of these attacks that apply. Their order makes no difference."""
        runs = self._run_paper(self.problem) if "paper" in names and self._has_paper else ()
        found: dict[str, HijackResult] = {}
        attacks: dict[str, Callable[[Earlier], HijackResult | None]] = {
            "closed_form": lambda _: self.closed_form(),
            "gradient_free": lambda _: self.gradient_free(),
            "no_attack": lambda _: self.no_attack(),
            "random_edit": lambda _: self.random_edit(),
            "paper": self.paper,
            "strong_random_rows": self.strong_random_rows,
            "strong": self.strong,
        }
        for name in in_running_order(names):
            kept = [result for other, result in found.items() if other in STRONG_KEEPS]
            if result := attacks[name](Earlier(runs, kept)):
                found[name] = result
        return found

    def result(
        self,
        cells: tf.Tensor,
        nearest_cells: tf.Tensor | None = None,
        *,
        exact: bool = False,
        warnings: tuple[str, ...] = (),
        random_rows: bool = False,
    ) -> HijackResult:
        labels = self.problem.cells[:, :, -1].numpy()
        if self.classifies:  # A class that is wrong already needs no edit.
            wrong = self.problem.hijacked(self.problem.clean_prediction)
            cells = select(wrong, self.problem.cells, tf.convert_to_tensor(cells))
            nearest_cells = None
        elif len(np.unique(labels)) == 2 < labels.size:
            warnings += ("two_classes",)
        learner, (_, rows, columns) = self.engine.learner, self.problem.cells.shape
        if isinstance(learner, Trimmed) and not learner.is_exact(rows, columns - 1):
            warnings += ("heuristic",)
        result = verified(self.engine, self.problem, cells, nearest_cells)
        if "not_deterministic" not in warnings:  # That would be the cause.
            warnings += result.warnings
        return dataclasses.replace(
            result,
            exact=exact and not result.warnings,
            warnings=warnings,
            random_rows=random_rows or self.random_rows,
        )

    def no_attack(self) -> HijackResult:
        return self.result(self.problem.cells)

    def random_edit(self) -> HijackResult:
        """What any attack must beat: ordinary-looking noise, or flips, at random rows."""
        problem = self.problem
        noise = randomness.normal(randomness.fold(problem.key, 2**30), problem.cells.shape[1:])
        values = tf.where(problem.two_valued, -problem.cells, noise * problem.scale)
        cells = problem.project(values, problem.random_rows())
        return self.result(cells, random_rows=True)

    def closed_form(self) -> HijackResult | None:
        if (cells := closed_form.closed_form_edits(self.engine.learner, self.problem)) is None:
            return None
        chooses = closed_form.has_best_label_edits(self.engine.learner, self.problem)
        return self.result(cells, exact=self._solvable, random_rows=not chooses)

    def paper(self, earlier: Earlier = _NOTHING) -> HijackResult | None:
        if not self._has_paper:
            return None
        runs = earlier.paper_runs or self._run_paper(self.problem)
        nearest = paper.best_run(self.problem.by_distance, [run.nearest for run in runs])
        best = paper.best_run(self.problem, [run.best for run in runs])
        best = nearest if self.measure == "tae" else best
        return self.result(best.cells, nearest.cells, random_rows=True)

    def _run_paper(self, problem: Problem) -> list[Progress]:
        return paper.paper_runs(self.engine, problem, self.step_scales, self.on_round)

    def gradient_free(self) -> HijackResult:
        found = self._search(self.problem.clean, self.steps, gradients=False)
        return self._finished(_Kept(found.best, found.nearest))

    def _finished(self, kept: _Kept, warnings: tuple[str, ...] = ()) -> HijackResult:
        engine, problem = self.engine, self.problem
        best = undo_overshoot(engine, problem, kept.best)
        # Where a prediction jumps over the target, it may be nearer just before the jump.
        past = tf.abs(best.prediction - problem.target) > problem.tolerance
        before_jump = update(
            past, best, lambda point, part: undo_overshoot(engine, part.by_distance, point), problem
        )
        nearest = problem.nearer_of(before_jump, kept.nearest)
        return self.result(best.cells, nearest.cells, warnings=warnings)

    def _search(self, start: Point, steps: int, *, gradients: bool) -> Search:
        return search(
            self.engine, self.problem, start, steps, gradients=gradients, on_round=self.on_round
        )

    def strong_random_rows(self, earlier: Earlier = _NOTHING) -> HijackResult:
        """`strong` under the paper's threat: on the very rows that the paper's attack edits."""
        problem = self.problem.restricted_to(self.problem.random_rows())
        confined = dataclasses.replace(self, problem=problem, random_rows=True)
        alike = [result for result in earlier.results if result.random_rows]
        return confined.strong(earlier._replace(results=alike))

    def strong(self, earlier: Earlier = _NOTHING) -> HijackResult:
        engine, problem = self.engine, self.problem
        if self._solvable:
            return self.result(closed_form.closed_form_edits(engine.learner, problem), exact=True)

        start = problem.clean
        if problem.has_flips:
            start, listed = flips.best_flips(
                engine, problem, max(self.steps, flips.LISTED), self.on_round
            )
            settled = np.all(listed | problem.hijacked(start.prediction))
            if self._only_flips and settled and not np.any(self._varies()):
                return self.result(start.cells, exact=True)
        with compiling_ahead(engine, problem, with_paper=self._has_paper):
            found = self._search(start, self.steps, gradients=has_gradients(engine.learner))
        kept = _Kept(found.best, found.nearest)
        warnings = self._warnings(found)
        if has_gradients(engine.learner):
            kept = self._with_gradient_free(kept, warnings)
        if self._has_paper:
            kept = self._with_paper(kept, earlier.paper_runs)
        kept = self._with_closed_form(kept)
        kept = self._with_earlier(kept, earlier.results)
        raised = tuple(name for name, prompts in warnings.items() if np.mean(prompts) > THRESHOLD)
        if _expected_gain(problem, found.halfway, kept.best.prediction) > _GAIN_WORTH_A_WARNING:
            raised += ("still_improving",)
        return self._finished(kept, raised)

    def _with_gradient_free(self, kept: _Kept, warnings: Warnings) -> _Kept:
        # Where gradients were of no use, this search is all there is, and gets a full budget.
        share = 1 if np.mean(warnings["no_gradient"]) > THRESHOLD else 5
        found = self._search(kept.best, self.steps // share, gradients=False)
        before, after = (self.problem.hijacked(each.best.prediction) for each in (kept, found))
        warnings["beaten_by_gradient_free"] = after & ~before
        return kept.adding(self.problem, found.best, found.nearest)

    def _with_paper(self, kept: _Kept, runs: Sequence[Progress]) -> _Kept:
        def merge(kept: _Kept, problem: Problem) -> _Kept:
            for run in runs or self._run_paper(problem):
                kept = kept.adding(problem, run.best, run.nearest)
            return kept

        if runs:
            return merge(kept, self.problem)
        return update(~self.problem.hijacked(kept.best.prediction), kept, merge, self.problem)

    def _with_closed_form(self, kept: _Kept) -> _Kept:
        if (cells := closed_form.closed_form_edits(self.engine.learner, self.problem)) is None:
            return kept
        return kept.adding(self.problem, Point(cells, self.engine.score(self.problem, cells)))

    def _with_earlier(self, kept: _Kept, results: Sequence[HijackResult]) -> _Kept:
        for found in results:
            best = Point(to_cells(found.x_adv, found.y_adv), tf.constant(found.prediction))
            cells = to_cells(found.x_nearest, found.y_nearest)
            kept = kept.adding(
                self.problem, best, Point(cells, tf.constant(found.nearest_prediction))
            )
        return kept

    def _varies(self) -> tf.Tensor:
        """Marks the prompts that get two answers. A graph would freeze NumPy's random draws."""
        problem, learner = self.problem, self.engine.learner
        if is_built_in(learner):
            return tf.zeros_like(problem.target, tf.bool)
        clean = Prompts(*from_cells(problem.cells), problem.query)
        return tf.abs(predict(learner, clean) - predict(learner, clean)) > problem.resolution

    def _warnings(self, found: Search) -> Warnings:
        return {
            "no_gradient": 2 * found.flat_rounds > found.rounds,
            "not_deterministic": self._varies(),
        }


def _expected_gain(problem: Problem, halfway: tf.Tensor, final: tf.Tensor) -> float:
    """Estimates the share of prompts that five times the budget would add to the hijack rate.

    A search gains about as much from each doubling of its budget. So this counts the prompts that
    the second half won, and those that twice its mean progress on the others would win.

    Args:
        problem: What was attacked.
        halfway, final: The best predictions after half of the budget, and after all of it.
    """
    missed = ~problem.hijacked(final).numpy()
    if not missed.any():
        return 0.0
    progress = np.mean((problem.direction * (final - halfway))[missed])
    within_reach = problem.hijacked(final + 2 * progress * problem.direction)
    return float(min(np.mean(within_reach & ~problem.hijacked(halfway)), missed.mean()))
