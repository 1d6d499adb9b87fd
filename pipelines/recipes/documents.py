"""Parsing YAML files and command-line overrides into nested mappings, within limits of size and depth."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from plumeforge.errors import InputError

MAX_DOCUMENT_SIZE = 1_000_000
"""Bytes of a file, and characters of its contents once aliases are expanded."""
MAX_NESTING_DEPTH = 32

# Its value starts with a brace, but is not a YAML mapping.
PATH_PATTERN_KEY = "data.path_pattern"

_CONVERTED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "timestamp")}
_UNAMBIGUOUS_SCALAR = re.compile(r"true|false|[-+]?(0|[1-9]\d{0,17})?(\.\d*(e[-+]\d+)?)?", re.IGNORECASE)
_NESTING_PROBLEM = f"values are nested more than {MAX_NESTING_DEPTH} levels deep, or an alias contains itself"


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Leave `no`, `010`, `2024_07` and dates as text, for the schema to convert to the key's type."""
        tag = super().resolve(kind, value, implicit)
        if tag in _CONVERTED_TAGS and not _UNAMBIGUOUS_SCALAR.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return tag

    def construct_document(self, node: yaml.Node) -> Any:
        _check_document(node)
        return super().construct_document(node)


def _check_document(root: yaml.Node) -> None:
    """Reject duplicate keys, and aliases that expand past the limits."""
    expanded_size = 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        expanded_size += len(node.value)
        if expanded_size > MAX_DOCUMENT_SIZE:
            raise yaml.YAMLError(f"aliases expand to more than {MAX_DOCUMENT_SIZE:,} characters")
        if depth > MAX_NESTING_DEPTH:
            raise yaml.YAMLError(_NESTING_PROBLEM)
        if isinstance(node, yaml.SequenceNode):
            pending.extend((child, depth + 1) for child in node.value)
        elif isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            pending.extend((child, depth + 1) for pair in node.value for child in pair)


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    """Reject a repeated key, whose first value PyYAML would discard."""
    seen_keys = set()
    for key_node, _ in mapping.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key is a list or mapping", problem_mark=key_node.start_mark)
        if key_node.value in seen_keys:
            raise yaml.MarkedYAMLError(problem=f"{key_node.value} is given twice", problem_mark=key_node.start_mark)
        seen_keys.add(key_node.value)


def _parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError as error:
        raise InputError(f"{source}: not valid YAML: {_NESTING_PROBLEM}") from error
    except yaml.MarkedYAMLError as error:
        position = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{source}: not valid YAML{position}: {problem}") from error
    # PyYAML lets the other four escape when a value does not match its explicit tag, as in `!!int many`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from error


def find_yaml_file(name: str | Path, shipped_directory: Path) -> Path:
    """Return the file in `shipped_directory` whose stem is `name`, or else the user's file at the path `name`."""
    shipped_names = sorted(path.stem for path in shipped_directory.glob("*.yaml"))
    if str(name) in shipped_names:
        return shipped_directory / f"{name}.yaml"
    if not Path(name).is_file():
        raise InputError(f"{name}: no such file, nor one of {', '.join(shipped_names)}")
    return Path(name)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping."""
    if path.stat().st_size > MAX_DOCUMENT_SIZE:
        raise InputError(f"{path}: larger than the limit of {MAX_DOCUMENT_SIZE:,} bytes")
    document = _parse_yaml(path.read_bytes(), path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines of `key: value`")
    return document


def merge_mappings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `changes`. An empty mapping in `changes` replaces the old value."""
    merged = dict(base)
    for key, value in changes.items():
        if value and isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = merge_mappings(merged[key], value)
        else:
            merged[key] = value
    return merged


def unflatten_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `{"a.b": 1}` to `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for dotted_key, value in flat.items():
        for key in reversed(dotted_key.split(".", MAX_NESTING_DEPTH)):
            value = {key: value}
        nested = merge_mappings(nested, value)
    return nested


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse `key.path=value` strings into a nested mapping.

    Lists, mappings, quoted text and `null` are read as YAML. Any other value stays text until the schema converts it.
    """
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of key.path=value strings; got the string {overrides!r}")
    flat = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not key:
            raise InputError(f"{override!r}: an override is key.path=value")
        is_yaml = text.startswith(("[", "{", "'", '"')) or text == "null"
        is_path_pattern = key == PATH_PATTERN_KEY and text.startswith("{")
        flat[key] = _parse_yaml(text, key) if is_yaml and not is_path_pattern else text
    return unflatten_keys(flat)
