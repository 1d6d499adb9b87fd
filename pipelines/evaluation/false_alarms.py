"""The dataset of `evaluate --false-alarms`, which every evaluation extends.

The first evaluation writes a VOC dataset at the root, and later ones write theirs to `0002/`, `0003/` and so on.
The whole directory reads as one dataset, and files that the user has reviewed are never rewritten.
"""

import logging
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.datasets.writing import write_dataset
from plumeforge.pipelines.outputs import MARKER_FILE, OutputDirectory

logger = logging.getLogger(__name__)

FRAME_HASHES_FILE = ".frame-hashes"
"""Lists the frames that an evaluation saved, so that none is saved twice or returns after the user deletes it."""


def _hash_frame(frame: Frame) -> str:
    return hash_value([frame.digest, frame.camera, frame.time])


def _get_unused_directory(root: Path) -> Path:
    if all(path.name == MARKER_FILE for path in root.iterdir()):
        return root
    candidates = (root / f"{number:04d}" for number in count(2))
    return next(path for path in candidates if not path.exists())


def save_false_alarms(frames: Iterable[Frame], output_directory: OutputDirectory) -> None:
    """Add the `frames` that no earlier evaluation saved to `output_directory`."""
    root = output_directory.create_marker()
    hash_files = [*root.glob(FRAME_HASHES_FILE), *root.glob(f"*/{FRAME_HASHES_FILE}")]
    saved_hashes = {frame_hash for path in hash_files for frame_hash in path.read_text(encoding="ascii").split()}
    new_frames = [frame for frame in frames if _hash_frame(frame) not in saved_hashes]
    if new_frames:
        with OutputDirectory(_get_unused_directory(root), "evaluate").add_files() as directory:
            write_dataset(new_frames, directory, "voc")
            directory.write_file(FRAME_HASHES_FILE, "\n".join(map(_hash_frame, new_frames)))
    logger.info("%s: added %d false alarms", root, len(new_frames))
