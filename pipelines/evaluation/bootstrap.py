"""Confidence intervals by resampling whole fires and seeds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from plumeforge.models import metrics
from plumeforge.pipelines.datasets.frames import Frame

RESAMPLE_COUNT = 2000
INTERVAL_PERCENTILES = (2.5, 97.5)
SECONDS_PER_DAY = 86_400

type Interval = list[float] | None
"""The lower and upper bound, or None if the rate is undefined in every resample."""


def get_fire_indices(frames: Sequence[Frame]) -> np.ndarray:
    """Return the (N,) index of every frame's fire. Sequences of one site on one day are views of one fire."""
    start_times: dict[str | None, float] = defaultdict(lambda: math.inf)
    for frame in frames:
        start_times[frame.sequence] = min(start_times[frame.sequence], frame.time or math.inf)

    def get_fire_name(frame: Frame) -> str:
        if frame.site and frame.sequence and math.isfinite(start_times[frame.sequence]):
            return f"{frame.site} {start_times[frame.sequence] // SECONDS_PER_DAY}"
        return frame.sequence or frame.name

    _, fire_indices = np.unique([get_fire_name(frame) for frame in frames], return_inverse=True)
    return fire_indices


def bootstrap_rates(counts_SN4: np.ndarray, fire_indices_N: np.ndarray) -> dict[str, np.ndarray]:
    """Return RESAMPLE_COUNT samples of Ra, Rf and Rm from the confusion counts of S seeds on N frames.

    The resamples depend only on the numbers of fires and seeds, so the samples of two arms are paired.
    """
    rng = np.random.default_rng(0)
    seed_count = len(counts_SN4)
    fire_count = fire_indices_N.max() + 1
    counts_FS4 = np.zeros((fire_count, seed_count, 4))
    np.add.at(counts_FS4, fire_indices_N, counts_SN4.transpose(1, 0, 2))
    samples = []
    for _ in range(RESAMPLE_COUNT):
        counts_S4 = counts_FS4[rng.integers(fire_count, size=fire_count)].sum(axis=0)
        counts_4 = counts_S4[rng.integers(seed_count, size=seed_count)].sum(axis=0)
        samples.append(metrics.compute_alarm_rates(*counts_4.tolist()))
    return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


def compute_confidence_interval(samples: np.ndarray) -> Interval:
    """Return the central 95% interval of the finite `samples`."""
    finite_samples = samples[np.isfinite(samples)]
    return np.percentile(finite_samples, INTERVAL_PERCENTILES).tolist() if len(finite_samples) else None


def compute_rate_intervals(samples_by_rate: Mapping[str, np.ndarray]) -> dict[str, Interval]:
    """Return the confidence interval of every rate that `bootstrap_rates` sampled."""
    return {rate: compute_confidence_interval(samples) for rate, samples in samples_by_rate.items()}
