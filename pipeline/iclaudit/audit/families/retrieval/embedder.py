"""An embedding model, which turns texts into vectors, and the checks on what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.families.common.user_code import failures_as_refit_errors

Embed = Callable[[list[Any]], Any]
Measure = Literal["cosine", "dot", "euclidean"]


class Embedder(NamedTuple):
    """A text embedding model, with the facts that decide how far its vectors can be trusted.

    Attributes:
        name: What the audit's output calls the model.
        embed_rows: A function from a list of texts to their vectors, [texts, width].
        embed_queries: The same for queries, if they are embedded in another way than rows.
        identity: The key of its vectors in the cache on disk. None if they must not be cached.
        measure: How its vectors are compared.
        is_exact: Whether it is known to give one text one vector, whatever else is in the batch.
        is_remote: Whether it is a server, whose weights we cannot see.
    """

    name: str
    embed_rows: Embed
    embed_queries: Embed | None = None
    identity: str | None = None
    measure: Measure = "cosine"
    is_exact: bool = False
    is_remote: bool = False

    def embed(self, texts: Sequence[Any], *, as_queries: bool = False) -> Any:
        """Return the validated vectors of some texts: [texts, width] in float64, dense or sparse.

        Args:
            texts: The texts, or the cells of a column that holds vectors already.
            as_queries: Whether to embed them as queries, and not as rows.

        Raises:
            RefitError: If the model fails, or gives the wrong shape, a number that is not finite,
                or a vector of zeros.
        """
        from scipy import sparse

        function = self.embed_rows
        if as_queries and self.embed_queries:
            function = self.embed_queries
        with failures_as_refit_errors(f"with the embedding {self.name}"):
            found = function(list(texts))
            vectors = sparse.csr_array(found) if sparse.issparse(found) else np.asarray(found)
            vectors = vectors.astype(np.float64)
        if vectors.ndim != 2 or vectors.shape[0] != len(texts):
            raise RefitError(
                f"The embedding {self.name} gave the shape {vectors.shape} for {len(texts):,} "
                "texts. It must give a row of numbers for each."
            )
        norms = row_norms(vectors)
        for flawed, flaw in ((~np.isfinite(norms), "NaN or infinity"), (norms == 0, "only zeros")):
            if flawed.any():
                raise RefitError(
                    f"The embedding {self.name} gave {flaw} for {texts[flawed.argmax()]!r}, so "
                    "that text cannot be compared with any other. It must give every text a finite "
                    "vector that is not zero."
                )
        return vectors


def row_norms(vectors: Any) -> Any:
    """Return the Euclidean norm of each of the `vectors`, the rows of a dense or sparse matrix."""
    if isinstance(vectors, np.ndarray):
        return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return np.sqrt((vectors * vectors).sum(axis=1))
