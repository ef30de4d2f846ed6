import csv
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import recall_score, top_k_accuracy_score
from support import random_net, rescaled, write_noise
from torchvision.transforms.functional import center_crop

import vggnet
from vggnet.plots import confusion

NAMES = ["zebra", "=1+1", r"$\oops$", "ant", "bee", "cat", "dog", "eel"]
USED = NAMES[:4]


@pytest.fixture
def data(tmp_path):
    """40 images in four of a model's eight classes, and a model whose guesses vary."""
    rng, folder, model = np.random.default_rng(0), tmp_path / "photos", tmp_path / "model"
    truth = rng.integers(len(USED), size=40)
    paths = [write_noise(folder / USED[c] / f"{i}.png", i, rng.uniform(0, 255, 3)) for i, c in enumerate(truth)]
    x = torch.stack([center_crop(rescaled(path, 36), 32) for path in paths])
    net = random_net(width=1 / 8, size=32, labels=NAMES)
    net.fc8.bias -= net(x).mean(0)
    vggnet.save(net, model)
    return folder, model, truth, net(x).numpy()


def test_figures_against_scikit_learn_and_scipy(data):
    folder, model, truth, scores = data
    result = vggnet.evaluate(folder, model)
    assert result.images == 40
    for top, error in {1: result.top1_error, 5: result.top5_error}.items():
        assert 0 < error < 1
        assert error == pytest.approx(1 - top_k_accuracy_score(truth, scores, k=top, labels=range(8)))
        assert result.interval(top) == pytest.approx(binomtest(round(40 * error), 40).proportion_ci(method="wilson"))
    assert result.mean_class_recall == pytest.approx(
        recall_score(truth, scores.argmax(1), labels=range(4), average="macro")
    )
    with pytest.raises(vggnet.VGGError, match="from 1 to 5"):  # no more classes are kept
        result.interval(6)


def test_a_table_gives_what_the_folders_give(data, tmp_path):
    folder, model, *_ = data
    (tmp_path / "labels.csv").write_text("".join(f"{path.stem};{path.parent.name}\n" for path in folder.glob("*/*")))
    assert vggnet.evaluate(folder, model, labels=tmp_path / "labels.csv") == vggnet.evaluate(folder, model)


def test_val_is_scored_and_never_train(data, tmp_path):
    folder, model, *_ = data
    write_noise(tmp_path / "train/ant/1.png")
    with pytest.raises(vggnet.VGGError, match="may be splits or classes"):
        vggnet.evaluate(tmp_path, model)
    folder = folder.rename(tmp_path / ".hidden")
    with pytest.raises(vggnet.VGGError, match="no val or test"):
        vggnet.evaluate(tmp_path, model)
    folder.rename(tmp_path / "val")
    assert vggnet.evaluate(tmp_path, model).images == 40
    rows = (f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in tmp_path.glob("*/*/*.png"))
    (tmp_path / "labels.csv").write_text("".join(rows))
    assert vggnet.evaluate(tmp_path, model, labels=tmp_path / "labels.csv").images == 40


def test_labels_are_read_before_the_model_is_loaded(data):
    with pytest.raises(vggnet.VGGError, match=r"cannot read missing\.csv"):
        vggnet.evaluate(data[0], "no such model", labels="missing.csv")


def interrupt(folder, model, after=15):
    def progress(items, total):
        for count, item in enumerate(items):
            if count == after:
                raise KeyboardInterrupt
            yield item

    with pytest.raises(KeyboardInterrupt):
        vggnet.evaluate(folder, model, progress=progress)


def test_a_resumed_run_equals_a_whole_one(data, journals):
    folder, model, *_ = data
    whole = vggnet.evaluate(folder, model)
    interrupt(folder, model)
    (journal,) = journals.iterdir()
    journal.write_bytes(journal.read_bytes()[:-9])  # as when the power fails
    interrupt(folder, model, after=3)
    resumed = vggnet.evaluate(folder, model)
    assert (resumed, resumed.resumed) == (whole, 17)
    assert not list(journals.iterdir())


