"""A client for OpenAI-compatible servers, which counts every request and retry against a budget."""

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
# A request is tried more often if the server responds with an error than if it does not respond.
_ATTEMPTS_AFTER_ERROR = 6
_ATTEMPTS_AFTER_SILENCE = 3
# These are seconds: the first backoff, and the longest Retry-After that is waited for.
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60.0
# Only headers with these prefixes are sent. The last is the openai library's own marker, which it
# reads back from the sent request to implement `with_raw_response`, so it has to stay.
_ALLOWED_HEADERS = ("host", "content-", "accept", "user-agent", "x-stainless-raw-response")
_ADVICE = {
    401: " Put the server's key in OPENAI_API_KEY.",
    404: " Check the model's name, and the end of --base_url, which is often /v1.",
}


class BudgetSpentError(Exception):
    """The error of a request left unsent, since the budget is spent or sending has stopped."""


class RefusedError(InputError):
    """The error of a request that the server rejected, and that no retry would help.

    Args:
        host: The server's host and port.
        status: The HTTP status, which is kept in the attribute `status`.
        body: The start of the response's body.
    """

    def __init__(self, host: str, status: int, body: str) -> None:
        super().__init__(f"The server at {host} answered {status}: {body}{_ADVICE.get(status, '')}")
        self.status, self.body = status, body


def _host(url: str | None) -> str:
    """Validate the `url` of --base_url, and return its host and port for use in messages."""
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
    """Return whether a host `name` is localhost, or a loopback or unspecified IP address."""
    try:
        address = ipaddress.ip_address(name if ":" in name else socket.inet_aton(name))
    except (OSError, ValueError):
        return f".{name.rstrip('.')}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment sets for a `url`, or None for a direct connection.

    This machine is always reached directly.
    """
    parts = urllib.parse.urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or _is_this_machine(parts.hostname or ""):
        return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _retry_after(headers: Any) -> float | None:
    """Return the seconds in a response's Retry-After header, or None if it gives no number."""
    try:
        return max(0.0, float(headers.get("retry-after")))
    except (TypeError, ValueError):
        return None


def _parse_embeddings(body: Any) -> list[list[float]]:
    """Return the embeddings in a response's JSON `body`, in the order of their texts."""
    # Gemini leaves out an index of 0.
    ordered = sorted(body["data"], key=lambda each: each.get("index") or 0)
    return [each["embedding"] for each in ordered]


