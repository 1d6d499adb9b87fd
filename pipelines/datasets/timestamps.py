"""Finding the capture time in a file's path."""

import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

DATE = re.compile(
    r"""(?<!\d) (?P<year>(?:19|20)\d\d) (?:
        (?P<separator>[-_./ 年]?) (?P<month>0[1-9]|1[0-2]) (?:(?P=separator)|月) (?P<day>0[1-9]|[12]\d|3[01]) 日?
        # Mixed separators or unpadded numbers: 2024-07/30, 202407/30, 2024/7/3.
        | (?:[-_./ ]|(?=\d\d/)) (?P<loose_month>[01]?\d) [-_./ ] (?P<loose_day>[0-3]?\d) (?!\d)
    )""",
    re.VERBOSE,
)

_HOUR = r"(?P<hour>[01]\d|2[0-3])"
_MINUTE = r"(?P<minute>[0-5]\d)"
_SECOND = r"(?P<second>[0-5]\d)"
# A fraction follows a decimal mark, or else has exactly the digits of milliseconds or microseconds.
_FRACTION = r"(?:(?:[.,]|[-_](?=\d{3}(?!\d))|(?=\d{3}(?!\d)|\d{6}(?!\d)))(?P<fraction>\d{1,9}))?"
_MERIDIEM = r"(?:[ _]?(?P<meridiem>[AP]M)(?![a-z]))?"
# A negative offset looks like a counter, so only those of the Americas are accepted.
_UTC_OFFSET = r"(?P<offset>[ _]?(?:Z|UTC)(?![a-z+-])|\+[01]\d[:_-]?[034][05](?!\d)|-(?:0[2-9]|1[01])[:_-]?[03]0(?!\d))?"
_ENDING = rf"(?!\d){_MERIDIEM}{_UTC_OFFSET}"
_PUNCTUATION = r"[-_.: \uf03a\ua789]"  # Windows and Samba substitute the last two for a colon.
# Both separators are the same, unless the first ends a directory or is a unit: 14-05-06, 14/05.06, 14h05m06.
_FIRST_SEPARATOR = rf"(?:(?P<unit>[/h时])|(?P<separator>{_PUNCTUATION}?))"
_SECOND_SEPARATOR = rf"(?(unit)(?:[/m分]|{_PUNCTUATION})|(?P=separator))"

SECOND_CLOCK = re.compile(
    rf"{_HOUR}{_FIRST_SEPARATOR}{_MINUTE}{_SECOND_SEPARATOR}{_SECOND}{_FRACTION}[s秒]?{_ENDING}", re.IGNORECASE
)
MINUTE_CLOCK = re.compile(rf"{_HOUR}(?:[/h时]|{_PUNCTUATION}){_MINUTE}(?![-.:]\d\d\b)m?{_ENDING}", re.IGNORECASE)
COMPACT_MINUTE_CLOCK = re.compile(rf"{_HOUR}{_MINUTE}{_ENDING}", re.IGNORECASE)
UNPADDED_HOUR_CLOCK = re.compile(
    rf"(?P<hour>\d)(?P<separator>[-.:]){_MINUTE}(?P=separator){_SECOND}(?!(?P=separator)\d){_ENDING}", re.IGNORECASE
)
DATE_CLOCK_SEPARATOR = re.compile(r"(?:[-_. T]|at){0,4}", re.IGNORECASE)
NUMBER_START = re.compile(r"(?<![a-su-z\d])\d|(?<!\d)(?=\d{6})\d", re.IGNORECASE)
"""Where a clock may start. The number in cam01_14_05 belongs to its name, but that in img140506 or T14-05 does not."""
UNIX_TIME = re.compile(
    r"(?<![a-z\d])[a-z]*(?P<time>(?P<seconds>1\d{9})(?:\.?(?P<fraction>(?:\d{3}){1,3}))?)(?!\d)", re.IGNORECASE
)
ONSET_OFFSET = re.compile(r"_([+-]\d{5})(?!\d)")
"""FIgLib's names are UNIXTIME_OFFSET, where OFFSET is the seconds since the plume first showed."""

UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
HASH = re.compile(rf"(?<![a-z\d])(?:{UUID.pattern}|(?=[\da-f]*\d[a-f])[\da-f]{{11,}})(?![a-z\d])", re.IGNORECASE)
HASH_FILLER = "#"


class PathTime(NamedTuple):
    time: float
    """Unix seconds."""
    start: int
    end: int
    """The span in the path of the last part of the timestamp: the clock, with a date that is next to it."""
    onset_offset_s: float | None = None


