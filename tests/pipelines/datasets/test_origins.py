"""The camera, view, sequence and time that are resolved for a path."""

import os
from datetime import UTC, datetime

import pytest
from PIL import ExifTags, Image

from plumeforge import InputError, read_dataset
from plumeforge.pipelines.datasets.file_index import FileIndex, is_image_path
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.origins import OriginResolver
from plumeforge.pipelines.studies.ingestion import check_splits_disjoint
from tests.pipelines.datasets.support import read_single_frame, write_files
from tests.support import create_landscape, save_image

TIME = datetime(2024, 7, 30, 14, 5, 6, tzinfo=UTC).timestamp()
WHOLE_MINUTE = TIME - 6


def resolve_paths(root, *names, **options):
    """Resolve empty files, which shows that no image is decoded."""
    write_files(root, texts=dict.fromkeys(names, b""))
    return OriginResolver(root, ReadOptions(**options)).resolve_all([root / name for name in names])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2024-07-30T14-05-06.jpg", TIME),
        ("cam_2024-07-30T14:05:06Z.jpg", TIME),
        ("2024_07_30_14_05_06.jpg", TIME),
        ("2024.07.30 at 14.05.06.jpg", TIME),
        ("2024-7-30 02.05.06 PM.jpg", TIME),
        ("2024-7-30 2.05.06 PM.jpg", TIME),
        ("2024-07-30_14h05m06s.jpg", TIME),
        ("2024年07月30日14时05分06秒.jpg", TIME),
        ("2024-07-30T16-05-06+02-00.jpg", TIME),
        ("20240730T070506-0700.jpg", TIME),
        ("20240730_140506.jpg", TIME),
        ("20240730140506.jpg", TIME),
        ("01-20240730140506-03.jpg", TIME),
        ("192.168.1.64_01_20240730140506250_TIMING.jpg", TIME + 0.25),
        ("2024-07-30T14-05-06.250.jpg", TIME + 0.25),
        ("202407301405.jpg", WHOLE_MINUTE),
        ("2024-07-30_1405.jpg", WHOLE_MINUTE),
        ("1722348306.jpg", TIME),
        ("cam1722348306.jpg", TIME),
        ("north_1722348306250.jpg", TIME + 0.25),
        ("2024-07-30/14-05-06.jpg", TIME),
        ("2024-07-30/cam01_14-05-06.jpg", TIME),
        ("2024-07-30/cam01_14_05_06.jpg", TIME),
        ("2024-07-30_01_14-05-06.jpg", TIME),
        ("2024-07-30/ch01_12.jpg", None),
        ("2024-07-30/14_0001.jpg", None),
        ("2024-07-30/14-05.jpg", WHOLE_MINUTE),
        ("2024/07/30/14/05/06.jpg", TIME),
        ("2024/07/30/14/14-05-06.jpg", TIME),
        ("2024/07/30/14/140506.jpg", TIME),
        ("2024/7/30/14/05.jpg", WHOLE_MINUTE),
        ("2024-07/30/140506.jpg", TIME),
        ("202407/30/140506.jpg", TIME),
        ("20240730/north/img_140506.jpg", TIME),
        ("2024-07-30/001/jpg/14/05/06[R][0@0][0].jpg", TIME),
        ("2024-07-30/001/jpg/14/05.06[M][0@0][0].jpg", TIME),
        ("2024-07-30T14-05-06/snapshot.jpg", TIME),
        ("20230806.161759-Pass/1722348306.jpg", TIME),
        ("2024-07-30T14-05-06/0001.jpg", None),
        ("2024/07/30/14/0001.jpg", None),
        ("2024-07-30/IMG_1405.jpg", None),
        ("30-07-2024_14-05-06.jpg", None),
        ("2024-02-31T14-05-06.jpg", None),
        ("frame_jpg.rf.6a5dfac4be1502501489fc0f5a24b667.jpg", None),
        ("ab20240730140506cd99.jpg", None),
        ("ck0x1502501489y20a46kzrit8v2.jpg", None),
        ("0b7e04d9-1111-2222-3333-202407301405.jpg", None),
        ("19196558588_267f24b847_o.jpg", None),
    ],
)
def test_time_in_path(tmp_path, name, expected):
    (origin,) = resolve_paths(tmp_path, f"north/{name}")
    assert origin.time == expected
    assert origin.camera == "north"


