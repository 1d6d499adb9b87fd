"""Procedural ground and trees, as coloured meshes around a camera at the origin that faces +y. Units are metres."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates

# The vertices form a polar grid whose resolution is finest near the camera.
MIN_DISTANCE_M = 150
MAX_DISTANCE_M = 40_000
DISTANCE_COUNT = 380
MAX_BEARING_RAD = 0.85
BEARING_COUNT = 420

NOISE_LATTICE_SHAPE = (64, 64)
NOISE_STD = 1.6

RELIEF_RANGE_M = (200, 520)
ROUGHNESS_RANGE = (0.42, 0.5)  # The amplitude ratio of successive octaves.
OCTAVE_COUNT = 7
BASE_WAVELENGTH_M = 4200
LACUNARITY = 2.1
OCTAVE_OFFSET_M = 911  # Decorrelates the octaves, which share one lattice.
RIDGE_LEVEL = 0.8
# Relief grows with distance, so that far ridges show above near ones.
NEAR_RELIEF_SCALE = 0.55
RELIEF_GROWTH_DISTANCE_M = 16_000

FOREST_PATCH_WAVELENGTHS_M = (800, 170, 35)
FOREST_NOISE_NORM = 1.7
FOREST_PATCH_CONTRAST = 0.9
MEAN_FOREST_COVER_RANGE = (0, 1.1)
GROUND_COLOUR_LOG_STD = 0.15

MAX_TREE_DISTANCE_M = 3500  # Farther forest is only a ground colour.
FULL_TREE_DENSITY_DISTANCE_M = 2200
MAX_TREE_PROBABILITY = 0.8
TREE_SIDE_COUNT = 5
TREE_RADIUS_RANGE = (0.25, 0.6)  # As a fraction of the height.
TREE_HEIGHT_RANGE_M = (6, 16)
TREE_JITTER_M = 2
TREE_BRIGHTNESS = 1.3
TREE_COLOUR_LOG_STD = 0.3

FOREGROUND_DISTANCE_M = 2500


class Season(NamedTuple):
    """Linear RGB colours."""

    ground: tuple[float, float, float]
    forest: tuple[float, float, float]


SEASONS = (
    Season(ground=(0.11, 0.15, 0.045), forest=(0.022, 0.05, 0.016)),  # Spring.
    Season(ground=(0.25, 0.18, 0.085), forest=(0.028, 0.042, 0.016)),  # Dry summer.
    Season(ground=(0.17, 0.12, 0.05), forest=(0.075, 0.045, 0.013)),  # Autumn.
    Season(ground=(0.16, 0.125, 0.08), forest=(0.02, 0.032, 0.02)),  # Late winter.
)


class Mesh(NamedTuple):
    vertices_V3: np.ndarray
    faces_FK: np.ndarray
    """The indices of every face's K vertices."""
    colours_V3: np.ndarray


class Terrain(NamedTuple):
    ground: Mesh
    trees: Mesh
    foreground_height_m: float
    """The highest ground within `FOREGROUND_DISTANCE_M`."""


def _interpolate_noise(lattice: np.ndarray, x_m: np.ndarray, y_m: np.ndarray, wavelength_m: float) -> np.ndarray:
    return map_coordinates(
        lattice, [x_m / wavelength_m, y_m / wavelength_m], order=2, mode="grid-wrap", prefilter=False
    )


def _sample_surface(rng: np.random.Generator, lattice: np.ndarray) -> np.ndarray:
    """Return the vertices (distance, bearing, 3) of ridged fractal noise."""
    distance_m, bearing = np.meshgrid(
        np.geomspace(MIN_DISTANCE_M, MAX_DISTANCE_M, DISTANCE_COUNT),
        np.linspace(-MAX_BEARING_RAD, MAX_BEARING_RAD, BEARING_COUNT),
        indexing="ij",
    )
    x_m = distance_m * np.sin(bearing)
    y_m = distance_m * np.cos(bearing)
    relief_m = rng.uniform(*RELIEF_RANGE_M)
    roughness = rng.uniform(*ROUGHNESS_RANGE)
    z_m = np.zeros_like(x_m)
    for octave in range(OCTAVE_COUNT):
        noise = _interpolate_noise(lattice, x_m + OCTAVE_OFFSET_M * octave, y_m, BASE_WAVELENGTH_M / LACUNARITY**octave)
        z_m += relief_m * roughness**octave * (RIDGE_LEVEL - np.abs(noise))
    z_m *= NEAR_RELIEF_SCALE + distance_m / RELIEF_GROWTH_DISTANCE_M
    return np.stack([x_m, y_m, z_m], axis=-1)


