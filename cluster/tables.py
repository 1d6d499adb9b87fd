"""Tables stored as Parquet shards, with each shard's binary values in a blob file next to it.

A `bytes` value is appended to the blob file, and its row stores `{offset, length}`. It is read back as a `Blob`,
so a table of a million images takes a few thousand objects, and any image takes one ranged read.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from plumeforge.cluster.storage import StoragePath

SHARD_SUFFIX = ".parquet"
BLOB_FILE_SUFFIX = ".pack"

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Blob:
    """A reference to `length` bytes of `file` from byte `offset`; by default, to the whole file."""

    file: StoragePath
    offset: int = 0
    length: int | None = None

    def read(self) -> bytes:
        """Read the referenced bytes."""
        return self.file.read(self.offset, self.length)


def get_shard_name(index: int) -> str:
    """Return the file name of shard `index`. Names sort in index order."""
    return f"part-{index:07d}{SHARD_SUFFIX}"


def write_shard(directory: StoragePath, index: int, rows: Iterable[Row]) -> None:
    """Write `rows`, which must all have the same keys, as shard `index` of the table in `directory`."""
    blob_data = bytearray()

    def encode_value(value: Any) -> Any:
        if not isinstance(value, bytes):
            return value
        byte_range = {"offset": len(blob_data), "length": len(value)}
        blob_data.extend(value)
        return byte_range

    encoded_rows = [{column: encode_value(value) for column, value in row.items()} for row in rows]
    parquet_buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(encoded_rows), parquet_buffer)

    shard_name = get_shard_name(index)
    if blob_data:
        (directory / f"{shard_name}{BLOB_FILE_SUFFIX}").write(bytes(blob_data))
    # Written last, because the Parquet file marks the shard as complete.
    (directory / shard_name).write(parquet_buffer.getvalue().to_pybytes())


def read_rows(directory: StoragePath) -> Iterator[Row]:
    """Yield the rows of the table in `directory` in order, with one shard in memory at a time."""
    for name in directory.list_names():
        if not name.endswith(SHARD_SUFFIX):
            continue
        blob_file = directory / f"{name}{BLOB_FILE_SUFFIX}"
        parquet_file = pq.ParquetFile(pa.BufferReader((directory / name).read()))
        for row in parquet_file.read(use_threads=False).to_pylist():
            yield {
                column: Blob(blob_file, **value) if isinstance(value, dict) else value for column, value in row.items()
            }
