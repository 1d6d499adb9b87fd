"""Comparing and displaying file names."""

import re
import unicodedata

UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


def normalize_filename(name: str) -> str:
    """Return `name` in a form that ignores letter case and Unicode composition, as some file systems do."""
    return unicodedata.normalize("NFC", name).casefold()


def escape_undecodable(name: str) -> str:
    """Percent-encode the bytes of a file name that are not UTF-8, so that JSON, CSV and Parquet can store it."""
    if name.isascii():
        return name
    return UNDECODABLE_BYTE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)
