"""The learners' base class, shared batch type, optimisers and learning rate schedules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

type Phases = Iterator[tuple[str, dict[str, Tensor]]]

GAN_ADAM_BETAS = (0.5, 0.999)
WARMUP_START_FACTOR = 0.02
WARMUP_FRACTION = 0.06
FINAL_COSINE_FACTOR = 0.01


class DomainPair(NamedTuple):
    """Unpaired tensors of the source domain (synthetic smoke) and the target domain (real cameras)."""

    source: Tensor
    target: Tensor


class Learner[BatchT: NamedTuple](ABC):
    """Defaults for the protocol of the same name in `cluster/training/step.py`, which documents each member."""

    networks: nn.ModuleDict
    image_fields: tuple[str, ...]
    max_gradient_norm = 1e4
    supports_cuda_graphs = False

    @abstractmethod
    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]: ...

    @abstractmethod
    def run_phases(self, batch: BatchT, progress: float) -> Phases: ...

    def get_lr_factor(self, progress: float) -> float:
        return 1.0


def get_trainable_parameters(*modules: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `modules` that require gradients."""
    return [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]


def create_gan_optimiser(learning_rate: float, *modules: nn.Module) -> torch.optim.Optimizer:
    """Return Adam over `modules`, with the low momentum that adversarial training needs."""
    return torch.optim.Adam(get_trainable_parameters(*modules), learning_rate, betas=GAN_ADAM_BETAS)


def get_warmup_cosine_factor(progress: float, warmup_fraction: float = WARMUP_FRACTION) -> float:
    """Return the learning rate factor of a linear warm-up and a cosine decay, at `progress` in [0, 1]."""
    warmup = min(1.0, WARMUP_START_FACTOR + progress / warmup_fraction)
    midpoint = (1 + FINAL_COSINE_FACTOR) / 2
    amplitude = (1 - FINAL_COSINE_FACTOR) / 2
    return warmup * (midpoint + amplitude * math.cos(math.pi * progress))


def get_linear_decay_factor(progress: float) -> float:
    """Return a learning rate factor that is 1 until `progress` 0.5, then falls linearly to 0."""
    return min(1.0, 2 * (1 - progress))
