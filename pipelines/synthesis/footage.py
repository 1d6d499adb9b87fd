"""Stored frames as footage: the consecutive frames of each view, with one skyline for all of them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import read_rows
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.imaging.scenes import Scene

SEQUENCE_WEIGHT_POWER = 0.75
SKYLINE_SAMPLE_COUNT = 16
SKYLINE_PERCENTILE = 65  # Cloud draws a frame's skyline upwards, so a low one is more probably right.
CACHE_ENTRY_COUNT = 1024


def group_sequences(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Return the frames of each sequence of each view, in time order."""
    ordered_frames = sorted(frames, key=lambda frame: (frame.time or 0, frame.name))
    return list(group_items(ordered_frames, attrgetter("camera", "view", "sequence", "width", "height")).values())


def sample_sequence(sequences: list[list[Frame]], rng: np.random.Generator) -> list[Frame]:
    """Sample a sequence. A long one is more probable, but less than in proportion to its length."""
    weights = np.array([len(sequence) for sequence in sequences]) ** SEQUENCE_WEIGHT_POWER
    return sequences[rng.choice(len(sequences), p=weights / weights.sum())]


class SceneIndex:
    """The output of the scene analysis stage."""

    def __init__(self, scenes: StoragePath):
        blobs = {row["digest"]: row["scene"] for row in read_rows(scenes)}
        self._load_scene = lru_cache(CACHE_ENTRY_COUNT)(lambda digest: Scene.from_bytes(blobs[digest].read()))

    def get_scene(self, frame: Frame, sequence: list[Frame]) -> Scene:
        """Return the scene of `frame`, with the ridges on which its `sequence` agrees if that is a fixed view."""
        scene = self._load_scene(frame.digest)
        if frame.sequence is None:
            return scene
        others = sequence[:: max(1, len(sequence) // SKYLINE_SAMPLE_COUNT)]
        ridges = np.array([self._load_scene(other.digest).ridges for other in others])
        return replace(scene, ridges=np.percentile(ridges, SKYLINE_PERCENTILE, axis=0))
