"""HTTP beneath the REST API: connections, and bodies of a bounded size."""

import contextlib
import gzip
import io
import json
import selectors
import socket
import zlib
from typing import Any

from cheroot import wsgi
from werkzeug import Request
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge

from iclaudit_serving.errors import Code, ServingError, invalid
from iclaudit_serving.options import Options

HAS_HUNG_UP = "iclaudit.has_hung_up"  # In a request's environment: a function that tells.
# Parsed, a value takes up to 100 bytes, however few it was written in.
_MESSAGE_BYTES_A_VALUE = 12
_DISCARD_BYTES = 2**20


class _Gateway(wsgi.Gateway_10):
    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self.env[HAS_HUNG_UP] = self._has_hung_up

    def _has_hung_up(self) -> bool:
        connection = self.req.conn.socket
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(connection, selectors.EVENT_READ)
                return bool(selector.select(0)) and not connection.recv(1, socket.MSG_PEEK)
        except (OSError, ValueError):
            return True

    def _unread_bytes(self) -> int:
        return int(getattr(self.req.rfile, "remaining", 0))

    def start_response(self, *arguments: Any) -> Any:
        # To keep the connection, cheroot would read all of a refused body before it answers.
        if self._unread_bytes() > _DISCARD_BYTES:
            self.req.close_connection = True
        return super().start_response(*arguments)

    def respond(self) -> None:
        super().respond()
        # Closing with data unread would reset the connection, and lose the answer.
        with contextlib.suppress(OSError):
            while self._unread_bytes() and self.req.rfile.read(_DISCARD_BYTES):
                pass


def http_server(address: tuple[str, int], application: Any, options: Options) -> Any:
    server = wsgi.Server(
        address,
        application,
        numthreads=options.threads,
        request_queue_size=128,
        shutdown_timeout=options.shutdown_grace_seconds,
    )
    server.gateway = _Gateway
    return server


def read_json(request: Request, max_bytes: int) -> Any:
    too_large = ServingError(Code.RESOURCE_EXHAUSTED, f"The body is over {max_bytes} bytes.")
    request.max_content_length = max_bytes + 1
    try:
        text = request.get_data(cache=False)
        if len(text) <= max_bytes and "gzip" in request.headers.get("Content-Encoding", ""):
            text = gzip.GzipFile(fileobj=io.BytesIO(text)).read(max_bytes + 1)
    except RequestEntityTooLarge:
        raise too_large from None
    except (ClientDisconnected, OSError, EOFError, zlib.error) as error:
        raise invalid(f"Cannot read the body: {error}") from None
    if len(text) > max_bytes:
        raise too_large
    max_values = max(max_bytes // _MESSAGE_BYTES_A_VALUE, 2**20)
    if sum(map(text.count, b",:[{")) > max_values:
        raise ServingError(Code.RESOURCE_EXHAUSTED, f"The body has over {max_values} values.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"JSON parse error: {error}") from None