def _sample_forest_cover(rng: np.random.Generator, lattice: np.ndarray, vertices_DB3: np.ndarray) -> np.ndarray:
    """Return the forested fraction (distance, bearing). Swapping x and y decorrelates it from the relief."""
    x_m = vertices_DB3[..., 0]
    y_m = vertices_DB3[..., 1]
    patches = sum(_interpolate_noise(lattice, y_m, x_m, wavelength_m) for wavelength_m in FOREST_PATCH_WAVELENGTHS_M)
    return np.clip(rng.uniform(*MEAN_FOREST_COVER_RANGE) + FOREST_PATCH_CONTRAST * (patches / FOREST_NOISE_NORM), 0, 1)


def _create_ground(rng: np.random.Generator, vertices_DB3: np.ndarray, cover_DB: np.ndarray, season: Season) -> Mesh:
    colours_DB3 = season.ground + cover_DB[..., None] * np.subtract(season.forest, season.ground)
    colours_DB3 *= rng.lognormal(0, GROUND_COLOUR_LOG_STD, (*cover_DB.shape, 1))
    indices = np.arange(cover_DB.size).reshape(cover_DB.shape)
    quads = np.stack([indices[:-1, :-1], indices[:-1, 1:], indices[1:, 1:], indices[1:, :-1]], axis=-1)
    return Mesh(vertices_DB3.reshape(-1, 3), quads.reshape(-1, 4), colours_DB3.reshape(-1, 3))


def _create_cone(radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices and triangles of a cone of unit height. The last vertex is the apex."""
    angles = np.linspace(0, 2 * np.pi, TREE_SIDE_COUNT, endpoint=False)
    base = np.column_stack([np.cos(angles) * radius, np.sin(angles) * radius, np.zeros(TREE_SIDE_COUNT)])
    triangles = [[side, (side + 1) % TREE_SIDE_COUNT, TREE_SIDE_COUNT] for side in range(TREE_SIDE_COUNT)]
    return np.vstack([base, [0, 0, 1]]), np.array(triangles)


def _create_trees(rng: np.random.Generator, positions_T3: np.ndarray, season: Season) -> Mesh:
    tree_count = len(positions_T3)
    cone_vertices, cone_faces = _create_cone(rng.uniform(*TREE_RADIUS_RANGE))
    jitter_m = rng.normal(0, TREE_JITTER_M, (tree_count, 1, 3)) * (1, 1, 0)
    heights_m = rng.uniform(*TREE_HEIGHT_RANGE_M, (tree_count, 1, 1))
    vertices = positions_T3[:, None] + jitter_m + cone_vertices * heights_m
    faces = cone_faces + len(cone_vertices) * np.arange(tree_count)[:, None, None]
    colours = np.array(season.forest) * TREE_BRIGHTNESS * rng.lognormal(0, TREE_COLOUR_LOG_STD, (tree_count, 1))
    return Mesh(vertices.reshape(-1, 3), faces.reshape(-1, 3), np.repeat(colours, len(cone_vertices), axis=0))


def sample_terrain(rng: np.random.Generator) -> Terrain:
    """Sample the relief, forest cover, season and individual trees of one site."""
    lattice = rng.normal(0, NOISE_STD, NOISE_LATTICE_SHAPE)
    vertices_DB3 = _sample_surface(rng, lattice)
    cover_DB = _sample_forest_cover(rng, lattice, vertices_DB3)
    season = SEASONS[rng.integers(len(SEASONS))]
    ground = _create_ground(rng, vertices_DB3, cover_DB, season)

    # The area per vertex grows with the square of the distance, and so does its probability of having a tree.
    distance_m = np.hypot(vertices_DB3[..., 0], vertices_DB3[..., 1])
    tree_probability = cover_DB**2 * np.minimum((distance_m / FULL_TREE_DENSITY_DISTANCE_M) ** 2, MAX_TREE_PROBABILITY)
    has_tree = (rng.random(cover_DB.shape) < tree_probability) & (distance_m < MAX_TREE_DISTANCE_M)
    trees = _create_trees(rng, vertices_DB3[has_tree], season)
    return Terrain(ground, trees, float(vertices_DB3[distance_m < FOREGROUND_DISTANCE_M][:, 2].max()))
