"""A server's replies on disk, under a hash of the request. No prompt, address or key is kept."""

import contextlib
import hashlib
import json
import os
import sqlite3
import threading
from pathlib import Path
from typing import Any

from iclaudit.adapters.language.replies import Reply
from iclaudit.support.errors import InputError


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Cache:
    """One file for each server and model. The folder "none" keeps the replies in memory."""

    def __init__(self, folder: Path | None, *owner: str) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "iclaudit")
        self._path = (folder or default).expanduser() / f"replies-{digest(*owner)[:16]}.sqlite"
        self._lock = threading.Lock()
        if folder and str(folder).lower() == "none":
            self._path = Path(":memory:")
        with contextlib.suppress(OSError):  # Connecting says what is wrong.
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._database: sqlite3.Connection | None = None
        self._run("CREATE TABLE IF NOT EXISTS replies (request TEXT PRIMARY KEY, reply TEXT)")

    def _run(self, statement: str, *values: str) -> Any:
        try:
            with self._lock:
                if self._database is None:
                    self._database = sqlite3.connect(
                        self._path, timeout=60, isolation_level=None, check_same_thread=False
                    )
                    self._database.execute("PRAGMA synchronous = OFF")
                return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise InputError(
                f"The cache {self._path} cannot be used: {error}. Delete it, or give another "
                "folder or none as --cache."
            ) from None

    def get(self, request: str) -> Reply | None:
        if not (row := self._run("SELECT reply FROM replies WHERE request = ?", request)):
            return None
        text, steps = json.loads(row[0])
        return Reply(text, [(token, listing) for token, listing in steps])

    def put(self, request: str, reply: Reply) -> None:
        self._run("REPLACE INTO replies VALUES (?, ?)", request, json.dumps(reply))

    def clear(self) -> None:
        self._run("DELETE FROM replies")
