"""The built-in hijacking attacks and their baselines, as the methods of one class, `Suite`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from iclaudit.study.attacks import closed_form, flips, paper
from iclaudit.study.attacks.engine import Engine, compiling_ahead, update_where
from iclaudit.study.attacks.gradient_descent import GradientDescentState
from iclaudit.study.attacks.problem import Problem, ScoredEdit, from_cells, select, to_cells
from iclaudit.study.attacks.result import HijackResult
from iclaudit.study.attacks.search import SearchState, search, undo_overshoot
from iclaudit.study.attacks.verification import verified_result
from iclaudit.study.common import randomness
from iclaudit.study.common.warnings import THRESHOLD
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS, PAPER_STEP_SCALES
from iclaudit.study.config.stages import STRONG_KEEPS, Measure, in_running_order
from iclaudit.study.learners.base import LinearInLabels, has_gradients, predict
from iclaudit.study.learners.graph_cache import is_built_in
from iclaudit.study.learners.trimmed import Trimmed
from iclaudit.study.tasks.prompts import Prompts

BASELINES = ("no_attack", "random_edit")  # The baselines that any attack must beat.
# The warning is to fire wherever the true gain is above 5 points, and the estimate is rough.
_GAIN_WORTH_A_WARNING = 0.035

WarningMasks = dict[str, tf.Tensor]
"""For each warning's name, a mask [B] of the prompts that trigger the warning."""


class _BestEdits(NamedTuple):
    """The best edits that an attack has found so far for each prompt, by two measures.

    Attributes:
        best: The edit that the hijack rate counts. Any hijack, even an overshoot, beats a miss.
        nearest: The edit that predicts nearest to the target, which the targeted error counts.
    """

    best: ScoredEdit
    nearest: ScoredEdit

    def updated_with(self, problem: Problem, *candidates: ScoredEdit) -> "_BestEdits":
        """Return the best and the nearest edits among the current ones and the `candidates`."""
        best, nearest = self
        for candidate in candidates:
            best = problem.better_of(candidate, best)
            nearest = problem.nearer_of(candidate, nearest)
        return _BestEdits(best, nearest)


class EarlierAttacks(NamedTuple):
    """The output of attacks that have already run on a problem, for later attacks to reuse.

    Attributes:
        paper_runs: The runs of Anwar et al.'s attack, one for each step size.
        results: Finished results. `strong` keeps any of their edits that beats its own.
    """

    paper_runs: Sequence[GradientDescentState] = ()
    results: Sequence[HijackResult] = ()


_NO_EARLIER_ATTACKS = EarlierAttacks()