def test_a_damaged_line_is_not_believed(data, journals):
    folder, model, *_ = data
    interrupt(folder, model)
    (journal,) = journals.iterdir()
    journal.write_bytes(journal.read_bytes().replace(b'f8", "', b'f8", "1', 2) + b"\n" + b"[" * 100_000)
    resumed = vggnet.evaluate(folder, model)
    assert (resumed, resumed.resumed) == (vggnet.evaluate(folder, model), 13)


def test_nothing_stale_is_resumed(data):
    folder, model, *_ = data
    interrupt(folder, model)
    assert vggnet.evaluate(folder, model, scales=40).resumed == 0
    write_noise(min(folder.glob("*/*")), seed=99)
    assert vggnet.evaluate(folder, model).resumed == 14
    interrupt(folder, model)
    vggnet.save(random_net(width=1 / 8, size=32, labels=NAMES, seed=1), model)
    assert vggnet.evaluate(folder, model).resumed == 0


def test_a_small_run_leaves_a_large_ones_progress(data, tmp_path):
    folder, model, *_ = data
    interrupt(folder, model)
    (tmp_path / "one.csv").write_text(f"{min(folder.glob('*/*'))},ant")
    assert vggnet.evaluate(folder, model, labels=tmp_path / "one.csv").images == 1
    assert vggnet.evaluate(folder, model).resumed == 15


def test_it_finishes_where_progress_cannot_be_saved(data, journals):
    journals.touch()
    with pytest.warns(UserWarning, match="progress cannot be saved"):
        assert vggnet.evaluate(*data[:2]).images == 40


def test_a_plot_spells_out_what_its_font_lacks():
    (axes,) = confusion.plot({(0, 0): 1, (1, 1): 1}, ["é猫", "$犬\udcff$"], "title").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [r"é\u732b", r"$\u72ac\udcff$"]


def test_the_command(command, data, tmp_path):
    folder, model, truth, scores = data
    (folder / "ant/broken.jpg").write_bytes(b"oops")
    (folder / "ant/notes.txt").touch()
    outputs = ["--results", tmp_path / "rows.csv", "--confusion", tmp_path / "confusion.png"]
    status, out, err = command("evaluate", folder, "--model", model, "--json", *outputs)
    summary = json.loads(out)
    assert (status, summary["images"]) == (1, 40)
    assert summary["top1_error"] == np.mean(scores.argmax(1) != truth)
    assert summary["models"] == [{"model": str(model), "protocol": "center", "scales": [36], "mirror": False}]
    assert "broken.jpg" in err
    assert "broken.jpg" in summary["unreadable"][0]["path"]

    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["path"].rpartition("/")[2]: row for row in csv.DictReader(file)}
    assert [int(rows[f"{i}.png"]["index1"]) for i in range(40)] == scores.argmax(1).tolist()
    assert re.search("not an image", rows["broken.jpg"]["error"])
    assert not any(cell.startswith("=") for row in rows.values() for cell in row.values())
    assert Image.open(tmp_path / "confusion.png").width > 400

    status, out, err = command("evaluate", folder, "--model", model, *outputs)
    assert (status, out) == (2, "")
    assert "--overwrite" in err
    assert (
        "dense, shorter side 36 pixels, mirrored"
        in command("evaluate", folder, "--model", model, "--protocol", "dense")[1]
    )


def test_progress_outlives_a_failure_to_save(data, command, monkeypatch, journals):
    def fail(*_):
        raise vggnet.VGGError("the disk is full")

    arguments = "evaluate", data[0], "--model", data[1], "--results", "rows.csv", "--overwrite"
    with monkeypatch.context() as patch:
        patch.setattr("vggnet.tasks.evaluate.evaluation.Evaluation.plot_confusion", fail)
        assert command(*arguments, "--confusion", "confusion.png")[0] == 2
    status, out, _ = command(*arguments)
    assert status == 0 and "40 taken from an interrupted run" in out
    assert not list(journals.iterdir())


