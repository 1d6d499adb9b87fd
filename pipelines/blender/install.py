"""Blender's requirements on a machine: system libraries, and a virtual environment of its own.

bpy is built for one Python version, which differs from Plumeforge's. `python -m` on this module installs it.
"""

import ctypes
import logging
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from plumeforge.errors import ProcessingError

logger = logging.getLogger(__name__)

PYTHON_VERSION = "3.13"
ENVIRONMENT_DIRECTORY = Path(sys.prefix, "share", "plumeforge", "blender")
REQUIREMENTS_PATH = Path(__file__).with_name("requirements.txt")
LIBRARIES_PATH = Path(__file__).with_name("libraries.txt")
"""One Debian package and its shared library per line. The Makefile and the Dockerfile read it too."""


def _check_system_libraries() -> None:
    libraries_by_package = dict(line.split() for line in LIBRARIES_PATH.read_text().splitlines())
    for library in libraries_by_package.values():
        try:
            ctypes.CDLL(library)
        except OSError as error:
            command = f"sudo apt-get install {' '.join(libraries_by_package)}"
            raise ProcessingError(f"Blender needs {library}. Install it with: {command}") from error


def _run_uv(*arguments: str | Path) -> None:
    process = subprocess.run(
        [find_uv_bin(), "--quiet", "--no-cache", *arguments],
        env=os.environ | {"PYENV_VERSION": PYTHON_VERSION},  # pyenv's shim runs only a selected version.
        cwd=ENVIRONMENT_DIRECTORY.parent,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise ProcessingError(
            f"Blender could not be installed in {ENVIRONMENT_DIRECTORY}. It needs network access, and "
            f"python{PYTHON_VERSION} on the PATH if that cannot be downloaded; then run `plumeforge fetch demo`.\n"
            f"{process.stderr.strip()}"
        )


def ensure_blender() -> Path:
    """Return the Python executable that has bpy, first installing it if it is missing, incomplete or outdated."""
    if sys.platform == "linux":
        _check_system_libraries()
    python_path = ENVIRONMENT_DIRECTORY / "bin/python"
    receipt_path = ENVIRONMENT_DIRECTORY / "installed.txt"  # Written last, as a copy of the requirements.
    requirements = REQUIREMENTS_PATH.read_bytes()

    def is_up_to_date() -> bool:
        return python_path.exists() and receipt_path.exists() and receipt_path.read_bytes() == requirements

    if is_up_to_date():
        return python_path
    with FileLock(ENVIRONMENT_DIRECTORY.with_suffix(".lock")):
        if not is_up_to_date():  # Another process may have installed it while this one waited for the lock.
            logger.info("Installing Blender in %s", ENVIRONMENT_DIRECTORY)
            _run_uv("venv", "--clear", "--no-project", "--python", PYTHON_VERSION, ENVIRONMENT_DIRECTORY)
            _run_uv("pip", "install", "--compile-bytecode", "--python", python_path, "-r", REQUIREMENTS_PATH)
            receipt_path.write_bytes(requirements)
    return python_path


def ensure_blender_for_local_workers() -> None:
    """Install Blender on the driver, where the user sees its messages, unless the workers are on other nodes."""
    if not os.environ.get("RAY_ADDRESS"):
        ensure_blender()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    ensure_blender()
