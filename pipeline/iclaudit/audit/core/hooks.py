"""The optional methods of a model, which pass through every wrapper.

Each function here is a hook. `hooks.notes(model)` calls `model.notes()` if the model has such a
method. If it has none and wraps another model, the call goes to that one. If no model in the chain
has the method, the function's own body gives the default.

So a wrapper cannot lose a hook by forgetting it. It defines one only to add to its member's result,
or to translate the arguments, as retrieval does when it passes on the retrieved rows alone.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from iclaudit.audit.core.model import Model, Wrapper
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.vectors import Vector

P = ParamSpec("P")
T = TypeVar("T")


class Hook(Generic[P, T]):
    """A decorator that makes a function the default of the model's method of the same name.

    Args:
        default: The function, whose first argument is the model.
    """

    def __init__(self, default: Callable[Concatenate[Model, P], T]) -> None:
        functools.update_wrapper(self, default)
        self._name = default.__name__
        self._default = default

    def __call__(self, model: Model, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call the `model`'s own method, or else a wrapped model's, or else the default."""
        method = self._method_of(model)
        if method is None:
            return self._default(model, *arguments, **keywords)
        return method(*arguments, **keywords)

    def is_defined_by(self, model: Model) -> bool:
        """Return whether the `model`, or one that it wraps, has this optional method."""
        return self._method_of(model) is not None

    def _method_of(self, model: Model) -> Callable[P, T] | None:
        """Return the method of the outermost model in the chain of wrappers that has it."""
        # The class is asked, so that a user's attribute called `notes` is not taken for a hook.
        while not hasattr(type(model), self._name):
            if not isinstance(model, Wrapper):
                return None
            model = model.member
        method: Callable[P, T] = getattr(model, self._name)
        return method


class Cost(NamedTuple):
    """The estimated cost of some work: its requests to a server, their tokens, and its time."""

    requests: int = 0
    tokens: int = 0
    seconds: float = 0.0


# What a proof must take into account.


@Hook
def assumptions(model: Model) -> list[str]:
    """Return the sentences that say what any proof about the `model` takes for granted."""
    return []


@Hook
def withheld(model: Model, context: Context, queries: Floats) -> dict[int, str]:
    """Return the queries about which nothing may be proved, after the model has been run on them.

    Args:
        model: The audited model.
        context: The clean rows.
        queries: [queries, features].

    Returns:
        The reason to show the user, by the index of each such query.
    """
    return {}


@Hook
def check_repeatability(model: Model, context: Context, queries: Floats) -> None:
    """Measure the model's noise before an audit, and withhold all proofs if it is too great.

    Args:
        model: The audited model, in whose state the proofs are withheld.
        context: The clean rows.
        queries: [queries, features], which are about to be audited.
    """


@Hook
def has_near_ties(model: Model, context: Context, queries: Floats) -> bool:
    """Return whether rounding could change which rows the model uses for some query.

    One run of such a model does not show what another machine would predict.

    Args:
        model: The audited model.
        context: The clean rows, followed by any that the attacker may add.
        queries: [queries, features].
    """
    return False


@Hook
def batch_rounding(model: Model, context: Context, queries: Floats) -> float:
    """Return how far an output may change with the other queries that are in its batch.

    Args:
        model: The audited model.
        context: The clean rows.
        queries: [queries, features], on which the effect may be measured.
    """
    return 0.0


# How the model takes the user's table.


@Hook
def refusal_of(model: Model, context: Context) -> str | None:
    """Return why a user's `model` fails on the `context`'s features as they are, or else None.

    The features are offered as the table has them, with no text or category recoded as numbers.
    """
    return None


@Hook
def picks_by_position(model: Model, context: Context) -> bool:
    """Return whether the `model` selects columns of the `context` by position, and not by name.

    Leaving out a column would then turn it into another model.
    """
    return False


# What steers a search.


@Hook
def nearest_rows(model: Model, context: Context, query: Floats) -> Indices:
    """Return the rows that the model uses for a query, nearest first, and some further ones.

    Args:
        model: A model whose traits give `rows_in_use`.
        context: The rows to rank.
        query: [features].
    """
    return np.arange(len(context))


@Hook
def texts_to_write(
    model: Model, context: Context, query: Floats, label: float, column: int, longest: int
) -> Iterator[Any]:
    """Yield texts that a poisoned row could carry to sway a query, the plainest one last.

    By default there is one: the query's own text, or its vector.

    Args:
        model: The audited model.
        context: The clean rows.
        query: [features].
        label: The label that the poisoned row will have.
        column: The index of the column that is written.
        longest: The most characters that a text may have.
    """
    yield own_text(context, query, column)


def own_text(context: Context, query: Floats, column: int) -> Any:
    """Return the text, or the vector, that a query has in one column.

    Args:
        context: The rows, by whose columns the query is encoded.
        query: [features].
        column: The index of the column.
    """
    value = context.columns[column].spell(query[column])
    return value if isinstance(value, Vector) else str(value)


# What the model costs.


@Hook
def runs_left(model: Model) -> float:
    """Return about how many more predictions a metered `model` may make before it meets its cap."""
    return math.inf


@Hook
def count_tokens(model: Model, context: Context, query: Floats) -> int:
    """Return the number of tokens in the prompt of one query, or 0 if the model has no prompt.

    Args:
        model: The audited model.
        context: The prompt's examples.
        query: [features].
    """
    return 0


@Hook
def embedding_cost(model: Model, context: Context, queries: Floats) -> Cost:
    """Estimate the cost of embedding a context and its queries, if the model embeds them.

    Args:
        model: The audited model.
        context: The rows to embed.
        queries: [queries, features].
    """
    return Cost()


# The end of an audit.


@Hook
def notes(model: Model) -> list[str]:
    """Return the sentences that tell the user of anything unusual in the `model`'s runs so far."""
    return []


@Hook
def finish(model: Model) -> None:
    """Let the `model` delete what it kept for resuming, once its audit has run to the end."""
