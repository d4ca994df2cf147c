"""Readers of TF Serving's model config and monitoring config files."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from iclaudit_serving.errors import invalid_argument
from iclaudit_serving.options import ServerOptions

MOUNT_POINT = PurePosixPath("/models")  # Where TF Serving's container expects its models.
# The package tensorflow-serving-api has no class for the MonitoringConfig message.
_MONITORING_SCHEMA = """
name: "monitoring.proto"
message_type {
  name: "Prometheus"
  field { name: "enable" number: 1 type: TYPE_BOOL }
  field { name: "path" number: 2 type: TYPE_STRING }
}
message_type {
  name: "Monitoring"
  field { name: "prometheus_config" number: 1 type: TYPE_MESSAGE type_name: "Prometheus" }
}
"""


def _read_text_proto(path: str, message: Any) -> Any:
    """Parse the file at `path`, in protobuf text format, into `message`, and return that."""
    try:
        return text_format.Parse(Path(path).read_text(encoding="utf-8-sig"), message)
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise invalid_argument(f"Cannot read {path}: {error}") from None


def read_metrics_path(options: ServerOptions) -> str | None:
    """Return the URL path of the Prometheus page that `options` ask for, or None if it is off."""
    if not options.monitoring_config_file:
        return None
    schema = text_format.Parse(_MONITORING_SCHEMA, descriptor_pb2.FileDescriptorProto())
    message = message_factory.GetMessages([schema])["Monitoring"]()
    config = _read_text_proto(options.monitoring_config_file, message).prometheus_config
    if not config.enable:
        return None
    return config.path or "/monitoring/prometheus/metrics"


def read_models(
    options: ServerOptions, locate: Callable[[str], str] = str
) -> dict[str, ModelConfig]:
    """Return the config of each model to serve, by name.

    Args:
        options: The server's options, which name either a config file or one model's base path.
        locate: Maps a base path as the user gave it, such as `zoo:NAME`, to its folder.

    Raises:
        ServingError: If no model is named, or the config file is unreadable or invalid.
    """
    if not options.model_config_file:
        if not options.model_base_path:
            raise invalid_argument(
                "There is no model to serve. Pass --model_config_file, or --model_name and "
                "--model_base_path."
            )
        base = str(Path(locate(options.model_base_path)).resolve())
        return {options.model_name: ModelConfig(name=options.model_name, base_path=base)}

    models: dict[str, ModelConfig] = {}
    listed = _read_text_proto(options.model_config_file, ModelServerConfig())
    for model in listed.model_config_list.config:
        if not model.name or model.name in models:
            raise invalid_argument(
                f"Each model in {options.model_config_file} needs a name of its own."
            )
        model.base_path = locate(model.base_path)
        # On Windows, the container's /models/NAME is not absolute as a Path.
        if not (model.base_path.startswith("/") or Path(model.base_path).is_absolute()):
            raise invalid_argument(
                f"The base_path of {model.name} must be absolute: {model.base_path!r}"
            )
        # A config that was written for the container names /models/NAME. If a folder NAME lies
        # beside the config, that one is served, so an export works wherever it has been moved.
        beside = Path(options.model_config_file).resolve().parent / Path(model.base_path).name
        if PurePosixPath(model.base_path).parent == MOUNT_POINT and beside.is_dir():
            model.base_path = str(beside)
        models[model.name] = model
    if not models:
        raise invalid_argument(f"{options.model_config_file} lists no models.")
    return models
