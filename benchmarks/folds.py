"""Build cross-validation folds from the benchmark's train and val sites: `folds DATA OUT`.

A fold is a data root of symbolic links in which some training sites serve as `test`, with their earliest clear frames
in `backgrounds`. No fold contains a frame of the real test sites.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

FOLD_COUNT = 2
# Seconds relative to ignition. Clear frames between the two are dropped.
LAST_BACKGROUND_S = -1500
FIRST_SCORED_S = -1200


def get_original_split(row):
    return row["file"].partition("/")[0]


def select_held_out_split(row):
    """Return the split for a frame of a held-out site, or None to drop the frame."""
    if row["label"] != "clear":
        return "test"
    seconds = float(row["seconds"] or LAST_BACKGROUND_S)
    if seconds <= LAST_BACKGROUND_S:
        return "backgrounds"
    return "test" if seconds >= FIRST_SCORED_S else None


def write_fold(source_root, fold_root, rows, held_out_sites):
    fold_rows = []
    for row in rows:
        split = select_held_out_split(row) if row["site"] in held_out_sites else get_original_split(row)
        if split is None:
            continue
        file_name = f"{split}/{row['file'].partition('/')[2]}"
        fold_rows.append(row | {"file": file_name})
        link = fold_root / file_name
        link.parent.mkdir(parents=True, exist_ok=True)
        suffixes = [".jpg"] if split == "backgrounds" else [".jpg", ".xml"]
        for suffix in suffixes:
            link.with_suffix(suffix).symlink_to((source_root / row["file"]).with_suffix(suffix))
    with (fold_root / "frames.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(fold_rows)


def main(data_root, out):
    with (data_root / "lookouts/frames.csv").open() as file:
        rows = list(csv.DictReader(file))
    test_sites = {row["site"] for row in rows if get_original_split(row) == "test"}
    rows = [row for row in rows if row["site"] not in test_sites]
    smoke_counts = Counter(
        row["site"] for row in rows if get_original_split(row) == "train" and row["label"] == "smoke"
    )
    sites = sorted(smoke_counts, key=lambda site: (-smoke_counts[site], site))
    for fold_index in range(FOLD_COUNT):
        fold_directory = out / f"fold{fold_index}"
        held_out_sites = sites[fold_index::FOLD_COUNT]
        write_fold(data_root / "lookouts", fold_directory / "lookouts", rows, held_out_sites)
        print(f"plumeforge run lookouts --out {fold_directory}/run data.root={fold_directory}  # {held_out_sites}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
