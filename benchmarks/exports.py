"""Compare the exports' latency and accuracy with eager PyTorch: `exports MODEL CALIBRATION_FRAMES DATASET OUT`."""

import sys
from functools import partial
from pathlib import Path

import plumeforge
from benchmarks.timing import measure_interleaved

# Predictions are timed in a row, since a runtime's threads spin for a while and would slow the next runtime.
PREDICTIONS_PER_ROUND = 10


def predict_repeatedly(predictor, image):
    for _ in range(PREDICTIONS_PER_ROUND):
        predictor.predict(image)


def main(model, calibration_frames, dataset, out):
    model_paths = {"eager": model}
    for name in ("onnx", "openvino"):
        model_paths[name] = plumeforge.export(model, out / name, name)
        model_paths[f"{name} int8"] = plumeforge.export(model, out / f"{name}-int8", name, int8=calibration_frames)
    image = plumeforge.read_dataset(dataset).frames[0].read_pixels()

    functions = {
        name: partial(predict_repeatedly, plumeforge.load_model(path), image) for name, path in model_paths.items()
    }
    seconds = measure_interleaved(functions, rounds=3)
    for name, path in model_paths.items():
        latency_ms = 1000 * seconds[name] / PREDICTIONS_PER_ROUND
        speedup = seconds["eager"] / seconds[name]
        accuracy = plumeforge.evaluate(path, dataset)["Ra"] if name == "eager" or "int8" in name else "as eager"
        print(f"{name}: {latency_ms:.1f} ms, {speedup:.2f} times, Ra {accuracy}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
