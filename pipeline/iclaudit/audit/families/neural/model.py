"""The audit of an in-context learner: one that a study trained, or a Keras or PyTorch model."""

import copy
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.design_matrix import DesignMatrix, standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.common.one_vs_rest import one_vs_rest
from iclaudit.audit.settings import AuditSettings
from iclaudit.study.config.card import Card, attached_card, read_card
from iclaudit.study.zoo import model_folder
from iclaudit.support import quiet
from iclaudit.support.errors import InputError, require_tensorflow
from iclaudit.tables.context import Context, Floats

_QUERIES_AT_ONCE = 128


def card_of(model: Any) -> Card | None:
    """Return the model card of a learner, or of a folder or zoo:NAME, or None if it has none."""
    if isinstance(model, str):
        return read_card(model) if model_folder(model).is_dir() else None
    return attached_card(model)


class ScaledLearner(Model):
    """An audited model that gives an in-context learner a standardised copy of the table.

    The features are padded with zeros to the learner's dimension, and its predictions are scaled
    back to the label's units. Classes are handled one-vs-rest.

    Args:
        name: What the audit's output calls the model.
        learner: Maps `x` [B, n, d], `y` [B, n] and `query` [B, d] to B predictions.
    """

    def __init__(self, name: str, learner: Any) -> None:
        from iclaudit.study.common.graphs import as_graph

        super().__init__(name)
        self.learner = learner
        max_rows = getattr(learner, "max_rows", None)
        self.traits = Traits(budget=200, shares_work=False, max_rows=max_rows)
        self._forward = as_graph(lambda *prompt: learner(*prompt), any_shape=True)

    @override
    def on(self, context: Context) -> "ScaledLearner":
        prepared = copy.copy(self)
        prepared._fit_scaling(context)
        return prepared

    def _fit_scaling(self, clean: Context) -> None:
        """Set the standardisation of features and labels, and the padding, from `clean` rows."""
        self._design = DesignMatrix(clean)
        features = len(self._design.feature_of)
        self._padding = getattr(self.learner, "dimension", features) - features
        if self._padding < 0:
            raise InputError(
                f"The model takes at most {features + self._padding} features, and the table has "
                f"{features}. Choose some with --features."
            )
        # For classes, the one-vs-rest labels 0 and 1 become -1 and 1.
        self._label_centre, self._label_scale = 0.5, 0.5
        if not clean.classes:
            self._label_centre = clean.y.mean()
            self._label_scale = float(standard_deviation(clean.y)) or 1.0
        # Labels get the variance they had in training: on Gaussian tasks, 1 for each feature.
        card = card_of(self.learner)
        if card and card.task.kind == "gaussian" and getattr(self.learner, "weights", None):
            self._label_scale /= features**0.5

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        """Return the sentence that the standardisation stays fixed, whatever the `threat`."""
        return ["The table is standardised by its unedited rows, and no edit moves that scaling."]

    def to_learner(self, cells: Floats) -> Floats:
        """Standardise and pad `cells`, [rows, features + 1], for the learner. The label is last."""
        x = np.pad(self._design.standardise(cells[:, :-1]), ((0, 0), (0, self._padding)))
        return np.column_stack([x, (cells[:, -1] - self._label_centre) / self._label_scale])

    def from_learner(self, cells: Floats) -> Floats:
        """Convert the learner's standardised, padded `cells` back to the table's units."""
        design = self._design
        x = design.collapse(design.centre + design.spread * cells[:, : len(design.feature_of)])
        return np.column_stack([x, self._label_centre + self._label_scale * cells[:, -1]])

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        if self.traits.max_rows and len(context) > self.traits.max_rows:
            raise RefitError(f"The model {self.name} holds at most {self.traits.max_rows} rows.")
        if context.classes:
            scores = one_vs_rest(context, lambda binary: self._regress(binary, queries))
            return Prediction.of(scores)
        return Prediction.of(self._regress(context, queries)[:, None])

    def _regress(self, context: Context, queries: Floats) -> Floats:
        """Run the learner on a `context` of numeric labels, and return a number for each query."""
        from iclaudit.study.common.graphs import python_errors

        cells = self.to_learner(context.cells()).astype(np.float32)
        with_dummy_label = np.pad(queries, ((0, 0), (0, 1)))
        points = self.to_learner(with_dummy_label)[:, :-1].astype(np.float32)
        outputs = []
        for batch in np.array_split(points, math.ceil(len(points) / _QUERIES_AT_ONCE)):
            tiled = np.tile(cells, (len(batch), 1, 1))
            try:
                with python_errors():
                    output = self._forward(tiled[..., :-1], tiled[..., -1], batch)
            except InputError as error:  # Its message names the model already.
                raise RefitError(str(error)) from error
            except Exception as error:
                raise RefitError(
                    f"The model {self.name} raised {type(error).__name__}: {error!s:.400}"
                ) from error
            outputs.append(np.reshape(output, -1))
        standardised = np.concatenate(outputs, dtype=np.float64)
        return np.asarray(self._label_centre + self._label_scale * standardised)

    @override
    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        # In float32, a prediction depends a little on the batch that it is computed in.
        values, rounding = super().predict_edits(context, edits, queries)
        return Prediction(values, rounding + 1e-4 * self._label_scale)


def _is_instance(model: Any, module: str, class_name: str) -> bool:
    """Return whether `model` is an instance of a library's class, without importing the library.

    A library that has not been imported cannot have made the model.
    """
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], class_name))


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Wrap an in-context learner as a `Model`, or return None for any other kind of model.

    Args:
        model: What the user gave as the model. A learner is anything with a model card, a Keras
            layer, a PyTorch or TensorFlow module, or a `tf.function`.
        name: What the audit's output calls the model.
        settings: The audit's settings, of which a learner needs none.
    """
    if not (
        card_of(model)
        or _is_instance(model, "keras", "Layer")
        or _is_instance(model, "torch.nn", "Module")
        or _is_instance(model, "tensorflow", "Module")
        or _is_instance(model, "tensorflow.types.experimental", "PolymorphicFunction")
    ):
        return None
    require_tensorflow(f"The in-context learner {name}")
    quiet.import_tensorflow()
    from iclaudit.study.learners.as_learner import as_learner

    return ScaledLearner(name, as_learner(model))
