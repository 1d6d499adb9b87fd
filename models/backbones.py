"""timm networks as backbones that take RGB in [0, 1]."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]

MIN_FROZEN_KERNEL_SIZE = 7


def _create_timm_model(name: str, weights: Weights | None, **options: Any) -> Any:
    if name.startswith(("vit_", "deit")):
        options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
    overlay = {"state_dict": dict(weights)} if weights else None
    return timm.create_model(name, pretrained=bool(weights), pretrained_cfg_overlay=overlay, **options)


def create_input_normaliser(mean: tuple[float, ...], std: tuple[float, ...]) -> nn.Module:
    """Return (RGB - `mean`) / `std` as a frozen convolution, which exports, and unpickles without Plumeforge."""
    layer = nn.Conv2d(3, 3, 1, groups=3).requires_grad_(False)
    layer.weight.copy_(1 / torch.tensor(std).view(3, 1, 1, 1))
    assert layer.bias is not None
    layer.bias.copy_(-torch.tensor(mean) / torch.tensor(std))
    return layer


def _prepend_normaliser(network: Any) -> nn.Sequential:
    normaliser = create_input_normaliser(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return nn.Sequential(normaliser, network)


def freeze_large_depthwise_kernels(backbone: nn.Module) -> None:
    """Freeze kernels such as ConvNeXt's 7x7, which are 3% of its weights but cost 30% of a CPU step in gradients."""
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.kernel_size[0] >= MIN_FROZEN_KERNEL_SIZE:
            layer.requires_grad_(False)


def create_feature_backbone(name: str, weights: Weights | None) -> tuple[nn.Sequential, list[int]]:
    """Return the timm model `name`, giving its last three feature maps (usually strides 8 to 32), and their widths."""
    network = _create_timm_model(name, weights, features_only=True, out_indices=(-3, -2, -1))
    if weights:
        freeze_large_depthwise_kernels(network)
    return _prepend_normaliser(network), network.feature_info.channels()


class _MaxPooling(nn.Module):
    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return feature_maps[0].amax(dim=(2, 3))


def create_max_pooled_backbone(name: str, weights: Weights | None, level: int) -> tuple[nn.Sequential, int]:
    """Return the timm model `name` up to feature map `level`, giving each channel's maximum, and the channel count."""
    network = _create_timm_model(name, weights, features_only=True, out_indices=(level,))
    return _prepend_normaliser(network).append(_MaxPooling()), network.feature_info.channels()[0]


def create_pooled_backbone(name: str, weights: Weights | None) -> nn.Sequential:
    """Return the timm model `name` without its classifier, giving (B, C) pooled features."""
    return _prepend_normaliser(_create_timm_model(name, weights, num_classes=0))
