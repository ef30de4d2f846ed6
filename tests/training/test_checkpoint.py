"""Runs that are stopped and resumed, and the files in their folders."""

import errno
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.numpy import save_file
from support import ROOT, write_noise
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_runs import COLOURS, SMALLEST, TINY, assert_same_weights, flags, stop_after, write_coin_tosses

import vggnet
from vggnet.datasets.folders import REPORT_FILES
from vggnet.weights.formats import tensor_file


@pytest.mark.parametrize("recipe", ["modern", "paper", "finetune"])
def test_ctrl_c_and_the_same_call_give_the_same_weights(data, base, tmp_path, recipe):
    tuning = {"model": base, "batch": 8, "epochs": 3, "optimiser": "adamw", "cutmix": True, "channel_dropout": 0.2}
    settings = tuning if recipe == "finetune" else TINY
    whole = vggnet.train(data, tmp_path / "whole", recipe, **settings)
    for steps in (3, 4) if recipe != "paper" else (8, 4):  # within an epoch, and at the end of a stage
        with pytest.raises(KeyboardInterrupt):
            vggnet.train(data, tmp_path / "run", recipe, progress=stop_after(steps), **settings)
    with pytest.raises(vggnet.VGGError, match="differs in its lr"):
        vggnet.train(data, tmp_path / "run", recipe, lr=0.123, **settings)
    resumed = vggnet.train(data, tmp_path / "run", recipe, **settings)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    assert [e._replace(seconds=0) for e in resumed.epochs] == [e._replace(seconds=0) for e in whole.epochs]
    assert resumed.accuracy == whole.accuracy
    logged = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == list(range(1, whole.epochs[-1].step + 1))


@pytest.mark.slow
def test_a_killed_run_goes_on(data, tmp_path):
    settings, run = TINY | {"epochs": 12, "dropout": 0.2}, tmp_path / "run"
    command = ["-m", "vggnet", "train", data, "--out", run, "--recipe", "modern", "--checkpoint-seconds", "0"]
    with subprocess.Popen(
        [sys.executable, *command, *flags(settings)],
        stderr=subprocess.DEVNULL,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    ) as process:
        while process.poll() is None and not (run / "history.csv").exists():
            time.sleep(0.01)
        with pytest.raises(vggnet.VGGError, match="another process is training"):
            vggnet.train(data, run, "modern", **settings)
        process.kill()
    lines = []
    vggnet.train(data, run, "modern", say=lines.append, **settings)
    assert re.search("going on after step [1-9]", "\n".join(lines))
    vggnet.train(data, tmp_path / "whole", "modern", **settings)
    assert_same_weights(run, tmp_path / "whole")


def test_what_a_kill_leaves_of_a_checkpoint_is_cleared(data, tmp_path, monkeypatch):
    def copy_midway(tensors, path, metadata):
        path.with_name(".tmp123456").touch()  # as the library's own draft
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensor_file, "save_file", copy_midway)
        vggnet.train(data, tmp_path / "run", "modern", **TINY)
    vggnet.train(data, tmp_path / "killed", "modern", **TINY | {"epochs": 1})
    assert {path.name for path in (tmp_path / "killed").glob(".*")} <= {".lock"}


def test_a_full_disk_leaves_a_run_that_goes_on(data, tmp_path, monkeypatch):
    writes = iter(range(99))

    def fill_up(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if next(writes) == 2:
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tensor_file, "save_file", fill_up)
    with pytest.raises(vggnet.VGGError, match="No space left"):
        vggnet.train(data, tmp_path / "run", "modern", checkpoint_seconds=0, **TINY)
    for name in ("run", "whole"):
        vggnet.train(data, tmp_path / name, "modern", **TINY)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_changed_folder_or_checkpoint_is_not_resumed(data, tmp_path):
    folder, saved = shutil.copytree(data, tmp_path / "data"), tmp_path / "run/checkpoint.safetensors"
    lines = []
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(folder, saved.parent, "modern", progress=stop_after(1), say=lines.append, **TINY)
    assert lines[-2].startswith("stopping after this step") and lines[-1].startswith("stopped after step 2")
    write_noise(folder / "train/red/new.png")
    with pytest.raises(vggnet.VGGError, match="differs in its set of images"):
        vggnet.train(folder, saved.parent, "modern", **TINY)
    for content, cause in [(b'version\\": 3', "format version 3"), (b'versio_\\": 1', "damaged")]:
        saved.write_bytes(re.sub(rb'version\\": \d', lambda _: content, saved.read_bytes()))  # noqa: B023
        with pytest.raises(vggnet.VGGError, match=cause):
            vggnet.train(data, saved.parent, "modern", **TINY)


