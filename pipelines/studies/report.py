"""`report.html`: one self-contained page that opens with whether synthetic smoke helped, or with the check."""

import base64
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jinja2

from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_boxes
from plumeforge.pipelines.imaging.resizing import resize_to_max_side
from plumeforge.pipelines.studies.check import Check
from plumeforge.pipelines.studies.check_figures import draw_map, encode_animation
from plumeforge.pipelines.studies.result_types import CheckResults, StudyResults
from plumeforge.pipelines.studies.results import EvaluatedModel

GALLERY_SIZE = 8
MAX_GALLERY_IMAGES_PER_SEQUENCE = 2
GALLERY_SIDE_PX = 640
GALLERY_JPEG_QUALITY = 82
MIN_FIRES_FOR_RELIABLE_INTERVAL = 10
CHECK_TITLE = "How soon does it alarm?"
SUBTYPES_BY_SIGNATURE = {b"\x89PNG": "png", b"RIFF": "webp"}


class Conclusion(NamedTuple):
    answer: str
    evidence: str


class GalleryImage(NamedTuple):
    name: str
    score: float
    data_uri: str


class Figure(NamedTuple):
    caption: str
    data_uri: str


def opens_with_check(results: StudyResults) -> bool:
    """Return whether the check is a run's main result, because no comparison on real smoke is."""
    has_comparison = any(difference["interval"] for difference in results["differences"])
    return "check" in results and "trials" not in results and (results["rendered"] or not has_comparison)


def get_report_title(results: StudyResults) -> str:
    """Return the question that `format_conclusion` answers."""
    return "Which settings did best?" if "trials" in results else "Did synthetic smoke help?"


def list_calibration_warnings(results: StudyResults) -> list[str]:
    """Return the warnings of the saved model's calibration. A classifier is not calibrated."""
    if results["study"] != "detection":
        return []
    return results["arms"][results["best"]]["seeds"][0]["calibration"]["warnings"]


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_conclusion(results: StudyResults) -> Conclusion:
    """Return a sweep's best trial, or else the outcome of the first comparison that has an interval."""
    trials = results.get("trials")
    if trials:
        best = trials[results["best_trial"]]
        rank = f"the best of {len(trials)} trials" if len(trials) > 1 else "the only result"
        return Conclusion(
            f"Trial {best['number']} wins.",
            f"Its {results['objective']} on val, {best['objective']:.1f}, is {rank}. Its settings are in best.yaml.",
        )
    for difference in results["differences"]:
        if difference["interval"]:
            low, high = difference["interval"]
            break
    else:
        return Conclusion(
            "Not measured.",
            "That takes real smoke to score on, in data.test, and a control arm trained on data.train.",
        )

    fire_count = results["fires"]
    seed_count = len(difference["by_seed"])
    if fire_count < 2:
        answer = "One fire can't tell."
    elif low > 0:
        answer = "Yes."
    elif high < 0:
        answer = "No: it hurt."
    elif difference["Ra"] > 0:
        answer = "Perhaps, but this run can't tell."
    else:
        answer = "No gain was seen."

    evidence = (
        f"On {results['scored_on']}, {difference['arm']} differs from {difference['control']} "
        f"by {difference['Ra']:+.1f} points of Ra (95% interval {low:+.1f} to {high:+.1f}), "
        f"over {_format_count(fire_count, 'fire')} and {_format_count(seed_count, 'seed')}."
    )
    if results.get("ungrouped"):
        evidence += " Images with no known sequence each count as a fire, so the interval may be too narrow."
    elif fire_count < MIN_FIRES_FOR_RELIABLE_INTERVAL:
        evidence += " With so few fires, the interval is itself rough."
    if seed_count == 1:
        evidence += " It leaves out the spread between seeds: add seeds=3."
    return Conclusion(answer, evidence)