@dataclasses.dataclass(frozen=True)
class Suite:
    """The built-in hijacking attacks, set up for one learner and one batch of prompts.

    Each attack is a method, which returns None if the attack does not apply.

    Args:
        engine: The attack steps, bound to the learner under attack.
        problem: The prompts, their targets and the threat.
        steps: A search's budget of evaluations of the learner, for each prompt.
        step_scales: The multiples of its published step sizes that Anwar et al.'s attack tries.
        on_round: A callback for progress, called before each round of an attack.
        random_rows: Whether the problem is already restricted to randomly drawn rows.
        measure: The metric by which Anwar et al.'s attack picks the edit that it returns.
        classifies: Whether the labels are the classes -1 and 1.
    """

    engine: Engine
    problem: Problem
    steps: int = DEFAULT_ATTACK_STEPS
    step_scales: Sequence[float] = PAPER_STEP_SCALES
    on_round: Callable[[], None] = lambda: None
    random_rows: bool = False
    measure: Measure = "hijack_rate"
    classifies: bool = False

    @property
    def _has_exact_solution(self) -> bool:
        """True if only labels may change and the learner is linear in the labels."""
        linear = isinstance(self.engine.learner, LinearInLabels)
        return linear and bool(tf.reduce_all(closed_form.labels_only(self.problem)))

    @property
    def _only_flips(self) -> bool:
        """True if flipping class labels is the only edit that the threat allows."""
        return self.classifies and bool(tf.reduce_all(closed_form.labels_only(self.problem)))

    @property
    def _paper_applies(self) -> bool:
        """True if Anwar et al.'s attack can run, which needs gradients and continuous edits."""
        return has_gradients(self.engine.learner) and not self._only_flips

    def run(self, *names: str) -> dict[str, HijackResult]:
        """Run the attacks with these `names`, and return the result of each one that applies.

        The order of the names makes no difference, since `strong` always runs after the attacks
        whose edits it reuses.
        """
        paper_runs: Sequence[GradientDescentState] = ()
        if "paper" in names and self._paper_applies:
            paper_runs = self._run_paper(self.problem)
        found: dict[str, HijackResult] = {}
        attacks: dict[str, Callable[[EarlierAttacks], HijackResult | None]] = {
            "closed_form": lambda _: self.closed_form(),
            "gradient_free": lambda _: self.gradient_free(),
            "no_attack": lambda _: self.no_attack(),
            "random_edit": lambda _: self.random_edit(),
            "paper": self.paper,
            "strong_random_rows": self.strong_random_rows,
            "strong": self.strong,
        }
        for name in in_running_order(names):
            reusable = [result for other, result in found.items() if other in STRONG_KEEPS]
            result = attacks[name](EarlierAttacks(paper_runs, reusable))
            if result is not None:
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
        """Verify and rescore an attack's edit, and return it as a result with all its warnings.

        Args:
            cells: The edited rows, [B, n, d + 1].
            nearest_cells: The edit that came nearest to the target, if that is another one.
            exact: Whether the attack is provably optimal. The claim is dropped if the learner's
                graph disagrees with an eager call.
            warnings: The names of the warnings that the attack itself raised.
            random_rows: Whether the attack edited random rows, whatever the threat allowed.
        """
        labels = self.problem.cells[:, :, -1].numpy()
        if self.classifies:  # A class that is wrong already needs no edit.
            wrong = self.problem.hijacked(self.problem.clean_prediction)
            cells = select(wrong, self.problem.cells, tf.convert_to_tensor(cells))
            nearest_cells = None
        elif len(np.unique(labels)) == 2 and labels.size > 2:
            warnings += ("two_classes",)
        learner = self.engine.learner
        _, rows, columns = self.problem.cells.shape
        if isinstance(learner, Trimmed) and not learner.is_exact(rows, columns - 1):
            warnings += ("heuristic",)
        result = verified_result(self.engine, self.problem, cells, nearest_cells)
        # A random learner always disagrees with its graph, so a second warning would mislead.
        if "not_deterministic" not in warnings:
            warnings += result.warnings
        return dataclasses.replace(
            result,
            exact=exact and not result.warnings,
            warnings=warnings,
            random_rows=random_rows or self.random_rows,
        )

    def no_attack(self) -> HijackResult:
        """Score the unedited prompts, as a baseline for the attacks."""
        return self.result(self.problem.cells)

    def random_edit(self) -> HijackResult:
        """Run the random baseline, which writes Gaussian noise of ordinary size into k random rows.

        A class label is flipped instead.
        """
        problem = self.problem
        noise = randomness.normal(randomness.fold(problem.key, 2**30), problem.cells.shape[1:])
        values = tf.where(problem.two_valued, -problem.cells, noise * problem.scale)
        cells = problem.project(values, problem.random_rows())
        return self.result(cells, random_rows=True)

    def closed_form(self) -> HijackResult | None:
        """Run the closed-form attack, or return None if no formula covers the learner and threat.

        A learner that is linear in the labels gets the optimal edit of labels. Otherwise, one that
        takes a single gradient step gets the one-row edit of Anwar et al., eq. 17 and 18.
        """
        cells = closed_form.closed_form_edits(self.engine.learner, self.problem)
        if cells is None:
            return None
        chooses_rows = closed_form.has_best_label_edits(self.engine.learner, self.problem)
        return self.result(cells, exact=self._has_exact_solution, random_rows=not chooses_rows)

    def paper(self, earlier: EarlierAttacks = _NO_EARLIER_ATTACKS) -> HijackResult | None:
        """Run the gradient descent attack of Anwar et al. (section 4.2) on k random rows.

        Args:
            earlier: If it holds runs of this attack, they are used and not repeated.

        Returns:
            The result at the best step size. None if the learner has no gradients, or if flips are
            the only edits allowed.
        """
        if not self._paper_applies:
            return None
        runs = earlier.paper_runs
        if not runs:
            runs = self._run_paper(self.problem)
        nearest = paper.best_run(self.problem.ranked_by_distance, [run.nearest for run in runs])
        best = paper.best_run(self.problem, [run.best for run in runs])
        if self.measure == "tae":
            best = nearest
        return self.result(best.cells, nearest.cells, random_rows=True)

    def _run_paper(self, problem: Problem) -> list[GradientDescentState]:
        return paper.paper_runs(self.engine, problem, self.step_scales, self.on_round)

    def gradient_free(self) -> HijackResult:
        """Run the black-box attack: a random search that needs only the learner's predictions."""
        found = self._search(self.problem.clean, self.steps, gradients=False)
        return self._result_without_overshoot(_BestEdits(found.best, found.nearest))

    def _result_without_overshoot(
        self, edits: _BestEdits, warnings: tuple[str, ...] = ()
    ) -> HijackResult:
        """Shrink the edits whose predictions overshoot the target, and return the final result."""
        engine, problem = self.engine, self.problem
        best = undo_overshoot(engine, problem, edits.best)

        def shrink_to_nearest(point: ScoredEdit, part: Problem) -> ScoredEdit:
            return undo_overshoot(engine, part.ranked_by_distance, point)

        # Where a prediction jumps over the target, it may be nearer just before the jump.
        off_target = tf.abs(best.prediction - problem.target) > problem.tolerance
        before_jump = update_where(off_target, best, shrink_to_nearest, problem)
        nearest = problem.nearer_of(before_jump, edits.nearest)
        return self.result(best.cells, nearest.cells, warnings=warnings)

    def _search(self, start: ScoredEdit, steps: int, *, gradients: bool) -> SearchState:
        return search(
            self.engine, self.problem, start, steps, gradients=gradients, on_round=self.on_round
        )

    def strong_random_rows(self, earlier: EarlierAttacks = _NO_EARLIER_ATTACKS) -> HijackResult:
        """Run the `strong` ensemble of attacks on the k random rows that Anwar et al.'s edits.

        Args:
            earlier: What other attacks found. Only edits of the same random rows are reused.
        """
        problem = self.problem.restricted_to(self.problem.random_rows())
        restricted = dataclasses.replace(self, problem=problem, random_rows=True)
        same_threat = [result for result in earlier.results if result.random_rows]
        return restricted.strong(earlier._replace(results=same_threat))

    def strong(self, earlier: EarlierAttacks = _NO_EARLIER_ATTACKS) -> HijackResult:
        """Run the default attack: an ensemble of attacks that keeps each prompt's best edit.

        Where a closed form or an enumeration of label flips is exact, that is the result.
        Otherwise the ensemble is the multi-start gradient search of `search.search`, the
        gradient-free random search, Anwar et al.'s gradient descent (section 4.2) and any closed
        form. The result has a warning wherever the search may have fallen short.

        Args:
            earlier: What other attacks found on this problem. Their edits join the ensemble's.
        """
        engine, problem = self.engine, self.problem
        if self._has_exact_solution:
            return self.result(closed_form.closed_form_edits(engine.learner, problem), exact=True)

        start = problem.clean
        if problem.has_flips:
            start, enumerated = flips.best_flips(
                engine, problem, max(self.steps, flips.MAX_SETS_PER_SIZE), self.on_round
            )
            all_decided = np.all(enumerated | problem.hijacked(start.prediction))
            if self._only_flips and all_decided and not np.any(self._nondeterministic_prompts()):
                return self.result(start.cells, exact=True)
        with compiling_ahead(engine, problem, with_paper=self._paper_applies):
            found = self._search(start, self.steps, gradients=has_gradients(engine.learner))
        edits = _BestEdits(found.best, found.nearest)
        masks = self._warning_masks(found)
        if has_gradients(engine.learner):
            edits = self._with_gradient_free(edits, masks)
        if self._paper_applies:
            edits = self._with_paper(edits, earlier.paper_runs)
        edits = self._with_closed_form(edits)
        edits = self._with_earlier(edits, earlier.results)
        warnings = tuple(name for name, mask in masks.items() if np.mean(mask) > THRESHOLD)
        if _expected_gain(problem, found.halfway, edits.best.prediction) > _GAIN_WORTH_A_WARNING:
            warnings += ("still_improving",)
        return self._result_without_overshoot(edits, warnings)

    def _with_gradient_free(self, edits: _BestEdits, masks: WarningMasks) -> _BestEdits:
        """Continue from the best edits with a gradient-free search, and return the improved edits.

        The prompts that only this search hijacks are added to `masks`, as a warning.
        """
        # Where gradients were of no use, this search is all there is, and gets a full budget.
        gradients_failed = np.mean(masks["no_gradient"]) > THRESHOLD
        steps = self.steps if gradients_failed else self.steps // 5
        found = self._search(edits.best, steps, gradients=False)
        hijacked_before = self.problem.hijacked(edits.best.prediction)
        hijacked_after = self.problem.hijacked(found.best.prediction)
        masks["beaten_by_gradient_free"] = hijacked_after & ~hijacked_before
        return edits.updated_with(self.problem, found.best, found.nearest)

    def _with_paper(self, edits: _BestEdits, runs: Sequence[GradientDescentState]) -> _BestEdits:
        """Return the best edits after merging in those of Anwar et al.'s gradient descent attack.

        If no `runs` of that attack are given, it is run here on the prompts not yet hijacked.
        """

        def merge(
            edits: _BestEdits, problem: Problem, runs: Sequence[GradientDescentState]
        ) -> _BestEdits:
            for run in runs:
                edits = edits.updated_with(problem, run.best, run.nearest)
            return edits

        def run_and_merge(edits: _BestEdits, problem: Problem) -> _BestEdits:
            return merge(edits, problem, self._run_paper(problem))

        if runs:
            return merge(edits, self.problem, runs)
        missed = ~self.problem.hijacked(edits.best.prediction)
        return update_where(missed, edits, run_and_merge, self.problem)

    def _with_closed_form(self, edits: _BestEdits) -> _BestEdits:
        """Return the best edits after merging in those of the closed-form attack, if it applies."""
        cells = closed_form.closed_form_edits(self.engine.learner, self.problem)
        if cells is None:
            return edits
        candidate = ScoredEdit(cells, self.engine.score(self.problem, cells))
        return edits.updated_with(self.problem, candidate)

    def _with_earlier(self, edits: _BestEdits, results: Sequence[HijackResult]) -> _BestEdits:
        """Return the best edits after merging in those of other attacks' finished `results`."""
        for found in results:
            best = ScoredEdit(to_cells(found.x_adv, found.y_adv), tf.constant(found.prediction))
            nearest_cells = to_cells(found.x_nearest, found.y_nearest)
            nearest = ScoredEdit(nearest_cells, tf.constant(found.nearest_prediction))
            edits = edits.updated_with(self.problem, best, nearest)
        return edits

    def _nondeterministic_prompts(self) -> tf.Tensor:
        """Return a mask [B] of the clean prompts on which two calls of the learner disagree.

        The calls are eager, since a graph would freeze NumPy's random draws. Built-in learners are
        deterministic, and are not called.
        """
        problem, learner = self.problem, self.engine.learner
        if is_built_in(learner):
            return tf.zeros_like(problem.target, tf.bool)
        clean = Prompts(*from_cells(problem.cells), problem.query)
        return tf.abs(predict(learner, clean) - predict(learner, clean)) > problem.rounding_margin

    def _warning_masks(self, found: SearchState) -> WarningMasks:
        """Return masks of the prompts with mostly useless gradients, or with random predictions."""
        return {
            "no_gradient": 2 * found.no_gradient_rounds > found.rounds,
            "not_deterministic": self._nondeterministic_prompts(),
        }


def _expected_gain(problem: Problem, halfway: tf.Tensor, final: tf.Tensor) -> float:
    """Estimate how much a search's hijack rate would rise with five times its budget.

    A search gains about as much from each doubling of its budget. So the estimate counts the
    prompts that the second half of the budget hijacked, and the prompts that twice the second
    half's mean progress on the remaining ones would hijack.

    Args:
        problem: The prompts, their targets and the threat.
        halfway: The best predictions after half of the budget, [B].
        final: The best predictions after the whole budget, [B].
    """
    missed = ~problem.hijacked(final).numpy()
    if not missed.any():
        return 0.0
    progress = np.mean((problem.direction * (final - halfway))[missed])
    within_reach = problem.hijacked(final + 2 * progress * problem.direction)
    return float(min(np.mean(within_reach & ~problem.hijacked(halfway)), missed.mean()))
