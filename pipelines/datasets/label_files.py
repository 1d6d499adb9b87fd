"""Label files as text, JSON and XML, within the size limits."""

import json
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from plumeforge.errors import InputError

MAX_LABEL_BYTES = 1_000_000_000
MAX_XML_BYTES = 200_000_000
PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    ParseError,
    RecursionError,
    OSError,
)
"""What a reader raises on a document that does not have the structure of its format."""


def describe_error(error: Exception | str) -> str:
    return f"missing field {error}" if isinstance(error, KeyError) else str(error)


def read_text(path: Path) -> str:
    """Read a Unicode text file with `\\n` line ends. Raise ValueError if it has another encoding."""
    data = _read_bytes(path, MAX_LABEL_BYTES)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError("not UTF-8 text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    return json.loads(read_text(path))


def read_xml(path: Path) -> Element:
    """Parse an XML file. Tags are returned in lower case and without a namespace."""
    try:
        root = ElementTree.fromstring(_read_bytes(path, MAX_XML_BYTES).lstrip())
    except DefusedXmlException as error:
        raise ValueError("it declares XML entities, which are never expanded") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: over the limit of {max_bytes // 10**6} MB for a {path.suffix} label file")
    return path.read_bytes()
