"""Calibration and balance: against known answers, and in whole runs."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from support import random_net, relative_error, rescaled, write_noise
from training_runs import SMALLEST

import vggnet
from vggnet.training import probe
from vggnet.training.calibration import Calibration, Calibrator, with_rescaled_scores


def test_a_known_temperature_and_lean_are_found():
    generator = np.random.default_rng(0)
    counts = np.array([100.0, 10, 30])
    calibrator = Calibrator.for_counts(counts, 140, multi_label=False, balance=False)
    true = generator.normal(0, 2, (100_000, 3))
    truth = generator.multinomial(1, softmax(true, axis=1)).astype(float)
    assert calibrator.fit(true / 3 + 0.5 * calibrator.log_odds, truth) == pytest.approx((3, 0.5), rel=0.05)

    calibrator = Calibrator.for_counts(counts, 140, multi_label=True, balance=False)
    flags = (generator.random(true.shape) < expit(true)).astype(float)
    assert calibrator.fit(true * 2 + 0.5 * calibrator.log_odds, flags) == pytest.approx((0.5, 0.5), rel=0.05)


def test_a_few_images_that_are_all_right_stay_near_the_prior():
    calibrator = Calibrator.for_counts(np.array([9.0, 9]), 18, multi_label=False, balance=True)
    assert 2 < calibrator.fit(np.eye(2), np.eye(2), Calibration(2)).gain < 2.2


def test_one_wrong_label_among_a_few_does_not_decide_the_temperature():
    calibrator = Calibrator.for_counts(np.array([9.0, 9]), 18, multi_label=False, balance=True)
    scores, truth = 4 * np.eye(2)[[0, 0, 0, 1, 1, 1]], np.eye(2)[[0, 0, 1, 1, 1, 1]]
    assert calibrator.fit(scores, truth, Calibration(2)).gain > 1.8


def test_the_output_layer_ends_as_a_linear_model_of_the_tuned_descriptors(data, base, tmp_path):
    result = vggnet.train(data, tmp_path, model=base, epochs=1, calibrate=False)
    paths = sorted(data.glob("train/*/*"))
    x = vggnet.embed(paths, result.model, scales=result.protocol.scales, mirror=True).descriptors.astype(float)
    regression = LogisticRegression(alpha=probe.REFIT_PENALTY * x.var(axis=0).sum(), fit_intercept=False, tol=1e-8)
    expected = regression.fit(x, [path.parent.name for path in paths]).coef_.ravel()
    actual = vggnet.load(result.model).fc8.weight.detach().flatten()
    assert np.corrcoef(actual, expected)[0, 1] > 0.999


@pytest.mark.parametrize("name", ["vgg11", "vgg11_bn"])
def test_rescaled_scores(name):
    net, x = random_net(name, width=1 / 16, size=32, classes=2).eval(), torch.rand(2, 3, 40, 40)
    rescaled_net = type(net).from_model(with_rescaled_scores(net.to_model(), [2, -3], [10, 0]))
    assert relative_error(rescaled_net(x), net(x) * torch.tensor([2, -3]) + torch.tensor([10, 0])) < 1e-5


def test_a_probe_in_the_span_of_few_images_equals_one_on_all_features():
    generator = np.random.default_rng(0)
    features, flags = generator.random((20, 50)), generator.integers(2, size=(20, 1)).astype(float)
    spread = np.sqrt(features.var(axis=0).sum())
    expected = LogisticRegression(alpha=probe.PENALTY * spread**2, tol=1e-9, max_iter=9999).fit(features, flags[:, 0])
    weight, bias = probe.Span(features).fit(probe._fit_labels, flags)
    assert relative_error(weight, expected.coef_) < 1e-2 and bias == pytest.approx(expected.intercept_, abs=0.05)


def write_shades(folder, counts, seed):
    """Two classes of grey squares, whose levels overlap: at best, 84% of each can be told."""
    generator = np.random.default_rng(seed)
    for label, mean, count in zip(("common", "rare"), (100, 140), counts, strict=True):
        for i, level in enumerate(generator.normal(mean, 20, count).clip(30, 220)):
            write_noise(folder / label / f"{i}.png", 1000 * seed + i, int(level), (8, 8))
    return folder


def test_a_rare_class_is_found_with_calibrated_probabilities(tmp_path):
    write_shades(tmp_path / "data/train", (200, 20), 0)
    write_shades(tmp_path / "data/val", (200, 200), 1)
    test, settings = write_shades(tmp_path / "test", (300, 300), 2), SMALLEST | {"epochs": 4, "batch": 32}
    report = vggnet.evaluate(test, vggnet.train(tmp_path / "data", tmp_path / "run", "modern", **settings).model).report
    assert report.mean_class_recall > 0.8 and report.calibration_error < 0.06
    plain = vggnet.train(tmp_path / "data", tmp_path / "plain", "modern", balance=False, calibrate=False, **settings)
    assert vggnet.evaluate(test, plain.model).mean_class_recall < 0.75


def test_with_imbalance_the_epoch_is_chosen_by_mean_class_recall(tmp_path):
    write_shades(tmp_path / "data/train", (40, 8), 0)
    paths = sorted(write_shades(tmp_path / "data/val", (30, 5), 1).glob("*/*"))
    settings, lines = SMALLEST | {"epochs": 4, "calibrate": False}, []
    result = vggnet.train(tmp_path / "data", tmp_path / "run", "modern", say=lines.append, **settings)
    predicted = vggnet.load(result.model)(torch.stack([rescaled(path, 8) for path in paths])).argmax(1)
    recall = balanced_accuracy_score([path.parent.name == "rare" for path in paths], predicted)
    assert recall == pytest.approx(result.best.val_accuracy) == max(epoch.val_accuracy for epoch in result.epochs)
    assert "mean class recall" in lines[-1]
