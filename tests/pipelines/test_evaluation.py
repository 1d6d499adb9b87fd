import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import roc_auc_score

from plumeforge import InputError
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics
from plumeforge.pipelines.evaluation.bootstrap import bootstrap_rates, compute_confidence_interval, get_fire_indices
from plumeforge.pipelines.evaluation.frame_metrics import (
    FramePrediction,
    compute_confusion_counts,
    compute_dataset_ap,
    compute_metrics,
    compute_roc_auc,
)
from plumeforge.pipelines.evaluation.thresholds import choose_thresholds
from plumeforge.pipelines.recipes.evaluation import ThresholdSettings
from plumeforge.pipelines.recipes.loading import RECIPE_DIRECTORY, format_recipe_yaml, load_recipe
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule
from plumeforge.pipelines.studies.hold_out import split_held_out
from plumeforge.pipelines.studies.report import format_conclusion

SMOKE_BOX = [10, 10, 30, 30]
OTHER_BOX = [60, 60, 80, 80]


def create_prediction(label, box, score, **frame_fields):
    frame = Frame("a", None, 100, 100, label, [] if label == "clear" else [SMOKE_BOX], **frame_fields)
    return FramePrediction(frame, np.array([[*box, score]]))


def get_threshold(camera):
    return 0.5


def sample_boxes(rng, count):
    corners = rng.uniform(0, 60, (count, 2))
    return np.hstack([corners, corners + rng.uniform(15, 40, (count, 2))])


def sample_predictions(rng):
    """Return frames with 0 to 3 true boxes, two noisy detections of every box, and two random detections."""
    predictions = []
    for index in range(40):
        true_boxes = sample_boxes(rng, index % 4)
        noisy_boxes = true_boxes.repeat(2, axis=0) + rng.uniform(-7, 7, (2 * len(true_boxes), 4))
        boxes = rng.permutation(np.vstack([noisy_boxes, sample_boxes(rng, 2)]))
        scores = np.sort(rng.random(len(boxes)))[::-1]
        frame = Frame("a", None, 100, 100, "smoke" if len(true_boxes) else "clear", true_boxes.tolist())
        predictions.append(FramePrediction(frame, np.column_stack([boxes, scores])))
    return predictions