class OpenAIClient:
    """A thread-safe client of an OpenAI-compatible server, with retries and a cap on requests.

    Args:
        model: The model's name on the server.
        settings: The audit's settings, which give the address, the timeout and the budget.

    Attributes:
        host: The server's host and port.
        route: The host and any proxy, as a phrase that tells the user where data is sent.
        budget: The most requests that may be sent, retries included.
        sent: The number of requests so far.
        stopped: An event that any thread may set, after which nothing more is sent.
    """

    def __init__(self, model: str, settings: AuditSettings) -> None:
        self.host = _host(settings.base_url)
        self.budget = settings.budget or DEFAULT_BUDGET
        self.sent = 0
        self.stopped = threading.Event()
        self._has_succeeded = False
        self._lock = threading.Lock()
        self._model = model
        self._timeout = settings.timeout
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                "OPENAI_API_KEY holds a character that is not printable ASCII. Set it to the key "
                "alone."
            )
        proxy = proxy_for(str(settings.base_url))
        self.route = self.host
        if proxy:
            # The proxy's address may hold a password, which must not be shown.
            proxy_host = proxy.partition("://")[2].rpartition("@")[2].rstrip("/")
            self.route = f"the proxy {proxy_host}, for {self.host}"
        self._client = openai.OpenAI(
            base_url=settings.base_url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            # The client's own retries and redirects would go uncounted, the latter to any host.
            max_retries=0,
            http_client=self._http_client(proxy),
        )

    def _http_client(self, proxy: str | None) -> Any:
        """Create the HTTP client, which uses only the given `proxy` and follows no redirects."""
        has_own_roots = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
        try:
            return openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=False,
                proxy=proxy,
                verify=ssl.create_default_context() if has_own_roots else True,
                event_hooks={"request": [self._restrict_headers]},
            )
        except (ImportError, ValueError):
            raise InputError(
                f"Requests cannot go to {self.route}. Give an HTTP proxy, or add the server to "
                "no_proxy."
            ) from None

    def _restrict_headers(self, request: Any) -> None:
        """Remove all but the essential headers from an outgoing `request`, and add the API key.

        The openai library adds an organisation, a project and more from the environment, which
        must not reach another provider's server.
        """
        for name in list(request.headers):
            if not name.lower().startswith(_ALLOWED_HEADERS):
                del request.headers[name]
        request.headers["authorization"] = f"Bearer {self._key or 'none'}"

    def _without_key(self, text: str) -> str:
        """Return a server's `text` with the API key redacted, in case the server quotes it.

        A short key is left alone, since it is a placeholder and may be part of any word.
        """
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _quote(self, text: str) -> str:
        """Return a server's `text` fit for a message: short, printable and without the API key."""
        shown = "".join(each if each.isprintable() else " " for each in self._without_key(text))
        return f"{shown:.300}"

    def _send_once(self, request: dict[str, Any], parse: Callable[[Any], T]) -> T:
        """Charge a `request` to the budget, send it without retries, and `parse` the response."""
        with self._lock:
            if self.sent >= self.budget or self.stopped.is_set():
                raise BudgetSpentError
            self.sent += 1
        embeds = "input" in request
        endpoint: Any
        if "messages" in request:
            endpoint = self._client.chat.completions
        elif embeds:
            endpoint = self._client.embeddings
        else:
            endpoint = self._client.completions
        body = endpoint.with_raw_response.create(model=self._model, **request).text
        try:
            return parse(json.loads(self._without_key(body)))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            wanted = "embeddings" if embeds else "completion"
            raise InputError(
                f"The server at {self.host} sent no {wanted}. Its response was: {self._quote(body)}"
            ) from None

    def embed(self, texts: list[str]) -> list[list[float]]:
        """Return the server's embedding of each of the `texts`."""
        return self.send({"input": texts, "encoding_format": "float"}, _parse_embeddings)

    def send(self, request: dict[str, Any], parse: Callable[[Any], T]) -> T:
        """Send a request, with retries after a transient fault, and return its parsed response.

        Args:
            request: The body, with a `prompt`, with `messages`, or with an `input` to embed.
            parse: Reads the response's JSON, and raises a built-in error if it is malformed.

        Raises:
            BudgetSpentError: If the budget is spent, or `stopped` is set.
            RefusedError: If the server rejects the request for good.
            InputError: If the response is malformed, or the retries do not help.
        """
        attempts = 0
        while True:
            attempts += 1
            retry_after = None
            max_attempts = _ATTEMPTS_AFTER_SILENCE
            try:
                reply = self._send_once(request, parse)
                self._has_succeeded = True
                return reply
            except openai.APIStatusError as error:
                status, body = error.status_code, self._quote(error.response.text)
                problem = f"answered {status}: {body}"
                # Timeouts, rate limits and server errors may pass, except 501 Not Implemented.
                is_transient = status in (408, 429) or (status >= 500 and status != 501)
                if not is_transient:
                    raise RefusedError(self.host, status, body) from None
                retry_after = _retry_after(error.response.headers)
                max_attempts = _ATTEMPTS_AFTER_ERROR
            except openai.APITimeoutError:
                problem = f"timed out after {self._timeout:g} seconds (--timeout)"
            except openai.APIConnectionError as error:
                problem = f"cannot be reached: {self._quote(str(error.__cause__ or error))}"
            # If the budget ends on a transient fault, the replies so far still stand, and the next
            # attempt raises `BudgetSpentError`. That is an error only if there has been no reply.
            never_succeeded = self.sent >= self.budget and not self._has_succeeded
            if attempts >= max_attempts or never_succeeded or (retry_after or 0) > _LONGEST_WAIT:
                raise InputError(
                    f"The server at {self.host} {problem.rstrip('. ')}. The audit stopped after "
                    f"{wording.plural(attempts, 'try', 'tries')}. Run it again to resume from any "
                    "replies in the cache."
                )
            backoff = _FIRST_WAIT * 2 ** (attempts - 1) * random.uniform(0.75, 1.25)
            self.stopped.wait(backoff if retry_after is None else retry_after)
