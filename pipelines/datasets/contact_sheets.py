"""Contact sheets of datasets."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.datasets.frames import Frame, read_stored_frames
from plumeforge.pipelines.datasets.mislabeled import SuspectFrame
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_boxes, draw_contact_sheet

SHEET_FRAMES = 16
SHEET_JPEG_QUALITY = 85
SUSPECT_MARGIN_FRACTION = 0.15


def draw_frame_sheet(frames: Iterable[Frame]) -> np.ndarray:
    """Draw the first SHEET_FRAMES of `frames` with their boxes, as one (H, W, 3) RGB image."""
    return draw_contact_sheet(draw_boxes(frame.read_pixels(), frame.boxes) for frame in islice(frames, SHEET_FRAMES))


def draw_suspect_sheet(suspects: Iterable[SuspectFrame]) -> np.ndarray:
    """Draw the surroundings of each suspect's patch, followed by the same area of its reference frame."""
    crops = []
    for suspect in suspects:
        margin_px = SUSPECT_MARGIN_FRACTION * suspect.frame.width
        x0, y0, x1, y1 = (np.array(suspect.box) + np.array([-1, -1, 1, 1]) * margin_px).clip(0).astype(int)
        marked_image = draw_boxes(suspect.frame.read_pixels(), [suspect.box])
        crops += [image[y0:y1, x0:x1] for image in (marked_image, suspect.reference.read_pixels())]
    return draw_contact_sheet(crops)


def write_contact_sheet(context: StageContext, frames: StoragePath) -> None:
    """Write contact-sheet.jpg of the table in the directory `frames`, as a stage."""
    sheet = draw_frame_sheet(read_stored_frames(frames))
    (context.output_path / "contact-sheet.jpg").write(encode_jpeg(sheet, SHEET_JPEG_QUALITY))
