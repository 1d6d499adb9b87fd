"""A smoke volume lit by suns and a uniform sky, seen along +y by an orthographic camera."""

import math
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plumeforge.pipelines.blender import adapter
from plumeforge.pipelines.blender.adapter import bpy, openvdb, renderer
from plumeforge.pipelines.blender.shaders import ShaderGraph

Vector3 = Sequence[float]

ALBEDO = 0.97
ANISOTROPY = 0.3
BOUNCE_COUNT = 8  # Without multiple scattering, white smoke renders as dark as soot.
SUN_STRENGTH = math.pi  # A white diffuse surface facing the sun then has a radiance of 1.
# One scene unit is one grid spacing.
CAMERA_DISTANCE = 20
CAMERA_CLIP_DISTANCE = 1e4


def _write_grid(depth_per_point: np.ndarray) -> Path:
    grid = openvdb.FloatGrid()
    grid.copyFromArray(depth_per_point.astype(np.float32))
    grid.name = "density"
    path = Path(adapter.get_scratch_directory(), f"{uuid.uuid4().hex}.vdb")  # Blender caches grids by path.
    openvdb.write(str(path), grids=[grid])
    return path


def _add_smoke(grid_path: Path) -> None:
    material = bpy.data.materials.new("smoke")
    graph = ShaderGraph(material)
    medium = {"Color": (ALBEDO, ALBEDO, ALBEDO, 1), "Density": 1.0, "Anisotropy": ANISOTROPY}
    graph.add_node("OutputMaterial", {"Volume": graph.add_node("VolumePrincipled", medium)[0]})
    volume = bpy.data.volumes.new("smoke")
    volume.filepath = str(grid_path)
    volume.materials.append(material)
    adapter.add_object(volume)
    adapter.add_object(bpy.data.meshes.new("empty"))  # BlenderProc does not render a scene without a mesh.


def _frame_grid(grid_shape: Sequence[int], size: tuple[int, int]) -> None:
    """Set the camera so that the grid exactly fills an image of `size` (width, height)."""
    x_count, _, z_count = grid_shape
    scene = bpy.context.scene
    scene.camera.data.type = "ORTHO"
    scene.camera.data.ortho_scale = x_count
    scene.camera.data.sensor_fit = "HORIZONTAL"
    scene.camera.data.clip_end = CAMERA_CLIP_DISTANCE
    pixel_aspect = (x_count / size[0]) / (z_count / size[1])
    scene.render.pixel_aspect_x = max(pixel_aspect, 1)
    scene.render.pixel_aspect_y = max(1 / pixel_aspect, 1)
    adapter.set_camera_pose(((x_count - 1) / 2, -CAMERA_DISTANCE, (z_count - 1) / 2))  # Cycles centres point i at i.


def render_volume(
    depth_per_point: np.ndarray,
    size: tuple[int, int],
    suns: Sequence[tuple[Vector3, Vector3]],
    sky: Vector3,
    samples: int,
    step_rate: float = 1.0,
    denoise: bool = False,
) -> np.ndarray:
    """Render premultiplied RGBA (H, W, 4).

    Args:
        depth_per_point: The optical depth (X, Y, Z) across one grid spacing.
        size: The image's width and height.
        suns: The direction to every sun, and its RGB colour.
        sky: The sky's RGB colour.
        samples: Samples per pixel.
        step_rate: The ray-marching step, in grid spacings.
        denoise: Whether to apply Cycles' denoiser.
    """
    adapter.reset_scene(size, samples, transparent=True, denoise=denoise)
    renderer.set_light_bounces(max_bounces=BOUNCE_COUNT, volume_bounces=BOUNCE_COUNT)
    renderer.set_world_background(list(sky))
    scene = bpy.context.scene
    scene.cycles.volume_biased = True  # Ray marching; null scattering, the default, takes several times as long.
    scene.cycles.volume_step_rate = step_rate
    scene.cycles.filter_width = 1.0
    scene.world.cycles.sampling_method = "NONE"
    for direction, colour in suns:
        adapter.add_sun(direction, colour, SUN_STRENGTH)
    grid_path = _write_grid(depth_per_point)
    try:
        _add_smoke(grid_path)
        _frame_grid(depth_per_point.shape, size)
        return adapter.render_frame()
    finally:
        grid_path.unlink()
