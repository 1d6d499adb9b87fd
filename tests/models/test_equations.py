"""Each equation of the papers, against an independently computed value."""

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.special import expit, log_softmax
from torchvision.ops import generalized_box_iou_loss

from plumeforge.models import metrics
from plumeforge.models.adaptation import adda
from plumeforge.models.adaptation.classifier import Classifier, PretrainingLearner, compute_classification_loss
from plumeforge.models.detectors.centernet import compute_giou_loss
from plumeforge.models.generative import cyclegan, perception
from plumeforge.models.generative.inpainting import learner as inpainting
from plumeforge.models.learning import DomainPair, get_linear_decay_factor
from plumeforge.models.physics.volume import compute_contour_mask

A, B, C, D = np.random.default_rng(0).normal(size=(4, 12, 5)).astype(np.float32)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def evaluate_loss(loss_function, *arrays, **options):
    return float(loss_function(*map(torch.from_numpy, arrays), **options))


def test_cycle_loss_equation_1():
    expected = np.abs((2 * B - 1) - (2 * A - 1)).mean() + np.abs((2 * D - 1) - (2 * C - 1)).mean()
    assert evaluate_loss(cyclegan.compute_cycle_loss, A, B, C, D) == pytest.approx(expected)


def test_adversarial_loss_equations_2_and_3():
    expected = -np.log(expit(A)).mean() - np.log(1 - expit(B)).mean()
    assert evaluate_loss(cyclegan.compute_adversarial_loss, A, B) == pytest.approx(expected)


def test_least_squares_adversarial_loss():
    expected = ((A - 1) ** 2).mean() + (B**2).mean()
    assert evaluate_loss(cyclegan.compute_adversarial_loss, A, B, least_squares=True) == pytest.approx(expected)


@torch.no_grad()
def test_cyclegan_loss_equation_4():
    learner = cyclegan.CycleGanLearner(width=2, block_count=1, size_px=32, cycle_weight=7)
    source, target = torch.rand(2, 1, 3, 32, 32)
    _, losses = next(learner.run_phases(DomainPair(source, target), 0))

    fake_target = learner.to_target(source)
    fake_source = learner.to_source(target)
    adversarial_loss = -learner.discriminators["target"](fake_target).sigmoid().log().mean()
    adversarial_loss -= learner.discriminators["source"](fake_source).sigmoid().log().mean()
    cycle_loss = (learner.to_source(fake_target) - source).abs().mean()
    cycle_loss += (learner.to_target(fake_source) - target).abs().mean()
    assert float(sum(losses.values())) == pytest.approx(float(adversarial_loss + 7 * 2 * cycle_loss), rel=1e-5)


def test_instance_norm_matches_torch():
    features = 3 * torch.randn(2, 4, 8, 8) + 1
    torch.testing.assert_close(cyclegan.apply_instance_norm(features), torch.nn.functional.instance_norm(features))


def test_classification_loss_equation_5():
    labels = np.random.default_rng(0).integers(5, size=12)
    expected = -log_softmax(A, axis=1)[range(12), labels].mean()
    assert evaluate_loss(compute_classification_loss, A, labels) == pytest.approx(expected)


def test_adda_discriminator_loss_equation_6():
    expected = -np.log(expit(A)).mean() - np.log(1 - expit(B)).mean()
    assert evaluate_loss(adda.compute_discriminator_loss, A, B) == pytest.approx(expected)


def test_adda_mapping_loss_equation_7():
    assert evaluate_loss(adda.compute_mapping_loss, B) == pytest.approx(-np.log(expit(B)).mean())


def test_coral_loss_equation_8():
    expected = np.linalg.norm(np.cov(A.T) - np.cov(B.T)) ** 2 / (4 * 5**2)
    assert evaluate_loss(adda.compute_coral_loss, A, B) == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_equation_9_applies_coral_to_the_logits_of_the_target_encoder():
    learner = adda.AdaptationLearner(Classifier("test_resnet", frozen=True), coral_peak=2.0, coral_ramp=0.5)
    learner.target_encoder.each[2].weight.mul_(3)  # Makes it differ from the source encoder.
    batch = DomainPair(torch.randn(8, 4, 96), 3 * torch.randn(8, 4, 96) + 1)
    *_, (optimiser_name, losses) = learner.run_phases(batch, 0.25)

    source_covariance, target_covariance = (
        np.cov(learner.head(learner.target_encoder(tokens)).numpy().T) for tokens in batch
    )
    expected = ((source_covariance - target_covariance) ** 2).sum() / (4 * 2**2)
    assert optimiser_name == "target_encoder"
    assert set(losses) == {"adversarial", "coral"}
    assert float(losses["coral"]) == pytest.approx(expected, rel=1e-3)


