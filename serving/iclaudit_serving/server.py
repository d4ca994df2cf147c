"""The embedded server's life cycle: bind the ports, load the models, serve, and shut down."""

import contextlib
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from iclaudit_serving.errors import Code, ServingError, invalid_argument
from iclaudit_serving.grpc_api import grpc_server
from iclaudit_serving.model_config import read_metrics_path, read_models
from iclaudit_serving.options import ServerOptions
from iclaudit_serving.repository import LoadingContext, Repository
from iclaudit_serving.rest_api import rest_application
from iclaudit_serving.rest_http import http_server
from iclaudit_serving.service import Service

# TF Serving answers health checks under the short names, and gRPC's convention is the long ones.
_HEALTH_NAMES = [
    "",
    "PredictionService",
    "ModelService",
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
]
_NOTIFY_CLIENTS_SECONDS = 0.1  # gRPC needs this to tell the clients whose calls it has ended.
_log = logging.getLogger(__name__)


def _resolve(host: str) -> str:
    """Return one IP address for `host`, and log a warning unless it is a loopback address.

    Given a name with several addresses, gRPC would report success if any one of them binds.
    """
    try:
        address = str(min(socket.getaddrinfo(host.strip("[]"), None))[4][0])
    except (OSError, UnicodeError) as error:
        raise invalid_argument(f"Cannot resolve the host {host!r}: {error}") from None
    if not ipaddress.ip_address(address).is_loopback:
        _log.warning(
            "Listening on %s without TLS or authentication: whoever reaches it can use the "
            "models. Put a proxy in front, or use the stock server.",
            host,
        )
    return address


class EmbeddedServer:
    """A model server with TF Serving's gRPC and REST APIs, which runs inside this process.

    The constructor binds the ports and loads the models. `serve` then answers requests until
    another thread calls `drain`.

    Args:
        options: The server's options.
        locate: Maps a base path as the user gave it to its folder. It must return quickly.
        wait_for_folders: Blocks until the folders of the initial models have been filled.
        loading_context: Maps a version's folder to the context manager in which it is loaded.

    Attributes:
        address: HOST:PORT of the gRPC API.
        rest_address: The URL of the REST API, or None if it is off.

    Raises:
        ServingError: If the config is invalid, a base path is wrong or a port cannot be bound.
    """

    def __init__(
        self,
        options: ServerOptions,
        locate: Callable[[str], str] = str,
        wait_for_folders: Callable[[], None] = lambda: None,
        loading_context: LoadingContext = contextlib.nullcontext,
    ) -> None:
        self._options = options
        self._locate = locate
        self._draining = threading.Event()
        models = read_models(options, locate)
        self._repository = Repository(options, loading_context)
        self._repository.configure(models)
        service = Service(self._repository, options)
        application = rest_application(service, read_metrics_path(options))

        self._grpc = grpc_server(service)
        self._health = health.HealthServicer()
        if options.enable_grpc_healthcheck_service:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        address = _resolve(options.host)
        host = f"[{address}]" if ":" in address else address
        self._rest = None
        port = options.port  # The port that is being bound, for the error message.
        try:
            self.address = f"{host}:{self._grpc.add_insecure_port(f'{host}:{port}')}"
            if options.rest_api_port:
                port = options.rest_api_port
                self._rest = http_server((address, port), application, options)
                self._rest.prepare()
        except (RuntimeError, OSError):
            raise ServingError(
                Code.UNAVAILABLE,
                f"Cannot listen on {host}:{port}: the port is in use, or not open to this user. "
                "Choose another with --port or --rest_api_port.",
            ) from None
        self.rest_address = f"http://{host}:{port}" if self._rest else None
        try:
            wait_for_folders()
            self._load_first_versions({name: model.base_path for name, model in models.items()})
        except ServingError:
            self.drain(0)
            raise

    def _load_first_versions(self, base_paths: dict[str, str]) -> None:
        """Check that each model's base path is a folder of versions, and load them at start-up."""
        for name, base_path in base_paths.items():
            if not Path(base_path).is_dir():
                raise invalid_argument(f"The base path of {name}, {base_path}, is not a folder.")
            if Path(base_path, "saved_model.pb").exists():
                raise invalid_argument(
                    f"{base_path} is one version of a model. Give the folder above it as the base "
                    "path."
                )
        self._repository.poll()

    def serve(self, on_ready: Callable[[], None]) -> None:
        """Start answering requests, call `on_ready`, and block until the server is drained."""
        for name in _HEALTH_NAMES:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        self._grpc.start()
        if self._rest:
            threading.Thread(target=self._rest.serve, daemon=True).start()
        on_ready()
        self._poll()

    def _poll(self) -> None:
        """Reread the model config and look for new versions at their intervals, until shutdown."""
        options = self._options
        config_read = files_read = time.monotonic()
        config_error = ""  # An error is logged once, and not at every poll for as long as it lasts.
        while not self._draining.wait(0.1):
            now = time.monotonic()
            config_due = 0 < options.model_config_file_poll_wait_seconds <= now - config_read
            if config_due:
                config_read = now
                try:
                    self._repository.configure(read_models(options, self._locate))
                    config_error = ""
                except ServingError as error:
                    if str(error) != config_error:
                        _log.warning("Keeping the previous model config. %s", error)
                    config_error = str(error)
            if config_due or 0 < options.file_system_poll_wait_seconds <= now - files_read:
                self._repository.poll()
                files_read = time.monotonic()

    def drain(self, seconds: float) -> None:
        """Shut down: refuse new requests, and wait up to `seconds` for those in progress."""
        deadline = time.monotonic() + seconds
        self._draining.set()
        self._health.enter_graceful_shutdown()
        stopped = self._grpc.stop(seconds)
        if self._rest:
            # After its own time limit, cheroot's `stop` waits for its workers without any limit.
            stopping = threading.Thread(target=self._rest.stop, daemon=True)
            stopping.start()
            stopping.join(seconds)
        stopped.wait(max(0, deadline - time.monotonic()) + _NOTIFY_CLIENTS_SECONDS)
