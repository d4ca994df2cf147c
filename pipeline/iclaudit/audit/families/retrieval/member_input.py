"""What the model behind retrieval is given of each retrieved row: its text, or its embedding."""

import functools
from typing import Any, Literal

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.design_matrix import MAX_WIDTH
from iclaudit.audit.core.model import Model, RefitError
from iclaudit.audit.families.retrieval.similarity import Cosine, embedded_cells, embedded_places
from iclaudit.tables.context import Column, Context, Floats

MemberInput = Literal["rows", "rows without vectors", "embeddings"]


def _without(rows: Context, query: Floats, types: tuple[str, ...]) -> tuple[Context, Floats]:
    kept = [at for at, column in enumerate(rows.features) if column.type not in types]
    if len(kept) == len(rows.features):
        return rows, query
    columns = (*(rows.features[at] for at in kept), rows.label)
    return Context(columns, rows.x[:, kept], rows.y), query[kept]


@functools.lru_cache(maxsize=1)
def _dimensions(count: int) -> tuple[Column, ...]:
    return tuple(Column(f"embedding_{place}") for place in range(count))


def _dense(rows: Any, query: Any) -> tuple[Floats, Floats]:
    """Of a very wide sparse embedding, keeps only the dimensions that these vectors use."""
    if isinstance(rows, np.ndarray):
        return rows, query[0]
    if rows.shape[1] > MAX_WIDTH:
        used = np.union1d(rows.indices, query.indices)
        rows, query = rows[:, used], query[:, used]
    return rows.toarray(), query.toarray()[0]


def as_input(
    kind: MemberInput, rows: Context, query: Floats, cosine: Cosine | None
) -> tuple[Context, Floats]:
    """Returns the retrieved `rows` and their `query` as the model gets them."""
    if kind == "rows":
        return rows, query
    if kind == "rows without vectors":
        return _without(rows, query, ("vector",))
    assert cosine is not None
    vectors, asked = _dense(
        cosine.rows.of(embedded_cells(rows.columns, rows.x)),
        cosine.queries.of(embedded_cells(rows.columns, query[None])),
    )
    others, query = _without(rows, query, ("vector", "text"))
    width = len(asked)
    columns = (*others.features, *_dimensions(max(width, MAX_WIDTH))[:width], rows.label)
    return Context(columns, np.hstack([others.x, vectors]), rows.y), np.append(query, asked)


def choose_input(member: Model, sample: Context, cosine: Cosine | None) -> MemberInput:
    """Tries the `member` on a `sample` of the store, to see whether it takes text.

    Free text is never one-hot encoded: each sentence would be a category of its own.
    """
    if not (hooks.refusal_of.is_defined_by(member) and embedded_places(sample.columns)):
        return "rows without vectors" if member.traits.reads_text else "rows"
    kinds: list[MemberInput] = ["rows"]
    if {"text", "vector"} <= {column.type for column in sample.features}:
        kinds.append("rows without vectors")
    for kind in kinds:
        if (
            refusal := hooks.refusal_of(member, as_input(kind, sample, sample.x[0], None)[0])
        ) is None:
            return kind
    if cosine is None:
        raise RefitError(
            f"{refusal} With --retriever there is no embedding to give it in place of the text."
        )
    rows, query = as_input("embeddings", sample, sample.x[0], cosine)
    try:
        member.on(rows).predict(rows, query[None])
    except RefitError as error:
        raise RefitError(f"{refusal} It does not take the embeddings either. {error}") from None
    return "embeddings"
