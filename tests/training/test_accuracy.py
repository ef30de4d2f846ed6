"""The epoch that a run keeps, and the accuracy that it reports."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from support import rescaled
from torch.nn.functional import cross_entropy
from training_runs import SMALLEST, TINY, flags, stop_after, write_coin_tosses

import vggnet

RESTLESS = SMALLEST | {"lr": 0.2, "schedule": "constant", "warmup": 0, "protocol": "center"}


def test_the_best_epoch_is_kept(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    for old, new in [("red", "was red"), ("green", "red"), ("was red", "green")]:  # so that learning does harm
        (folder / "val" / old).rename(folder / "val" / new)
    result = vggnet.train(
        folder, tmp_path / "run", "modern", protocol="center", calibrate=False, **TINY | {"epochs": 8}
    )
    assert result.best != result.epochs[-1]
    assert result.best.val_accuracy == max(epoch.val_accuracy for epoch in result.epochs)
    paths = sorted(folder.glob("val/*/*"))
    scores = vggnet.load(result.model)(torch.stack([rescaled(path, 32) for path in paths]))
    loss = cross_entropy(scores, torch.tensor([result.labels.index(path.parent.name) for path in paths]))
    assert loss.item() == pytest.approx(result.best.val_loss, rel=1e-4)


def test_each_half_is_scored_with_the_epoch_that_the_other_chose(tmp_path):
    folder = write_coin_tosses(tmp_path / "data", 1)
    paths, truth = sorted(folder.glob("val/*/*")), torch.arange(20) // 10
    x = torch.stack([rescaled(path, 8) for path in paths])
    scores = []
    for epochs in range(1, 6):
        last = vggnet.train(folder, tmp_path / str(epochs), "modern", epochs=epochs, keep="last", **RESTLESS)
        scores.append(vggnet.load(last.model)(x).detach())
        assert last.accuracy == (scores[-1].argmax(1) == truth).sum().item() / 20

    def merit(epoch, part):
        return (epoch[part].argmax(1) == truth[part]).sum().item(), -cross_entropy(epoch[part], truth[part]).item()

    first = torch.arange(20) % 10 < 5
    right = sum(merit(max(scores, key=lambda epoch: merit(epoch, half)), ~half)[0] for half in (first, ~first))
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(folder, tmp_path / "run", "modern", epochs=5, progress=stop_after(7), **RESTLESS)
    result = vggnet.train(folder, tmp_path / "run", "modern", epochs=5, **RESTLESS)
    assert result.accuracy == right / 20 < result.best.val_accuracy
    assert result.accuracy_interval == pytest.approx(binomtest(right, 20).proportion_ci(method="wilson"))


def test_coin_tosses_are_reported_at_chance(tmp_path):
    two_plateaus = {"schedule": "plateau", "drops": 1, "stages": [{"scales": 8, "epochs": 1}, {"scales": 8}]}
    results = []
    for seed in range(9):
        folder = write_coin_tosses(tmp_path / f"data{seed}", seed)
        part, settings = [(".", {}), ("val", {"holdout": 0.5}), (".", two_plateaus)][seed % 3]
        results.append(vggnet.train(folder / part, tmp_path / str(seed), "modern", epochs=12, **RESTLESS | settings))
    assert np.mean([result.accuracy for result in results]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([result.best.val_accuracy for result in results]) > 0.58


def test_the_command_gives_one_accuracy_with_its_interval(command, tmp_path):
    call = ["train", write_coin_tosses(tmp_path / "data", 1), "--out", "run", "--recipe", "modern", "--overwrite"]
    call += flags(RESTLESS | {"blocks": 1, "epochs": 5})
    summary, text = json.loads(command(*call, "--json")[1]), command(*call)[1]
    assert summary["accuracy"] < summary["best"]["val_accuracy"]
    ((accuracy, low, high),) = re.findall(r"accuracy +(\S+) .* interval (\S+) to (\S+)\)", text)
    assert text.count("accuracy") == 1 and accuracy == f"{summary['accuracy']:.2%}"
    assert [low, high] == [f"{end:.1%}" for end in summary["accuracy_interval"]]
    assert not re.search(r"\b[SQ]\b", text)
