"""Tables of several labels, of numbers and of groups."""

import json

import pytest
from support import write_voc

from vggnet import VGGError, datasets

TAGS = {"a.jpg": {"cat", "dog"}, "b.jpg": {"dog"}, "c.jpg": set()}


@pytest.fixture
def read(tmp_path):
    for name in TAGS:
        (tmp_path / name).touch()

    def read(text, task=None, **columns):
        (tmp_path / "labels.csv").write_text(text)
        return datasets.from_labels(tmp_path, tmp_path / "labels.csv", task=task, **columns)

    return read


def tags_of(dataset):
    return {path.name: set(present) for path, present in dataset.targets.items()}


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\na.jpg,cat|dog\nb.jpg,dog\nc.jpg,\n",
        "file,animals\na.jpg,cat; dog\nb.jpg,dog\nc.jpg,none\n",
        'file,labels,note\na.jpg,"cat, dog",x\nb.jpg,dog,\nc.jpg,,y\n',
        "file,labels\na.jpg,cat,dog\nb.jpg,dog\nc.jpg\n",
        "a.jpg,cat,dog\nb.jpg,dog\nc.jpg\n",
        "image_name,tags\na,cat dog\nb,dog\nc,\n",
        "file;labels\na.jpg;cat + dog\nb.jpg;dog\nc.jpg;\n",
        ",file,labels\n0,a.jpg,\"['cat', 'dog']\"\n1,b.jpg,['dog']\n2,c.jpg,[]\n",
        "file\tlabels\na.jpg\t['cat' 'dog']\nb.jpg\t[\"dog\"]\nc.jpg\t[]\n",
        "file,label\na.jpg,cat\nb.jpg,dog\na.jpg,Dog\na.jpg,dog\nc.jpg,\n",
        "ImageID,LabelName,Confidence\na,cat,1\na,dog,1\nb,dog,1\nb,cat,0\nc,dog,0\n",
        "file,label 1,label 2,camera\na.jpg,cat,dog,x1\nb.jpg,dog,NA,x2\nc.jpg,,,x1\n",
        "filename, cat, dog\na.jpg, 1, 1\nb.jpg, 0, 1\nc.jpg, 0, 0\n",
        "Pets,2024\n\n,file,age,cat,dog\n0,a.jpg,3,True,True\n1,b.jpg,7,False,True\n2,c.jpg,1,False,False\n",
        ",cat,dog\na.jpg,1.0,1.0\nb.jpg,0.0,1.0\nc.jpg,0.0,0.0\nTotal,1,2\n",
        "file,cat,dog\na.jpg,1.00e+00,1.00e+00\nb.jpg,0.00e+00,1.00e+00\nc.jpg,0.00e+00,0.00e+00\n",
        "file;cat;dog\na.jpg;x;x\nb.jpg;;X\nc.jpg;;\n",
        "file,cat,dog\ngone,1,1\na,1,1\nb,-1,1\nc,-1,-1\n",
        "file,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,9,9\na.jpg,dog,1,1,5,5\nb.jpg,dog,1,1,9,9\nc.jpg,,,,,\n",
    ],
)
def test_several_labels_as_people_write_them(read, text):
    dataset = read(text, "multi-label")
    assert tags_of(dataset) == TAGS
    assert dataset.target_names == ["cat", "dog"]
    assert [label for _, label in dataset.examples] == ["cat|dog", "dog", ""]


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\na.jpg,sea lion|lion\nb.jpg,lion\n",
        "file,labels\na.jpg,sea lion\na.jpg,lion\nb.jpg,lion\nc.jpg,N/A\n",
        "file,sea lion,lion\na.jpg,1,1\nb.jpg,0,1\nc.jpg,,0\n",
        "file,sea lion,lion,Unlabeled\na.jpg,1,1,0\nb.jpg,0,1,0\nc.jpg,0,0,1\n",
    ],
)
def test_a_tag_keeps_its_spaces_and_an_unknown_row_is_no_negative(read, text):
    dataset = read(text, "multi-label")
    assert tags_of(dataset) == {"a.jpg": {"sea lion", "lion"}, "b.jpg": {"lion"}}
    assert sorted(dataset.target_names) == ["lion", "sea lion"]
    assert [path.name for path in dataset.unlabelled] == ["c.jpg"]


