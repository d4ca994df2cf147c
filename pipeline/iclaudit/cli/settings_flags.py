"""Makes a flag of each field of a settings class, with its default, limits, help and heading."""

from collections.abc import Iterable
from typing import Any

from absl import flags
from pydantic import BaseModel

from iclaudit.support.options import with_default


class _NumberOrWord(flags.ArgumentParser[int | str]):
    def parse(self, argument: Any) -> int | str:
        return int(argument) if str(argument).isdecimal() else str(argument)


def _parser(schema: dict[str, Any]) -> flags.ArgumentParser[Any]:
    forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
    match forms:
        case [{"enum": choices}]:
            return flags.EnumParser(choices, case_sensitive=False)
        case [{"type": "integer"} as form]:
            below = form.get("exclusiveMaximum")
            most = below - 1 if below else form.get("maximum")
            return flags.IntegerParser(form.get("minimum"), most)
        case [{"type": "number"} as form]:
            return flags.FloatParser(form.get("minimum"), form.get("maximum"))
        case [{"type": "array"}]:
            return flags.ListParser()
        case [{"type": "integer"}, {"type": "string"}]:
            return _NumberOrWord()
    return flags.ArgumentParser()


def _fields(settings: Iterable[type[BaseModel]]) -> dict[str, dict[str, Any]]:
    """Each field's JSON Schema, which says all that a flag needs in plain values."""
    schemas = [each.model_json_schema()["properties"] for each in settings]
    return {name: field for schema in schemas for name, field in schema.items()}


def defined(settings: Iterable[type[BaseModel]]) -> flags.FlagValues:
    values = flags.FlagValues()  # type: ignore[no-untyped-call]
    for name, field in _fields(settings).items():
        definition = (name, field["default"], field["description"], values)
        if field.get("type") == "boolean":
            flags.DEFINE_bool(*definition)
        elif field.get("repeatable"):
            flags.DEFINE_multi_string(*definition)
        else:
            flags.DEFINE(_parser(field), *definition)
    return values


def help_text(settings: Iterable[type[BaseModel]]) -> str:
    groups: dict[str, list[str]] = {}
    for name, field in _fields(settings).items():
        entry = f"--{name}: {with_default(field['description'], field['default'])}"
        groups.setdefault(field["group"], []).append(flags.text_wrap(entry, 100, "      ", "  "))
    groups["Other flags"] = ["  --flagfile: Read more flags from a file, one on each line."]
    return "\n\n".join("\n".join([f"{heading}:", *group]) for heading, group in groups.items())
