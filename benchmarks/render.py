"""Compare `render_layers` and a denoised 16-sample render with a 1,024-sample reference, at 256 px.

`render N` measures N plumes, at about 5 CPU-minutes per plume. `render memory` tracks memory over 500 renders.
"""

import sys
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import torch

from benchmarks.timing import measure_interleaved
from plumeforge.models.physics.compositing import relight_layers
from plumeforge.models.physics.solver import simulate_plume
from plumeforge.models.physics.volume import compute_contour_mask
from plumeforge.pipelines.blender.process import BlenderProcess
from plumeforge.pipelines.recipes.simulation import RenderSettings, SolverSettings
from plumeforge.pipelines.simulation.fires import sample_fire
from plumeforge.pipelines.simulation.plumes import get_image_size, render_layers, sample_sun_directions

SIZE_PX = 256
SUN_COLOUR = (1.0, 0.95, 0.85)
SKY_COLOUR = (0.2, 0.25, 0.35)
OUTPUT_TIME_INDEX = 5
MEMORY_WINDOW_COUNT = 5
RENDERS_PER_WINDOW = 100


def sample_plume(seed):
    """Return a simulated volume and two sun directions."""
    rng = np.random.default_rng([99, seed])
    fire, grid, times_s = sample_fire(SolverSettings(), rng)
    [volume] = simulate_plume(fire, grid, [times_s[OUTPUT_TIME_INDEX]], seed)
    return volume.fade_boundaries().crop_to_smoke(), sample_sun_directions(rng)


def render_directly(blender, volume, suns, samples, denoise):
    return blender.render(
        "volume",
        depth_per_point=(volume.extinction * volume.spacing_m).numpy(),
        size=get_image_size(volume, SIZE_PX),
        suns=[(suns[0], SUN_COLOUR)],
        sky=SKY_COLOUR,
        samples=samples,
        denoise=denoise,
    )


def render_and_relight(blender, volume, suns):
    layers = render_layers(blender, volume, suns, RenderSettings(size_px=SIZE_PX))
    return np.dstack([relight_layers(layers, np.array([SUN_COLOUR, (0, 0, 0), SKY_COLOUR])), layers[..., 3]])


def compare_renderers(blender, volume, suns):
    reference = render_directly(blender, volume, suns, samples=1024, denoise=False)
    reference_mask = compute_contour_mask(reference[..., 3])
    renderers = {
        "denoised": partial(render_directly, blender, volume, suns, samples=16, denoise=True),
        "layers": partial(render_and_relight, blender, volume, suns),
    }
    child = psutil.Process(blender.child.pid)

    def get_cpu_time():
        child_times = child.cpu_times()
        return time.process_time() + child_times.user + child_times.system

    seconds = measure_interleaved(renderers, 2, get_cpu_time)
    for name, render_image in renderers.items():
        image = render_image()
        mask = compute_contour_mask(image[..., 3])
        psnr_db = -10 * np.log10(((image - reference)[reference_mask][:, :3] ** 2).mean())
        iou = (mask & reference_mask).sum() / (mask | reference_mask).sum()
        print(f"{name}: {seconds[name]:.2f} CPU-s, {psnr_db:.1f} dB, IoU {iou:.3f}", end="; ")
    print(f"{seconds['denoised'] / seconds['layers']:.1f} times as fast", flush=True)


def report_memory(blender):
    volume, suns = sample_plume(0)
    memory_mb = []
    for _ in range(MEMORY_WINDOW_COUNT * RENDERS_PER_WINDOW):
        render_layers(blender, volume, suns, RenderSettings(samples=1))
        processes = [psutil.Process(), *psutil.Process().children()]
        memory_mb.append(sum(process.memory_info().rss for process in processes) / 2**20)
    peaks_mb = np.reshape(memory_mb, (MEMORY_WINDOW_COUNT, RENDERS_PER_WINDOW)).max(axis=1)
    print(f"Peak MB per {RENDERS_PER_WINDOW} renders:", peaks_mb.round())


def main(argument):
    torch.set_num_threads(1)
    if argument == "memory":
        with closing(BlenderProcess()) as blender:
            report_memory(blender)
        return
    with closing(BlenderProcess(max_growth_mb=np.inf)) as blender:  # A restart would reset the child's CPU time.
        for seed in range(int(argument)):
            compare_renderers(blender, *sample_plume(seed))


if __name__ == "__main__":
    main(sys.argv[1])
