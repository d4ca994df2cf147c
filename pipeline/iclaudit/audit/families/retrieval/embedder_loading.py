"""Builds the embedding that --embed names: hashed words, a server, or the user's function."""

import functools
import importlib.util
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.families.retrieval.embedder import Embedder
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import plugins
from iclaudit.support.errors import InputError, missing_extra
from iclaudit.support.table_models import model_name

TEXTS_IN_A_REQUEST = 256
# OpenAI takes 300,000 tokens in a request, and no token is shorter than a byte.
BYTES_IN_A_REQUEST = 250_000
_TOO_LARGE = (400, 413, 422)
_HASHED_FEATURES = 2**20


def _words_in(text: str) -> list[str]:
    """Splits a text into words, in lower case and in one Unicode form."""
    if text.isascii():
        return re.findall(r"\w+", text.lower())
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Python's \w leaves out combining marks, which are the vowels of Hindi and Thai.
    marks = "".join(sorted(c for c in set(text) if unicodedata.category(c).startswith("M")))
    return re.findall(rf"\w[\w{marks}]*", text)


def _pieces(text: str) -> list[str]:
    """Returns each word and its runs of three characters. A text without words is one piece."""
    words = [f" {word} " for word in _words_in(text)]
    runs = [word[at : at + 3] for word in words for at in range(len(word) - 2)]
    return words + runs or [ascii(text.strip())]


def _words() -> Embedder:
    from sklearn.feature_extraction import FeatureHasher

    hasher = FeatureHasher(_HASHED_FEATURES, input_type="string", alternate_sign=False)
    return Embedder("words", lambda texts: hasher.transform(map(_pieces, texts)), is_exact=True)


def stored_vectors(column: str) -> Embedder:
    """Returns the embedding of a column whose cells are vectors already."""
    return Embedder(column, lambda cells: np.stack([each.array for each in cells]), is_exact=True)


def batches(texts: Sequence[str], size: int = TEXTS_IN_A_REQUEST) -> Iterator[list[str]]:
    """Splits texts into requests of at most `size`, and of a length that servers take."""
    batch: list[str] = []
    total = 0
    for text in texts:
        length = len(text.encode(errors="replace"))
        if batch and (len(batch) == size or total + length > BYTES_IN_A_REQUEST):
            yield batch
            batch, total = [], 0
        batch.append(text)
        total += length
    if batch:
        yield batch


def _server(name: str, source: str, settings: AuditSettings) -> Embedder:
    if not importlib.util.find_spec("openai"):
        raise missing_extra("An openai: embedding", "language")
    from iclaudit.audit.families.common.openai_client import OpenAIClient, RefusedError

    client = OpenAIClient(source, settings)
    client.budget = sys.maxsize  # It is for prompts, and not for a store's rows.
    print(f"Texts to embed are sent to {client.route}.", file=sys.stderr)
    size = TEXTS_IN_A_REQUEST

    def embed(texts: list[str]) -> Any:
        """Servers do not announce how many texts they take, so a refused batch is halved."""
        nonlocal size
        vectors: list[Any] = []
        while len(vectors) < len(texts):
            batch = next(batches(texts[len(vectors) :], size))
            try:
                answer = client.embed(batch)
            except RefusedError as error:
                if error.status not in _TOO_LARGE or len(batch) == 1:
                    raise
                size = 2 ** ((len(batch) - 1).bit_length() - 1)
                continue
            if len(answer) != len(batch):
                counts = f"{len(answer):,} vectors for {len(batch):,} texts"
                raise InputError(f"The server at {client.host} sent {counts}.")
            vectors += answer
        return vectors

    return Embedder(name, embed, identity=f"{name} {settings.base_url}", is_remote=True)


def _with_prefixes(embedder: Embedder, settings: AuditSettings) -> Embedder:
    """Puts --row_prefix and --query_prefix before the texts."""
    if not (settings.row_prefix or settings.query_prefix):
        return embedder

    def prefixed(prefix: str | None, texts: list[str]) -> Any:
        return embedder.rows([(prefix or "") + text for text in texts])

    prefixes = settings.row_prefix, settings.query_prefix
    rows, queries = (functools.partial(prefixed, prefix) for prefix in prefixes)
    identity = embedder.identity and f"{embedder.identity} {prefixes}"
    return embedder._replace(rows=rows, queries=queries, identity=identity)


def embedder_of(settings: AuditSettings) -> Embedder:
    """Returns the embedding that --embed names."""
    embed = settings.embed or "words"
    if isinstance(embed, Embedder):
        return embed
    kind, _, source = str(embed).partition(":")
    if callable(embed):
        embedder = Embedder(model_name(embed), embed)
    elif embed == "words":
        embedder = _words()
    elif kind == "hf" and source:
        if not importlib.util.find_spec("sentence_transformers"):
            raise missing_extra("An hf: embedding", "language")
        from iclaudit.audit.families.retrieval.hugging_face import load_embedder

        return load_embedder(embed, source, settings)
    elif kind == "openai" and source:
        embedder = _server(embed, source, settings)
    elif plugins.is_reference(str(embed)):
        # It gets no identity: a function may read files or call a service, which we cannot see.
        embedder = Embedder(embed, plugins.resolve(embed))
    else:
        raise InputError(
            f"{embed!r} is no embedding. Give words, hf:NAME, openai:NAME or module:function."
        )
    return _with_prefixes(embedder, settings)
