"""What the estimators `Retrieve` and `Vote` share."""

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
_OF_THE_AUDIT = ("move", "threshold", "cache", "dry_run", "budget", "show_prompt")


class DeployedEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator around any model that `audit_table` takes, with `options` for that model."""

    options: Mapping[str, Any] | None

    def _settings(self, audit: AuditSettings, **own: Any) -> AuditSettings:
        kept = {name: getattr(audit, name) for name in _OF_THE_AUDIT if audit.gives(name)}
        return AuditSettings.parse({**kept, **(self.options or {}), **own})

    def _fit_labels(self, y: Any, classifies: bool | None, *, keeps_unused: bool) -> Floats:
        """Sets `classes_` if the labels are classes, and returns the labels as numbers."""
        options = AuditSettings.parse(dict(self.options or {}))
        if options.classes and y is not None:
            y = pd.Series(np.asarray(y))
            if len(others := y[~y.isin(options.classes)]):
                raise InputError(f"The label {others.tolist()[0]!r} is not among the `classes`.")
            y = y.astype(pd.CategoricalDtype(options.classes))
        classifies = options.asks_for_classes or classifies
        classes, labels = coded_labels(y, classifies, keeps_unused=keeps_unused)
        self.__dict__.pop("classes_", None)
        if classes is not None:
            self.classes_ = classes
        return labels

    @contextlib.contextmanager
    def _for_one_call(self, model: Model) -> Iterator[Model]:
        """Yields a copy of the model whose caches end with this call, so that memory stays flat.

        Calls take turns unless the model is known to be safe in threads.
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
        """For each row of `X`, the rows or sources proved to be needed; inf if none will do.

        Args:
            X: The queries.
            move: How far a number must move, or in a `Vote` the second class's share of the votes.
            threshold: The value that it must cross. With neither, the class must change.
            kind: The edit, as in `--kind`. Any value and any text may be written. So may a new
                class, unless `options` lists the `classes`.
        """
        if kind not in KINDS:
            raise InputError(f"`kind` cannot be {kind!r}. {suggest(str(kind), KINDS)}")
        return self._certify(X, move, threshold, kind)

    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        raise NotImplementedError

    def _may_get_a_new_class(self, kind: str) -> bool:
        """Whether this kind of edit can bring a new class. One that sorts first wins every tie."""
        if not hasattr(self, "classes_") or (self.options or {}).get("classes"):
            return False
        is_closed = self.classes_.dtype == bool and len(self.classes_) == 2
        return kind in ("label", "joint", "add") and not is_closed

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and the user's own estimators, so that a later release can read it."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def refuse_unless_repeatable(model: Model, context: Context, queries: Floats) -> None:
    """Checks, before `certify` counts anything, that the model's retrieval repeats itself."""
    hooks.check_repeatability(model, context, queries)
    if reason := model.state.no_proof_because:
        raise InputError(f"Nothing can be certified. {reason}")
