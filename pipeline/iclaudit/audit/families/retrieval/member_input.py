"""The form in which a model behind retrieval gets the retrieved rows: as text, or as embeddings."""

import functools
from typing import Any, Literal

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.design_matrix import MAX_WIDTH
from iclaudit.audit.core.model import Model, RefitError
from iclaudit.audit.families.retrieval.similarity import (
    EmbeddingSimilarity,
    embedded_cells,
    embedded_columns,
)
from iclaudit.tables.context import Column, Context, Floats

# The model gets the rows unchanged, or less their column of vectors, or with a numeric column for
# each dimension of the embedding in place of all text and vectors.
MemberInput = Literal["rows", "rows without vectors", "embeddings"]


def _drop_columns(rows: Context, query: Floats, types: tuple[str, ...]) -> tuple[Context, Floats]:
    """Return the `rows` and the `query` without their feature columns of the given `types`."""
    kept = [index for index, column in enumerate(rows.features) if column.type not in types]
    if len(kept) == len(rows.features):
        return rows, query
    columns = (*(rows.features[index] for index in kept), rows.label)
    return Context(columns, rows.x[:, kept], rows.y), query[kept]


@functools.lru_cache(maxsize=1)
def _embedding_columns(count: int) -> tuple[Column, ...]:
    return tuple(Column(f"embedding_{index}") for index in range(count))


def _densify(rows: Any, query: Any) -> tuple[Floats, Floats]:
    """Return the embeddings of some rows and one query as dense arrays [rows, width] and [width].

    Of a very wide sparse embedding, only the dimensions that these vectors use are kept.
    """
    if isinstance(rows, np.ndarray):
        return rows, query[0]
    if rows.shape[1] > MAX_WIDTH:
        used = np.union1d(rows.indices, query.indices)
        rows, query = rows[:, used], query[:, used]
    return rows.toarray(), query.toarray()[0]


def as_input(
    kind: MemberInput, rows: Context, query: Floats, embedding: EmbeddingSimilarity | None
) -> tuple[Context, Floats]:
    """Convert retrieved rows and their query to the form that the model behind retrieval takes.

    Args:
        kind: The form: the rows unchanged, without their vectors, or with text as embeddings.
        rows: The retrieved rows.
        query: [features].
        embedding: The similarity that holds the embeddings. Only "embeddings" needs it.
    """
    # Retrieval has applied the sources, and a vote inside it must not partition by them.
    if rows.sources is not None:
        rows = Context(rows.columns, rows.x, rows.y)
    if kind == "rows":
        return rows, query
    if kind == "rows without vectors":
        return _drop_columns(rows, query, ("vector",))
    assert embedding is not None
    vectors, query_vector = _densify(
        embedding.rows.of(embedded_cells(rows.columns, rows.x)),
        embedding.queries.of(embedded_cells(rows.columns, query[None])),
    )
    others, query = _drop_columns(rows, query, ("vector", "text"))
    # A sparse embedding's width varies with the query, so one cached tuple is cut to each width.
    width = len(query_vector)
    columns = (*others.features, *_embedding_columns(max(width, MAX_WIDTH))[:width], rows.label)
    return Context(columns, np.hstack([others.x, vectors]), rows.y), np.append(query, query_vector)


def choose_input(
    member: Model, sample: Context, embedding: EmbeddingSimilarity | None
) -> MemberInput:
    """Return the form of retrieved rows that a model accepts, by trying it on a sample of them.

    The rows' own text is preferred, and their embeddings are the fallback. Free text is never
    one-hot encoded, because each sentence would be a category of its own.

    Args:
        member: The model behind retrieval.
        sample: A few rows of the store.
        embedding: The similarity that holds the embeddings, or None with a user's retriever.

    Raises:
        RefitError: If the model accepts no form.
    """
    if not (hooks.refusal_of.is_defined_by(member) and embedded_columns(sample.columns)):
        return "rows without vectors" if member.traits.reads_text else "rows"
    kinds: list[MemberInput] = ["rows"]
    if {"text", "vector"} <= {column.type for column in sample.features}:
        kinds.append("rows without vectors")
    for kind in kinds:
        rows, _ = as_input(kind, sample, sample.x[0], None)
        refusal = hooks.refusal_of(member, rows)
        if refusal is None:
            return kind
    if embedding is None:
        raise RefitError(
            f"{refusal} With --retriever there is no embedding to give it in place of the text. "
            "Use a model that takes text, or leave out --retriever."
        )
    rows, query = as_input("embeddings", sample, sample.x[0], embedding)
    try:
        member.on(rows).predict(rows, query[None])
    except RefitError as error:
        raise RefitError(f"{refusal} It does not take the embeddings either. {error}") from None
    return "embeddings"
