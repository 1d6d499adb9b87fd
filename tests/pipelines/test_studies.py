"""The two papers' studies at a small size, and their `paper` presets at full size for a few steps."""

import itertools
import json

import numpy as np
import pytest
import torch

from plumeforge.cluster.cache.stages import read_summary, sort_topologically
from plumeforge.cluster.execution.resources import NodeResources, allocate_training_workers
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.settings import ScheduleSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.loop import get_local_device
from plumeforge.cluster.training.step import has_fast_bfloat16
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.serving.metadata import NETWORK_FILE
from plumeforge.pipelines.serving.weights import load_weights
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.planning import plan_study
from plumeforge.pipelines.studies.results import evaluate_arms, summarise_study
from plumeforge.pipelines.synthesis.painted import InpaintingPredictor, InpaintingSynthesiser, is_grounded
from plumeforge.pipelines.synthesis.weather import WEATHER_SAMPLERS
from plumeforge.pipelines.training.crops import DECOY_PARAMETER
from plumeforge.pipelines.training.device_crops import CropPlan, composite_window
from plumeforge.pipelines.training.pixel_cache import PixelCache
from tests.support import TINY, TINY_STUDY, create_landscape, save_image


def run_study(name, overrides, cache):
    """Run a recipe's stages in this process, and return its summary, its output paths by stage name, and its graph."""
    recipe = load_recipe(name, overrides)
    cache = StoragePath.parse(cache)
    study = plan_study(recipe, DataSources())
    targets = study.report_stages + study.get_scoring_stages(*study.sets)
    StageRunner(cache, in_process=True).run(targets)
    outputs = {stage.name: stage.get_output_path(cache) for stage in sort_topologically(targets)}
    return summarise_study(study, evaluate_arms(recipe, study, cache, list(study.sets))), outputs, study


@pytest.fixture(scope="module")
def adaptation(cameras):
    settings = "cyclegan.steps=4 cyclegan.width=4 compression.steps=4 compression.width=4 compression.images=8"
    settings += (
        " compression.candidates=2 compression.features=test_resnet classifier.trunk=test_resnet classifier.size_px=64"
    )
    settings += " classifier.steps=20 adaptation.steps=8 domains.source_tiles=16 synthesis.count=16 data.extra={}"
    return run_study("classifier", [*cameras.overrides, *TINY, *settings.split()], cameras.cache)


def test_ablation_has_seven_arms(adaptation):
    results, outputs, _ = adaptation
    assert list(results["arms"]) == ["source", "target", "pda", "coral", "adda", "adda+coral", "pda+adda+coral"]
    for arm in results["arms"].values():
        assert arm["test"]["CD"] == pytest.approx(100 * (arm["test"]["tp"] + arm["test"]["tn"]) / 20)
    compressed = read_summary(outputs["compress CycleGAN"])
    assert compressed["student"]["gmacs"] < compressed["teacher"]["gmacs"]
    assert (outputs["train adda, seed 0"] / "features.png").exists()


def test_only_target_arm_reads_target_labels(adaptation):
    _, outputs, study = adaptation
    for name, (training,) in study.arms.items():
        ingested = {stage.name for stage in sort_topologically([training.model]) if stage.name.startswith("read")}
        assert ingested <= {"read backgrounds", "read the target, unlabelled"} or name == "target"
    unlabelled = list(read_stored_frames(outputs["read the target, unlabelled"]))
    assert len(unlabelled) == 20
    for frame in unlabelled:
        assert (frame.label, frame.boxes, frame.name, frame.time) == ("clear", [], frame.digest, None)


def test_translation_changes_only_the_plume(adaptation):
    _, outputs, _ = adaptation
    pairs = zip(
        read_stored_frames(outputs["composited frames"]), read_stored_frames(outputs["translated frames"]), strict=True
    )
    matching_pairs = [(before, after) for before, after in pairs if before.parameters == after.parameters]
    assert len(matching_pairs) > 8
    for before, after in matching_pairs:
        placement = json.loads(after.parameters)
        changed = (before.read_pixels() != after.read_pixels()).any(axis=2)
        changed[
            max(placement["top"] - 17, 0) : placement["top"] + placement["height"] + 17,
            max(placement["left"] - 17, 0) : placement["left"] + placement["width"] + 17,
        ] = False
        assert not changed.any()  # Beyond the JPEG blocks that the plume touches.


