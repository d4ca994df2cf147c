"""The replies of audits that have not finished, on disk. No prompt, address or key is kept."""

import contextlib
import hashlib
import json
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pydantic

from iclaudit.audit.language.replies import Reply
from iclaudit.support.errors import InputError

_REPLY = pydantic.TypeAdapter(Reply)
_TABLE = (
    "unfinished (request TEXT PRIMARY KEY, reply TEXT, fingerprint TEXT, "
    "noise REAL DEFAULT 0, repeats INTEGER DEFAULT 0)"
)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Cache:
    """One file for each server and model. Without a folder it keeps nothing.

    Earlier audits met the `fingerprints`, and measured the `noise` in so many `repeats`.
    """

    def __init__(self, folder: Path | None, *owner: str) -> None:
        self._path = (folder or Path()) / f"replies-{digest(*owner)[:16]}.sqlite"
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._is_closed = folder is None
        self._run(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
        met = self._run(
            "SELECT fingerprint, max(noise), total(repeats) FROM unfinished "
            "WHERE typeof(noise) = 'real' GROUP BY fingerprint"
        )
        self.fingerprints = {fingerprint for fingerprint, *_ in met}
        self.noise: float = max((noise for _, noise, _ in met), default=0.0)
        self.repeats = int(sum(repeats for *_, repeats in met))

    def _connect(self) -> sqlite3.Connection:
        with contextlib.suppress(OSError):  # Connecting says what is wrong.
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(
            self._path, timeout=60, isolation_level=None, check_same_thread=False
        )
        database.execute("PRAGMA synchronous = OFF")
        database.text_factory = lambda stored: stored.decode(errors="replace")
        return database

    def _run(self, statement: str, *values: str | float) -> list[Any]:
        try:
            with self._lock:
                if self._is_closed:
                    return []
                self._database = self._database or self._connect()
                return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise InputError(
                f"The cache {self._path} cannot be used: {error}. Delete it, or give another "
                "folder or none as --cache."
            ) from None

    def get(self, request: str) -> Reply | None:
        """None if the reply is absent or damaged, so that it is asked for again."""
        for (stored,) in self._run("SELECT reply FROM unfinished WHERE request = ?", request):
            with contextlib.suppress(TypeError, ValueError):
                reply = _REPLY.validate_python(json.loads(stored))
                return reply if all(token in listing for token, listing in reply.steps) else None
        return None

    def put(self, request: str, reply: Reply) -> None:
        values = request, json.dumps(reply), reply.fingerprint
        self._run("REPLACE INTO unfinished (request, reply, fingerprint) VALUES (?, ?, ?)", *values)

    def count_repeat(self, request: str, noise: float) -> None:
        change = "UPDATE unfinished SET noise = ?, repeats = repeats + 1 WHERE request = ?"
        self._run(change, noise, request)

    def clear(self) -> None:
        self._run("DELETE FROM unfinished")

    def close(self, requests: Iterable[str]) -> None:
        """Deletes these replies, and keeps no more."""
        self._run(
            "DELETE FROM unfinished WHERE request IN (SELECT value FROM json_each(?))",
            json.dumps(list(requests)),
        )
        with self._lock:
            self._is_closed = True
            if self._database:
                self._database.close()
