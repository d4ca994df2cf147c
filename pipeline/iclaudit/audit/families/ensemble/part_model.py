"""One member of a partition ensemble as a model of its own, so that it can be refitted alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model, Prediction, Wrapper
from iclaudit.audit.families.common import input_formats
from iclaudit.audit.families.common.encoding import is_encoded_by_iclaudit
from iclaudit.audit.families.common.fitted import decode_with_categories
from iclaudit.audit.families.common.plain_estimator import PlainEstimator, RefitsEstimator
from iclaudit.audit.families.ensemble import partition
from iclaudit.audit.families.ensemble.member import (
    ContextTrainer,
    EstimatorTrainer,
    Member,
    Trainer,
)
from iclaudit.tables.context import Context, Floats, Indices, decode


class PartModel(Wrapper):
    """One member of a partition ensemble, as a model whose context is a single part of the rows.

    It fits and predicts with the `Member` class that a deployed `Vote` uses. Where the member fails
    or has no rows, it abstains, and its prediction is NaN.

    Args:
        model: The base model, of which each member is a copy.
        context: The clean rows of the whole table.
        in_context: Whether the base model gets its part as a context even if it holds a
            scikit-learn estimator, which would otherwise be fitted directly.

    Attributes:
        estimator: The scikit-learn estimator that is fitted directly, if there is one.
        trainer: Fits a member, and predicts with it.
    """

    def __init__(self, model: Model, context: Context, in_context: bool) -> None:
        # A search on one part gets a fixed budget out of the ensemble's, which already keeps to any
        # server's cap. So this model does not count as metered.
        super().__init__(model.name, model, is_metered=False, gives_probabilities=False)
        self.estimator: PlainEstimator | None = None
        if isinstance(model, RefitsEstimator) and not in_context:
            self.estimator = model.plain_estimator(context)
        self.trainer: Trainer = ContextTrainer(model, context.classes)
        if self.estimator:
            trainer = EstimatorTrainer.of(model.name, self.estimator.estimator, context.classes)
            self.trainer = trainer._replace(read=self.estimator.reader.scores)

    @property
    def is_one_hot(self) -> bool:
        """Whether the member gets one-hot columns, which are then also what a row is hashed by."""
        plain = self.estimator
        return plain is not None and isinstance(plain.input_format, input_formats.OneHotFormat)

    def table(self, context: Context, x: Floats) -> Any:
        """Decode features into the DataFrame or array that a deployed `Vote` would be given.

        Args:
            context: The rows by whose columns the features are encoded.
            x: [rows, features].
        """
        if self.estimator is None and is_encoded_by_iclaudit(self.member):
            return decode_with_categories(context.features, x)
        if self.estimator is None:
            return decode(context.features, x)
        table = self.estimator.input_format(context.features, x)
        return table.to_numpy(object) if isinstance(table, pd.Series) else table

    def hash_keys(self, context: Context, x: Floats) -> partition.Keys:
        """Return the hashes by which a deployed `Vote` would assign some rows to parts.

        Args:
            context: The rows by whose columns the features are encoded.
            x: [rows, features].
        """
        if self.is_one_hot:
            return partition.table_keys(self.table(context, x))
        # Any other input format holds the table's own values, so no DataFrame need be built.
        columns = zip(context.features, x.T, strict=True)
        values = (column.decode(codes) for column, codes in columns)
        return partition.row_keys(map(partition.column_keys, values), len(x))

    def vote(self, part: Context, queries: Floats) -> tuple[Member, Prediction]:
        """Fit a member to one part, and return it with its prediction for the queries.

        Args:
            part: The part's rows, already in the order of `partition.Keys.order`.
            queries: [queries, features].
        """
        if self.estimator:
            x, x_queries = self.table(part, part.x), self.table(part, queries)
        else:
            x, x_queries = part, Context(part.columns, queries, np.full(len(queries), np.nan))
        member = Member.fit(self.trainer, x, part.y)
        return member, member.vote(self.trainer, x_queries)

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        order = self.hash_keys(context, context.x).order(context.y)
        _, prediction = self.vote(context.take(order), queries)
        return prediction

    def nearest_rows(self, context: Context, query: Floats) -> Indices:
        """Return the rows of one part that its member uses for a query, nearest first.

        Args:
            context: The part's rows.
            query: [features].
        """
        return hooks.nearest_rows(self.member.on(context), context, query)

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[Any]:
        """Return texts that a poisoned row could carry to sway one member's vote on a query.

        Args:
            context: The rows of the member's part.
            query: [features].
            label: The label that the poisoned row will have.
            column: The index of the column that is written.
            longest: The most characters that a text may have.
        """
        return hooks.texts_to_write(self.member.on(context), context, query, label, column, longest)