def test_adaptation_gives_a_fine_tuned_encoder_the_targets_statistics(cameras):
    settings = "classifier.trunk=test_resnet classifier.size_px=32 classifier.steps=4 adaptation.steps=4"
    settings += " data.extra={}"
    settings += " domains.source_on=backgrounds domains.source_tiles=16 synthesis.count=16 arms=[source,adda+coral]"
    results, outputs, _ = run_study("adaptation", [*cameras.overrides, *TINY, *settings.split()], cameras.cache)
    before, after = (load_weights([outputs[f"train {arm}, seed 0"]]) for arm in results["arms"])
    changed_names = {name for name in before if not before[name].equal(after[name])}
    assert {"encoder.1.bn1.running_mean", "encoder.1.bn1.weight"} <= changed_names
    assert "head.weight" not in changed_names
    assert not any("layer4" in name for name in before)


def test_backbone_without_the_feature_level_is_refused_while_planning(cameras):
    overrides = [*cameras.overrides, "data.extra={}", "classifier.trunk=swin_tiny_patch4_window7_224"]
    with pytest.raises(InputError, match=r"classifier\.feature_level"):
        plan_study(load_recipe("adaptation", overrides), DataSources())


def test_fog_recipe_trains_against_weather_and_scores_windows(cameras, tmp_path):
    save_image(np.tile(create_landscape(9), (5, 10, 1)), tmp_path / "wide.jpg")
    settings = "classifier.trunk=test_resnet classifier.size_px=64 classifier.steps=4 domains.source_tiles=10"
    overrides = [*cameras.overrides, *TINY, *settings.split(), "synthesis.count=20", "arms=[source]"]
    overrides += [f"data.extra.{name}={tmp_path}" for name in load_recipe("fog").data.extra]
    results, outputs, _ = run_study("fog", overrides, cameras.cache)
    parameters = [json.loads(frame.parameters) for frame in read_stored_frames(outputs["composited frames"])]
    kinds = {frame["distractor"] for frame in parameters if "distractor" in frame}
    assert len(kinds) > 2 and kinds <= set(WEATHER_SAMPLERS)
    names = ("cut tiles of composited frames", "cut clear tiles of composited frames", "cut clear tiles")
    assert [len(list(read_stored_frames(outputs[name]))) for name in names] == [10, 6, 4]
    counts = {
        name: metrics["fp"] + metrics["tn"] for name, metrics in results["arms"]["source"].items() if "fog" in name
    }
    assert counts == {"fog": 1, "val_fog_windows": 2, "fog_windows": 2}


def test_precision_auto_has_the_keys_of_the_precision_that_it_means(cameras, monkeypatch):
    def compute_key(precision):
        recipe = load_recipe("cameras", [*cameras.overrides, *TINY_STUDY, f"detector.precision={precision}"])
        return plan_study(recipe, DataSources()).arms["real"][0].model.key

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    is_bfloat16 = has_fast_bfloat16(get_local_device())
    assert [compute_key("auto") == compute_key(name) for name in ("bf16", "fp32")] == [is_bfloat16, not is_bfloat16]


def test_detector_trains_on_exactly_the_composited_and_translated_frames(cameras):
    settings = "generators=[composited,translated] translation.compressed=false cyclegan.steps=2 cyclegan.width=4"
    settings += " detector.steps=2 arms=[generated]"
    results, outputs, study = run_study("cameras", [*cameras.overrides, *TINY_STUDY, *settings.split()], cameras.cache)
    synthetic_names = [stage.name for stage in study.arms["generated"][0].model.inputs["synthetic"]]
    assert synthetic_names == ["composited frames", "translated frames"]
    metrics = results["arms"]["generated"]["test"]
    assert (metrics["tp"] + metrics["fn"], metrics["fp"] + metrics["tn"]) == (10, 10)
    assert [len(list(read_stored_frames(outputs[name]))) for name in synthetic_names] == [40, 40]

    frames = list(read_stored_frames(*(outputs[name] for name in synthetic_names)))
    cache = PixelCache(1, torch.device("cpu"), frames)
    images = [cache.read_frame(frame) for frame in frames]
    assert any(len(layers) == 2 for layers in images)
    for frame, layers in zip(frames, images, strict=True):
        plan = CropPlan([layers], (0, 0, frame.width, frame.height), False, np.zeros((1, 4)), np.ones((1, 6)))
        assert np.array_equal(composite_window(plan, cache.device), frame.read_pixels())


