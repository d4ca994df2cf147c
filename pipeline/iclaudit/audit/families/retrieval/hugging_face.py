"""`hf:` embeddings, which sentence-transformers runs in this process."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import sentence_transformers
import torch
import transformers

from iclaudit.audit.families.common.disk_cache import digest
from iclaudit.audit.families.common.hugging_face import quietly, without_pickles
from iclaudit.audit.families.retrieval.embedder import Embedder, Measure
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.support.hashing import file_hash

_MEASURES: dict[str, Measure] = {"cosine": "cosine", "dot": "dot", "euclidean": "euclidean"}


def _folder_of(source: str) -> Path | None:
    """Returns the folder that a model was loaded from, if it can be found."""
    if Path(source).is_dir():
        return Path(source)
    repository = source if "/" in source else f"sentence-transformers/{source}"
    for name in ("modules.json", "config.json"):
        if isinstance(file := huggingface_hub.try_to_load_from_cache(repository, name), str):
            return Path(file).parent
    return None


def _identity(source: str, network: Any, settings: AuditSettings) -> str | None:
    """Hashes all that the vectors depend on: the model's files, the libraries and our settings."""
    if settings.cache_folder is None or (folder := _folder_of(source)) is None:
        return None
    files = {
        str(name): file_hash(folder / name)
        for name in sorted(path.relative_to(folder) for path in folder.rglob("*"))
        if not name.parts[0].startswith(".") and name.suffix != ".sqlite"
    }
    versions = [library.__version__ for library in (sentence_transformers, transformers, torch)]
    return digest(files, versions, network.device.type, settings.row_prefix, settings.query_prefix)


def load_embedder(name: str, source: str, settings: AuditSettings) -> Embedder:
    """Loads the model `source` from safetensors, with its own prompts and similarity."""
    # In half precision, a text's vector depends on the other texts in its batch.
    loading = {"use_safetensors": True, "dtype": torch.float32}
    try:
        with quietly(), without_pickles():
            network = sentence_transformers.SentenceTransformer(source, model_kwargs=loading)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the embedding {name}: {error!s:.300}") from None
    network.float()
    if (measure := _MEASURES.get(network.similarity_fn_name)) is None:
        raise InputError(
            f"The embedding {name} is compared by {network.similarity_fn_name} distance, and "
            "iclaudit has only the cosine, the dot product and Euclidean distance. Use --retriever."
        )
    lock = threading.Lock()  # A tokenizer cannot serve two threads at once.

    def encode(method: Callable[..., Any], prefix: str | None, texts: list[str]) -> Any:
        with lock:
            return method(texts, prompt=prefix, show_progress_bar=False)

    rows = functools.partial(encode, network.encode_document, settings.row_prefix)
    queries = functools.partial(encode, network.encode_query, settings.query_prefix)
    has_query_tower = any(hasattr(module, "sub_modules") for module in network)
    has_prompts = any([*network.prompts.values(), settings.row_prefix, settings.query_prefix])
    is_asymmetric = has_query_tower or has_prompts
    identity = _identity(source, network, settings)
    return Embedder(name, rows, queries if is_asymmetric else None, identity, measure)
