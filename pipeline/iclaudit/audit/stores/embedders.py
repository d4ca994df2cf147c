"""What turns texts into vectors. Nothing is fitted, so one row cannot move another."""

import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.blackbox.answers import blamed_on
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import plugins
from iclaudit.support.errors import InputError, missing_extra
from iclaudit.support.table_models import model_name

Embed = Callable[[list[str]], Any]
_HASHED_FEATURES = 2**20
_TEXTS_IN_A_REQUEST = 256


class Embedder(NamedTuple):
    """`queries` is given if they are embedded in another way than rows.

    `identity` names the model for the cache on disk, and is None if nothing should be kept.
    """

    name: str
    rows: Embed
    queries: Embed | None = None
    identity: str | None = None

    def embed(self, texts: Sequence[str], *, as_queries: bool = False) -> Any:
        """[texts, width] in float64, dense or sparse, with no row that lacks a direction."""
        from scipy import sparse

        with blamed_on(f"with the embedding {self.name}"):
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
    squares = np.einsum("ij,ij->i", vectors, vectors) if type(vectors) is np.ndarray else None
    return np.sqrt((vectors * vectors).sum(axis=1) if squares is None else squares)


def _pieces(text: str) -> list[str]:
    """Each word, and its runs of three characters. A text without words is its own piece."""
    words = [f" {word} " for word in re.findall(r"\w+", text.casefold())]
    runs = [word[at : at + 3] for word in words for at in range(len(word) - 2)]
    return words + runs or [ascii(text.strip())]


def _words() -> Embedder:
    from sklearn.feature_extraction import FeatureHasher

    hasher = FeatureHasher(_HASHED_FEATURES, input_type="string", alternate_sign=False)
    return Embedder("words", lambda texts: hasher.transform(map(_pieces, texts)))


def _hugging_face(name: str, source: str) -> Embedder:
    if not importlib.util.find_spec("sentence_transformers"):
        raise missing_extra("An hf: embedding", "language")
    from sentence_transformers import SentenceTransformer

    from iclaudit.audit.language.loading import quietly, without_pickles

    try:
        with quietly(), without_pickles():
            network = SentenceTransformer(source, model_kwargs={"use_safetensors": True})
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the embedding {name}: {error!s:.300}") from None
    rows = functools.partial(network.encode_document, show_progress_bar=False)
    queries = functools.partial(network.encode_query, show_progress_bar=False)
    return Embedder(name, rows, queries if any(network.prompts.values()) else None, name)


def _server(name: str, source: str, settings: AuditSettings) -> Embedder:
    if not importlib.util.find_spec("openai"):
        raise missing_extra("An openai: embedding", "language")
    from iclaudit.audit.language.client import Client

    client = Client(source, settings)
    client.budget = sys.maxsize  # It is for prompts, and not for a store's rows.
    print(f"Texts to embed are sent to {client.route}.", file=sys.stderr)

    def embed(texts: list[str]) -> Any:
        vectors = []
        for start in range(0, len(texts), _TEXTS_IN_A_REQUEST):
            batch = texts[start : start + _TEXTS_IN_A_REQUEST]
            vectors += client.send({"input": batch, "encoding_format": "float"})
        return vectors

    return Embedder(name, embed, identity=f"{name} {settings.base_url}")


def embedder_of(settings: AuditSettings) -> Embedder:
    embed = settings.embed or "words"
    if callable(embed):
        return Embedder(model_name(embed), embed)
    kind, _, source = str(embed).partition(":")
    if embed == "words":
        return _words()
    if kind == "hf" and source:
        return _hugging_face(embed, source)
    if kind == "openai" and source:
        return _server(embed, source, settings)
    if not plugins.is_reference(str(embed)):
        raise InputError(
            f"{embed!r} is no embedding. Give words, hf:NAME, openai:NAME or module:function."
        )
    function = plugins.resolve(embed)
    return Embedder(embed, function, identity=f"{embed} {plugins.source_hash(embed)}")
