"""Command-line flags and their help, generated from the fields of pydantic settings classes."""

from collections.abc import Iterable
from typing import Any

from absl import flags
from pydantic import BaseModel

from iclaudit.support.options import with_default


class _NumberOrWord(flags.ArgumentParser[int | str]):
    """A flag parser that reads digits as an integer, and keeps a word such as "all" as it is."""

    def parse(self, argument: Any) -> int | str:
        return int(argument) if str(argument).isdecimal() else str(argument)


def _alternatives(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the JSON Schema of each type that a field's `schema` allows, other than null."""
    return [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]


def _parser(schema: dict[str, Any]) -> flags.ArgumentParser[Any]:
    """Return the absl parser that enforces the type and limits in a field's JSON `schema`."""
    match _alternatives(schema):
        case [{"enum": choices}]:
            return flags.EnumParser(choices, case_sensitive=False)
        case [{"type": "integer"} as form]:
            exclusive_maximum = form.get("exclusiveMaximum")
            maximum = exclusive_maximum - 1 if exclusive_maximum else form.get("maximum")
            return flags.IntegerParser(form.get("minimum"), maximum)
        case [{"type": "number"} as form]:
            return flags.FloatParser(form.get("minimum"), form.get("maximum"))
        case [{"type": "array"}]:
            return flags.ListParser()
        case [{"type": "integer"}, {"type": "string"}]:
            return _NumberOrWord()
    return flags.ArgumentParser()


def _field_schemas(settings: Iterable[type[BaseModel]]) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each field of the classes in `settings`, by flag name."""
    schemas = [each.model_json_schema()["properties"] for each in settings]
    return {name: field for schema in schemas for name, field in schema.items()}


def defined(settings: Iterable[type[BaseModel]]) -> flags.FlagValues:
    """Return a new, unparsed set of absl flags, one for each field of the classes in `settings`."""
    values = flags.FlagValues()  # type: ignore[no-untyped-call]
    for name, field in _field_schemas(settings).items():
        definition = (name, field["default"], field["description"], values)
        if field.get("type") == "boolean":
            flags.DEFINE_bool(*definition)
        elif field.get("repeatable"):
            flags.DEFINE_multi_string(*definition)
        else:
            flags.DEFINE(_parser(field), *definition)
    return values


def _describe(schema: dict[str, Any]) -> str:
    """Return a flag's help from its JSON `schema`: its meaning, permitted values and default."""
    description = schema["description"]
    match _alternatives(schema):
        case [{"enum": choices}]:
            # A punctuation mark is quoted, or it could not be told from the list's own.
            shown = [each if each.isidentifier() else repr(each) for each in choices]
            description += f" One of: {', '.join(shown)}."
    return with_default(description, schema["default"])


def help_text(settings: Iterable[type[BaseModel]]) -> str:
    """Return the help for the flags of the classes in `settings`, grouped under their headings."""
    groups: dict[str, list[str]] = {}
    for name, field in _field_schemas(settings).items():
        entry = f"--{name}: {_describe(field)}"
        groups.setdefault(field["group"], []).append(flags.text_wrap(entry, 100, "      ", "  "))
    groups["Other flags"] = ["  --flagfile: Read more flags from a file, one on each line."]
    return "\n\n".join("\n".join([f"{heading}:", *group]) for heading, group in groups.items())
