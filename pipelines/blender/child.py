"""The Blender process: `child SCRATCH_DIRECTORY THREAD_COUNT cpu|gpu`.

It reads pickled (scene name, arguments) requests from stdin until end of file, and writes pickled images to stdout.
"""

import os
import pickle
import shutil
import sys
from collections.abc import Callable


def serve_requests(scratch_directory: str, thread_count: str, device: str) -> None:
    # Blender prints a line per sample, so replies get a private copy of stdout before bpy is imported.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    from plumeforge.pipelines.blender import adapter, volume_scene, wildland_scene

    renderers: dict[str, Callable[..., object]] = {
        "volume": volume_scene.render_volume,
        "wildland": wildland_scene.render_wildland,
    }
    adapter.initialize_blender(scratch_directory, int(thread_count), use_gpu=device == "gpu")
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        scene_name, arguments = pickle.load(requests)
        pickle.dump(renderers[scene_name](**arguments), replies)
        replies.flush()
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(0)  # bpy can hang during interpreter shutdown.


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
