"""The user's cache folder, with private subfolders and eviction of the least recently used.

A subfolder that holds compiled code or models must be one that no other user can write to.
"""

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path

_ABANDONED_SECONDS = 24 * 3600


def cache_home() -> Path:
    """Return the folder `iclaudit` in $XDG_CACHE_HOME, or else in ~/.cache. It need not exist."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    return Path(base, "iclaudit")


def _is_private(folder: Path) -> bool:
    """Return whether this user owns `folder` and nobody else can write to it. Off POSIX, True."""
    if os.name != "posix":
        return True
    status = folder.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def private_folder(name: str, free_bytes: int) -> Path | None:
    """Return a folder in the cache that only this user can write to, or None if none is usable.

    Args:
        name: The folder's name. It is made if it is missing.
        free_bytes: The space that its disk must have left.
    """
    folder = cache_home() / name
    try:
        if not folder.is_absolute():  # The user has no home folder, so ~ was not expanded.
            return None
        folder.mkdir(0o700, parents=True, exist_ok=True)
        has_room = shutil.disk_usage(folder).free >= free_bytes
        return folder if _is_private(folder) and has_room and os.access(folder, os.W_OK) else None
    except OSError:
        return None


def _size(path: Path) -> int:
    """Return the bytes in the file `path`, or in everything under it if it is a folder."""
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def remove(path: Path) -> None:
    """Delete the file or folder at `path`, if it is still there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def trim(folder: Path, most_bytes: int) -> None:
    """Delete the least recently used entries of `folder`, until the rest fit in `most_bytes`.

    An entry's modification time counts as its last use. A name that starts with a dot is some
    process's work in progress, which is not counted, and is deleted only after a day.
    """
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            used = path.stat().st_mtime
            if not path.name.startswith("."):
                entries.append((used, _size(path), path))
            elif time.time() - used > _ABANDONED_SECONDS:
                remove(path)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            remove(path)
