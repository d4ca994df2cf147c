"""SHA-256 hashes of the contents of files and folders."""

import hashlib
from pathlib import Path


def file_hash(path: Path) -> str | None:
    """Return the hexadecimal SHA-256 of the file at `path`, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_hash(folder: Path, pattern: str = "*") -> str:
    """Return a SHA-256 of the names and contents of the files under `folder` matching `pattern`."""
    files = sorted(path for path in folder.rglob(pattern) if path.is_file())
    listing = (f"{path.relative_to(folder).as_posix()} {file_hash(path)}" for path in files)
    return hashlib.sha256("\n".join(listing).encode()).hexdigest()