def test_flags_of_splits_are_not_labels_but_a_train_may_be(read):
    dataset = read("file,train,bus,is_valid\na.jpg,1,1,0\nb.jpg,0,1,0\nc.jpg,0,0,1\n", "multi-label")
    assert dataset.target_names == ["train", "bus"]
    assert [path.name for path, _ in dataset.of_split("val")] == ["c.jpg"]
    dataset = read(
        "file,train,bus,Unlabeled\na.jpg,1,1,0\nb.jpg,0,0,0\nc.jpg,0,0,1\n", "multi-label", label_column="bus"
    )
    assert tags_of(dataset) == {"a.jpg": {"bus"}, "b.jpg": set()} and not dataset.splits


def test_roboflows_folders(tmp_path):
    for split, row in {"train": "1, 1", "valid": "0, 1", "test": "0, 0"}.items():
        (tmp_path / split).mkdir()
        (tmp_path / split / "0.jpg").touch()
        (tmp_path / split / "_classes.csv").write_text(f"filename, 1, 0\n0.jpg, {row}\n")
    dataset = datasets.from_labels(tmp_path, tmp_path, task="multi-label")
    assert {dataset.splits[path]: label for path, label in dataset.examples} == {"train": "1|0", "val": "0", "test": ""}
    assert tags_of(datasets.from_labels(tmp_path / "valid", tmp_path, task="multi-label")) == {"0.jpg": {"0"}}


def test_files_of_boxes_give_the_labels_present(read, tmp_path):
    coco = {
        "images": [{"id": name, "file_name": name} for name in TAGS],
        "categories": [{"id": name, "name": name} for name in ("cat", "dog")],
        "annotations": [
            {"image_id": name, "category_id": tag, "bbox": [1, 1, 9, 9], "iscrowd": tag == "cat"}
            for name, tags in TAGS.items()
            for tag in tags
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    assert tags_of(datasets.from_labels(tmp_path, tmp_path, task="multi-label")) == TAGS
    for name, tags in TAGS.items():
        write_voc(tmp_path / "xml" / f"{name[0]}.xml", [(tag, (1, 1, 9, 9)) for tag in tags])
    assert tags_of(datasets.from_labels(tmp_path, tmp_path / "xml", task="multi-label")) == TAGS
    with pytest.raises(VGGError, match="give a table"):
        datasets.from_labels(tmp_path, tmp_path / "coco.json", task="regress")


def test_one_flag_in_each_row_gives_classes(read):
    assert [label for _, label in read("file,cat,dog\na.jpg,1,0\nb.jpg,0,1\nc.jpg,0,0\n").examples] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,mass\na.jpg,1024.5\nb.jpg,-7e-1\nc.jpg,NA\n", [1024.5, -0.7]),
        ("file;mass\na.jpg;1.024,5\nb.jpg;2.000\nc.jpg;\n", [1024.5, 2000]),
        ('file,mass\na.jpg,"1,024"\nb.jpg,0.5\n', [1024, 0.5]),
        ('file,mass\na.jpg,"1,024"\nb.jpg,"1,000,000"\n', [1024, 1e6]),
        ("file,mass\na.jpg,1.024\nb.jpg,2.500\n", [1.024, 2.5]),
        ("file;mass\na.jpg;1,024\nb.jpg;\N{MINUS SIGN}2,500\n", [1.024, -2.5]),
        ("file;mass\na.jpg;1\N{NO-BREAK SPACE}024,5 g\nb.jpg;,5g\n", [1024.5, 0.5]),
        ("Weights\n\n,file,note,mass,split\n0,a.jpg,wet,3,train\n1,b.jpg,,4,test\nTotal,,,7,\n", [3, 4]),
    ],
)
def test_numbers_as_people_write_them(read, text, expected):
    dataset = read(text, "regress")
    assert list(dataset.targets.values()) == [{"mass": value} for value in expected]
    assert dataset.target_names == ["mass"] and [path.name for path in dataset.unlabelled] == ["c.jpg"]


