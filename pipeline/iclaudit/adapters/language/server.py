"""A server as an audit meets it: what it takes, what it has said, and whether it repeats itself."""

import collections
import threading
from typing import Any

from iclaudit.adapters.language.cache import Cache, digest
from iclaudit.adapters.language.client import BudgetSpentError, Client, RefusedError
from iclaudit.adapters.language.prompts import Prompt
from iclaudit.adapters.language.replies import Reply
from iclaudit.config.audit import AuditSettings

_LISTED = (20, 5, 0)  # Servers cap the tokens that they list. Each is tried in turn.
_CACHE_CHECKS = 2


class Server:
    """A reply from the cache counts against the budget too, so that a second run gives the same."""

    def __init__(self, model: str, settings: AuditSettings, tolerance: float) -> None:
        self.client, self._tolerance = Client(model, settings), tolerance
        self._cache = Cache(settings.cache, str(settings.base_url).rstrip("/"), model)
        self.listed = _LISTED[0]
        self.repeats, self.cache_was_stale = True, False
        self.used = self.from_cache = 0
        self._checks = _CACHE_CHECKS
        self._first: dict[str, Reply] = {}
        self._times: collections.Counter[str] = collections.Counter()
        self._lock, self._checking = threading.Lock(), threading.Lock()

    @property
    def left(self) -> int:
        return self.client.budget - max(self.used, self.client.sent)

    def _request(self, prompt: Prompt, tokens: int, listed: int) -> dict[str, Any]:
        request: dict[str, Any] = {"temperature": 0, "max_tokens": tokens}
        if isinstance(prompt, str):
            return request | {"prompt": prompt} | ({"logprobs": listed} if listed else {})
        request["messages"] = [message._asdict() for message in prompt]
        return request | ({"logprobs": True, "top_logprobs": listed} if listed else {})

    def ask(self, prompt: Prompt, tokens: int, *, fresh: bool) -> Reply:
        while True:
            listed = self.listed
            try:
                return self._reply(self._request(prompt, tokens, listed), fresh)
            except RefusedError as error:
                if not (listed and "logprob" in str(error).lower().replace("_", "")):
                    raise
                self.listed = _LISTED[_LISTED.index(listed) + 1]

    def _reply(self, request: dict[str, Any], fresh: bool) -> Reply:
        key = digest(request)
        with self._lock:
            if key in self._first and not fresh:
                return self._first[key]
            if self.used >= self.client.budget:
                raise BudgetSpentError
            # Each asking has its own entry, or the cache would make any server seem to repeat.
            self.used, entry = self.used + 1, f"{key}-{self._times[key]}"
            self._times[key] += 1
        if (reply := self._recall(request, entry)) is None:
            self._cache.put(entry, reply := self.client.send(request))
        if self._first.setdefault(key, reply).differs(reply, self._tolerance):
            self.repeats = False
        return reply

    def _recall(self, request: dict[str, Any], entry: str) -> Reply | None:
        """The weights behind a name may have changed, so the first few entries are checked."""
        with self._checking:
            kept = self._cache.get(entry)
            if kept is None or not self._checks:
                self.from_cache += kept is not None
                return kept
            self._checks -= 1
            if not (reply := self.client.send(request)).differs(kept, self._tolerance):
                return kept
            self._cache.clear()
            self._cache.put(entry, reply)
            self.cache_was_stale = True
            return reply