@pytest.mark.parametrize("veil", [True, False])
def test_inpainting_study_paints_only_inside_masks(cameras, tmp_path, veil):
    for site in range(10, 16):
        split = "a" if site < 13 else "b"
        mask = np.zeros((96, 128), np.uint8)
        mask[44:66, 40:70] = 1
        save_image(create_landscape(site, 0, (40, 44, 70, 66)), tmp_path / f"{split}/images/{site}.jpg")
        save_image(mask, tmp_path / f"{split}/masks/{site}.png")
    settings = f"painter.veil={veil} painter.width=4 painter.steps=4 painter.vgg=vgg16"
    settings += " painter.vgg_depth=1 detector.steps=2 arms=[generated]"
    settings += " synthesis.every_pair=true synthesis.smoke_share=1"
    settings += " compare_painters=[medfe]" if veil else ""
    mask_overrides = f"data.masks={tmp_path}/a", f"data.masks_test={tmp_path}/b"
    results, outputs, study = run_study(
        "inpainting", [*cameras.overrides, *mask_overrides, *TINY_STUDY, *settings.split()], cameras.cache
    )
    quality = read_summary(outputs["image quality"])
    assert quality["black_whole"]["ssim"] > 0.85 > quality["black_mask"]["ssim"]
    if veil:
        assert set(read_summary(outputs["image quality of MEDFE"])) == {"medfe_mask", "medfe_whole"}
    arm = results["arms"]["generated"]
    cache = StoragePath.parse(cameras.cache)
    (model,) = evaluate_arms(load_recipe("inpainting"), study, cache, list(study.sets))["generated"]
    hits = [
        trace.score > model.get_threshold(trace.frame.camera)
        for trace in model.predictions["traces"]
        if trace.frame.label == "smoke"
    ]
    assert arm["traces"]["alarm_rate"] == pytest.approx(100 * np.mean(hits), abs=1e-3)
    assert read_summary(outputs["derive masks from boxes"]) == {"masks": 10}
    assert read_summary(outputs["choose outlines"]) == {"simulated": 3, "real": 3}

    parameters = [json.loads(frame.parameters) for frame in read_stored_frames(outputs["painted frames"])]
    assert len({frame["background"] for frame in parameters[:22]}) == 22
    assert [frame["plume"] for frame in parameters] == [0] * 22 + [1] * 18

    arguments = study.arms["generated"][0].model.inputs["synthetic"][0].resolve_arguments(cache)
    arguments["settings"] = arguments["settings"].model_copy(update={"smoke_share": 0, "trace_share": 1})
    (row,) = InpaintingSynthesiser(**arguments, traces_only=False)(0)
    assert row["label"] == "clear" and len(json.loads(row["parameters"])[DECOY_PARAMETER]) == 4

    image = np.tile(create_landscape(), (9, 9, 1))
    opacity = np.zeros((864, 1152), np.float32)
    opacity[800:, :200] = 0.7
    painter = InpaintingPredictor(outputs["train MEF-GAN"])
    change = np.abs(painter(image, opacity).astype(int) - image).mean(axis=2)
    assert not change[opacity == 0].any() and change[800, :200].mean() < 0.5 * change[810, :200].mean()
    noise = painter(image, opacity, noise=3).astype(int) - painter(image, opacity)
    assert not noise[opacity == 0].any() and (2 < noise[810:, :190].std() < 3.2) == veil


