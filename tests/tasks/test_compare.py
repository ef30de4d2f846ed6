import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peers.losses import authors_dists
from PIL import Image
from support import rescaled, write_noise
from torchvision.transforms import functional

import vggnet
from vggnet.tasks.compare import pair_by_name


@pytest.fixture(autouse=True)
def same_threads(monkeypatch):
    """The command's setting would outlast the test."""
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)


@pytest.mark.parametrize(("metric", "loss"), [("lpips", vggnet.LPIPS), ("DISTS", vggnet.DISTS)])
def test_files_give_the_losss_value(tmp_path, metric, loss):
    files = [write_noise(tmp_path / f"{seed}.png", seed) for seed in (0, 1)]
    expected = loss(value_range=(0, 1))(*(rescaled(file, 40)[None] for file in files))
    torch.testing.assert_close(vggnet.Comparer(metric)(*files), expected.item(), rtol=1e-5, atol=0)


def test_pairing_by_name(tmp_path):
    names = {"a": ["one.png", "one.jpg", "sub/Two.PNG", "caf\u00e9.png", "x.png", "x.bmp"]}
    names["b"] = ["one.png", "one.jpg", "sub/two.jpg", "cafe\u0301.png", "x.jpg", "two.png"]
    for folder, files in names.items():
        for name in files:
            write_noise(tmp_path / folder / name)
    pairs, unpaired, _ = pair_by_name(tmp_path / "a", tmp_path / "b")
    assert pairs == sorted(
        (tmp_path / "a" / a, tmp_path / "b" / b) for a, b in zip(names["a"][:4], names["b"], strict=False)
    )
    assert sorted(path.name for path in unpaired) == ["two.png", "x.bmp", "x.jpg", "x.png"]


def test_two_images_and_their_map(command, tmp_path):
    files = [write_noise(tmp_path / f"{seed}.png", seed) for seed in (0, 1)]
    status, out, _ = command("distance", *files, "--map", tmp_path / "map.png")
    assert (status, out) == (0, f"{vggnet.Comparer()(*files):.4f}\n")
    assert Image.open(tmp_path / "map.png").size == (1920, 1080)
    assert command("distance", files[0], tmp_path)[0] == 2


def test_two_folders_with_what_goes_wrong_in_them(command, tmp_path):
    for name, seed in {
        "a/same": 0,
        "b/same": 0,
        "a/other": 0,
        "b/other": 1,
        "a/lone": 0,
        "a/size": 0,
        "a/cut": 0,
    }.items():
        write_noise(tmp_path / f"{name}.png", seed)
    write_noise(tmp_path / "b/size.png", size=(41, 50))
    (tmp_path / "b/cut.png").touch()
    status, out, _ = command("distance", tmp_path / "a", tmp_path / "b", "--json")
    result = json.loads(out)
    cut, other, same, size = result["pairs"]
    assert (status, same["distance"], result["distance"]) == (1, 0, other["distance"] / 2)
    assert "cut.png: the file is empty" in cut["error"]
    assert "50x40 and 50x41" in size["error"]
    assert result["unpaired"] == [str(tmp_path / "a/lone.png")]


def test_several_metrics_are_each_named(command):
    files = [write_noise(Path(folder, "1.png"), seed) for seed, folder in enumerate("ab")]
    expected = {metric: vggnet.Comparer(metric)(*files) for metric in ("dists", "lpips")}
    line = f"dists {expected['dists']:.4f}  lpips {expected['lpips']:.4f}"
    both = "--metric", "DISTS", "--metric", "lpips"
    assert command("distance", "a", "b", *both) == (0, f"{line}  1.png\n{line}  mean of 1\n", "")
    result = json.loads(command("distance", *files, *both, "--json")[1])
    assert result["metrics"] == ["dists", "lpips"]
    assert result["distances"] == result["pairs"][0]["distances"] == pytest.approx(expected)


def touch(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.with_suffix(".png").touch()


@pytest.mark.parametrize(
    ("left", "right", "suffixes", "pairs", "unpaired"),
    [
        ("0001_x4 0002_x4 0003_x4", "0001 0002", [], "0001_x4:0001 0002_x4:0002", "0003_x4"),
        ("1 11", "1x4 11x4 log", [], "1:1x4 11:11x4", "log"),
        ("a_SwinIR_x4 a_b_SwinIR_x4", "a a_b", [], "a_SwinIR_x4:a a_b_SwinIR_x4:a_b", ""),
        ("10 11", "1", [], "", "10 11 1"),
        ("a a_x4", "a", [], "a:a", "a_x4"),
        ("a a_x2 a_X4", "a", ["_x4"], "a_X4:a", ""),
        ("a_SR b_SR", "a_HR b_HR", ["_SR", "_HR"], "a_SR:a_HR b_SR:b_HR", ""),
    ],
)
def test_names_that_differ_by_a_suffix(tmp_path, left, right, suffixes, pairs, unpaired):
    touch(*(tmp_path / "a" / name for name in left.split()), *(tmp_path / "b" / name for name in right.split()))
    pairing = pair_by_name(tmp_path / "a", tmp_path / "b", suffixes)
    assert {f"{a.stem}:{b.stem}" for a, b in pairing.pairs} == set(pairs.split())
    assert [path.stem for path in pairing.unpaired] == unpaired.split()


def test_several_suffixes_are_asked_about(command):
    touch("a/1_x2", "a/1_x4", "b/1")
    status, _, error = command("distance", "a", "b")
    assert (status, error) == (2, "vgg: the names differ by several suffixes (_x2, _x4): choose one with --suffix\n")


def test_a_table_for_a_paper(command):
    names = "1", "2", "3"
    for seed, name in enumerate(names):
        write_noise(Path(f"=out/{name}_x4.png"), seed, size=(50, 70))
        write_noise(Path(f"truth/{name}.png"), 9, colour=(100 + 30 * seed,) * 3, size=(50, 70))

    def prepared(path):
        return functional.to_tensor(functional.resize(Image.open(path).crop((4, 4, 66, 46)), 32))[None]

    dists = authors_dists()
    expected = [dists(prepared(f"=out/{name}_x4.png"), prepared(f"truth/{name}.png")).item() for name in names]
    arguments = "distance", "=out", "truth", "--metric", "lpips", "--metric", "dists@32", "--crop-border", 4
    status, out, error = command(*arguments, "--results", "table.csv")
    assert (status, error) == (0, "vgg: names are paired without the suffix _x4\n")
    assert out.endswith(f"dists@32 {np.mean(expected):.4f} ± {np.std(expected, ddof=1):.4f}  mean of 3\n")
    rows = list(csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["dists@32"]) for row in rows] == pytest.approx(expected, rel=1e-4)
    assert (list(rows[0]), rows[0]["a"]) == (["a", "b", "lpips", "dists@32", "error"], "'=out/1_x4.png")
    result = json.loads(command(*arguments, "--json")[1])
    assert result["deviations"]["dists@32"] == pytest.approx(np.std(expected, ddof=1), rel=1e-3)
    assert command(*arguments, "--results", "table.csv")[0] == 2


def test_wrong_sides_and_borders(command):
    file = write_noise(Path("a.png"))
    assert "as in dists@256" in command("distance", file, file, "--metric", "dists@big")[2]
    status, _, error = command("distance", file, file, "--crop-border", 20)
    assert status == 1 and "a border of 20 leaves nothing of 50x40" in error


def test_dists_says_when_it_differs_from_its_authors_script(command):
    file = write_noise(Path("a.png"), size=(257, 257))
    assert "use --metric dists@256" in command("distance", file, file, "--metric", "dists")[2]
