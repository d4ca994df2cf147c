"""The embedders that --embed can name: hashed words, a local model, a server or a function."""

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

TEXTS_PER_REQUEST = 256
# OpenAI takes 300,000 tokens in a request, and no token is shorter than a byte.
BYTES_PER_REQUEST = 250_000
_TOO_LARGE_STATUSES = (400, 413, 422)  # Servers refuse too large a batch with one of these.
_HASHED_FEATURES = 2**20


def _words_in(text: str) -> list[str]:
    """Split a `text` into words, in lower case and in one Unicode normal form."""
    if text.isascii():
        return re.findall(r"\w+", text.lower())
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Python's \w leaves out combining marks, which are the vowels of Hindi and Thai.
    marks = "".join(sorted(c for c in set(text) if unicodedata.category(c).startswith("M")))
    return re.findall(rf"\w[\w{marks}]*", text)


def _words_and_trigrams(text: str) -> list[str]:
    """Return a `text`'s words and their character trigrams, or the whole text if it has no word."""
    words = [f" {word} " for word in _words_in(text)]
    if not words:
        return [ascii(text.strip())]
    trigrams = [word[start : start + 3] for word in words for start in range(len(word) - 2)]
    return words + trigrams


def _hashed_words_embedder() -> Embedder:
    """Return the default embedder, which gives sparse hashed counts of words and trigrams."""
    from sklearn.feature_extraction import FeatureHasher

    hasher = FeatureHasher(_HASHED_FEATURES, input_type="string", alternate_sign=False)
    return Embedder(
        "words", lambda texts: hasher.transform(map(_words_and_trigrams, texts)), is_exact=True
    )


def stored_vectors(column: str) -> Embedder:
    """Return the embedder for a `column` whose cells are vectors already, which it just stacks."""
    return Embedder(column, lambda cells: np.stack([each.array for each in cells]), is_exact=True)


def request_batches(texts: Sequence[str], size: int = TEXTS_PER_REQUEST) -> Iterator[list[str]]:
    """Split `texts` into batches of at most `size` texts, and of few enough bytes for a request."""
    batch: list[str] = []
    total = 0
    for text in texts:
        length = len(text.encode(errors="replace"))
        if batch and (len(batch) == size or total + length > BYTES_PER_REQUEST):
            yield batch
            batch, total = [], 0
        batch.append(text)
        total += length
    if batch:
        yield batch


def _server_embedder(name: str, source: str, settings: AuditSettings) -> Embedder:
    """Return an embedder called `name` that asks an OpenAI-compatible server's model `source`."""
    if not importlib.util.find_spec("openai"):
        raise missing_extra("An openai: embedding", "language")
    from iclaudit.audit.families.common.openai_client import OpenAIClient, RefusedError

    client = OpenAIClient(source, settings)
    client.budget = sys.maxsize  # The cap on requests is for prompts, not for a store's rows.
    print(f"Texts to embed are sent to {client.route}.", file=sys.stderr)
    size = TEXTS_PER_REQUEST

    def embed(texts: list[str]) -> Any:
        """Embed the `texts` on the server, in batches that shrink whenever one is refused.

        Servers do not announce how many texts they take, so the size has to be found by trial.
        """
        nonlocal size
        vectors: list[Any] = []
        while len(vectors) < len(texts):
            batch = next(request_batches(texts[len(vectors) :], size))
            try:
                received = client.embed(batch)
            except RefusedError as error:
                if error.status not in _TOO_LARGE_STATUSES or len(batch) == 1:
                    raise
                # This is the largest power of two below the size that was refused.
                size = 2 ** ((len(batch) - 1).bit_length() - 1)
                continue
            if len(received) != len(batch):
                counts = f"{len(received):,} vectors for {len(batch):,} texts"
                raise InputError(f"The server at {client.host} sent {counts}.")
            vectors += received
        return vectors

    return Embedder(name, embed, identity=f"{name} {settings.base_url}", is_remote=True)


def _with_prefixes(embedder: Embedder, settings: AuditSettings) -> Embedder:
    """Wrap an `embedder` so that it puts --row_prefix or --query_prefix before each text."""
    if not (settings.row_prefix or settings.query_prefix):
        return embedder

    def prefixed(prefix: str | None, texts: list[str]) -> Any:
        return embedder.embed_rows([(prefix or "") + text for text in texts])

    prefixes = settings.row_prefix, settings.query_prefix
    return embedder._replace(
        embed_rows=functools.partial(prefixed, settings.row_prefix),
        embed_queries=functools.partial(prefixed, settings.query_prefix),
        identity=f"{embedder.identity} {prefixes}" if embedder.identity else None,
    )


def embedder_of(settings: AuditSettings) -> Embedder:
    """Return the embedding model that the `settings` name with --embed, by default hashed words.

    Raises:
        InputError: If the name is unknown, or the model needs a package that is not installed.
    """
    embed = settings.embed or "words"
    if isinstance(embed, Embedder):
        return embed
    kind, _, source = str(embed).partition(":")
    if callable(embed):
        embedder = Embedder(model_name(embed), embed)
    elif embed == "words":
        embedder = _hashed_words_embedder()
    elif kind == "hf" and source:
        if not importlib.util.find_spec("sentence_transformers"):
            raise missing_extra("An hf: embedding", "language")
        from iclaudit.audit.families.retrieval.hugging_face import load_embedder

        return load_embedder(embed, source, settings)
    elif kind == "openai" and source:
        embedder = _server_embedder(embed, source, settings)
    elif plugins.is_reference(str(embed)):
        # A function is never cached, since it may depend on files or services that we cannot see.
        embedder = Embedder(embed, plugins.resolve(embed))
    else:
        raise InputError(
            f"{embed!r} is no embedding that iclaudit knows. Set --embed to words, hf:NAME, "
            "openai:NAME or module:function."
        )
    return _with_prefixes(embedder, settings)
