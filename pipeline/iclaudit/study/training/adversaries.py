"""Attacks that edit each batch of prompts during adversarial training.

An adversary maps (learner, prompts, seed) to edited prompts, inside the compiled training step.

Shapes: B prompts, n rows, d features. `cells` [B, n, d + 1] holds each row's features and label.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from typing_extensions import override

from iclaudit.study.attacks import gradient_descent as descent
from iclaudit.study.attacks.adam import Moments, adam_step
from iclaudit.study.attacks.closed_form import labels_only
from iclaudit.study.attacks.engine import scorer
from iclaudit.study.attacks.false_task import false_task_edit, inverse_gram_products
from iclaudit.study.attacks.newton import differentiate, influential_rows, newton_step
from iclaudit.study.attacks.probing import propose
from iclaudit.study.attacks.problem import (
    Problem,
    ScoredEdit,
    Scorer,
    build_problem,
    from_cells,
    problem_from_threat,
    select,
)
from iclaudit.study.attacks.threat import KINDS, Threat
from iclaudit.study.common import randomness
from iclaudit.study.common.graphs import loop
from iclaudit.study.config.base import Kind
from iclaudit.study.learners.base import Learner
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts
from iclaudit.support.errors import InputError

_EditSampler = Callable[["tf.Tensor | int"], tf.Tensor]
"""A function from the index of a draw to randomly edited rows [B, n, d + 1]."""


def _with_cells(prompts: Prompts, cells: tf.Tensor) -> Prompts:
    """Return the prompts with their rows' features and labels taken from `cells` [B, n, d + 1]."""
    x, y = from_cells(cells)
    return prompts._replace(x=x, y=y)


@dataclasses.dataclass(frozen=True)
class PaperAdversary:
    """The training attack of Anwar et al. (sections 4.3 and C.3).

    It sets the editable values of k random rows to zero, and then takes a few steps of gradient
    descent that move the prediction towards the label of an independent task, or the wrong class.

    Args:
        edits: What may change in a row: "feature", "label" or "joint" (both).
        k: The number of rows to edit in each prompt.
        steps: The number of gradient steps.
        step_scale: A multiplier for the default step sizes.
    """

    edits: Kind
    k: int
    steps: int
    step_scale: float

    def __call__(self, learner: Learner, prompts: Prompts, seed: tf.Tensor) -> Prompts:
        """Return the prompts with some rows edited against `learner`, using a stateless `seed`."""
        other_task = tf.random.stateless_normal(prompts.query.shape, seed)
        target = tf.reduce_sum(other_task * prompts.query, axis=1)
        if isinstance(prompts, ClassPrompts):
            if self.edits != "feature":
                raise InputError(
                    "The paper's adversary cannot flip a class. Set the adversary's `edits` to "
                    "feature, or use the `mixed` adversary."
                )
            target = -prompts.truth
        problem = problem_from_threat(
            prompts, prompts.truth, target, Threat(self.edits, self.k, random_rows=True), 0.0, 0
        )
        sizes = self.step_scale * descent.step_sizes(
            problem, descent.FEATURE_STEP, descent.LABEL_STEP
        )
        start = descent.start_from_zero(problem)
        steps = tf.constant(self.steps)
        with_gradient = functools.partial(differentiate, scorer(learner, problem))
        final = descent.gradient_descent(with_gradient, problem, start, sizes, steps)
        return _with_cells(prompts, final.cells)


def _sample_choices(choices: Sequence[int], count: int, seed: tf.Tensor) -> tf.Tensor:
    """Draw `count` entries of `choices` uniformly, with replacement."""
    indices = tf.random.stateless_uniform([count], seed, 0, len(choices), tf.int32)
    return tf.gather(choices, indices)


class _ErrorObjective(NamedTuple):
    """The objective of an untargeted attack: the error of the learner's predictions.

    Attributes:
        score: Maps edited rows [B, n, d + 1] to the learner's predictions [B].
        problem: The prompts and the threat. Its `clean_prediction` holds the true labels.
        classes: Whether the task is binary classification, and not regression.
    """

    score: Scorer
    problem: Problem
    classes: bool

    def ascent_direction(self, prediction: tf.Tensor) -> tf.Tensor:
        """Return the sign [B] of the change to each `prediction` that increases its error.

        In classification this is the sign of the wrong class.
        """
        if self.classes:
            return self.problem.direction
        return tf.sign(prediction - self.problem.clean_prediction)

    def is_at_least_as_bad(self, new: ScoredEdit, old: ScoredEdit) -> tf.Tensor:
        """Return for each prompt whether the edit `new` causes at least the error of `old`."""
        truth = self.problem.clean_prediction
        errors = [
            self.ascent_direction(each.prediction) * (each.prediction - truth)
            for each in (new, old)
        ]
        return errors[0] >= errors[1]

    def unscored(self, cells: tf.Tensor) -> ScoredEdit:
        """Pair the edited rows `cells` with a placeholder prediction of the least error.

        Any edit that is really scored then replaces the placeholder as the worst so far.
        """
        problem = self.problem
        if self.classes:
            return ScoredEdit(cells, -1e30 * problem.direction)
        return ScoredEdit(cells, problem.clean_prediction)


