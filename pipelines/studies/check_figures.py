"""The pictures of the check before deploying: a map of each camera's fires, and an animation of its alarms."""

import io

import numpy as np
from PIL import Image, ImageDraw

from plumeforge.pipelines.datasets.frames import decode_mask
from plumeforge.pipelines.evaluation.alarm_metrics import SECONDS_PER_MINUTE
from plumeforge.pipelines.imaging.drawing import draw_boxes
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.studies.check import CheckedClip
from plumeforge.pipelines.studies.result_types import Outcome

FIGURE_SIDE_PX = 640
HATCH_GAIN = 0.6
HATCH_PERIOD_PX = 10
MARKER_RADIUS_PX = 12
MARKER_COLOURS: dict[Outcome, str] = {"found": "#1a7f37", "late": "#b86e00", "missed": "#d1242f"}
FONT_SIZE_PX = 15
CAPTION_MARGIN_PX = 8
FRAME_DURATION_MS = 500
LAST_FRAME_DURATION_MS = 2000
WEBP_QUALITY = 70


def _resize_for_figure(image_HW3: np.ndarray) -> np.ndarray:
    """Enlarge or shrink an image to the figures' size, so that markers and text have one size."""
    scale = FIGURE_SIDE_PX / max(image_HW3.shape[:2])
    return resize_image(image_HW3, round(scale * image_HW3.shape[1]), round(scale * len(image_HW3)))


def draw_map(clips: list[CheckedClip]) -> np.ndarray:
    """Mark the fires of one view's `clips` with their minutes to alarm, and hatch where none can be placed."""
    image_HW3 = _resize_for_figure(clips[0].predictions[0].frame.read_pixels())
    height, width = image_HW3.shape[:2]
    is_ground = resize_image(decode_mask(clips[0].ground_mask.read()).astype(np.uint8), width, height) > 0
    is_hatch = (np.arange(height)[:, None] + np.arange(width)) % HATCH_PERIOD_PX < 2
    gain_HW = np.where(is_hatch & ~is_ground, HATCH_GAIN, 1)
    canvas = Image.fromarray((image_HW3 * gain_HW[..., None]).astype(np.uint8))
    draw = ImageDraw.Draw(canvas)
    for fire in (fire for clip in clips for fire in clip.fires):
        x = float(np.clip(fire["x"] * width, MARKER_RADIUS_PX, width - MARKER_RADIUS_PX))
        y = float(np.clip(fire["y"] * height, MARKER_RADIUS_PX, height - MARKER_RADIUS_PX))
        minutes = fire["minutes_to_alarm"]
        draw.circle((x, y), MARKER_RADIUS_PX, MARKER_COLOURS[fire["outcome"]], "white", 2)
        draw.text((x, y), "X" if minutes is None else f"{minutes:.0f}", "white", anchor="mm", font_size=FONT_SIZE_PX)
    return np.asarray(canvas)


def encode_animation(clip: CheckedClip) -> bytes:
    """Return `clip` as an animated WebP. An alarm's box stays from the frame that raised it."""
    pictures = []
    alarms_N5 = np.zeros((0, 5))
    for prediction, new_alarms_N5 in zip(clip.predictions, clip.alarms, strict=True):
        frame = prediction.frame
        image_HW3 = _resize_for_figure(frame.read_pixels())
        scale = image_HW3.shape[1] / frame.width
        alarms_N5 = np.vstack([alarms_N5, new_alarms_N5 * (scale, scale, scale, scale, 1)])
        picture = Image.fromarray(draw_boxes(image_HW3, detections=alarms_N5.tolist()))
        caption = f"Synthetic fires, minute {(frame.seconds or 0) / SECONDS_PER_MINUTE:.0f}"
        position = (CAPTION_MARGIN_PX, picture.height - CAPTION_MARGIN_PX)
        ImageDraw.Draw(picture).text(
            position, caption, "white", anchor="ld", font_size=FONT_SIZE_PX, stroke_width=2, stroke_fill="black"
        )
        pictures.append(picture)
    durations_ms = [FRAME_DURATION_MS] * (len(pictures) - 1) + [LAST_FRAME_DURATION_MS]
    buffer = io.BytesIO()
    pictures[0].save(
        buffer, "WEBP", save_all=True, append_images=pictures[1:], duration=durations_ms, quality=WEBP_QUALITY
    )
    return buffer.getvalue()
