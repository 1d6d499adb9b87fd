"""Inferring the camera and view from the names of directories and files."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from plumeforge.pipelines.datasets.timestamps import DATE, UUID

SPLITS = ("train", "val", "test")
SPLIT_DIRECTORY = re.compile(r"(train|training|val|valid|validation|test|testing)\d*", re.IGNORECASE)
GENERIC_DIRECTORY = re.compile(
    r"(jpeg)?images?|imgs?|frames|data|obj_\w+_data|.*_frames|jpe?g|png|snap(shot)?s?|videos?|clips?|dcim"
    r"|\d{3}(?-i:[A-Z_][A-Z\d_]{4})"  # A camera card's counter, such as 100MEDIA.
    r"|(batch|part|chunk|day|week|hour)[-_ ]?\d+|\d\d?h"
    r"|(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|(oct|nov|dec)(ober|ember)?)"
    r"[-_ \d]*",
    re.IGNORECASE,
)
NUMERIC_DIRECTORY = re.compile(r"[\d\W_T年月日]+")
DATE_DIRECTORY = re.compile(r"(19|20)\d\d([\W_]?\d\d){0,2}|\d\d?[\W_]\d\d?[\W_]\d+|1\d{9}(\d{3})?")
DIRECTORY_TIMESTAMP = re.compile(
    r"(?<!\d)20\d\d(?:[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d(?:[-_.:T ]?\d\d[hms]?){0,3}Z?|[-_.](?:0[1-9]|1[0-2]))(?!\d)"
)
"""A month, or a date with any time of day, inside a name such as north_2024-07-30_14h."""
IP_ADDRESS = re.compile(r"(\d{1,3}\.){3}\d{1,3}")
HPWREN_SEQUENCE_DIRECTORY = re.compile(r"\d{8}.*_([^_]+-(?:mobo|iqeye)[^_]*)")
DAHUA_CHANNEL = re.compile(r"(?:^|/)(?:(\d{3})/(?:jpg|dav)|pic_(\d{3}))(?=/|$)")
CHANNEL = re.compile(
    r"(?<![a-z\d])(?:preset|position|pos|channel|chan|ch|camera|cam|view|azimuth|az)[-_ ]?\d{1,3}(?![a-z\d])",
    re.IGNORECASE,
)
WORD = re.compile(r"[^\W_]+")
RANDOM_ID = re.compile(
    r"(?![\da-f]{12}$)(?:(?=.*\d)(?=.*[a-f])[\da-f]{8,}|(?=.*\d[a-z]+\d+[a-z])[\da-z]{8,})", re.IGNORECASE
)
"""A hash or other identifier of one file. Twelve hexadecimal digits are a MAC address, which identifies a camera."""
BRACKETED_TEXT = re.compile(r"\[[^\]]*\]")
COUNTER = re.compile(r"0\d{2,}|\d{4,}")
GENERIC_WORD = re.compile(
    r"(img|image|frame|snap|snapshot|capture|pic|picture|photo|dsc|pxl|vid|video|clip|seq|event|jpe?g|png|rf|copy|utc"
    r"|timing|motion|detection|alarm|mdalarm|schedule|manual|smoke|nosmoke|no|clear|fire)\d*",
    re.IGNORECASE,
)
"""Words that describe the file, its trigger or its label. They vary between the frames of one view."""
SEPARATORS = "-_. "


class DirectoryLayout(NamedTuple):
    names: tuple[str, ...]
    """The directory names that identify a camera and a view, outermost first."""
    channel: str | None
    sequence: str | None
    """The sequence of the directory's frames that have no time."""


def parse_directories(directories: Sequence[str], is_class: Callable[[str], bool], is_dated: bool) -> DirectoryLayout:
    """Classify the `directories` between a root and a file. `is_dated` is whether the root's own name is a date."""
    specific = [
        name
        for name in directories
        if not (SPLIT_DIRECTORY.fullmatch(name) or GENERIC_DIRECTORY.fullmatch(name) or is_class(name))
    ]
    names: list[str] = []
    for index, directory in enumerate(specific):
        if DAHUA_CHANNEL.match(directory) or (names and UUID.fullmatch(directory)):
            continue
        if IP_ADDRESS.fullmatch(directory):
            names.append(directory)
        elif not NUMERIC_DIRECTORY.fullmatch(directory):
            names.append(_remove_timestamp(directory))
        elif DATE_DIRECTORY.fullmatch(directory):
            is_dated = True
        elif not is_dated and _is_identifier(directory, index == 0, specific[index + 1 :]):
            names.append(directory)
    channel = DAHUA_CHANNEL.search("/".join(directories))
    return DirectoryLayout(
        names=tuple(filter(None, names)),
        channel=(channel[1] or channel[2]) if channel else None,
        sequence="/".join(directories) if specific else None,
    )


def _is_identifier(directory: str, is_outermost: bool, subdirectories: Sequence[str]) -> bool:
    """Tell the number of a camera or preset from a counter: it holds dates, or is outermost and not zero-padded."""
    holds_dates = any(DATE_DIRECTORY.fullmatch(name) for name in subdirectories[:1])
    return directory.isdigit() and (holds_dates or (is_outermost and not directory.startswith("0")))


def _remove_timestamp(directory: str) -> str:
    if sequence := HPWREN_SEQUENCE_DIRECTORY.fullmatch(directory):
        return sequence[1]
    pieces = (piece.strip(SEPARATORS) for piece in DIRECTORY_TIMESTAMP.split(directory))
    return "_".join(filter(None, pieces))


def find_channels(stem: str) -> list[str]:
    """Return the channels and presets that a file name states, such as ch01 or preset2."""
    return CHANNEL.findall(stem)


def find_view_names(prefix: str, suffix: str) -> list[str]:
    """Return the names in the text before and after a file name's timestamp, without counters or generic words."""
    prefix_words = [word for word in _split_words(DATE.sub("", prefix)) if not COUNTER.fullmatch(word)]
    if len(prefix_words) == 1 and prefix_words[0].isdigit():
        prefix_words = []
    suffix_words = [word for word in _split_words(CHANNEL.sub("", suffix)) if not word.isdigit()]
    return list(filter(None, ["-".join(prefix_words), "-".join(suffix_words), *find_channels(suffix)]))


def _split_words(text: str) -> list[str]:
    if not text.strip(SEPARATORS):
        return []
    words = WORD.findall(BRACKETED_TEXT.sub("_", UUID.sub("_", text)))
    return [word for word in words if not GENERIC_WORD.fullmatch(word) and not RANDOM_ID.fullmatch(word)]


def find_split(name: str) -> str | None:
    """Return train, val or test, if a directory or Parquet shard in the relative path `name` states one."""
    for directory in name.lower().split("/")[:-1]:
        word = directory.partition("-")[0] if directory.endswith(".parquet") else directory
        if SPLIT_DIRECTORY.fullmatch(word):
            return next(split for split in SPLITS if word.startswith(split))
    return None
