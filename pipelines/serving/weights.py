"""Reading and writing network weights. torch is imported on use, since exports run without it."""

from typing import TYPE_CHECKING

from plumeforge.cluster.storage import StoragePath

if TYPE_CHECKING:
    from plumeforge.models.backbones import Weights

WEIGHTS_FILE = "model.safetensors"


def load_weights(directories: list[StoragePath]) -> Weights | None:
    """Read the weights in the first of `directories`. An empty list, from an optional stage input, returns None."""
    import safetensors.torch

    if not directories:
        return None
    return safetensors.torch.load((directories[0] / WEIGHTS_FILE).read())


def save_weights(directory: StoragePath, weights: Weights) -> None:
    """Write the state dict `weights` to `WEIGHTS_FILE` in `directory`."""
    import safetensors.torch

    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    (directory / WEIGHTS_FILE).write(safetensors.torch.save(tensors))
