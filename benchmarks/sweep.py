"""Compare a sweep with one run per trial, all from empty caches: `sweep SWEEP OUT [key=value ...]`."""

import json
import sys
from pathlib import Path

import yaml

from benchmarks.timing import time_command
from plumeforge.pipelines.recipes.documents import merge_mappings, read_yaml, unflatten_keys


def main(sweep, out, overrides):
    sweep_s = time_command("sweep", sweep, "--out", out / "sweep", *overrides)
    best_recipe = read_yaml(out / "sweep/best.yaml")
    trials = json.loads((out / "sweep/results.json").read_text())["trials"]
    runs_s = 0
    for trial in trials:
        recipe_path = out / f"{trial['number']}.yaml"
        recipe_path.write_text(yaml.safe_dump(merge_mappings(best_recipe, unflatten_keys(trial["values"]))))
        # A trial does not score the test set, so neither does the run.
        runs_s += time_command("run", recipe_path, "--out", recipe_path.with_suffix(""), "data.test=null")
    print(f"The sweep took {sweep_s:.0f} s, and {len(trials)} runs {runs_s:.0f} s: {sweep_s / runs_s:.2f} of the cost")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