def create_coco(boxes_by_image):
    annotations = []
    for image_id, boxes in enumerate(boxes_by_image):
        for x0, y0, x1, y1, *score in boxes:
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1, "iscrowd": 0}
            annotation |= {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            annotations.append(annotation | ({"score": score[0]} if score else {}))
    coco = COCO()
    images = [{"id": image_id} for image_id in range(len(boxes_by_image))]
    coco.dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    coco.createIndex()
    return coco


@pytest.mark.parametrize("min_iou", [0.1, 0.5])
def test_average_precision_matches_pycocotools(min_iou):
    predictions = sample_predictions(np.random.default_rng(0))
    true_boxes = create_coco([prediction.frame.boxes for prediction in predictions])
    detections = create_coco([prediction.detections.tolist() for prediction in predictions])
    evaluation = COCOeval(true_boxes, detections, "bbox")
    evaluation.params.iouThrs = np.array([min_iou])
    # One sample inside every recall step gives the exact area, which COCO's 101 samples approximate.
    evaluation.params.recThrs = (np.arange(len(true_boxes.anns)) + 0.5) / len(true_boxes.anns)
    evaluation.evaluate()
    evaluation.accumulate()
    expected = 100 * evaluation.eval["precision"][0, :, 0, 0, -1].mean()
    assert compute_dataset_ap(predictions, min_iou) == pytest.approx(expected)


def test_roc_auc_matches_scikit_learn_with_tied_scores():
    rng = np.random.default_rng(0)
    is_smoke = rng.random(200) < 0.3
    scores = (0.7 * rng.random(200) + 0.3 * is_smoke).round(1)
    labels = np.where(is_smoke, "smoke", "clear")
    predictions = [create_prediction(label, SMOKE_BOX, score) for label, score in zip(labels, scores, strict=True)]
    predictions.append(create_prediction("faint", SMOKE_BOX, 0.0))
    assert compute_roc_auc(predictions) == pytest.approx(100 * roc_auc_score(is_smoke, scores))


def test_detection_outside_smoke_is_a_miss_and_faint_frames_count_separately():
    predictions = [
        create_prediction("smoke", SMOKE_BOX, 0.9),
        create_prediction("smoke", OTHER_BOX, 0.9),
        create_prediction("faint", SMOKE_BOX, 0.1),
        create_prediction("clear", OTHER_BOX, 0.6),
        *[create_prediction("clear", OTHER_BOX, 0.5)] * 3,
    ]
    metrics = compute_metrics(predictions, get_threshold)
    assert (metrics["Rm"], metrics["Rf"], metrics["Ra"], metrics["faint_recall"]) == (50, 25, 62.5, 0)


def test_bootstrap_resamples_whole_fires_and_groups_sequences_of_one_site():
    predictions = [
        create_prediction(label, SMOKE_BOX, score, site=site, sequence=f"{site}-{camera}", time=1e9)
        for site, smoke_score in (("a", 0.9), ("b", 0.1))
        for camera in ("colour", "mono")
        for label, score in [("smoke", smoke_score), ("clear", 0.1)] * 50
    ]
    fire_indices = get_fire_indices([prediction.frame for prediction in predictions])
    assert len(set(fire_indices)) == 2
    samples = bootstrap_rates(compute_confusion_counts(predictions, get_threshold)[None], fire_indices)
    assert compute_confidence_interval(samples["Rm"]) == [0, 100]


@pytest.mark.parametrize(
    ("interval", "expected"), [([1, 9], "Yes."), ([-1, 9], "Perhaps"), ([-9, 1], "No gain"), ([-9, -1], "No: it hurt")]
)
def test_conclusion_depends_on_interval(interval, expected):
    difference = {"arm": "mixed", "control": "real", "Ra": np.mean(interval), "interval": interval, "by_seed": [0]}
    conclusion = format_conclusion({"differences": [difference], "fires": 5, "scored_on": "test"})
    assert conclusion.answer.startswith(expected)
    assert "over 5 fires and 1 seed." in conclusion.evidence


def test_thresholds_depend_only_on_clear_frames():
    clear = [create_prediction("clear", OTHER_BOX, index / 200, camera="calm") for index in range(98)]
    clear += [create_prediction("clear", OTHER_BOX, 0.8, camera="glare")] * 2
    settings = ThresholdSettings(false_alarm_percent=10)
    thresholds = choose_thresholds(clear, settings)
    assert thresholds == choose_thresholds(clear + [create_prediction("smoke", SMOKE_BOX, 0.3)] * 9, settings)
    assert sum(prediction.score > thresholds["threshold"] for prediction in clear) == 10
    assert thresholds["camera_thresholds"]["glare"] == pytest.approx(0.8 + settings.camera_margin)


def test_latest_frames_of_every_sequence_are_held_out():
    frames = [
        Frame(f"{sequence}{index}", None, 1, 1, digest=f"{sequence}{index}", sequence=sequence, time=-index)
        for sequence in "ab"
        for index in range(5)
    ]
    training, held_out = split_held_out(frames, 0.2)
    assert sorted(frame.name for frame in held_out) == ["a0", "b0"]
    assert len(training) == 8


def test_alarm_metrics_count_delay_and_false_alarms():
    clear = [
        create_prediction("clear", OTHER_BOX, score, sequence="s", time=60.0 * minute)
        for minute, score in enumerate([0.9, 0.9, 0.9, 0.1, 0.1, 0.1])
    ]
    smoke = [
        create_prediction("smoke", SMOKE_BOX, score, sequence="s", time=60.0 * (6 + minute), seconds=60.0 * minute)
        for minute, score in enumerate([0.1, 0.9, 0.1, 0.9, 0.9])
    ]
    metrics = compute_alarm_metrics(clear + smoke, get_threshold, AlarmRule())
    assert (metrics["fires_found"], metrics["median_minutes_to_alarm"], metrics["false_alarms"]) == (1, 4, 1)
    assert metrics["false_alarms_per_camera_day"] == pytest.approx(24 * 12)
    assert metrics["recall_by_size"]["under 32 px"]["recall"] == 60


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml")))
def test_recipe_round_trips_through_yaml(name, tmp_path):
    recipe = load_recipe(name, [f"data.root={tmp_path}/2024_07", "detector.learning_rate=1e-3", "data.val=no"])
    (tmp_path / "again.yaml").write_text(format_recipe_yaml(recipe))
    assert load_recipe(tmp_path / "again.yaml") == recipe
    assert recipe.data.val == "no"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 3", "did you mean detector.steps"),
        ("seed: 1\nseed: 2", "given twice"),
        ("format: 2", "format"),
        ("extends: mine.yaml", "itself"),
    ],
)
def test_invalid_recipe_error_names_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "mine.yaml")
