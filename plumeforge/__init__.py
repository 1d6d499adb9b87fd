"""Plumeforge: synthetic wildfire smoke, and detectors trained on it, for lookout cameras."""

from importlib import import_module
from typing import Any

from plumeforge import privacy
from plumeforge.errors import InputError, PlumeforgeError, ProcessingError

__version__ = "0.1.0"

# Public functions and their modules. They are imported on first use, so that `import plumeforge` needs neither torch
# nor Ray. __init__.pyi lists them for type checkers.
_LAZY_EXPORTS = {
    "run": "pipelines.commands.run",
    "generate": "pipelines.commands.generate",
    "write_plume_library": "pipelines.commands.plumes",
    "sweep": "tune.search",
    "build_benchmark": "pipelines.commands.benchmark",
    "read_dataset": "pipelines.datasets.reading",
    "inspect": "pipelines.commands.inspect",
    "convert": "pipelines.commands.convert",
    "masks": "pipelines.commands.masks",
    "load_model": "pipelines.serving.predictor",
    "predict": "pipelines.commands.predict",
    "evaluate": "pipelines.commands.evaluate",
    "calibrate": "pipelines.commands.calibrate",
    "export": "pipelines.commands.export",
    "watch": "pipelines.commands.watch",
    "send_test_alarm": "pipelines.commands.watch",
}
__all__ = ["InputError", "PlumeforgeError", "ProcessingError", *_LAZY_EXPORTS]

privacy.disable_telemetry()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'plumeforge' has no attribute {name!r}")
    return getattr(import_module(f"plumeforge.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_LAZY_EXPORTS])
