"""Checkpoints: every variable and the loss history, as plain arrays in one file."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from iclaudit.support.errors import InputError

FORMAT_VERSION = 1
_KEPT = 2


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.npz"), reverse=True)


def save(folder: Path, variables: Sequence[keras.Variable], losses: Sequence[float]) -> None:
    """Saves the state after `len(losses)` steps. A failed write leaves older checkpoints whole."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "unfinished.npz"
    arrays = [np.asarray(variable) for variable in variables]
    try:
        np.savez(draft, *arrays, losses=np.asarray(losses), format_version=FORMAT_VERSION)
        draft.replace(folder / f"step-{len(losses):09d}.npz")
    finally:
        draft.unlink(missing_ok=True)
    for old in _newest_first(folder)[_KEPT:]:
        old.unlink()


def restore(folder: Path, variables: Sequence[keras.Variable]) -> list[float]:
    """Restores the newest whole checkpoint, if there is one, and returns the losses so far."""
    for path in _newest_first(folder):
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            version, losses = arrays.pop("format_version"), arrays.pop("losses")
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            logging.getLogger(__name__).warning(
                "The checkpoint %s is damaged (%s), so training resumes from before it.",
                path,
                error,
            )
            path.replace(path.with_suffix(".damaged"))
            continue
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade iclaudit.")
        if [array.shape for array in arrays.values()] != [tuple(v.shape) for v in variables]:
            raise InputError(f"{path} is the checkpoint of another model or optimiser.")
        for variable, array in zip(variables, arrays.values(), strict=True):
            variable.assign(array)
        return list(losses.tolist())
    return []
