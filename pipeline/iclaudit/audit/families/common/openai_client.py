"""Requests to an OpenAI-compatible server. Each one, retries too, is counted against the budget."""

import ipaddress
import json
import os
import random
import socket
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

import openai

from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError

T = TypeVar("T")
DEFAULT_BUDGET = 2000
_TRIES, _TRIES_AFTER_SILENCE = 6, 3
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0
_HEADERS = ("host", "content-", "accept", "user-agent", "x-stainless-raw-response")
_ADVICE = {
    401: " Put the server's key in OPENAI_API_KEY.",
    404: " Check the model's name, and the end of --base_url, which is often /v1.",
}


class BudgetSpentError(Exception):
    pass


class RefusedError(InputError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, host: str, status: int, said: str) -> None:
        super().__init__(f"The server at {host} answered {status}: {said}{_ADVICE.get(status, '')}")
        self.status, self.said = status, said


def _host(url: str | None) -> str:
    """The only part of the address that is shown."""
    try:
        parts = urllib.parse.urlsplit(url or "")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(
            "An openai: model needs --base_url, its server's address, such as "
            "http://localhost:8080/v1."
        )
    if parts.username or parts.password or parts.query:
        raise InputError("--base_url takes no password or query. Put a key in OPENAI_API_KEY.")
    return parts.netloc


def _is_this_machine(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name if ":" in name else socket.inet_aton(name))
    except (OSError, ValueError):
        return f".{name.rstrip('.')}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for this address. This machine is reached directly."""
    parts = urllib.parse.urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or _is_this_machine(parts.hostname or ""):
        return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _asked_wait(headers: Any) -> float | None:
    try:
        return max(0.0, float(headers.get("retry-after")))
    except (TypeError, ValueError):
        return None


def _vectors(body: Any) -> list[list[float]]:
    """Returns the embeddings in the order of their texts. Gemini leaves out an index of 0."""
    ordered = sorted(body["data"], key=lambda each: each.get("index") or 0)
    return [each["embedding"] for each in ordered]


class OpenAIClient:
    """Once `stopped` is set, nothing more is sent."""

    def __init__(self, model: str, settings: AuditSettings) -> None:
        self.host, self.budget = _host(settings.base_url), settings.budget or DEFAULT_BUDGET
        self.sent, self._has_answered = 0, False
        self.stopped, self._lock = threading.Event(), threading.Lock()
        self._model, self._timeout = model, settings.timeout
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("OPENAI_API_KEY holds a character that no key has.")
        proxy = proxy_for(str(settings.base_url))
        self.route = self.host
        if proxy:
            shown = proxy.partition("://")[2].rpartition("@")[2].rstrip("/")
            self.route = f"the proxy {shown}, for {self.host}"
        self._client = openai.OpenAI(
            base_url=settings.base_url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            # The client's own retries and redirects would go uncounted, the latter to any host.
            max_retries=0,
            http_client=self._connection(proxy),
        )

    def _connection(self, proxy: str | None) -> Any:
        has_own_roots = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
        try:
            return openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=False,
                proxy=proxy,
                verify=ssl.create_default_context() if has_own_roots else True,
                event_hooks={"request": [self._send_only_the_key]},
            )
        except (ImportError, ValueError):
            raise InputError(
                f"Requests cannot go to {self.route}. Give an HTTP proxy, or add the server to "
                "no_proxy."
            ) from None

    def _send_only_the_key(self, request: Any) -> None:
        """The library adds an organisation, a project and more from the environment."""
        for name in [name for name in request.headers if not name.lower().startswith(_HEADERS)]:
            del request.headers[name]
        request.headers["authorization"] = f"Bearer {self._key or 'none'}"

    def _without_key(self, text: str) -> str:
        """A server may quote it. A short one is a placeholder, and may be part of any word."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _quote(self, text: str) -> str:
        shown = "".join(each if each.isprintable() else " " for each in self._without_key(text))
        return f"{shown:.300}"

    def _once(self, request: dict[str, Any], parse: Callable[[Any], T]) -> T:
        with self._lock:
            if self.sent >= self.budget or self.stopped.is_set():
                raise BudgetSpentError
            self.sent += 1
        route: Any = self._client.chat if "messages" in request else self._client
        embeds = "input" in request
        route = route.embeddings if embeds else route.completions
        body = route.with_raw_response.create(model=self._model, **request).text
        try:
            return parse(json.loads(self._without_key(body)))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            wanted = "embeddings" if embeds else "completion"
            raise InputError(
                f"The server at {self.host} sent no {wanted}, but: {self._quote(body)}"
            ) from None

    def embed(self, texts: list[str]) -> list[list[float]]:
        """Return the server's embedding of each of the `texts`."""
        return self.send({"input": texts, "encoding_format": "float"}, _vectors)

    def send(self, request: dict[str, Any], parse: Callable[[Any], T]) -> T:
        """Send a request, with retries after a passing fault, and return its parsed response.

        Args:
            request: The body, with a `prompt`, with `messages`, or with an `input` to embed.
            parse: Reads the response's JSON, and raises a built-in error if it is malformed.
        """
        tries = 0
        while True:
            tries, wait, most = tries + 1, None, _TRIES_AFTER_SILENCE
            try:
                reply, self._has_answered = self._once(request, parse), True
                return reply
            except openai.APIStatusError as error:
                status, said = error.status_code, self._quote(error.response.text)
                problem = f"answered {status}: {said}"
                if status not in (408, 429) and (status < 500 or status == 501):
                    raise RefusedError(self.host, status, said) from None
                wait, most = _asked_wait(error.response.headers), _TRIES
            except openai.APITimeoutError:
                problem = f"timed out after {self._timeout:g} seconds (--timeout)"
            except openai.APIConnectionError as error:
                problem = f"cannot be reached: {self._quote(str(error.__cause__ or error))}"
            # If the budget ends on a passing fault, what it has bought so far still stands.
            never_answered = self.sent >= self.budget and not self._has_answered
            if tries >= most or never_answered or (wait or 0) > _LONGEST_WAIT:
                raise InputError(
                    f"The server at {self.host} {problem.rstrip('. ')}. The audit stopped after "
                    f"{wording.plural(tries, 'try', 'tries')}. Run it again to go on from any "
                    "replies in the cache."
                )
            backoff = _FIRST_WAIT * 2 ** (tries - 1) * random.uniform(0.75, 1.25)
            self.stopped.wait(backoff if wait is None else wait)
