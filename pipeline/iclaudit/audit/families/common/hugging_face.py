"""Context managers for loading a Hugging Face model without log messages and without pickles."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Temporarily silence transformers' warnings, and its progress bars outside a terminal."""
    logging = transformers.utils.logging
    level, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def without_pickles() -> Iterator[None]:
    """Make `torch.load` raise an error inside a `with` block, so that no pickle can run code.

    `use_safetensors` is not enough, since a config, an index of shards or an adapter can each name
    a pickle.
    """

    def refuse(file: Any, *_: Any, **__: Any) -> Any:
        raise ValueError(
            f"{Path(str(file)).name} is a pickle, which could run code. If you trust it, load the "
            "model yourself and save it again with save_pretrained."
        )

    # The patch must stay, since neither library has a public switch for this. sentence-transformers
    # falls back to `torch.load` for a module without safetensors, and transformers follows any file
    # name that a config gives.
    unpickle = torch.load
    torch.load = refuse
    try:
        yield
    finally:
        torch.load = unpickle
