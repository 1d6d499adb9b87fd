"""Reading the weights of a pickled ultralytics checkpoint without running any code that it names."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from plumeforge.models.backbones import Weights


class _InertObject:
    """The substitute for every class and function in a pickle. It keeps an object's attributes and does nothing."""

    def __init__(self, *arguments: object):
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _iterate_tensors(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield what `nn.Module.state_dict` would, from a module's pickled attributes."""
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor.detach()
    for name, child in module._modules.items():
        if child is not None:
            yield from _iterate_tensors(child, f"{prefix}{name}.")


def read_checkpoint_weights(data: bytes) -> Weights:
    """Return the state dict of a `Yolo` from `data`, the bytes of the checkpoint that it wrote."""
    # Allowing the real classes would not be safe: some of their constructors evaluate strings or load other pickles.
    global_names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    with torch.serialization.safe_globals([(type("Inert", (_InertObject,), {}), name) for name in global_names]):
        checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return dict(_iterate_tensors(checkpoint["model"], prefix="net."))
