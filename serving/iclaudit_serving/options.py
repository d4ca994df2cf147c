"""The embedded server's options, and the limits on a request to an exported model."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

# The graph of an exported model refuses a request that exceeds any of these.
MAX_BATCH = 4096  # Prompts in a request.
MAX_RADII = 64  # Radii in a request for the worst distribution shift.
MAX_ROWS = 4096  # Rows in a prompt.
MAX_STEPS = 10_000  # Steps of a search.
MAX_SAMPLES = 2**20  # Prompts on which the risk under a shift is measured.
MAX_WORK = 50_000_000  # Prompts × rows × steps. This exceeds the longest search on one prompt.

# The search for the worst distribution shift gives a transformer this many prompts at a time.
SHIFT_CHUNK = 8


def _group(heading: str) -> Callable[..., Any]:
    """Return a factory of pydantic fields that `iclaudit serve --help` lists under `heading`."""

    def field(
        default: Any, description: str, minimum: int | None = None, maximum: int | None = None
    ) -> Any:
        extra: dict[str, Any] = {"group": heading}
        return Field(
            default, description=description, ge=minimum, le=maximum, json_schema_extra=extra
        )

    return field


_address = _group("Addresses")
_model = _group("Models")
_limit = _group("Limits")
_monitor = _group("Monitoring")
_ignored = _group("Accepted for compatibility with TF Serving")


class ServerOptions(BaseModel, frozen=True, extra="forbid"):
    """The flags of `iclaudit serve`, under TF Serving's names wherever it has the same flag."""

    host: str = _address(
        "127.0.0.1", "The address to listen on. The server has no TLS and no authentication."
    )
    port: int = _address(8500, "The gRPC port; 0 picks a free one.", 0, 65535)
    rest_api_port: int = _address(0, "The REST port; 0 turns the REST API off.", 0, 65535)

    model_name: str = _model("default", "The name to serve --model_base_path under.")
    model_base_path: str = _model("", "A folder of a model's numbered versions, or zoo:NAME.")
    model_config_file: str = _model(
        "", "A ModelServerConfig in protobuf text format, such as a run's export/models.config."
    )
    model_config_file_poll_wait_seconds: int = _model(
        0, "The seconds between readings of --model_config_file; 0 reads it only once.", 0
    )
    file_system_poll_wait_seconds: int = _model(
        1, "The seconds between checks for new versions; 0 turns them off.", -1
    )
    allow_version_labels_for_unavailable_models: bool = _model(
        False,
        "Let a version label name a version that is not loaded yet. A config that has labels at "
        "start-up needs this.",
    )
    max_num_load_retries: int = _model(
        5, "How many times to try again to load a version that fails to load.", 0
    )
    load_retry_interval_micros: int = _model(
        60_000_000, "The microseconds between attempts to load a version.", 0
    )
    enable_model_warmup: bool = _model(
        True,
        "Replay a version's warm-up requests before serving it. --noenable_model_warmup skips "
        "them.",
    )
    xla_cpu_compilation_enabled: bool = _model(False, "Allow models that were exported with XLA.")

    max_message_bytes: int = _limit(64 * 2**20, "The largest request, in bytes.", 1, 2**31 - 1)
    max_batch_size: int = _limit(MAX_BATCH, "The largest batch in one request.", 1)
    max_work: int = _limit(MAX_WORK, "The most prompts x rows x steps in one request.", 1)
    max_search_bytes: int = _limit(
        640 * 2**20,
        "The bytes of memory that running searches share. A search is a request to attack, "
        "attack_rows, robustness or shift.",
        1,
    )
    max_running_searches: int = _limit(
        0, "How many searches run at once; 0 runs one on each core.", 0, 1024
    )
    tensorflow_intra_op_parallelism: int = _limit(
        1,
        "The threads that requests share for large ops; 0 uses every core. With 1, each request "
        "stays on its own thread, and never waits for a shared one.",
        0,
        1024,
    )
    max_queue_length: int = _limit(
        64, "The most predictions in progress, and separately the most searches.", 1, 1024
    )
    rest_api_timeout_in_ms: int = _limit(
        30_000, "The milliseconds allowed for a REST upload, and again for its answer.", 1
    )
    shutdown_grace_seconds: int = _limit(
        10, "The process ends within this many seconds of SIGTERM.", 1, 86_400
    )

    enable_grpc_healthcheck_service: bool = _monitor(
        False, "Answer gRPC health checks (grpc.health.v1)."
    )
    monitoring_config_file: str = _monitor(
        "", "A MonitoringConfig in protobuf text format, to offer Prometheus metrics over REST."
    )

    enable_batching: bool = _ignored(False, "No effect: each request runs on its own.")
    batching_parameters_file: str = _ignored("", "No effect.")

    @property
    def threads(self) -> int:
        """The number of request-handling threads that gRPC and REST each need.

        There is one for each place in the queues of predictions and of searches. Eight spare ones
        refuse further requests and answer health checks while both queues are full.
        """
        return 2 * self.max_queue_length + 8

    @property
    def running_searches(self) -> int:
        """The number of attack, robustness or shift requests that may run at once."""
        # joblib's count of cores respects a container's quota. Its import would slow down --help.
        import joblib

        return self.max_running_searches or int(joblib.cpu_count())
