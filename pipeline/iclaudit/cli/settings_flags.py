"""Makes a flag of each field of a settings class, with its default, limits, help and heading."""

from typing import Any

from absl import flags
from pydantic import BaseModel


class _NumberOrWord(flags.ArgumentParser[int | str]):
    def parse(self, argument: Any) -> int | str:
        return int(argument) if str(argument).isdecimal() else str(argument)


def _parser(schema: dict[str, Any]) -> flags.ArgumentParser[Any]:
    forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
    match forms:
        case [{"enum": choices}]:
            return flags.EnumParser(choices, case_sensitive=False)
        case [{"type": "integer"} as form]:
            return flags.IntegerParser(form.get("minimum"), form.get("maximum"))
        case [{"type": "number"} as form]:
            return flags.FloatParser(form.get("minimum"), form.get("maximum"))
        case [{"type": "array"}]:
            return flags.ListParser()
        case [{"type": "integer"}, {"type": "string"}]:
            return _NumberOrWord()
    return flags.ArgumentParser()


def fields(*settings: type[BaseModel]) -> dict[str, dict[str, Any]]:
    """Each field's JSON Schema, which says all that a flag needs in plain values."""
    schemas = [each.model_json_schema()["properties"] for each in settings]
    return {name: field for schema in schemas for name, field in schema.items()}


def define(values: flags.FlagValues, *settings: type[BaseModel]) -> None:
    for name, field in fields(*settings).items():
        if field.get("type") == "boolean":
            flags.DEFINE_bool(name, field["default"], field["description"], values)
        else:
            flags.DEFINE(_parser(field), name, field["default"], field["description"], values)


def groups(*settings: type[BaseModel]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, field in fields(*settings).items():
        names.setdefault(field["group"], []).append(name)
    return names
