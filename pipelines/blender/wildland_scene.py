"""A lookout camera's view of procedural wildland, under a random sun, sky, cloud cover and haze."""

import math
from typing import Any

import numpy as np

from plumeforge.pipelines.blender import adapter
from plumeforge.pipelines.blender.adapter import bpy, camera, renderer
from plumeforge.pipelines.blender.shaders import ShaderGraph
from plumeforge.pipelines.blender.terrain import MAX_DISTANCE_M, Mesh, sample_terrain

Rgba = tuple[float, ...]

COLOUR_ATTRIBUTE = "tint"

SUN_ELEVATION_RANGE_DEG = (8, 65)
SUN_STRENGTH_RANGE = (3, 4.5)
WARMTH_DECAY_PER_RAD = 4

FOG_PROBABILITY = 0.15
FOG_VISIBILITY_RANGE_M = (7e3, 12e3)
CLEAR_VISIBILITY_RANGE_M = (20e3, 50e3)
# Airlight is the horizon's colour times these.
FOG_AIRLIGHT_SCALE = (0.9, 0.9, 0.9, 1)
CLEAR_AIRLIGHT_SCALE = (0.55, 0.63, 0.78, 1)
MAX_FOG_GREYNESS = 0.4
MAX_CLEAR_GREYNESS = 0.15

HORIZON_DECAY_RANGE = (5, 10)
CLOUD_LAYER_CURVATURE = 0.07  # Keeps the projection onto the cloud layer finite at the horizon.
MAX_CLOUD_OFFSET = 99
CLOUD_SCALE_RANGE = (0.4, 1.1)
CLOUD_THRESHOLD_RANGE = (0.45, 0.75)
CLOUD_SHADING_SLOPE = 4
CLOUD_OPACITY_SLOPE = 10
CLOUD_HORIZON_FADE_SLOPE = 12
THIN_CLOUD_COLOUR = (0.9, 0.88, 0.86, 1)
THICK_CLOUD_COLOUR = (0.5, 0.53, 0.6, 1)

FIELD_OF_VIEW_RANGE_RAD = (1.0, 1.35)
CAMERA_HEIGHT_RANGE_M = (90, 300)
CAMERA_PITCH_RANGE_RAD = (0, 0.12)


def _add_sun(rng: np.random.Generator) -> float:
    """Add a random sun, and return its warmth: 1 at the horizon, falling to 0 overhead."""
    elevation = math.radians(rng.uniform(*SUN_ELEVATION_RANGE_DEG))
    bearing = rng.uniform(0, 2 * math.pi)
    warmth = math.exp(-elevation * WARMTH_DECAY_PER_RAD)
    direction = (math.cos(elevation) * math.sin(bearing), math.cos(elevation) * math.cos(bearing), math.sin(elevation))
    colour = (1, 0.96 - 0.45 * warmth, 0.88 - 0.9 * warmth)
    adapter.add_sun(direction, colour, rng.uniform(*SUN_STRENGTH_RANGE))
    return warmth


def _add_cloud_thickness(graph: ShaderGraph, rng: np.random.Generator, ray: Any, ray_z: Any) -> Any:
    """Return the socket of the cloud layer's thickness along `ray`, which is negative in clear sky."""
    layer_position = graph.apply_vector_math("DIVIDE", ray, graph.apply_math("ADD", ray_z, CLOUD_LAYER_CURVATURE))
    noise_inputs = {
        "Vector": graph.apply_vector_math("ADD", layer_position, rng.uniform(0, MAX_CLOUD_OFFSET, 3)),
        "Scale": rng.uniform(*CLOUD_SCALE_RANGE),
        "Detail": 6,
        "Roughness": 0.6,
    }
    noise = graph.add_node("TexNoise", noise_inputs)[0]
    return graph.apply_math("SUBTRACT", noise, rng.uniform(*CLOUD_THRESHOLD_RANGE))


def _add_sky(rng: np.random.Generator, horizon_colour: Rgba, zenith_colour: Rgba) -> None:
    world = bpy.context.scene.world
    world.cycles.sampling_method = "NONE"
    graph = ShaderGraph(world)
    ray = graph.add_node("TexCoord")["Generated"]
    ray_z = graph.apply_math("MAXIMUM", graph.add_node("SeparateXYZ", {0: ray})["Z"], 0)
    horizon_exponent = graph.apply_math("MULTIPLY", ray_z, -rng.uniform(*HORIZON_DECAY_RANGE))
    clear_colour = graph.mix_colours(graph.apply_math("EXPONENT", horizon_exponent), zenith_colour, horizon_colour)

    thickness = _add_cloud_thickness(graph, rng, ray, ray_z)
    shading = graph.apply_math("MULTIPLY", thickness, CLOUD_SHADING_SLOPE, clamp=True)
    cloud_colour = graph.mix_colours(shading, THIN_CLOUD_COLOUR, THICK_CLOUD_COLOUR)
    opacity = graph.apply_math("MULTIPLY", thickness, CLOUD_OPACITY_SLOPE, clamp=True)
    horizon_fade = graph.apply_math("MULTIPLY", ray_z, CLOUD_HORIZON_FADE_SLOPE, clamp=True)
    sky_colour = graph.mix_colours(graph.apply_math("MULTIPLY", opacity, horizon_fade), clear_colour, cloud_colour)
    graph.add_node("OutputWorld", {"Surface": graph.add_node("Background", {"Color": sky_colour})[0]})


