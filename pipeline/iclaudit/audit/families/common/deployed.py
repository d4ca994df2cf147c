"""The base class of `Retrieve` and `Vote`, the scikit-learn estimators that users deploy."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.threats import KINDS
from iclaudit.audit.families.common.encoding import coded_labels
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context, Floats

# Of an audit's settings, only these reach the model inside an estimator that the user built.
_INHERITED_SETTINGS = ("move", "threshold", "cache", "dry_run", "budget", "show_prompt")


class DeployedEstimator(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator that wraps a model and certifies its predictions against poisoning.

    Attributes:
        options: Options of `audit_table` for the wrapped model, which may be any that it takes.
    """

    options: Mapping[str, Any] | None

    def _settings(self, audit: AuditSettings, **overrides: Any) -> AuditSettings:
        """Return the wrapped model's settings: a few of the `audit`'s, `options` and `overrides`.

        A later one of those takes precedence.
        """
        inherited = {
            name: getattr(audit, name) for name in _INHERITED_SETTINGS if audit.gives(name)
        }
        return AuditSettings.parse({**inherited, **(self.options or {}), **overrides})

    def _fit_labels(self, y: Any, classifies: bool | None, *, keeps_unused: bool) -> Floats:
        """Return the labels as numbers or class indices, and set `classes_` if they are classes.

        Args:
            y: The labels, [rows].
            classifies: Whether they are classes, or None to let their type decide. They always are
                if `options` asks for classes.
            keeps_unused: Whether a categorical's categories are classes even if no row has them.
        """
        options = AuditSettings.parse(dict(self.options or {}))
        if options.classes and y is not None:
            y = pd.Series(np.asarray(y))
            unlisted = y[~y.isin(options.classes)]
            if len(unlisted):
                raise InputError(
                    f"The label {unlisted.tolist()[0]!r} is not among the `classes` in `options`. "
                    "List it there, or correct the label."
                )
            y = y.astype(pd.CategoricalDtype(options.classes))
        if options.asks_for_classes:
            classifies = True
        classes, labels = coded_labels(y, classifies, keeps_unused=keeps_unused)
        self.__dict__.pop("classes_", None)
        if classes is not None:
            self.classes_ = classes
        return labels

    @contextlib.contextmanager
    def _for_one_call(self, model: Model) -> Iterator[Model]:
        """Yield a copy of the `model` whose caches end with the `with` block, so memory stays flat.

        The block holds a lock unless the model is known to be thread-safe.
        """
        lock = self.__dict__.setdefault("_lock", threading.RLock())
        with contextlib.nullcontext() if model.traits.is_thread_safe else lock:
            yield model.for_one_call()

    def certify(
        self,
        X: Any,  # noqa: N803
        move: float | None = None,
        threshold: float | None = None,
        kind: str = "label",
    ) -> Floats:
        """Return a certified lower bound on the poisoned rows needed to change each prediction.

        If the estimator was fitted with `source`, the bound counts sources in place of rows.

        Args:
            X: The queries, [queries, features].
            move: How far the predicted number must move. In a `Vote` of two classes, that number
                is the second class's share of the votes.
            threshold: The value that this number must cross. With neither `move` nor `threshold`,
                the predicted class must change.
            kind: What the attacker may do: "label", "feature", "joint", "drop" or "add", as in
                `--kind`. Any value and any text may be written. So may a new class, unless
                `options` lists the `classes`.

        Returns:
            The bounds, [queries]. A bound is inf if no number of poisoned rows is enough.

        Raises:
            InputError: If the goal does not suit the labels, or nothing can be proved of the model.
        """
        if kind not in KINDS:
            raise InputError(f"`kind` cannot be {kind!r}. {suggest(str(kind), KINDS)}")
        return self._certify(X, move, threshold, kind)

    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        """Compute the lower bounds that `certify` returns, for a `kind` of edit that is valid."""
        raise NotImplementedError

    def _may_get_a_new_class(self, kind: str) -> bool:
        """Return whether this `kind` of edit can introduce a class that no training row has.

        That matters to a certificate, because a new class that sorts first wins every tie.
        """
        if not hasattr(self, "classes_") or (self.options or {}).get("classes"):
            return False
        has_both_booleans = self.classes_.dtype == bool and len(self.classes_) == 2
        return kind in ("label", "joint", "add") and not has_both_booleans

    def __getstate__(self) -> dict[str, Any]:
        """Return only the public attributes for pickling, so that a later release can load them.

        Those are plain values and the user's own estimators.
        """
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def refuse_unless_repeatable(model: Model, context: Context, queries: Floats) -> None:
    """Check that a model, with its retrieval, is deterministic enough to be certified.

    Args:
        model: The model, prepared for the context.
        context: The rows that it was fitted on.
        queries: [queries, features], which are about to be certified.

    Raises:
        InputError: If the model has given any reason to withhold proofs.
    """
    hooks.check_repeatability(model, context, queries)
    reason = model.state.no_proof_because
    if reason:
        raise InputError(f"Nothing can be certified. {reason}")
