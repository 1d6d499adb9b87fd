import pytest
import torch
from ultralytics.nn.tasks import DetectionModel

from plumeforge import InputError
from plumeforge.models.detectors.registry import build_detector
from plumeforge.models.detectors.yolo import read_checkpoint
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.training.detection import check_detector


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "yolov8n-seg.yaml"}, "its head is Segment"),
        ({"model": "yolov8n-cls.yaml"}, "its head is Classify"),
        ({"model": "yolov8n-worldv2.yaml"}, "its head is WorldDetect"),
        ({"model": "yolov8n-p6.yaml"}, "largest stride is 64"),
        ({"trunk": "swin_tiny_patch4_window7_224"}, "detector.trunk: swin"),
        ({"head_width": 0.5}, "head_width applies only to yolo"),
    ],
)
def test_model_that_cannot_work_is_rejected_while_planning(changes, message):
    with pytest.raises(InputError, match=message):
        check_detector(DetectorSettings(**changes))


@pytest.mark.parametrize("trunk", ["convnext_atto", "resnet18", "mobilenetv4_conv_small", "vit_small_patch14_dinov2"])
def test_usable_backbone_is_accepted(trunk):
    assert check_detector(DetectorSettings(trunk=trunk)).trunk == trunk


@pytest.mark.parametrize("model", ["yolo", "yolov4", "rtdetr-r18"])
def test_narrow_head_is_smaller_and_is_rebuilt_from_its_description(model):
    wide, narrow = (
        build_detector(
            model,
            "test_resnet",
            check_detector(DetectorSettings(model=model, trunk="test_resnet", head_width=width)).layout,
        )
        for width in (0.5, 0.125)
    )
    assert sum(map(torch.numel, narrow.parameters())) < sum(map(torch.numel, wide.parameters()))
    build_detector(**narrow.description).load_state_dict(narrow.state_dict())


@pytest.fixture
def network():
    network = DetectionModel("yolov8n.yaml", nc=3, verbose=False).eval()
    network.names = {0: "fire", 1: "Smoke", 2: "cloud"}
    for branch in network.model[-1].cv3:
        branch[-1].bias.data = torch.tensor([-3.0, 1, -1])
    return network


def test_checkpoint_keeps_the_scores_of_its_smoke_class(network, tmp_path):
    torch.save({"model": network}, tmp_path / "three.pt")
    layout, weights = read_checkpoint(str(tmp_path / "three.pt"))
    detector = build_detector("three.pt", None, layout, weights).eval()
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(detector(images)[0, :, 4], network(images)[0][0, 5])


def test_fused_checkpoint_is_rejected(network, tmp_path):
    torch.save({"model": network.fuse(verbose=False)}, tmp_path / "fused.pt")
    with pytest.raises(InputError, match=r"\d+ of \d+ tensors are missing"):
        read_checkpoint(str(tmp_path / "fused.pt"))


@pytest.mark.parametrize(("crop_px", "level_count"), [((64, 64), 3), ((192, 128), 3), ((256, 256), 4), ((640, 480), 5)])
def test_efficientdet_has_only_the_levels_that_its_crops_can_train(crop_px, level_count):
    settings = check_detector(DetectorSettings(model="efficientdet-d1", trunk="test_resnet", crop_px=crop_px))
    description = build_detector(settings.model, settings.trunk, settings.layout).description
    candidates_BN5 = build_detector(**description).eval()(torch.zeros(1, 3, 128, 128))
    assert candidates_BN5.shape[1] == 9 * sum((16 // 2**index) ** 2 for index in range(level_count))


def test_efficientdet_stored_without_a_level_count_has_five():
    assert build_detector(model="efficientdet-d1", trunk="test_resnet").level_count == 5
