"""The linear SVM on descriptors, and the model file that it becomes."""

import json
import signal
import threading

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.svm import LinearSVC
from support import python, random_net, write_noise

import vggnet
from vggnet.training import svm as svm_module

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "[blue]": (60, 60, 200)}


def write_classes(folder, names, count, seed=0):
    for name in names:
        for i in range(count):
            write_noise(folder / name / f"{i}.png", seed + i, COLOURS[name], (40, 40 + 7 * i))


@pytest.fixture
def base(tmp_path):
    vggnet.save(random_net(width=1 / 8, size=32), tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("classes", [2, 3])
def test_the_model_file_decides_as_the_svm_on_descriptors(base, tmp_path, classes):
    write_classes(tmp_path / "data", list(COLOURS)[:classes], 6)
    fit = vggnet.train_svm(tmp_path / "data", tmp_path / "model", base, scales=[36, 64])
    embedder = vggnet.Embedder(base, scales=[36, 64])
    paths, descriptors, _ = embedder(tmp_path / "data")
    svm = LinearSVC(C=fit.penalty, fit_intercept=False, random_state=0).fit(descriptors, [p.parent.name for p in paths])

    rng = np.random.default_rng(0)
    images = [rng.normal(rng.random(3), 0.1, (40, 50, 3)).clip(0, 1) for _ in range(30)]
    expected = svm.predict(embedder(images).descriptors).tolist()
    assert len(set(expected)) == classes
    vggnet.save(vggnet.load(tmp_path / "model"), tmp_path / "copy")
    for model in ("model", "copy"):
        assert [best.label for (best,) in vggnet.Classifier(tmp_path / model)(images, top=1)] == expected


def test_train_then_evaluate(command, base, tmp_path):
    write_classes(tmp_path / "data/train", COLOURS, 5)
    write_classes(tmp_path / "data/val", COLOURS, 3, seed=50)
    write_noise(tmp_path / "data/test/never/seen.png")
    call = ["train", tmp_path / "data", "--out", tmp_path / "run", "--recipe", "svm", "--model", base, "--json"]
    run = python("-X", "importtime", "-m", "vggnet", *call)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    summary = json.loads(run.stdout)
    assert (run.returncode, summary["images"], summary["labels"]) == (0, 15, sorted(COLOURS))
    assert summary["accuracy"] == 1
    assert summary["accuracy_interval"] == pytest.approx(binomtest(9, 9).proportion_ci(method="wilson"))
    assert (summary["val"]["images"], summary["val"]["top1_error"]) == (9, 0)
    assert vggnet.evaluate(tmp_path / "data", tmp_path / "run/model.safetensors").top1_error == 0
    assert "--overwrite" in command(*call)[2]
    write_noise(tmp_path / "data/val/purple/1.png")
    assert "no class for the label 'purple'" in command(*call)[2]


def test_without_val_the_accuracy_is_cross_validated(command, base, tmp_path):
    write_classes(tmp_path / "data", ["red"], 6)
    write_classes(tmp_path / "data", ["green"], 4)
    write_noise(tmp_path / "data/stray.png")
    status, text, messages = command("train", "data", "--out", "run", "--recipe", "svm", "--model", base)
    low, high = binomtest(10, 10).proportion_ci(method="wilson")
    assert status == 0
    assert f"100.00%  (10 training images, by nested cross-validation; 95% interval {low:.1%} to {high:.1%})" in text
    assert "green (4), red (6)" in messages and "stray.png" in messages


def test_splits_within_the_classes_are_kept_apart(command, base, tmp_path):
    for name, colour in COLOURS.items():
        for i, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"]):
            write_noise(tmp_path / "data" / name / split / f"{i}.png", i, colour)
    summary = json.loads(command("train", "data", "--out", "run", "--recipe", "svm", "--model", base, "--json")[1])
    assert (summary["images"], summary["val"]["images"]) == (12, 6)


def test_held_out_images_have_no_say_in_their_own_c():
    generator, classes = np.random.default_rng(0), np.arange(40) % 2
    descriptors = generator.normal(size=(40, 8))
    (fold, *_) = svm_module._held_out_folds(classes)
    others = descriptors[~fold], classes[~fold]
    inner = svm_module._held_out_folds(others[1])[:1]
    chosen = min(svm_module.PENALTIES, key=lambda penalty: svm_module._try_penalty(*others, inner, penalty).loss)
    descriptors[fold] = np.nan  # which LinearSVC would refuse
    # The other values of C have the lower loss on the fold itself.
    trials = [svm_module.PenaltyTrial(c == chosen, c, 1, [np.full(8, c == chosen)]) for c in svm_module.PENALTIES]
    assert svm_module._cross_validate(descriptors, classes, [fold], trials).tolist() == [True] * 8


@pytest.mark.parametrize(("classes", "regression"), [(2, "per-class"), (3, "per-class"), (3, "single-class")])
def test_a_model_with_boxes_gives_a_plain_classifier(tmp_path, classes, regression):
    vggnet.save(random_net(width=1 / 8, size=32, classes=2, regression=regression), tmp_path / "boxes")
    write_classes(tmp_path / "data", list(COLOURS)[:classes], 4)
    vggnet.train_svm(tmp_path / "data", tmp_path / "model", tmp_path / "boxes")
    assert vggnet.load(tmp_path / "model").architecture.regression == "none"
    assert vggnet.evaluate(tmp_path / "data", tmp_path / "model").top1_error == 0


def test_the_svm_asks_for_a_pixel_range_and_records_it(command, base, tmp_path):
    write_classes(tmp_path / "data", ["red", "green"], 3)
    Image.fromarray(np.arange(1600, dtype=np.uint16).reshape(40, 40)).save(tmp_path / "data/red/deep.png")
    call = "train", "data", "--recipe", "svm", "--json"
    status, _, message = command(*call, "--out", "run", "--model", base)
    assert status == 2 and "deep.png" in message and "--pixel-range" in message
    assert not (tmp_path / "run/model.safetensors").exists()
    for run, options in {"run": (base, "--pixel-range", "0,4095"), "heir": ("run/model.safetensors",)}.items():
        assert json.loads(command(*call, "--out", run, "--model", *options)[1])["images"] == 7
        assert vggnet.load(f"{run}/model.safetensors").protocol.pixel_range == (0, 4095)


def test_too_few_images_are_refused(base, tmp_path):
    write_classes(tmp_path / "data", ["red"], 2)
    with pytest.raises(vggnet.VGGError, match="at least two class folders"):
        vggnet.train_svm(tmp_path / "data", tmp_path / "model", base)
    write_classes(tmp_path / "data", ["green"], 1)
    with pytest.raises(vggnet.VGGError, match="'green' has one"):
        vggnet.train_svm(tmp_path / "data", tmp_path / "model", base)
    write_classes(tmp_path / "data", ["green"], 2)
    assert vggnet.train_svm(tmp_path / "data", tmp_path / "model", base).images == 4


@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs POSIX signals")
def test_ctrl_c_does_not_wait_for_a_fit(base, tmp_path, monkeypatch):
    interrupted, finished = threading.Event(), []

    def deaf_fit(*_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        finished.append(interrupted.wait(5))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])

    write_classes(tmp_path / "data", ["red", "green"], 2)
    monkeypatch.setattr(LinearSVC, "fit", deaf_fit)
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        vggnet.train_svm(tmp_path / "data", tmp_path / "model", base)
    signal.signal(signal.SIGUSR1, usual)
    assert not finished
    interrupted.set()
