import json
import signal
import threading

import numpy as np
import pytest
import torch
from sklearn.svm import LinearSVC
from support import CAT, random_net, relative_error, rescaled, vgg, write_noise
from torch.nn.functional import normalize

import vggnet


@torch.no_grad()
def pooled(model, scale, layer="relu7", pool=torch.mean):
    x = rescaled(CAT, scale)[None]
    return pool(vggnet.load(model).activations(torch.cat([x, x.flip(3)]), layer)[layer], dim=(2, 3)).mean(0)


def test_appendix_b(small_model, tmp_path):
    other = tmp_path / "other"
    vggnet.save(random_net("vgg13", width=0.1), other)
    small, large = pooled(small_model, 256), pooled(small_model, 320)
    for model, options, expected in [
        (small_model, {}, small),
        (small_model, {"scales": [256, 320]}, small + large),
        (small_model, {"scales": [256, 320], "stack": True}, torch.cat([small, large])),
        ([f"{small_model}@256,320", other], {}, torch.cat([(small + large) / 2, pooled(other, 256)])),
        (other, {"layer": "conv3_1", "pool": "max", "scales": 50}, pooled(other, 50, "conv3_1", torch.amax)),
    ]:
        assert relative_error(vggnet.embed(CAT, model, **options).descriptors, normalize(expected[None])) < 2e-5
    assert relative_error(vggnet.embed(CAT, small_model, normalise=False).descriptors[0], small) < 2e-5


def test_a_large_maps_mean_does_not_drift(small_model):
    found = vggnet.embed(CAT, small_model, layer="relu1_1", scales=1024, normalise=False).descriptors[0]
    assert relative_error(found, pooled(small_model, 1024, "relu1_1")) < 2e-6


def test_a_failed_picture_shifts_no_row(small_model, tmp_path):
    good = [write_noise(tmp_path / "photos" / name, seed) for seed, name in enumerate(["a.png", "c é.png"])]
    (tmp_path / "photos/b.png").touch()
    with pytest.raises(vggnet.PictureError, match=r"b\.png"):
        vggnet.embed(tmp_path / "photos", small_model)
    run = vgg("embed", tmp_path / "photos", "--model", small_model, "--out", tmp_path / "out.npz")
    assert run.returncode == 1
    assert "b.png" in run.stderr
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["paths"].tolist() == list(map(str, good))
        np.testing.assert_array_equal(
            saved["descriptors"], [vggnet.embed(path, small_model).descriptors[0] for path in good]
        )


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
    pictures = [rng.normal(rng.random(3), 0.1, (40, 50, 3)).clip(0, 1) for _ in range(30)]
    expected = svm.predict(embedder(pictures).descriptors).tolist()
    assert len(set(expected)) == classes
    vggnet.save(vggnet.load(tmp_path / "model"), tmp_path / "copy")
    for model in ("model", "copy"):
        assert [best.label for (best,) in vggnet.Classifier(tmp_path / model)(pictures, top=1)] == expected


def test_train_then_evaluate(base, tmp_path):
    write_classes(tmp_path / "data/train", COLOURS, 5)
    write_classes(tmp_path / "data/val", COLOURS, 3, seed=50)
    write_noise(tmp_path / "data/test/never/seen.png")
    command = ["train", tmp_path / "data", "--out", tmp_path / "run", "--recipe", "svm", "--model", base, "--json"]
    run = vgg(*command)
    summary = json.loads(run.stdout)
    assert (run.returncode, summary["images"], summary["labels"]) == (0, 15, sorted(COLOURS))
    assert (summary["val"]["images"], summary["val"]["top1_error"]) == (9, 0)
    assert vggnet.evaluate(tmp_path / "data", tmp_path / "run/model.safetensors").top1_error == 0
    assert "--overwrite" in vgg(*command).stderr
    write_noise(tmp_path / "data/val/purple/1.png")
    assert "no class for the label 'purple'" in vgg(*command).stderr


def test_too_few_pictures_are_refused(base, tmp_path):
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