def _create_terrain_material(airlight_colour: Rgba, visibility_m: float) -> Any:
    """Create a diffuse material of vertex colours that fades to the airlight with distance (Koschmieder's law)."""
    material = bpy.data.materials.new("terrain")
    material.cycles.emission_sampling = "NONE"
    graph = ShaderGraph(material)
    surface = graph.add_node("BsdfDiffuse", {"Color": graph.add_node("VertexColor", layer_name=COLOUR_ATTRIBUTE)[0]})[0]
    airlight = graph.add_node("Emission", {"Color": airlight_colour})[0]
    distance_m = graph.add_node("CameraData")["View Distance"]
    transmittance = graph.apply_math("EXPONENT", graph.apply_math("DIVIDE", distance_m, -visibility_m))
    hazy_surface = graph.add_node("MixShader", {0: transmittance, 1: airlight, 2: surface})[0]
    graph.add_node("OutputMaterial", {"Surface": hazy_surface})
    return material


def _add_weather(rng: np.random.Generator) -> Any:
    """Add the sun and sky, and return the terrain material that has the matching haze."""
    warmth = _add_sun(rng)
    is_foggy = rng.random() < FOG_PROBABILITY
    greyness = rng.uniform(0, MAX_FOG_GREYNESS if is_foggy else MAX_CLEAR_GREYNESS)
    horizon_colour = (0.68 + 0.25 * warmth, 0.76, 0.88 - 0.35 * warmth, 1)
    zenith_colour = (0.08 + greyness, 0.2 + 0.75 * greyness, 0.55, 1)
    _add_sky(rng, horizon_colour, zenith_colour)
    airlight_colour = np.multiply(horizon_colour, FOG_AIRLIGHT_SCALE if is_foggy else CLEAR_AIRLIGHT_SCALE)
    visibility_m = rng.uniform(*(FOG_VISIBILITY_RANGE_M if is_foggy else CLEAR_VISIBILITY_RANGE_M))
    return _create_terrain_material(tuple(airlight_colour), visibility_m)


def _add_mesh(mesh: Mesh, material: Any) -> None:
    vertices_V3, faces_FK, colours_V3 = mesh
    datablock = bpy.data.meshes.new("land")
    datablock.vertices.add(len(vertices_V3))
    datablock.vertices.foreach_set("co", vertices_V3.astype(np.float32).ravel())
    datablock.loops.add(faces_FK.size)
    datablock.loops.foreach_set("vertex_index", faces_FK.astype(np.int32).ravel())
    datablock.polygons.add(len(faces_FK))
    datablock.polygons.foreach_set("loop_start", np.arange(0, faces_FK.size, faces_FK.shape[1], dtype=np.int32))
    datablock.update()
    colours_V4 = np.pad(colours_V3, ((0, 0), (0, 1)), constant_values=1).astype(np.float32)
    attribute = datablock.color_attributes.new(COLOUR_ATTRIBUTE, "FLOAT_COLOR", "POINT")
    attribute.data.foreach_set("color", colours_V4.ravel())
    datablock.materials.append(material)
    adapter.add_object(datablock)


def _set_camera(rng: np.random.Generator, size: tuple[int, int], ground_height_m: float) -> None:
    scene = bpy.context.scene
    scene.camera.data.type = "PERSP"
    scene.camera.data.sensor_fit = "AUTO"
    scene.cycles.filter_width = 1.5
    camera.set_intrinsics_from_blender_params(
        rng.uniform(*FIELD_OF_VIEW_RANGE_RAD),
        *size,
        clip_start=1,
        clip_end=2 * MAX_DISTANCE_M,
        pixel_aspect_x=1,
        pixel_aspect_y=1,
        lens_unit="FOV",
    )
    height_m = ground_height_m + rng.uniform(*CAMERA_HEIGHT_RANGE_M)
    adapter.set_camera_pose((0, 0, height_m), rng.uniform(*CAMERA_PITCH_RANGE_RAD))


def render_wildland(site_seed: list[int], weather_seed: list[int], size: tuple[int, int], samples: int) -> np.ndarray:
    """Render linear RGB of `size` (width, height), at `samples` per pixel.

    `site_seed` determines the terrain, season and camera; `weather_seed` the sun, cloud and fog.
    """
    adapter.reset_scene(size, samples, transparent=False)
    renderer.set_light_bounces(diffuse_bounces=0, glossy_bounces=0, max_bounces=0)
    material = _add_weather(np.random.default_rng(weather_seed))
    site_rng = np.random.default_rng(site_seed)
    terrain = sample_terrain(site_rng)
    _add_mesh(terrain.ground, material)
    _add_mesh(terrain.trees, material)
    _set_camera(site_rng, size, terrain.foreground_height_m)
    return adapter.render_frame()
