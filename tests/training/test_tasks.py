"""Several labels, numbers, thresholds, and a user's own data set and transform."""

import json

import numpy as np
import pytest
import torch
from support import random_net, write_noise
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from training_runs import COLOURS, SMALLEST, TINY, assert_same_weights, stop_after

import vggnet
from vggnet.tasks.evaluate.report_files import save_report
from vggnet.training import scoring


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Squares with or without red and blue, and with a weight that follows their green."""
    folder, generator, rows = tmp_path_factory.mktemp("tinted"), np.random.default_rng(0), ["file,tags,grams,split"]
    for i in range(96):
        red, blue, green = i % 2, i // 2 % 2, int(generator.integers(40, 220))
        write_noise(folder / f"{i}.png", i, (50 + 150 * red, green, 50 + 150 * blue), (32, 32))
        tags = "|".join(["red"] * red + ["blue"] * blue)
        rows.append(f"{i}.png,{tags},{5000 + 30 * green},{'train' if i < 72 else 'val'}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module", params=["finetune", "modern"])
def recipe(request, tmp_path_factory):
    if request.param == "modern":
        return SMALLEST | {"recipe": "modern", "epochs": 12, "keep": "last"}
    vggnet.save(random_net(width=1 / 4, size=32, blocks=[1, 1]), path := tmp_path_factory.mktemp("base") / "base")
    return {"model": path, "epochs": 3, "threads": 1}


def test_several_labels(command, tinted, recipe, tmp_path):
    result = vggnet.train(tinted, tmp_path, task="multi-label", label_column="tags", thresholds={"red": 0.4}, **recipe)
    assert result.labels == ["blue", "red"] and result.report.mean_average_precision > 0.99 and result.accuracy > 0.9
    assert vggnet.load(result.model).task.thresholds == (("red", 0.4),)
    scored = json.loads(command("evaluate", tinted, "--model", result.model, "--label-column", "tags", "--json")[1])
    assert scored["mean_average_precision"] > 0.99 and scored["calibration_error"] < 0.1


def test_numbers_come_out_in_their_own_unit(tinted, recipe, tmp_path):
    settings = recipe | {"task": "regress", "label_column": "grams"}
    result = vggnet.train(tinted, tmp_path / "first", **settings)
    assert result.accuracy is None and result.report.r2 > 0.9 and "R²" in str(result)
    scored = vggnet.evaluate(tinted, result.model, label_column="grams").report
    assert scored.mean_absolute_error == pytest.approx(result.report.mean_absolute_error, rel=1e-3)
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(tinted, tmp_path / "resumed", progress=stop_after(3), **settings)
    vggnet.train(tinted, tmp_path / "resumed", **settings)
    assert_same_weights(tmp_path / "resumed", tmp_path / "first")
    again = vggnet.train(tinted, tmp_path / "again", model=result.model, task="regress", label_column="grams", epochs=2)
    assert again.report.r2 > 0.9


def test_an_image_folder_trains_as_its_files_do_and_gets_a_report(data, tmp_path, monkeypatch):
    files = vggnet.train(data, tmp_path / "files", "modern", **TINY)
    train, val = (ImageFolder(data / part, transforms.ToTensor()) for part in ("train", "val"))
    val.samples[0] = val.samples[0][0], 1  # so that there is a mistake to show
    monkeypatch.setattr(scoring, "save_report", save_report)
    result = vggnet.train(train, tmp_path / "dataset", "modern", val=val, **TINY)
    assert result.labels == sorted(COLOURS) and result.accuracy < 1
    assert [epoch.loss for epoch in result.epochs] == [epoch.loss for epoch in files.epochs]
    assert {"report.html", "roc.png", "mistakes.png"} <= {path.name for path in (tmp_path / "dataset").iterdir()}
    assert "$[blue]$" in str(result) and "<table" in result._repr_html_() and len(repr(result)) < 200


def test_tensors_with_numbers(tmp_path):
    levels = torch.linspace(0.2, 0.8, 64)
    dataset = TensorDataset(levels.view(-1, 1, 1, 1).expand(-1, 1, 8, 8), torch.stack([levels, -100 * levels], 1))
    result = vggnet.train(dataset, tmp_path, "modern", task="regress", holdout=0.25, epochs=15, **SMALLEST)
    assert (result.labels, result.val_images) == (["0", "1"], 16) and result.report.r2 > 0.8


def test_a_transform_changes_the_training_images_alone(data, tmp_path):
    swap = transforms.Compose([transforms.Resize(20), transforms.ToTensor(), lambda x: x[[1, 0, 2]]])
    result = vggnet.train(data, tmp_path, "modern", transform=swap, keep="last", **TINY | {"epochs": 6})
    assert [row.recall for row in result.report.per_class] == [1, 0, 0]  # it has learnt red as green


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (torch.arange(8) % 2, {"transform": lambda image: torch.randn(3, 8, 8)}, "leave Normalize out"),
        (torch.rand(8), {}, 'task="regress"'),
        (torch.rand(8, 2), {"task": "multi-label"}, "a 0 or a 1"),
        (torch.full([8], torch.nan), {"task": "regress"}, "finite numbers"),
        (torch.arange(8) % 2, {"thresholds": {"2": 0.3}}, "no such label"),
        (torch.arange(8) % 2, {"group_column": "patient"}, "neither boxes nor groups"),
    ],
)
def test_mistakes_with_a_data_set_are_explained(tmp_path, labels, options, cause):
    with pytest.raises(vggnet.VGGError, match=cause):
        vggnet.train(TensorDataset(torch.rand(8, 3, 8, 8), labels), tmp_path, "modern", **SMALLEST | options)
