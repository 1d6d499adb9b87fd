"""Deterministic sampling and prefetching of examples, and their collation. A batch is a NamedTuple of tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

type Sampler[ExampleT] = Callable[[np.random.Generator], ExampleT]
"""Draws one example."""


def pin_tensor(tensor: Tensor) -> Tensor:
    """Copy `tensor` to page-locked memory if there is a GPU, so that its transfer is asynchronous."""
    return tensor.pin_memory() if torch.cuda.is_available() else tensor


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for a GPU. On a CPU they may share their memory."""
    return pin_tensor(torch.from_numpy(np.require(array, requirements="W"))).to(device, non_blocking=True)


def stack_examples(examples: list[Any]) -> Any:
    """Collate `examples` that are the batch's fields without their batch dimension."""
    return examples[0]._make(pin_tensor(torch.stack(field)) for field in zip(*examples, strict=True))


def sample_examples[ExampleT](sampler: Sampler[ExampleT], seed: int, indices: range) -> list[ExampleT]:
    """Draw one example for each of `indices`. An example depends only on `seed` and its own index."""
    return [sampler(np.random.default_rng([seed, index])) for index in indices]


def sample_batch[BatchT: NamedTuple](sampler: Sampler[BatchT], seed: int, indices: range) -> BatchT:
    """Draw and stack one example for each of `indices`."""
    return stack_examples(sample_examples(sampler, seed, indices))


def prefetch_examples[ExampleT](
    sampler: Sampler[ExampleT], seed: int, index_ranges: Iterable[range]
) -> Iterator[list[ExampleT]]:
    """Yield the examples of each of `index_ranges`, in order, while background threads sample the next ones."""
    thread_count = torch.get_num_threads() if torch.cuda.is_available() else 1
    with ThreadPoolExecutor(thread_count) as executor:
        pending: deque[Future[list[ExampleT]]] = deque()
        for indices in index_ranges:
            pending.append(executor.submit(sample_examples, sampler, seed, indices))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
