"""Fires found when a camera sends only every seventh frame: `intervals MODEL DATA`.

It replays the sequences of `lookouts/test` that have ten or more smoke frames, from each of the seven first frames.
"""

import sys
from pathlib import Path

import plumeforge
from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics
from plumeforge.pipelines.evaluation.scoring import predict_frames
from plumeforge.pipelines.serving.streams import group_streams

FRAME_STRIDE = 7
MIN_SMOKE_FRAME_COUNT = 10


def main(model, data_root):
    predictor = plumeforge.load_model(model)
    frames = plumeforge.read_dataset(data_root / "lookouts/test").frames
    sequences = [[frames[index] for index in stream] for stream in group_streams(frames)]
    fires = [fire for fire in sequences if sum(frame.label == "smoke" for frame in fire) >= MIN_SMOKE_FRAME_COUNT]
    for first_index in range(FRAME_STRIDE):
        predictions = predict_frames(predictor, [frame for fire in fires for frame in fire[first_index::FRAME_STRIDE]])
        alarms = compute_alarm_metrics(predictions, predictor.get_threshold, predictor.metadata.alarm_rule)
        print(
            f"from frame {first_index}: {alarms['fires_found']} of {alarms['fires']} fires, "
            f"median {alarms['median_minutes_to_alarm']} minutes, {alarms['false_alarms']} false alarms",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
