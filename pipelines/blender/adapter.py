"""BlenderProc 2.8 on the bpy 5.3 wheel, without the launcher that would download Blender."""

import os
from collections.abc import Sequence
from typing import Any

import bpy
import numpy as np

# BlenderProc cannot be imported without this variable. The INSIDE_ variant would make it run pip.
os.environ["OUTSIDE_OF_THE_INTERNAL_BLENDER_PYTHON_ENVIRONMENT_BUT_IN_RUN_SCRIPT"] = "1"
os.environ["GIT_PYTHON_REFRESH"] = "quiet"  # BlenderProc imports GitPython, which otherwise needs a git executable.
bpy.utils.expose_bundled_modules()

import OpenImageIO
import openvdb
from blenderproc.python.camera import CameraUtility as camera
from blenderproc.python.renderer import RendererUtility as renderer
from blenderproc.python.types.LightUtility import Light
from blenderproc.python.utility.Initializer import _Initializer, clean_up
from blenderproc.python.utility.SetupUtility import SetupUtility
from blenderproc.python.utility.Utility import Utility
from mathutils import Matrix, Vector

__all__ = ["bpy", "camera", "openvdb", "renderer"]


def initialize_blender(scratch_directory: str, thread_count: int, *, use_gpu: bool) -> None:
    """Run the steps of `blenderproc.init`, which itself fails on a language setting in this wheel."""
    SetupUtility.setup_utility_paths(scratch_directory)
    renderer.set_denoiser = lambda _: None  # It edits a compositor tree that Blender 5 no longer has.
    clean_up(clean_up_camera=True)
    bpy.context.scene.render.engine = "CYCLES"
    renderer.set_render_devices(use_only_cpu=not use_gpu)
    _Initializer.set_default_parameters()
    renderer.set_cpu_threads(thread_count)
    renderer.set_noise_threshold(0)
    bpy.context.scene.render.use_persistent_data = False


def get_scratch_directory() -> str:
    """Return the directory that was passed to `initialize_blender`."""
    return Utility.get_temporary_directory()


def reset_scene(size: tuple[int, int], samples: int, *, transparent: bool, denoise: bool = False) -> None:
    """Empty the scene, and set its output to linear floats of `size` (width, height) at `samples` per pixel."""
    clean_up()
    camera.set_resolution(*size)
    renderer.set_max_amount_of_samples(samples)
    bpy.context.scene.cycles.use_denoising = denoise
    bpy.context.view_layer.cycles.use_denoising = denoise
    renderer.set_output_format("OPEN_EXR", 32, enable_transparency=transparent, view_transform="Standard")
    bpy.context.scene.render.image_settings.exr_codec = "NONE"
    bpy.context.scene.render.use_compositing = False


def set_camera_pose(location: Sequence[float], downward_pitch_rad: float = 0.0) -> None:
    """Put the camera at `location`, facing +y."""
    # An unrotated Blender camera looks straight down.
    rotation = Matrix.Rotation(np.pi / 2 - downward_pitch_rad, 3, "X")
    camera.add_camera_pose(Matrix.LocRotScale(Vector(location), rotation, None))


def add_sun(direction: Sequence[float], colour: Sequence[float], strength: float) -> None:
    """Add a directional light. `direction` points from the scene to the sun."""
    sun = Light("SUN")
    sun.set_color(colour)
    sun.set_energy(strength)
    sun.set_rotation_euler(Vector(direction).to_track_quat("Z", "Y").to_euler())


def add_object(datablock: Any) -> None:
    """Add a mesh or volume datablock to the scene."""
    bpy.context.scene.collection.objects.link(bpy.data.objects.new(datablock.name, datablock))


def render_frame() -> np.ndarray:
    """Render the scene in linear light: RGB, or premultiplied RGBA if the film is transparent."""
    directory = get_scratch_directory()
    renderer.render(directory, "frame_", output_key=None, load_keys=set(), return_data=False, verbose=True)
    return OpenImageIO.ImageBuf(f"{directory}/frame_0000.exr").get_pixels(OpenImageIO.FLOAT)
