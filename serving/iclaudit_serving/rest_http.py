"""The HTTP server beneath the REST API, which limits the size and duration of uploads."""

import contextlib
import gzip
import io
import json
import selectors
import shutil
import socket
import time
import zlib
from typing import Any

from cheroot import server as http
from cheroot import wsgi
from werkzeug import Request
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge

from iclaudit_serving.admission import QueueLimit
from iclaudit_serving.errors import Code, ServingError, invalid_argument, resource_exhausted
from iclaudit_serving.options import ServerOptions

# Keys of a request's WSGI environment. They hold a function that tells whether the client has
# disconnected, and the connection's `_DeadlineSocket`.
HAS_HUNG_UP = "iclaudit.has_hung_up"
_UPLOAD = "iclaudit.upload"
# A parsed JSON value takes up to 100 bytes of memory, however short its text is. So a body may have
# only one value for every so many bytes of --max_message_bytes.
_MESSAGE_BYTES_PER_VALUE = 12
_DISCARD_BYTES = 2**20  # With more of a refused body unread, the connection is closed.
_UPLOAD_THREADS = 128  # Extra threads, so that slow uploads cannot take all the others.
_READ_BYTES = 2**16
_LARGE_UPLOAD_BYTES = 2**20


class LateUploadError(ServingError):
    """The error for a request that the client did not finish sending in time (HTTP 408)."""


class _DeadlineSocket:
    """A socket wrapper whose reads fail after a fixed deadline.

    A socket's own timeout starts again with every byte, so a client that trickles never meets it.

    Attributes:
        deadline: The value of `time.monotonic()` after which reads fail.
        is_late: Whether a read has timed out.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.deadline = 0.0
        self.is_late = False

    def recv_into(self, buffer: Any) -> int:
        """Read into `buffer` as a socket does, or raise `TimeoutError` at the deadline."""
        socket_timeout = self._socket.gettimeout()
        seconds_left = self.deadline - time.monotonic()
        try:
            if seconds_left <= 0:
                # cheroot recognises a timeout by this text, which is that of a real socket's
                # timeout, and not by its type. With any other text it would answer 500, not 408.
                raise TimeoutError("timed out")
            self._socket.settimeout(min(seconds_left, socket_timeout or seconds_left))
            return self._socket.recv_into(buffer)
        except TimeoutError:
            self.is_late = True
            raise
        finally:
            self._socket.settimeout(socket_timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)


class _Connection(http.HTTPConnection):
    """A cheroot HTTP connection on which each request must arrive within a time limit."""

    def __init__(self, server: Any, connection: socket.socket, makefile: Any) -> None:
        super().__init__(server, connection, makefile)
        self.upload = _DeadlineSocket(connection)
        self.rfile = makefile(self.upload, "rb", self.rbufsize)

    def communicate(self) -> bool:
        """Read and answer one request, with a new deadline for its headers and body together."""
        self.upload.deadline = time.monotonic() + self.server.upload_seconds
        return bool(super().communicate())  # type: ignore[no-untyped-call]


class _Gateway(wsgi.Gateway_10):
    """A cheroot WSGI gateway that detects disconnected clients and disposes of unread bodies."""

    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self.env[HAS_HUNG_UP] = self._has_hung_up
        self.env[_UPLOAD] = request.conn.upload

    def _has_hung_up(self) -> bool:
        """Return whether the client has disconnected, without blocking or consuming any data."""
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
        """Start the response, and give up keep-alive if the upload is late or largely unread."""
        # To keep the connection alive, cheroot would read all of a refused body before answering.
        if self._unread_bytes() > _DISCARD_BYTES or self.req.conn.upload.is_late:
            self.req.close_connection = True
        return super().start_response(*arguments)

    def respond(self) -> None:
        """Send the response, and then read and discard the rest of the request's body."""
        super().respond()
        # Closing with data unread would reset the connection, and lose the answer.
        with contextlib.suppress(OSError):
            while self._unread_bytes() and self.req.rfile.read(_DISCARD_BYTES):
                pass


def http_server(address: tuple[str, int], application: Any, options: ServerOptions) -> Any:
    """Return a cheroot HTTP server that is not yet bound or started.

    Args:
        address: The host and port to listen on.
        application: The WSGI application to serve.
        options: The server's options, which give the number of threads and the time limits.
    """
    server: Any = wsgi.Server(
        address,
        application,
        numthreads=options.threads + _UPLOAD_THREADS,
        request_queue_size=128,
        shutdown_timeout=options.shutdown_grace_seconds,
    )
    server.gateway = _Gateway
    server.ConnectionClass = _Connection
    server.upload_seconds = options.rest_api_timeout_in_ms / 1e3
    return server


def _body_too_large(max_bytes: int) -> ServingError:
    return resource_exhausted(
        f"The body is over {max_bytes} bytes. Send it in parts, or raise the server's "
        "--max_message_bytes."
    )


def receive(request: Request, max_bytes: int, large_uploads: QueueLimit) -> bytes:
    """Read and return the raw body of an HTTP request.

    Args:
        request: The request, whose body has not been read.
        max_bytes: The limit on the body's size, which `parse_json` enforces to the byte.
        large_uploads: The limit on simultaneous uploads of over 1 MiB, which bounds their memory.

    Raises:
        ServingError: If the body is too large, late or cut off, or too many uploads are large.
    """
    request.max_content_length = max_bytes + 1
    body = io.BytesIO()
    try:
        while body.tell() < _LARGE_UPLOAD_BYTES:
            if not body.write(request.stream.read(_READ_BYTES)):
                return body.getvalue()
        with large_uploads.reserve():
            shutil.copyfileobj(request.stream, body, _READ_BYTES)
        return body.getvalue()
    except RequestEntityTooLarge:
        raise _body_too_large(max_bytes) from None
    except (ClientDisconnected, OSError) as error:
        if request.environ[_UPLOAD].is_late:
            message = (
                "The request did not arrive in time. Send it faster, or raise the server's "
                "--rest_api_timeout_in_ms."
            )
            raise LateUploadError(Code.DEADLINE_EXCEEDED, message) from None
        raise invalid_argument(f"Cannot read the body: {error}") from None


def parse_json(text: bytes, encoding: str, max_bytes: int) -> Any:
    """Decompress and parse the JSON body of a request, within limits on its size.

    Args:
        text: The raw body.
        encoding: The Content-Encoding header. Only gzip is decoded.
        max_bytes: The limit on the body's size, before and after decompression. It also limits the
            number of JSON values.

    Raises:
        ServingError: If the body is too large, or is not valid gzip or JSON.
    """
    try:
        if len(text) <= max_bytes and "gzip" in encoding:
            text = gzip.GzipFile(fileobj=io.BytesIO(text)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise invalid_argument(f"Cannot read the body: {error}") from None
    if len(text) > max_bytes:
        raise _body_too_large(max_bytes)
    max_values = max(max_bytes // _MESSAGE_BYTES_PER_VALUE, 2**20)
    # Every value but the first follows one of these characters, so they bound the count.
    if sum(map(text.count, b",:[{")) > max_values:
        raise resource_exhausted(
            f"The body has over {max_values} values. Send it in parts, or raise the server's "
            "--max_message_bytes."
        )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid_argument(f"JSON parse error: {error}") from None
