"""Completion requests to a language model's server, with caching and a measure of its noise."""

import threading
from typing import Any

from iclaudit.audit.core.model import StaleCacheError
from iclaudit.audit.families.common.disk_cache import digest
from iclaudit.audit.families.common.openai_client import (
    BudgetSpentError,
    OpenAIClient,
    RefusedError,
)
from iclaudit.audit.families.language.prompts import Prompt
from iclaudit.audit.families.language.replies import Reply
from iclaudit.audit.families.language.reply_cache import ReplyCache
from iclaudit.audit.settings import AuditSettings

_DEFAULT_ROUNDING = 0.01
# Servers cap the number of top log-probabilities. After a refusal of one number, the next is tried.
_NEXT_LOGPROB_COUNT = {20: 5, 5: 0}
_MAX_TOKENS_WITH_THINKING = 4096


class CompletionEndpoint:
    """One audit's connection to a model on an OpenAI-compatible server, which returns its replies.

    It adapts its requests to what the server accepts, and caches the first reply to each prompt on
    disk. A repeated request always reaches the server. That measures the server's noise or, if the
    first reply came from the cache, checks the cache. A reply from the cache counts against the
    budget too, so that a resumed audit gives the same result as one that was never interrupted.

    Args:
        model: The name under which the model is requested.
        settings: The audit's settings, which give the address, the budget and the cache.

    Attributes:
        client: The HTTP client, which counts every request that is really sent, retries included.
        accepts_temperature: Whether the server has not refused a temperature of 0.
        model_thinks: Whether a reply in a chat has shown reasoning.
        replies_requested: How many replies have been asked for, from the server or the cache.
        model_names: The names that the server's replies have given for the model.
        keys_from_cache: The cache keys of the replies that came from an interrupted audit.
        cache_was_stale: Whether the cache was emptied, since the server's replies had changed.
        noise: The largest change of a log-probability between two replies to one prompt.
        noise_samples: How many repeated requests the `noise` was measured on.
    """

    def __init__(self, model: str, settings: AuditSettings) -> None:
        self.client = OpenAIClient(model, settings)
        self._cache = ReplyCache(settings, str(settings.base_url).rstrip("/"), model)
        self._rounding = settings.rounding or _DEFAULT_ROUNDING
        # What the server accepts, as learnt from its refusals and replies.
        self._logprob_count = max(_NEXT_LOGPROB_COUNT)
        self._max_tokens_field = "max_tokens"
        self.accepts_temperature = True
        self.model_thinks = False
        # What the server has replied.
        self.replies_requested = 0
        self.model_names: set[str] = set()
        self._first_replies: dict[str, Reply] = {}
        self.keys_from_cache: set[str] = set()
        self.cache_was_stale = False
        self.noise = 0.0
        self.noise_samples = 0
        self._counter_lock = threading.Lock()
        self._cache_check_lock = threading.Lock()

    @property
    def requests_left(self) -> int:
        """The number of requests that the budget still allows."""
        return self.client.budget - max(self.replies_requested, self.client.sent)

    @property
    def close_call_margin(self) -> float:
        """The largest log-probability margin between two tokens that noise could reverse.

        Between two replies, a log-probability may move by the measured noise, or by twice the
        allowed rounding. One token may fall that far while its rival rises as far.
        """
        return 2 * max(2 * self._rounding, self.noise)

    def _request_body(self, prompt: Prompt, max_tokens: int) -> dict[str, Any]:
        """Return the JSON request for a `prompt`, without fields that the server has refused."""
        request: dict[str, Any] = {}
        if self.accepts_temperature:
            request["temperature"] = 0
        logprob_count = self._logprob_count
        if isinstance(prompt, str):
            request |= {"prompt": prompt, "max_tokens": max_tokens}
            if logprob_count:
                request["logprobs"] = logprob_count
            return request
        request["messages"] = [message._asdict() for message in prompt]
        request[self._max_tokens_field] = max_tokens
        if logprob_count:
            request |= {"logprobs": True, "top_logprobs": logprob_count}
        return request

    def _adapt_to_refusal(self, request: dict[str, Any], refusal: str) -> bool:
        """Drop or change the request field that a server's error names, for all later requests.

        Servers share no error codes and cannot be asked what they accept, so the text must tell.

        Args:
            request: The body that was refused.
            refusal: The text of the server's error.

        Returns:
            Whether the error was about such a field, so that a retry may succeed.
        """
        logprob_count = request.get("top_logprobs") or request.get("logprobs")
        words = refusal.lower().replace("_", "")
        if logprob_count and ("logprob" in words or "topntokens" in words):
            self._logprob_count = _NEXT_LOGPROB_COUNT[logprob_count]
        elif "maxcompletiontokens" in words and "messages" in request and "max_tokens" in request:
            if "context" in words:  # vLLM names both fields when a prompt is too long.
                return False
            self._max_tokens_field = "max_completion_tokens"
        elif "temperature" in words and "temperature" in request:
            self.accepts_temperature = False
        else:
            return False
        return True

    def _send(self, prompt: Prompt, max_tokens: int) -> Reply:
        """Get a reply from the server, and retry if a field is refused or thinking is cut short.

        Args:
            prompt: The prompt to send.
            max_tokens: The most tokens of the reply. A model that thinks gets far more.
        """
        while True:
            has_room_to_think = self.model_thinks
            limit = _MAX_TOKENS_WITH_THINKING if has_room_to_think else max_tokens
            request = self._request_body(prompt, limit)
            try:
                reply = self.client.send(request, Reply.parse)
            except RefusedError as error:
                if not self._adapt_to_refusal(request, error.body):
                    raise
                continue
            self.model_names.add(reply.model)
            self.model_thinks |= reply.has_thinking and not isinstance(prompt, str)
            was_thinking_cut_short = self.model_thinks and reply.is_truncated
            if has_room_to_think or not was_thinking_cut_short:
                return reply

    def complete(self, prompt: Prompt, max_tokens: int) -> Reply:
        """Return the model's reply to a prompt, which the first time may come from the disk cache.

        Args:
            prompt: Plain text to complete, or the messages of a chat.
            max_tokens: The most tokens of the reply, apart from any thinking.

        Raises:
            BudgetSpentError: If the budget allows no further request.
            RefusedError: If the server refuses the request.
            StaleCacheError: If the server contradicts a cached reply that the audit has used.
        """
        key = digest(prompt, max_tokens)
        with self._counter_lock:
            if self.replies_requested >= self.client.budget:
                raise BudgetSpentError
            self.replies_requested += 1
        first = self._first_replies.get(key)
        if first is not None:
            repeated = self._send(prompt, max_tokens)
            self._record_repeat(key, first, repeated)
            return repeated
        reply = self._from_cache(key, prompt, max_tokens)
        if reply is None:
            reply = self._send(prompt, max_tokens)
            self._cache.put(key, reply)
        self._first_replies[key] = reply
        return reply

    def _from_cache(self, key: str, prompt: Prompt, max_tokens: int) -> Reply | None:
        """Return the reply that an interrupted audit cached, or None if there is no usable one.

        The first cache hit is checked by sending its request again, before any other is trusted.
        If the server's reply has changed, the cache is emptied and the new reply is returned.

        Args:
            key: The request's cache key.
            prompt: The request's prompt, for that check.
            max_tokens: The request's limit on tokens, for that check.
        """
        with self._cache_check_lock:
            cached = self._cache.get(key)
            if cached is None:
                return None
            if not self.keys_from_cache:
                current = self._send(prompt, max_tokens)
                if not self._agrees_with_cache(cached, current):
                    self.cache_was_stale = True
                    self._cache.clear()
                    self._cache.put(key, current)
                    return current
                self.noise = max(self.noise, self._cache.noise)
                self.noise_samples += self._cache.repeats
            if cached.model not in self.model_names:
                return None
            self.keys_from_cache.add(key)
            return cached

    def _agrees_with_cache(self, cached: Reply, current: Reply) -> bool:
        """Return whether a `cached` and a `current` reply to a prompt seem to be one model's."""
        if (cached.model, cached.prompt_tokens) != (current.model, current.prompt_tokens):
            return False
        # One model may be served by several builds at once.
        if current.fingerprint not in {cached.fingerprint, *self._cache.fingerprints}:
            return False
        if cached.steps and current.steps:
            tolerance = max(self.close_call_margin, 2 * self._cache.noise)
            return cached.max_logprob_difference(current) <= tolerance
        return cached.text.strip().split("\n")[0] == current.text.strip().split("\n")[0]

    def _record_repeat(self, key: str, first: Reply, repeated: Reply) -> None:
        """Update the estimate of the server's noise from two replies to the same request.

        Args:
            key: The request's cache key.
            first: The audit's first reply to the request.
            repeated: The reply that the server has just given.

        Raises:
            StaleCacheError: If the first reply came from the cache, and the server now disagrees.
        """
        if key in self.keys_from_cache and not self._agrees_with_cache(first, repeated):
            self._cache.clear()
            self._cache.delete_and_close(())
            raise StaleCacheError(
                "The server's replies differ from those that a stopped audit left in the cache, so "
                "the cache was emptied. Run the audit again."
            )
        with self._counter_lock:
            self.noise = max(self.noise, first.max_logprob_difference(repeated))
            self.noise_samples += 1
        self._cache.record_repeat(key, self.noise)

    def finish(self) -> None:
        """Delete this audit's replies from the disk cache, once the audit has run to its end.

        Nothing shows a later audit that the server's weights are the same, so it must ask anew.
        """
        self._cache.delete_and_close(self._first_replies)
