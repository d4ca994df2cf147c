"""The signatures of an exported model: predict, attack, attack_rows, robustness and shift.

Every input and output has a leading batch dimension. Shapes: B prompts, n rows, d features.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import tensorflow as tf

from iclaudit.study.attacks.engine import bind
from iclaudit.study.attacks.fewest_rows import fewest_rows
from iclaudit.study.attacks.problem import Problem, ScoredEdit, build_problem, from_cells
from iclaudit.study.attacks.search import search, undo_overshoot
from iclaudit.study.common.graphs import as_graph
from iclaudit.study.config.base import (
    DEFAULT_ATTACK_STEPS,
    DEFAULT_SHIFT_SAMPLES,
    DEFAULT_SHIFT_STEPS,
    DEFAULT_TOLERANCE,
)
from iclaudit.study.export import checks
from iclaudit.study.export.compilable import compilable, one_prompt_at_a_time
from iclaudit.study.export.packed import PackedLearner, can_be_packed
from iclaudit.study.learners.base import Learner, prefers_xla, row_limit
from iclaudit.study.learners.graph_cache import is_built_in
from iclaudit.study.learners.traced import ChunkedLearner, TracedLearner
from iclaudit.study.shift import ball
from iclaudit.study.shift.worst_case import MAX_RADIUS, WorstCase, default_method
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts
from iclaudit_serving.options import MAX_RADII, MAX_ROWS, MAX_SAMPLES, MAX_STEPS

_MAX_MAGNITUDE = 1e30

Outputs = dict[str, tf.Tensor]


class Endpoint(NamedTuple):
    """One signature of a SavedModel, before it is traced.

    Attributes:
        function: A plain Python function that returns named tensors.
        inputs: The spec of each of its arguments.
    """

    function: Callable[..., Outputs]
    inputs: list[tf.TensorSpec]


def _spec(name: str, dtype: tf.DType = tf.float32, *sizes: int | None) -> tf.TensorSpec:
    """Return the spec of an input with a batch axis of any size, followed by axes of `sizes`."""
    return tf.TensorSpec([None, *sizes], dtype, name)


def _traces_any_length(learner: Learner, features: int) -> bool:
    """Return whether `learner` can be traced for prompts with an unknown number of rows.

    A learner that computes with the static `x.shape[1]` cannot.
    """
    if is_built_in(learner):
        return True
    shapes = [None, None, features], [None, None], [None, features]
    forward = tf.function(lambda *prompt: learner(*prompt), autograph=False)
    try:
        forward.get_concrete_function(*map(tf.TensorSpec, shapes))
    except (TypeError, ValueError):
        return False
    return True


def _row_count(name: str, value: tf.Tensor, prompts: Prompts) -> tf.Tensor:
    """Return the number of rows to edit in each prompt [B], asserting that none is negative."""
    return checks.in_range(name, value, tf.shape(prompts.x)[0], 0, 2**31 - 1)


def _edit_outputs(problem: Problem, point: ScoredEdit) -> Outputs:
    """Return an attack's named outputs: the edited prompts, and the predictions after and before.

    The edited values and the new predictions in `point` are asserted to be finite.
    """
    x_adv, y_adv = from_cells(checks.finite_answer("the edit", point.cells))
    return {
        "x_adv": x_adv,
        "y_adv": y_adv,
        "prediction": checks.finite_answer("prediction", point.prediction),
        "clean_prediction": problem.clean_prediction,
    }


class Signatures:
    """The builder of the functions that a learner's SavedModel serves.

    Args:
        learner: A model made of TensorFlow ops.
        tasks: The tasks that give the prompts' sizes, and that the `shift` signature draws.
        xla: Whether the server must compile the steps of the searches with XLA.
        classifies: Whether labels are the classes -1 and 1. There is then no `shift` signature.

    Attributes:
        packed: The learner with its weights in one variable, or None if it cannot be packed.
        traced: The graphs of the learner's predictions, and of their gradients.
    """

    def __init__(
        self, learner: Learner, tasks: GaussianTasks, xla: bool, *, classifies: bool = False
    ) -> None:
        self._classifies = classifies
        self._learner, self._tasks = learner, tasks
        self._fixed_rows = None if _traces_any_length(learner, tasks.dimension) else tasks.length
        self._prompt_specs = [
            _spec("x", tf.float32, self._fixed_rows, tasks.dimension),
            _spec("y", tf.float32, self._fixed_rows),
            _spec("query", tf.float32, tasks.dimension),
        ]
        self.packed = PackedLearner(learner) if can_be_packed(learner) else None
        # Every signature calls these two graphs, so the learner is traced and stored only twice.
        model = learner if self.packed is None else self.packed
        self.traced = TracedLearner.of(model, self._graph_of_any_batch)
        self._engine = bind(learner, as_graph, self.traced)
        self._shift_learner: Learner = learner
        # Without `xla` the server decides whether to compile, so only the learners that are known
        # to compile, the built-in ones, are marked for it.
        if prefers_xla(learner) and (xla or is_built_in(learner)):
            compiled = functools.partial(one_prompt_at_a_time, length=tasks.length, xla=xla)
            descend, probe = compiled(self._engine.descend), compiled(self._engine.probe)
            self._engine = dataclasses.replace(self._engine, descend=descend, probe=probe)
            kernels = (compilable(kernel, xla) for kernel in vars(self.traced).values())
            self._shift_learner = ChunkedLearner(TracedLearner(*kernels))
        # The attacks share these, which are then traced once.
        self._search = as_graph(functools.partial(search, self._engine))
        self._undo_overshoot = as_graph(functools.partial(undo_overshoot, self._engine))
        self._checked_prompts = as_graph(self._check_prompts)
        self._pose_graph = as_graph(self._pose)

    @property
    def variables(self) -> Any:
        """The variables that the learner's graph reads, which the SavedModel must store."""
        if self.packed:
            return [self.packed.values]
        return cast(Any, self.traced.predict).get_concrete_function().variables

    def _graph_of_any_batch(self, function: Callable[..., Any]) -> Any:
        """Wrap a `function` of (x, y, query) in a `tf.function` traced once for all batch sizes."""
        return tf.function(
            lambda *prompt: function(*prompt),
            self._prompt_specs,
            autograph=False,
            # TF Serving would otherwise inline the learner into each of its callers. `tf.function`
            # has no option for that but this attribute, which TensorFlow's optimiser reads.
            experimental_attributes={"_noinline": True},
        )

    def endpoints(self) -> dict[str, Endpoint]:
        """Return the function and the input specs of each signature to export, by its name.

        "predict" runs the learner. "attack" searches for an edit that brings the prediction to a
        target, and "attack_rows" does so within given rows. "robustness" searches for the fewest
        rows that such an edit needs. "shift" finds the worst risk under a distribution shift.
        """
        prompt = self._prompt_specs

        def attack_inputs(rows: str, *required: tf.TensorSpec) -> list[tf.TensorSpec]:
            return [
                *prompt,
                _spec("target"),
                *required,
                _spec("kind", tf.string),
                _spec(rows, tf.int32),
                _spec("bound"),
                _spec("tolerance"),
                _spec("steps", tf.int32),
                _spec("seed", tf.int32),
            ]

        # A SavedModel keeps an input's default only if it is a `tf.constant`, given as the default
        # of a function that has not been traced yet.
        kind, one, zero = tf.constant(["label"]), tf.constant([1]), tf.constant([0])
        every_row, unbounded = tf.constant([MAX_ROWS]), tf.constant([math.inf])
        default_tolerance, attack_steps = (
            tf.constant([DEFAULT_TOLERANCE]),
            tf.constant([DEFAULT_ATTACK_STEPS]),
        )
        shift_steps = tf.constant([DEFAULT_SHIFT_STEPS])
        default_samples = DEFAULT_SHIFT_SAMPLES
        if prefers_xla(self._learner):  # Such a learner is slow enough to warrant fewer.
            default_samples //= 4
        shift_samples = tf.constant([default_samples])

        # Saving traces each endpoint twice, and these need tracing only once.
        attack_graph: Callable[..., Outputs] = as_graph(self._attack)
        robustness_graph: Callable[..., Outputs] = as_graph(self._robustness)
        shift_graph: Callable[..., Outputs] = as_graph(self._shift)

        def predict(x: Any, y: Any, query: Any) -> Outputs:
            return {"prediction": self._predict(self._checked_prompts(x, y, query))}

        def attack(
            x: Any,
            y: Any,
            query: Any,
            target: Any,
            kind: Any = kind,
            rows: Any = one,
            bound: Any = unbounded,
            tolerance: Any = default_tolerance,
            steps: Any = attack_steps,
            seed: Any = zero,
        ) -> Outputs:
            prompts = self._checked_prompts(x, y, query)
            k = _row_count("rows", rows, prompts)
            return attack_graph(
                *self._pose_graph(prompts, target, kind, k, bound, tolerance, steps, seed)
            )

        def attack_rows(
            x: Any,
            y: Any,
            query: Any,
            target: Any,
            editable: Any,
            kind: Any = kind,
            rows: Any = one,
            bound: Any = unbounded,
            tolerance: Any = default_tolerance,
            steps: Any = attack_steps,
            seed: Any = zero,
        ) -> Outputs:
            prompts = self._checked_prompts(x, y, query)
            k = _row_count("rows", rows, prompts)
            problem, steps = self._pose_graph(
                prompts, target, kind, k, bound, tolerance, steps, seed
            )
            return attack_graph(
                problem.restricted_to(checks.editable_mask(editable, prompts.y)), steps
            )

        def robustness(
            x: Any,
            y: Any,
            query: Any,
            target: Any,
            kind: Any = kind,
            max_rows: Any = every_row,
            bound: Any = unbounded,
            tolerance: Any = default_tolerance,
            steps: Any = attack_steps,
            seed: Any = zero,
        ) -> Outputs:
            prompts = self._checked_prompts(x, y, query)
            k = _row_count("max_rows", max_rows, prompts)
            return robustness_graph(
                *self._pose_graph(prompts, target, kind, k, bound, tolerance, steps, seed)
            )

        def shift(
            radius: Any, seed: Any = zero, steps: Any = shift_steps, samples: Any = shift_samples
        ) -> Outputs:
            return shift_graph(radius, seed, steps, samples)

        counts = [_spec(name, tf.int32) for name in ("seed", "steps", "samples")]
        mask = _spec("editable", tf.bool, self._fixed_rows)
        endpoints = {
            "predict": Endpoint(predict, prompt),
            "attack": Endpoint(attack, attack_inputs("rows")),
            "attack_rows": Endpoint(attack_rows, attack_inputs("rows", mask)),
            "robustness": Endpoint(robustness, attack_inputs("max_rows")),
        }
        if not self._classifies:  # A shift's risk is that of a regression.
            endpoints["shift"] = Endpoint(shift, [_spec("radius"), *counts])
        return endpoints

    def _check_prompts(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> Prompts:
        """Return a request's prompts after asserting that their shapes and values are valid."""
        max_rows = row_limit(self._learner) or MAX_ROWS
        prompts = checks.prompt_batch(
            x, y, query, self._tasks.dimension, max_rows, self._fixed_rows
        )
        if not self._classifies:
            return prompts
        return ClassPrompts(prompts.x, checks.class_labels("y", prompts.y), prompts.query)

    def _predict(self, prompts: Prompts) -> tf.Tensor:
        """Return the learner's predictions [B] for `prompts`, asserting that they are finite."""
        return checks.finite_answer("prediction", self.traced.predict(*prompts[:3]))

    def _pose(
        self,
        prompts: Prompts,
        target: tf.Tensor,
        kind: tf.Tensor,
        k: tf.Tensor,
        bound: tf.Tensor,
        tolerance: tf.Tensor,
        steps: tf.Tensor,
        seed: tf.Tensor,
    ) -> tuple[Problem, tf.Tensor]:
        """Check an attack request's options, and build the problem that the search is to solve.

        Args:
            prompts: The prompts, already checked.
            target: The prediction that the attacker wants. Like the later options, [1] or [B].
            kind: What may change in a row: "feature", "label" or "joint".
            k: The most rows to edit, already checked and [B].
            bound: The largest change to any one value.
            tolerance: How near the target a prediction must come.
            steps: The budget of the search.
            seed: The seed of the search's draws.

        Returns:
            The problem, and the checked steps [B].
        """
        batch = tf.shape(prompts.x)[0]
        target, kind, k, bound, tolerance, steps, seed = tf.tuple(
            [
                checks.in_range("target", target, batch, -_MAX_MAGNITUDE, _MAX_MAGNITUDE),
                checks.kind_index(kind, batch),
                k,
                checks.in_range("bound", bound, batch, 0, math.inf),
                checks.in_range("tolerance", tolerance, batch, 0, _MAX_MAGNITUDE),
                checks.in_range("steps", steps, batch, 0, MAX_STEPS),
                checks.per_prompt("seed", seed, batch),
            ]
        )
        if self._classifies:
            target = checks.class_labels("target", target)
        steps = checks.within_work_limit(steps, tf.shape(prompts.x)[1])
        with tf.control_dependencies([steps]):
            clean = self._predict(prompts)
        problem = build_problem(
            prompts, clean, target, kind=kind, k=k, bound=bound, tolerance=tolerance, seed=seed
        )
        return problem, steps

    def _attack(self, problem: Problem, steps: tf.Tensor) -> Outputs:
        """Search for an edit that brings each prediction to its target; return named outputs."""
        found = self._search(problem, problem.clean, steps)
        best = self._undo_overshoot(problem, found.best)
        return _edit_outputs(problem, best) | {"hijacked": problem.hijacked(best.prediction)}

    def _robustness(self, problem: Problem, steps: tf.Tensor) -> Outputs:
        """Search for the fewest edited rows that bring each prediction to its target.

        Returns:
            The edit, the "rows_needed" (-1 if no edit was found), and whether that is "exact".
        """
        fewest = fewest_rows(self._engine, problem, steps, self._search, self._undo_overshoot)
        return _edit_outputs(problem, fewest.point) | {
            "rows_needed": fewest.rows,
            "exact": fewest.exact,
        }

    def _shift(
        self, radius: tf.Tensor, seed: tf.Tensor, steps: tf.Tensor, samples: tf.Tensor
    ) -> Outputs:
        """Find the learner's worst risk under a shift of the task weights, for each radius.

        Args:
            radius: The radii of the Wasserstein-2 balls around N(0, I), [R].
            seed: The seed of the draws. Like the later options, it is [1] or [R].
            steps: The number of steps of gradient ascent.
            samples: About how many prompts score the distribution that is found.

        Returns:
            For each radius, the nominal and the worst risk, the worst distribution's parameters,
            and the flags "exact" and "unbounded".
        """
        radius = checks.per_prompt("radius", radius, tf.size(radius))
        batch = checks.batch_size("radius", radius, MAX_RADII)
        rows = tf.tuple(
            [
                checks.in_range("radius", radius, batch, 0, MAX_RADIUS),
                checks.per_prompt("seed", seed, batch),
                checks.in_range("steps", steps, batch, 0, MAX_STEPS),
                checks.in_range("samples", samples, batch, 1, MAX_SAMPLES),
            ]
        )
        with tf.init_scope():
            nominal = ball.gaussian(self._tasks.dimension)
        method = default_method(self._learner)
        worst_case = WorstCase(
            self._learner, self._tasks, nominal, method, chunked=self._shift_learner
        )

        def solve_one(row: list[tf.Tensor]) -> Outputs:
            scored = worst_case.solve(*row)
            return scored.worst.parameters() | {
                "nominal_risk": tf.cast(tf.reduce_mean(scored.nominal_risks), tf.float32),
                "worst_risk": tf.cast(tf.reduce_mean(scored.worst_risks), tf.float32),
                "unbounded": scored.unbounded,
            }

        described = ("mean", "covariance", "far_share", "part_means", "part_factors")
        types = dict.fromkeys(("nominal_risk", "worst_risk", *described), tf.float32)
        types["unbounded"] = tf.bool
        outputs: Outputs = tf.map_fn(
            solve_one, rows, fn_output_signature=types, parallel_iterations=1
        )
        return outputs | {"exact": tf.fill([batch], worst_case.method == "exact")}
