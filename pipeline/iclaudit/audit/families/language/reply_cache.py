"""The disk cache of a server's replies, from which an interrupted audit resumes."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import pydantic

from iclaudit.audit.families.common.disk_cache import CacheFile, digest
from iclaudit.audit.families.language.replies import Reply
from iclaudit.audit.settings import AuditSettings

_REPLY_VALIDATOR = pydantic.TypeAdapter(Reply)
_TABLE = (
    "unfinished (request TEXT PRIMARY KEY, reply TEXT, fingerprint TEXT, "
    "noise REAL DEFAULT 0, repeats INTEGER DEFAULT 0)"
)


class ReplyCache:
    """An SQLite cache of the replies that one model on one server gave in unfinished audits.

    A reply is stored under a hash of its request, so the file holds no prompt and no API key.

    Args:
        settings: The audit's settings, which name the cache's folder.
        base_url: The server's address.
        model: The name under which the model is requested.

    Attributes:
        fingerprints: The `system_fingerprint` values of the replies that earlier audits stored.
        noise: The largest change of a log-probability that earlier audits saw on a repeated
            request.
        repeats: How many repeated requests that `noise` was measured on.
    """

    def __init__(self, settings: AuditSettings, base_url: str, model: str) -> None:
        self._file = CacheFile(settings, f"replies-{digest(base_url, model)[:16]}.sqlite", _TABLE)
        earlier = self._execute(
            "SELECT fingerprint, max(noise), total(repeats) FROM unfinished "
            "WHERE typeof(noise) = 'real' GROUP BY fingerprint"
        )
        self.fingerprints = {fingerprint for fingerprint, *_ in earlier}
        self.noise: float = max((noise for _, noise, _ in earlier), default=0.0)
        self.repeats = int(sum(repeats for *_, repeats in earlier))

    def _execute(self, statement: str, *values: str | float) -> list[Any]:
        return self._file.run(statement, values)

    def get(self, key: str) -> Reply | None:
        """Return the reply cached under a request's `key`, or None if it is absent or damaged."""
        for (stored,) in self._execute("SELECT reply FROM unfinished WHERE request = ?", key):
            with contextlib.suppress(TypeError, ValueError):
                reply = _REPLY_VALIDATOR.validate_python(json.loads(stored))
                is_intact = all(token in top_logprobs for token, top_logprobs in reply.steps)
                return reply if is_intact else None
        return None

    def put(self, key: str, reply: Reply) -> None:
        """Store a `reply` under its request's `key`, in place of any earlier one."""
        statement = "REPLACE INTO unfinished (request, reply, fingerprint) VALUES (?, ?, ?)"
        self._execute(statement, key, json.dumps(reply), reply.fingerprint)

    def record_repeat(self, key: str, noise: float) -> None:
        """Count one repeat of the request with this `key`, and store the `noise` seen so far."""
        statement = "UPDATE unfinished SET noise = ?, repeats = repeats + 1 WHERE request = ?"
        self._execute(statement, noise, key)

    def clear(self) -> None:
        """Delete all the cached replies of this model and server."""
        self._execute("DELETE FROM unfinished")

    def delete_and_close(self, keys: Iterable[str]) -> None:
        """Delete the replies stored under the `keys`, and turn the cache off from then on."""
        self._execute(
            "DELETE FROM unfinished WHERE request IN (SELECT value FROM json_each(?))",
            json.dumps(list(keys)),
        )
        self._file.close()
