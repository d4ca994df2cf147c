"""`Retrieve`, the retrieving model as a scikit-learn estimator, and what `Vote` shares with it."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import validation

from iclaudit.audit.blackbox.deploying import as_frame, coded_labels, context_of, queries_of
from iclaudit.audit.blackbox.fitted import InContext
from iclaudit.audit.core.goal import goal_of
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.core.threats import KINDS
from iclaudit.audit.models import adapt
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.stores.model import Retrieving
from iclaudit.audit.stores.neighbours import Window
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context, Floats


class Deployed(BaseEstimator):  # type: ignore[misc]
    """An estimator around any model that `audit_table` takes, with `options` for that model."""

    options: Mapping[str, Any] | None

    def _settings(self, audit: AuditSettings, **own: Any) -> AuditSettings:
        """Of an `audit`'s settings, only the goal and the cache reach the model inside."""
        kept = {"move": audit.move, "threshold": audit.threshold, "cache": audit.cache}
        return AuditSettings.parse({**kept, **(self.options or {}), **own})

    def _fit_labels(self, y: Any, classifies: bool | None, *, keeps_unused: bool) -> Floats:
        classes, labels = coded_labels(y, classifies, keeps_unused=keeps_unused)
        self.__dict__.pop("classes_", None)
        if classes is not None:
            self.classes_ = classes
        return labels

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
            kind: The edit, as in `--kind`. Any value and any text may be written.
        """
        if kind not in KINDS:
            raise InputError(f"`kind` cannot be {kind!r}. {suggest(str(kind), KINDS)}")
        return self._certify(X, move, threshold, kind)

    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and the user's own estimators, so that a later release can read it."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class Retrieve(Deployed):
    """Answers each query from the `k` most similar rows of a store.

    Args:
        model: "neighbours", or any other model that `audit_table` takes.
        k: How many rows each query gets.
        embed: For text: "words", "hf:NAME", "openai:NAME", or a function from texts to vectors.
        order: "nearest_first" or "nearest_last", in the model's context.
        scale: For a table of numbers, each column's unit. By default it is the column's standard
            deviation, which any new row moves, so that only edits of labels can be proved.
        options: Further options of `audit_table` for the model, such as `{"template": "row.txt"}`.

    Example:
        router = Retrieve("neighbours", 9).fit(store[["text"]], store["intent"])
        router.predict(tickets[["text"]]), router.certify(tickets[["text"]], kind="add")
    """

    def __init__(
        self,
        model: Any,
        k: int,
        embed: Any = None,
        order: str = "nearest_first",
        *,
        scale: Mapping[str, float] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.k = k
        self.embed = embed
        self.order = order
        self.scale = scale
        self.options = options

    @classmethod
    def of(cls, audited: Retrieving, store: Context, settings: AuditSettings) -> "Retrieve":
        """The `audited` model, fitted on the `store`."""
        model = "neighbours" if audited.is_neighbours else audited.member
        options = {name: getattr(settings, name) for name in ("retriever", "base_url")}
        retrieval = audited.rows_in_use, settings.embed, settings.order
        own = cls(model, *retrieval, scale=audited.scale, options=options)
        own._fitted = InContext(audited, store)
        if store.classes:
            own.classes_ = np.array(store.classes)
        return own

    def audited_as(self, settings: AuditSettings, state: AuditState) -> Model | None:
        """The model that an audit proves things of. A subclass may predict in another way."""
        return self._model(settings, state) if type(self) is Retrieve else None

    def _model(self, audit: AuditSettings, state: AuditState) -> Retrieving:
        settings = self._settings(audit, retrieve=self.k, embed=self.embed, order=self.order)
        member = adapt(self.model, settings, state, alone=True)
        return Retrieving(member, settings, self.scale, is_deployed=True)

    def fit(self, X: Any, y: Any, source: Any = None) -> Self:  # noqa: N803
        """Stores the rows `X` and their labels `y`. `source` says who supplied each.

        Every column of strings is embedded, unless its type is pandas' `category`.
        """
        model = self._model(AuditSettings.parse({"cache": "none"}), AuditState())
        frame = as_frame(X)
        labels = self._fit_labels(y, model.classifies or None, keeps_unused=True)
        validation.check_consistent_length(frame, labels, source)
        name = str(getattr(y, "name", "") or "label")
        store = context_of(frame, name, labels, getattr(self, "classes_", None), model, source)
        self._fitted = InContext(model.on(store), store)
        return self

    def _queries(self, x: Any) -> Context:
        validation.check_is_fitted(self, "_fitted")
        return queries_of(self._fitted.context.columns, as_frame(x), self._fitted.model)

    def predict(self, X: Any) -> Any:  # noqa: N803
        """The answer for each row of `X`."""
        queries = self._queries(X)
        return self._fitted.answers(queries)

    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        queries = self._queries(x)
        model = self._fitted.model
        assert isinstance(model, Retrieving)
        if hasattr(self, "classes_") and (move, threshold) != (None, None):
            raise InputError("`move` and `threshold` are for a label of numbers.")
        if not model.is_neighbours:
            raise InputError(
                "`certify` is for Retrieve('neighbours', k). "
                "For another model, let copies vote: Vote(Retrieve(...))."
            )
        if not (model.is_fixed or kind == "label"):
            raise InputError("Any such edit would move the scaling. Fix that, with `scale`.")
        store = Context(queries.columns, self._fitted.context.x, self._fitted.context.y)
        model = model.on(store)
        kind = kind if store.sources is None else "label"
        needed = []
        for block in np.array_split(queries.x, -(-len(queries) // 64)):
            goal = goal_of(model.predict(store, block), bool(store.classes), move, threshold)
            for place, query in enumerate(block):
                window = Window(model, store, query, goal[[place]], (-np.inf, np.inf), True)
                needed.append(window.fewest(kind)[0])
        return np.array(needed, np.float64)

    def __getstate__(self) -> dict[str, Any]:
        """Loading embeds the store again."""
        table = {"stored_table": self._fitted.as_fitted()} if hasattr(self, "_fitted") else {}
        return super().__getstate__() | table

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if table := self.__dict__.pop("stored_table", None):
            self.fit(*table)


Retrieve.__module__ = "iclaudit"  # A pickle names the public class, wherever its file may move.
