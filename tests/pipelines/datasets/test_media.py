"""Decoding images and videos."""

import io
import os
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import ExifTags, Image

from plumeforge import InputError, convert, read_dataset
from plumeforge.pipelines.datasets.reading import DatasetReader
from plumeforge.pipelines.datasets.videos import read_video_frames
from plumeforge.pipelines.imaging.codecs import UnreadableImageError, decode_image, encode_jpeg, encode_png
from tests.pipelines.datasets.support import BOX, format_voc, read_labels, read_single_frame, write_files, write_video
from tests.support import create_landscape, save_image


def create_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "RGBA", "LA", "I;16"])
def test_every_mode_gives_the_same_pixels(mode):
    grey = create_landscape()[..., 1]
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    buffer = io.BytesIO()
    image.save(buffer, "TIFF" if mode == "CMYK" else "PNG")
    assert np.array_equal(decode_image(buffer.getvalue()), np.dstack([grey] * 3))


@pytest.mark.parametrize(("box", "size"), [(BOX, (128, 96)), ([24, 64, 72, 96], (96, 128))])
def test_exif_rotation_gives_the_same_pixels_and_box(tmp_path, box, size):
    save_image(np.rot90(create_landscape()), tmp_path / "in/a.png", exif=create_rotation_exif())
    (tmp_path / "in/a.xml").write_text(format_voc([box], size))
    for directory in (tmp_path / "in", convert(tmp_path / "in", tmp_path / "out", "yolo")):
        frame = read_single_frame(directory)
        assert frame.boxes == [pytest.approx(BOX, abs=0.01)]
        assert np.array_equal(frame.read_pixels(), create_landscape())


def test_huge_image_is_refused_from_its_header():
    data = bytearray(encode_png(create_landscape()))
    data[16:24] = struct.pack(">2I", 20_000, 20_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImageError, match="over the limit"):
        decode_image(bytes(data))


def test_jpeg_may_lack_its_end_marker_but_no_pixel_data():
    data = encode_jpeg(create_landscape())
    assert np.array_equal(decode_image(data[:-2]), decode_image(data))
    for length in range(1000, len(data) - 20, 97):
        with pytest.raises(UnreadableImageError, match="truncated"):
            decode_image(data[:length])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_damaged_header_raises_no_other_error(image_format):
    buffer = io.BytesIO()
    Image.fromarray(create_landscape()[:32, :32]).save(buffer, image_format, exif=create_rotation_exif())
    data = buffer.getvalue()
    for index in range(min(len(data), 300)):
        with suppress(UnreadableImageError):
            assert decode_image(data[:index] + bytes([data[index] ^ 0x07]) + data[index + 1 :]).shape[2] == 3


def test_name_that_is_not_utf8_is_escaped(tmp_path):
    camera = os.fsdecode("林".encode("gbk"))
    write_files(tmp_path / "in", f"{camera}/{camera}.jpg", texts={f"{camera}/{camera}.xml": format_voc([BOX])})
    frame = read_single_frame(convert(tmp_path / "in", tmp_path / "out", "voc"))
    assert (frame.name, frame.camera, frame.boxes) == ("JPEGImages/%C1%D6/%C1%D6.jpg", "%C1%D6", [BOX])


def test_reader_lists_entries_without_decoding_and_reads_a_selection(tmp_path):
    write_files(tmp_path, "north/1600000060.jpg", texts={"north/1600000000.jpg": b"damaged"})
    reader = DatasetReader(tmp_path)
    assert [entry.origin.time for entry in reader.entries] == [1_600_000_000, 1_600_000_060]
    dataset = reader.read(reader.entries[1:])
    assert [frame.name for frame in dataset.frames] == ["north/1600000060.jpg"]
    assert not dataset.problems


def test_video_frames_have_their_real_times(tmp_path):
    path = write_video(tmp_path / "a.mkv", [0, 0.2, 0.4, 1.2, 1.4, 30, 30.2, 31])
    assert [time_s for time_s, _ in read_video_frames(path)] == [0, 1.2, 30, 31]


def test_raw_stream_without_timestamps_gives_a_frame_a_second(tmp_path):
    path = write_video(tmp_path / "a.mp4", np.arange(15) / 5, "libx264", "h264")
    assert [time_s for time_s, _ in read_video_frames(path)] == [0, 1, 2]


def test_video_takes_its_class_camera_and_time_from_its_path(tmp_path):
    for name in ("smoke/north/20200913_122640.avi", "clear/east.mp4"):
        write_video(tmp_path / name, [0, 1])
    assert [(frame.label, frame.camera, frame.time) for frame in read_dataset(tmp_path).frames] == [
        ("clear", "east", 0),
        ("clear", "east", 1),
        ("smoke", "north", 1_600_000_000),
        ("smoke", "north", 1_600_000_001),
    ]


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_truncated_video_is_listed(tmp_path, name):
    path = write_video(tmp_path / name, np.arange(100) / 5)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert read_labels(tmp_path)[name] == "problem"


def test_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.avi", [0, 1])
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(InputError, match=r"a\.mp4: not a readable video"):
        list(read_video_frames(tmp_path / "a.mp4"))
