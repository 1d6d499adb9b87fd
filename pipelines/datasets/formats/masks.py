"""Masks named as their images, in a directory of masks or with `_mask` on the name. They are binary or have classes."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plumeforge.errors import InputError
from plumeforge.pipelines.class_names import SmokeClasses, is_clear_class
from plumeforge.pipelines.datasets.file_index import MASK_SUFFIX
from plumeforge.pipelines.datasets.frames import decode_mask
from plumeforge.pipelines.datasets.label_files import read_text
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource, MaskValue
from plumeforge.pipelines.imaging.codecs import convert_to_rgb, open_with_exif_rotation

CLASS_TABLE_NAMES = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv", "class_names.txt")
GENERIC_TABLE_NAMES = ("classes.txt", "labels.txt", "classes.csv")
TABLE_SEPARATOR = re.compile(r"[\s,;:|\"]+")
VOID_COLOR = (224, 224, 192)
MAX_CLASS_COUNT = 8
"""A mask that has more levels and no class table is a soft or compressed binary mask."""
MIN_FRACTION_IN_BOXES = 0.9


class SmokeMask(NamedTuple):
    pixels: np.ndarray
    """(H, W) booleans."""
    class_names: list[str]
    """The classes that are present, if a class table names them."""
    is_binary_file: bool


def _read_class_table(path: Path) -> dict[MaskValue, str]:
    """Parse lines that hold a name with an RGB color, with an index, or alone. A header has no numbers."""
    try:
        lines = [line for line in read_text(path).split("\n") if line.strip() and not line.startswith("#")]
    except (ValueError, OSError) as error:
        raise InputError(f"{path}: cannot read the class table: {error}") from error
    rows = []
    for line in lines:
        tokens = list(filter(None, TABLE_SEPARATOR.split(line)))
        name = " ".join(token for token in tokens if not token.isdecimal())
        if name and name != "__ignore__":
            rows.append((name, tuple(int(token) for token in tokens if token.isdecimal())))
    if not any(numbers for _, numbers in rows):
        return {index: name for index, (name, _) in enumerate(rows)}
    table: dict[MaskValue, str] = {}
    for index, (name, numbers) in enumerate(row for row in rows if row[1]):
        if len(numbers) >= 3:
            table[numbers[-3:]] = name
        table[index if len(numbers) == 3 else numbers[0]] = name
    return table


def _is_class_table(path: Path) -> bool:
    if path.name.lower() in GENERIC_TABLE_NAMES:
        # YOLO's file of the same name does not describe masks, and has no background class.
        return is_clear_class(_read_class_table(path).get(0, ""))
    return path.name.lower() in CLASS_TABLE_NAMES


def read_labels(source: LabelSource) -> Labels | None:
    if not source.index.masks:
        return None
    labels = Labels()
    table_files = source.index.filter_by_suffix(".txt", ".csv")
    tables = {path.parent: path for path in table_files if _is_class_table(path)}
    source.recognized_files.update(tables.values())

    @cache
    def find_class_table(directory: Path) -> dict[MaskValue, str] | None:
        if directory not in tables:
            return None if directory == source.index.root else find_class_table(directory.parent)
        table = _read_class_table(tables[directory])
        labels.declared_classes.update(table.values())
        return table

    for mask in source.index.masks:
        stated_path = MASK_SUFFIX.sub("", mask.stem) + mask.suffix
        with source.record_errors(mask, stated_path):
            annotation = Annotation(mask=mask, mask_classes=find_class_table(mask.parent))
            labels.add_annotation(source.matcher.find_image(mask, stated_path), annotation)
    return labels


def _decode_regions(data: bytes) -> tuple[np.ndarray, dict[int, tuple[MaskValue, ...]]]:
    """Return an (H, W) array of codes, and each code's possible keys in a class table, best first."""
    image = open_with_exif_rotation(data)
    if image.mode in ("P", "L", "1") or image.mode.startswith("I"):
        codes = np.asarray(image).astype(np.int32)
        palette = image.getpalette() or []
        colors = {code: tuple(palette[3 * code : 3 * code + 3]) or (code,) * 3 for code in np.unique(codes).tolist()}
        return codes, {code: (color, code) for code, color in colors.items()}
    codes = convert_to_rgb(image).astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    colors = {code: tuple(code.to_bytes(3)) for code in np.unique(codes).tolist()}
    return codes, {code: (color, color[0]) if len(set(color)) == 1 else (color,) for code, color in colors.items()}


def extract_smoke_mask(
    data: bytes, table: dict[MaskValue, str] | None, classes: SmokeClasses, smoke_boxes: Sequence[Sequence[float]]
) -> SmokeMask:
    """Select the smoke in the mask file `data`: by its class `table`, or else by the image's `smoke_boxes`."""
    codes, keys_by_code = _decode_regions(data)
    if table:
        return _select_by_table(codes, keys_by_code, table, classes)
    foreground_codes = [code for code, keys in keys_by_code.items() if code and VOID_COLOR not in keys]
    if not 1 < len(foreground_codes) <= MAX_CLASS_COUNT or _is_nearly_binary(codes, foreground_codes):
        return SmokeMask(decode_mask(data), [], is_binary_file=True)
    if not smoke_boxes:
        raise ValueError(f"its mask has {len(foreground_codes)} classes; add a labelmap.txt that names them")
    is_in_box = np.zeros(codes.shape, bool)
    for x0, y0, x1, y1 in smoke_boxes:
        is_in_box[int(y0) : int(y1) + 1, int(x0) : int(x1) + 1] = True
    fractions = {code: is_in_box[codes == code].mean() for code in foreground_codes}
    min_fraction = min(MIN_FRACTION_IN_BOXES, max(fractions.values()))
    smoke_codes = [code for code, fraction in fractions.items() if fraction >= min_fraction]
    return SmokeMask(np.isin(codes, smoke_codes) & is_in_box, [], is_binary_file=False)


def _is_nearly_binary(codes: np.ndarray, foreground_codes: list[int]) -> bool:
    """Return whether all codes but one are only thin edges, as resizing leaves them."""
    has_interior = (codes[:-2, 1:-1] == codes[2:, 1:-1]) & (codes[1:-1, :-2] == codes[1:-1, 2:])
    has_interior &= (codes[1:-1, 1:-1] == codes[2:, 1:-1]) & (codes[1:-1, 1:-1] == codes[1:-1, 2:])
    return len(set(np.unique(codes[1:-1, 1:-1][has_interior]).tolist()).intersection(foreground_codes)) <= 1


def _select_by_table(
    codes: np.ndarray,
    keys_by_code: dict[int, tuple[MaskValue, ...]],
    table: dict[MaskValue, str],
    classes: SmokeClasses,
) -> SmokeMask:
    foreground_names = {name for name in table.values() if not is_clear_class(name)}
    # With one class, its value need not match the table: binary masks are often saved as 0 and 255.
    default_name = foreground_names.pop() if len(foreground_names) == 1 and len(keys_by_code) <= 2 else None
    names = {}
    unknown_keys = []
    for code, keys in keys_by_code.items():
        name = next(filter(None, map(table.get, keys)), default_name if code else None)
        if name:
            names[code] = name
        elif code and VOID_COLOR not in keys:
            unknown_keys.append(keys[-1])
    smoke_codes = [code for code, name in names.items() if name in classes]
    if unknown_keys and not smoke_codes:
        raise ValueError(f"its mask has the value {unknown_keys[0]}, which is not in the class table")
    return SmokeMask(np.isin(codes, smoke_codes), list(names.values()), is_binary_file=False)
