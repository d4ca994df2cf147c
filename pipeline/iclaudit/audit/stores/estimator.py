"""`Retrieve`, the retrieving model as a scikit-learn estimator."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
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
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats


class Retrieve(BaseEstimator):  # type: ignore[misc]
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
        if type(self) is not Retrieve:
            return None
        goal = {"move": settings.move, "threshold": settings.threshold, "cache": settings.cache}
        own = {"retrieve": self.k, "embed": self.embed, "order": self.order}
        settings = AuditSettings.parse({**goal, **(self.options or {}), **own})
        member = adapt(self.model, settings, state, alone=True)
        scale = None
        if self.scale is not None:
            scale = {str(name): float(unit) for name, unit in dict(self.scale).items()}
        model = Retrieving(member, settings, scale, refits_scale=scale is None)
        model.keeps_text = "all strings"  # As `fit` does.
        return model

    def fit(self, X: Any, y: Any, source: Any = None) -> Self:  # noqa: N803
        """Stores the rows `X` and their labels `y`. `source` says who supplied each.

        Every column of strings is embedded, unless its type is pandas' `category`.
        """
        model = self.audited_as(AuditSettings.parse({"cache": "none"}), AuditState())
        assert model is not None, "A subclass of Retrieve must bring its own `fit`."
        frame = as_frame(X)
        classes, labels = coded_labels(y, model.classifies or None, keeps_unused=True)
        validation.check_consistent_length(frame, labels, source)
        self.__dict__.pop("classes_", None)
        if classes is not None:
            self.classes_ = classes
        name = str(getattr(y, "name", "") or "label")
        store = context_of(frame, name, labels, classes, model, source)
        self._fitted = InContext(model.on(store), store)
        return self

    def _queries(self, x: Any) -> Context:
        validation.check_is_fitted(self, "_fitted")
        return queries_of(self._fitted.context.columns, as_frame(x), self._fitted.model)

    def predict(self, X: Any) -> Any:  # noqa: N803
        """The answer for each row of `X`."""
        return self._fitted.answers(self._queries(X))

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
            move: For numbers, how far the answer must move. The attacker's labels have no limit.
            threshold: For numbers, the value that the answer must cross.
            kind: The edit, as in `--kind`. Any text may be written.
        """
        queries, model = self._queries(X), self._fitted.model
        assert isinstance(model, Retrieving)
        if hasattr(self, "classes_") and (move, threshold) != (None, None):
            raise InputError("`move` and `threshold` are for a label of numbers.")
        if kind not in KINDS or not model.is_neighbours:
            raise InputError(
                f"`certify` is for Retrieve('neighbours', k), and a kind of {', '.join(KINDS)}. "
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
        """Plain values, so that a later release can read it. Loading embeds the store again."""
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if hasattr(self, "_fitted"):
            state["stored_table"] = self._fitted.as_fitted()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        table: tuple[pd.DataFrame, pd.Series, Any] | None = state.pop("stored_table", None)
        self.__dict__.update(state)
        if table is not None:
            self.fit(*table)


Retrieve.__module__ = "iclaudit"  # A pickle names the public class, wherever its file may move.
