"""An in-context learner of batches `(x, y, query)`: one of ours, a Keras model or a module."""

import copy
import sys
from typing import Any

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix, standard_deviation
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.common.one_vs_rest import one_vs_rest
from iclaudit.audit.settings import AuditSettings
from iclaudit.study.config.card import Card, attached_card, read_card
from iclaudit.study.zoo import model_folder
from iclaudit.support import quiet
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_QUERIES_AT_ONCE = 128


def card_of(model: Any) -> Card | None:
    if isinstance(model, str):
        return read_card(model) if model_folder(model).is_dir() else None
    return attached_card(model)


class ScaledLearner(Model):
    """Shows a learner the table standardised, and padded with zeros to the features it takes."""

    def __init__(self, name: str, learner: Any) -> None:
        from iclaudit.study.common.graphs import as_graph

        super().__init__(name)
        self.learner = learner
        max_rows = getattr(learner, "max_rows", None)
        self.traits = Traits(budget=200, shares_work=False, max_rows=max_rows)
        self._forward = as_graph(lambda *prompt: learner(*prompt), any_shape=True)

    def on(self, context: Context) -> "ScaledLearner":
        bound = copy.copy(self)
        bound._scale_by(context)
        return bound

    def _scale_by(self, clean: Context) -> None:
        self._design = DesignMatrix(clean)
        features = len(self._design.feature_of)
        self._padding = getattr(self.learner, "dimension", features) - features
        if self._padding < 0:
            raise InputError(
                f"The model takes at most {features + self._padding} features, and the table has "
                f"{features}. Choose some with --features."
            )
        self._centre, self._spread = 0.5, 0.5
        if not clean.classes:
            self._centre, self._spread = clean.y.mean(), float(standard_deviation(clean.y)) or 1.0
        # Labels get the variance they had in training: on Gaussian tasks, 1 for each feature.
        card = card_of(self.learner)
        if card and card.task.kind == "gaussian" and getattr(self.learner, "weights", None):
            self._spread /= features**0.5

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        return ["The table is standardised by its unedited rows, and no edit moves that scaling."]

    def to_learner(self, cells: Floats) -> Floats:
        x = np.pad(self._design.standardise(cells[:, :-1]), ((0, 0), (0, self._padding)))
        return np.column_stack([x, (cells[:, -1] - self._centre) / self._spread])

    def from_learner(self, cells: Floats) -> Floats:
        design = self._design
        x = design.collapse(design.centre + design.spread * cells[:, : len(design.feature_of)])
        return np.column_stack([x, self._centre + self._spread * cells[:, -1]])

    def predict(self, context: Context, queries: Floats) -> Prediction:
        if self.traits.max_rows and len(context) > self.traits.max_rows:
            raise RefitError(f"The model {self.name} holds at most {self.traits.max_rows} rows.")
        if context.classes:
            return Prediction.of(one_vs_rest(context, lambda c: self._numbers(c, queries)))
        return Prediction.of(self._numbers(context, queries)[:, None])

    def _numbers(self, context: Context, queries: Floats) -> Floats:
        from iclaudit.study.common.graphs import python_errors

        cells = self.to_learner(context.cells()).astype(np.float32)
        points = self.to_learner(np.pad(queries, ((0, 0), (0, 1))))[:, :-1].astype(np.float32)
        answers = []
        for part in np.array_split(points, -(-len(points) // _QUERIES_AT_ONCE)):
            tiled = np.tile(cells, (len(part), 1, 1))
            try:
                with python_errors():
                    answer = self._forward(tiled[..., :-1], tiled[..., -1], part)
            except InputError as error:  # It names the model already.
                raise RefitError(str(error)) from error
            except Exception as error:
                raise RefitError(
                    f"The model {self.name} raised {type(error).__name__}: {error!s:.400}"
                ) from error
            answers.append(np.reshape(answer, -1))
        return np.asarray(self._centre + self._spread * np.concatenate(answers, dtype=np.float64))

    def predict_edits(self, context: Context, edits: Any, queries: Floats) -> Prediction:
        # In float32, a prediction depends a little on the batch that it is computed in.
        values, rounding = super().predict_edits(context, edits, queries)
        return Prediction(values, rounding + 1e-4 * self._spread)


def _is_a(model: Any, module: str, class_name: str) -> bool:
    """Asks without importing: a library that is not loaded cannot have made the model."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], class_name))


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (
        card_of(model)
        or _is_a(model, "keras", "Layer")
        or _is_a(model, "torch.nn", "Module")
        or _is_a(model, "tensorflow", "Module")
        or _is_a(model, "tensorflow.types.experimental", "PolymorphicFunction")
    ):
        return None
    quiet.import_tensorflow()
    from iclaudit.study.learners.as_learner import as_learner

    return ScaledLearner(name, as_learner(model))
