import os

import pytest

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import read_rows, write_shard
from plumeforge.errors import InputError


def test_uri_with_a_secret_is_rejected_without_repeating_it():
    with pytest.raises(InputError) as error_info:
        StoragePath.parse("s3://key:hunter2@bucket/cache")
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize("name", ["plain.jpg", os.fsdecode(b"\xc9tang.jpg")], ids=["ascii", "latin-1"])
def test_local_file_can_be_written_listed_read_and_deleted(tmp_path, name):
    directory = StoragePath.parse(tmp_path / "new")
    assert directory.list_names() == []
    file = directory / name
    file.write(b"012345")
    assert directory.list_names() == [name]
    assert [file.read(), file.read(2), file.read(2, 3)] == [b"012345", b"2345", b"234"]
    file.delete()
    assert not file.exists()


def test_rows_are_read_in_shard_order_with_their_bytes(tmp_path):
    directory = StoragePath.parse(tmp_path)
    write_shard(directory, 10, [{"index": 2, "image": b"c"}])
    write_shard(directory, 9, [{"index": 0, "image": b"aaa"}, {"index": 1, "image": b"bb"}])
    assert [(row["index"], row["image"].read()) for row in read_rows(directory)] == [(0, b"aaa"), (1, b"bb"), (2, b"c")]