def format_check_conclusion(check: CheckResults) -> Conclusion:
    """Return the answer to `CHECK_TITLE`."""
    answer = f"It found {check['fires_found']} of {_format_count(check['fires'], 'synthetic fire')}"
    if check["fires_found"]:
        answer += f", a median of {check['median_minutes_to_alarm']:.1f} minutes after ignition"
    evidence = f"They were lit in the footage of {_format_count(len(check['cameras']), 'camera')}. "
    if check["hours"]:
        evidence += (
            f"It raised {_format_count(check['false_alarms'] or 0, 'false alarm')} in the {check['hours']:.1f} "
            "held-out hours that also set its thresholds."
        )
    else:
        evidence += "False alarms were not measured, because no consecutive frames with times were held out."
    return Conclusion(f"{answer}.", evidence)


def _encode_data_uri(image: bytes) -> str:
    subtype = SUBTYPES_BY_SIGNATURE.get(image[:4], "jpeg")
    return f"data:image/{subtype};base64,{base64.b64encode(image).decode()}"


def _format_number(value: object, decimals: int = 1) -> str:
    return f"{value:.{decimals}f}" if isinstance(value, int | float) else "\N{EN DASH}"


def _draw_gallery(predictions: list[FramePrediction]) -> list[GalleryImage]:
    """Draw the first of `predictions`, limiting the number from any one sequence."""
    counts_by_sequence = Counter[str]()
    gallery: list[GalleryImage] = []
    for prediction in predictions:
        frame = prediction.frame
        sequence = frame.sequence or frame.name
        counts_by_sequence[sequence] += 1
        if counts_by_sequence[sequence] > MAX_GALLERY_IMAGES_PER_SEQUENCE:
            continue
        best_detection = prediction.detections[:1].tolist() if prediction.localised else []
        image = draw_boxes(frame.read_pixels(), frame.boxes, best_detection)
        jpeg = encode_jpeg(resize_to_max_side(image, GALLERY_SIDE_PX), GALLERY_JPEG_QUALITY)
        gallery.append(GalleryImage(frame.name, prediction.score, _encode_data_uri(jpeg)))
        if len(gallery) == GALLERY_SIZE:
            break
    return gallery


def _draw_check_figures(check: Check, camera: str) -> list[Figure]:
    """Draw the map of each view of `camera`, its clip with the most alarms, and its worst clear frames."""
    clips = check.clips[camera]
    figures = []
    for view_clips in group_items(clips, lambda clip: clip.predictions[0].frame.view).values():
        map_jpeg = encode_jpeg(draw_map(view_clips), GALLERY_JPEG_QUALITY)
        figures.append(Figure("Where synthetic fires were found, late or missed", _encode_data_uri(map_jpeg)))
    example = max(clips, key=lambda clip: sum(fire["outcome"] != "missed" for fire in clip.fires))
    figures.append(Figure("A clip of synthetic fires, with its alarms", _encode_data_uri(encode_animation(example))))
    for image in _draw_gallery(check.worst_clear_frames[camera]):
        figures.append(Figure(f"A worst clear frame: {image.name}, score {image.score:.2f}", image.data_uri))
    return figures


def render_report(
    results: StudyResults,
    best_model: EvaluatedModel,
    check: Check | None,
    stage_images: dict[str, bytes],
    recipe_yaml: str,
) -> str:
    """Return the report's HTML. `stage_images` holds PNG or JPEG files by their title."""
    predictions = best_model.predictions.get(results["scored_on"] or "", [])
    misses = []
    false_alarms = []
    for prediction in sorted(predictions, key=lambda prediction: prediction.score):
        is_positive = prediction.exceeds_threshold(best_model.get_threshold)
        if prediction.frame.label == "smoke" and not is_positive:
            misses.append(prediction)
        elif prediction.frame.label == "clear" and is_positive:
            false_alarms.append(prediction)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["format_number"] = _format_number
    return environment.get_template("report.html.jinja").render(
        results=results,
        opens_with_check=opens_with_check(results),
        study_title=get_report_title(results),
        study_conclusion=format_conclusion(results),
        check_title=CHECK_TITLE,
        check_conclusion=check and format_check_conclusion(check.results),
        check_figures=check and {camera: _draw_check_figures(check, camera) for camera in check.clips},
        warnings=list_calibration_warnings(results),
        galleries={"Worst misses": _draw_gallery(misses), "Worst false alarms": _draw_gallery(false_alarms[::-1])},
        stage_images={title: _encode_data_uri(image) for title, image in stage_images.items()},
        recipe_yaml=recipe_yaml,
    )
