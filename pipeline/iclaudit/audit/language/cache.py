"""The replies of audits that have not finished, on disk. No prompt, address or key is kept."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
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


@contextlib.contextmanager
def opened(path: Path, table: str) -> Iterator[sqlite3.Connection]:
    """One transaction on a cache's file, which has this `table`. Each thread opens its own."""
    with contextlib.suppress(OSError):  # Connecting says what is wrong.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
            database.text_factory = lambda stored: stored.decode(errors="replace")
            database.execute("PRAGMA synchronous = OFF")
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            yield database
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise InputError(
            f"The cache {path} cannot be used: {error}. Delete it, or give another folder or none "
            "as --cache."
        ) from None


class Cache:
    """One file for each server and model. Without a folder it keeps nothing.

    Earlier audits met the `fingerprints`, and measured the `noise` in so many `repeats`.
    """

    def __init__(self, folder: Path | None, *owner: str) -> None:
        self._path = folder and folder / f"replies-{digest(*owner)[:16]}.sqlite"
        met = self._run(
            "SELECT fingerprint, max(noise), total(repeats) FROM unfinished "
            "WHERE typeof(noise) = 'real' GROUP BY fingerprint"
        )
        self.fingerprints = {fingerprint for fingerprint, *_ in met}
        self.noise: float = max((noise for _, noise, _ in met), default=0.0)
        self.repeats = int(sum(repeats for *_, repeats in met))

    def _run(self, statement: str, *values: str | float) -> list[Any]:
        if not (path := self._path):
            return []
        with opened(path, _TABLE) as database:
            return database.execute(statement, values).fetchall()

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
        self._path = None