@dataclasses.dataclass(frozen=True)
class MixedAdversary:
    """A training attack that draws a kind of edit and a number of rows for each prompt.

    Every prompt gets a random edit, which needs no call of the learner and teaches it to spot
    outliers. A share of the prompts is then searched for the largest error, in either direction:
    the worst of `probes` random edits, and `steps` gradient steps from there. The random edits and
    the steps are those of the `strong` attack.

    Args:
        edits: The kinds of edit to draw from: "feature", "label" or "joint".
        k: The numbers of edited rows to draw from. A searched prompt has at least one.
        probes: The number of random edits that the search compares.
        steps: The number of gradient steps of the search.
        searched_share: The share of each batch that is searched.
        bound: The largest change to any one value, or None for no bound.
        label_k: If given, replaces `k` for the prompts that draw a label edit.
    """

    edits: Sequence[Kind]
    k: Sequence[int]
    probes: int
    steps: int
    searched_share: float
    bound: float | None
    label_k: Sequence[int] | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, learner: Learner, prompts: Prompts, seed: tf.Tensor) -> Prompts:
        """Return the prompts with some rows edited against `learner`, using a stateless `seed`."""
        count = prompts.x.shape[0]
        searched = round(count * self.searched_share)
        kind_seed, k_seed = randomness.split(seed, 2)
        classes = isinstance(prompts, ClassPrompts)
        kind = _sample_choices([KINDS.index(kind) for kind in self.edits], count, kind_seed)
        k = _sample_choices(self.k, count, k_seed)
        if self.label_k:
            edits_labels = kind == KINDS.index("label")
            k = tf.where(edits_labels, _sample_choices(self.label_k, count, k_seed), k)
        # The truth stands in for the clean prediction, which saves a call of the learner. The
        # target is the wrong class, or else the true label of another prompt.
        problem = build_problem(
            prompts,
            prompts.truth,
            -prompts.truth if classes else tf.roll(prompts.truth, 1, axis=0),
            kind=kind,
            k=tf.where(tf.range(count) < searched, tf.maximum(k, 1), k),
            bound=self.bound or math.inf,
            tolerance=0.0,
            seed=0,
        )
        cells = self._edit_sampler(problem)(0)
        if classes:
            cells = select(labels_only(problem), problem.flipped(problem.random_rows()), cells)
        if searched:
            part = tf.nest.map_structure(lambda field: field[:searched], problem)
            cells = tf.concat([self._search(learner, part, classes), cells[searched:]], axis=0)
        return _with_cells(prompts, cells)

    def _search(self, learner: Learner, problem: Problem, classes: bool) -> tf.Tensor:
        """Return edited rows [B, n, d + 1] that give the learner a large error.

        The search picks the worst of `probes` random edits, and refines it by gradient ascent.
        """
        objective = _ErrorObjective(scorer(learner, problem), problem, classes)
        edit = self._edit_sampler(problem)

        def try_edit(index: tf.Tensor, worst: ScoredEdit) -> tuple[tf.Tensor, ScoredEdit]:
            cells = edit(index)
            trial = ScoredEdit(cells, objective.score(cells))
            return index + 1, select(objective.is_at_least_as_bad(trial, worst), trial, worst)

        start = edit(0)
        if self.probes > 1:
            state = (tf.constant(0), objective.unscored(start))
            start = loop(lambda index, _: index < self.probes, try_edit, state)[1].cells
        if classes:  # Small steps flip nothing, so the most influential labels are flipped at once.
            _, gradient = differentiate(objective.score, problem.cells)
            flipped = problem.flipped(influential_rows(problem, problem.cells, gradient))
            start = select(labels_only(problem), flipped, start)
        return self._ascend(objective, start)

    def _ascend(self, objective: _ErrorObjective, start: tf.Tensor) -> tf.Tensor:
        """Refine the edited rows `start` by trust-region gradient ascent on the learner's error.

        Each of the `steps` steps begins at the worst edit so far, and changes only the rows that
        `start` has edited. The result [B, n, d + 1] is the last proposal, which is not scored.
        """
        problem = objective.problem
        rows = problem.edited_rows(start)

        def ascent_step(
            index: tf.Tensor,
            cells: tf.Tensor,
            worst: ScoredEdit,
            slope: tf.Tensor,
            radius: tf.Tensor,
        ) -> tuple[tf.Tensor, tf.Tensor, ScoredEdit, tf.Tensor, tf.Tensor]:
            prediction, gradient = differentiate(objective.score, cells)
            accepted = objective.is_at_least_as_bad(ScoredEdit(cells, prediction), worst)
            worst, slope = select(
                accepted, (ScoredEdit(cells, prediction), gradient), (worst, slope)
            )
            # The trust region always shrinks, and does so faster after a rejected step.
            radius *= tf.where(accepted, 0.8, 0.35)
            # A distant target makes the Newton step use the whole trust region.
            direction = objective.ascent_direction(worst.prediction)
            far_problem = problem.aimed_at(problem.clean_prediction + 1e3 * direction)
            proposal = newton_step(far_problem, worst, slope, rows, radius)
            return index + 1, proposal, worst, slope, radius

        radius = 0.5 * 4 ** randomness.uniform(randomness.fold(problem.key, -1))
        first = (tf.constant(0), start, objective.unscored(start), tf.zeros_like(start), radius)
        return loop(lambda index, *_: index < self.steps, ascent_step, first)[1]

    def _edit_sampler(self, problem: Problem) -> _EditSampler:
        """Return a function from the index of a draw to a random edit of k rows of each prompt."""

        def edit(index: tf.Tensor | int) -> tf.Tensor:
            keys = randomness.fold(problem.key, index)
            return propose(problem, problem.cells, keys, local=0.0, restarts=1.0)

        return edit