def test_coral_weight_of_equation_9_ramps_linearly():
    assert [adda.get_coral_weight(progress, 2, 0.5) for progress in (0, 0.25, 0.5, 1)] == [0, 1, 2, 2]


def test_classification_rates_equations_10_to_12():
    rates = metrics.compute_classification_rates(tp=40, fn=10, fp=5, tn=95)
    assert rates == pytest.approx({"CD": 90, "ED": 100 * 5 / 45, "MD": 10, "recall": 80, "false_positive_rate": 5})


def test_alarm_rates_match_a_row_of_huos_table_2():
    rates = metrics.compute_alarm_rates(tp=479, fn=21, fp=12, tn=488)
    assert rates == pytest.approx({"Ra": 96.7, "Rf": 2.4, "Rm": 4.2})


def test_contour_mask_huos_equation_9():
    assert compute_contour_mask(np.array([0, 0.049, 0.051, 1])).tolist() == [False, False, True, True]


def test_learning_rate_schedules_match_the_papers():
    assert [get_linear_decay_factor(epoch / 200) for epoch in (0, 100, 150, 200)] == [1, 1, 0.5, 0]
    learner = PretrainingLearner(Classifier("test_resnet", frozen=True), 1e-4)
    assert [learner.get_lr_factor(epoch / 100) for epoch in (0, 9, 10, 25)] == [1, 1, 0.5, 0.25]


def test_relativistic_average_loss():
    expected = -(np.log(expit(A - B.mean())).mean() + np.log(1 - expit(B - A.mean())).mean()) / 2
    assert evaluate_loss(inpainting.compute_relativistic_loss, A, B) == pytest.approx(expected)


def test_feature_loss_is_scaled_by_the_squared_channel_count():
    loss = inpainting.compute_feature_loss([torch.ones(1, 128, 2, 2)], [torch.zeros(1, 128, 2, 2)])
    assert float(loss) == pytest.approx(1000 / 128**2)


def test_average_precision_counts_a_second_box_on_one_plume_as_a_false_positive():
    detections = np.array([[0, 0, 10, 10, 0.9], [1, 1, 10, 10, 0.8], [20, 20, 30, 30, 0.7]])
    is_correct = metrics.match_detections(detections, np.array([[0, 0, 10, 10], [20, 20, 30, 30]]), 0.5)
    assert is_correct.tolist() == [True, False, True]
    assert metrics.compute_average_precision(detections[:, 4], is_correct, 2) == pytest.approx(100 * (1 + 2 / 3) / 2)


def test_fid_matches_the_matrix_square_root_formula():
    first_covariance = np.cov(A.T)
    second_covariance = np.cov(B.T)
    cross_term = scipy.linalg.sqrtm(first_covariance @ second_covariance).real
    expected = ((A.mean(0) - B.mean(0)) ** 2).sum() + np.trace(first_covariance + second_covariance - 2 * cross_term)
    assert perception.compute_fid(A, B) == pytest.approx(expected, rel=1e-4)


def test_kid_and_one_nn_accuracy_separate_only_different_distributions():
    first, second = np.random.default_rng(0).normal(size=(2, 400, 8))
    assert perception.compute_kid(first, second) == pytest.approx(0, abs=0.05)
    assert perception.compute_kid(first, second + 1) > 1
    assert perception.compute_one_nn_accuracy(first, second) == pytest.approx(50, abs=10)
    assert perception.compute_one_nn_accuracy(first, second + 9) == 100


def test_giou_loss_matches_torchvision_for_overlapping_disjoint_and_empty_boxes():
    corners = torch.rand(2, 50, 2, 2).sort(dim=2).values
    predicted_boxes, target_boxes = 100 * corners.flatten(2)
    target_boxes[0] = 0
    expected = generalized_box_iou_loss(predicted_boxes, target_boxes)
    assert torch.allclose(compute_giou_loss(predicted_boxes, target_boxes), expected, atol=1e-6)