def test_counter_in_date_directory_is_told_from_time_after_midnight(tmp_path):
    counters = resolve_paths(tmp_path, *(f"a/2024-07-30/{number:06d}.jpg" for number in (1, 2, 3)))
    clocks = resolve_paths(tmp_path, "b/2024-07-30/235900.jpg", "b/2024-07-31/000000.jpg", "b/2024-07-31/000100.jpg")
    assert [origin.time for origin in counters] == [None] * 3
    assert [origin.time - clocks[0].time for origin in clocks] == [0, 60, 120]
    assert {origin.sequence for origin in clocks} == {"b"}


def test_date_is_found_in_the_name_of_the_root(tmp_path):
    (origin,) = resolve_paths(tmp_path / "north/2024/07", "30/14-05-06.jpg")
    assert (origin.camera, origin.time) == (None, TIME)


@pytest.mark.parametrize(
    ("name", "camera"),
    [
        ("train/images/north/a.jpg", "north"),
        ("2024/07/30/north/a.jpg", "north"),
        ("2024/July/30/a.jpg", None),
        ("Smoke_from_fires/north/a.jpg", "north"),
        ("Smokey_Peak/a.jpg", "Smokey_Peak"),
        ("DCIM/100MEDIA/a.jpg", None),
        ("0007/a.jpg", None),
        ("101/a.jpg", "101"),
        ("10.0.0.7/a.jpg", "10.0.0.7"),
        ("north_2024-07-30/a.jpg", "north"),
        ("north_2024-07/a.jpg", "north"),
        ("20240730_140506_north/a.jpg", "north"),
        ("2024-07-30_14h/a.jpg", None),
        ("20240730_FIRE_lp-n-mobo-c/a.jpg", "lp-n-mobo-c"),
    ],
)
def test_camera_in_path(tmp_path, name, camera):
    assert resolve_paths(tmp_path, name)[0].camera == camera


@pytest.mark.parametrize(
    ("first", "second", "is_same_view"),
    [
        ("n_{}_preset1.jpg", "n_{}_preset2.jpg", False),
        ("ch01_{}.jpg", "ch02_{}.jpg", False),
        ("10.0.0.7_01_{}_TIMING.jpg", "10.0.0.7_02_{}_TIMING.jpg", False),
        ("north_{}.jpg", "south_{}.jpg", False),
        ("{}_north.jpg", "{}_south.jpg", False),
        ("n/1/2024-07-30/{}.jpg", "n/2/2024-07-30/{}.jpg", False),
        ("n/preset1/{}.jpg", "n/preset2/{}.jpg", False),
        ("n/2024-07-30/001/jpg/{}.jpg", "n/2024-07-30/002/jpg/{}.jpg", False),
        ("10.0.0.7_01_{}_TIMING.jpg", "10.0.0.7_01_{}_MOTION_DETECTION.jpg", True),
        ("07-{}-00.jpg", "08-{}-01.jpg", True),
        ("frame_0001_{}.jpg", "frame_0002_{}.jpg", True),
        ("n_{}_0001.jpg", "n_{}_0002.jpg", True),
        ("n_{}_3fa9c2d1.jpg", "n_{}_77b0e4aa.jpg", True),
        ("n/001/{}.jpg", "n/002/{}.jpg", True),
        ("smoke/n/{}.jpg", "clear/n/{}.jpg", True),
    ],
)
def test_views_are_split_by_channels_and_not_by_counters(tmp_path, first, second, is_same_view):
    origins = resolve_paths(tmp_path, first.format("20240730140500"), second.format("20240730140600"))
    assert (origins[0].view == origins[1].view) == is_same_view
    assert (origins[0].sequence == origins[1].sequence) == is_same_view


def test_sequence_is_split_by_a_gap_and_not_by_midnight(tmp_path):
    names = ["30/23-58-00", "30/23-59-00", "31/00-00-00", "31/06-00-00", "31/06-01-00"]
    origins = resolve_paths(tmp_path, *(f"north/2024/07/{name}.jpg" for name in names))
    assert [origin.sequence for origin in origins] == ["north/20240730T235800Z"] * 3 + ["north/20240731T060000Z"] * 2


def test_camera_directory_in_two_splits_is_refused(tmp_path):
    write_files(tmp_path, "train/peak/a.jpg", "test/peak/a.jpg")
    train, test = ((name, read_dataset(tmp_path / name).frames) for name in ("train", "test"))
    with pytest.raises(InputError, match="peak is in both"):
        check_splits_disjoint(train, test, sites=True)


def test_time_zone_applies_only_to_times_without_an_offset(tmp_path):
    names = ["2024-07-30T07-05-06.jpg", "2024-07-30T14-05-06Z.jpg", "1722348306.jpg", "a.jpg"]
    write_files(tmp_path, texts={"frames.csv": "file,time\na.jpg,2024-07-30 07:05:06"})
    assert [origin.time for origin in resolve_paths(tmp_path, *names, time_zone="America/Los_Angeles")] == [TIME] * 4


