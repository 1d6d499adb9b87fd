"""Small datasets on disk, for the tests of reading and writing."""

import av

from plumeforge import read_dataset
from tests.support import create_landscape, save_image

BOX = [32, 24, 64, 72]
YOLO_BOX = "0.375 0.5 0.25 0.5"


def format_voc(boxes, size=(128, 96), name="smoke", extra=""):
    """Format `boxes`, whose pixels count from 0, as VOC does: from 1."""
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for x0, y0, x1, y1 in boxes
    )
    return f"<annotation>{extra}<size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def write_files(root, *image_names, texts=None):
    """Write a distinct 128x96 image for each of `image_names`, and the text or bytes of each file in `texts`."""
    for frame_index, name in enumerate(image_names):
        save_image(create_landscape(0, frame_index), root / name)
    for name, content in (texts or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_video(path, times_s, codec="mpeg4", container_format=None):
    """Write a video with a frame at each of `times_s`, which are multiples of 0.2 s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=5, width=128, height=96)
        for frame_index, time_s in enumerate(times_s):
            frame = av.VideoFrame.from_ndarray(create_landscape(0, frame_index), format="rgb24")
            frame.pts = round(time_s * 5)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_single_frame(root, **options):
    dataset = read_dataset(root, **options)
    assert not dataset.problems
    (frame,) = dataset.frames
    return frame


def read_labels(root, **options):
    """Return each frame's label, and "problem" for each listed file, by name."""
    dataset = read_dataset(root, **options)
    return {problem.file: "problem" for problem in dataset.problems} | {
        frame.name: frame.label for frame in dataset.frames
    }
