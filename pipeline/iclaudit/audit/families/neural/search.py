"""The gradient-based poisoning search, which runs the studies' attack on an audited table."""

import math
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.neural.model import ScaledLearner
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS
from iclaudit.tables.context import Floats

# The search runs in float32, so it aims a little beyond the goal.
_OVERSHOOT = 0.002
# This limits the size of the table for a learner that has no limit of its own on the rows.
_MAX_CELLS = 10_000


class GradientSearch(Search):
    """A poisoning search that follows a neural learner's gradients to edit the fewest rows.

    Each way of meeting the goal for each query, such as moving it up or down, becomes one prompt in
    a batch for the studies' `fewest_rows` attack. Every column must hold numbers.
    """

    cost = 6

    @override
    def applies(self, question: Question) -> bool:
        return (
            isinstance(question.model, ScaledLearner)
            and (question.threat.changes_features or question.threat.changes_labels)
            and all(column.is_numeric for column in question.context.columns)
            and (bool(question.model.traits.max_rows) or question.context.x.size <= _MAX_CELLS)
        )

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        import tensorflow as tf

        from iclaudit.study.attacks.engine import local_engine
        from iclaudit.study.attacks.fewest_rows import fewest_rows
        from iclaudit.study.attacks.goals import prepare
        from iclaudit.study.attacks.threat import Threat
        from iclaudit.study.tasks.prompts import Prompts

        model = question.model
        limits = question.threat.limits
        assert isinstance(model, ScaledLearner)
        query_sides = [
            (query, side) for query in question.unsettled() for side in question.goal.sides(query)
        ]
        queries = np.array([query for query, _ in query_sides])

        def scaled(cells: Floats) -> Floats:
            """Convert `cells` to the learner's units, with infinities clipped to fit float32."""
            return model.to_learner(cells).clip(-1e30, 1e30).astype(np.float32)

        # Each query's row holds its clean prediction as the label, and then its target.
        clean = np.column_stack([question.queries, question.goal.clean.values])[queries]
        targeted = clean.copy()
        targeted[:, -1] += [
            side.weights[0] * side.need * (1 + 2 * _OVERSHOOT) for _, side in query_sides
        ]
        old = question.context.cells()
        points = scaled(clean)
        target = scaled(targeted)[:, -1]
        cells = np.tile(scaled(old), (len(query_sides), 1, 1))
        engine = local_engine(model.learner)
        prompts = Prompts(cells[..., :-1], cells[..., -1], points[:, :-1])
        problem = prepare(engine, prompts, Threat("joint"), target, 0.0, question.seed)

        # The audit's limits replace that threat's. Any padding columns lie before the label.
        padding = cells.shape[-1] - old.shape[1]
        two_valued = np.insert(limits.two_valued, -1, [False] * padding)
        problem = problem.within(*map(scaled, limits.box(old)))._replace(
            k=tf.constant([question.rows_to_try(query) for query in queries], tf.int32),
            tolerance=tf.constant(_OVERSHOOT * np.abs(target - points[:, -1]), tf.float32),
            two_valued=problem.two_valued | two_valued,
        )
        budget_ratio = (question.budget or model.traits.budget) / model.traits.budget
        fewest = fewest_rows(engine, problem, math.ceil(budget_ratio * DEFAULT_ATTACK_STEPS))

        attacked_cells = fewest.point.cells.numpy()
        round_tripped = model.from_learner(cells[0])
        for prompt in np.flatnonzero(fewest.rows > 0):
            new = model.from_learner(attacked_cells[prompt])
            # A cell that changed only by its round trip through float32 has not been edited.
            new = np.where(new != round_tripped, new, old)
            # Rounding whole numbers away from where they were is likelier to keep the gain.
            rounded_away = np.where(new > old, np.ceil(new), np.floor(new))
            outward = np.where(limits.whole, rounded_away, new)
            for wanted in (new, outward):
                edit = question.threat.legal(Edit.of(np.arange(len(old)), wanted))
                if len(edit):
                    yield queries[prompt], edit
