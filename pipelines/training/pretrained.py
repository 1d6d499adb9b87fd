"""Pretrained weights: resolved on the driver before any work, and passed to workers as a stage's output."""

from pathlib import Path

import safetensors.numpy

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.errors import InputError
from plumeforge.pipelines.serving.weights import WEIGHTS_FILE, save_weights

LAYOUT_FILE = "layout.json"
VGG_FIRST_WEIGHT = "features.0.weight"
VGG_CLASSIFIER_PREFIXES = ("pre_logits.", "head.")  # 500 MB that the perceptual loss does not use.


def find_cached_weights(name: str) -> str | None:
    """Return the path of the timm weights `name` in the Hugging Face cache, or None if they are not there."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(f"timm/{name}", WEIGHTS_FILE)
    return path if isinstance(path, str) else None


def resolve_weights_path(name: str) -> Path:
    """Return the local file of `name`: an ultralytics `.pt` path, or timm weights, which are downloaded if needed."""
    if name.endswith(".pt"):
        if not Path(name).is_file():
            raise InputError(f"{name}: no such checkpoint; download it from ultralytics and give its path")
        return Path(name).resolve()
    from huggingface_hub import hf_hub_download

    try:
        return Path(find_cached_weights(name) or hf_hub_download(f"timm/{name}", WEIGHTS_FILE))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise InputError(
            f"the weights {name!r} can't be downloaded from huggingface.co/timm ({type(error).__name__}). "
            "Check the name and its tag, or run `plumeforge fetch` where there is a network"
        ) from error


def store_weights(context: StageContext, path: Path) -> None:
    """Copy the weights at `path` to the stage's output as safetensors, with the layout of a `.pt` checkpoint."""
    if path.suffix == ".pt":
        from plumeforge.models.detectors.yolo import read_checkpoint  # timm weights need no torch or ultralytics.

        layout, weights = read_checkpoint(str(path))
        (context.output_path / LAYOUT_FILE).write_json(layout)
        save_weights(context.output_path, weights)
        return
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        unused_prefixes = VGG_CLASSIFIER_PREFIXES if VGG_FIRST_WEIGHT in names else ()
        tensors = {name: file.get_tensor(name) for name in names if not name.startswith(unused_prefixes)}
    (context.output_path / WEIGHTS_FILE).write(safetensors.numpy.save(tensors))


def is_pretrained(name: str) -> bool:
    """Return whether `name` is a timm name with a tag, or a checkpoint. A bare name or a YAML has no weights."""
    return "." in name and not name.endswith((".yaml", ".yml"))


def check_backbone(name: str | None) -> None:
    """Raise `InputError` unless `name` is a timm model."""
    import timm

    if not name or not timm.is_model(name):
        raise InputError(f"the backbone {name!r} is no timm model; set `trunk` to a name such as resnet18.a1_in1k")
