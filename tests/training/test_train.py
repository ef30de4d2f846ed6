"""Whole runs, on small networks and coloured noise."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import python, random_net, relative_error, rescaled, write_noise
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from training_runs import COLOURS, SMALLEST, TINY, assert_same_weights, flags, stop_after, weights

import vggnet
from vggnet.training import metrics
from vggnet.training.data import reader
from vggnet.training.metrics import save_curves


def test_steps_equal_a_plain_pytorch_loop(data, tmp_path):
    start = random_net(width=1 / 8, size=32, labels=sorted(COLOURS), dropout=0)
    vggnet.save(start, tmp_path / "start")
    plain = {"flip": False, "colour_shift": 0, "scales": 32, "epochs": 4, "holdout": 0, "micro_batch": 7}
    result = vggnet.train(data / "train", tmp_path / "run", "paper", model=tmp_path / "start", patience=9, **plain)

    paths = sorted(data.glob("train/*/*"))
    x = torch.stack([rescaled(path, 32) for path in paths])
    y = torch.tensor([sorted(COLOURS).index(path.parent.name) for path in paths])
    optimiser = torch.optim.SGD(start.requires_grad_().parameters(), 0.01, 0.9, weight_decay=5e-4)
    for epoch in result.epochs:
        optimiser.zero_grad()
        (loss := cross_entropy(start(x), y)).backward()
        optimiser.step()
        assert epoch.loss == pytest.approx(loss.item(), rel=1e-4)
    for key, tensor in start.state_dict().items():
        assert relative_error(weights(tmp_path / "run")[key], tensor) < 1e-4


def test_the_paper_runs_three_stages_with_three_drops_each(data, tmp_path):
    result = vggnet.train(data, tmp_path, "paper", **TINY | {"epochs": 30, "batch": 24}, patience=1)
    # The paper's 256, 384 and 384, for crops of 32 in place of 224.
    for stage, (first, scale) in enumerate([(1e-2, 36), (1e-3, 54), (1e-3, 54)], 1):
        rates = dict.fromkeys(epoch.lr for epoch in result.epochs if epoch.stage == stage)
        assert list(rates) == pytest.approx([first, first / 10, first / 100, first / 1000])
        net = vggnet.load(tmp_path / f"stage{stage}.safetensors" if stage < 3 else result.model)
        assert (str(net.protocol), net.drop6.p) == (f"dense, shorter side {scale} pixels, mirrored", 0.5)


@pytest.mark.parametrize("seed", range(2))
def test_a_plain_vgg19_learns_random_labels(tmp_path, seed):
    for i, squares in enumerate(np.random.default_rng(0).integers(256, size=(32, 4, 4, 3))):
        write_noise(tmp_path / "data" / str(i % 4) / f"{i}.png", i, squares.repeat(8, 0).repeat(8, 1), (32, 32))
    settings = TINY | {"model": "vgg19", "batch_norm": False, "width": 1 / 8, "batch": 32, "epochs": 40, "seed": seed}
    vggnet.train(tmp_path / "data", tmp_path / "run", "modern", holdout=0, padding=0, flip=False, **settings)
    assert vggnet.evaluate(tmp_path / "data", tmp_path / "run/model.safetensors").top1_error == 0


def test_the_command_from_folder_to_files(command, data, tmp_path, monkeypatch):
    folder, run = shutil.copytree(data / "train", tmp_path / "photos"), tmp_path / "run"
    (folder / "red/notes\x1b.txt").write_text("not an image")
    (folder / "red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    (folder / "empty").mkdir()
    Image.new("RGB", (1, 4000)).save(folder / "red/rule.png")
    Image.new("I;16", (30, 50), 30000).save(folder / "red/grey.png")
    call = ["train", folder, "--out", run, "--recipe", "modern", *flags(TINY | {"holdout": 0.25, "epochs": 8})]
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "save_curves", save_curves)
        status, text, messages = command(*call, "--json")
    assert status == 1
    before_work = messages.partition("epoch 1")[0]
    assert all(name in before_work for name in (r"notes\x1b.txt", "broken.jpg", "empty", "rule.png: too thin"))
    summary = json.loads(text)
    assert (summary["labels"], summary["images"] + summary["val_images"]) == (sorted(COLOURS), 25)
    assert len((run / "held_out.txt").read_text().splitlines()) == summary["val_images"]
    assert vggnet.evaluate(data, run / "model.safetensors").top1_error == 0

    with (run / "history.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == [epoch["loss"] for epoch in summary["epochs"]]
    logged = EventAccumulator(str(run)).Reload().Scalars("val/loss")
    assert [event.value for event in logged] == pytest.approx([epoch["val_loss"] for epoch in summary["epochs"]])
    assert np.ptp(Image.open(run / "curves.png")) > 0
    assert {path.name for path in run.glob("*.safetensors")} == {"model.safetensors"}

    vggnet.train(folder, tmp_path / "again", run / "recipe.toml", threads=1)
    assert_same_weights(tmp_path / "again", run)
    with pytest.raises(vggnet.VGGError, match="exists: choose another folder, or add --overwrite"):
        vggnet.train(folder, run, run / "recipe.toml")


def write_twelve_bit(folder):
    """The same dim ramps as 12 bits in a 16-bit PNG, and as the 8-bit images that they stand for."""
    for i in range(12):
        levels = (np.arange(64).reshape(8, 8) + 15 * i + 1).astype(np.uint8)
        for name, pixels in {"deep": levels.astype(np.uint16) * 16, "plain": levels}.items():
            (folder / name / "ab"[i // 6]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / name / "ab"[i // 6] / f"{i}.png")
    return folder / "deep", folder / "plain"


def test_a_pixel_range_is_used_recorded_and_inherited(command, tmp_path):
    deep, plain = write_twelve_bit(tmp_path)
    settings = SMALLEST | {"epochs": 2}
    call = ["train", deep, "--out", "first", "--recipe", "modern", *flags(settings | {"blocks": 1})]
    status, _, message = command(*call)
    assert status == 2 and "--pixel-range" in message.splitlines()[-1] and "left out" not in message
    assert command(*call, "--pixel-range", "0,4080")[0] == 0
    expected = vggnet.train(plain, "first_plain", "modern", **settings)
    assert_same_weights(Path("first"), Path("first_plain"))
    for recipe, run in [("first/recipe.toml", "again"), ("finetune", "tuned")]:
        result = vggnet.train(deep, run, recipe, model="first/model.safetensors" if run == "tuned" else None, epochs=2)
        assert result.recipe.pixel_range == vggnet.load(result.model).protocol.pixel_range == (0, 4080)
    assert vggnet.train(plain, "tuned_plain", model=expected.model, epochs=2).accuracy == result.accuracy
    assert_same_weights(Path("tuned"), Path("tuned_plain"))
    assert vggnet.Classifier(result.model)(deep / "a/0.png") == vggnet.Classifier(result.model)(plain / "a/0.png")


def test_another_pixel_range_starts_again_with_new_statistics(tmp_path):
    deep, plain = write_twelve_bit(tmp_path)
    settings = SMALLEST | {"epochs": 3}
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(deep, tmp_path / "run", "modern", pixel_range=(0, 65535), progress=stop_after(1), **settings)
    with pytest.raises(vggnet.VGGError, match="differs in its pixel_range"):
        vggnet.train(deep, tmp_path / "run", "modern", pixel_range=(0, 4080), **settings)
    result = vggnet.train(deep, tmp_path / "run", "modern", pixel_range=(0, 4080), overwrite=True, **settings)
    expected = vggnet.train(plain, tmp_path / "expected", "modern", **settings)
    assert vggnet.load(result.model).convention == vggnet.load(expected.model).convention


@pytest.mark.parametrize(("in_torch", "allowed", "asked", "used"), [(1, 8, None, 1), (4, 2, None, 2), (1, 1, 3, 3)])
def test_decoding_takes_as_many_threads_as_pytorch(data, tmp_path, monkeypatch, in_torch, allowed, asked, used):
    def stop(calls, threads):
        raise InterruptedError(threads, torch.get_num_threads())

    monkeypatch.setattr(reader, "in_parallel", stop)
    monkeypatch.setattr("vggnet.training.train.thread_count", lambda count: count or allowed)
    usual = torch.get_num_threads()
    torch.set_num_threads(in_torch)
    with pytest.raises(InterruptedError) as stopped:
        vggnet.train(data, tmp_path, "modern", **TINY | {"threads": asked})
    torch.set_num_threads(usual)
    assert stopped.value.args == (used, used)


def test_fine_tuning_changes_only_the_tuned_layers_with_or_without_the_engine(data, base, tmp_path):
    for name, accelerate in {"engine": True, "plain": False}.items():
        result = vggnet.train(data, tmp_path / name, model=base, head="pooled", epochs=2, accelerate=accelerate)
        assert result.accuracy == 1
    assert_same_weights(tmp_path / "engine", tmp_path / "plain", 1e-2)
    before, after = load_file(base), weights(tmp_path / "engine")
    changed = {key for key, tensor in after.items() if not tensor.equal(before[key])}
    tuned = ("conv5_1", "bn5_1", "conv5_2", "bn5_2", "fc8")
    assert changed == {f"{layer}.{role}" for layer in tuned for role in ("weight", "bias")}


@pytest.mark.parametrize(("settings", "hidden"), [({}, ()), ({"freeze_hidden": False}, ("fc6", "fc7"))])
def test_fine_tuning_keeps_fc6_and_fc7_unless_asked(data, tmp_path, settings, hidden):
    vggnet.save(random_net(width=1 / 8, size=32, classes=4), base := tmp_path / "base.safetensors")
    vggnet.train(data, tmp_path / "run", model=base, epochs=1, **settings)
    changed = {key for key, tensor in load_file(base).items() if not tensor.equal(weights(tmp_path / "run")[key])}
    assert {key.partition(".")[0] for key in changed} == {"conv5_1", "conv5_2", *hidden, "fc8"}
    vggnet.train(data, tmp_path / "head", model=base, epochs=1, tune="head")
    assert not weights(tmp_path / "head")["fc6.weight"].equal(load_file(base)["fc6.weight"])


@pytest.mark.parametrize("tune", ["last-block", "all"])
def test_frozen_hidden_layers_pass_the_same_gradient_on_the_engine(data, tmp_path, tune):
    vggnet.save(random_net(width=1 / 8, size=32, classes=4), base := tmp_path / "base.safetensors")
    steps = []
    for accelerate in (True, False):
        run = tmp_path / str(accelerate)
        vggnet.train(data, run, model=base, tune=tune, epochs=1, lr=0.1, refit=False, accelerate=accelerate)
        steps.append(weights(run)["conv5_2.weight"] - load_file(base)["conv5_2.weight"])
    assert relative_error(*steps) < 1e-3


def test_an_image_that_is_lost_after_the_survey_stops_the_run_but_not_its_scoring(data, base, tmp_path):
    def run_losing(part):
        def say(line):
            lines.append(line)
            if line.startswith("epoch 1"):
                (folder / part / "red" / ("0.png" if part == "train" else "8.png")).write_bytes(b"")

        folder, lines = shutil.copytree(data, tmp_path / part), []
        return vggnet.train(folder, tmp_path / f"{part}-run", model=base, epochs=1, say=say), lines[-1]

    with pytest.raises(vggnet.VGGError, match=r"0\.png can no longer be read .*the run can resume"):
        run_losing("train")
    result, line = run_losing("val")
    assert result.model.exists() and "is not scored" in line and "resume" not in line


def test_two_classes_are_probed_the_right_way_round(data, base, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("green"))
    assert vggnet.train(folder, tmp_path / "run", model=base, tune="output", lr=1e-9, epochs=1).accuracy == 1


def test_staged_and_grown_starts(data, tmp_path):
    shallow = vggnet.train(data, tmp_path / "a", "paper", **TINY, scales=32, init="paper").model
    still = {"scales": 32, "lr": 1e-12, "epochs": 1}
    deep = vggnet.load(
        vggnet.train(data, tmp_path / "e", "paper", **TINY | still | {"model": "E"}, init_from=shallow).model
    )
    grown = vggnet.load(vggnet.train(data, tmp_path / "g", model=shallow, grow="E", **still).model)
    net, x = vggnet.load(shallow), torch.rand(2, 3, 32, 32)
    assert deep.convention == net.convention and net.convention.std == (1 / 255,) * 3
    assert relative_error(deep.conv3_2.weight, net.conv3_2.weight) < 1e-6
    assert grown.architecture.names == deep.architecture.names
    assert relative_error(grown(x), net(x)) < 1e-5


@pytest.mark.slow
def test_two_processes_equal_one(data, tmp_path):
    settings = TINY | {"dropout": 0, "batch": 7, "micro_batch": 2, "width": 1 / 8, "epochs": 1}
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"]
    command = ["-m", "vggnet", "train", data, "--out", tmp_path / "two", "--recipe", "paper", "--json"]
    done = python(*launch, *command, *flags(settings))
    assert done.returncode == 0, done.stderr
    one = vggnet.train(data, tmp_path / "one", "paper", **settings | {"micro_batch": 7})
    assert_same_weights(tmp_path / "two", tmp_path / "one", 1e-4)
    losses = [epoch["val_loss"] for epoch in json.loads(done.stdout)["epochs"]]
    assert losses == pytest.approx([epoch.val_loss for epoch in one.epochs], rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("paper", TINY | {"lr": 1e4}, r"diverged.*--lr 1e\+03"),
        ("finetune", {"model": "vgg16_c"}, "no weights for vgg16_c"),
        ("finetune", {"width": 0.5}, "width does not go with the trained weights"),
        ("modern", TINY | {"tune": "head"}, "tune needs trained weights"),
        ("modern", TINY | {"scales": 20}, "too small for crops of 32"),
        ("modern", TINY | {"device": "cuda:99"}, "no device 'cuda:99'"),
        ("modern", TINY | {"model": "repvgg_a0", "micro_batch": 1}, "raise --micro-batch"),
        ("modern", TINY | {"epoch": 1}, "epoch is not an option"),
        ("newest", {}, "neither a TOML file nor a recipe"),
    ],
)
def test_mistakes_are_explained(data, tmp_path, recipe, settings, cause):
    with pytest.raises(vggnet.VGGError, match=cause):
        vggnet.train(data, tmp_path, recipe, **settings)
    assert not (tmp_path / "model.safetensors").exists()


def test_an_option_that_the_svm_would_ignore_is_refused(command, data, tmp_path):
    status, _, message = command("train", data, "--out", tmp_path, "--recipe", "svm", "--epochs", 3)
    assert (status, message) == (2, "vgg: --epochs does not go with the recipe svm\n")


def test_fine_tuning_takes_features_of_any_length(data, tmp_path):
    net, losses = random_net(width=1 / 8, size=32, classes=4), []
    for _ in range(2):
        for tensor in net.conv4_2.parameters():
            tensor *= 1000
        vggnet.save(net, tmp_path / "base.safetensors")
        options = {"model": tmp_path / "base.safetensors", "head": "pooled", "tune": "output", "epochs": 2}
        losses.append(vggnet.train(data, tmp_path / "run", overwrite=True, **options).best.val_loss)
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
