"""The schemas of `network.json`, which a training stage writes, and of a saved model's `model.json`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, StringConstraints

from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule

METADATA_FILE = "model.json"
NETWORK_FILE = "network.json"
MODEL_FORMAT = 2

Runtime = Literal["torch", "onnx", "openvino", "ncnn", "ultralytics"]
ModelFileName = Annotated[str, StringConstraints(pattern=r"^model\.[\w.]+$")]


class ModelMetadata(BaseModel):
    """What is needed to rebuild and run a network, and where it came from.

    A training stage sets only `task`, `network` and `input_px`. Fields that were never set are not written.
    """

    model_config = ConfigDict(extra="allow", frozen=True)

    format: int = MODEL_FORMAT
    plumeforge: str | None = None
    """The version that wrote the model."""
    task: Literal["detection", "classification"]
    network: dict[str, Any] = {}
    """Keyword arguments of `build_detector` or `Classifier`. An export does not need them."""
    input_px: tuple[PositiveInt, PositiveInt]
    """Width and height of the network's input."""
    threshold: float = 0.5
    camera_thresholds: dict[str, float] = {}
    single_frame_offset: FiniteFloat = 0.0
    """Added to the logit of a score without history, so that one threshold serves frames with and without it."""
    alarm_rule: AlarmRule = AlarmRule()
    arm: str | None = None
    seed: int | None = None
    licences: list[str] = []
    recipe: dict[str, Any] | None = None
    runtime: Runtime = "torch"
    precision: Literal["fp32", "int8"] = "fp32"
    score_gap: float | None = None
    """The difference between an export's scores and its original's."""
    box_gap: float | None = None
    """The difference between their boxes, as a fraction of a box's longer side."""
    checksums: dict[ModelFileName, str] = {}
    """The SHA-256 of every other file of the model. Required from format 2."""
    reference_scores: list[float] = []
    """The network's highest scores for a fixed input. Required from format 2."""

    @property
    def uses_history(self) -> bool:
        """Whether the network's input has nine channels: the frame's, then those of two earlier frames."""
        return bool(self.network.get("history"))

    @classmethod
    def read_file(cls, path: StoragePath) -> Self:
        """Read and validate the JSON file at `path`."""
        return cls.model_validate_json(path.read())

    def write_file(self, path: StoragePath) -> None:
        """Write the fields that were set to the JSON file at `path`."""
        path.write_json(self.model_dump(mode="json", exclude_unset=True))

    def replace_fields(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.model_validate(self.model_dump(exclude_unset=True) | changes)
