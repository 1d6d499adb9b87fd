"""`dataset.parquet`: the table that `convert` and `generate` write beside a dataset, with its format version."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from plumeforge.cluster.storage import check_format_version

MANIFEST_FILE = "dataset.parquet"
FORMAT_KEY = b"plumeforge_format"
DATASET_FORMAT = 2
"""In format 1, VOC files count pixels from 0."""

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("file", "label", "camera", "site", "sequence", "parameters"), pa.string()),
        **dict.fromkeys(("width", "height", "seed"), pa.int64()),
        **dict.fromkeys(("time", "seconds"), pa.float64()),
        "boxes": pa.list_(pa.list_(pa.float64())),
        "view": pa.string(),
    },
    metadata={FORMAT_KEY: str(DATASET_FORMAT)},
)


def read_dataset_format(directory: Path) -> int | None:
    """Return the format version of the dataset in `directory`, or None if Plumeforge did not write it.

    Raises InputError if a later release wrote it.
    """
    path = directory / MANIFEST_FILE
    try:
        with path.open("rb") as file:
            version = pq.read_schema(file).metadata[FORMAT_KEY].decode()
    except OSError, pa.ArrowException, LookupError, TypeError, ValueError:
        return None
    check_format_version(int(version) if version.isdecimal() else version, DATASET_FORMAT, path)
    return int(version)
