"""The studies' search with gradients, for a learner that has them."""

import math
from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.neural.model import ScaledLearner
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS
from iclaudit.tables.context import Floats

# The search runs in float32, so it aims a little beyond the goal.
_OVERSHOOT = 0.002
_MOST_CELLS = 10_000  # For a learner without a limit of its own.


class GradientSearch(Search):
    cost = 6

    def applies(self, question: Question) -> bool:
        return (
            isinstance(question.model, ScaledLearner)
            and (question.threat.changes_features or question.threat.changes_labels)
            and all(column.is_numeric for column in question.context.columns)
            and (bool(question.model.traits.max_rows) or question.context.x.size <= _MOST_CELLS)
        )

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
        asked = [
            (query, side) for query in question.unsettled() for side in question.goal.sides(query)
        ]
        queries = np.array([query for query, _ in asked])

        def scaled(cells: Floats) -> Floats:
            return model.to_learner(cells).clip(-1e30, 1e30).astype(np.float32)

        # Each query's row holds its clean prediction as the label, and then its target.
        clean = np.column_stack([question.queries, question.goal.clean.values])[queries]
        aimed = clean.copy()
        aimed[:, -1] += [side.weights[0] * side.need * (1 + 2 * _OVERSHOOT) for _, side in asked]
        old = question.context.cells()
        points = scaled(clean)
        target = scaled(aimed)[:, -1]
        cells = np.tile(scaled(old), (len(asked), 1, 1))
        engine = local_engine(model.learner)
        prompts = Prompts(cells[..., :-1], cells[..., -1], points[:, :-1])
        problem = prepare(engine, prompts, Threat("joint"), target, 0.0, question.seed)

        # Our limits replace that threat's. A learner may have spare columns before the label.
        two_valued = np.insert(limits.two_valued, -1, [False] * (cells.shape[-1] - old.shape[1]))
        problem = problem.within(*map(scaled, limits.box(old)))._replace(
            k=tf.constant([question.rows_to_try(query) for query in queries], tf.int32),
            tolerance=tf.constant(_OVERSHOOT * np.abs(target - points[:, -1]), tf.float32),
            two_valued=problem.two_valued | two_valued,
        )
        share = (question.budget or model.traits.budget) / model.traits.budget
        fewest = fewest_rows(engine, problem, math.ceil(share * DEFAULT_ATTACK_STEPS))

        found = fewest.point.cells.numpy()
        unmoved = model.from_learner(cells[0])
        for entry in np.flatnonzero(fewest.rows > 0):
            new = model.from_learner(found[entry])
            new = np.where(new != unmoved, new, old)  # Passing through float32 is no edit.
            # Rounding whole numbers away from where they were is likelier to keep the gain.
            outward = np.where(limits.whole, np.where(new > old, np.ceil(new), np.floor(new)), new)
            for wanted in (new, outward):
                if len(edit := question.threat.legal(Edit.of(np.arange(len(old)), wanted))):
                    yield queries[entry], edit
