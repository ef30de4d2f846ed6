"""Files that earlier releases saved still open, with the same results.

Those in data/release1 were written by the first release, and its results are in results.json. Never make them again:
a new format gets new files beside them.
"""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from support import ROOT, relative_error

import vggnet
from vggnet.architecture import Architecture, Conv, ReLU
from vggnet.tasks.evaluate.journal import fingerprint
from vggnet.weights import Convention, Model

STORED = ROOT / "tests/data/release1"
MODEL = STORED / "model.safetensors"
SETTINGS = {"model": "vgg11", "blocks": [1], "width": 1 / 16, "size": 8, "epochs": 4, "batch": 4, "holdout": 0.4}


def write_images(folder):
    """Ramps, in a format whose files' lengths depend on no encoder."""
    for i in range(10):
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{'ab'[i % 2]}/{i}.ppm").write_bytes(
            b"P6 8 8 255\n" + bytes((i + 1) * value % 256 for value in range(8 * 8 * 3))
        )
    return folder


def perceptual_loss():
    return vggnet.PerceptualLoss(["relu1_1", "conv2_1"], style=["relu1_1"], model=MODEL, value_range=(0, 1))


def waves(frequency):
    return (torch.arange(3 * 8 * 8.0) * frequency).sin().reshape(1, 3, 8, 8) / 2 + 0.5


@pytest.fixture(scope="module")
def results():
    return json.loads((STORED / "results.json").read_text())


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


def assert_same_run(result, expected):
    np.testing.assert_allclose([(one.loss, one.val_loss) for one in result.epochs], expected["losses"], rtol=1e-4)
    assert result.best.epoch == expected["best"]
    assert relative_error(vggnet.load(result.model)(waves(1)), expected["scores"]) < 1e-4


@pytest.mark.parametrize("name", ["model", "svm"])
def test_a_model_gives_the_same_probabilities(images, results, name):
    (predictions,) = vggnet.Classifier(STORED / f"{name}.safetensors")([images / "b/3.ppm"], top=2)
    assert {one.label: one.probability for one in predictions} == pytest.approx(results[name], abs=1e-5)


@pytest.mark.parametrize("name", ["midway", "last_step"])
def test_a_checkpoint_goes_on_to_the_same_model(images, results, tmp_path, name):
    run, lines = shutil.copytree(STORED / name, tmp_path / "run"), []
    result = vggnet.train(images, run, "modern", say=lines.append, **SETTINGS)
    assert f"going on after step {2 if name == 'midway' else 4}" in "\n".join(lines)
    assert_same_run(result, results["run"])
    assert result.accuracy_interval[0] <= result.accuracy <= result.accuracy_interval[1]
    assert [path.name for path in run.glob("*.safetensors")] == ["model.safetensors"]


def test_a_checkpoint_of_format_2_goes_on_to_the_same_model(images, tmp_path):
    run, lines = shutil.copytree(ROOT / "tests/data/checkpoint2", tmp_path / "run"), []
    result = vggnet.train(images, run, run / "recipe.toml", say=lines.append)
    assert "going on after step 2" in "\n".join(lines) and result.recipe.calibrate
    assert (
        relative_error(vggnet.load(result.model)(waves(1)), np.load(ROOT / "tests/data/checkpoint2_scores.npy")) < 1e-3
    )


def test_a_recipe_repeats_its_run(images, results, tmp_path):
    result = vggnet.train(images, tmp_path, STORED / "recipe.toml")
    assert json.loads(json.dumps(asdict(result.recipe))).items() >= results["recipe"].items()
    assert_same_run(result, results["run"])


def test_an_architecture_file_describes_the_stored_model():
    assert vggnet.create(STORED / "architecture.json").architecture == vggnet.load(MODEL).architecture


def test_descriptors_match_those_of_today(images):
    with np.load(STORED / "descriptors.npz") as stored:
        today = vggnet.embed([images / path for path in stored["paths"]], MODEL, scales=[8, 12])
        assert relative_error(today.descriptors, stored["descriptors"]) < 2e-5


def test_an_encoded_target_gives_the_same_loss(results):
    target = torch.load(STORED / "target.pt", weights_only=True)
    assert perceptual_loss()(waves(1), target).item() == pytest.approx(results["loss"], rel=1e-4)


@pytest.mark.parametrize("version", [3, 4])
def test_a_grey_dilated_model_and_an_oblong_one(version):
    net = vggnet.load(ROOT / f"tests/data/version{version}.safetensors")
    shape = net.architecture.input_shape
    x, expected = (
        waves(1).flatten()[: np.prod(shape)].reshape(1, *shape),
        ROOT / f"tests/data/version{version}_scores.npy",
    )
    assert max(relative_error(one(x), np.load(expected)) for one in (net, vggnet.freeze(net))) < 2e-5


def test_a_float16_model_with_several_labels_and_a_threshold(images):
    classifier = vggnet.Classifier(ROOT / "tests/data/version5.safetensors")
    ((_, probabilities),) = classifier.outputs([images / "b/3.ppm"])
    assert (classifier.task.name, classifier.task.thresholds) == ("multi-label", (("b", 0.25),))
    np.testing.assert_allclose(probabilities, np.load(ROOT / "tests/data/version5_outputs.npy"), atol=1e-5)


def test_a_models_fingerprint_stays_the_same():
    """A run that began from a network names its starting file by this hash, and resumes only under the same name."""
    architecture = Architecture("tiny", (Conv("conv", channels=2), ReLU("relu")), 8)
    tensors = {key: np.ones(shape, np.float32) for key, shape in architecture.tensor_shapes.items()}
    assert fingerprint(Model(architecture, tensors, Convention(), ())).startswith("d4244591c4ec")
