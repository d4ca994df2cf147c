"""Loads a causal model of transformers from safetensors, and runs none of its own code."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from iclaudit.audit.families.common.hugging_face import quietly, without_pickles
from iclaudit.support import wording
from iclaudit.support.errors import InputError

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Beyond these lengths a model attends in other ways, which a mask of our own would override.
_WINDOWS = (
    "sliding_window",
    "window_size",
    "attention_chunk_size",
    "original_max_position_embeddings",
)
_NO_LIMIT = 2**20


def load(source: str) -> tuple[Any, Any]:
    """The network and its tokenizer."""
    if source.startswith(("/", ".", "~")):
        source = str(Path(source).expanduser())
        if not Path(source, "config.json").is_file():
            raise InputError(f"{source} is not a model's folder: it has no config.json.")
    # Or, given pickled weights alone, transformers asks a public service to convert them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        with quietly(), without_pickles():
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                source,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation="eager",  # A config may name a kernel to download.
                output_loading_info=True,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "It needs code of its own, which iclaudit does not run."
        raise InputError(
            f"hf:{source} cannot be loaded as a causal model with safetensors weights. {cause:.300}"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"hf:{source} has no weights for {wording.listing(missing, 3)}.")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"hf:{source} has no tokenizer files.")
    network = network.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    network.requires_grad_(False)
    if _looks_ahead(network):
        raise InputError(f"hf:{source} is not a causal model: its tokens see those after them.")
    return network, tokenizer


def _looks_ahead(network: Any) -> bool:
    tokens = torch.tensor([[5, 6], [5, 7]], device=network.device)
    first, second = network(input_ids=tokens, use_cache=False).logits[:, 0]
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-4)


def stop_tokens(network: Any, tokenizer: Any) -> set[int]:
    """Those that end a reply."""
    named = network.generation_config.eos_token_id
    return {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}


def _least(values: list[Any]) -> int:
    return min((each for each in values if isinstance(each, int) and each > 0), default=_NO_LIMIT)


def context_length(network: Any) -> int:
    config = network.config.get_text_config()
    return _least([getattr(config, name, None) for name in _LIMITS])


def full_attention_length(network: Any) -> int:
    """Up to how many tokens each one attends to all before it, in one and the same way."""
    config = network.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [getattr(config, name, None) for name in (*_LIMITS, *_WINDOWS)]
    return _least([*lengths, rope.get("original_max_position_embeddings")])
