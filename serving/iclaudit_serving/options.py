"""The embedded server's options, under TF Serving's names where it has them."""

import dataclasses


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
    max_message_bytes: int = 64 * 2**20
    max_batch_size: int = 4096
    max_queue_length: int = 64
