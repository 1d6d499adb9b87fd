"""The `convert` command: a dataset's smoke labels in another format."""

from collections.abc import Iterable
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.reading import check_usable, read_dataset
from plumeforge.pipelines.datasets.writing import check_output_format, write_dataset
from plumeforge.pipelines.outputs import OutputDirectory


def convert(
    dataset: str | Path,
    out: str | Path,
    format: str,
    smoke_classes: Iterable[str] = (),
    *,
    time_zone: str | None = None,
    path_pattern: str | None = None,
) -> Path:
    """Write `dataset` to the directory `out` as yolo, voc or coco, and return that directory.

    The other parameters are those of `read_dataset`.
    """
    check_output_format(format)
    output_directory = OutputDirectory(out, "convert")
    if Path(dataset).expanduser().resolve().is_relative_to(output_directory.path):
        raise InputError(f"{out}: is the dataset itself; choose another --out")
    contents = read_dataset(
        dataset, smoke_classes, output_directory.path, time_zone=time_zone, path_pattern=path_pattern
    )
    frames = check_usable(contents).frames
    unboxed_names = [frame.name for frame in frames if frame.label != "clear" and not frame.boxes]
    if unboxed_names:
        raise InputError(
            f"{dataset}: {len(unboxed_names)} smoke images, such as {unboxed_names[0]}, have no box, "
            f"so {format} would call them clear"
        )
    with output_directory.replace_files():
        write_dataset(frames, output_directory, format)
    return output_directory.path
