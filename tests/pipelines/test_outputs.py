"""The output directory and its marker."""

import pytest

from plumeforge import InputError
from plumeforge.pipelines.commands.locking import lock_output_directory
from plumeforge.pipelines.outputs import MARKER_FILE, OutputDirectory

HEADER = b'{"format": 1, "command": "evaluate"}\n'


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != MARKER_FILE)


def test_replace_files_deletes_what_was_written_or_added_and_nothing_else(tmp_path):
    with OutputDirectory(tmp_path, "evaluate").replace_files() as output_directory:
        output_directory.write_file("first.txt", "1")
    (tmp_path / "notes.txt").write_text("the user's")
    with OutputDirectory(tmp_path, "evaluate").add_files() as output_directory:
        output_directory.write_file("second.txt", "2")
        with pytest.raises(InputError, match="won't be overwritten"):
            output_directory.write_file("notes.txt", "")
    assert list_file_names(tmp_path) == ["first.txt", "notes.txt", "second.txt"]

    with OutputDirectory(tmp_path, "evaluate").replace_files():
        assert list_file_names(tmp_path) == ["notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "the user's"


def test_marker_truncated_by_a_full_disk_still_resumes(tmp_path):
    (tmp_path / MARKER_FILE).write_bytes(HEADER + b'"first.txt"\n"seco')
    (tmp_path / "first.txt").touch()
    with OutputDirectory(tmp_path, "evaluate").add_files() as output_directory:
        output_directory.write_file("second.txt", "2")
    with OutputDirectory(tmp_path, "evaluate").replace_files():
        assert list_file_names(tmp_path) == []


def test_marker_cannot_delete_files_outside_its_directory(tmp_path):
    (tmp_path / "outside.txt").touch()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / MARKER_FILE).write_bytes(HEADER + b'"../outside.txt"\n')
    with OutputDirectory(tmp_path / "out", "evaluate").replace_files():
        assert (tmp_path / "outside.txt").exists()


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (b'{"format": 2}\n', "upgrade"),
        (b'{"format": 1, "command": "run"}\n', "output of `run`"),
        (b"", "damaged"),
        (b"\xff\x00\xfe", "damaged"),
        (b"[1]\n", "damaged"),
        (b'{"format": 1}\n', "damaged"),
        (HEADER + b"3\n", "damaged"),
        (HEADER + b'"first\n"second.txt"\n', "damaged"),
    ],
)
def test_foreign_or_damaged_marker_is_rejected(tmp_path, marker, message):
    (tmp_path / MARKER_FILE).write_bytes(marker)
    with pytest.raises(InputError, match=message):
        OutputDirectory(tmp_path, "evaluate")


def test_second_command_cannot_lock_the_same_directory(tmp_path):
    with (
        lock_output_directory(OutputDirectory(tmp_path, "run")),
        pytest.raises(InputError, match="another command is still writing"),
        lock_output_directory(OutputDirectory(tmp_path, "run")),
    ):
        pass
