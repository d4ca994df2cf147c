"""The base class of all settings, and the constrained types that their fields share."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from iclaudit.support.errors import InputError, suggest

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
# A tuple of values, for which a config may also give a single value without a list.
Several = Annotated[tuple[T, ...], BeforeValidator(_as_list)]


class Settings(pydantic.BaseModel):
    """The base of iclaudit's pydantic settings: immutable, and refusing unknown keys and NaN."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        """Raise an error for a key that is not a field, and suggest the closest field's name."""
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    advice = suggest(str(key), cls.model_fields) if cls.model_fields else ""
                    raise ValueError(f"unknown key {key!r}. {advice}".strip())
        return values

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Return settings validated from `values`, or raise InputError at the first bad key."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] not in ("value_error", "missing"):
                message += f", not {first['input']!r:.60}"
            place = ".".join(str(part) for part in first["loc"])
            raise InputError(f"{place}: {message}" if place else message) from None

    def plain(self) -> dict[str, Any]:
        """Return the settings as a dict that holds only JSON's types."""
        return self.model_dump(mode="json")
