"""`Retrieve`, the retrieving model as a scikit-learn estimator."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.utils import validation

from iclaudit.audit.core.goal import goal_of
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.deploy import old_pickles
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.families.common.deployed import DeployedEstimator, refuse_unless_repeatable
from iclaudit.audit.families.common.encoding import as_frame, context_of, queries_of
from iclaudit.audit.families.common.fitted import ModelWithContext
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.neighbours import Window
from iclaudit.audit.settings import RETRIEVAL_OPTIONS, AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices

_QUERIES_AT_ONCE = 64


class Retrieve(DeployedEstimator):
    """Answers each query from the `k` most similar rows of a store.

    Once it is fitted, several threads may call it, and it keeps nothing of their queries.

    Args:
        model: "neighbours", or any other model that `audit_table` takes.
        k: How many rows each query gets. It may be None if `options` has a `retriever`.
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
        k: int | None,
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
    def unfitted(cls, audited: RetrievalModel, scale: Mapping[str, float] | None) -> "Retrieve":
        """Returns the `audited` model as its owner would construct it, with this `scale`."""
        settings = audited.settings
        options = {**audited.member.origin.options, **settings.given(RETRIEVAL_OPTIONS)}
        retrieval = settings.retrieve, settings.embed, settings.order
        return cls(audited.member.origin.given, *retrieval, scale=scale, options=options or None)

    @classmethod
    def of(cls, audited: RetrievalModel, store: Context) -> "Retrieve":
        """Returns the `audited` model, fitted on the `store`. It has the audit's vectors."""
        own = cls.unfitted(audited, audited.scale)
        own._fitted = ModelWithContext(audited, store)
        if store.classes:
            own.classes_ = np.array(store.classes)
        return own

    def audited_as(self, settings: AuditSettings, state: AuditState) -> Model | None:
        """The model that an audit proves things of. A subclass may predict in another way."""
        return self._model(settings, state) if type(self) is Retrieve else None

    def _model(self, audit: AuditSettings, state: AuditState) -> RetrievalModel:
        settings = self._settings(audit, retrieve=self.k, embed=self.embed, order=self.order)
        member = adapt(self.model, settings, state, alone=True)
        return RetrievalModel(member, settings, self.scale, is_deployed=True)

    def fit(self, X: Any, y: Any, source: Any = None) -> Self:  # noqa: N803
        """Stores the rows `X` and their labels `y`. `source` says who supplied each.

        Every column of strings is embedded, unless its type is pandas' `category`. If a column
        holds vectors, those are the embedding. True and false are the numbers 1 and 0.
        """
        model = self._model(AuditSettings.parse({"cache": "none"}), AuditState())
        frame = as_frame(X)
        labels = self._fit_labels(y, model.traits.classifies or None, keeps_unused=True)
        validation.check_consistent_length(frame, labels, source)
        name = str(getattr(y, "name", "") or "label")
        store = context_of(frame, name, labels, getattr(self, "classes_", None), model, source)
        self._fitted = ModelWithContext(model.on(store), store)
        return self

    def _queries(self, x: Any) -> Context:
        validation.check_is_fitted(self, "_fitted")
        return queries_of(self._fitted.context.columns, as_frame(x), self._fitted.model)

    def predict(self, X: Any) -> Any:  # noqa: N803
        """The answer for each row of `X`."""
        queries = self._queries(X)
        with self._for_one_call(self._fitted.model) as model:
            return ModelWithContext(model, self._fitted.context).answers(queries)

    def retrieved(self, X: Any) -> list[Indices]:  # noqa: N803
        """For each row of `X`, the positions of the stored rows that the model gets, in order."""
        queries = self._queries(X)
        store = dataclasses.replace(self._fitted.context, columns=queries.columns)
        with self._for_one_call(self._fitted.model) as model:
            assert isinstance(model, RetrievalModel)
            return model.on(store).rows_for(store, queries.x)

    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        queries = self._queries(x)
        fitted = self._fitted.model
        assert isinstance(fitted, RetrievalModel)
        if hasattr(self, "classes_") and (move, threshold) != (None, None):
            raise InputError("`move` and `threshold` are for a label of numbers.")
        if not fitted.is_neighbours:
            raise InputError(
                "`certify` is for Retrieve('neighbours', k). "
                "For another model, let copies vote: Vote(Retrieve(...))."
            )
        if not (fitted.is_fixed or kind == "label"):
            raise InputError("Any such edit would move the scaling. Fix that, with `scale`.")
        store = dataclasses.replace(self._fitted.context, columns=queries.columns)
        store = _with_a_class_in_front(store) if self._may_get_a_new_class(kind) else store
        kind = kind if store.sources is None else "label"
        model = fitted.for_one_call().on(store)
        refuse_unless_repeatable(model, store, queries.x)
        needed = []
        for block in np.array_split(queries.x, -(-len(queries) // _QUERIES_AT_ONCE)):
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
        self.__dict__.update(old_pickles.upgraded_store(state))
        if table := self.__dict__.pop("stored_table", None):
            self.fit(*table)


def _with_a_class_in_front(store: Context) -> Context:
    """Returns the store with one more class, which no row has, and which wins every tie."""
    label = dataclasses.replace(store.label, values=(None, *store.classes))
    return Context((*store.features, label), store.x, store.y + 1, store.sources)


Retrieve.__module__ = "iclaudit"  # A pickle names the public class, wherever its file may move.
