"""Each label format gives the same boxes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from plumeforge import InputError, read_dataset
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from tests.pipelines.datasets.support import BOX, YOLO_BOX, format_voc, read_labels, read_single_frame, write_files
from tests.support import create_landscape, save_image


def format_coco(*annotations, file_names=("a.jpg",)):
    document = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "categories": [{"id": 0, "name": 0}, {"id": 7, "name": "smoke"}],
        "annotations": [{"image_id": 0, "category_id": 7} | annotation for annotation in annotations],
    }
    return json.dumps(document)


def format_label_studio(*results, image="/data/upload/1/8a3f2c1d-a.jpg"):
    return json.dumps([{"data": {"image": image}, "annotations": [{"result": list(results)}]}])


STUDIO_BOX = {"x": 25, "y": 25, "width": 25, "height": 50}
STUDIO_TURNED_BOX = {"x": 50, "y": 25, "width": 37.5, "height": 100 / 3, "rotation": 90, "rectanglelabels": ["smoke"]}
LABELME_SHAPES = [
    {"label": "smoke", "shape_type": "rectangle", "points": [[64, 72], [32, 24]]},
    {"label": "smoke base", "shape_type": "point", "points": [[40, 70]]},
]
NAMES = {"data.yaml": "names: [smoke]"}
SAME_BOX_FILES = {
    "voc": {"a.xml": format_voc([BOX]).replace("<xmin>33", "<xmin> 33.0 ")},
    "voc with string size": {"a.xml": format_voc([BOX], size=("", "unknown"))},
    "coco with numeric class": {"coco.json": format_coco({"bbox": [32, 24, 32, 48]}, {"category_id": 0})},
    "labelme with string size": {
        "a.json": json.dumps({"shapes": LABELME_SHAPES, "imageWidth": "128", "imageHeight": "96"})
    },
    "cvat": {
        "cvat.xml": '<annotations><image name="a.jpg" width="128" height="96">'
        '<box label="smoke" xtl="32" ytl="24" xbr="64" ybr="72"/><cuboid label="tower"/></image></annotations>'
    },
    "label studio": {
        "export.json": format_label_studio(
            {"type": "rectanglelabels", "value": STUDIO_BOX | {"rectanglelabels": ["Smoke"]}}
        )
    },
    "label studio with separate labels": {
        "export.json": format_label_studio(
            {"id": "r", "type": "rectangle", "value": STUDIO_BOX},
            {"id": "r", "type": "labels", "value": STUDIO_BOX | {"labels": ["smoke"]}},
            image="/data/local-files/?d=old%20disk/a.jpg",
        )
    },
    "label studio with rotation": {
        "export.json": format_label_studio(
            {"type": "rectanglelabels", "original_width": 128, "original_height": 96, "value": STUDIO_TURNED_BOX}
        )
    },
    "roboflow csv": {
        "_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,48,smoke,16,12,32,36"
    },
    "corner csv": {"boxes.csv": "Boxes\r\nImage;X1;Y1;X2;Y2;Label\r\nold\\a.jpg;32,0;24;64;72;smoke\r\n"},
    "fractional csv": {"boxes.csv": "file,x_min,y_min,x_max,y_max,class\na.jpg,.25,.25,.5,.75,smoke"},
    "corner and size csv": {
        "b.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nsmoke,32,24,32,48,a.jpg"
    },
    "yolo with byte order mark": {"a.txt": f"\ufeff1 {YOLO_BOX}\r\n0 .5 .5 .1 .1\r\n", "classes.txt": "fire\r\nSmoke"},
    "yolo with decimal commas": {"a.txt": f"0 {YOLO_BOX}".replace(".", ","), **NAMES},
    "yolo with track": {"a.txt": f"0 {YOLO_BOX} 7", **NAMES},
    "yolo with confidence and track": {"a.txt": f"0 {YOLO_BOX} 0.9 1", **NAMES},
    "yolo with pose": {"a.txt": f"0 {YOLO_BOX} 0.3 0.7 2 0.4 0.3 1", **NAMES},
    "yolo with declared pose": {"a.txt": f"0 {YOLO_BOX} 0.3 0.7", "data.yaml": "names: [smoke]\nkpt_shape: [1, 2]"},
    "yolo segment with track": {"a.txt": "0 0.25 0.25 0.5 0.25 0.5 0.75 12", **NAMES},
    "yolo with leftover yaml": {"a.txt": f"0 {YOLO_BOX}", "coco8.yaml": "names: [person]", **NAMES},
}


@pytest.mark.parametrize("texts", SAME_BOX_FILES.values(), ids=SAME_BOX_FILES)
def test_format_gives_the_expected_box(tmp_path, texts):
    frame = read_single_frame(write_files(tmp_path, "a.jpg", texts=texts))
    assert frame.label == "smoke"
    assert frame.boxes == [pytest.approx(BOX)]


def test_voc_counts_pixels_from_one(tmp_path):
    corners = "<xmin>20</xmin><ymin>1</ymin><xmax>20</xmax><ymax>96</ymax>"
    text = f"<annotation><object><name>smoke</name><bndbox>{corners}</bndbox></object></annotation>"
    assert read_single_frame(write_files(tmp_path, "a.jpg", texts={"a.xml": text})).boxes == [[19, 0, 20, 96]]


def test_voc_with_stale_names_and_stray_files(tmp_path):
    save_image(create_landscape(), tmp_path / "Café one.JPG", format="JPEG")
    text = format_voc([[100, -2, 135, 60]], name=" SMOKE", extra="<filename>C:\\old\\gone.jpg</filename>\r\n")
    stray_files = dict.fromkeys(("._Café one.JPG", ".DS_Store", "Thumbs.db", "desktop.ini"), b"\0")
    write_files(tmp_path, texts={"Cafe\u0301 one.XML": text.encode("utf-8-sig"), **stray_files})
    (tmp_path / "link.jpg").symlink_to(tmp_path / "Café one.JPG")
    assert read_single_frame(tmp_path).boxes == [[100, 0, 128, 60]]


def test_invalid_shape_is_listed_and_the_valid_box_is_kept(tmp_path):
    dataset = read_dataset(write_files(tmp_path, "a.jpg", texts={"a.txt": f"0 {YOLO_BOX}\n0 0.5 0.", **NAMES}))
    assert dataset.frames[0].boxes == [BOX]
    assert [problem.file for problem in dataset.problems] == ["a.jpg"]


def test_coco_run_lengths_crowds_and_an_image_listed_twice(tmp_path):
    segmentation = {"size": [96, 128], "counts": [96 * 10 + 20, 40, 56, 40, 96 * 116 + 36]}
    annotations = [{"image_id": index, "segmentation": segmentation, "iscrowd": 1} for index in (0, 1)]
    text = format_coco(*annotations, file_names=["/old/disk/a.jpg"] * 2)
    frame = read_single_frame(write_files(tmp_path, "a.jpg", texts={"coco.json": text}))
    assert (frame.label, frame.boxes) == ("faint", [[10, 20, 12, 60]])
    assert np.count_nonzero(frame.read_opacity()) == 80


def test_same_file_name_in_many_directories_gets_its_own_labels(tmp_path):
    names = [f"clip{index}/0001" for index in range(3)]
    images = [f"images/{name}.jpg" for name in names]
    annotations = [{"image_id": index, "bbox": [index, 0, 9, 9]} for index in range(3)]
    coco = {"coco.json": format_coco(*annotations, file_names=[f"D:\\old\\{name}.jpg" for name in names])}
    voc = {f"Annotations/{name}.xml": format_voc([[index, 0, 9, 9]]) for index, name in enumerate(names)}
    for directory, texts in (("coco", coco), ("voc", voc)):
        frames = read_dataset(write_files(tmp_path / directory, *images, texts=texts)).frames
        assert [(frame.camera, frame.boxes[0][0]) for frame in frames] == [("clip0", 0), ("clip1", 1), ("clip2", 2)]


def test_yolo_label_never_moves_to_another_split(tmp_path):
    texts = {"labels/val/1.txt": f"0 {YOLO_BOX}", "labels/train/2.txt": f"0 {YOLO_BOX}", **NAMES}
    assert read_labels(write_files(tmp_path, "images/train/1.jpg", "images/train/2.jpg", texts=texts)) == {
        "images/train/1.jpg": "clear",
        "images/train/2.jpg": "smoke",
        "labels/val/1.txt": "problem",
    }


def test_yolo_class_outside_the_names_needs_the_option(tmp_path):
    write_files(tmp_path, "a.jpg", texts={"a.txt": f"1 {YOLO_BOX}", **NAMES})
    assert "--smoke-class 1" in read_dataset(tmp_path).problems[0].cause
    assert read_single_frame(tmp_path / "data.yaml", smoke_classes=["1"]).boxes == [BOX]


def test_yolo_name_files_that_disagree_are_refused(tmp_path):
    write_files(tmp_path, "a.jpg", texts={"a.txt": f"0 {YOLO_BOX}", "classes.txt": "fire\nsmoke", **NAMES})
    with pytest.raises(InputError, match=r"classes\.txt and .*data\.yaml disagree"):
        read_dataset(tmp_path)


def test_parquet_rows_are_frames(tmp_path):
    rows = [
        {
            "image": {"bytes": encode_jpeg(create_landscape(0, minute)), "path": None},
            "annotations": annotations,
            "image_name": f"../{minute}.jpg",
            "camera": "north",
            "date": f"2020-09-13T12-2{minute}-40",
        }
        for minute, annotations in ((6, ""), (7, f"1 {YOLO_BOX}"))
    ]
    pq.write_table(pa.Table.from_pylist(rows), write_files(tmp_path, texts=NAMES) / "train-0.parquet")
    assert [(frame.name, frame.camera, frame.time, frame.boxes) for frame in read_dataset(tmp_path).frames] == [
        ("train-0.parquet/6.jpg", "north", 1_600_000_000, []),
        ("train-0.parquet/7.jpg", "north", 1_600_000_060, [BOX]),
    ]


def write_class_masks(root, mode):
    """Write a.jpg with smoke (class 1) and fire (class 2), and b.jpg with fire alone."""
    write_files(root, "images/a.jpg", "images/b.jpg")
    for name, smoke_index in (("a", 1), ("b", 0)):
        indices = np.zeros((96, 128), np.uint8)
        indices[24:72, 32:64] = smoke_index
        indices[80:90, 100:120] = 2
        mask = Image.fromarray(indices)
        if mode != "L":
            mask.putpalette([0, 0, 0, 110, 110, 110, 255, 0, 0])
        save_image(mask.convert(mode), root / f"masks/{name}.png")


@pytest.mark.parametrize(
    ("mode", "texts"),
    [
        ("RGB", {"labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\nfire:255,0,0::\nsmoke:110,110,110::"}),
        ("P", {"class_dict.csv": "name,r,g,b\nfire,255,0,0\nbackground,0,0,0\nsmoke,110,110,110"}),
        ("P", {"class_names.txt": "_background_\nsmoke\nfire"}),
        ("L", {"_classes.csv": "Pixel Value, Class\n0, background\n1, smoke\n2, fire"}),
        ("L", {"classes.txt": "background\nsmoke\nfire"}),
        ("P", {"images/a.xml": format_voc([BOX]), "images/b.xml": format_voc([[100, 80, 120, 90]], name="fire")}),
    ],
)
def test_multiclass_mask_gives_only_its_smoke(tmp_path, mode, texts):
    write_class_masks(tmp_path, mode)
    dataset = read_dataset(write_files(tmp_path, texts=texts))
    smoke, fire = dataset.frames
    assert not dataset.problems
    assert (smoke.boxes, np.count_nonzero(smoke.read_opacity())) == ([BOX], 32 * 48)
    assert (fire.label, fire.fire_only) == ("clear", True)


def test_binary_mask_need_not_match_a_class_table_with_one_class(tmp_path):
    mask = np.zeros((96, 128), np.uint8)
    mask[24:72, 32:64] = 255
    save_image(mask, tmp_path / "a_mask.png")
    write_files(tmp_path, "a.jpg", texts={"_classes.csv": "Pixel Value, Class\n0, background\n1, smoke"})
    assert read_single_frame(tmp_path).boxes == [BOX]


def test_multiclass_masks_without_a_class_table_are_problems(tmp_path):
    write_class_masks(tmp_path, "P")
    assert "labelmap.txt" in read_dataset(tmp_path).problems[0].cause


def test_real_exports_without_smoke_need_a_class_name(data):
    with pytest.raises(InputError, match=r"which class is smoke.*'bird'"):
        read_dataset(data / "formats/cvat")
    boxes = {frame.name: frame.boxes for frame in read_dataset(data / "formats/cvat", ["Rectangle"]).frames}
    assert boxes["images/shapes.jpg"] == [[45.8, 45.8, 230.61, 186.32]]
    assert not boxes["images/birds.jpg"]
    assert read_single_frame(data / "formats/labelme-new", smoke_classes=["circle"]).has_outline
