import re
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.pipelines.monitoring.harness import read_events, write_frames
from tests.support import ROOT, build_environment

RUN_WITHOUT_MODULES = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from plumeforge.cli import main
sys.exit(main(sys.argv[2:]))
"""


def list_modules_outside_edge_install():
    text = (ROOT / "requirements-edge.txt").read_text().replace("-headless", "")
    pending = re.findall(r"^[\w-]+", text, re.MULTILINE)
    distributions = {"plumeforge"}
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in distributions:
            distributions.add(name)
            requirements = map(Requirement, requires(name) or ())
            pending += [item.name for item in requirements if item.marker is None or item.marker.evaluate()]
    return [
        module
        for module, names in packages_distributions().items()
        if distributions.isdisjoint(map(canonicalize_name, names)) and module not in sys.stdlib_module_names
    ]


def test_predict_and_watch_need_only_the_edge_requirements(model, tmp_path):
    modules = list_modules_outside_edge_install()
    assert {"torch", "ray", "mlflow", "pyarrow"} <= set(modules)
    frames = write_frames(tmp_path / "north", range(3))
    for arguments in (
        ["predict", model, frames, "--out", tmp_path / "predictions.jsonl"],
        ["watch", model, frames, "--out", tmp_path / "out", "--once", "--listen", "0"],
    ):
        command = [sys.executable, "-c", RUN_WITHOUT_MODULES, " ".join(modules), *arguments]
        subprocess.run(command, env=build_environment(), check=True)
    assert (tmp_path / "predictions.jsonl").read_text().count('"smoke": true') == 3
    assert [event["event"] for event in read_events(tmp_path / "out")] == ["alarm"]
