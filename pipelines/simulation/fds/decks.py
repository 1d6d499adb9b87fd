"""FDS input decks for Huo et al.'s scene: an oak fire in an open cube."""

import numpy as np

from plumeforge.pipelines.recipes.simulation import DeckSettings

RAMP_KNOT_COUNT = 13
HEAT_RELEASE_LOG_STD = 0.5
WIND_SPEED_LOG_STD = 0.3
OPEN_BOUNDARIES = ("XMIN", "XMAX", "YMIN", "YMAX", "ZMAX")


def _sample_ramp(name: str, log_std: float, duration_s: float, rng: np.random.Generator) -> list[str]:
    """Return the &RAMP lines of a log-normal time series with a mean of 1."""
    times_s = np.linspace(0, duration_s, RAMP_KNOT_COUNT)
    factors = rng.lognormal(0, log_std, RAMP_KNOT_COUNT)
    knots = zip(times_s, factors / factors.mean(), strict=True)
    return [f"&RAMP ID='{name}', T={time_s:.2f}, F={factor:.3f} /" for time_s, factor in knots]


def format_deck(settings: DeckSettings, name: str, wind_m_s: float, rng: np.random.Generator) -> str:
    """Return the deck whose CHID is `name`.

    RND_SEED alone barely changes FDS's plume, so `rng` also samples ramps of the heat release rate and wind speed.
    """
    cell_count = round(settings.side_m / settings.cell_m)
    burner_cell_count = max(1, round(settings.burner_m / settings.cell_m))
    side_m = cell_count * settings.cell_m
    half_burner_m = burner_cell_count * settings.cell_m / 2
    # Offset the mesh so that the burner, centred on the origin, covers whole cells.
    low_m = -half_burner_m - (cell_count - burner_cell_count + 1) // 2 * settings.cell_m
    mesh_range = f"{low_m:g},{low_m + side_m:g}"
    burner_range = f"{-half_burner_m:g},{half_burner_m:g}"
    lines = [
        f"&HEAD CHID='{name}', TITLE='Open-air oak fire, wind {wind_m_s:g} m/s' /",
        f"&MESH IJK={cell_count},{cell_count},{cell_count}, XB={mesh_range},{mesh_range},0,{side_m:g} /",
        f"&TIME T_END={settings.duration_s:g} /",
        f"&DUMP DT_SMOKE3D={settings.duration_s / settings.times:g} /",
        f"&MISC RND_SEED={rng.integers(1, 10**6)} /",
        "&RADI RADIATION=F /",
        "&REAC FUEL='OAK', C=1.0, H=1.7, O=0.72, N=0.001, "
        f"EPUMO2={settings.kj_per_kg_oxygen:.1f}, SOOT_YIELD={settings.soot_yield:g} /",
        f"&SURF ID='BURNER', HRRPUA={settings.heat_kw / (2 * half_burner_m) ** 2:g}, RAMP_Q='flicker' /",
        *_sample_ramp("flicker", HEAT_RELEASE_LOG_STD, settings.duration_s, rng),
        f"&VENT XB={burner_range},{burner_range},0,0, SURF_ID='BURNER' /",
        *(f"&VENT DB='{boundary}', SURF_ID='OPEN' /" for boundary in OPEN_BOUNDARIES),
    ]
    if wind_m_s:
        lines.append(f"&WIND SPEED={wind_m_s:g}, DIRECTION=270., RAMP_SPEED_T='gusts' /")
        lines += _sample_ramp("gusts", WIND_SPEED_LOG_STD, settings.duration_s, rng)
    return "\n".join([*lines, "&TAIL /", ""])
