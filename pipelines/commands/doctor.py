"""`doctor`: check the installation, and report how to fix what is missing."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Literal

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import PlumeforgeError
from plumeforge.pipelines.blender.install import ENVIRONMENT_DIRECTORY
from plumeforge.pipelines.blender.process import BlenderProcess
from plumeforge.pipelines.recipes.loading import RECIPE_DIRECTORY, load_recipe
from plumeforge.pipelines.studies.planning import list_weight_names
from plumeforge.pipelines.training.pretrained import find_cached_weights

BYTES_PER_GB = 1e9

type CheckState = Literal["ok", "absent", "broken"]
type CheckResult = tuple[CheckState, str]


def _check_blender() -> CheckResult:
    with closing(BlenderProcess()) as blender:
        image = blender.render(
            "volume", depth_per_point=np.ones((4, 4, 4)), size=(8, 8), suns=[], sky=(1, 1, 1), samples=2
        )
    alpha = image[..., 3]
    if not alpha.any():
        return "broken", f"a test volume rendered as transparent; delete {ENVIRONMENT_DIRECTORY} to reinstall Blender"
    return "ok", "BlenderProc rendered a volume"


def _check_fds() -> CheckResult:
    executable = shutil.which("fds")
    if not executable:
        return "absent", "not on the PATH. Only running decks needs it; NIST distributes it"
    return "ok", executable


def _check_gpus() -> CheckResult:
    import torch

    gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if gpu_names:
        return "ok", ", ".join(gpu_names)
    if shutil.which("nvidia-smi"):
        return (
            "absent",
            f"there is a driver, but torch (CUDA {torch.version.cuda}) finds no GPU; see docs/cluster.md",
        )
    return "absent", "none found, so this machine uses its CPUs"


def _check_weights(recipe_name: str) -> CheckResult:
    missing_names = [name for name in list_weight_names(load_recipe(recipe_name)) if not find_cached_weights(name)]
    if missing_names:
        advice = f"they download on first use, or with `plumeforge fetch {recipe_name}`"
        return "absent", f"{', '.join(missing_names)}; {advice}"
    return "ok", "cached locally"


def _check_storage(cache: str) -> CheckResult:
    cache_path = StoragePath.parse(cache)
    probe_path = cache_path / f".probe-{uuid.uuid4().hex}"
    probe_path.write(b"")
    probe_path.delete()
    if cache_path.is_remote:
        return "ok", f"{cache_path} is writable"
    free_gb = shutil.disk_usage(cache_path.path).free / BYTES_PER_GB
    return "ok", f"{cache_path} is writable, with {free_gb:.0f} GB free"


def run_checks(cache: str | None = None) -> Iterator[tuple[CheckState, str, str]]:
    """Yield the state, subject and detail of every check. `cache` is the storage to test, by default `.`."""
    checks: dict[str, Callable[[], CheckResult]] = {"Blender": _check_blender, "FDS": _check_fds, "GPUs": _check_gpus}
    for recipe_path in sorted(RECIPE_DIRECTORY.glob("*.yaml")):
        checks[f"weights for {recipe_path.stem}"] = partial(_check_weights, recipe_path.stem)
    checks["storage"] = partial(_check_storage, cache or ".")
    for subject, check in checks.items():
        try:
            state, detail = check()
        except (PlumeforgeError, OSError, ImportError) as error:
            yield "broken", subject, str(error)
        else:
            yield state, subject, detail
