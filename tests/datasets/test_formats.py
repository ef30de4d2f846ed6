"""The same objects as YOLO, CVAT, LabelMe and the VGG Image Annotator save them."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import write_noise, write_voc

from vggnet import VGGError, datasets, images

OBJECTS = {"a.jpg": [("dog", (1, 2, 41, 32)), ("no", (5, 5, 15, 15))], "b.png": [("no", (0, 0, 50, 40))]}
YOLO = {"a": "1 0.42 0.425 0.8 0.75\r\n\r\n0 0.2 0.25 0.2 0.25\r\n", "b": "0 0.5 0.5 1 1"}
CVAT = """<annotations><version>1.1</version>
<image id="0" name="a.jpg" width="50" height="40">
  <polygon label="dog" points="1,10;20,2;41,32"/><ellipse label="no" cx="10" cy="10" rx="5" ry="5"/></image>
<image id="1" name="b.png" width="50" height="40"><box label="no" xtl="0" ytl="0" xbr="50" ybr="40"/></image>
</annotations>"""
REGIONS = [
    ("a.jpg", {"name": "polygon", "all_points_x": [1, 20, 41], "all_points_y": [10, 2, 32]}, {"kind": "dog"}),
    ("a.jpg", {"name": "circle", "cx": 10, "cy": 10, "r": 5}, {"kind": {"no": True}}),
    ("b.png", {"name": "rect", "x": 0, "y": 0, "width": 50, "height": 40}, {"kind": "no"}),
]


def labelme(image, *shapes):
    listed = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    fields = {"shapes": listed, "imagePath": image, "imageData": "A" * 200_000, "imageHeight": 40, "imageWidth": 50}
    return json.dumps(fields)


def via_images(**attributes):
    listed = {name: {"filename": name, "regions": []} for name in OBJECTS}
    for name, shape, own in REGIONS:
        listed[name]["regions"].append({"shape_attributes": shape, "region_attributes": own | attributes})
    return listed


def via_table():
    text = io.StringIO()
    rows = [(name, json.dumps(shape), json.dumps(attributes)) for name, shape, attributes in REGIONS]
    csv.writer(text).writerows([("filename", "region_shape_attributes", "region_attributes"), *rows])
    return text.getvalue()


def mit_labelme(name):
    corners = "<pt><x>{}</x><y>{}</y></pt><pt><x>{}</x><y>{}</y></pt>"
    objects = [f"<name>{label}</name><polygon>{corners.format(*box)}</polygon>" for label, box in OBJECTS[name]]
    objects.append("<name>cat</name><deleted>1</deleted>")
    return f"<annotation><object>{'</object><object>'.join(objects)}</object></annotation>"


def yolo_files(folder, **others):
    return {f"{folder}/{stem}.txt": text for stem, text in (YOLO | others).items()}


def write(folder, files, photos="images"):
    for name in OBJECTS:
        write_noise(folder / photos / name)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="")


def objects_in(dataset):
    return {path.name: list(zip(one.labels, one.boxes, strict=True)) for path, one in dataset.annotations.items()}


LAYOUTS = {
    "data.yaml": {"data.yaml": "train: images\nval: images\nnames:\n  0: no\n  1: dog\n", **yolo_files("labels")},
    "images/classes.txt": {"images/classes.txt": "\ufeffno\r\ndog\r\n", **yolo_files("images")},
    "obj.data": {"obj.data": "names = data/obj.names", "obj.names": "no\ndog", **yolo_files("images")},
    "outlines.yml": {
        "outlines.yml": "names: [no, dog]",
        **yolo_files("labels", a="1 0.02 0.25 0.4 0.05 0.82 0.8\n0 0,2 0,25 0,2 0,25 0.9"),
    },
    "pose.yaml": {
        "pose.yaml": "kpt_shape: [1, 2]\nnames: [no, dog]",
        **yolo_files("labels", b="0 .5 .5 1.0 1.0 0.1 0.1"),
    },
    "annotations.xml": {"annotations.xml": CVAT},
    "json": {
        "json/a.json": labelme(
            "..\\images\\a.jpg", ("dog", "rectangle", [[41, 32], [1, 2]]), ("no", "circle", [[10, 10], [13, 14]])
        ),
        "json/b.json": labelme("renamed.png", ("no", "polygon", [[0, 0], [50, 9], [9, 40]])),
    },
    "xml": {"xml/a.xml": mit_labelme("a.jpg"), "xml/b.xml": mit_labelme("b.png")},
    "via.json": {"via.json": json.dumps(via_images())},
    "project.json": {"project.json": json.dumps({"_via_settings": {}, "_via_img_metadata": via_images()})},
    "via.csv": {"via.csv": via_table()},
}


@pytest.mark.parametrize("source", LAYOUTS)
def test_every_format_gives_the_same_boxes_whether_it_is_named_or_found(tmp_path, source):
    write(tmp_path, LAYOUTS[source])
    assert datasets.has_boxes(tmp_path)
    for folder, labels in (tmp_path, tmp_path), (tmp_path / "images", tmp_path / source):
        dataset = datasets.from_labels(folder, labels)
        assert objects_in(dataset) == OBJECTS
        assert not (dataset.faulty or dataset.absent or dataset.is_split)
    present = datasets.from_labels(tmp_path, tmp_path, task="multi-label").examples
    assert [label for _, label in present] == ["dog|no", "no"]


def test_labelmes_voc_export_has_drawings_that_are_not_photos(tmp_path):
    for name, objects in OBJECTS.items():
        for folder in "JPEGImages", "AnnotationsVisualization", "SegmentationClass":
            write_noise(tmp_path / folder / name)
        write_voc(tmp_path / f"Annotations/{name[0]}.xml", objects, (50, 40), name)
    dataset = datasets.from_labels(tmp_path, tmp_path)
    assert objects_in(dataset) == OBJECTS and not dataset.unlabelled
    assert {path.parent.name for path in dataset.annotations} == {"JPEGImages"}


@pytest.mark.parametrize(
    ("image", "settings"),
    [
        ("images/{}/0.png", "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest: /gone/images"),
        ("{}/images/0.png", "train: ../train/images\nval: ../val/images"),
        ("images/{}x/0.png", "train: [/content/pets/images/trainx]\nval: C:\\pets\\images\\valx"),
        ("images/{}x.png", "train: first.txt\nval: second.txt"),
    ],
)
def test_yolos_splits_keep_their_own_boxes(tmp_path, image, settings):
    (tmp_path / "data.yaml").write_text(f"{settings}\nnames: [cat, dog]")
    for number, (split, listing) in enumerate({"train": "first.txt", "val": "second.txt"}.items()):
        write_noise(tmp_path / image.format(split))
        (tmp_path / listing).write_text(f"./{image.format(split)}\n")
        file = (tmp_path / image.format(split).replace("images", "labels")).with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{number} 0.5 0.5 0.2 0.2")
    dataset = datasets.from_labels(tmp_path, tmp_path)
    assert {dataset.splits[path]: label for path, label in dataset.examples} == {"train": "cat", "val": "dog"}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_yolos_fractions_are_of_the_upright_image(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.zeros((40, 50, 3), np.uint8)).save(path := tmp_path / f"a{suffix}", exif=exif)
    (tmp_path / "a.txt").write_text("3 0.5 0.5 1 1")
    dataset = datasets.from_labels(tmp_path, tmp_path)
    assert objects_in(dataset) == {path.name: [("3", (0, 0, *images.read(path).size))]}
    assert "numbered" in dataset.notes[0]


def test_an_empty_yolo_file_means_no_labels_and_a_missing_one_nothing(tmp_path):
    write(tmp_path, {"classes.txt": "no\ndog", **yolo_files("labels", b="")})
    write_noise(tmp_path / "images/c.jpg")
    dataset = datasets.from_labels(tmp_path, tmp_path, task="multi-label")
    assert [label for _, label in dataset.examples] == ["dog|no", ""]
    assert [path.name for path in dataset.unlabelled] == ["c.jpg"]


@pytest.mark.parametrize(
    ("source", "files", "cause"),
    [
        ("data.yaml", {"labels/a.txt": "2 0.5 0.5 0.1 0.1"}, "line 1 has the class 2"),
        ("data.yaml", {"labels/a.txt": "0 0.5 0.5 0.1 0.1\n1 0.5 0.5"}, "line 2 is not"),
        ("data.yaml", {"labels/a.txt": "0 10 10 30 30"}, "not fractions"),
        ("data.yaml", {"images/a.jpg": "cut short"}, "a.jpg cannot be read"),
        ("annotations.xml", {"annotations.xml": CVAT.replace("<ellipse", "<mask")}, "shape is mask"),
        ("annotations.xml", {"annotations.xml": CVAT.replace('rx="5"', 'rx="5" rotation="30"')}, "rotated"),
        ("json", {"json/a.json": labelme("a.jpg", ("dog", "rectangle", [[1], [2]]))}, "a coordinate"),
        ("json", {"json/a.json": labelme("a.jpg")[:-1]}, "LabelMe"),
    ],
)
def test_a_fault_is_named_and_costs_only_its_image(tmp_path, source, files, cause):
    write(tmp_path, LAYOUTS[source] | files)
    dataset = datasets.from_labels(tmp_path, tmp_path)
    assert cause in dataset.faulty[0][1] and list(objects_in(dataset)) == ["b.png"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (LAYOUTS["data.yaml"] | {"obj.names": "dog\nno"}, "name the classes differently"),
        (LAYOUTS["data.yaml"] | {"data.yaml": "names: [no, dog"}, "does not list the classes"),
        ({"x.xml": '<annotations><track id="0"/></annotations>'}, "CVAT for images"),
        ({"x.xml": f'<!DOCTYPE a [<!ENTITY e "cat">]>{CVAT}'}, "CVAT.*entities"),
        ({"x.json": '{"project": {"vid_list": []}}'}, "VIA 3"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, files, cause):
    write(tmp_path, files)
    with pytest.raises(VGGError, match=cause):
        datasets.from_labels(tmp_path, tmp_path)


def test_vias_attribute_of_labels_is_chosen_by_name(tmp_path):
    write(tmp_path, {"via.json": json.dumps(via_images(quality="good"))})
    with pytest.raises(VGGError, match=r"--label-column.*kind, quality"):
        datasets.from_labels(tmp_path, tmp_path)
    assert objects_in(datasets.from_labels(tmp_path, tmp_path, label_column="kind")) == OBJECTS
