"""What `watch` follows and where it reports, from its arguments and from the cameras file."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_names import escape_undecodable
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.videos import VIDEO_SUFFIXES
from plumeforge.pipelines.monitoring.urls import SecretUrl, parse_url
from plumeforge.pipelines.serving.alarm_pipeline import IgnoreRegion

SourceKind = Literal["directory", "video", "http", "rtsp"]

CAMERA_SCHEMES = ("http", "https", "rtsp", "rtsps")
WEBHOOK_SCHEMES = ("http", "https")
# The alarm rule's figures are measured at one frame a minute.
DEFAULT_LIVE_INTERVAL_S = 60.0
_NAMED_SOURCE = re.compile(r"([\w .+-]+)=(.+)", re.DOTALL)


@dataclass(frozen=True)
class SourceConfig:
    """The settings of one source. A source restarts when they change."""

    name: str
    kind: SourceKind
    location: Path | SecretUrl
    is_named: bool = False
    """Whether the user gave the name."""
    every_s: float | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    ca_file: Path | None = None
    fingerprint: str | None = None
    """The SHA-256 of the server's certificate, in lower-case hexadecimal."""

    @property
    def names_cameras(self) -> bool:
        """Whether the paths of the source's files may name cameras of their own."""
        return self.kind == "directory" and not self.is_named


@dataclass
class WatchConfig:
    sources: list[SourceConfig] = field(default_factory=list)
    expected_cameras: list[str] = field(default_factory=list)
    """Cameras without a source of their own, whose frames arrive in a shared directory."""
    thresholds: dict[str, float] = field(default_factory=dict)
    dead_after_s: dict[str, float] = field(default_factory=dict)
    ignore_regions: list[IgnoreRegion] = field(default_factory=list)
    webhooks: list[SecretUrl] = field(default_factory=list)
    notify_urls: list[str] = field(default_factory=list, repr=False)

    def merge_with(self, other: WatchConfig) -> WatchConfig:
        """Return the union of both configurations. Raise InputError if two sources have one name."""
        sources = self.sources + other.sources
        names = [source.name for source in sources]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"two sources have the name {name!r}; name them as CAMERA=SOURCE")
        return WatchConfig(
            sources=sources,
            expected_cameras=self.expected_cameras + other.expected_cameras,
            thresholds=self.thresholds | other.thresholds,
            dead_after_s=self.dead_after_s | other.dead_after_s,
            ignore_regions=self.ignore_regions + other.ignore_regions,
            webhooks=self.webhooks + other.webhooks,
            notify_urls=self.notify_urls + other.notify_urls,
        )


def parse_location(text: str, parameter: str, base_directory: Path) -> SourceConfig:
    """Return an unnamed source for a URL, or for a path relative to `base_directory`, which need not exist."""
    if "://" in text:
        url = parse_url(text, CAMERA_SCHEMES, parameter)
        return SourceConfig(url.host, "rtsp" if url.scheme.startswith("rtsp") else "http", url)
    path = Path(os.path.abspath(base_directory / os.path.expanduser(text)))
    if path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir():
        return SourceConfig(escape_undecodable(path.stem), "video", path)
    return SourceConfig(escape_undecodable(path.name), "directory", path)


def parse_source_arguments(
    arguments: Sequence[str], every_s: float | None, read_options: ReadOptions
) -> list[SourceConfig]:
    """Parse `[CAMERA=]SOURCE` arguments. Unnamed URLs of one host are named `host`, `host-2` and so on."""
    sources = []
    unnamed_hosts = []
    for number, argument in enumerate(arguments, start=1):
        named = None if os.path.exists(argument) else _NAMED_SOURCE.fullmatch(argument)
        text = named[2] if named else argument
        source = parse_location(text, f"source {number}", Path.cwd())
        if isinstance(source.location, Path):
            _check_path_exists(source.location, source.kind, text, number)
        if named:
            source = replace(source, name=named[1], is_named=True)
        elif isinstance(source.location, SecretUrl):
            unnamed_hosts.append(source.name)
            if unnamed_hosts.count(source.name) > 1:
                source = replace(source, name=f"{source.name}-{unnamed_hosts.count(source.name)}")
        sources.append(replace(source, every_s=every_s, read_options=read_options))
    return sources


def _check_path_exists(path: Path, kind: SourceKind, text: str, number: int) -> None:
    if path.is_dir() or (kind == "video" and path.is_file()):
        return
    may_be_url = re.search(r"[@=?:]", text) and not path.exists()
    label = f"source {number}" if may_be_url else text
    raise InputError(f"{label}: not a directory, a video, or an http, https, rtsp or rtsps URL")


def parse_ignore_arguments(arguments: Iterable[str]) -> list[IgnoreRegion]:
    """Parse `[CAMERA=]X0,Y0,X1,Y1` arguments."""
    regions = []
    for argument in arguments:
        camera, _, coordinates = argument.rpartition("=")
        try:
            x0, y0, x1, y1 = map(float, coordinates.split(","))
            regions.append(IgnoreRegion((x0, y0, x1, y1), camera or None))
        except (ValueError, InputError) as error:
            raise InputError(
                f"--ignore {argument}: expected X0,Y0,X1,Y1 in fractions of the frame, from 0 to 1, with X0 < X1 and "
                "Y0 < Y1"
            ) from error
    return regions
