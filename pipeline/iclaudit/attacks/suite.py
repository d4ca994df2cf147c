"""The named attacks. `strong` runs all the others too, and keeps each prompt's best result."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from iclaudit.attacks import closed_form, paper
from iclaudit.attacks.engine import Engine, update
from iclaudit.attacks.problem import Point, Problem, to_cells
from iclaudit.attacks.result import HijackResult, verified
from iclaudit.attacks.search import ROUND_STEPS, Search, home_in, search
from iclaudit.config.base import DEFAULT_ATTACK_STEPS, PAPER_STEP_SCALES
from iclaudit.config.stages import ATTACKS
from iclaudit.learners.base import LinearInLabels, is_graph
from iclaudit.support import plugins, randomness
from iclaudit.support.warnings import THRESHOLD


@dataclasses.dataclass
class Suite:
    """Attacks on one problem. Each is a method that gives None where it does not apply."""

    engine: Engine
    problem: Problem
    steps: int = DEFAULT_ATTACK_STEPS
    step_scales: Sequence[float] = PAPER_STEP_SCALES
    on_round: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._paper_runs: list[Point] = []
        self._earlier: list[Point] = []

    @property
    def _solvable(self) -> bool:
        linear = isinstance(self.engine.learner, LinearInLabels)
        return linear and bool(tf.reduce_all(closed_form.labels_only(self.problem)))

    def run(self, name: str) -> HijackResult | None:
        result: HijackResult | None = plugins.resolve(ATTACKS[name])(self)
        if result is not None:
            cells = to_cells(result.x_adv, result.y_adv)
            self._earlier.append(Point(cells, tf.constant(result.prediction)))
        return result

    def result(
        self, cells: tf.Tensor, *, exact: bool = False, warnings: tuple[str, ...] = ()
    ) -> HijackResult:
        checked = verified(self.engine, self.problem, cells)
        return dataclasses.replace(checked, exact=exact, warnings=warnings)

    def no_attack(self) -> HijackResult:
        return self.result(self.problem.cells)

    def random_edit(self) -> HijackResult:
        """The floor for any attack: ordinary-looking noise at random rows."""
        problem = self.problem
        noise = randomness.normal(randomness.fold(problem.key, 2**30), problem.cells.shape[1:])
        return self.result(problem.project(noise * problem.scale, problem.random_rows()))

    def closed_form(self) -> HijackResult | None:
        cells = closed_form.closed_form_edits(self.engine.learner, self.problem)
        return None if cells is None else self.result(cells, exact=self._solvable)

    def paper(self) -> HijackResult | None:
        if not is_graph(self.engine.learner):
            return None
        self._paper_runs = self._run_paper(self.problem)
        return self.result(paper.best_run(self.problem, self._paper_runs).cells)

    def _run_paper(self, problem: Problem) -> list[Point]:
        return paper.paper_runs(self.engine, problem, self.step_scales, self.on_round)

    def gradient_free(self) -> HijackResult:
        found = self._search(self.problem.clean, self.steps, gradients=False)
        return self.result(home_in(self.engine, self.problem, found.best).cells)

    def _search(self, start: Point, steps: int, *, gradients: bool) -> Search:
        return search(
            self.engine, self.problem, start, steps, gradients=gradients, on_round=self.on_round
        )

    def strong(self) -> HijackResult:
        engine, problem = self.engine, self.problem
        formula = closed_form.closed_form_edits(engine.learner, problem)
        if self._solvable:
            return self.result(formula, exact=True)

        differentiable = is_graph(engine.learner)
        found = self._search(problem.clean, self.steps, gradients=differentiable)
        best, symptoms = found.best, self._symptoms(found)
        if differentiable:
            # Where gradients were of no use, this search is all there is, and gets a full budget.
            blind = np.mean(symptoms["no_gradient"]) > THRESHOLD
            best = self._search(best, self.steps // (1 if blind else 5), gradients=False).best
            symptoms["beaten_by_gradient_free"] = problem.hijacked(best.prediction) & ~(
                problem.hijacked(found.best.prediction)
            )
            best = self._with_paper(best)
        if formula is not None:
            best = problem.better_of(Point(formula, engine.score(problem, formula)), best)
        for point in self._earlier:
            best = problem.better_of(point, best)

        warnings = (name for name, seen in symptoms.items() if np.mean(seen) > THRESHOLD)
        return self.result(home_in(engine, problem, best).cells, warnings=tuple(warnings))

    def _with_paper(self, best: Point) -> Point:
        def merge(best: Point, problem: Problem) -> Point:
            runs = self._paper_runs or self._run_paper(problem)
            return functools.reduce(lambda old, new: problem.better_of(new, old), runs, best)

        if self._paper_runs:
            return merge(best, self.problem)
        return update(~self.problem.hijacked(best.prediction), best, merge, self.problem)

    def _symptoms(self, found: Search) -> dict[str, tf.Tensor]:
        problem = self.problem
        first, second = (self.engine.score(problem, problem.cells) for _ in range(2))
        late = found.rounds > int(0.75 * -(-self.steps // ROUND_STEPS))
        hijacked = problem.hijacked(found.best.prediction)
        return {
            "no_gradient": 2 * found.flat_rounds > found.rounds,
            "still_improving": late & hijacked & ~tf.reduce_all(hijacked),
            "not_deterministic": tf.abs(first - second) > problem.resolution,
        }
