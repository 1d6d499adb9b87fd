"""Replay of a training step as CUDA graphs, since Python launches small kernels slower than a GPU runs them."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

type Phase = tuple[str, dict[str, Tensor]]
"""An optimiser's name, and the named losses whose sum it minimises."""
type GradientFunction[BatchT] = Callable[[BatchT, float], Iterator[Phase]]

WARMUP_STEP_COUNT = 2


class CudaGraphRunner[BatchT: NamedTuple]:
    """A replacement for `compute_gradients`, which must launch the same kernels at every step.

    Each phase is a separate graph, so the caller can clip gradients and step an optimiser between phases. A step
    that synchronises with the GPU, for example to get a data-dependent shape, cannot be captured and runs eagerly.
    """

    def __init__(self, compute_gradients: GradientFunction[BatchT], device: torch.device):
        self.compute_gradients = compute_gradients
        self.device = device
        self.completed_warmup_steps = 0
        self.phase_count = 0
        self.synchronises = False
        self.static_inputs: list[Tensor] = []
        self.graphs: list[tuple[torch.cuda.CUDAGraph, Phase]] = []

    def __call__(self, batch: BatchT, progress: float) -> Iterator[Phase]:
        if self.completed_warmup_steps < WARMUP_STEP_COUNT:
            yield from self._run_warmup_step(batch, progress)
        elif self.synchronises:
            yield from self.compute_gradients(batch, progress)
        else:
            if not self.graphs:
                self._capture_graphs(batch, progress)
            yield from self._replay_graphs(batch)

    def _run_warmup_step(self, batch: BatchT, progress: float) -> Iterator[Phase]:
        """Run an eager step, in which cuDNN selects its kernels, and detect whether it synchronises."""
        self.completed_warmup_steps += 1
        self.phase_count = 0
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                for phase in self.compute_gradients(batch, progress):
                    self.phase_count += 1
                    yield phase
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.synchronises = any("called a synchronizing" in str(warning.message) for warning in caught_warnings)

    def _capture_graphs(self, batch: BatchT, progress: float) -> None:
        self.static_inputs = [tensor.to(self.device, copy=True) for tensor in batch]
        phases = self.compute_gradients(batch._make(self.static_inputs), progress)
        memory_pool = torch.cuda.graph_pool_handle()
        for _ in range(self.phase_count):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
                self.graphs.append((graph, next(phases)))

    def _replay_graphs(self, batch: BatchT) -> Iterator[Phase]:
        for static_input, tensor in zip(self.static_inputs, batch, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        for graph, (optimiser_name, losses) in self.graphs:
            graph.replay()
            yield optimiser_name, {name: loss.clone() for name, loss in losses.items()}
