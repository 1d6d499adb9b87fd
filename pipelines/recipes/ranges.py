"""Constrained value types that several settings share."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field


def check_range_order(bounds: tuple[float, float]) -> tuple[float, float]:
    """Validate a `[low, high]` pair."""
    low, high = bounds
    if low > high:
        raise ValueError("expected [low, high] with low <= high")
    return bounds


def _check_region_order(region: tuple[float, float, float, float]) -> tuple[float, float, float, float]:
    x0, y0, x1, y1 = region
    if x0 >= x1 or y0 >= y1:
        raise ValueError("expected [x0, y0, x1, y1] with x0 < x1 and y0 < y1")
    return region


def _check_path(path: str) -> str:
    # An unset shell variable gives an empty path, which would select all of data.root.
    if not path or "\0" in path:
        raise ValueError("expected a path")
    try:
        Path(path).expanduser()
    except RuntimeError as error:
        raise ValueError("the user after ~ does not exist") from error
    return path


Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Factor = Annotated[float, Field(ge=0.001, le=100)]
FactorRange = Annotated[tuple[Factor, Factor], AfterValidator(check_range_order)]
Region = Annotated[tuple[Fraction, Fraction, Fraction, Fraction], AfterValidator(_check_region_order)]
"""x0, y0, x1, y1 as fractions of a frame's width and height."""
PathString = Annotated[str, AfterValidator(_check_path)]


def sample_log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    """Sample a value whose logarithm is uniform between those of the two positive `bounds`."""
    low, high = bounds
    return math.exp(rng.uniform(math.log(low), math.log(high)))
