"""The embedded server's life: bind, load, poll, drain."""

import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from cheroot import wsgi
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from iclaudit_serving.errors import Code, ServingError, invalid
from iclaudit_serving.grpc_api import SPARE_THREADS, grpc_server
from iclaudit_serving.model_config import read_metrics_path, read_models
from iclaudit_serving.options import Options
from iclaudit_serving.repository import Repository
from iclaudit_serving.rest_api import rest_application
from iclaudit_serving.service import Service

DRAIN_SECONDS = 30
_log = logging.getLogger(__name__)


def _resolve(host: str) -> str:
    """One address for the host. Given several, gRPC is content if any of them binds."""
    try:
        address = str(min(socket.getaddrinfo(host.strip("[]"), None))[4][0])
    except (OSError, UnicodeError) as error:
        raise invalid(f"Cannot resolve the host {host!r}: {error}") from None
    if not ipaddress.ip_address(address).is_loopback:
        _log.warning(
            "Listening on %s without TLS or authentication: whoever reaches it can use the "
            "models. Put a proxy in front, or use the stock server.",
            host,
        )
    return address


class Server:
    """Binds its ports and loads its models when made. `serve` then answers until told to stop."""

    def __init__(self, options: Options) -> None:
        self._options = options
        models = read_models(options)
        self._repository = Repository(options)
        self._repository.configure(models)
        service = Service(self._repository, options)
        application = rest_application(service, read_metrics_path(options))

        self._grpc, self._health = grpc_server(service), health.HealthServicer()
        if options.enable_grpc_healthcheck_service:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        address = _resolve(options.host)
        host = f"[{address}]" if ":" in address else address
        self._rest = None
        port = options.port
        try:
            self.address = f"{host}:{self._grpc.add_insecure_port(f'{host}:{port}')}"
            if port := options.rest_api_port:
                self._rest = wsgi.Server(
                    (address, port),
                    application,
                    numthreads=options.max_queue_length + SPARE_THREADS,
                    request_queue_size=128,
                    shutdown_timeout=DRAIN_SECONDS,
                )
                self._rest.prepare()
        except (RuntimeError, OSError):
            raise ServingError(
                Code.UNAVAILABLE,
                f"Cannot listen on {host}:{port}: the port is in use, or not open to this user. "
                "Choose another.",
            ) from None
        self.rest_address = f"http://{host}:{port}" if self._rest else None
        try:
            self._load_first_versions({name: model.base_path for name, model in models.items()})
        except ServingError:
            self._drain()
            raise

    def _load_first_versions(self, base_paths: dict[str, str]) -> None:
        for name, base_path in base_paths.items():
            if not Path(base_path).is_dir():
                raise invalid(f"The base path of {name}, {base_path}, is not a folder.")
            if Path(base_path, "saved_model.pb").exists():
                raise invalid(f"{base_path} is one version. The base path is the folder above it.")
        self._repository.poll()
        for name, base_path in base_paths.items():
            if not self._repository.knows(name):
                _log.warning("No version of %s is in %s yet. Waiting for one.", name, base_path)

    def serve(self, stop: threading.Event, on_ready: Callable[[], None]) -> None:
        for name in ("", "tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"):
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        self._grpc.start()
        if self._rest:
            threading.Thread(target=self._rest.serve, daemon=True).start()
        try:
            on_ready()
            self._poll(stop)
        finally:
            self._drain()

    def _poll(self, stop: threading.Event) -> None:
        options = self._options
        config_read = files_read = time.monotonic()
        while not stop.wait(0.1):
            now = time.monotonic()
            config_due = 0 < options.model_config_file_poll_wait_seconds <= now - config_read
            if config_due:
                config_read = now
                try:
                    self._repository.configure(read_models(options))
                except ServingError as error:
                    _log.warning("Keeping the previous model config. %s", error)
            if config_due or 0 < options.file_system_poll_wait_seconds <= now - files_read:
                self._repository.poll()
                files_read = time.monotonic()

    def _drain(self) -> None:
        """Refuses new requests, and lets those in flight finish."""
        self._health.enter_graceful_shutdown()
        stopped = self._grpc.stop(DRAIN_SECONDS)
        if self._rest:
            self._rest.stop()
        stopped.wait()
