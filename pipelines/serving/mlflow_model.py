"""A model as an MLflow pyfunc. MLflow stores a copy of this file, and runs it when it loads the model."""

import json
from typing import Any

import mlflow
import numpy as np
import pandas as pd

from plumeforge.errors import InputError
from plumeforge.pipelines.imaging.codecs import decode_image
from plumeforge.pipelines.serving.predictor import load_model


class SmokeModel(mlflow.pyfunc.PythonModel):
    """Maps `image` (a path) or `image_bytes` (a file's contents) to `smoke`, `score` and `boxes`, which is JSON.

    `camera` and `time` (Unix seconds) are optional. A model with history compares a row that has a time with its
    camera's earlier rows.
    """

    def load_context(self, context: Any) -> None:
        self.predictor = load_model(context.artifacts["model"])

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # MLflow would enforce hints.
        output_rows = []
        for row in model_input.to_dict("records"):
            time_s = None if pd.isna(row.get("time")) else row["time"]
            image = row.get("image") if pd.isna(row.get("image_bytes")) else decode_image(bytes(row["image_bytes"]))
            if not isinstance(image, str | np.ndarray):
                raise InputError("every row needs `image` or `image_bytes`")
            prediction = self.predictor.predict(image, row.get("camera"), time_s)
            boxes = json.dumps(prediction.boxes)
            output_rows.append({"smoke": prediction.smoke, "score": prediction.score, "boxes": boxes})
        return pd.DataFrame(output_rows)


mlflow.models.set_model(SmokeModel())