def _mask_hashes(text: str) -> str:
    """Overwrite hexadecimal hashes and UUIDs, whose digits are no time. The length is unchanged."""
    return HASH.sub(lambda match: HASH_FILLER * len(match[0]), text)


def find_path_time(text: str, suffix: str, zone: tzinfo, first_index: int = 0) -> PathTime | None:
    """Find the time in `text`, an absolute path without its `suffix`, from `first_index` on.

    The file name takes precedence over the directories. A time without a UTC offset is in `zone`.
    """
    masked_text = text[:first_index] + _mask_hashes(text[first_index:])
    stem_index = text.rfind("/") + 1
    for start in (stem_index, first_index):
        path_time = _find_calendar_time(masked_text, suffix, zone, start) or _find_unix_time(masked_text, start)
        if path_time:
            return path_time
    return None


def _find_unix_time(text: str, start: int) -> PathTime | None:
    match = UNIX_TIME.search(text, start)
    if not match:
        return None
    time = float(f"{match['seconds']}.{match['fraction'] or 0}")
    offset = ONSET_OFFSET.match(text, match.end())
    if offset:
        return PathTime(time, match.start("time"), offset.end(), float(offset[1]))
    return PathTime(time, match.start("time"), match.end())


def _find_calendar_time(text: str, suffix: str, zone: tzinfo, start: int) -> PathTime | None:
    for date in reversed(list(DATE.finditer(text, start))):
        for clock, is_adjacent in _find_clocks(text, date.end()):
            if clock.start() > date.end() and _is_counter(text, suffix, clock):
                continue
            try:
                time = _combine_date_and_clock(date, clock, zone)
            except ValueError:
                break
            return PathTime(time, date.start() if is_adjacent else clock.start(), clock.end())
    return None


def _find_clocks(text: str, date_end: int) -> Iterator[tuple[re.Match[str], bool]]:
    """Yield each candidate time of day after a date, best first, and whether it directly follows the date."""
    separator = DATE_CLOCK_SEPARATOR.match(text, date_end)
    adjacent_index = separator.end() if separator else date_end
    for pattern in (SECOND_CLOCK, MINUTE_CLOCK, COMPACT_MINUTE_CLOCK, UNPADDED_HOUR_CLOCK):
        if clock := pattern.match(text, adjacent_index):
            yield clock, True
    if text[date_end : date_end + 1].isdigit():
        return
    stem_index = max(text.rfind("/") + 1, date_end)
    if clock := UNPADDED_HOUR_CLOCK.match(text, stem_index):
        yield clock, False
    for pattern in (SECOND_CLOCK, MINUTE_CLOCK):
        # In 14/14-05-00.jpg the hour directory is not the start of the clock, so the file name is searched first.
        for start in (stem_index, date_end):
            for number in NUMBER_START.finditer(text, start):
                if clock := pattern.match(text, number.start()):
                    yield clock, False


def _is_counter(text: str, suffix: str, clock: re.Match[str]) -> bool:
    """Tell a counter such as 000001 from a time just after midnight, by the neighbouring files.

    A counter reaches 60, which no clock does, or else it starts with 1 and 2 and ends before 100.
    """
    digits = clock[0]
    if not digits.isdigit():
        return False

    def has_neighbor(number: int) -> bool:
        return os.path.exists(f"{text[: clock.start()]}{number:0{len(digits)}d}{text[clock.end() :]}{suffix}")

    return has_neighbor(60) or (has_neighbor(1) and has_neighbor(2) and not has_neighbor(100))


def _combine_date_and_clock(date: re.Match[str], clock: re.Match[str], zone: tzinfo) -> float:
    fields = clock.groupdict()
    hour = int(fields["hour"])
    if fields["meridiem"]:
        hour = hour % 12 + (12 if fields["meridiem"].upper() == "PM" else 0)
    timestamp = datetime(
        int(date["year"]),
        int(date["month"] or date["loose_month"]),
        int(date["day"] or date["loose_day"]),
        hour,
        int(fields["minute"]),
        int(fields.get("second") or 0),
        tzinfo=_parse_utc_offset(fields["offset"]) if fields["offset"] else zone,
    )
    return timestamp.timestamp() + float(f"0.{fields.get('fraction') or 0}")


def _parse_utc_offset(text: str) -> tzinfo:
    if text[0] not in "+-":
        return UTC
    offset = timedelta(hours=int(text[1:3]), minutes=int(text[-2:]))
    return timezone(-offset if text[0] == "-" else offset)
