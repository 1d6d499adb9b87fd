"""Perceptual distances between images, and between sets of images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from plumeforge.models.backbones import Weights, create_input_normaliser

FIRST_RELU_INDICES = (1, 6, 11, 18, 25)  # VGG-16's relu1_1 to relu5_1.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class VggFeatures(nn.Module):
    """Gives VGG-16's first activation in each of its first `depth` stages, for (B, 3, H, W) RGB in [0, 1]."""

    def __init__(self, weights: Weights | None, depth: int = 5):
        super().__init__()
        self.normaliser = create_input_normaliser(IMAGENET_MEAN, IMAGENET_STD)
        self.features = make_layers(cfgs["D"])[: FIRST_RELU_INDICES[depth - 1] + 1].requires_grad_(False)
        if weights:
            self.features.load_state_dict({name: weights[f"features.{name}"] for name in self.features.state_dict()})

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.normaliser(images)
        feature_maps = []
        for index, layer in enumerate(self.features):
            features = layer(features)
            if index in FIRST_RELU_INDICES:
                feature_maps.append(features)
        return feature_maps


def compute_vgg_distance_map(first_maps: list[Tensor], second_maps: list[Tensor]) -> Tensor:
    """Return the (B, H, W) distance between unit-normalised feature maps: LPIPS without its learned weights."""
    distances = []
    for first, second in zip(first_maps, second_maps, strict=True):
        distance = ((F.normalize(first, dim=1) - F.normalize(second, dim=1)) ** 2).sum(1, keepdim=True)
        distances.append(F.interpolate(distance, first_maps[0].shape[-2:], mode="bilinear")[:, 0])
    return torch.stack(distances).mean(0)


def _compute_cubic_kernel(first_ND: np.ndarray, second_MD: np.ndarray) -> np.ndarray:
    return (first_ND.astype(float) @ second_MD.T / first_ND.shape[1] + 1) ** 3


def _compute_off_diagonal_mean(matrix_NN: np.ndarray) -> float:
    return (matrix_NN.sum() - matrix_NN.trace()) / (matrix_NN.size - len(matrix_NN))


def compute_kid(first_ND: np.ndarray, second_MD: np.ndarray) -> float:
    """Return the unbiased squared MMD between two sets of features, with the cubic kernel (Binkowski et al. 2018)."""
    within_first = _compute_off_diagonal_mean(_compute_cubic_kernel(first_ND, first_ND))
    within_second = _compute_off_diagonal_mean(_compute_cubic_kernel(second_MD, second_MD))
    between_sets = _compute_cubic_kernel(first_ND, second_MD).mean()
    return float(within_first + within_second - 2 * between_sets)


def _compute_covariance_factor(features_ND: np.ndarray) -> np.ndarray:
    """Return an (N, D) matrix A such that A^T A is the covariance of `features_ND`."""
    return (features_ND - features_ND.mean(0, dtype=float)) / np.sqrt(len(features_ND) - 1)


def compute_fid(first_ND: np.ndarray, second_MD: np.ndarray) -> float:
    """Return the Frechet distance between Gaussians fitted to two sets of features."""
    first_factor = _compute_covariance_factor(first_ND)
    second_factor = _compute_covariance_factor(second_MD)
    mean_shift = first_ND.mean(0, dtype=float) - second_MD.mean(0, dtype=float)
    # The trace of the square root of the covariances' product, without a D x D matrix square root.
    cross_trace = np.linalg.norm(first_factor @ second_factor.T, "nuc")
    return float(mean_shift @ mean_shift + (first_factor**2).sum() + (second_factor**2).sum() - 2 * cross_trace)


def compute_one_nn_accuracy(real_ND: np.ndarray, generated_ND: np.ndarray) -> float:
    """Return the percentage of rows whose nearest neighbour is in the same set. 50 means indistinguishable.

    Row i of both sets shows the same scene, so neither counts as a neighbour of the other.
    """
    row_count = len(real_ND)
    features = torch.from_numpy(np.concatenate([real_ND, generated_ND]))
    is_same_scene = torch.eye(row_count, dtype=torch.bool).repeat(2, 2)
    nearest_indices = torch.cdist(features, features).masked_fill(is_same_scene, torch.inf).argmin(1)
    is_real = torch.arange(2 * row_count) < row_count
    return 100 * float((is_real[nearest_indices] == is_real).float().mean())
