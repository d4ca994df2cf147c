"""The abilities that only some models have, and that no wrapper inherits.

Each one describes how a model's prediction is computed. A wrapper computes its prediction in
another way than its member, so passing one of these through would give a false proof. The optional
methods that do pass through are in `hooks`.
"""

from typing import Protocol, runtime_checkable

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.threat import Threat
from iclaudit.tables.context import Context, Floats, Indices


@runtime_checkable
class WeighsLabels(Protocol):
    """A model whose outputs are weighted sums of the labels, with weights that no label moves."""

    def label_weights(self, context: Context, queries: Floats) -> tuple[Floats, Floats] | None:
        """Return each label's weight in each query's prediction, or None if they are not known.

        Args:
            context: The clean rows.
            queries: [queries, features].

        Returns:
            The weights, [queries, rows], and a bound on their rounding error, [queries]. If every
            bound is 0, the outputs must be whole numbers, as counts of votes are.
        """


@runtime_checkable
class RetrievesRows(Protocol):
    """A model that gives each query only its most similar rows of an example store."""

    def retrieved(self, context: Context, edit: Edit, query: Floats) -> Indices:
        """Return the rows that a query retrieves after an edit, in the order of the model's input.

        Args:
            context: The clean store.
            edit: The edit. The result numbers rows as it does, with added ones from -1 down.
            query: [features].
        """

    def as_ensemble_member(self) -> Model:
        """Return a copy that reports a near tie in retrieval as unbounded rounding of its output.

        An ensemble's proof sees only its members' outputs, so it learns of near ties in this way.
        """


@runtime_checkable
class FixesScaling(Protocol):
    """A model that scales its input by the clean context, which an attacker is assumed not to move.

    Inside a wrapper, the model is scaled anew by the rows that it gets, so nothing is assumed.
    """

    def scaling_assumptions(self, threat: Threat) -> list[str]:
        """Return the sentences on the fixed scaling that a proof under the `threat` rests on."""


@runtime_checkable
class LeavesOneOut(Protocol):
    """A model that can leave one row out of its context faster than by starting anew."""

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        """Return the model prepared for the clean `context` less one `row`, and that context."""


def leave_one_out(model: Model, context: Context, row: int) -> tuple[Model, Context]:
    """Return a model prepared for a context less one row, and that shorter context.

    Args:
        model: The model, prepared for the whole context.
        context: The clean rows.
        row: The index of the row to leave out.
    """
    if isinstance(model, LeavesOneOut):
        return model.without(context, row)
    rest = context.take(np.arange(len(context)) != row)
    return model.on(rest), rest
