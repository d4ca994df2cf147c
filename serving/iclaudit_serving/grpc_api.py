"""The embedded server's gRPC API: TF Serving's PredictionService and ModelService."""

import contextlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

from iclaudit_serving.calls import Call
from iclaudit_serving.errors import ServingError
from iclaudit_serving.service import Service


@contextlib.contextmanager
def _errors_as_grpc_status(context: grpc.ServicerContext) -> Iterator[None]:
    """Abort the RPC with the code and message of a `ServingError` raised in the `with` block."""
    try:
        yield
    except ServingError as error:
        context.abort(error.code, str(error))


def _unimplemented(_: Any, request: Any, context: grpc.ServicerContext) -> None:
    """Abort the RPC as UNIMPLEMENTED, without the traceback that gRPC's generated stubs log."""
    context.abort(grpc.StatusCode.UNIMPLEMENTED, "The embedded server does not offer this method.")


class _Servicer:
    """The handlers of TF Serving's gRPC methods, which pass each request on to a `Service`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:  # noqa: N802
        remaining = context.time_remaining()
        deadline = math.inf if remaining is None else time.monotonic() + remaining
        with _errors_as_grpc_status(context):
            return self._service.predict(request, Call(deadline, lambda: not context.is_active()))

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:  # noqa: N802
        with _errors_as_grpc_status(context):
            return self._service.metadata(request)

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:  # noqa: N802
        with _errors_as_grpc_status(context):
            return self._service.status(request)

    Classify = Regress = MultiInference = HandleReloadConfigRequest = _unimplemented


def grpc_server(service: Service) -> grpc.Server:
    """Return a gRPC server that answers from `service`. It has no port and is not started."""
    threads = service.options.threads
    server = grpc.server(
        ThreadPoolExecutor(threads),
        maximum_concurrent_rpcs=threads,
        options=[
            # With port reuse, a second server would silently share the port.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", service.options.max_message_bytes),
            ("grpc.max_send_message_length", -1),
            ("grpc.keepalive_time_ms", 30_000),  # Pings detect clients that have vanished.
        ],
    )
    servicer = _Servicer(service)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(servicer, server)
    return server
