"""`benchmark`: build the public `lookouts` and `tiles` sets from their source repository."""

import csv
import hashlib
import io
import logging
import shutil
import subprocess
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from PIL import Image, JpegImagePlugin

from plumeforge.errors import InputError, ProcessingError
from plumeforge.pipelines.outputs import OutputDirectory

logger = logging.getLogger(__name__)

SOURCE_URL = "https://github.com/aiformankind/wildfire-smoke-detection-camera"
SOURCE_COMMIT = "2dc854e8617b0d0775dad33e8f43556c53dc7150"
ANNOTATION_DIRECTORY = "input/annotations/xmls"
TABLE_DIRECTORY = Path(__file__).with_name("benchmark_tables")
FRAME_COLUMNS = ("file", "label", "camera", "site", "sequence", "seconds")
CLOCK_HEIGHT_PX = 16
CLOCK_COLOUR = (128, 128, 128)
TILE_PX = 256

CREDIT = f"""The frames are from HPWREN's cameras (https://hpwren.ucsd.edu), and the boxes are by AI For Mankind:
{SOURCE_URL}
Their licence is CC BY-NC-SA 4.0: credit them, make no commercial use, and share what you derive on the same terms.
Cameras and times follow the frame list of FIgLib (Dewangan et al. 2022). The burned-in clock is greyed out.
"""


def _run_git(repository: str, *arguments: str) -> bytes:
    if not shutil.which("git"):
        raise ProcessingError("`benchmark` needs git")
    process = subprocess.run(["git", "-C", repository, *arguments], capture_output=True)
    if process.returncode:
        raise InputError(f"git {arguments[0]} failed: {' '.join(process.stderr.decode(errors='replace').split())}")
    return process.stdout


class _SourceRepository:
    """The files of `SOURCE_COMMIT` in the clone at `path`, whatever its working tree holds."""

    def __init__(self, path: str):
        self._path = path
        listing = _run_git(path, "ls-tree", "-r", "--full-tree", "--format=%(path) %(objectname)", SOURCE_COMMIT)
        self._hashes = dict(line.rsplit(" ", 1) for line in listing.decode().splitlines())

    def read_file(self, name: str) -> bytes:
        """Return the file `name`, after checking it against the hash that the commit records."""
        data = _run_git(self._path, "cat-file", "blob", self._hashes[name])
        if hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() != self._hashes[name]:
            raise InputError(f"{self._path}: {name} is damaged; clone the repository again")
        return data


def _read_table(name: str) -> list[dict[str, str]]:
    with (TABLE_DIRECTORY / name).open(newline="") as file:
        return list(csv.DictReader(file))


def _encode_like(image: Image.Image, original: JpegImagePlugin.JpegImageFile) -> bytes:
    """Encode with the quantisation of `original`, which leaves its blocks almost unchanged."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", qtables=original.quantization, subsampling=JpegImagePlugin.get_sampling(original))
    return buffer.getvalue()


def _hide_clock(data: bytes) -> bytes:
    """Grey out the burned-in time, from which a network could tell frames after a fire's onset."""
    original = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    image = original.convert("RGB")
    image.paste(CLOCK_COLOUR, (0, 0, image.width, CLOCK_HEIGHT_PX))
    return _encode_like(image, original)


def _write_lookouts(repository: _SourceRepository, directory: OutputDirectory) -> int:
    rows = _read_table("lookouts.csv")
    for row in rows:
        path = PurePosixPath("lookouts", row["file"])
        directory.write_file(str(path), _hide_clock(repository.read_file(row["source"])))
        if row["label"] == "smoke":
            annotation = repository.read_file(f"{ANNOTATION_DIRECTORY}/{PurePosixPath(row['source']).stem}.xml")
            source_name = PurePosixPath(row["source"]).name
            directory.write_file(
                str(path.with_suffix(".xml")), annotation.replace(source_name.encode(), path.name.encode())
            )
    table = io.StringIO()
    writer = csv.DictWriter(table, FRAME_COLUMNS, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    directory.write_file("lookouts/frames.csv", table.getvalue())
    return len(rows)


def _write_tiles(directory: OutputDirectory) -> int:
    """Cut each window from a frame with smoke, and from a clear frame of the same view."""
    rows = _read_table("tiles.csv")
    for row in rows:
        split, sequence, name = row["smoke_file"].split("/")
        left = int(row["left"])
        top = int(row["top"])
        for label in ("smoke", "clear"):
            with JpegImagePlugin.JpegImageFile(directory.path / "lookouts" / row[f"{label}_file"]) as frame:
                tile = _encode_like(frame.crop((left, top, left + TILE_PX, top + TILE_PX)), frame)
            directory.write_file(f"tiles/{split}/{label}/{sequence}_{name}", tile)
    return 2 * len(rows)


def build_benchmark(out: str | Path, *, source: str | Path | None = None) -> Path:
    """Write the `lookouts` and `tiles` sets to `out`, for use as `data.root`, and return its path.

    `source` is a local clone of their git repository. Without one, it is downloaded from `SOURCE_URL`.
    """
    output_directory = OutputDirectory(out, "benchmark")
    logger.info("%s", CREDIT)
    with TemporaryDirectory(prefix="plumeforge-") as download_directory:
        if source is None:
            _run_git(download_directory, "init", "--quiet", "--bare")
            _run_git(download_directory, "fetch", "--quiet", "--depth=1", SOURCE_URL, SOURCE_COMMIT)
        repository = _SourceRepository(str(source or download_directory))
        with output_directory.replace_files():
            output_directory.write_file("CREDIT.txt", CREDIT)
            frame_count = _write_lookouts(repository, output_directory)
            tile_count = _write_tiles(output_directory)
    logger.info("%d frames and %d tiles: give data.root=%s", frame_count, tile_count, output_directory.path)
    return output_directory.path
