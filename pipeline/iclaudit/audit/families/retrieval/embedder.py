"""An embedding model, which turns texts into vectors, and the checks on what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.families.common.user_code import failures_as_refit_errors

Embed = Callable[[list[Any]], Any]
Measure = Literal["cosine", "dot", "euclidean"]


class Embedder(NamedTuple):
    """An embedding model.

    Attributes:
        rows: Maps a list of texts to their vectors.
        queries: The same for queries, if they are embedded in another way than rows.
        identity: The key of its vectors in the cache on disk. None if they must not be cached.
        measure: How its vectors are compared.
        is_exact: Whether it is known to give one text one vector, whatever else is in the batch.
        is_remote: Whether it is a server, whose weights we cannot see.
    """

    name: str
    rows: Embed
    queries: Embed | None = None
    identity: str | None = None
    measure: Measure = "cosine"
    is_exact: bool = False
    is_remote: bool = False

    def embed(self, texts: Sequence[Any], *, as_queries: bool = False) -> Any:
        """Returns [texts, width] in float64, dense or sparse, with no row of zeros."""
        from scipy import sparse

        with failures_as_refit_errors(f"with the embedding {self.name}"):
            found = ((as_queries and self.queries) or self.rows)(list(texts))
            vectors = sparse.csr_array(found) if sparse.issparse(found) else np.asarray(found)
            vectors = vectors.astype(np.float64)
        if vectors.ndim != 2 or vectors.shape[0] != len(texts):
            raise RefitError(
                f"The embedding {self.name} gave the shape {vectors.shape} for {len(texts):,} "
                "texts. It must give a row of numbers for each."
            )
        sizes = lengths(vectors)
        for flawed, flaw in ((~np.isfinite(sizes), "NaN or infinity"), (sizes == 0, "only zeros")):
            if flawed.any():
                raise RefitError(
                    f"The embedding {self.name} gave {flaw} for {texts[flawed.argmax()]!r}, which "
                    "so has no similarity to anything."
                )
        return vectors


def lengths(vectors: Any) -> Any:
    """Returns the Euclidean norm of each row of a dense or sparse matrix, in float64."""
    if isinstance(vectors, np.ndarray):
        return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return np.sqrt((vectors * vectors).sum(axis=1))
