"""The built-in models `ridge` and `ols`, whose closed-form solution makes proofs possible."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import override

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

# If the edited Gram matrix's smallest eigenvalue is not above this fraction of its largest, the
# model is refitted and not updated.
_MIN_EIGENVALUE_RATIO = 1e-4
# A fit fails if its rounding error may exceed this fraction of the labels' spread.
_MAX_RELATIVE_ERROR = 0.01


class LinearModel(Model):
    """Ridge regression or least squares with an intercept, with a bound on its rounding error.

    Features are standardised by the clean context, and no edit moves that scaling. Classes are
    fitted as one-hot targets. Call `on` with the clean context before predicting.

    Args:
        name: What the audit's output calls the model.
        penalty: The ridge penalty on the standardised slopes, or 0 for least squares.
    """

    def __init__(self, name: str, penalty: float) -> None:
        super().__init__(name)
        self.penalty = penalty
        self.traits = Traits(penalty=penalty, budget=300, is_thread_safe=True)
        self._clean: Context | None = None
        self._updated_fit: RidgeFit | None = None

    @override
    def on(self, context: Context) -> "LinearModel":
        bound = copy.copy(self)
        for cached in ("_design", "_clean_fit"):
            vars(bound).pop(cached, None)
        bound._clean = context
        bound._updated_fit = None
        return bound

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        """Return the model prepared for the `context` less one `row`, and that shorter context.

        Where it is numerically safe, the clean fit is updated in place of being computed again.
        """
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
        if self._updated_fit is not None:
            return self._updated_fit
        return RidgeFit(self._design, self._design.clean.x, self.penalty)

    def linear_fit(self, context: Context) -> RidgeFit:
        """Return the fit to the `context`'s features, standardised as the clean context's are."""
        if self._clean is not None and context.x is self._clean.x:
            return self._clean_fit
        return RidgeFit(self._design, context.x, self.penalty)

    def label_weights(self, context: Context, queries: Floats) -> tuple[Floats, Floats]:
        """Return the weight of each label in each query's prediction, which is linear in them.

        Args:
            context: The rows to learn from.
            queries: [queries, features].

        Returns:
            The weights, [queries, rows], and a bound on their rounding error, [queries].
        """
        fit = self.linear_fit(context)
        points, errors = fit.locate(queries)
        return fit.label_weights(points), errors

    def assumptions(self) -> list[str]:
        """Return the sentence that tells the user which linear model the proofs are about."""
        if not self.penalty:
            return ["The model is least squares with an intercept."]
        return [f"The model is ridge with an intercept and a penalty of {self.penalty:g}."]

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        """Return the assumption that the features' scaling is fixed, if it matters to the `threat`.

        It does not matter without a penalty, or if only labels change.
        """
        if not self.penalty or threat.only_changes_labels:
            return []
        return [
            "Its features are standardised by the unedited rows, and no edit moves that scaling. "
            "If yours is refitted with the rows, audit that: "
            f"make_pipeline(StandardScaler(), Ridge({self.penalty:g}))."
        ]

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        fit = self.linear_fit(context)
        labels = targets(context, context.y)
        prediction = fit.predict(labels, queries)
        rounding = prediction.rounding.max()
        spread = np.abs(prediction.values - labels[0]).max()
        # Only if this cheap estimate of the spread is too small is a pass over all labels needed.
        if not rounding <= _MAX_RELATIVE_ERROR * spread:
            spread = max(standard_deviation(labels).max(), spread)
        if spread and not rounding <= _MAX_RELATIVE_ERROR * spread:
            cause = _explain_rounding_error(fit, context)
            raise RefitError(f"Rounding error would decide {self.name}'s prediction: {cause}")
        return prediction

    @override
    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        """Predict the queries after each edit, by updating the clean fit's normal equations.

        An edit that leaves those equations ill-conditioned, or may raise their rank, is refitted.

        Args:
            context: The clean rows.
            edits: The edits, each of which is applied to the clean rows by itself.
            queries: [queries, features].
        """
        fit = self.linear_fit(context)
        labels = targets(context, context.y)
        clean = fit.predict(labels, queries)
        points = fit.locate(queries)[0]
        mean = labels.mean(axis=0)
        spread = standard_deviation(labels).max() or 1.0
        equations = NormalEquations(fit, labels - mean)

        def predict_after(edit: Edit) -> Prediction:
            cells = edit.cells[~edit.dropped]
            new_labels = targets(context, cells[:, -1]) - mean
            gram, moment = equations.after(edit.rows, fit.coordinates(cells[:, :-1]), new_labels)
            eigenvalues, eigenvectors = np.linalg.eigh(gram)
            keeps_span = fit.is_complete or edit.dropped.all()
            if not (keeps_span and eigenvalues[0] > _MIN_EIGENVALUE_RATIO * eigenvalues[-1]):
                return self.attempt(edit.apply(context), queries)
            # Rounding grows with the new equations' condition, and with the new labels' size.
            condition = max(eigenvalues[-1], 1) / eigenvalues[0]
            growth = condition * (1 + np.abs(new_labels).max(initial=0) / spread)
            weights = eigenvectors / eigenvalues @ (eigenvectors.T @ moment)
            return Prediction(mean + points @ weights, clean.rounding * growth)

        return Prediction.stack([predict_after(edit) for edit in edits])


def _explain_rounding_error(fit: RidgeFit, context: Context) -> str:
    """Tell the user why rounding error swamps the `fit` to a `context`, and how to mend that."""
    names = [context.features[source].name for source in fit.design.feature_of[fit.coarse]]
    if np.spacing(np.abs(context.y).max()) > 1e-6 * np.ptp(context.y):
        names.append(context.label.name)
    if names:
        return (
            f"the values of {wording.listing(names)} vary too little for their magnitude. "
            "Subtract a constant from them."
        )
    return (
        "some columns are nearly collinear, or are exactly collinear and differ hugely in scale. "
        "Rescale them, leave some out with --exclude, or use --model=ridge."
    )


def clean_fit(question: Question) -> RidgeFit:
    """Return the fit to the unedited rows, for a `question` about a linear model."""
    assert isinstance(question.model, LinearModel)
    return question.model.linear_fit(question.context)


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Return the linear model that the user named as "ridge" or "ols", or None for any other.

    Args:
        model: The model as the user gave it, by name or as an object.
        name: Unused, since a linear model goes by its own name in lower case.
        settings: The audit's settings, which hold the ridge penalty.
    """
    if not (isinstance(model, str) and model.lower() in ("ols", "ridge")):
        return None
    return LinearModel(model.lower(), settings.penalty if model.lower() == "ridge" else 0.0)
