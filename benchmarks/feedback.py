"""What `calibrate` on a day of false alarms removes, and what it costs: `feedback MODEL DATA OUT`.

The webcam of `service/val/days` is renamed, so that it starts at the general threshold. Each of its two days is
calibrated on in turn, and the other is replayed. It has no fire, so the cost is shown on `service/val/ignitions`.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import plumeforge
from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics, split_streams
from plumeforge.pipelines.evaluation.scoring import predict_frames

CAMERA = "webcam"


def main(model, data_root, out):
    predictor = plumeforge.load_model(model)
    rule = predictor.metadata.alarm_rule
    day_frames = [
        replace(frame, camera=CAMERA) for frame in plumeforge.read_dataset(data_root / "service/val/days").frames
    ]
    days = split_streams(predict_frames(predictor, day_frames))
    fires = predict_frames(predictor, plumeforge.read_dataset(data_root / "service/val/ignitions").frames)

    def describe_alarms(day, get_threshold):
        false_alarm_count = compute_alarm_metrics(day, get_threshold, rule)["false_alarms"]
        own_count = compute_alarm_metrics(fires, get_threshold, rule)["fires_found"]
        shared_count = compute_alarm_metrics(fires, lambda camera: get_threshold(CAMERA), rule)["fires_found"]
        return (
            f"threshold {get_threshold(CAMERA):.2f}, {false_alarm_count} false alarms on the other day, "
            f"{own_count} fires found on other cameras, {shared_count} if they had this threshold"
        )

    for index, (reviewed_day, other_day) in enumerate(zip(days, reversed(days), strict=True)):
        footage = out / f"day-{index}"
        (footage / CAMERA).mkdir(parents=True, exist_ok=True)
        for prediction in reviewed_day:
            shutil.copy(prediction.frame.image.file.path, footage / CAMERA / f"{prediction.frame.time:.0f}.jpg")
        plumeforge.calibrate(model, footage, out / f"model-{index}")
        print("before:", describe_alarms(other_day, predictor.get_threshold))
        print("after: ", describe_alarms(other_day, plumeforge.load_model(out / f"model-{index}").get_threshold))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
