"""Execution of one deck with the `fds` program."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

# FDS keeps large arrays on the stack, and its guide requires an unlimited one. Only the soft limit can be raised.
LAUNCH_SCRIPT = 'ulimit -S -s "$(ulimit -H -s)"; exec fds "$1"'
STATUS_PATTERN = re.compile(r"^ *((?:ERROR|STOP)\b.*?)\s*$", re.MULTILINE)
SUCCESS_MESSAGE = "completed successfully"


@dataclass(frozen=True)
class FdsResult:
    """The outcome of one run. A failed run has an `error` and no `files`."""

    log: str = ""
    error: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)


def find_stop_error(log: str) -> str | None:
    """Return the last status line of an FDS log, unless it reports success.

    The exit status does not show this: it is 0 after an input error and after numerical instability too.
    """
    status_lines = STATUS_PATTERN.findall(log)
    if status_lines and SUCCESS_MESSAGE not in status_lines[-1]:
        return status_lines[-1]
    return None


def read_output_log(case_directory: Path) -> str:
    """Return the text of the .out file in `case_directory`, or "" if there is none."""
    return "".join(path.read_text(encoding="utf-8", errors="replace") for path in case_directory.glob("*.out"))


def run_fds_case(name: str, deck: str) -> FdsResult:
    """Run the text `deck` as `name`.fds in a temporary directory."""
    with TemporaryDirectory(prefix="plumeforge-") as directory_name:
        directory = Path(directory_name)
        deck_path = directory / f"{name}.fds"
        deck_path.write_text(deck, encoding="utf-8")
        process = subprocess.run(
            ["/bin/sh", "-c", LAUNCH_SCRIPT, "sh", deck_path.name],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        log = f"{read_output_log(directory)}\n{process.stdout}"
        error = find_stop_error(log)
        if error:
            return FdsResult(log, error)
        if process.returncode:
            return FdsResult(log, f"fds exited with status {process.returncode}")
        if not any(directory.glob("*.s3d")):
            return FdsResult(log, "fds wrote no SMOKE3D file")
        output_paths = [path for path in directory.iterdir() if path.is_file() and path.suffix != ".fds"]
        return FdsResult(log, files={path.name: path.read_bytes() for path in output_paths})
