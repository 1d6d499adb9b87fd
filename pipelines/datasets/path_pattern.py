"""Explicit path patterns, such as `{camera}/%Y/%m/%d/%H%M`, for layouts that cannot be inferred."""

import re
from datetime import datetime, tzinfo
from typing import NamedTuple

from plumeforge.errors import InputError

NAME_FIELDS = ("camera", "site", "view", "sequence")
DIRECTIVE_EXPRESSIONS = {
    "%Y": r"\d{4}",
    "%j": r"\d{3}",
    **dict.fromkeys(("%y", "%m", "%d", "%H", "%I", "%M", "%S"), r"\d\d?"),
    "%f": r"\d{1,6}",
    "%b": "[a-z]{3}",
    "%B": "[a-z]{3,9}",
    "%p": "[ap]m",
    "%z": r"Z|[+-]\d\d:?\d\d",
    "%s": r"\d{9,10}",
}
TOKEN = re.compile(r"(%.?|\{[^{}]*\}|\*)")
OPTIONAL_SUFFIX = r"(?:\.[a-z0-9]+)?"


class PatternMatch(NamedTuple):
    names: dict[str, str]
    """The values of the pattern's NAME_FIELDS."""
    time: float | None


class PathPattern:
    """Matches the last components of a path. The file suffix is optional, and `*` is any text in one component."""

    def __init__(self, pattern: str):
        self.pattern = pattern
        self._tokens: list[str] = []
        pieces = TOKEN.split(pattern.replace("\\", "/"))
        expression = "".join(self._translate_piece(piece) for piece in pieces)
        self._expression = re.compile(f"(?:^|/){expression}{OPTIONAL_SUFFIX}$", re.IGNORECASE)
        directives = {token for token in self._tokens if token in DIRECTIVE_EXPRESSIONS}
        has_day = "%j" in directives or ("%d" in directives and bool(directives & {"%m", "%b", "%B"}))
        has_date = has_day and bool(directives & {"%Y", "%y"})
        if not self._tokens:
            raise InputError(f"path_pattern={pattern!r} has no field; an example is {{camera}}/%Y/%m/%d/%H%M")
        if directives and not has_date and "%s" not in directives:
            raise InputError(f"path_pattern={pattern!r} has a time without a full date; add the year, month and day")

    def _translate_piece(self, piece: str) -> str:
        """Return the regular expression of one token or literal, and record a token that captures a value."""
        if piece == "*":
            return "[^/]*?"
        if piece == "%%":
            return "%"
        if not TOKEN.fullmatch(piece):
            return re.escape(piece)
        if piece not in DIRECTIVE_EXPRESSIONS and piece.strip("{}") not in NAME_FIELDS:
            known_tokens = " ".join([*(f"{{{name}}}" for name in NAME_FIELDS), *DIRECTIVE_EXPRESSIONS, "*"])
            raise InputError(f"path_pattern={self.pattern!r} has the unknown field {piece}; use {known_tokens}")
        self._tokens.append(piece)
        return f"({DIRECTIVE_EXPRESSIONS.get(piece, '[^/]+?')})"

    def match_path(self, path: str, zone: tzinfo) -> PatternMatch | None:
        """Return the fields of `path`, or None if it does not match or its date is invalid."""
        match = self._expression.search(path)
        if not match:
            return None
        values = dict(zip(self._tokens, match.groups(), strict=True))
        names = {name: values.pop(f"{{{name}}}") for name in NAME_FIELDS if f"{{{name}}}" in values}
        if not values:
            return PatternMatch(names, None)
        if "%s" in values:
            return PatternMatch(names, float(f"{values['%s']}.{values.get('%f', 0)}"))
        try:
            timestamp = datetime.strptime(" ".join(values.values()), " ".join(values))
        except ValueError:
            return None
        return PatternMatch(names, timestamp.replace(tzinfo=timestamp.tzinfo or zone).timestamp())
