"""Running a Plumeforge module as a child process."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import plumeforge


def start_module_process(
    module: str,
    *arguments: str,
    python: str | Path = sys.executable,
    variables: Mapping[str, str] | None = None,
    **popen_options: Any,
) -> subprocess.Popen[bytes]:
    """Start `python -m module arguments` with a pipe for its stdin.

    This copy of Plumeforge is prepended to the child's PYTHONPATH, and the working directory stays off its
    `sys.path`. Entries of `variables` replace environment variables, PYTHONPATH included.
    """
    import_paths = [str(Path(plumeforge.__file__).parent.parent)]
    if inherited_paths := os.environ.get("PYTHONPATH"):
        import_paths.append(inherited_paths)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(import_paths), **(variables or {})}
    command = [python, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **popen_options)
