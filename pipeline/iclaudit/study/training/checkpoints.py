"""Training checkpoints: every variable and the loss history, as plain arrays in one npz file."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from iclaudit.support.errors import InputError

FORMAT_VERSION = 1
_CHECKPOINTS_KEPT = 2


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.npz"), reverse=True)


def save(folder: Path, variables: Sequence[keras.Variable], losses: Sequence[float]) -> None:
    """Write a training checkpoint, and delete all but the two newest.

    A failed write leaves the older checkpoints intact.

    Args:
        folder: The folder of checkpoints, which is created if need be.
        variables: The whole training state. Its order identifies each array in the file.
        losses: The loss of each step so far. Their number is the checkpoint's step.
    """
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "unfinished.npz"
    arrays = [np.asarray(variable) for variable in variables]
    try:
        np.savez(draft, *arrays, losses=np.asarray(losses), format_version=FORMAT_VERSION)
        draft.replace(folder / f"step-{len(losses):09d}.npz")
    finally:
        draft.unlink(missing_ok=True)
    for old in _newest_first(folder)[_CHECKPOINTS_KEPT:]:
        old.unlink()


def restore(folder: Path, variables: Sequence[keras.Variable]) -> list[float]:
    """Load the newest readable training checkpoint, if there is one.

    A damaged file is renamed with the suffix `.damaged`, and the one before it is tried.

    Args:
        folder: The folder of checkpoints, which need not exist.
        variables: The variables to assign, in the order in which they were saved.

    Returns:
        The loss of each step up to the checkpoint, or an empty list if there is none.

    Raises:
        InputError: If the checkpoint has another format version, or arrays of other shapes.
    """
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
            raise InputError(
                f"The checkpoint {path} has format version {version}, which this release cannot "
                "read. Upgrade iclaudit."
            )
        if [array.shape for array in arrays.values()] != [tuple(v.shape) for v in variables]:
            raise InputError(
                f"{path} is the checkpoint of another model or optimiser. Remove the checkpoints "
                f"in {folder} to train from the start."
            )
        for variable, array in zip(variables, arrays.values(), strict=True):
            variable.assign(array)
        return list(losses.tolist())
    return []
