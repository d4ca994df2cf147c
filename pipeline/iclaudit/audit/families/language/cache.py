"""The cache on disk, and in it the replies of unfinished audits. It keeps no prompt or key."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import pydantic

from iclaudit.audit.families.common.disk_cache import CacheFile, digest
from iclaudit.audit.families.language.replies import Reply
from iclaudit.audit.settings import AuditSettings

_REPLY = pydantic.TypeAdapter(Reply)
_TABLE = (
    "unfinished (request TEXT PRIMARY KEY, reply TEXT, fingerprint TEXT, "
    "noise REAL DEFAULT 0, repeats INTEGER DEFAULT 0)"
)


class Cache:
    """The replies of one server and model, which the words of `owner` name.

    Earlier audits met the `fingerprints`, and measured the `noise` in so many `repeats`.
    """

    def __init__(self, settings: AuditSettings, *owner: str) -> None:
        self._file = CacheFile(settings, f"replies-{digest(*owner)[:16]}.sqlite", _TABLE)
        met = self._run(
            "SELECT fingerprint, max(noise), total(repeats) FROM unfinished "
            "WHERE typeof(noise) = 'real' GROUP BY fingerprint"
        )
        self.fingerprints = {fingerprint for fingerprint, *_ in met}
        self.noise: float = max((noise for _, noise, _ in met), default=0.0)
        self.repeats = int(sum(repeats for *_, repeats in met))

    def _run(self, statement: str, *values: str | float) -> list[Any]:
        return self._file.run(statement, values)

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
        self._file.close()
