"""The gRPC transport."""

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
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        context.abort(error.code, str(error))


def _unimplemented(_: Any, request: Any, context: grpc.ServicerContext) -> None:
    # The generated methods do the same, but log a traceback each time.
    context.abort(grpc.StatusCode.UNIMPLEMENTED, "The embedded server does not offer this method.")


class _Servicer:
    def __init__(self, service: Service) -> None:
        self._service = service

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:  # noqa: N802
        remaining = context.time_remaining()
        deadline = math.inf if remaining is None else time.monotonic() + remaining
        with _as_status(context):
            return self._service.predict(request, Call(deadline, lambda: not context.is_active()))

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:  # noqa: N802
        with _as_status(context):
            return self._service.metadata(request)

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:  # noqa: N802
        with _as_status(context):
            return self._service.status(request)

    Classify = Regress = MultiInference = HandleReloadConfigRequest = _unimplemented


def grpc_server(service: Service) -> grpc.Server:
    threads = service.options.threads
    server = grpc.server(
        ThreadPoolExecutor(threads),
        maximum_concurrent_rpcs=threads,
        options=[
            ("grpc.so_reuseport", 0),  # Else a second server would silently share the port.
            ("grpc.max_receive_message_length", service.options.max_message_bytes),
            ("grpc.max_send_message_length", -1),
            ("grpc.keepalive_time_ms", 30_000),  # Finds clients that vanished without a word.
        ],
    )
    servicer = _Servicer(service)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(servicer, server)
    return server
