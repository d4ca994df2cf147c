"""Reads each prompt's squared errors from the jobs' outputs, for paired differences."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from iclaudit.study.attacks.transfer import ERRORS_FILE, SquaredErrors, squared_errors
from iclaudit.study.runs.store import gather_tables

_READ = ("nearest_prediction", "clean_prediction", "target", "truth")


def _of_attacks(folder: Path) -> Iterator[SquaredErrors]:
    for row in gather_tables([folder]).get("attack", []):
        (path,) = folder.glob(f"attacks/*/{row['attack'].replace(':', '.')}-{row['kind']}-k*.npz")
        with np.load(path, allow_pickle=False) as saved:
            yield squared_errors(*(saved[name] for name in _READ)) if row.get("tae") else {}


def _of_transfers(folder: Path) -> Iterator[SquaredErrors]:
    count = len(gather_tables([folder]).get("transfer", []))
    arrays = {}
    if (path := folder / ERRORS_FILE).exists():
        with np.load(path, allow_pickle=False) as saved:
            arrays = dict(saved)
    for row in range(count):
        yield {name: values[row] for name, values in arrays.items()}


def read_errors(folders: Sequence[Path]) -> dict[str, pd.DataFrame]:
    """Returns, for the tables `attack` and `transfer`, a frame with a row for each of theirs.

    A cell is an array with an entry for each prompt. Attacks without a target have empty rows.
    """
    readers = {"attack": _of_attacks, "transfer": _of_transfers}
    return {
        table: pd.DataFrame([errors for folder in folders for errors in read(folder)])
        for table, read in readers.items()
    }
