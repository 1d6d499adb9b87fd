"""A user's own ultralytics `.pt` or `.onnx` file, run by ultralytics as they run it today: whole frames, no tiles."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.class_names import SmokeClasses
from plumeforge.pipelines.serving.inference import MIN_CANDIDATE_SCORE, NetworkInput, Predictor
from plumeforge.pipelines.serving.metadata import ModelMetadata

MODEL_SUFFIXES = (".pt", ".onnx")
DEFAULT_THRESHOLD = 0.25  # ultralytics' own.
MAX_CANDIDATE_COUNT = 3000
BLANK_FRAME = np.zeros((64, 64, 3), np.uint8)


def _select_smoke_classes(path: Path, class_names: dict[int, str]) -> list[int]:
    """Return the only class, or those whose names mean smoke in a dataset."""
    indices = [index for index, name in class_names.items() if len(class_names) == 1 or name in SmokeClasses()]
    if not indices:
        raise InputError(f"{path}: none of its {len(class_names)} classes has `smoke` in its name")
    return indices


class PlainUltralyticsPredictor(Predictor):
    """Gives the smoke boxes of the detector in the file `path`. Loading a `.pt` file runs its pickle."""

    def __init__(self, path: Path):
        from ultralytics import YOLO  # An edge install lacks it.

        self.path = path
        self._model: Any = YOLO(path)
        # An IoU limit of 1 leaves NMS to the caller, which applies ignore regions first.
        self._options: dict[str, Any] = {
            "conf": MIN_CANDIDATE_SCORE,
            "iou": 1.0,
            "max_det": MAX_CANDIDATE_COUNT,
            "verbose": False,
        }
        if self._model.task != "detect":
            raise InputError(f"{path}: its task is {self._model.task}; expected detect")
        self._model.predict(BLANK_FRAME, **self._options)
        self._options["classes"] = _select_smoke_classes(path, self._model.names)
        height, width = self._model.predictor.imgsz
        metadata = ModelMetadata(task="detection", input_px=(width, height), threshold=DEFAULT_THRESHOLD)
        super().__init__(StoragePath.parse(path.parent), metadata, self._model)

    @override
    def list_files(self) -> list[Path]:
        return [self.path]

    @override
    def find_batch_candidates(self, inputs: Sequence[NetworkInput]) -> list[np.ndarray]:
        results = (self._model.predict(item.image[..., ::-1].copy(), **self._options)[0] for item in inputs)
        return [result.boxes.data[:, :5].cpu().numpy().astype(float) for result in results]
