"""Documentation generated from the recipe schema: commented YAML, and the Markdown reference of all keys."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from pydantic import BaseModel

from plumeforge.pipelines.recipes.schema import Recipe

COMMENT_WIDTH = 110
REFERENCE_HEADER = """\
# Recipe keys

Set a key in a [recipe](recipes.md) file, or on the command line as `key=value`. The defaults are those of the `cameras`
recipe; `plumeforge recipe NAME` prints another's values. Limits include their ends, unless they say "above" or "below".

This page is generated from `pipelines/recipes/` by `plumeforge recipe cameras --markdown > docs/recipe-keys.md`.
"""
TABLE_HEADER = "| Key | Type and limits | Default | Description |\n|---|---|---|---|"

type JsonSchema = Mapping[str, Any]


def _get_description(settings: BaseModel, name: str) -> str:
    return " ".join(str(type(settings).model_fields[name].description).split())


def format_commented_yaml(settings: BaseModel) -> str:
    """Format every key of `settings` as YAML, with its description as a comment above it."""
    entries = []
    for name, value in settings.model_dump(mode="json").items():
        description = _get_description(settings, name)
        comment = textwrap.fill(description, COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")
        section = getattr(settings, name)
        if isinstance(section, BaseModel):
            entries.append(f"\n{comment}\n{name}:\n{textwrap.indent(format_commented_yaml(section), '  ')}")
        else:
            flow_style = None if isinstance(value, list | dict) else False  # None puts innermost lists on one line.
            entry = yaml.safe_dump({name: value}, default_flow_style=flow_style, sort_keys=False, allow_unicode=True)
            entries.append(f"{comment}\n{entry}")
    return "".join(entries)


def _format_number(number: float) -> str:
    return f"{int(number):,}" if float(number).is_integer() else f"{number:g}"


def _describe_number(schema: JsonSchema) -> str:
    low = _format_number(schema.get("minimum", schema.get("exclusiveMinimum")))
    high = _format_number(schema.get("maximum", schema.get("exclusiveMaximum")))
    if "exclusiveMinimum" in schema:
        low = f"above {low}"
    if "exclusiveMaximum" in schema:
        high = f"below {high}"
    multiple = f", a multiple of {schema['multipleOf']}" if "multipleOf" in schema else ""
    return f"{schema['type']} from {low} to {high}{multiple}"


def _describe_type(schema: JsonSchema) -> str:
    match schema:
        case {"anyOf": alternatives}:
            return ", or ".join(_describe_type(alternative) for alternative in alternatives)
        case {"enum": choices}:
            return " or ".join(f"`{choice}`" for choice in choices)
        case {"type": "integer" | "number"}:
            return _describe_number(schema)
        case {"prefixItems": items} if all(item == items[0] for item in items):
            return f"{len(items)} values: {_describe_type(items[0])}"
        case {"prefixItems": items}:
            return ", then ".join(_describe_type(item) for item in items)
        case {"items": item, "minItems": min_count, "maxItems": max_count}:
            return f"{min_count} to {max_count} values: {_describe_type(item)}"
        case {"items": item}:
            return f"list of {_describe_type(item)}"
        case {"additionalProperties": dict(value_schema)}:
            return f"mapping to {_describe_type(value_schema)}"
        case {"type": "object"}:
            return "mapping"
        case {"maxLength": max_length}:
            return f"string of up to {max_length} characters"
    return schema["type"]


def _format_tables(settings: BaseModel, prefix: str = "") -> Iterator[str]:
    """Yield the Markdown lines of a table of the section's keys, followed by those of its subsections."""
    schemas = type(settings).model_json_schema()["properties"]
    section_names = [name for name, value in settings if isinstance(value, BaseModel)]
    yield TABLE_HEADER
    for name, value in settings.model_dump(mode="json", exclude=set(section_names)).items():
        default = value if isinstance(value, str) else json.dumps(value)
        description = _get_description(settings, name)
        yield f"| `{prefix}{name}` | {_describe_type(schemas[name])} | `{default}` | {description} |"
    for name in section_names:
        yield f"\n## `{prefix}{name}`\n\n{_get_description(settings, name)}\n"
        yield from _format_tables(getattr(settings, name), f"{prefix}{name}.")


def format_key_reference(recipe: Recipe) -> str:
    """Format the Markdown page that lists every key with its type, limits, value in `recipe` and description."""
    return "\n".join([REFERENCE_HEADER, *_format_tables(recipe)]) + "\n"
