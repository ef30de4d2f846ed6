"""Multi-label and regression models, and decision thresholds, through classify, evaluate and locate."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from support import random_net, rescaled, write_noise, write_voc
from torchvision.transforms.functional import center_crop

import vggnet
from vggnet.weights import Task

NAMES = ["ant", "=bee", "cat"]
COUNT = 12


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    return [write_noise(folder / f"{i:02}.png", i, rng.uniform(0, 255, 3)) for i in range(COUNT)]


@pytest.fixture
def make(paths, tmp_path):
    """Saves a model whose scores spread about zero, and gives its file and its (images, labels) scores."""

    def make(task, labels=NAMES, **thresholds):
        x = torch.stack([center_crop(rescaled(path, 36), 32) for path in paths])
        net = random_net(width=1 / 8, size=32, labels=labels)
        net.fc8.weight /= net(x).std()
        net.fc8.bias -= net(x).mean(0)
        net.task = Task(task, tuple(thresholds.items()))
        vggnet.save(net, file := tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors")
        return file, net(x).double()

    return make


def write_table(path, header, paths, rows):
    lines = (",".join(map(str, [image.name, *row])) for image, row in zip(paths, rows, strict=True))
    path.write_text("\n".join([f"file,{header}", *lines]))
    return path


def read_table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("task", "thresholds", "probabilities", "expected"),
    [
        ("classify", None, [0.4, 0.4, 0.2], "a"),
        ("classify", ["c=0.2"], [0.5, 0.3, 0.2], "c"),
        ("classify", ["A=90%"], [0.8, 0.05, 0.15], "c"),
        ("classify", {"b": 0.1, "c": 0.2}, [0.5, 0.2, 0.3], "c"),
        ("classify", {"b": 0.1, "c": 0.6}, [0.3, 0.2, 0.5], "b"),
        ("classify", ["c=0.2", "c=none"], [0.5, 0.3, 0.2], "a"),
        ("multi-label", None, [0.5, 0.49, 0.9], "ac"),
        ("multi-label", ["0.3", "c=0.95"], [0.2, 0.3, 0.9], "b"),
        ("multi-label", 0.95, [0.2, 0.3, 0.9], ""),
    ],
)
def test_what_thresholds_decide(task, thresholds, probabilities, expected):
    decided = Task(task).with_thresholds(thresholds, "abc").decide(np.array([probabilities] * 2), "abc")
    assert decided.tolist() == [[label in expected for label in "abc"]] * 2


@pytest.mark.parametrize(
    ("task", "thresholds", "cause"),
    [
        *(("classify", [text], "between 0 and 1") for text in ("ant=0", "ant=30", "ant=nan", "ant=0,3", "ant", "ant=")),
        ("classify", ["ants=0.3"], "did you mean 'ant'"),
        ("classify", ["0.3"], "say which class"),
        ("classify", ["ant=0.3", "bee=0.7"], "leave one class without"),
        ("regress", ["ant=0.3"], "takes no threshold"),
    ],
)
def test_wrong_thresholds_are_refused(task, thresholds, cause):
    with pytest.raises(vggnet.VGGError, match=cause):
        Task(task).with_thresholds(thresholds, ["ant", "bee"])


def test_a_stored_threshold_decides_and_may_be_overridden(make, paths, tmp_path, command):
    model, scores = make("classify", ["ant", "bee"], bee=0.45)
    bee = scores.softmax(1)[:, 1].numpy()
    table = write_table(tmp_path / "t.csv", "label", paths, [["bee"]] * COUNT)
    limits = {None: 0.45, "bee=none": 0.5, f"bee={np.sort(bee)[1:3].mean()}": np.sort(bee)[2]}
    for option, limit in limits.items():
        firsts = [top[0] for top in vggnet.Classifier(model, thresholds=option)(paths)]
        assert [first.label == "bee" for first in firsts] == (bee >= limit).tolist()
        result = vggnet.evaluate(paths[0].parent, model, labels=table, thresholds=option)
        assert result.accuracy == np.mean(bee >= limit) == pytest.approx(1 - result.top1_error)
    out = command("classify", paths[0], "--model", model, "--threshold", "bee=1e-6")[1]
    assert out.splitlines()[1].split() == [f"{bee[0]:.1%}", "bee", "(threshold", "0.0001%)"]


@pytest.mark.parametrize("labels", [NAMES, NAMES[:1]])
def test_classifying_with_several_labels(make, paths, command, labels):
    model, scores = make("multi-label", labels)
    expected = scores.sigmoid().numpy()
    status, out, _ = command("classify", *paths, "--model", model, "--top", 1, "--json", "--csv", "rows.csv")
    assert status == 0
    for entry, row, probabilities in zip(json.loads(out), read_table("rows.csv"), expected, strict=True):
        present = [label for label, probability in zip(labels, probabilities, strict=True) if probability >= 0.5]
        assert {tag["label"] for tag in entry["predictions"] if tag["present"]} == set(present)
        assert len(entry["predictions"]) == max(1, len(present))
        assert row["predicted_labels"].lstrip("'") == "|".join(present) and row["predicted_labels"][:1] != "="
        assert [float(row[f"probability_{label}"]) for label in labels] == pytest.approx(probabilities, abs=1e-4)
    (best,) = vggnet.Locator(model, protocol="center")(paths[0], top=1)
    assert best.probability == pytest.approx(expected[0].max(), abs=1e-4)


@pytest.mark.parametrize("labels", [NAMES, NAMES[:1]])
def test_classifying_with_numbers(make, paths, command, labels):
    model, scores = make("regress", labels)
    values = [[estimate.value for estimate in image] for image in vggnet.Classifier([model, model])(paths, top=1)]
    np.testing.assert_allclose(values, scores, atol=1e-4)
    status, out, _ = command("classify", "missing.png", paths[0], "--model", model, "--results", "rows.csv")
    missing, row = read_table("rows.csv")
    assert status == 1 and missing["error"] and not missing["predicted_ant"]
    assert float(row["predicted_ant"]) == pytest.approx(values[0][0], abs=1e-5)
    assert out.split()[1] == "ant" and float(out.split()[2]) == pytest.approx(values[0][0], abs=1e-3)
    assert "--overwrite" in command("classify", paths[0], "--model", model, "--results", "rows.csv")[2]
    assert "predicts numbers" in command("locate", paths[0], "--model", model)[2]


def test_classes_as_csv(make, paths, command):
    model, scores = make("classify")
    assert command("classify", *paths, "--model", model, "--top", 2, "--results", "rows.csv")[0] == 0
    rows = read_table("rows.csv")
    assert list(rows[0])[-3:] == ["index2", "label2", "probability2"]
    assert [row["label1"] for row in rows] == [["ant", "'=bee", "cat"][index] for index in scores.argmax(1)]


def test_a_threshold_follows_its_renamed_class(make):
    net = vggnet.load(make("classify", cat=0.2)[0], labels=["cat", "dog", "eel"])
    assert net.task.thresholds == (("eel", 0.2),)


def test_ensembles_must_agree(make):
    with pytest.raises(vggnet.VGGError, match=r"is classify and .* is multi-label"):
        vggnet.Classifier([make("classify")[0], make("multi-label")[0]])
    models = [make("classify", ant=0.2)[0], make("classify")[0]]
    with pytest.raises(vggnet.VGGError, match="differ in their threshold for 'ant'"):
        vggnet.Classifier(models)
    assert vggnet.Classifier(models, thresholds={"ant": 0.3}).task.thresholds == (("ant", 0.3),)


def test_several_labels_from_tags_flags_or_boxes(make, paths, tmp_path):
    model, scores = make("multi-label")
    folder, truth = paths[0].parent, np.random.default_rng(0).random((COUNT, 3)) < 0.5
    present = [np.array(NAMES)[row].tolist() for row in truth]
    tags = write_table(tmp_path / "tags.csv", "tags", paths, [["|".join(row)] for row in present])
    flags = write_table(tmp_path / "flags.csv", "cat,=bee,ant,other", paths, [[*row[::-1] * 1, 1] for row in truth])
    for path, row in zip(paths, present, strict=True):
        write_voc(tmp_path / "boxes" / f"{path.stem}.xml", [(label, (0, 0, 9, 9)) for label in row])
    first, *others = (vggnet.evaluate(folder, model, labels=source) for source in (tags, flags, tmp_path / "boxes"))
    assert others == [first] * 2
    assert first.mean_average_precision == pytest.approx(metrics.average_precision_score(truth, scores))
    first.save_results(tmp_path / "rows.csv")
    right = [row["right"] == "1" for row in read_table(tmp_path / "rows.csv")]
    assert right == ((scores.numpy() >= 0) == truth).all(1).tolist()
    with pytest.raises(vggnet.VGGError, match="no top-1 error"):
        first.interval(1)


def test_a_multi_label_model_on_class_folders(make, tmp_path):
    for name in ("ant/1.png", "cat/2.png"):
        write_noise(tmp_path / "folders" / name)
    result = vggnet.evaluate(tmp_path / "folders", make("multi-label")[0])
    assert [row.images for row in result.per_class] == [1, 0, 1]


def test_numbers_are_matched_by_heading(make, paths, tmp_path, command):
    model, scores = make("regress", ["age"])
    truth = np.random.default_rng(0).normal(size=(COUNT, 2))
    table = write_table(tmp_path / "t.csv", "weight,age", paths, truth)
    arguments = "evaluate", paths[0].parent, "--model", model, "--labels", table
    for options, column in ((), 1), (("--label-column", "weight"), 0):
        data = json.loads(command(*arguments, *options, "--json")[1])
        assert data["r2"] == pytest.approx(metrics.r2_score(truth[:, column], scores), abs=1e-4)
        assert data["mean_absolute_error"] == pytest.approx(abs(truth[:, column] - scores[:, 0].numpy()).mean(), 1e-4)
    assert "no confusion matrix" in command(*arguments, "--confusion", "confusion.png")[2]
    assert command(*arguments, "--report", "out/report", "--results", "out/report/rows.csv")[0] == 0
    assert Path("out/report/mistakes.png").exists()
    assert [float(row["true_age"]) for row in read_table("out/report/rows.csv")] == pytest.approx(truth[:, 1])
    assert "--overwrite" in command(*arguments, "--report", "out/report")[2]
    assert "is a file" in command(*arguments, "--report", table)[2]
    write_table(table, "weight", paths, truth[:, :1])
    assert "the model predicts age: choose its column" in command(*arguments)[2]


@pytest.mark.parametrize("task", ["multi-label", "regress"])
def test_a_resumed_run_equals_a_whole_one(make, paths, tmp_path, task):
    def interrupt(items, total):
        yield from (next(items) for _ in range(5))
        raise KeyboardInterrupt

    table = write_table(tmp_path / "t.csv", ",".join(NAMES), paths, np.arange(3 * COUNT).reshape(-1, 3) % 2)
    arguments = paths[0].parent, make(task)[0]
    whole = vggnet.evaluate(*arguments, labels=table)
    with pytest.raises(KeyboardInterrupt):
        vggnet.evaluate(*arguments, labels=table, progress=interrupt)
    other = vggnet.evaluate(paths[0].parent, make("regress" if task != "regress" else "multi-label")[0], labels=table)
    resumed = vggnet.evaluate(*arguments, labels=table)
    assert (resumed, resumed.resumed, other.resumed) == (whole, 5, 0)
    assert len(repr(whole)) < 80 and "<table" in whole._repr_html_()