def test_path_pattern_reads_what_cannot_be_inferred(tmp_path):
    pattern = "{site}/{camera}_{view}/%d.%m.%y/*_%H%M"
    (origin,) = resolve_paths(tmp_path, "peak/07_west/30.07.24/x_1405.JPG", path_pattern=pattern)
    assert (origin.site, origin.camera, origin.view, origin.time) == ("peak", "07", "07/west", WHOLE_MINUTE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_zone": "Mars/Olympus"}, "time_zone='Mars/Olympus' is unknown"),
        ({"path_pattern": "{kamera}/%Y%m%d"}, "unknown field {kamera}"),
        ({"path_pattern": "%H%M"}, "without a full date"),
        ({"path_pattern": "%Y/%m/%d/%H%M"}, "matches no file"),
    ],
)
def test_invalid_option_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_files(tmp_path, "a.jpg"), **options)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_time_comes_from_csv_then_path_then_exif(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.DateTimeOriginal: "2024:07:30 16:05:06",
        ExifTags.Base.OffsetTimeOriginal: "+02:00",
    }
    for stem in ("1500000000", "1600000000", "IMG_0001"):
        save_image(create_landscape(), tmp_path / f"{stem}.{suffix}", exif=exif)
    (tmp_path / "frames.csv").write_text(f"file,time\n1500000000.{suffix},1400000000")
    assert [frame.time for frame in read_dataset(tmp_path).frames] == [1_400_000_000, 1_600_000_000, TIME]


def test_single_path_is_resolved_again_after_a_partly_written_csv(tmp_path):
    resolver = OriginResolver(tmp_path)
    path = tmp_path / "north/1722348306.jpg"
    assert resolver.resolve(path).camera == "north"
    (tmp_path / "frames.csv").write_text('file,camera\nnorth/1722348306.jpg,"Tow')
    with pytest.raises(InputError, match="line 2: a quote is not closed"):
        resolver.resolve(path)
    (tmp_path / "frames.csv").write_text('file,camera\nnorth/1722348306.jpg,"Tower"')
    assert resolver.resolve(path).camera == "Tower"


def test_single_path_filter_agrees_with_the_index(tmp_path):
    names = ["a.JPG", ".b.jpg", "@eaDir/c.jpg", "masks/d.png", "masks/images/e.png", "f_mask.png", "g.txt"]
    write_files(tmp_path, texts=dict.fromkeys(names, b""))
    os.mkfifo(tmp_path / "pipe.jpg")
    accepted = [tmp_path / name for name in names if is_image_path(tmp_path, tmp_path / name)]
    assert accepted == FileIndex(tmp_path).images == [tmp_path / "a.JPG", tmp_path / "masks/images/e.png"]


SPREADSHEET_CSV = (
    'sep=;\r\n"File";"Camera";"Time";"Seconds";\r\n;;;;\r\nsub\\A.jpg; North ;2020/9/13 12:26:40;-1,5;\r\n'
)


@pytest.mark.parametrize(
    "content",
    [
        b"file,camera,time,seconds\nsub/a.jpg,North,1600000000,-1.5\n",
        b"file\tcamera\ttime\tseconds\rsub/a.jpg\tNorth\t1600000000000\t-1.5",
        b"file,camera,time,seconds\n./sub/a.jpg,North,20200913122640,-1.5\n",
        b'file,camera,note,time,seconds\nsub/a.jpg,North,"two\nlines",1600000000,-1.5\n',
        SPREADSHEET_CSV.encode("utf-8-sig"),
        SPREADSHEET_CSV.encode("utf-16"),
    ],
)
def test_frames_csv_as_spreadsheets_save_it(tmp_path, content):
    frame = read_single_frame(write_files(tmp_path, "sub/a.jpg", texts={"frames.csv": content}) / "sub")
    assert (frame.camera, frame.site, frame.time, frame.seconds) == ("North", "North", 1_600_000_000, -1.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,time\na.jpg,01/02/2024 10:00", "line 2: time is '01/02/2024"),
        ("file,time\na.jpg,45504.58", "count of days"),
        ("file,time\na.jpg,1.53E+09", "line 2: time"),
        ("file;seconds\na.jpg;-2.400", "no grouping"),
        ('file,camera,label\nb.jpg,"north,clear\na.jpg,north,smoke', "line 2: a quote is not closed"),
        ("file,label\nelsewhere/a.jpg,smoke", "none of its files exists"),
    ],
)
def test_ambiguous_frames_csv_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_files(tmp_path, "a.jpg", texts={"frames.csv": text}))