def test_columns_are_chosen_by_name(read):
    text = 'file,label,"Mass, g",age,patient,wet\na.jpg,cat,3.5,1,P1,1\nb.jpg,dog,4,2,p1,0\nc.jpg,cat,5,,P2,1\n'
    assert read(text, "regress", label_column="Mass, g").target_names == ["Mass, g"]
    assert list(read(text, "regress", label_column="age, mass_g").targets.values()) == [
        {"age": 1, "Mass, g": 3.5},
        {"age": 2, "Mass, g": 4},
    ]
    assert tags_of(read(text, "multi-label", label_column="wet")) == {
        "a.jpg": {"wet"},
        "b.jpg": set(),
        "c.jpg": {"wet"},
    }
    dataset = read(text, label_column="wet", group_column="Patient")
    assert [label for _, label in dataset.examples] == ["1", "0", "1"]
    assert list(dataset.groups.values()) == ["p1", "p1", "P2"]


def test_a_named_column_of_counts_is_not_taken_for_numbered_images(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.png").touch()
    (tmp_path / "counts.csv").write_text("id,cells\n0,1\n1,2\n2,0\n")
    dataset = datasets.from_labels(tmp_path, tmp_path, task="regress", label_column="cells")
    assert [label for _, label in dataset.examples] == ["1", "2", "0"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("file,cat,dog\na.jpg,1,1\n", {}, "line 2.*both 'cat' and 'dog'.*--task multi-label"),
        ("file,label\na.jpg,cat\na.jpg,dog\n", {}, "line 3.*--task multi-label"),
        ("file,kind,mood\na.jpg,cat,sad\n", {}, "'kind', 'mood'.*--label-column"),
        ("file,kind\na.jpg,cat\n", {"label_column": "sort"}, "no column 'sort'.*'kind'"),
        ("file,label,who\na.jpg,cat,1\nb.jpg,cat,\n", {"group_column": "who"}, "line 3: b.jpg has no group"),
        ("file,label,who\na.jpg,cat,1\na.jpg,cat,2\n", {"group_column": "who"}, "two groups"),
        ("file,labels\na.jpg,polar bear\nb.jpg,brown bear\n", {"task": "multi-label"}, "one tag or several"),
        ('file,labels\na.jpg,"[0, 1, 0]"\n', {"task": "multi-label"}, "its own column"),
        ("file,labels,who\na.jpg,cat,dog,1\n", {"task": "multi-label"}, "line 2: there are more cells"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,-1,1\n", {"task": "multi-label"}, "line 3: '-1' in the column 'cat'"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,maybe,1\nc.jpg,0,1\n", {"task": "multi-label"}, "line 3: 'maybe'"),
        ("file,findings,checked\na.jpg,cat|dog,1\n", {"task": "multi-label"}, "'findings', 'checked'"),
        ("file,category,cat,dog\na.jpg,indoor,1,0\n", {"task": "multi-label"}, "'category', 'cat', 'dog'"),
        ("file,mass,age\na.jpg,1,2\n", {"task": "regress"}, "'mass', 'age'.*--label-column"),
        ("file,mass\na.jpg,57,3\nb.jpg,57\n", {"task": "regress"}, "line 2: there are more cells"),
        ("file,mass\na.jpg,5\nb.jpg,<5\n", {"task": "regress"}, "line 3: '<5' is not a number"),
        ("file,mass\na.jpg,1.2.2024\n", {"task": "regress"}, "not a number"),
        ("file,mass\na.jpg,5 kg\nb.jpg,900 g\n", {"task": "regress"}, "line 3.*unit"),
        ("file;mass\na.jpg;950\nb.jpg;1,200\n", {"task": "regress"}, "line 3: 1,200 may be a fraction"),
        ("file;mass\na.jpg;1.200\n", {"task": "regress"}, "1.200 may be a fraction"),
        ("file,mass\na.jpg,5\na.jpg,6\n", {"task": "regress"}, "line 3.*other numbers"),
    ],
)
def test_a_doubtful_table_names_the_cause(read, text, options, cause):
    with pytest.raises(VGGError, match=cause):
        read(text, **options)
