"""Compare the cost of one 1080p frame with `yolo11s.yaml`'s, on one core: `frame_cost MODEL FRAMES OUT`.

Run it under `taskset -c 0`. FRAMES is a directory of one camera's consecutive frames. Our time is the whole path from
decoded pixels to alarms, history included. The baseline's is ONNX Runtime's pass at 1024x576, with no NMS.
"""

import itertools
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import plumeforge
from benchmarks.timing import measure_interleaved
from plumeforge.models.detectors.registry import build_detector
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline, PipelineFrame
from plumeforge.pipelines.serving.conversion import convert_to_onnx
from plumeforge.pipelines.serving.runtimes import to_input_batch

FRAME_PX = (1920, 1080)
BASELINE_PX = (1024, 576)
INTERVAL_S = 60


def create_baseline(image):
    def prepare_input():
        return np.ascontiguousarray(to_input_batch(resize_image(image, *BASELINE_PX)))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = convert_to_onnx(build_detector("yolo11s.yaml").eval(), prepare_input())
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return lambda: session.run(None, {"image": prepare_input()})


def process_next_frame(pipeline, frames):
    pipeline.process_frames([next(frames)])


def main(model, frames_directory, out):
    torch.set_num_threads(1)
    images = [
        resize_image(frame.read_pixels(), *FRAME_PX) for frame in plumeforge.read_dataset(frames_directory).frames
    ]
    model_paths = {
        "torch": model,
        "openvino": plumeforge.export(model, out / "openvino", "openvino"),
        "openvino int8": plumeforge.export(model, out / "openvino-int8", "openvino", int8=frames_directory),
        "onnx": plumeforge.export(model, out / "onnx", "onnx"),
        "ncnn": plumeforge.export(model, out / "ncnn", "ncnn"),
    }
    functions = {"yolo11s": create_baseline(images[0])}
    for name, path in model_paths.items():
        frames = (
            PipelineFrame("camera", None, INTERVAL_S * index, image)
            for index, image in enumerate(itertools.cycle(images))
        )
        functions[name] = partial(process_next_frame, AlarmPipeline(plumeforge.load_model(path)), frames)
    seconds = measure_interleaved(functions, rounds=9, clock=time.process_time)
    for name, duration_s in seconds.items():
        print(f"{name}: {1000 * duration_s:.0f} CPU-ms, {seconds['yolo11s'] / duration_s:.2f} times as fast as yolo11s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
