"""The embedded server's options, under TF Serving's names where it has them, and the limits."""

import dataclasses

# What an export's graph takes in one run.
MAX_BATCH = 4096
MAX_RADII = 64
MAX_ROWS = 4096
MAX_STEPS = 10_000
MAX_SAMPLES = 2**20
MAX_WORK = 50_000_000  # Prompts × rows × steps. Above the longest search on one prompt.


@dataclasses.dataclass(frozen=True)
class Options:
    host: str = "127.0.0.1"
    port: int = 8500
    rest_api_port: int = 0
    rest_api_timeout_in_ms: int = 30_000
    model_name: str = "default"
    model_base_path: str = ""
    model_config_file: str = ""
    model_config_file_poll_wait_seconds: int = 0
    file_system_poll_wait_seconds: int = 1
    allow_version_labels_for_unavailable_models: bool = False
    max_num_load_retries: int = 5
    load_retry_interval_micros: int = 60_000_000
    enable_model_warmup: bool = True
    enable_grpc_healthcheck_service: bool = False
    monitoring_config_file: str = ""
    xla_cpu_compilation_enabled: bool = False
    tensorflow_intra_op_parallelism: int = 1
    max_message_bytes: int = 64 * 2**20
    max_batch_size: int = MAX_BATCH
    max_queue_length: int = 64
    max_work: int = MAX_WORK
    max_search_bytes: int = 640 * 2**20
    max_running_searches: int = 0
    shutdown_grace_seconds: int = 10

    @property
    def threads(self) -> int:
        """For each transport: both queues' places, and spares to refuse and to answer health."""
        return 2 * self.max_queue_length + 8

    @property
    def running_searches(self) -> int:
        import joblib  # Its count heeds a container's quota. It is too slow to load for --help.

        return self.max_running_searches or int(joblib.cpu_count())
