"""Installation of Blender's environment, with an empty requirements file in place of bpy."""

import subprocess
import sys

import pytest

from plumeforge import ProcessingError
from plumeforge.pipelines.blender import install, process


@pytest.fixture
def requirements_path(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setattr(install, "PYTHON_VERSION", sys.executable)
    monkeypatch.setattr(install, "ENVIRONMENT_DIRECTORY", tmp_path / "new directory" / "blender")
    monkeypatch.setattr(install, "REQUIREMENTS_PATH", tmp_path / "requirements.txt")
    install.REQUIREMENTS_PATH.write_text("")
    return install.REQUIREMENTS_PATH


def test_blender_is_reinstalled_only_when_requirements_change(requirements_path):
    python_path = install.ensure_blender()
    prefix = subprocess.check_output([python_path, "-c", "import sys; print(sys.prefix)"], text=True)
    assert prefix.strip() == str(install.ENVIRONMENT_DIRECTORY)
    sentinel_path = install.ENVIRONMENT_DIRECTORY / "sentinel"
    sentinel_path.touch()
    assert install.ensure_blender() == python_path
    assert sentinel_path.exists()
    requirements_path.write_text("# A later release.\n")
    assert install.ensure_blender().exists()
    assert not sentinel_path.exists()


def test_failed_install_names_its_cause_and_is_retried(requirements_path):
    requirements_path.write_text("./no-such-package\n")
    for _ in range(2):
        with pytest.raises(ProcessingError, match=r"(?s)Blender could not be installed.*no-such-package"):
            install.ensure_blender()


def test_child_that_always_crashes_raises_processing_error(requirements_path):
    with pytest.raises(ProcessingError, match="Blender crashed 3 times"):
        process.BlenderProcess().render("volume")  # The environment has no bpy.
