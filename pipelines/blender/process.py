"""The parent's handle on Blender.

bpy works only on the thread that imported it, leaks memory with every grid, and hangs at exit if torch is loaded.
It therefore runs in a child process that can be restarted at any time.
"""

import pickle
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import plumeforge
from plumeforge.cluster.subprocesses import start_module_process
from plumeforge.errors import ProcessingError
from plumeforge.pipelines.blender.install import ensure_blender

MAX_RENDER_ATTEMPTS = 3


class BlenderProcess:
    """A renderer that starts on first use, and restarts if it crashes or its memory grows by `max_growth_mb`."""

    def __init__(self, *, gpu: bool = False, threads: int = 1, max_growth_mb: float = 250):
        self.max_growth_mb = max_growth_mb
        self.child: subprocess.Popen[bytes] | None = None
        self._child_arguments = [str(threads), "gpu" if gpu else "cpu"]
        self._baseline_memory_mb: float | None = None

    def _start_child(self) -> subprocess.Popen[bytes]:
        python_path = ensure_blender()
        self._scratch_directory = tempfile.TemporaryDirectory(prefix="plumeforge-", ignore_cleanup_errors=True)
        # The child imports this package through a symlink, because the packages beside it are for another Python.
        Path(self._scratch_directory.name, "plumeforge").symlink_to(Path(plumeforge.__file__).parent)
        return start_module_process(
            "plumeforge.pipelines.blender.child",
            self._scratch_directory.name,
            *self._child_arguments,
            python=python_path,
            variables={"PYTHONPATH": self._scratch_directory.name},
            stdout=subprocess.PIPE,
        )

    def render(self, scene: str, **arguments: Any) -> np.ndarray:
        """Render the "volume" or "wildland" `scene` to float32 (H, W, C) in linear light.

        `arguments` are those of `volume_scene.render_volume` or `wildland_scene.render_wildland`.
        """
        for _ in range(MAX_RENDER_ATTEMPTS):
            if self.child is None:
                self.child = self._start_child()
            assert self.child.stdin and self.child.stdout
            try:
                pickle.dump((scene, arguments), self.child.stdin)
                self.child.stdin.flush()
                image = pickle.load(self.child.stdout)
                memory_mb = psutil.Process(self.child.pid).memory_info().rss / 2**20
            except (EOFError, BrokenPipeError, pickle.UnpicklingError, psutil.Error):
                self.close()
                continue
            if self._baseline_memory_mb is None:
                self._baseline_memory_mb = memory_mb
            if memory_mb > self._baseline_memory_mb + self.max_growth_mb:
                self.close()
            return image
        raise ProcessingError(
            f"Blender crashed {MAX_RENDER_ATTEMPTS} times on one {scene} scene; run `plumeforge doctor`"
        )

    def close(self) -> None:
        """Kill the child and delete its scratch directory. A later `render` starts a new child."""
        if self.child:
            self.child.kill()
            self.child.communicate()
            self._scratch_directory.cleanup()
            self.child = None
            self._baseline_memory_mb = None

    __del__ = close
