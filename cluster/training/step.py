"""One optimisation step of any learner, on one worker or many. Depends only on torch."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from plumeforge.cluster.training.cuda_graphs import CudaGraphRunner, GradientFunction, Phase
from plumeforge.cluster.training.distributed import GradientAverager, SynchronisedBatchNorm, get_rank_and_world_size


class Learner[BatchT: NamedTuple](Protocol):
    """What the loop needs from a model: networks, optimisers and a step made of phases."""

    networks: torch.nn.ModuleDict
    max_gradient_norm: float
    supports_cuda_graphs: bool
    """Whether `run_phases` depends only on tensors, and not on `progress` or other Python state."""

    @property
    def image_fields(self) -> tuple[str, ...]:
        """The batch fields that are sampled as (B, H, W, C) uint8, and reach `run_phases` as (B, C, H, W) in [0, 1]."""

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimisers by name. Called once the networks are on their device."""

    def get_lr_factor(self, progress: float) -> float:
        """Return the factor on every learning rate at `progress`, which runs from 0 to 1."""

    def run_phases(self, batch: BatchT, progress: float) -> Iterator[Phase]:
        """Yield an optimiser's name and its losses for each phase. Execution resumes after that optimiser's step."""


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class TrainStepRunner[BatchT: NamedTuple]:
    """Moves a learner to a device and runs its optimisation steps.

    `mixed_precision` enables bfloat16 autocast. `optimised` enables channels-last memory, cuDNN autotuning, fused
    optimisers and CUDA graphs; without it a step is the eager baseline of `benchmarks/steps.py`. `loss_weight` is
    the size of this worker's part of a batch, relative to the mean over the workers.
    """

    def __init__(
        self,
        learner: Learner[BatchT],
        device: torch.device,
        *,
        mixed_precision: bool,
        optimised: bool = True,
        loss_weight: float = 1.0,
    ):
        self.learner = learner
        self.device = device
        self.mixed_precision = mixed_precision
        self.loss_weight = loss_weight
        self.memory_format = torch.channels_last if optimised else torch.contiguous_format
        learner.networks.to(device, memory_format=self.memory_format)  # type: ignore[call-overload]
        torch.backends.cudnn.benchmark = optimised

        self.optimisers = learner.create_optimisers()
        for group in self._get_parameter_groups():
            group.update(initial_lr=group["lr"], fused=optimised)
        self.parameters_by_optimiser = {
            name: [parameter for group in optimiser.param_groups for parameter in group["params"]]
            for name, optimiser in self.optimisers.items()
        }

        self.compute_gradients: GradientFunction[BatchT] = self._compute_gradients_eagerly
        self.averagers: dict[str, GradientAverager] = {}
        _, world_size = get_rank_and_world_size()
        if world_size > 1:
            self.averagers = {name: GradientAverager(items) for name, items in self.parameters_by_optimiser.items()}
        elif optimised and learner.supports_cuda_graphs and device.type == "cuda":
            self.compute_gradients = CudaGraphRunner(self._compute_gradients_eagerly, device)

    def _get_parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self.optimisers.values() for group in optimiser.param_groups]

    def move_batch_to_device(self, batch: BatchT) -> BatchT:
        """Move `batch` to the device, convert the learner's `image_fields`, and widen float16 to float32."""
        tensors = []
        for name, tensor in batch._asdict().items():
            tensor = tensor.to(self.device, non_blocking=True)
            if name in self.learner.image_fields:
                tensor = (tensor.permute(0, 3, 1, 2) / 255).contiguous(memory_format=self.memory_format)
            elif tensor.dtype == torch.float16:
                tensor = tensor.float()
            tensors.append(tensor)
        return batch._make(tensors)

    def enable_autocast(self) -> torch.autocast:
        """Return a context in which operations run at the training precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision)

    def _compute_gradients_eagerly(self, batch: BatchT, progress: float) -> Iterator[Phase]:
        phases = self.learner.run_phases(self.move_batch_to_device(batch), progress)
        while True:
            batch_norm = SynchronisedBatchNorm()
            with self.enable_autocast(), batch_norm if self.averagers else nullcontext():
                phase = next(phases, None)
            if phase is None:
                return
            optimiser_name, losses = phase
            parameters = self.parameters_by_optimiser[optimiser_name]
            self.optimisers[optimiser_name].zero_grad()
            total_loss = torch.stack([loss.float() for loss in losses.values()]).sum()
            if self.averagers:
                with self.averagers[optimiser_name].average_gradients():
                    batch_norm.attach_reductions(self.loss_weight * total_loss).backward(inputs=parameters)
            else:
                total_loss.backward(inputs=parameters)
            for parameter in parameters:  # As with several workers, weight decay applies to an unused parameter.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            yield optimiser_name, {name: loss.detach() for name, loss in losses.items()}

    def run_step(self, batch: BatchT, progress: float) -> dict[str, Tensor]:
        """Run every phase (backward pass, gradient averaging, clipping, optimiser step) and return all losses."""
        for group in self._get_parameter_groups():
            group["lr"] = group["initial_lr"] * self.learner.get_lr_factor(progress)
        step_losses: dict[str, Tensor] = {}
        for optimiser_name, phase_losses in self.compute_gradients(batch, progress):
            parameters = self.parameters_by_optimiser[optimiser_name]
            torch.nn.utils.clip_grad_norm_(parameters, self.learner.max_gradient_norm)
            self.optimisers[optimiser_name].step()
            step_losses |= phase_losses
        return step_losses
