"""Tables of labels, and how labels are matched to a model's classes."""

import pytest

from vggnet import VGGError, datasets
from vggnet.weights import Label
from vggnet.weights.model import imagenet_labels


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos/more").mkdir(parents=True)
    for name in ("1.JPEG", "b é.png", "more/c.v2.jpg", "notes.txt"):
        (tmp_path / "photos" / name).touch()
    return tmp_path / "photos"


def read_table(folder, text):
    table = folder.parent / "labels.csv"
    table.write_bytes(text if isinstance(text, bytes) else text.encode())
    return datasets.from_labels(folder, table)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n1.JPEG,tench\nb é.png,tabby\nc.v2.jpg,tench\n",
        "1.JPEG,tench\nb é.png,tabby\nmore/c.v2.jpg,tench",
        "\ufeffFile Name; Label \r\n\r\n1.jpeg; tench \r\n;\r\nB E\u0301.PNG;tabby\r\nmore\\c.v2.jpg;tench\r\n",
        'My labels, v2\n\nnotes\tCLASS\timage\n"a, b"\ttench\t1\n\ttabby\tb é\n\ttench\tc.v2\n',
        "photo|species|\n/old/1.JPEG|tench|\n./b é.png|tabby|\nC:\\old\\more\\c.v2.jpg|tench|\n",
        ",file,label\n0,1.JPEG,tench\n1,b é.png,tabby\n2,c.v2.jpg,tench\n3,c.v2.jpg,tench\n",
        "ImageId,PredictionString\n1,tench 1 2 3 4 \nb é,tabby 1 2 3 4 tabby 5 6 7 8\nc.v2,tench 0 0 9 9\n",
    ],
)
def test_tables_as_people_save_them(folder, text):
    examples, unlabelled, absent, *_ = read_table(folder, text)
    assert [(path.name, label) for path, label in examples] == [
        ("1.JPEG", "tench"),
        ("b é.png", "tabby"),
        ("c.v2.jpg", "tench"),
    ]
    assert (unlabelled, absent) == ([], [])


def test_what_a_table_and_its_folder_do_not_share_is_reported(folder):
    dataset = read_table(folder, "file,label\ngone.jpg,tench\n1.JPEG,tabby\nb é.png,\n")
    assert [label for _, label in dataset.examples] == ["tabby"]
    assert [path.name for path in dataset.unlabelled] == ["b é.png", "c.v2.jpg"]
    assert dataset.absent == ["gone.jpg"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\n1.JPEG,tench\n1.JPEG,tabby\n", "line 3.*'tabby', but 'tench' on line 2"),
        ("file,kind,mood\n1.JPEG,tench,sad\n", "heading 'label'"),
        ("file,label\nother.jpg,tench\n", "no column"),
        ("", "no column"),
        ("mask,image,label\nb é.png,1.JPEG,tench\n", "line 2: two columns name images"),
        ('file,label,note\n1.JPEG,tench,"5 inch\nb é.png,tabby,\n', "line 2: a quotation mark"),
        ("file,label\n1.JPEG,tench\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unclear_table_names_the_cause(folder, text, cause):
    with pytest.raises(VGGError, match=cause):
        read_table(folder, text)


def test_a_name_that_two_images_have_needs_its_path(folder):
    (folder / "1.png").touch()
    (folder / "more/1.png").touch()
    with pytest.raises(VGGError, match="line 1: 1 could be"):
        read_table(folder, "1,tench\n")
    examples = read_table(folder, "1.png,tench\nmore/1.png,tabby\n").examples
    assert examples == [(folder / "1.png", "tench"), (folder / "more/1.png", "tabby")]


def test_class_folders_and_splits(folder):
    assert datasets.from_folders(folder).examples == [(folder / "more/c.v2.jpg", "more")]
    (folder / "Valid").mkdir()
    assert datasets.splits(folder) == {}
    (folder / "Train").mkdir()
    assert datasets.splits(folder) == {"train": folder / "Train", "val": folder / "Valid"}


def test_imagenets_labels_by_id_name_or_synonym():
    expected = {
        "n01440764": 0,
        "N01443537": 1,
        "n02085620-Chihuahua": 151,
        "n02012849_crane": 134,
        "Great_White_Shark": 2,
        "man-eater": 2,
        "tench, Tinca tinca": 0,
        "missile": 657,
        "maillot tank suit": 639,
    }
    assert datasets.match_labels(expected, imagenet_labels()) == expected


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("crane", "'crane' is ambiguous.*n02012849.*n03126707"),
        ("Cardigan", "ambiguous"),
        ("goldfsh", "no class for the label 'goldfsh'.*'goldfish'"),
        ("65", "numberings differ"),
        ("kangaroo", "did you mean .wallaby."),
    ],
)
def test_an_unknown_or_ambiguous_label_is_named(label, cause):
    with pytest.raises(VGGError, match=cause):
        datasets.match_labels(["tench", label], imagenet_labels())


def test_a_users_classes_may_differ_only_in_case():
    assert datasets.match_labels(["a", "A", "b"], [Label("A"), Label("a"), Label("B")]) == {"a": 1, "A": 0, "b": 2}


def test_row_numbers_are_not_taken_for_names(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for name in ("0.png", "1.png"):
        (folder / name).touch()
    examples = read_table(folder, ",file,label\n0,1.png,tench\n1,0.png,tabby\n").examples
    assert [label for _, label in examples] == ["tabby", "tench"]
    with pytest.raises(VGGError, match="two columns name images"):
        read_table(folder, ",id,label\n0,1,tench\n1,0,tabby\n")


def test_rows_about_other_folders_label_nothing_here(tmp_path):
    folder = tmp_path / "val"
    for name in ("val/0.jpg", "val/image.jpg", "spare/0.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    dataset = read_table(folder, "image,labels\ntrain/0.jpg,tench\nspare/0.jpg,cock\nold/valid/0.jpg,tabby\n")
    assert dataset.examples == [(folder / "0.jpg", "tabby")]
    assert dataset.absent == ["train/0.jpg", "spare/0.jpg"]


def test_train_can_be_a_vehicle(tmp_path):
    for name in ("bus", "train"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.jpg").touch()
    assert datasets.splits(tmp_path) == {}


def test_whole_numbers_match_however_they_are_written():
    assert datasets.match_labels(["1.0", "-1.0", "02"], [Label("-1"), Label("1"), Label("2.0")]) == {
        "1.0": 1,
        "-1.0": 0,
        "02": 2,
    }