def test_plume_is_grounded_only_if_dense_smoke_reaches_the_ground_or_a_ridge():
    alpha = np.zeros((40, 20))
    alpha[:20] = 0.8
    alpha[20:] = 0.1
    rows = np.arange(40)[:, None]
    assert not is_grounded(alpha, rows < 39)
    assert is_grounded(alpha, rows < 21)
    assert is_grounded(alpha[::-1], rows < 39)


@pytest.mark.slow
def test_adaptation_paper_preset_trains_at_full_size(cameras, tmp_path):
    settings = "wildland.sites=1 synthesis.count=4 domains.source_tiles=4 domains.target_tiles=24"
    settings += " compression.images=2 compression.candidates=1"
    steps = [f"{section}.steps=2" for section in ("cyclegan", "compression", "classifier", "adaptation")]
    overrides = [
        *cameras.overrides,
        *TINY,
        *settings.split(),
        *steps,
        "preset=paper",
        "arms=[pda+adda+coral]",
        "data.extra={}",
    ]
    results, outputs, _ = run_study(
        "adaptation",
        [*overrides, "compression.budget_gmacs=9", "classifier.trunk=resnet50", "compression.features=resnet18"],
        tmp_path,
    )
    assert read_summary(outputs["compress CycleGAN"])["teacher"]["parameters"] > 11e6
    metrics = results["arms"]["pda+adda+coral"]["test"]
    assert metrics["CD"] == pytest.approx(100 * (metrics["tp"] + metrics["tn"]) / 20)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_inpainting_paper_preset_trains_at_full_size(cameras, tmp_path):
    backbones = "detector.trunk=resnet50 compare.yolov4.trunk=cspdarknet53"
    backbones += " compare.efficientdet-d1.trunk=efficientnet_b1 compare.rtdetr-r18.trunk=resnet18"
    settings = "preset=paper data.masks=null data.masks_test=null data.test=null"
    settings += " synthesis.count=2 painter.steps=2 painter.vgg=vgg16 detector.steps=2 detector.batch=4 arms=[mixed]"
    results, outputs, _ = run_study(
        "inpainting", [*cameras.overrides, *TINY, *backbones.split(), *settings.split()], tmp_path
    )
    assert len(results["arms"]) == 5 and (outputs["train MEF-GAN"] / NETWORK_FILE).read_json()["size_px"] == 256


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("model", "backbone", "learning_rate", "steps"),
    [
        ("centernet", "resnet18", 2e-3, 150),
        ("efficientdet-d1", "efficientnet_b1", 3e-3, 200),
        ("yolov4", "cspdarknet53", 1e-3, 200),
        ("yolov8s.yaml", "null", 2e-3, 250),
        ("rtdetr-r18", "resnet18", 3e-4, 250),
    ],
)
def test_table_2_detectors_overfit_small_set(cameras, tmp_path, model, backbone, learning_rate, steps):
    settings = f"model={model} trunk={backbone} learning_rate={learning_rate} steps={steps}"
    settings += " crop_px=[128,96] batch=4 augmentation=0 precision=auto"
    overrides = [
        *cameras.overrides,
        *TINY_STUDY,
        "arms=[real]",
        "data.extra.seen=train",
        *(f"detector.{setting}" for setting in settings.split()),
    ]
    results, _, _ = run_study("cameras", overrides, tmp_path)
    assert results["arms"]["real"]["seen"]["AP50"] >= 90


@pytest.mark.parametrize(
    "command",
    ["classifier", "adaptation", "adaptation preset=paper", "inpainting", "inpainting preset=paper", "service", "demo"],
)
def test_shipped_recipe_is_schedulable_on_any_number_of_gpus(command):
    name, *overrides = command.split()
    recipe = load_recipe(name, overrides)
    schedules = [value for _, value in recipe if isinstance(value, ScheduleSettings)]
    for gpu_count, schedule, job_count in itertools.product((1, 3, 6, 8), schedules, (1, 2, 4, 12)):
        nodes = [NodeResources(48, gpu_count)]
        allocation = allocate_training_workers(recipe.compute, nodes, schedule.batch, job_count)
        assert allocation.gpus == 1
        assert allocation.workers == min(schedule.batch, max(1, gpu_count // job_count))
