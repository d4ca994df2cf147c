"""Loading of a study's YAML config by name or path, with overrides from the command line."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from typing_extensions import override

from iclaudit.study.config.run import Config, set_dotted_key
from iclaudit.study.zoo import is_in_zoo
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.package import shipped_configs

MAX_BYTES = 2**20
MAX_VALUES = 1_000_000


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that refuses a repeated key, of which PyYAML silently keeps the last."""

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def locate(name_or_path: str) -> Path:
    """Return the file of a config, given the name of a shipped config or a path.

    Raises:
        InputError: If `name_or_path` is neither.
    """
    if name_or_path in shipped_configs():
        return shipped_configs()[name_or_path]
    if not Path(name_or_path).is_file():
        raise InputError(
            f"{name_or_path!r} is neither a file nor a shipped config. "
            f"{suggest(name_or_path, shipped_configs())}"
        )
    return Path(name_or_path)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML `text` into plain JSON values, or raise an InputError that names its `source`."""
    try:
        values = yaml.load(text, _Loader)
        # A copy through JSON expands YAML's aliases, so that an override changes one place only.
        pieces = json.JSONEncoder(default=str).iterencode(values)
        encoded = [piece for piece, _ in zip(pieces, range(MAX_VALUES), strict=False)]
        if len(encoded) == MAX_VALUES:
            raise ValueError(f"its aliases expand to over {MAX_VALUES:,} values")
        return json.loads("".join(encoded))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def _value_of(section: Any, key: str) -> Any:
    """Return `section[key]`, or None if the key is missing or `section` is no dictionary."""
    return section.get(key) if isinstance(section, dict) else None


def _values_of(section: Any) -> list[Any]:
    """Return the values of `section`, or an empty list if it is no dictionary."""
    return list(section.values()) if isinstance(section, dict) else []


def _resolve_paths(tree: dict[str, Any], folder: Path) -> None:
    """Make the file paths in the raw config `tree` absolute, in place, relative to `folder`."""
    models = _values_of(tree.get("models"))
    tasks = [tree.get("task"), *(_value_of(model, "task") for model in models)]
    tasks += _values_of(_value_of(tree.get("attack"), "tasks"))
    # Only a table's `path` is resolved, since that of a plug-in task may mean anything.
    run_kind = _value_of(tasks[0], "kind")
    tables = [task for task in tasks if (_value_of(task, "kind") or run_kind) == "table"]
    for section in (tree.get("text"), *models, *tables):
        path = _value_of(section, "path")
        if section and isinstance(path, str) and not is_in_zoo(path):
            section["path"] = str((folder / Path(path).expanduser()).resolve())


def load_config(name_or_path: str, overrides: Sequence[str] = ()) -> Config:
    """Read and validate a study's config.

    Args:
        name_or_path: The name of a shipped config, or a YAML file. Paths in the file are relative
            to the file.
        overrides: Changes of the form `dotted.key=value`, with the value in YAML. Paths in them are
            relative to the working directory.

    Raises:
        InputError: If the file or an override is not valid, or the config has nothing to run.
    """
    path = locate(name_or_path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than a config may be, which is 1 MiB.")
    tree = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} must be a mapping with keys such as `task` and `models`.")
    _resolve_paths(tree, path.parent)
    for assignment in overrides:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes dotted.key=value, not {assignment!r}.")
        set_dotted_key(tree, key.strip(), _parse_yaml(value, f"The value of {key}"))
    _resolve_paths(tree, Path.cwd())
    config = Config.parse(tree)
    if not config.expanded and config.text is None:
        raise InputError(
            f"{path} has no models. Add one, as in `models: {{ols: {{learner: ols}}}}`."
        )
    return config


def dump_config(config: Config) -> str:
    """Return `config` as YAML text, with the defaults filled in."""
    return yaml.safe_dump(config.plain(), sort_keys=False, default_flow_style=None, width=100)
