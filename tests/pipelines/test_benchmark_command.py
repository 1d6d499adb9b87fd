import subprocess

import numpy as np
import pytest

import plumeforge
from plumeforge.pipelines.commands import benchmark
from plumeforge.pipelines.imaging.resizing import resize_image
from tests.support import create_landscape, save_image

LOOKOUTS_TABLE = """file,label,camera,site,sequence,seconds,source
val/fire/1700000000.jpg,clear,peak,peak,fire,-60,input/images/a.jpeg
val/fire/1700000120.jpg,,peak,peak,fire,60,input/images/b.jpeg
val/fire/1700000600.jpg,smoke,peak,peak,fire,540,input/images/c.jpeg
"""
TILES_TABLE = "smoke_file,clear_file,left,top\nval/fire/1700000600.jpg,val/fire/1700000000.jpg,160,96\n"
ANNOTATION = """<annotation><filename>c.jpeg</filename><size><width>640</width><height>480</height></size>
<object><name>smoke</name><bndbox><xmin>301</xmin><ymin>221</ymin><xmax>400</xmax><ymax>330</ymax></bndbox></object>
</annotation>"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A repository with four frames, of which the tables list three."""
    root = tmp_path / "source"
    for index, name in enumerate("abcd"):
        save_image(resize_image(create_landscape(0, index), 640, 480), root / f"input/images/{name}.jpeg")
    (root / benchmark.ANNOTATION_DIRECTORY).mkdir(parents=True)
    (root / benchmark.ANNOTATION_DIRECTORY / "c.xml").write_text(ANNOTATION)
    git = ["git", "-C", root, "-c", "user.name=Ann", "-c", "user.email=ann@example.org", "-c", "core.hooksPath=none"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add frames"]):
        subprocess.run([*git, *arguments], check=True)
    (tmp_path / "lookouts.csv").write_text(LOOKOUTS_TABLE)
    (tmp_path / "tiles.csv").write_text(TILES_TABLE)
    monkeypatch.setattr(benchmark, "TABLE_DIRECTORY", tmp_path)
    monkeypatch.setattr(
        benchmark, "SOURCE_COMMIT", subprocess.check_output([*git, "rev-parse", "@"], text=True).strip()
    )
    return root


def test_benchmark_has_the_listed_frames_and_never_takes_an_unlabelled_one_for_clear(source, tmp_path):
    (source / "input/images/a.jpeg").write_bytes(b"an uncommitted change")
    root = plumeforge.build_benchmark(tmp_path / "data", source=source)
    clear, smoke = plumeforge.read_dataset(root / "lookouts/val").frames
    assert (clear.label, smoke.label, smoke.boxes, smoke.seconds) == ("clear", "smoke", [[300, 220, 400, 330]], 540)
    assert len(list(root.glob("lookouts/**/*.jpg"))) == 3
    assert np.abs(smoke.read_pixels()[:15] - 128.0).max() < 4

    tiles = {frame.label: frame.read_pixels() for frame in plumeforge.read_dataset(root / "tiles/val").frames}
    assert np.abs(tiles["smoke"] - smoke.read_pixels()[96:352, 160:416].astype(float)).mean() < 1
    assert tiles["clear"].shape == (256, 256, 3)


def test_without_a_clone_the_commit_is_fetched(source, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "SOURCE_URL", source.as_uri())
    assert len(list(plumeforge.build_benchmark(tmp_path / "data").glob("tiles/val/*/*.jpg"))) == 2


def test_repository_without_the_commit_is_rejected(source, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "SOURCE_COMMIT", "1" * 40)
    with pytest.raises(plumeforge.InputError, match="git ls-tree failed"):
        plumeforge.build_benchmark(tmp_path / "data", source=source)
    assert not (tmp_path / "data").exists()


def test_missing_benchmark_names_the_command(tmp_path):
    with pytest.raises(plumeforge.InputError, match="`plumeforge benchmark --out DIR`"):
        plumeforge.run("lookouts", tmp_path / "out", [f"data.root={tmp_path}"])
