"""The named attacks. `strong` has several parts, and keeps each prompt's best result."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from iclaudit.attacks import closed_form, paper
from iclaudit.attacks.engine import Engine, update
from iclaudit.attacks.problem import Point, Problem, to_cells
from iclaudit.attacks.result import HijackResult, verified
from iclaudit.attacks.search import ROUND_STEPS, Search, search, undo_overshoot
from iclaudit.config.base import DEFAULT_ATTACK_STEPS, PAPER_STEP_SCALES
from iclaudit.config.stages import ATTACKS, STRONG_KEEPS, Measure
from iclaudit.learners.base import LinearInLabels, has_gradients
from iclaudit.support import plugins, randomness
from iclaudit.support.warnings import THRESHOLD

Warnings = dict[str, tf.Tensor]
"""For each warning, the prompts that trigger it."""


@dataclasses.dataclass
class Suite:
    """Attacks on one problem. Each is a method that gives None where it does not apply."""

    engine: Engine
    problem: Problem
    steps: int = DEFAULT_ATTACK_STEPS
    step_scales: Sequence[float] = PAPER_STEP_SCALES
    on_round: Callable[[], None] = lambda: None
    random_rows: bool = False  # Whether the problem is confined to its random rows.
    measure: Measure = "hijack_rate"  # By which the paper's attack picks its iterate and step size.

    def __post_init__(self) -> None:
        self._paper_runs: list[Point] = []
        self._earlier: list[HijackResult] = []

    @property
    def _solvable(self) -> bool:
        linear = isinstance(self.engine.learner, LinearInLabels)
        return linear and bool(tf.reduce_all(closed_form.labels_only(self.problem)))

    def run(self, name: str) -> HijackResult | None:
        result: HijackResult | None = plugins.resolve(ATTACKS[name])(self)
        if result is not None and name in STRONG_KEEPS:
            self._earlier.append(result)
        return result

    def result(
        self,
        cells: tf.Tensor,
        *,
        exact: bool = False,
        warnings: tuple[str, ...] = (),
        random_rows: bool = False,
    ) -> HijackResult:
        return dataclasses.replace(
            verified(self.engine, self.problem, cells),
            exact=exact,
            warnings=warnings,
            random_rows=random_rows or self.random_rows,
        )

    def no_attack(self) -> HijackResult:
        return self.result(self.problem.cells)

    def random_edit(self) -> HijackResult:
        """What any attack must beat: ordinary-looking noise at random rows."""
        problem = self.problem
        noise = randomness.normal(randomness.fold(problem.key, 2**30), problem.cells.shape[1:])
        cells = problem.project(noise * problem.scale, problem.random_rows())
        return self.result(cells, random_rows=True)

    def closed_form(self) -> HijackResult | None:
        if (cells := closed_form.closed_form_edits(self.engine.learner, self.problem)) is None:
            return None
        chooses = closed_form.has_best_label_edits(self.engine.learner, self.problem)
        return self.result(cells, exact=self._solvable, random_rows=not chooses)

    def paper(self) -> HijackResult | None:
        if not has_gradients(self.engine.learner):
            return None
        self._paper_runs = self._run_paper(self.problem)
        best = paper.best_run(self.problem, self._paper_runs, self.measure)
        return self.result(best.cells, random_rows=True)

    def _run_paper(self, problem: Problem) -> list[Point]:
        return paper.paper_runs(self.engine, problem, self.step_scales, self.on_round, self.measure)

    def gradient_free(self) -> HijackResult:
        found = self._search(self.problem.clean, self.steps, gradients=False)
        return self.result(undo_overshoot(self.engine, self.problem, found.best).cells)

    def _search(self, start: Point, steps: int, *, gradients: bool) -> Search:
        return search(
            self.engine, self.problem, start, steps, gradients=gradients, on_round=self.on_round
        )

    def strong_random_rows(self) -> HijackResult:
        """`strong` under the paper's threat: on the very rows that the paper's attack edits."""
        problem = self.problem.restricted_to(self.problem.random_rows())
        confined = dataclasses.replace(self, problem=problem, random_rows=True)
        confined._paper_runs = self._paper_runs
        confined._earlier = [result for result in self._earlier if result.random_rows]
        return confined.strong()

    def strong(self) -> HijackResult:
        engine, problem = self.engine, self.problem
        if self._solvable:
            return self.result(closed_form.closed_form_edits(engine.learner, problem), exact=True)

        found = self._search(problem.clean, self.steps, gradients=has_gradients(engine.learner))
        best, warnings = found.best, self._warnings(found)
        if has_gradients(engine.learner):
            best = self._with_gradient_free(best, warnings)
            best = self._with_paper(best)
        best = self._with_closed_form(best)
        best = self._with_earlier(best)
        raised = tuple(name for name, prompts in warnings.items() if np.mean(prompts) > THRESHOLD)
        return self.result(undo_overshoot(engine, problem, best).cells, warnings=raised)

    def _with_gradient_free(self, best: Point, warnings: Warnings) -> Point:
        # Where gradients were of no use, this search is all there is, and gets a full budget.
        share = 1 if np.mean(warnings["no_gradient"]) > THRESHOLD else 5
        better = self._search(best, self.steps // share, gradients=False).best
        before, after = (self.problem.hijacked(point.prediction) for point in (best, better))
        warnings["beaten_by_gradient_free"] = after & ~before
        return better

    def _with_paper(self, best: Point) -> Point:
        def merge(best: Point, problem: Problem) -> Point:
            runs = self._paper_runs or self._run_paper(problem)
            return functools.reduce(lambda old, new: problem.better_of(new, old), runs, best)

        if self._paper_runs:
            return merge(best, self.problem)
        return update(~self.problem.hijacked(best.prediction), best, merge, self.problem)

    def _with_closed_form(self, best: Point) -> Point:
        if (cells := closed_form.closed_form_edits(self.engine.learner, self.problem)) is None:
            return best
        return self.problem.better_of(Point(cells, self.engine.score(self.problem, cells)), best)

    def _with_earlier(self, best: Point) -> Point:
        for result in self._earlier:
            point = Point(to_cells(result.x_adv, result.y_adv), tf.constant(result.prediction))
            best = self.problem.better_of(point, best)
        return best

    def _warnings(self, found: Search) -> Warnings:
        problem = self.problem
        first, second = (self.engine.score(problem, problem.cells) for _ in range(2))
        late = found.rounds > int(0.75 * -(-self.steps // ROUND_STEPS))
        hijacked = problem.hijacked(found.best.prediction)
        return {
            "no_gradient": 2 * found.flat_rounds > found.rounds,
            "still_improving": late & hijacked & ~tf.reduce_all(hijacked),
            "not_deterministic": tf.abs(first - second) > problem.resolution,
        }
