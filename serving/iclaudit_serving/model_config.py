"""Reads which models to serve."""

from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from iclaudit_serving.errors import invalid
from iclaudit_serving.options import Options

MOUNT_POINT = PurePosixPath("/models")


def read_text_proto(path: str, message: Any) -> Any:
    try:
        return text_format.Parse(Path(path).read_text(encoding="utf-8-sig"), message)
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise invalid(f"Cannot read {path}: {error}") from None


def read_models(options: Options) -> dict[str, ModelConfig]:
    if not options.model_config_file:
        if not options.model_base_path:
            raise invalid("Pass --model_config_file, or --model_name and --model_base_path.")
        base = str(Path(options.model_base_path).resolve())
        return {options.model_name: ModelConfig(name=options.model_name, base_path=base)}

    models: dict[str, ModelConfig] = {}
    listed = read_text_proto(options.model_config_file, ModelServerConfig())
    for model in listed.model_config_list.config:
        if not model.name or model.name in models:
            raise invalid(f"Each model in {options.model_config_file} needs a name of its own.")
        if not Path(model.base_path).is_absolute():
            raise invalid(f"The base_path of {model.name} must be absolute: {model.base_path!r}")
        # A config written for the container also serves in place, wherever its folder has moved.
        beside = Path(options.model_config_file).resolve().parent / Path(model.base_path).name
        if PurePosixPath(model.base_path).parent == MOUNT_POINT and beside.is_dir():
            model.base_path = str(beside)
        models[model.name] = model
    if not models:
        raise invalid(f"{options.model_config_file} lists no models.")
    return models
