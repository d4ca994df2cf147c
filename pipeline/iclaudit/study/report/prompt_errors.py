"""The reading of each prompt's squared errors from job outputs, for paired comparisons."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from iclaudit.study.attacks.transfer import ERRORS_FILE, SquaredErrors, squared_errors
from iclaudit.study.runs.store import gather_tables

# The saved arrays that `squared_errors` takes, in the order of its arguments.
_ARRAY_NAMES = ("nearest_prediction", "clean_prediction", "target", "truth")


def _attack_errors(folder: Path) -> Iterator[SquaredErrors]:
    """Yield the squared errors on each prompt, for each row of a job's attack.csv."""
    for row in gather_tables([folder]).get("attack", []):
        (path,) = folder.glob(f"attacks/*/{row['attack'].replace(':', '.')}-{row['kind']}-k*.npz")
        with np.load(path, allow_pickle=False) as saved:
            if row.get("tae"):
                yield squared_errors(*(saved[name] for name in _ARRAY_NAMES))
            else:
                yield {}


def _transfer_errors(folder: Path) -> Iterator[SquaredErrors]:
    """Yield the squared errors on each prompt, for each row of a job's transfer.csv."""
    count = len(gather_tables([folder]).get("transfer", []))
    arrays = {}
    path = folder / ERRORS_FILE
    if path.exists():
        with np.load(path, allow_pickle=False) as saved:
            arrays = dict(saved)
    for row in range(count):
        yield {name: values[row] for name, values in arrays.items()}


def read_errors(folders: Sequence[Path]) -> dict[str, pd.DataFrame]:
    """Read the squared errors on each prompt from the output `folders` of a run's jobs.

    Returns:
        A frame for each of the tables "attack" and "transfer", whose rows match that table's. A
        column is a kind of error, such as "tae", and a cell is an array of shape [prompts]. The
        row of an attack without a target is empty.
    """
    readers = {"attack": _attack_errors, "transfer": _transfer_errors}
    return {
        table: pd.DataFrame([errors for folder in folders for errors in read(folder)])
        for table, read in readers.items()
    }
