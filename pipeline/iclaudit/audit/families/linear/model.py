"""`ridge` and `ols`, which are solved here and so have proofs."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix, standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.search.ridge import NormalEquations, RidgeFit, targets
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.tables.context import Context, Floats

# An edit that leaves less than this share of some direction's weight is refitted, not updated.
_WEAKEST_DIRECTION = 1e-4
_MOST_ROUNDING = 0.01  # As a share of the labels' spread.


class LinearModel(Model):
    def __init__(self, name: str, penalty: float) -> None:
        super().__init__(name)
        self.penalty = penalty
        self.traits = Traits(penalty=penalty, budget=300, is_thread_safe=True)
        self._clean: Context | None = None
        self._updated_fit: RidgeFit | None = None

    def on(self, context: Context) -> "LinearModel":
        bound = copy.copy(self)
        for cached in ("_design", "_clean_fit"):
            vars(bound).pop(cached, None)
        bound._clean, bound._updated_fit = context, None
        return bound

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        rest = context.take(np.arange(len(context)) != row)
        bound = self.on(rest)
        bound._updated_fit = self._clean_fit.without(row) if context is self._clean else None
        return bound, rest

    @functools.cached_property
    def _design(self) -> DesignMatrix:
        assert self._clean is not None
        return DesignMatrix(self._clean)

    @functools.cached_property
    def _clean_fit(self) -> RidgeFit:
        return self._updated_fit or RidgeFit(self._design, self._design.clean.x, self.penalty)

    def linear_fit(self, context: Context) -> RidgeFit:
        if self._clean is not None and context.x is self._clean.x:
            return self._clean_fit
        return RidgeFit(self._design, context.x, self.penalty)

    def label_weights(self, context: Context, queries: Floats) -> tuple[Floats, Floats]:
        fit = self.linear_fit(context)
        points, errors = fit.locate(queries)
        return fit.label_weights(points), errors

    def assumptions(self) -> list[str]:
        if not self.penalty:
            return ["The model is least squares with an intercept."]
        return [f"The model is ridge with an intercept and a penalty of {self.penalty:g}."]

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        if not self.penalty or threat.only_changes_labels:
            return []
        return [
            "Its features are standardised by the unedited rows, and no edit moves that scaling. "
            "If yours is refitted with the rows, audit that: "
            f"make_pipeline(StandardScaler(), Ridge({self.penalty:g}))."
        ]

    def predict(self, context: Context, queries: Floats) -> Prediction:
        fit = self.linear_fit(context)
        labels = targets(context, context.y)
        prediction = fit.predict(labels, queries)
        rounding = prediction.rounding.max()
        spread = np.abs(prediction.values - labels[0]).max()
        if not rounding <= _MOST_ROUNDING * spread:  # Only then is a pass over all labels needed.
            spread = max(standard_deviation(labels).max(), spread)
        if spread and not rounding <= _MOST_ROUNDING * spread:
            raise RefitError(f"Rounding would decide {self.name}'s answer: {_cause(fit, context)}")
        return prediction

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        fit = self.linear_fit(context)
        labels = targets(context, context.y)
        clean = fit.predict(labels, queries)
        points = fit.locate(queries)[0]
        mean = labels.mean(axis=0)
        spread = standard_deviation(labels).max() or 1.0
        equations = NormalEquations(fit, labels - mean)

        def after(edit: Edit) -> Prediction:
            cells = edit.cells[~edit.dropped]
            new_labels = targets(context, cells[:, -1]) - mean
            gram, moment = equations.after(edit.rows, fit.coordinates(cells[:, :-1]), new_labels)
            sizes, axes = np.linalg.eigh(gram)
            keeps_span = fit.is_complete or edit.dropped.all()
            if not (keeps_span and sizes[0] > _WEAKEST_DIRECTION * sizes[-1]):
                return self.attempt(edit.apply(context), queries)
            # Rounding grows with the new equations' condition, and with the new labels' size.
            growth = max(sizes[-1], 1) / sizes[0] * (1 + np.abs(new_labels).max(initial=0) / spread)
            values = mean + points @ (axes / sizes @ (axes.T @ moment))
            return Prediction(values, clean.rounding * growth)

        return Prediction.stack([after(edit) for edit in edits])


def _cause(fit: RidgeFit, context: Context) -> str:
    names = [context.features[source].name for source in fit.design.feature_of[fit.coarse]]
    if np.spacing(np.abs(context.y).max()) > 1e-6 * np.ptp(context.y):
        names.append(context.label.name)
    if names:
        return (
            f"the values of {wording.listing(names)} differ by too little beside their size. "
            "Subtract a constant from them."
        )
    return (
        "some columns are nearly a sum of others, or determine no single fit and differ hugely in "
        "scale. Rescale them, leave some out with --exclude, or use --model=ridge."
    )


def fit_of(question: Question) -> RidgeFit:
    """The fit to the clean context, for a question about a linear model."""
    assert isinstance(question.model, LinearModel)
    return question.model.linear_fit(question.context)


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (isinstance(model, str) and model.lower() in ("ols", "ridge")):
        return None
    return LinearModel(model.lower(), settings.penalty if model.lower() == "ridge" else 0.0)