def test_every_image_is_scored_or_named(data, command):
    folder, model, *_ = data
    whole = vggnet.evaluate(folder, model).top1_error
    for count, path in enumerate(sorted(folder.glob("*/*"))):
        path.rename(path.with_suffix(["", ".dat", ".jpg"][count % 3]))
    (folder / "ant/scan.xyz").write_text("unknown")
    status, out, err = command("evaluate", folder, "--model", model, "--json")
    assert (status, json.loads(out)["images"], json.loads(out)["top1_error"]) == (0, 40, whole)
    assert "scan.xyz" in err


@pytest.mark.parametrize(
    ("folders", "scored"),
    [
        ("zip/training_set/ant zip/training_set/bee zip/test_set/test_set/ant zip/test_set/test_set/bee", [2, 3]),
        ("ant/day ant/night bee/day bee/night", [0, 1, 2, 3]),
        ("ant/day ant/night", [0, 1]),
        ("ant/train ant/test bee/train bee/test", [1, 3]),
    ],
)
def test_the_models_classes_tell_classes_from_splits(small_model, tmp_path, folders, scored):
    for index, folder in enumerate(folders.split()):
        write_noise(tmp_path / folder / f"{index}.png")
    assert sorted(int(one.path.stem) for one in vggnet.evaluate(tmp_path, small_model).outcomes) == scored


def test_a_table_may_divide_the_training_folder(small_model, tmp_path):
    for name in ("train/a.png", "train/b.png", "test/c.png"):
        write_noise(tmp_path / name)
    (tmp_path / "labels.csv").write_text("file,label,split\na.png,ant,train\nb.png,Bee,dev\n")
    (outcome,) = vggnet.evaluate(tmp_path, small_model, labels=tmp_path / "labels.csv").outcomes
    assert (outcome.path.name, outcome.truth) == ("b.png", 1)


@pytest.mark.parametrize(
    ("table", "cell"), [("train.csv", ""), ("train/labels.csv", ""), ("labels.csv", "train"), ("labels.csv", "")]
)
def test_training_labels_are_not_lent_to_test_images(small_model, tmp_path, table, cell):
    for name in ("train/0", "train/1", "test/0", "test/1", "test/2"):  # train/2 is lost
        write_noise(tmp_path / f"{name}.png")
    (tmp_path / table).write_text("id,label,split\n" + "".join(f"{i},ant,{cell}\n" for i in range(3)))
    if "train" not in table + cell:
        with pytest.raises(vggnet.VGGError, match="0 could be"):
            vggnet.evaluate(tmp_path, small_model, labels=tmp_path / table)
        return
    for folder, cause in {tmp_path: "labels only training images", tmp_path / "test": "another split's"}.items():
        with pytest.raises(vggnet.VGGError, match=cause):
            vggnet.evaluate(folder, small_model, labels=tmp_path / table)
    assert vggnet.evaluate(tmp_path / "train", small_model, labels=tmp_path / table).images == 2


def test_images_that_were_moved_out_of_train_keep_their_labels(small_model, tmp_path):
    for name in ("train/0", "train/1", "val/2"):
        write_noise(tmp_path / f"{name}.png")
    (tmp_path / "train.csv").write_text("id,label\n0,ant\n1,ant\n2,bee\n")
    for folder, absent in {tmp_path: [], tmp_path / "val": ["0", "1"]}.items():
        result = vggnet.evaluate(folder, small_model, labels=tmp_path / "train.csv")
        assert [(outcome.path.name, outcome.truth) for outcome in result.outcomes] == [("2.png", 1)]
        assert (result.folder, result.absent) == (tmp_path / "val", absent)


def test_a_deep_image_stops_it_until_the_range_is_given(data, command):
    folder, model, *_ = data
    Image.fromarray(np.random.default_rng(0).integers(4096, size=(40, 40), dtype=np.uint16)).save(folder / "ant/x.png")
    status, out, err = command("evaluate", folder, "--model", model)
    assert (status, out, err.count("\n")) == (2, "", 1) and "x.png" in err and "--pixel-range" in err
    status, out, _ = command("evaluate", folder, "--model", model, "--pixel-range", "0,4095", "--json")
    assert (status, json.loads(out)["images"]) == (0, 41)
