"""Detecting label files that no reader understands, so that their images are not taken for clear."""

import json
import os
import re
from pathlib import Path

from plumeforge.pipelines.datasets import frames_csv
from plumeforge.pipelines.datasets.labels import LabelSource
from plumeforge.pipelines.datasets.manifest import MANIFEST_FILE
from plumeforge.pipelines.imaging.codecs import IMAGE_SUFFIXES

TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".xml", ".csv", ".tsv", ".txt")
BINARY_SUFFIXES = (".parquet", ".xlsx", ".xls", ".ods", ".mat", ".npy", ".npz", ".pkl", ".h5")
RECORD_SUFFIXES = (".tfrecord", ".record", ".arrow")
NON_LABEL_FILE = re.compile(r"readme|licen[sc]e|citation|classes\.txt|label_?map", re.IGNORECASE)
LABEL_FILE = re.compile(r"annot|ground.?truth|(?<![a-z])(labels?|b?box(es)?|instances|coco|gt)(?![a-z])", re.IGNORECASE)
LABEL_CONTENT = re.compile(r"smoke|label|annot|box|polygon|x_?min|class|categor|region|shape|points", re.IGNORECASE)
FILE_NAME_AND_NUMBER = re.compile(r"\A[^\n]+\.[a-z]{3,4}[ \t,;]+\d", re.IGNORECASE)
TOKEN = re.compile(r"""[^"'<>,;:=|/\\\t\r\n]+""")
SAMPLE_BYTES = 1_000_000


def find_unknown_label_files(source: LabelSource) -> dict[Path, str]:
    """Return the unrecognized files that seem to hold labels, each with the cause."""
    causes = {}
    video_stems = {video.stem.lower() for video in source.index.videos}
    for path in source.index.filter_by_suffix(*TEXT_SUFFIXES, *BINARY_SUFFIXES, *RECORD_SUFFIXES):
        is_own_file = path.name.lower() in (frames_csv.FILE_NAME, MANIFEST_FILE)
        if is_own_file or path in source.recognized_files or NON_LABEL_FILE.match(path.name):
            continue
        if _seems_to_hold_labels(source, path, video_stems):
            causes[path] = source.parse_errors.get(path, "label file in an unknown format")
    return causes


def is_sidecar(source: LabelSource, path: Path) -> bool:
    """Return whether `path` is named after an image, as a.xml and a.jpg.json are."""
    stem, suffix = os.path.splitext(path.stem)
    return source.matcher.has_image_stem(stem if suffix.lower() in IMAGE_SUFFIXES else path.stem)


def _seems_to_hold_labels(source: LabelSource, path: Path, video_stems: set[str]) -> bool:
    suffix = path.suffix.lower()
    if suffix in RECORD_SUFFIXES or LABEL_FILE.search(source.index.get_relative_name(path)):
        return True
    if suffix in BINARY_SUFFIXES:
        return path in source.parse_errors
    try:
        with path.open("rb") as file:
            sample = file.read(SAMPLE_BYTES)
    except OSError:
        return is_sidecar(source, path)
    text = sample.decode(json.detect_encoding(sample), errors="replace")
    if all(line.lower().endswith(IMAGE_SUFFIXES) for line in text.strip().splitlines()) and text.strip():
        return False  # A list of images, such as Darknet's train.txt.
    has_label_content = bool(LABEL_CONTENT.search(text) or FILE_NAME_AND_NUMBER.match(text))
    if is_sidecar(source, path) or path.stem.lower() in video_stems:
        return has_label_content or path in source.parse_errors or suffix == ".txt"
    if path in source.parse_errors and suffix in (".json", ".xml") and (has_label_content or not text.strip("\0 \n")):
        return True  # It may be truncated before its first image name.
    if not has_label_content:
        return False
    tokens = {word for token in TOKEN.findall(text) for word in (token.strip(), *token.split())}
    stems = (os.path.splitext(token)[0] for token in tokens if not token.replace(".", "").isdigit())
    return any(source.matcher.has_image_stem(stem) or stem.lower() in video_stems for stem in stems)
