"""Data-parallel training that gives the gradients and batch statistics of one worker, for shards of any sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.functional_collectives import all_reduce
from torch.overrides import TorchFunctionMode

BUCKET_BYTES = 8 * 2**20


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this worker's rank and the worker count, or (0, 1) outside distributed training."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class SynchronisedBatchNorm(TorchFunctionMode):
    """Inside this context, batch normalisation in training mode uses the statistics of all workers' examples.

    torch's SyncBatchNorm needs CUDA, and replaces the modules whose classes timm and ultralytics rely on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._group: Any = dist.group.WORLD
        self._reduced_moments: list[Tensor] = []

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A call without running statistics normalises one example, as instance normalisation.
        if func is F.batch_norm and kwargs["training"] and args[1] is not None:
            return self._normalise_batch(*args, **kwargs)
        return func(*args, **kwargs)

    def _normalise_batch(
        self,
        inputs: Tensor,
        running_mean: Tensor,
        running_variance: Tensor,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        local_variance, local_mean = torch.var_mean(inputs.float(), [0, *range(2, inputs.ndim)], correction=0)
        local_mean = local_mean.double()
        local_moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean**2])
        moments = all_reduce(local_moments * inputs[:, 0].numel(), "sum", self._group)
        self._reduced_moments.append(moments)
        count = moments[0].detach()
        mean = moments[1] / count
        variance = moments[2] / count - mean**2
        running_mean.lerp_(mean.detach().float(), momentum)
        running_variance.lerp_((variance.detach() * count / (count - 1)).float(), momentum)

        scale = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean.float() * scale
        channel_shape = (-1, *[1] * (inputs.ndim - 2))
        return torch.addcmul(shift.view(channel_shape), inputs, scale.view(channel_shape)).to(inputs.dtype)

    def attach_reductions(self, loss: Tensor) -> Tensor:
        """Return `loss`, unchanged in value, as a function of every reduction.

        A worker whose own examples leave a branch unused must still join that branch's reductions in backward.
        """
        return loss + 0 * sum(moments.sum().float() for moments in self._reduced_moments)


class GradientAverager:
    """Averages the gradients of `parameters` over the workers, one bucket at a time while backward continues."""

    def __init__(self, parameters: Sequence[Tensor]):
        # A separate group, since its reductions interleave with batch normalisation's in no fixed order.
        self._group: Any = dist.new_group()
        self._buckets: list[list[Tensor]] = []
        bucket_bytes = BUCKET_BYTES
        for parameter in reversed(parameters):  # About the order in which backward reaches them.
            if bucket_bytes >= BUCKET_BYTES:
                self._buckets.append([])
                bucket_bytes = 0
            self._buckets[-1].append(parameter)
            bucket_bytes += parameter.nbytes

    def _start_reduction(self, bucket: list[Tensor]) -> tuple[Tensor, dist.Work]:
        gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in bucket]
        flattened = torch.cat([gradient.reshape(-1) for gradient in gradients]) / dist.get_world_size()
        work = dist.all_reduce(flattened, group=self._group, async_op=True)
        assert work
        return flattened, work

    @contextmanager
    def average_gradients(self) -> Iterator[None]:
        """Average the gradients that a backward pass inside the block creates. An unused parameter's is zero."""
        waiting_by_bucket = [set(bucket) for bucket in self._buckets]
        reductions: list[tuple[Tensor, dist.Work]] = []

        def start_ready_reductions(parameter: Tensor) -> None:
            for waiting_parameters in waiting_by_bucket:
                waiting_parameters.discard(parameter)
            # Every worker must start the buckets in the same order.
            while len(reductions) < len(self._buckets) and not waiting_by_bucket[len(reductions)]:
                reductions.append(self._start_reduction(self._buckets[len(reductions)]))

        parameters = [parameter for bucket in self._buckets for parameter in bucket if parameter.requires_grad]
        hooks = [parameter.register_post_accumulate_grad_hook(start_ready_reductions) for parameter in parameters]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        reductions += [self._start_reduction(bucket) for bucket in self._buckets[len(reductions) :]]
        for bucket, (flattened, work) in zip(self._buckets, reductions, strict=True):
            work.wait()
            means = flattened.split([parameter.numel() for parameter in bucket])
            for parameter, mean in zip(bucket, means, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))
