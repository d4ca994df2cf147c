"""Usage: iclaudit serve [FLAGS]

Serves SavedModels as TF Serving does, until Ctrl-C or SIGTERM.
"""

import logging
import signal
import threading

from absl import flags

from iclaudit.support import quiet
from iclaudit.support.errors import InputError
from iclaudit_serving.options import Options

# Each option's help and, for a number, its limits.
_FLAGS: dict[str, tuple[str, int | None, int | None]] = {
    "host": ("The address to listen on. There is no TLS and no authentication.", None, None),
    "port": ("The gRPC port; 0 picks a free one.", 0, 65535),
    "rest_api_port": ("The REST port; 0 for none.", 0, 65535),
    "rest_api_timeout_in_ms": ("The deadline of a REST request.", 1, None),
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
    "max_message_bytes": ("The largest request.", 1, 2**31 - 1),
    "max_batch_size": ("The most rows in one request.", 1, None),
    "max_queue_length": ("The most predictions in progress at once.", 1, 1024),
}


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


def main(values: flags.FlagValues) -> int:
    quiet.import_tensorflow()
    from iclaudit_serving import ServingError
    from iclaudit_serving.server import Server

    if values.enable_batching:
        logging.getLogger(__name__).warning(
            "This server runs each request on its own, without batching."
        )
    try:
        server = Server(Options(**{name: getattr(values, name) for name in _FLAGS}))
    except ServingError as error:
        raise InputError(str(error)) from None
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    rest = f" and REST on {server.rest_address}" if server.rest_address else ""
    server.serve(
        stop, on_ready=lambda: print(f"Serving gRPC on {server.address}{rest}", flush=True)
    )
    return 0
