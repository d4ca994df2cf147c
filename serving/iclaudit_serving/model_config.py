"""Reads the config files of the stock server."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from iclaudit_serving.errors import invalid
from iclaudit_serving.options import Options

MOUNT_POINT = PurePosixPath("/models")
# tensorflow-serving-api ships no class for this message.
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
    try:
        return text_format.Parse(Path(path).read_text(encoding="utf-8-sig"), message)
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise invalid(f"Cannot read {path}: {error}") from None


def read_metrics_path(options: Options) -> str | None:
    if not options.monitoring_config_file:
        return None
    schema = text_format.Parse(_MONITORING_SCHEMA, descriptor_pb2.FileDescriptorProto())
    message = message_factory.GetMessages([schema])["Monitoring"]()
    config = _read_text_proto(options.monitoring_config_file, message).prometheus_config
    return (config.path or "/monitoring/prometheus/metrics") if config.enable else None


def read_models(options: Options, locate: Callable[[str], str] = str) -> dict[str, ModelConfig]:
    """`locate` maps a base path as it was given to the folder that it stands for."""
    if not options.model_config_file:
        if not options.model_base_path:
            raise invalid("Pass --model_config_file, or --model_name and --model_base_path.")
        base = str(Path(locate(options.model_base_path)).resolve())
        return {options.model_name: ModelConfig(name=options.model_name, base_path=base)}

    models: dict[str, ModelConfig] = {}
    listed = _read_text_proto(options.model_config_file, ModelServerConfig())
    for model in listed.model_config_list.config:
        if not model.name or model.name in models:
            raise invalid(f"Each model in {options.model_config_file} needs a name of its own.")
        model.base_path = locate(model.base_path)
        # On Windows, the container's /models/NAME is not absolute as a Path.
        if not (model.base_path.startswith("/") or Path(model.base_path).is_absolute()):
            raise invalid(f"The base_path of {model.name} must be absolute: {model.base_path!r}")
        # A config written for the container also serves in place, wherever its folder has moved.
        beside = Path(options.model_config_file).resolve().parent / Path(model.base_path).name
        if PurePosixPath(model.base_path).parent == MOUNT_POINT and beside.is_dir():
            model.base_path = str(beside)
        models[model.name] = model
    if not models:
        raise invalid(f"{options.model_config_file} lists no models.")
    return models
