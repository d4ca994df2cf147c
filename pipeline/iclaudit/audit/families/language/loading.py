"""Safe loading of a Hugging Face causal language model, and the limits that its config states."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from iclaudit.audit.families.common.hugging_face import quietly, without_pickles
from iclaudit.support import wording
from iclaudit.support.errors import InputError

_CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Beyond these lengths a model attends in other ways, which a mask of our own would override.
_ATTENTION_WINDOW_KEYS = (
    "sliding_window",
    "window_size",
    "attention_chunk_size",
    "original_max_position_embeddings",
)
_NO_LIMIT = 2**20


def load(source: str) -> tuple[Any, Any]:
    """Load a causal language model in float32, on a GPU if there is one, and its tokenizer.

    Only safetensors weights are read, and no code that comes with the model is run.

    Args:
        source: The model's name on the Hugging Face Hub, or the path of its folder.

    Returns:
        The frozen network, in evaluation mode, and the tokenizer.

    Raises:
        InputError: If the model cannot be loaded so, is incomplete, or is not causal.
    """
    if source.startswith(("/", ".", "~")):
        source = str(Path(source).expanduser())
        if not Path(source, "config.json").is_file():
            raise InputError(f"{source} is not a model's folder: it has no config.json.")
    # Without this, transformers asks a public service to convert a model that has only pickles.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        with quietly(), without_pickles():
            network, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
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
        # transformers raises a plain ValueError for this case, so only its text tells it apart.
        # That text advises an option that we do not offer. The match changes only our message.
        if "trust_remote_code" in cause:
            cause = "It needs code of its own, which iclaudit does not run."
        raise InputError(
            f"hf:{source} cannot be loaded as a causal model with safetensors weights. {cause:.300}"
        ) from error
    if missing := sorted(loading_info["missing_keys"]):
        raise InputError(f"hf:{source} has no weights for {wording.listing(missing, 3)}.")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"hf:{source} has no tokenizer files.")
    network = network.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    network.requires_grad_(False)
    if _attends_to_later_tokens(network):
        raise InputError(
            f"hf:{source} is not a causal model: each token attends to later ones too. "
            "Name a model that generates text in --model."
        )
    return network, tokenizer


def _attends_to_later_tokens(network: Any) -> bool:
    """Return whether the `network`'s logits at the first position depend on the second token."""
    tokens = torch.tensor([[5, 6], [5, 7]], device=network.device)
    first, second = network(input_ids=tokens, use_cache=False).logits[:, 0]
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-4)


def stop_tokens(network: Any, tokenizer: Any) -> set[int]:
    """Return the ids of the end-of-sequence tokens that the `network` or its `tokenizer` names."""
    configured = network.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return {*configured, tokenizer.eos_token_id}


def _smallest_limit(values: list[Any]) -> int:
    """Return the smallest positive integer among the `values`, or a huge one if there is none."""
    limits = (value for value in values if isinstance(value, int) and value > 0)
    return min(limits, default=_NO_LIMIT)


def context_length(network: Any) -> int:
    """Return the most tokens that the `network` takes, according to its config."""
    config = network.config.get_text_config()
    return _smallest_limit([getattr(config, key, None) for key in _CONTEXT_LENGTH_KEYS])


def full_attention_length(network: Any) -> int:
    """Return the longest input on which the `network` uses ordinary, full causal attention.

    On a longer input, it may use a sliding window, chunked attention or rescaled positions.
    """
    config = network.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    keys = (*_CONTEXT_LENGTH_KEYS, *_ATTENTION_WINDOW_KEYS)
    lengths = [getattr(config, key, None) for key in keys]
    return _smallest_limit([*lengths, rope.get("original_max_position_embeddings")])
