"""Settings that select the user's datasets."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field

from plumeforge.cluster.settings import Settings
from plumeforge.pipelines.recipes.ranges import FactorRange, Fraction, PathString

MAX_TILE_COUNT = 10_000_000
MAX_BACKGROUND_COUNT = 10_000_000
# An extra dataset's name becomes a key of an arm's results, next to these.
RESERVED_DATASET_NAMES = ("val", "test", "held_out", "traces", "model", "intervals", "seeds")


def _check_time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError("expected an IANA time zone name such as Europe/Paris") from error
    return name


def _check_dataset_name(name: str) -> str:
    if name in RESERVED_DATASET_NAMES:
        raise ValueError(f"expected a name other than {', '.join(RESERVED_DATASET_NAMES)}")
    return name


class DataSettings(Settings):
    root: PathString = "."
    """Directory that relative dataset paths start from. It is itself relative to the working directory."""
    rendered: bool = False
    """Render the detection study's backgrounds and its train, val and test sets instead of reading them."""
    backgrounds: PathString | list[PathString] | None = None
    """Directories of clear frames of the cameras to protect. They may come from the sites of `val` and `test`."""
    max_backgrounds: int = Field(default=1500, ge=1, le=MAX_BACKGROUND_COUNT)
    """Backgrounds to train on. Of a larger archive, clips are sampled across cameras, days and hours."""
    negatives: PathString | list[PathString] | None = None
    """Directories of more clear frames, such as an earlier model's false alarms. None of them is held out."""
    train: PathString | None = None
    """Labelled dataset of real frames to train on. In the classification study, the target domain."""
    val: PathString | None = None
    """Labelled dataset that selects the best arm or trial. It has no site or image in common with `train`."""
    test: PathString | None = None
    """Labelled dataset for the reported metrics. It has no site or image in common with `train` or `val`."""
    masks: PathString | None = None
    """Dataset with smoke masks or polygons, to train MEF-GAN on and to take real outlines from."""
    masks_test: PathString | None = None
    """Dataset with smoke masks on which MEF-GAN's image quality is measured."""
    extra: dict[Annotated[str, AfterValidator(_check_dataset_name)], PathString] = {}
    """Further labelled datasets to score, by name."""
    smoke_classes: list[str] = []
    """Class names that mean smoke, in addition to those that are recognized."""
    licences: list[str] = []
    """Licence statements of the data, copied into every model's `model.json`."""
    time_zone: Annotated[str, AfterValidator(_check_time_zone)] = "UTC"
    """IANA time zone of frame times that have no UTC offset, such as `America/Los_Angeles`."""
    path_pattern: str | None = None
    """Position of the camera and time in a frame's path, such as `{camera}/%Y/%m/%d/%H%M`. Null infers them."""


class DomainSettings(Settings):
    source: PathString | None = None
    """Labelled dataset to use as the source domain instead of synthetic smoke, relative to `data.root`."""
    source_on: Literal["backgrounds", "wildland"] = "backgrounds"
    """What the source domain's smoke is composited on: `data.backgrounds`, or rendered landscapes."""
    source_tiles: int = Field(default=900, ge=1, le=MAX_TILE_COUNT)
    """Tiles per class in the synthetic source domain."""
    synthetic_clear_share: Fraction = 0
    """Fraction of the source's clear tiles that come from synthetic frames without smoke, and not from backgrounds."""
    zoom: FactorRange = (0.85, 1.2)
    """Uniform range of the scale at which a source tile is cut from a 640 px frame. At 0.5 it spans the height."""
    windowed: list[str] = []
    """Names in `data.extra` of clear frames that are scored in 256 px windows, and not whole."""
    target_tiles: int = Field(default=1, ge=1, le=MAX_TILE_COUNT)
    """Minimum size of the target domain. A smaller `data.train` is extended with augmented copies."""
