"""Groups, identical images and cross-validation: no image is scored by a model that has seen it or its kin."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import write_noise
from training_runs import SMALLEST, assert_same_weights, flags, stop_after

import vggnet
from vggnet.training.data.dataset import TrainingData
from vggnet.training.recipes import RecipeOverrides

QUICK = SMALLEST | {"epochs": 2}


@pytest.fixture
def patients(tmp_path):
    """Twelve patients with four near copies each, and labels that say nothing about them."""
    generator, rows = np.random.default_rng(0), ["file,label,patient"]
    for patient in range(12):
        colours = generator.integers(256, size=(2, 2, 3)).repeat(4, 0).repeat(4, 1)
        for view in range(4):
            write_noise(tmp_path / f"scans/{patient}_{view}.png", 4 * patient + view, colours, (8, 8))
            rows.append(f"{patient}_{view}.png,{'ab'[patient % 2]},P{patient}")
    (tmp_path / "scans/labels.csv").write_text("\n".join(rows))
    return tmp_path / "scans"


def patients_of(examples):
    return {path.name.partition("_")[0] for path, _ in examples}


@pytest.mark.parametrize("seed", range(3))
def test_no_split_divides_a_group(patients, seed):
    recipe = RecipeOverrides.parse("modern", {"group_column": "patient", "holdout": 0.35, "seed": seed}).draft()
    whole = TrainingData.find(patients, None, recipe)
    held_out, folds = whole.with_validation(recipe), whole.folds(4, seed)
    for first, second in [held_out.val_halves, *((data.train, data.val) for data in (held_out, *folds))]:
        assert first and second and patients_of(first).isdisjoint(patients_of(second))
    assert len(held_out.val) == 16 and {label for _, label in held_out.val} == {"a", "b"}
    assert sorted(example for fold in folds for example in fold.val) == sorted(whole.train)


def test_folds_by_patient_tell_the_truth_where_folds_by_image_do_not(command, patients, tmp_path):
    call = ["train", patients, "--labels", patients / "labels.csv", "--recipe", "modern", "--folds", 3, "--json"]
    call += [
        *flags(SMALLEST | {"epochs": 8, "blocks": "1,1,1", "width": 0.25}),
        "--no-flip",
        "--overwrite",
        "--out",
        "run",
    ]
    by_image, by_patient = (json.loads(command(*call, *more)[1]) for more in ([], ["--group-column", "patient"]))
    assert by_patient["accuracy"] < 0.6 < 0.8 < by_image["accuracy"]
    assert (
        by_patient["images"] == by_patient["val_images"] == sum(row["images"] for row in by_patient["per_class"]) == 48
    )
    assert [path.name for path in (tmp_path / "run").rglob("*.safetensors")] == ["model.safetensors"]


def test_cross_validation_resumes_in_any_fold_and_leaves_val_alone(data, tmp_path):
    lines = []
    whole = vggnet.train(data, tmp_path / "whole", "modern", folds=2, say=lines.append, **QUICK)
    assert "left for testing: 9 images" in lines and not any("val" in path.parts for path in whole.report.paths)
    for steps in (2, 3, 1, 1):  # in the model's own run, in its last step, and in each fold
        with pytest.raises(KeyboardInterrupt):
            vggnet.train(data, tmp_path / "run", "modern", folds=2, progress=stop_after(steps), **QUICK)
    assert vggnet.train(data, tmp_path / "run", "modern", folds=2, **QUICK).report == whole.report
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_splits_that_cannot_be_honest_are_refused(patients, tmp_path):
    with pytest.raises(vggnet.VGGError, match="too few groups for 13 folds"):
        vggnet.train(patients, tmp_path / "run", "modern", group_column="patient", folds=13, **QUICK)
    table = patients / "labels.csv"
    header, first, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, first.replace(",a,", ",single,"), *rows]))
    with pytest.raises(vggnet.VGGError, match="'single' is all in one fold"):
        vggnet.train(patients, tmp_path / "run", "modern", labels=table, folds=2, **QUICK)
    table.write_text("\n".join([f"{header},split", f"{first},test", *(f"{row},train" for row in rows)]))
    with pytest.raises(vggnet.VGGError, match=r"groups both among.*P0"):
        vggnet.train(patients, tmp_path / "run", "modern", group_column="patient", **QUICK)


def test_identical_images_on_both_sides_are_named(data, tmp_path):
    folder, lines = shutil.copytree(data, tmp_path / "data"), []
    Image.open(folder / "train/red/0.png").save(folder / "val/red/again.bmp")
    result = vggnet.train(folder, tmp_path / "run", "modern", say=lines.append, **QUICK)
    assert result.copies == [[folder / "train/red/0.png", folder / "val/red/again.bmp"]]
    assert any("identical" in line and "train/red/0.png = val/red/again.bmp" in line for line in lines)


@pytest.mark.parametrize("by_table", [False, True])
def test_a_test_image_with_a_copy_in_training_is_named(data, tmp_path, by_table):
    folder, lines = shutil.copytree(data, tmp_path / "data"), []
    (folder / "test/red").mkdir(parents=True, exist_ok=True)
    Image.open(folder / "train/red/0.png").save(folder / "test/red/again.bmp")
    (folder / "test/red/broken.png").write_bytes(b"not an image")
    table = tmp_path / "labels.csv"
    rows = (f"{path.relative_to(folder).as_posix()},{path.parent.name}" for path in folder.glob("*/*/*"))
    table.write_text("\n".join(["file,label", *rows]))
    labels = table if by_table else None
    result = vggnet.train(folder, tmp_path / "run", "modern", labels=labels, say=lines.append, **QUICK)
    assert result.copies == [[folder / "test/red/again.bmp", folder / "train/red/0.png"]] and not result.unreadable
    (note,) = (line for line in lines if "identical" in line)
    assert "testing" in note and "test/red/again.bmp = train/red/0.png" in note


def test_evaluating_on_a_runs_own_images_gets_a_note(data, tmp_path):
    model = vggnet.train(data / "train", tmp_path / "run", "modern", holdout=0.4, **QUICK).model
    (note,) = vggnet.evaluate(data / "train", model).notes
    assert "flatters" in note
    assert not vggnet.evaluate(data / "val", model).notes


def test_a_held_out_image_has_no_copy_in_training(data, tmp_path):
    folder = shutil.copytree(data / "train", tmp_path / "data")
    for path in sorted(folder.glob("*/[0-4].png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    result = vggnet.train(folder, tmp_path / "run", "modern", holdout=0.4, **QUICK)
    held_out = set(result.report.paths)
    assert result.images + len(held_out) == 39 and len(result.copies) == 15
    assert all((first in held_out) == (second in held_out) for first, second in result.copies)
