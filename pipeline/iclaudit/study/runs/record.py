"""The file `record.json` of a finished job, by which later runs verify the job's output."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iclaudit.support.hashing import file_hash

RECORD_FILE = "record.json"


def files_in(output: Path) -> list[Path]:
    """Return the sorted paths of all files below the folder `output`, relative to that folder."""
    return sorted(path.relative_to(output) for path in output.rglob("*") if path.is_file())


def write_record(output: Path, facts: Mapping[str, Any]) -> None:
    """Write a job's `record.json` into `output`, with `facts` and a hash of each file there."""
    files = {name.as_posix(): file_hash(output / name) for name in files_in(output)}
    (output / RECORD_FILE).write_text(json.dumps({**facts, "files": files}, indent=2) + "\n")


def read_record(output: Path) -> dict[str, Any]:
    """Return the `record.json` in a job's `output`, or {} if the file is missing or damaged."""
    try:
        return dict(json.loads((output / RECORD_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def damaged_files(output: Path) -> dict[str, str]:
    """Return the recorded hash of each file in a job's `output` that has changed or is missing."""
    files = read_record(output).get("files", {})
    return {name: digest for name, digest in files.items() if file_hash(output / name) != digest}
