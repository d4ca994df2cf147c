"""`Retrieve`, the scikit-learn estimator that predicts from the most similar rows of a store."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.utils import validation
from typing_extensions import override

from iclaudit.audit.core.goal import certify_goal
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.deploy import old_pickles
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.families.common.deployed import DeployedEstimator, refuse_unless_repeatable
from iclaudit.audit.families.common.encoding import as_frame, context_of, queries_of
from iclaudit.audit.families.common.fitted import ModelWithContext
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.neighbours import NeighbourEditSolver
from iclaudit.audit.settings import RETRIEVAL_OPTIONS, AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices

_QUERIES_AT_ONCE = 64


class Retrieve(DeployedEstimator):
    """An estimator that predicts each query from the `k` most similar rows of an example store.

    Once it is fitted, several threads may call it, and it keeps nothing of their queries.

    Args:
        model: What predicts from the retrieved rows: "neighbours" for their majority class or
            median label, or any other model that `audit_table` takes.
        k: How many rows each query gets. It may be None if `options` has a `retriever`.
        embed: The embedding of text: "words", "hf:NAME", "openai:NAME", or a function from texts
            to vectors.
        order: The order of the rows in the model's context: "nearest_first" or "nearest_last".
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
        """Return the unfitted `Retrieve` that a user would construct to deploy an audited model.

        Args:
            audited: The audit's internal model of the retrieval.
            scale: The unit of each numeric column, or None for its standard deviation.
        """
        settings = audited.settings
        options = {**audited.member.origin.options, **settings.given(RETRIEVAL_OPTIONS)}
        retrieval = settings.retrieve, settings.embed, settings.order
        return cls(audited.member.origin.given, *retrieval, scale=scale, options=options or None)

    @classmethod
    def of(cls, audited: RetrievalModel, store: Context) -> "Retrieve":
        """Return a fitted `Retrieve` for an audited model, which reuses the audit's embeddings.

        Args:
            audited: The audit's internal model of the retrieval.
            store: The rows to retrieve from.
        """
        estimator = cls.unfitted(audited, audited.scale)
        estimator._fitted = ModelWithContext(audited, store)
        if store.classes:
            estimator.classes_ = np.array(store.classes)
        return estimator

    def audited_as(self, settings: AuditSettings, state: AuditState) -> Model | None:
        """Return the internal `Model` that an audit runs in place of this estimator.

        Args:
            settings: The audit's settings.
            state: The audit's state.

        Returns:
            None for a subclass, which may predict in another way, and is audited as any estimator.
        """
        return self._model(settings, state) if type(self) is Retrieve else None

    def _model(self, audit: AuditSettings, state: AuditState) -> RetrievalModel:
        """Build the internal retrieval model from this estimator's parameters."""
        settings = self._settings(audit, retrieve=self.k, embed=self.embed, order=self.order)
        member = adapt(self.model, settings, state, alone=True)
        return RetrievalModel(member, settings, self.scale, is_deployed=True)

    def fit(self, X: Any, y: Any, source: Any = None) -> Self:  # noqa: N803
        """Store the labelled examples that queries will retrieve from, and return this estimator.

        Args:
            X: The examples' features, [rows, features], or a list of texts. Every column of
                strings is embedded, unless its type is pandas' `category`. If a column holds
                vectors, those are the embedding. True and false are the numbers 1 and 0.
            y: Their labels, [rows].
            source: Who supplied each row, [rows]. A query then retrieves at most one row from
                each source.
        """
        model = self._model(AuditSettings.parse({"cache": "none"}), AuditState())
        frame = as_frame(X)
        labels = self._fit_labels(y, model.traits.classifies or None, keeps_unused=True)
        validation.check_consistent_length(frame, labels, source)
        name = str(getattr(y, "name", "") or "label")
        store = context_of(frame, name, labels, getattr(self, "classes_", None), model, source)
        self._fitted = ModelWithContext(model.on(store), store)
        return self

    def _encode_queries(self, x: Any) -> Context:
        """Check that the estimator is fitted, and encode the rows `x` as the store's rows are."""
        validation.check_is_fitted(self, "_fitted")
        return queries_of(self._fitted.context.columns, as_frame(x), self._fitted.model)

    def predict(self, X: Any) -> Any:  # noqa: N803
        """Return the predicted number or class for each query, from the rows that it retrieves.

        Args:
            X: The queries, [queries, features], with the columns that `fit` was given.
        """
        queries = self._encode_queries(X)
        with self._for_one_call(self._fitted.model) as model:
            return ModelWithContext(model, self._fitted.context).predict_encoded(queries)

    def retrieved(self, X: Any) -> list[Indices]:  # noqa: N803
        """Return the indices of the stored rows that each query retrieves.

        Args:
            X: The queries, [queries, features], with the columns that `fit` was given.

        Returns:
            One array for each query, in the order in which the model gets the rows.
        """
        queries = self._encode_queries(X)
        store = dataclasses.replace(self._fitted.context, columns=queries.columns)
        with self._for_one_call(self._fitted.model) as model:
            assert isinstance(model, RetrievalModel)
            return model.on(store).rows_for(store, queries.x)

    @override
    def _certify(self, x: Any, move: float | None, threshold: float | None, kind: str) -> Floats:
        queries = self._encode_queries(x)
        fitted = self._fitted.model
        assert isinstance(fitted, RetrievalModel)
        if hasattr(self, "classes_") and (move, threshold) != (None, None):
            raise InputError(
                "`move` and `threshold` apply only to numeric labels, and these labels are "
                "classes. Leave both out to certify the predicted class."
            )
        if not fitted.is_neighbours:
            raise InputError(
                "`certify` has a proof only for Retrieve('neighbours', k). For another model, "
                "certify an ensemble of its copies: Vote(Retrieve(...))."
            )
        if not (fitted.has_fixed_similarity or kind == "label"):
            raise InputError(
                f"An edit of the kind {kind!r} cannot be certified, since it may change how "
                "similar the other rows are to a query. Certify with kind='label', or give each "
                "numeric column a fixed unit in `scale` and use no `retriever` of your own."
            )
        store = dataclasses.replace(self._fitted.context, columns=queries.columns)
        if fitted.retriever and store.sources is not None:
            raise InputError(
                "Sources cannot be certified with a `retriever` of your own, which may give any "
                "number of rows of one source. Fit without `source` to certify rows."
            )
        if self._may_get_a_new_class(kind):
            store = _with_a_class_in_front(store)
        if store.sources is not None:
            # A source offers one row to a query, so it can do no more than relabel that row.
            kind = "label"
        model = fitted.for_one_call().on(store)
        refuse_unless_repeatable(model, store, queries.x)
        rows_needed = []
        for batch in np.array_split(queries.x, math.ceil(len(queries) / _QUERIES_AT_ONCE)):
            goal = certify_goal(model.predict(store, batch), bool(store.classes), move, threshold)
            for index, query in enumerate(batch):
                # The attacker may write any label, and near ties go the attacker's way.
                solver = NeighbourEditSolver(
                    model, store, query, goal[[index]], (-np.inf, np.inf), worst_case=True
                )
                rows_needed.append(solver.fewest(kind)[0])
        return np.array(rows_needed, np.float64)

    def __getstate__(self) -> dict[str, Any]:
        """Return the parameters and stored rows for pickling. Loading embeds the rows again."""
        state = super().__getstate__()
        if hasattr(self, "_fitted"):
            state["stored_table"] = self._fitted.fit_arguments()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(old_pickles.upgraded_store(state))
        table = self.__dict__.pop("stored_table", None)
        if table:
            self.fit(*table)


def _with_a_class_in_front(store: Context) -> Context:
    """Return the `store` with an extra first class, which no row has and which wins every tie."""
    label = dataclasses.replace(store.label, values=(None, *store.classes))
    return Context((*store.features, label), store.x, store.y + 1, store.sources)


Retrieve.__module__ = "iclaudit"  # A pickle names the public class, wherever its file may move.
