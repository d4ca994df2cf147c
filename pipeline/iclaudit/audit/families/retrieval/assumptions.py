"""The sentences that tell the user what a proof assumes of retrieval, and notes on the store."""

import re
from collections.abc import Iterator
from typing import Any

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model
from iclaudit.audit.families.retrieval.member_input import MemberInput
from iclaudit.audit.families.retrieval.similarity import (
    NEAR_TIE,
    EmbeddingSimilarity,
    embedded_columns,
)
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.table_models import model_name
from iclaudit.tables.context import Context

_MEASURES = {"cosine": "cosine", "dot": "dot product", "euclidean": "Euclidean distance"}


def _describe_similarity(store: Context, embedding: EmbeddingSimilarity | None) -> str:
    """Return a phrase for how rows are compared, such as "cosine of the vectors in ..."."""
    if embedding is None:
        return "distance between standardised rows"
    columns = [store.columns[index] for index in embedded_columns(store.columns)]
    names = wording.listing([column.name for column in columns])
    if columns[0].type == "vector":
        return f"cosine of the vectors in {names}"
    embedder = embedding.embedder
    return f"{_MEASURES[embedder.measure]} of their {names}, embedded by {embedder.name}"


def retrieval_assumptions(
    store: Context, settings: AuditSettings, retriever: Any, embedding: EmbeddingSimilarity | None
) -> Iterator[str]:
    """Yield the sentences on how each query's rows are retrieved, which a deployment must follow.

    Args:
        store: The clean rows.
        settings: The settings that give the number of rows, their order and any prefixes.
        retriever: The user's own retriever, or None.
        embedding: The similarity by embeddings, or None if retrieval uses no embedding.
    """
    if retriever:
        yield (
            f"{model_name(retriever)} picks each query's rows, and sees no label. It picks the "
            "same rows each time, as it did when it was asked repeatedly."
        )
        return
    similarity = _describe_similarity(store, embedding)
    yield (
        f"Each query gets its {wording.plural(settings.retrieve or 0, 'nearest row')} by the "
        f"{similarity}, {settings.order.replace('_', ' ')}. Retrieval is exact, no "
        "label is embedded, and of equal stored rows the earlier is nearer."
    )
    if store.sources is not None:
        yield (
            f"At most one row of each source ({store.sources.column.name}) is retrieved: its "
            "nearest. Any difference in spelling, even a space, makes another source."
        )
    if embedding is None or embedding.embedder.is_exact:
        return
    if settings.row_prefix or settings.query_prefix:
        yield (
            f"Rows are embedded after the prefix {settings.row_prefix or ''!r}, and queries after "
            f"{settings.query_prefix or ''!r}."
        )
    stability = "The embedding gives a text the same vector each time, whatever else it is given"
    if embedding.tie_width > NEAR_TIE:
        stability = (
            f"The embedding's noise does not reorder rows whose similarities differ by more than "
            f"{embedding.tie_width:.1g}"
        )
    yield f"{stability}, as measured by embedding some texts again."
    if embedding.embedder.is_remote and embedding.rows.disk and embedding.rows.disk.has_served:
        yield "The server still gives the vectors in the cache, as was checked on a sample of them."


def prediction_assumptions(
    store: Context, member: Model, member_input: MemberInput, is_neighbours: bool
) -> Iterator[str]:
    """Yield the sentences on how a prediction is made from the retrieved rows.

    Args:
        store: The clean rows.
        member: The model that gets the retrieved rows.
        member_input: The form in which it gets them.
        is_neighbours: Whether that model is the k-nearest-neighbour rule.
    """
    if is_neighbours and store.classes:
        yield (
            "The prediction is the retrieved rows' commonest label. A tie goes to the class that "
            "comes first in sorted order, and not to that of the nearest row."
        )
        return
    if is_neighbours:
        yield "The prediction is the median of the retrieved rows' labels."
        return
    is_embedded = bool(embedded_columns(store.columns))
    if member_input == "embeddings":
        yield f"{member.name} takes no text, so it is fitted on the retrieved rows' embeddings."
    elif is_embedded and member.traits.penalty is not None:
        yield (
            f"{member.name} reads neither text nor vectors, so it gets only the other columns of "
            "the retrieved rows."
        )
    yield from hooks.assumptions(member)
    if member.traits.is_users_own and member.traits.classifies:
        yield (
            "If the retrieved rows share one label, and the model cannot be fitted to a single "
            "class, that label is the prediction."
        )


def store_notes(
    store: Context, settings: AuditSettings, embedding: EmbeddingSimilarity | None
) -> Iterator[str]:
    """Yield notes to the user if a store has too few rows, or its embedding lacks usual prefixes.

    Args:
        store: The clean rows.
        settings: The settings that give the number of rows to retrieve.
        embedding: The similarity by embeddings, or None if retrieval uses no embedding.
    """
    if not settings.retriever and len(store) < (settings.retrieve or 0):
        yield f"The store has only {len(store):,} rows, so all are retrieved."
    if (
        embedding
        and not embedding.embedder.embed_queries
        and re.search(r"\be5\b", embedding.embedder.name)
    ):
        yield (
            "E5 models are trained with prefixes, and none was given. If you deploy it with them, "
            "pass --query_prefix='query: ' and --row_prefix='passage: '."
        )