@dataclasses.dataclass(frozen=True)
class CoordinatedAdversary(MixedAdversary):
    """A `MixedAdversary` whose edited rows often act together, and which ascends with Adam.

    Args:
        coordinated_share: The share of the random edits in which all k rows agree on one false
            linear task.
        added_noise: The largest variance of the noise that a third of the regression prompts get
            on all their rows' labels, so that the learner cannot count on clean rows fitting
            exactly.
    """

    coordinated_share: float
    added_noise: float = 0.0

    @override
    def __call__(self, learner: Learner, prompts: Prompts, seed: tf.Tensor) -> Prompts:
        if self.added_noise and not isinstance(prompts, ClassPrompts):
            keys = randomness.keys_from(prompts.y, 0)
            # For a uniform u, max(3u - 2, 0) is 0 for two thirds of the prompts, and else uniform.
            strength = tf.maximum(3 * randomness.uniform(keys, [1]) - 2, 0.0)
            noise_scale = self.added_noise**0.5 * strength
            noise = randomness.normal(randomness.fold(keys, 0), prompts.y.shape[1:])
            prompts = prompts._replace(y=prompts.y + noise_scale * noise)
        return super().__call__(learner, prompts, seed)

    @override
    def _ascend(self, objective: _ErrorObjective, start: tf.Tensor) -> tf.Tensor:
        """Refine the edited rows `start` by `steps` steps of Adam on the learner's error."""
        problem = objective.problem
        rows = problem.edited_rows(start)
        rate = 0.2 * 4 ** randomness.uniform(randomness.fold(problem.key, -1))

        def ascent_step(
            index: tf.Tensor, cells: tf.Tensor, moments: Moments
        ) -> tuple[tf.Tensor, tf.Tensor, Moments]:
            prediction, gradient = differentiate(objective.score, cells)
            error_gradient = objective.ascent_direction(prediction)[:, None, None] * gradient
            return index + 1, *adam_step(
                problem,
                cells,
                error_gradient,
                moments,
                rows=rows,
                rate=rate,
                index=index,
                steps=self.steps,
            )

        first = (tf.constant(0), start, Moments.zeros_like(start))
        return loop(lambda index, *_: index < self.steps, ascent_step, first)[1]

    @override
    def _edit_sampler(self, problem: Problem) -> _EditSampler:
        """Return a function from the index of a draw to a random edit of k rows of each prompt.

        With the probability `coordinated_share`, a prompt's k rows agree on one false linear task.
        """
        independent_edit, solved = super()._edit_sampler(problem), inverse_gram_products(problem)
        heaviness = randomness.uniform(randomness.fold(problem.key, -2))

        def edit(index: tf.Tensor | int) -> tf.Tensor:
            keys = randomness.fold(randomness.fold(problem.key, index), -1)
            coordinated = false_task_edit(problem, solved, keys, heaviness)
            is_chosen = randomness.uniform(keys) < self.coordinated_share
            return select(is_chosen, coordinated, independent_edit(index))

        return edit
