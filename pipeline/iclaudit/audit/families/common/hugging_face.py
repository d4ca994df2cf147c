"""Guards for loading a Hugging Face model: no chatter on the terminal, and no pickles."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def without_pickles() -> Iterator[None]:
    """A config, an index of shards or an adapter can each name one, despite `use_safetensors`."""

    def refuse(file: Any, *_: Any, **__: Any) -> Any:
        raise ValueError(
            f"{Path(str(file)).name} is a pickle, which could run code. If you trust it, load the "
            "model yourself and save it again with save_pretrained."
        )

    # There is no public switch for this. sentence-transformers falls back to `torch.load` for a
    # module without safetensors, and transformers follows any file name that a config gives.
    unpickle = torch.load
    torch.load = refuse
    try:
        yield
    finally:
        torch.load = unpickle
