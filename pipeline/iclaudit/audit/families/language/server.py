"""A server as an audit meets it: what it takes, what it has said, and how much that varies."""

import threading
from typing import Any

from iclaudit.audit.core.model import StaleCacheError
from iclaudit.audit.families.common.disk_cache import digest
from iclaudit.audit.families.common.openai_client import (
    BudgetSpentError,
    OpenAIClient,
    RefusedError,
)
from iclaudit.audit.families.language.cache import Cache
from iclaudit.audit.families.language.prompts import Prompt
from iclaudit.audit.families.language.replies import Reply
from iclaudit.audit.settings import AuditSettings

_ROUNDING = 0.01
_FEWER_LISTED = {20: 5, 5: 0}  # Servers cap the tokens that they list.
_TOKENS_TO_THINK = 4096


class Server:
    """Only a prompt's first reply is cached. Asking again always reaches the server.

    That measures the server's noise or, if the first reply came from the cache, checks the cache.
    A reply from the cache counts against the budget too, so that a resumed audit gives the same.
    """

    def __init__(self, model: str, settings: AuditSettings) -> None:
        self.client = OpenAIClient(model, settings)
        self._cache = Cache(settings, str(settings.base_url).rstrip("/"), model)
        self._rounding = settings.rounding or _ROUNDING
        # What the server takes, as learnt from its refusals and replies.
        self._listed = max(_FEWER_LISTED)
        self._limit_name = "max_tokens"
        self.takes_temperature = True
        self.thinks = False
        # What it has said.
        self.used = 0
        self.names: set[str] = set()
        self._first: dict[str, Reply] = {}
        self.recalled: set[str] = set()
        self.cache_was_stale = False
        self.noise = 0.0
        self.times_measured = 0
        self._lock, self._checking = threading.Lock(), threading.Lock()

    @property
    def left(self) -> int:
        return self.client.budget - max(self.used, self.client.sent)

    @property
    def close_call(self) -> float:
        """The lead that noise could undo: one token may fall by as much as its rival rises."""
        return 2 * max(2 * self._rounding, self.noise)

    def _request(self, prompt: Prompt, tokens: int) -> dict[str, Any]:
        listed = self._listed
        request: dict[str, Any] = {"temperature": 0} if self.takes_temperature else {}
        if isinstance(prompt, str):
            request |= {"prompt": prompt, "max_tokens": tokens}
            return request | ({"logprobs": listed} if listed else {})
        request["messages"] = [message._asdict() for message in prompt]
        request[self._limit_name] = tokens
        return request | ({"logprobs": True, "top_logprobs": listed} if listed else {})

    def _mend(self, request: dict[str, Any], refusal: str) -> bool:
        """Whether the refusal is of a field that the next request can do without."""
        listed = request.get("top_logprobs") or request.get("logprobs")
        words = refusal.lower().replace("_", "")
        if listed and ("logprob" in words or "topntokens" in words):
            self._listed = _FEWER_LISTED[listed]
        elif "maxcompletiontokens" in words and "messages" in request and "max_tokens" in request:
            if "context" in words:  # vLLM names both fields when a prompt is too long.
                return False
            self._limit_name = "max_completion_tokens"
        elif "temperature" in words and "temperature" in request:
            self.takes_temperature = False
        else:
            return False
        return True

    def _send(self, prompt: Prompt, tokens: int) -> Reply:
        while True:
            has_room = self.thinks
            request = self._request(prompt, _TOKENS_TO_THINK if has_room else tokens)
            try:
                reply = self.client.send(request, Reply.parse)
            except RefusedError as error:
                if not self._mend(request, error.said):
                    raise
                continue
            self.names.add(reply.model)
            self.thinks |= reply.thinks and not isinstance(prompt, str)
            if has_room or not (self.thinks and reply.is_cut):
                return reply

    def ask(self, prompt: Prompt, tokens: int) -> Reply:
        """The reply, of up to `tokens` tokens beside any thinking."""
        key = digest(prompt, tokens)
        with self._lock:
            if self.used >= self.client.budget:
                raise BudgetSpentError
            self.used += 1
        if first := self._first.get(key):
            reply = self._send(prompt, tokens)
            self._compare(key, first, reply)
            return reply
        if not (kept := self._recall(key, prompt, tokens)):
            kept = self._send(prompt, tokens)
            self._cache.put(key, kept)
        self._first[key] = kept
        return kept

    def _recall(self, key: str, prompt: Prompt, tokens: int) -> Reply | None:
        """The first reply that the cache has is asked for anew, before any other is believed."""
        with self._checking:
            if not (kept := self._cache.get(key)):
                return None
            if not self.recalled:
                reply = self._send(prompt, tokens)
                if not self._still_gives(kept, reply):
                    self.cache_was_stale = True
                    self._cache.clear()
                    self._cache.put(key, reply)
                    return reply
                self.noise = max(self.noise, self._cache.noise)
                self.times_measured += self._cache.repeats
            if kept.model not in self.names:
                return None
            self.recalled.add(key)
            return kept

    def _still_gives(self, kept: Reply, reply: Reply) -> bool:
        if (kept.model, kept.prompt_tokens) != (reply.model, reply.prompt_tokens):
            return False
        # One model may be served by several builds at once.
        if reply.fingerprint not in {kept.fingerprint, *self._cache.fingerprints}:
            return False
        if kept.steps and reply.steps:
            return kept.shift(reply) <= max(self.close_call, 2 * self._cache.noise)
        return kept.text.strip().split("\n")[0] == reply.text.strip().split("\n")[0]

    def _compare(self, key: str, first: Reply, reply: Reply) -> None:
        if key in self.recalled and not self._still_gives(first, reply):
            self._cache.clear()
            self._cache.close(())
            raise StaleCacheError(
                "The server no longer gives the replies that a stopped audit left in the cache, so "
                "that was emptied. Run the audit again."
            )
        with self._lock:
            self.noise = max(self.noise, first.shift(reply))
            self.times_measured += 1
        self._cache.count_repeat(key, self.noise)

    def finish(self) -> None:
        """Nothing shows a later audit that the weights are the same, so it must ask for itself."""
        self._cache.close(self._first)