def train_on_ramps(folder, run, **options):
    """Nothing is random once the weights are drawn, and the files' lengths depend on no encoder."""
    for i in range(4):
        (folder / str(i % 2)).mkdir(parents=True, exist_ok=True)
        (folder / f"{i % 2}/{i}.ppm").write_bytes(b"P6 4 4 255\n" + bytes(range(i, 48 * (i + 1) + i, i + 1)))
    shape = {"model": "vgg11", "blocks": [1], "width": 1 / 32, "size": 4}
    return vggnet.train(folder, run, "modern", epochs=4, holdout=0, flip=False, **shape, **options)


def test_checkpoint_version_1_goes_on(tmp_path):
    """It is from `progress=stop_after(1)`, and the losses are those of a run that was never stopped."""
    shutil.copy(ROOT / "tests/data/checkpoint1.safetensors", tmp_path / "checkpoint.safetensors")
    lines = []
    result = train_on_ramps(tmp_path / "data", tmp_path, say=lines.append)
    assert any(line.endswith("going on after step 2") for line in lines)
    assert [epoch.loss for epoch in result.epochs] == pytest.approx([0.694032, 0.693742, 0.693509, 0.69335], abs=1e-5)


def test_a_run_among_the_classes_is_not_one(data, tmp_path):
    folder = shutil.copytree(data / "train", tmp_path / "photos")
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(folder, folder / "run", "modern", progress=stop_after(3), **TINY)
    assert (folder / "run/curves.png").exists()
    assert vggnet.train(folder, folder / "run", "modern", **TINY).labels == sorted(COLOURS)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_is_mapped_or_open_when_it_is_replaced_or_deleted(tmp_path, monkeypatch):
    """Windows refuses to do either to such a file."""
    folder, run, touched, held = write_coin_tosses(tmp_path / "data", 0), tmp_path / "run", set(), []

    def watching(operation):
        def watched(*paths, **options):
            in_use = Path("/proc/self/maps").read_text().split()
            for descriptor in Path("/proc/self/fd").iterdir():
                with suppress(OSError):
                    in_use.append(str(descriptor.readlink()))
            touched.add(paths[-1].name)
            held.extend(path for path in paths if str(path) in in_use and path.name != ".lock")
            return operation(*paths, **options)

        return watched

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, watching(getattr(Path, name)))
    settings = SMALLEST | {"epochs": 2, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(folder, run, "modern", progress=stop_after(1), **settings)
    first = vggnet.train(folder, run, "modern", **settings)
    vggnet.train(folder, run, model=first.model, epochs=1, overwrite=True)
    assert touched >= {f"{name}.safetensors" for name in ("checkpoint", "stage1", "half1", "model")}
    assert held == []


def test_the_svm_and_a_run_keep_out_of_each_others_folder(command, data, base, tmp_path):
    run = tmp_path / "run"
    svm = ["train", data, "--out", run, "--recipe", "svm", "--model", base]

    def meddle(items, **_):
        status, _, message = command(*svm, "--overwrite")
        assert status == 2 and "another process is training" in message
        with pytest.raises(vggnet.VGGError, match="another process is training"):
            vggnet.train_svm(data, run / "model.safetensors", base)
        with pytest.raises(vggnet.VGGError, match="another process is training"):
            vggnet.train(data, run, "modern", overwrite=True, **TINY)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        vggnet.train(data, run, "modern", progress=meddle, **TINY)
    with pytest.raises(InterruptedError):
        vggnet.train_svm(data, run / "model.safetensors", base, progress=meddle)

    with pytest.raises(KeyboardInterrupt):
        vggnet.train(data, run, "modern", progress=stop_after(3), **TINY)
    status, _, message = command(*svm)
    assert status == 2 and "holds an unfinished run" in message
    with pytest.raises(vggnet.VGGError, match="holds an unfinished run"):
        vggnet.train_svm(data, run / "model.safetensors", base)
    assert "would remove" in command(*svm[:-1], run / "stage1.safetensors", "--overwrite")[2]
    assert (run / "checkpoint.safetensors").exists() and not (run / "model.safetensors").exists()

    assert command(*svm, "--overwrite")[0] == 0
    assert {path.name for path in run.glob("[!.]*")}.difference(REPORT_FILES) == {"model.safetensors"}
    with pytest.raises(vggnet.VGGError, match=r"model\.safetensors exists"):
        vggnet.train(data, run, "modern", **TINY)
