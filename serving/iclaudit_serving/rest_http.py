"""HTTP beneath the REST API: connections, and uploads of a bounded size and time."""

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

from iclaudit_serving.calls import Places
from iclaudit_serving.errors import Code, ServingError, invalid, too_much
from iclaudit_serving.options import Options

HAS_HUNG_UP = "iclaudit.has_hung_up"  # In a request's environment: a function that tells.
# Parsed, a value takes up to 100 bytes, however few it was written in.
_MESSAGE_BYTES_A_VALUE = 12
_DISCARD_BYTES = 2**20
_UPLOAD_THREADS = 128  # Beside those of the requests that have arrived.
_PIECE_BYTES = 2**16
_LARGE_UPLOAD_BYTES = 2**20
_UPLOAD = "iclaudit.upload"


class LateUploadError(ServingError):
    """The client, and not the server, was too slow."""


class _Upload:
    """A socket's incoming side, with a deadline. Its own timeout starts anew at every byte."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.deadline = 0.0
        self.is_late = False

    def recv_into(self, buffer: Any) -> int:
        usual = self._socket.gettimeout()
        left = self.deadline - time.monotonic()
        try:
            if left <= 0:
                raise TimeoutError("timed out")  # By these words cheroot knows to answer 408.
            self._socket.settimeout(min(left, usual or left))
            return self._socket.recv_into(buffer)
        except TimeoutError:
            self.is_late = True
            raise
        finally:
            self._socket.settimeout(usual)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)


class _Connection(http.HTTPConnection):
    def __init__(self, server: Any, connection: socket.socket, makefile: Any) -> None:
        super().__init__(server, connection, makefile)
        self.upload = _Upload(connection)
        self.rfile = makefile(self.upload, "rb", self.rbufsize)

    def communicate(self) -> bool:
        """Called for each request, so the deadline covers its headers and its body."""
        self.upload.deadline = time.monotonic() + self.server.upload_seconds
        return bool(super().communicate())  # type: ignore[no-untyped-call]


class _Gateway(wsgi.Gateway_10):
    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self.env[HAS_HUNG_UP] = self._has_hung_up
        self.env[_UPLOAD] = request.conn.upload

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
        if self._unread_bytes() > _DISCARD_BYTES or self.req.conn.upload.is_late:
            self.req.close_connection = True
        return super().start_response(*arguments)

    def respond(self) -> None:
        super().respond()
        # Closing with data unread would reset the connection, and lose the answer.
        with contextlib.suppress(OSError):
            while self._unread_bytes() and self.req.rfile.read(_DISCARD_BYTES):
                pass


def http_server(address: tuple[str, int], application: Any, options: Options) -> Any:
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


def receive(request: Request, max_bytes: int, large_uploads: Places) -> bytes:
    """The body as it was sent. Once much has come it takes a place, so that memory is bounded."""
    request.max_content_length = max_bytes + 1
    body = io.BytesIO()
    try:
        while body.tell() < _LARGE_UPLOAD_BYTES:
            if not body.write(request.stream.read(_PIECE_BYTES)):
                return body.getvalue()
        with large_uploads.held():
            shutil.copyfileobj(request.stream, body, _PIECE_BYTES)
        return body.getvalue()
    except RequestEntityTooLarge:
        raise too_much(f"The body is over {max_bytes} bytes.") from None
    except (ClientDisconnected, OSError) as error:
        if request.environ[_UPLOAD].is_late:
            message = "The request did not arrive in time (--rest_api_timeout_in_ms)."
            raise LateUploadError(Code.DEADLINE_EXCEEDED, message) from None
        raise invalid(f"Cannot read the body: {error}") from None


def parse_json(text: bytes, encoding: str, max_bytes: int) -> Any:
    try:
        if len(text) <= max_bytes and "gzip" in encoding:
            text = gzip.GzipFile(fileobj=io.BytesIO(text)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise invalid(f"Cannot read the body: {error}") from None
    if len(text) > max_bytes:
        raise too_much(f"The body is over {max_bytes} bytes.")
    max_values = max(max_bytes // _MESSAGE_BYTES_A_VALUE, 2**20)
    if sum(map(text.count, b",:[{")) > max_values:
        raise too_much(f"The body has over {max_values} values.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"JSON parse error: {error}") from None
