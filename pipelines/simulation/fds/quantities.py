"""Selection of the FDS output quantities that represent smoke, and their conversion to extinction."""

import math
import re
from dataclasses import dataclass

from plumeforge.pipelines.simulation.fds.smokeview import OutputEntry

SOOT_M2_PER_KG = 8700.0
AIR_DENSITY_KG_M3 = 1.2

# In order of preference: the first two already include the case's own mass extinction coefficient.
QUANTITIES = ("EXTINCTION", "OPTICAL DENSITY", "DENSITY", "MASS FRACTION")
# FDS may truncate a label, so any prefix of COEFFICIENT matches.
LABEL_PATTERN = re.compile(rf"(?P<species>.*?) ?\b(?P<quantity>{'|'.join(QUANTITIES)})(?: C\w*)?")
SMOKE_SPECIES_PATTERN = re.compile("SOOT|SMOKE")


@dataclass(frozen=True)
class SmokeOutput:
    """An output file that holds one light-absorbing species."""

    entry: OutputEntry
    species: str
    quantity: str
    extinction_factor: float
    """Converts the file's values to extinction in 1/m."""


def _split_label(label: str) -> tuple[str, str]:
    """Return a label's species and quantity. Either is empty if the label has none that can represent smoke."""
    match = LABEL_PATTERN.fullmatch(label)
    return (match["species"], match["quantity"]) if match else ("", "")


def _collect_coefficients(entries: list[OutputEntry]) -> dict[str, float]:
    """Return the mass extinction coefficient in m2/kg of every species that SMOKE3D marks as light-absorbing."""
    coefficients_m2_kg = {}
    for index, entry in enumerate(entry for entry in entries if entry.kind == "smoke3d"):
        species, _ = _split_label(entry.label)
        if species and entry.mass_extinction_m2_kg:
            coefficients_m2_kg[species] = entry.mass_extinction_m2_kg
        elif species and entry.mass_extinction_m2_kg is None and index == 0:
            # Old FDS versions state no coefficient, and write the smoke species first.
            coefficients_m2_kg[species] = SOOT_M2_PER_KG
    return coefficients_m2_kg


def _get_extinction_factor(entry: OutputEntry, coefficients_m2_kg: dict[str, float]) -> float:
    """Return the factor from the entry's values to 1/m, or 0 if they do not represent smoke."""
    species, quantity = _split_label(entry.label)
    if entry.kind == "slice" and quantity == "EXTINCTION":
        return 1.0
    if entry.kind == "slice" and quantity == "OPTICAL DENSITY":
        return math.log(10)
    default_m2_kg = SOOT_M2_PER_KG if SMOKE_SPECIES_PATTERN.search(species) else 0.0
    coefficient_m2_kg = coefficients_m2_kg.get(species, default_m2_kg)
    return {"DENSITY": coefficient_m2_kg, "MASS FRACTION": coefficient_m2_kg * AIR_DENSITY_KG_M3}.get(quantity, 0.0)


def _get_preference_rank(output: SmokeOutput) -> tuple[bool, int]:
    return output.entry.is_cell_centred, QUANTITIES.index(output.quantity)


def select_smoke_outputs(entries: list[OutputEntry], kind: str) -> list[SmokeOutput]:
    """Select the files of `kind` (smoke3d or slice) that hold the best quantity of every light-absorbing species."""
    coefficients_m2_kg = _collect_coefficients(entries)
    outputs_by_species: dict[str, list[SmokeOutput]] = {}
    for entry in entries:
        factor = _get_extinction_factor(entry, coefficients_m2_kg)
        if entry.kind == kind and factor > 0:
            species, quantity = _split_label(entry.label)
            species = species or "SOOT"  # FDS's default for extinction and optical density.
            outputs_by_species.setdefault(species, []).append(SmokeOutput(entry, species, quantity, factor))
    if "SOOT" in outputs_by_species:
        outputs_by_species.pop("PRODUCTS", None)  # This lumped species contains the soot.
    selected = []
    for outputs in outputs_by_species.values():
        best_rank = min(map(_get_preference_rank, outputs))
        selected += [output for output in outputs if _get_preference_rank(output) == best_rank]
    return selected
