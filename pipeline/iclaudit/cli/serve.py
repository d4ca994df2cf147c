"""Usage: iclaudit serve [FLAGS]

Serves SavedModels as TF Serving does, until Ctrl-C or SIGTERM.
"""

import gc
import logging
import os
import signal
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from absl import flags

from iclaudit.support import quiet
from iclaudit.support.errors import InputError
from iclaudit_serving import memory
from iclaudit_serving.options import Options

if TYPE_CHECKING:
    from iclaudit_serving.server import Server

# Each option's help and, for a number, its limits.
_FLAGS: dict[str, tuple[str, int | None, int | None]] = {
    "host": ("The address to listen on. There is no TLS and no authentication.", None, None),
    "port": ("The gRPC port; 0 picks a free one.", 0, 65535),
    "rest_api_port": ("The REST port; 0 for none.", 0, 65535),
    "rest_api_timeout_in_ms": ("The time for a REST upload, and again for its answer.", 1, None),
    "model_name": ("The name to serve --model_base_path under.", None, None),
    "model_base_path": ("A folder of numbered versions.", None, None),
    "model_config_file": (
        "A text ModelServerConfig, such as a run's export/models.config.",
        None,
        None,
    ),
    "model_config_file_poll_wait_seconds": ("How often to read it again; 0 for never.", 0, None),
    "file_system_poll_wait_seconds": ("How often to look for new versions; 0 for never.", -1, None),
    "allow_version_labels_for_unavailable_models": ("Needed for labels at start-up.", None, None),
    "max_num_load_retries": ("How often a version that fails to load is tried again.", 0, None),
    "load_retry_interval_micros": ("The wait between those tries.", 0, None),
    "enable_model_warmup": ("Replay a version's warm-up requests before serving it.", None, None),
    "enable_grpc_healthcheck_service": ("Answer grpc.health.v1.", None, None),
    "monitoring_config_file": (
        "A text MonitoringConfig, for Prometheus on the REST port.",
        None,
        None,
    ),
    "xla_cpu_compilation_enabled": ("Allow models that were exported with XLA.", None, None),
    "tensorflow_intra_op_parallelism": (
        "Threads that requests share for large ops; 0 for every core. With 1, none waits for them.",
        0,
        1024,
    ),
    "max_message_bytes": ("The largest request.", 1, 2**31 - 1),
    "max_batch_size": ("The most rows in one request.", 1, None),
    "max_queue_length": ("The most predictions in progress, and the most searches.", 1, 1024),
    "max_work": ("The most prompts x rows x steps in one request.", 1, None),
    "max_search_bytes": ("The memory that running searches share.", 1, None),
    "max_running_searches": ("Searches that run at once; 0 for one on each core.", 0, 1024),
    "shutdown_grace_seconds": ("The process ends within this time of SIGTERM.", 1, 86_400),
}
FLAG_GROUPS = {
    "Addresses": ("host", "port", "rest_api_port"),
    "Models": (
        "model_name",
        "model_base_path",
        "model_config_file",
        "model_config_file_poll_wait_seconds",
        "file_system_poll_wait_seconds",
        "allow_version_labels_for_unavailable_models",
        "max_num_load_retries",
        "load_retry_interval_micros",
        "enable_model_warmup",
        "xla_cpu_compilation_enabled",
    ),
    "Limits": (
        "max_message_bytes",
        "max_batch_size",
        "max_work",
        "max_search_bytes",
        "max_running_searches",
        "tensorflow_intra_op_parallelism",
        "max_queue_length",
        "rest_api_timeout_in_ms",
        "shutdown_grace_seconds",
    ),
}
# Requests in flight get this share of the grace period. Ending the process takes the rest.
_DRAIN_SHARE = 0.7


def define_flags(values: flags.FlagValues) -> None:
    for name, (purpose, least, most) in _FLAGS.items():
        default = getattr(Options, name)
        if isinstance(default, bool):
            flags.DEFINE_bool(name, default, purpose, values)
        elif isinstance(default, int):
            flags.DEFINE_integer(name, default, purpose, least, most, values)
        else:
            flags.DEFINE_string(name, default, purpose, values)
    flags.DEFINE_bool(
        "enable_batching", False, "Accepted for the stock server's sake; no effect.", values
    )
    flags.DEFINE_string("batching_parameters_file", "", "Likewise.", values)


def _serve(options: Options, started: "Future[Server]", failed: "Future[None]") -> None:
    try:
        memory.share_between_threads()
        quiet.import_tensorflow()
        from iclaudit_serving import ServingError
        from iclaudit_serving.server import Server

        gc.freeze()  # A collection stops every request, and need not visit TensorFlow's modules.
        try:
            server = Server(options)
        except ServingError as error:
            raise InputError(str(error)) from None
        rest = f" and REST on {server.rest_address}" if server.rest_address else ""

        def announce() -> None:
            started.set_result(server)
            print(f"Serving gRPC on {server.address}{rest}", flush=True)

        server.serve(on_ready=announce)
    except BaseException as error:
        failed.set_exception(error)


def main(values: flags.FlagValues) -> int:
    if values.enable_batching:
        logging.getLogger(__name__).warning(
            "This server runs each request on its own, without batching."
        )
    options = Options(**{name: getattr(values, name) for name in _FLAGS})
    signals: list[int] = []

    def note(number: int, _: object) -> None:
        if signals:  # A second Ctrl-C does not wait.
            os._exit(0)
        signals.append(number)

    # Python handles signals in this thread, between its own steps. Loading a model has steps of
    # many seconds, so everything else happens in another.
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    started: Future[Server] = Future()
    failed: Future[None] = Future()
    threading.Thread(target=_serve, args=(options, started, failed), daemon=True).start()
    try:
        while not signals and not failed.done():
            time.sleep(0.05)
        if started.done():
            started.result().drain(_DRAIN_SHARE * options.shutdown_grace_seconds)
        if signals:
            os._exit(0)  # An ordinary exit would wait for a load or a request that is still going.
        failed.result()
        return 0
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
