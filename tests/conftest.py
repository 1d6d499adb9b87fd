import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import plumeforge as _  # noqa: F401  Disables telemetry before a test imports a library.
from tests.support import TINY_STUDY, run_command, write_camera_splits

# torch's threads otherwise spin, and take minutes over a small model whenever another process holds a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The public benchmark's directory, from PLUMEFORGE_DATA."""
    if not os.environ.get("PLUMEFORGE_DATA"):
        pytest.skip("set PLUMEFORGE_DATA to the benchmark's directory")
    return Path(os.environ["PLUMEFORGE_DATA"])


@pytest.fixture(scope="session")
def cameras(tmp_path_factory):
    root = tmp_path_factory.mktemp("cameras")
    return SimpleNamespace(root=root, overrides=write_camera_splits(root), cache=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def user_directory(tmp_path_factory):
    """A working directory with the user's own modules, named like Plumeforge's subpackages."""
    directory = tmp_path_factory.mktemp("user")
    (directory / "tune").mkdir()
    for name in ("models.py", "cluster.py", "pipelines.py", "tune/__init__.py"):
        (directory / name).write_text("raise RuntimeError('the user\\'s module was imported')")
    return directory


@pytest.fixture(scope="session")
def study_run(cameras, user_directory):
    """A complete small study, run once through the command line."""
    overrides = [*cameras.overrides, *TINY_STUDY]
    arguments = ["run", "cameras", "--out", "a run", "--cache", cameras.cache, *overrides]
    completed = run_command(*arguments, cwd=user_directory)
    out = user_directory / "a run"
    return SimpleNamespace(
        out=out, model=out / "model", arguments=arguments, overrides=overrides, stderr=completed.stderr
    )
