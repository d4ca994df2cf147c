"""The loading of an `hf:NAME` embedding model, which sentence-transformers runs locally."""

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
    """Return the local folder of the model `source`, a path or a Hub name, if it can be found."""
    if Path(source).is_dir():
        return Path(source)
    repository = source if "/" in source else f"sentence-transformers/{source}"
    for name in ("modules.json", "config.json"):
        file = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(file, str):
            return Path(file).parent
    return None


def _cache_identity(source: str, network: Any, settings: AuditSettings) -> str | None:
    """Return a hash of all that a model's vectors depend on, or None if they cannot be cached.

    It covers the model's files, the libraries' versions, the type of device and the prefixes.
    """
    if settings.cache_folder is None:
        return None
    folder = _folder_of(source)
    if folder is None:
        return None
    files = {
        str(name): file_hash(folder / name)
        for name in sorted(path.relative_to(folder) for path in folder.rglob("*"))
        if not name.parts[0].startswith(".") and name.suffix != ".sqlite"
    }
    versions = [library.__version__ for library in (sentence_transformers, transformers, torch)]
    return digest(files, versions, network.device.type, settings.row_prefix, settings.query_prefix)


def load_embedder(name: str, source: str, settings: AuditSettings) -> Embedder:
    """Load a sentence-transformers model from safetensors, with its own prompts and similarity.

    Args:
        name: What the audit's output calls the embedding.
        source: The model's name on the Hugging Face Hub, or its folder.
        settings: The settings that give the cache, and any prefixes to use as the model's prompts.

    Raises:
        InputError: If the model cannot be loaded, or asks for a similarity that is not supported.
    """
    # In half precision, a text's vector depends on the other texts in its batch.
    loading = {"use_safetensors": True, "dtype": torch.float32}
    try:
        with quietly(), without_pickles():
            network = sentence_transformers.SentenceTransformer(source, model_kwargs=loading)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the embedding {name}: {error!s:.300}") from None
    network.float()
    measure = _MEASURES.get(network.similarity_fn_name)
    if measure is None:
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
    # A module with `sub_modules` is a router, which sends queries through layers of their own.
    has_query_tower = any(hasattr(module, "sub_modules") for module in network)
    has_prompts = any([*network.prompts.values(), settings.row_prefix, settings.query_prefix])
    is_asymmetric = has_query_tower or has_prompts
    identity = _cache_identity(source, network, settings)
    return Embedder(name, rows, queries if is_asymmetric else None, identity, measure)
