"""The stage that turns rendered landscapes into footage: a frame a minute, with moving weather and camera noise."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import RowGenerator, map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row
from plumeforge.pipelines.datasets.frames import Frame, create_frame_row, read_stored_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.scenes import analyze_scene
from plumeforge.pipelines.synthesis.clips import DEFAULT_INTERVAL_S, DEFAULT_START_TIME_S, STILL_NOISE_STRENGTH
from plumeforge.pipelines.synthesis.fire_clips import PlumeLibrary
from plumeforge.pipelines.synthesis.weather import (
    WeatherRegion,
    perturb_camera,
    sample_cloud_shadow,
    sample_cumulus,
    sample_valley_fog,
)

FRAMES_PER_DAY = 12
UNTIMED_COPY_STRIDE = 2
SECONDS_PER_DAY = 86_400
FOG_PROBABILITY = 0.4


def _animate_still(
    stills: list[Frame], library: PlumeLibrary, adds_untimed_copies: bool, seed: int, index: int
) -> Iterator[Row]:
    still = stills[index]
    image = still.read_pixels()
    rng = np.random.default_rng([seed, int(still.image_digest, 16)])
    region = WeatherRegion(image, analyze_scene(image), np.s_[0 : still.height, 0 : still.width], library)
    effects = [sample_cloud_shadow(region, rng), sample_cumulus(region, rng)]
    if rng.random() < FOG_PROBABILITY:
        effects.append(sample_valley_fog(region, rng))

    sequence = still.name.removesuffix(".jpg")
    day = int(sequence.rpartition("/")[2])
    for minute in range(FRAMES_PER_DAY):
        pixels = image.copy()
        for draw_effect in effects:
            draw_effect(pixels, minute)
        pixels = perturb_camera(pixels, STILL_NOISE_STRENGTH, rng)
        time_s = float(DEFAULT_START_TIME_S + SECONDS_PER_DAY * day + DEFAULT_INTERVAL_S * minute)
        # With a site, all the fires that are lit in this day would count as one.
        origin = {"camera": still.camera, "sequence": sequence, "time": time_s, "seed": seed}
        row = create_frame_row(f"{sequence}/{minute:02d}.jpg", encode_jpeg(pixels), pixels, **origin)
        yield row
        if adds_untimed_copies and minute % UNTIMED_COPY_STRIDE:
            yield row | {"time": None}


def animate_landscapes(
    context: StageContext, seed: int, adds_untimed_copies: bool, stills: StoragePath, plumes: StoragePath
) -> None:
    """Write each of the rendered `stills` as a short day of footage. The clouds come from `plumes`.

    With `adds_untimed_copies`, some frames are repeated without their times, to calibrate scores without history.
    """
    frames = list(read_stored_frames(stills))

    def create_row_generator() -> RowGenerator:
        return partial(_animate_still, frames, PlumeLibrary(plumes), adds_untimed_copies, seed)

    map_rows(context, create_row_generator, len(frames), 1)
