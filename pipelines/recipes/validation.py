"""Validating settings, with one-line messages that name the key, its value and the cause."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from plumeforge.errors import InputError

CLOSE_MATCH_RATIO = 0.75
LOOSE_MATCH_RATIO = 0.5

_value_repr = reprlib.Repr(maxlevel=2, maxstring=60)


def _list_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from _list_keys(type(field.default), f"{prefix}{name}.")


def _describe_unknown_key(key: str, model: type[BaseModel]) -> str:
    known_keys = list(_list_keys(model))
    if key in known_keys:
        section, _, name = key.rpartition(".")
        return f"{key}: in a file, nest `{name}:` under `{section}:` instead of joining them with a dot"
    suggestions = (
        difflib.get_close_matches(key, known_keys, n=1, cutoff=CLOSE_MATCH_RATIO)
        or [known_key for known_key in known_keys if known_key.endswith("." + key.rpartition(".")[2])]
        or difflib.get_close_matches(key, known_keys, n=1, cutoff=LOOSE_MATCH_RATIO)
    )
    hint = f"; did you mean {suggestions[0]}?" if suggestions else ""
    return f"unknown key {key}{hint}"


def _describe_error(error: ErrorDetails, model: type[BaseModel]) -> str:
    # pydantic adds parts with brackets, such as a union member's type, which are not keys.
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    prefix = f"{key}: " if key else ""
    cause = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    match error["type"]:
        case "extra_forbidden":
            return _describe_unknown_key(key, model)
        case "missing":
            return f"{key} is missing"
        case "value_error" if isinstance(error["input"], Mapping):  # A check across keys names its own values.
            return prefix + cause
        case "model_type" | "dict_type":
            cause = "expected a mapping such as {key: value}"
        case "list_type" | "tuple_type":
            cause = "expected a list such as [a, b]"
    return f"{prefix}{cause}; got {_value_repr.repr(error['input'])}"


def validate_settings[Model: BaseModel](model: type[Model], values: Mapping[str, Any], source: object) -> Model:
    """Return `values` as a `model`, or raise an InputError that describes the first error and starts with `source`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        description = _describe_error(error.errors()[0], model)
        raise InputError(f"{source}: {' '.join(description.splitlines())}") from error
