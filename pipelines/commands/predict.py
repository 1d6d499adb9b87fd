"""`predict`: write one JSON line for each image in a directory."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict

import numpy as np

from plumeforge.cluster.console import redirect_output, show_progress
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_index import FileIndex, index_directory
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.origins import OriginResolver
from plumeforge.pipelines.imaging.codecs import decode_image, encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_boxes
from plumeforge.pipelines.outputs import OutputDirectory, resolve_output_path
from plumeforge.pipelines.serving.batch_prediction import score_images, score_images_on_ray
from plumeforge.pipelines.serving.inference import Prediction, Predictor
from plumeforge.pipelines.serving.prediction_journal import PredictionJournal
from plumeforge.pipelines.serving.predictor import load_model
from plumeforge.pipelines.serving.streams import RecordedFrame

logger = logging.getLogger(__name__)

MIN_RAY_IMAGE_COUNT = 20_000
MAX_LINE_BYTES = 10_000


class PredictSummary(TypedDict):
    """The counts of scored images and of those with smoke, and the `file` and `cause` of each unreadable one."""

    images: int
    smoke: int
    problems: list[dict[str, str]]


def _check_replaceable(output_path: Path) -> None:
    """Raise InputError unless `output_path` is absent, empty, or an earlier output of `predict`."""
    if output_path.is_dir():
        raise InputError(f"{output_path}: is a directory; --out must name a .jsonl file")
    if not output_path.is_file():
        return
    with output_path.open("rb") as file:
        first_line = file.readline(MAX_LINE_BYTES)
    is_prediction = first_line.startswith(b'{"image": ') and b'"score": ' in first_line
    if first_line and not is_prediction:
        raise InputError(f"{output_path}: is not an output of `predict`, so it won't be overwritten")


def _format_line(path: Path, prediction: Prediction) -> str:
    fields = {name: value for name, value in asdict(prediction).items() if value is not None}
    return json.dumps({"image": str(path), **fields}) + "\n"


def _draw_detections(directory: OutputDirectory, index: FileIndex, predictions: dict[Path, Prediction]) -> None:
    with directory.replace_files():
        for path, prediction in predictions.items():
            if prediction.smoke:
                image = draw_boxes(decode_image(path.read_bytes()), detections=prediction.boxes or [])
                directory.write_file(f"{index.get_relative_name(path).removesuffix('.jpg')}.jpg", encode_jpeg(image))


def _compute_journal_key(predictor: Predictor, paths: Sequence[Path], origins: Sequence[RecordedFrame]) -> str:
    """Hash all that the results depend on, so that a changed model or file restarts the command."""
    digest = hashlib.sha256(predictor.metadata.model_dump_json().encode())
    for path in [*predictor.list_files(), *paths]:
        with suppress(OSError):  # Reading the file reports the problem.
            status = path.stat()
            digest.update(ascii((path, status.st_size, status.st_mtime_ns)).encode())
    digest.update(ascii(origins).encode())
    return digest.hexdigest()


def _drop_weak_candidates(candidates_N5: np.ndarray, predictor: Predictor) -> np.ndarray:
    """Keep the best candidate, and those that exceed any camera's threshold."""
    min_threshold = min([predictor.get_threshold(), *predictor.metadata.camera_thresholds.values()])
    scores = candidates_N5[:, 4]
    return candidates_N5[scores >= min(min_threshold, scores.max(initial=0))]


def predict(
    model: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    draw: str | Path | None = None,
    camera: str | None = None,
    ray: bool | None = None,
    time_zone: str | None = None,
    path_pattern: str | None = None,
) -> PredictSummary:
    """Run `model` on `images`, a file or a directory, and write the JSON lines to the file `out`.

    A model with history compares each image with the earlier ones of its camera and view, where they have times.
    `draw` is a directory for copies of the images with smoke, with their boxes. `camera` selects the threshold for all
    images. `ray` turns Ray on or off; by default it is used from 20,000 images. `time_zone` and
    `path_pattern` are those of `ReadOptions`. After an interruption, the same call resumes.
    """
    read_options = ReadOptions(time_zone=time_zone, path_pattern=path_pattern)
    output_path = resolve_output_path(out)
    _check_replaceable(output_path)
    draw_directory = OutputDirectory(draw, "predict") if draw else None
    index = index_directory(images, draw_directory.path if draw_directory else None)
    if not index.images:
        raise InputError(f"{images}: contains videos but no images; `plumeforge watch` reads videos")
    predictor = load_model(model)
    if camera:
        predictor.check_camera_name(camera)
    origins = OriginResolver(index.root, read_options).resolve_all(index.images)
    use_ray = len(index.images) >= MIN_RAY_IMAGE_COUNT if ray is None else ray

    journal_path = output_path.with_name(f"{output_path.name}.partial")
    journal = PredictionJournal(journal_path, _compute_journal_key(predictor, index.images, origins))
    with ExitStack() as stack:
        record_result = stack.enter_context(journal.open_for_appending())
        if use_ray:
            stack.enter_context(redirect_output(output_path.with_name(f"{output_path.name}.log")))
        score_all = score_images_on_ray if use_ray else score_images
        results = stack.enter_context(closing(score_all(predictor, index.images, origins, set(journal.results))))
        report_progress = stack.enter_context(show_progress())
        for image_index, result in results:
            record_result(image_index, result if isinstance(result, str) else _drop_weak_candidates(result, predictor))
            report_progress("predict", len(journal.results), len(index.images))

    predictions: dict[Path, Prediction] = {}
    problems = []
    for image_index, path in enumerate(index.images):
        result = journal.results[image_index]
        if isinstance(result, str):
            problems.append({"file": index.get_relative_name(path), "cause": result})
            logger.warning("%s: %s", index.get_relative_name(path), result)
        else:
            predictions[path] = predictor.apply_threshold(result, camera or origins[image_index].camera)
    if not predictions:
        journal.delete_file()
        raise InputError(f"{images}: contains no readable image")

    lines = [_format_line(path, prediction) for path, prediction in predictions.items()]
    StoragePath.parse(output_path).write("".join(lines).encode())
    journal.delete_file()
    if draw_directory:
        _draw_detections(draw_directory, index, predictions)
    smoke_count = sum(prediction.smoke for prediction in predictions.values())
    logger.info("%d images, %d with smoke, %d unreadable: %s", len(lines), smoke_count, len(problems), output_path)
    return {"images": len(lines), "smoke": smoke_count, "problems": problems}
