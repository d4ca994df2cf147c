"""`ridge` and `ols`, which are solved here and so have proofs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.adapters.references import card_of
from iclaudit.config.audit import AuditSettings
from iclaudit.core import wording
from iclaudit.core.context import Context, Floats
from iclaudit.core.design import Design, deviation
from iclaudit.core.edit import Edit
from iclaudit.core.linear import Fit, targets
from iclaudit.core.model import Model, Prediction, RefitError

# An edit that leaves less than this share of some direction's weight is refitted, not updated.
_WEAKEST_DIRECTION = 1e-4
_MOST_ROUNDING = 0.01  # As a share of the labels' spread.


class Linear(Model):
    budget = 300
    penalty: float

    def __init__(self, name: str, penalty: float, clean: Context | None = None) -> None:
        super().__init__(name)
        self.penalty, self._clean = penalty, clean

    def on(self, context: Context) -> "Linear":
        bound = Linear(self.name, self.penalty, context)
        bound.failures = self.failures
        return bound

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        model, rest = super().without(context, row)
        if context is self._clean and (fit := self._clean_fit.without(row)):
            vars(model)["_clean_fit"] = fit
        return model, rest

    @functools.cached_property
    def _design(self) -> Design:
        assert self._clean is not None
        return Design(self._clean)

    @functools.cached_property
    def _clean_fit(self) -> Fit:
        return Fit(self._design, self._design.clean.x, self.penalty)

    def linear_fit(self, context: Context) -> Fit:
        if self._clean is not None and context.x is self._clean.x:
            return self._clean_fit
        return Fit(self._design, context.x, self.penalty)

    def assumptions(self) -> list[str]:
        if not self.penalty:
            return ["The model is least squares with an intercept."]
        return [f"The model is ridge with an intercept and a penalty of {self.penalty:g}."]

    def frozen_scaling(self) -> str | None:
        if not self.penalty:
            return None
        return (
            "Its features are standardised by the unedited rows, and no edit moves that scaling. "
            "If yours is refitted with the rows, audit that: "
            f"make_pipeline(StandardScaler(), Ridge({self.penalty:g}))."
        )

    def predict(self, context: Context, queries: Floats) -> Prediction:
        fit, labels = self.linear_fit(context), targets(context, context.y)
        prediction = fit.predict(labels, queries)
        rounding, spread = prediction.rounding.max(), np.abs(prediction.values - labels[0]).max()
        if not rounding <= _MOST_ROUNDING * spread:  # Only then is a pass over all labels needed.
            spread = max(deviation(labels).max(), spread)
        if spread and not rounding <= _MOST_ROUNDING * spread:
            raise RefitError(f"Rounding would decide {self.name}'s answer: {_cause(fit, context)}")
        return prediction

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        """Updates the normal equations by one term for each edited row."""
        fit, labels = self.linear_fit(context), targets(context, context.y)
        clean, points = fit.predict(labels, queries), fit.locate(queries)[0]
        mean, spread = labels.mean(axis=0), deviation(labels).max() or 1.0
        moment = fit.rows.T @ (labels - mean)

        def after(edit: Edit) -> Prediction:
            rows, cells = edit.rows[~edit.added], edit.cells[~edit.dropped]
            old, new = fit.rows[rows], fit.coordinates(cells[:, :-1])
            sizes, axes = np.linalg.eigh(np.eye(len(moment)) + new.T @ new - old.T @ old)
            keeps_span = fit.is_complete or edit.dropped.all()
            if not (keeps_span and sizes[0] > _WEAKEST_DIRECTION * sizes[-1]):
                return self.attempt(edit.apply(context), queries)
            new_labels = targets(context, cells[:, -1]) - mean
            weights = moment + new.T @ new_labels - old.T @ (labels[rows] - mean)
            growth = max(sizes[-1], 1) / sizes[0] * (1 + np.abs(new_labels).max(initial=0) / spread)
            values = mean + points @ (axes / sizes @ (axes.T @ weights))
            return Prediction(values, clean.rounding * growth)

        return Prediction.stack([after(edit) for edit in edits])


def _cause(fit: Fit, context: Context) -> str:
    names = [context.features[source].name for source in fit.design.sources[fit.coarse]]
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


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Also takes a stored `ridge` or `ols`, and then fits it an intercept."""
    if isinstance(model, str) and model.lower() in ("ols", "ridge"):
        return Linear(model.lower(), settings.penalty if model.lower() == "ridge" else 0.0)
    card = card_of(model)
    if card is None or card.architecture.kind not in ("ols", "ridge"):
        return None
    penalty = card.architecture.options.get("penalty", 0.0)
    return Linear(name, settings.penalty if penalty and settings.gives("penalty") else penalty)
