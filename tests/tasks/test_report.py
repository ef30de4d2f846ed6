"""Reports from arrays, against scikit-learn on the plain columns and against simulation."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest, bootstrap, norm
from sklearn import metrics as oracle
from sklearn.calibration import calibration_curve
from support import CAT, random_net, write_noise

import vggnet
from vggnet import datasets
from vggnet.architecture import Architecture, Conv, FullyConnected, MaxPool, ReLU
from vggnet.plots import report as plots
from vggnet.tasks.ensemble import Ensemble
from vggnet.tasks.evaluate.metrics import Calibration, Ranking
from vggnet.tasks.evaluate.report import Report
from vggnet.tasks.evaluate.report_files import REPORT_FILES, save_report
from vggnet.tasks.locate.locator import image_heat
from vggnet.weights import Task

NAMES = ["<b>ant", "=1+1", r"$\oops$", "_dog\x1b"]


def random_report(task="classify", images=200, labels=NAMES, used=None, thresholds=()):
    """A model that is right more often than not. Only the first `used` labels have images."""
    rng, task, shape = np.random.default_rng(0), Task(task, thresholds), (images, len(labels))
    truth = np.eye(len(labels))[rng.integers(used or len(labels), size=images)]
    if task.name != "classify":
        truth = rng.normal(size=shape) if task.name == "regress" else (rng.random(shape) < 0.3) * 1.0
    scores = (2 * truth - 1 + rng.normal(size=shape)).round(1)  # with ties
    return Report(task, labels, [CAT] * images, truth, task.outputs(scores))


@pytest.mark.parametrize(("task", "count"), [("classify", 4), ("classify", 2), ("multi-label", 4), ("multi-label", 1)])
def test_figures_against_scikit_learn_and_scipy(task, count):
    report = random_report(task, labels=NAMES[:count])
    outputs = report.outputs
    decisions = outputs >= 0.5 if task == "multi-label" else np.eye(count, dtype=bool)[outputs.argmax(1)]
    for row, truth, decided, scores in zip(report.per_class, report.truth.T, decisions.T, outputs.T, strict=True):
        expected = oracle.precision_recall_fscore_support(truth, decided, average="binary")[:3]
        assert (row.precision, row.recall, row.f1) == pytest.approx(expected)
        assert row.auc == pytest.approx(oracle.roc_auc_score(truth, scores))
        assert row.average_precision == pytest.approx(oracle.average_precision_score(truth, scores))
        for interval, total in (row.recall_interval, row.images), (row.precision_interval, row.predicted):
            assert interval == pytest.approx(binomtest((truth & decided).sum(), total).proportion_ci(method="wilson"))
        resampled = bootstrap(
            (truth, decided), lambda t, d, axis: 2 * (t & d).sum(axis) / (t.sum(axis) + d.sum(axis)), paired=True, rng=0
        )
        assert row.f1_interval == pytest.approx(resampled.confidence_interval, abs=0.015)
    assert report.mean_average_precision == pytest.approx(oracle.average_precision_score(report.truth, outputs))
    assert report.accuracy == oracle.accuracy_score(report.truth, decisions)


def test_merging_negatives_leaves_the_roc_curve():
    report = random_report("multi-label")
    ours = report.rankings[0].roc_curve
    false_rate, true_rate, _ = oracle.roc_curve(report.truth[:, 0], report.outputs[:, 0])
    grid = np.linspace(0, 1, 997)[1:-1]
    np.testing.assert_allclose(np.interp(grid, *ours), np.interp(grid, false_rate, true_rate), atol=1e-12)


@pytest.mark.parametrize(("positives", "negatives", "shift", "mislabelled"), [(5, 5, 2, 0), (40, 400, 4, 0.15)])
def test_the_interval_of_auc_covers_the_truth(positives, negatives, shift, mislabelled):
    rng, truth = np.random.default_rng(0), np.arange(positives + negatives) < positives
    area = (1 - mislabelled) * norm.cdf(shift / 2**0.5) + mislabelled / 2
    draws = (rng.normal(shift * truth * (rng.random(len(truth)) >= mislabelled)) for _ in range(150))
    low, high = np.transpose([Ranking(truth, scores).auc.interval for scores in draws])
    assert np.mean((low <= area) & (area <= high)) > 0.9
    assert np.mean(high - low) < 1 / positives**0.5 + 0.05


def test_calibration_error_and_what_chance_gives():
    report = random_report()
    right, stated = report.outputs.argmax(1) == report.truth.argmax(1), report.outputs.max(1)
    observed, mean = calibration_curve(right, stated, n_bins=10, strategy="uniform")
    counts = np.unique((stated * 10).astype(int), return_counts=True)[1]
    assert report.calibration_error == pytest.approx(abs(observed - mean) @ counts / 200)
    rng = np.random.default_rng(0)
    perfect = np.mean([Calibration.of(rng.random(200) < stated, stated).error for _ in range(300)])
    assert report.calibration.error_by_chance == pytest.approx(perfect, rel=0.1)


def test_regression_against_scikit_learn_and_scipy():
    base = random_report("regress", labels=NAMES[:2])
    truth, outputs = base.truth + 1e8, base.truth + base.outputs / 4 + 1e8
    report = Report(base.task, base.labels, base.paths, truth, outputs)
    assert report.r2 == pytest.approx(oracle.r2_score(truth, outputs))
    assert report.mean_absolute_error == pytest.approx(oracle.mean_absolute_error(truth, outputs))

    def figures(true, predicted, axis):
        errors = predicted - true
        return np.stack([1 - (errors**2).mean(axis) / true.var(axis), abs(errors).mean(axis)])

    ends = bootstrap((truth[:, 1], outputs[:, 1]), figures, paired=True, method="percentile", rng=0).confidence_interval
    row = report.per_output[1]
    np.testing.assert_allclose([row.r2_interval, row.mean_absolute_error_interval], np.transpose(ends), atol=0.015)


@pytest.mark.parametrize("images, has_interval", [(2, False), (9, False), (10, True)])
def test_a_bootstrap_interval_needs_ten_images(images, has_interval):
    row = random_report("regress", images).per_output[0]
    assert row.r2 is not None
    assert (row.r2_interval is not None, row.mean_absolute_error_interval is not None) == (has_interval,) * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["classify", "multi-label", "regress"])
@pytest.mark.parametrize("images", [1, 2])
def test_what_few_images_do_not_define_is_none(task, images):
    report = random_report(task, images, used=1)
    data = json.loads(json.dumps(report.as_data(), allow_nan=False))
    assert "nan" not in report.text() and "None" not in report.text()
    if task == "classify":
        assert [(row["images"], row["auc"]) for row in data["per_class"]] == [(images, None), *[(0, None)] * 3]
        assert data["per_class"][1]["recall"] is None
    elif task == "regress":
        assert (data["r2"] is None) == (images == 1)


def test_many_classes_stay_short():
    report = random_report(images=150, labels=[f"class {i} " * 9 for i in range(300)], used=40)
    lines = report.text().splitlines()
    assert len(lines) < 20 and max(map(len, lines)) < 100
    shown = [float(row[4].split()[0]) for row in report.table().rows]
    assert shown == pytest.approx(sorted(100 * row.f1 for row in report.per_class if row.images)[:10], abs=0.05)
    curves = [plots.Curve(f"_{i}", i / 300, ([0, 1], [0, 1]), None) for i in range(300)]
    legend = [text.get_text().strip() for text in plots.roc(curves[::-1]).axes[0].get_legend().texts]
    assert legend == ["99 of the others", *(f"_{i}: {i / 300:.3f}" for i in range(5))]


def test_names_stay_text():
    report = random_report()
    assert "\x1b" not in report.text()
    assert "&lt;b&gt;ant" in report._repr_html_() and "<b>" not in report._repr_html_()


@pytest.mark.parametrize(
    ("task", "truth", "outputs", "expected"),
    [
        (
            Task(thresholds=(("b", 0.2),)),
            [[1, 0], [0, 1], [0, 1], [1, 0]],
            [[0.7, 0.3], [0.7, 0.3], [0.9, 0.1], [0.4, 0.6]],
            [(2, 0, "true: b", "predicted: a (90%)"), (3, 1, "true: a", "predicted: b (60%)"), (0, 1)],
        ),
        (
            Task("multi-label"),
            [[1, 1], [0, 0], [1, 0]],
            [[0.4, 0.1], [0.95, 0.6], [0.5, 0.4]],
            [(1, 0, "true: no label", "wrongly found: a (95%)"), (0, 1, "true: a, b", "missed: b (10%)")],
        ),
        (
            Task("regress"),
            [[0, 0], [1, 1000], [2, 2000]],
            [[0, 100], [1.5, 1100], [2, 2000]],
            [(1, 0, "true a: 1", "predicted: 1.5"), (0, 1, "true b: 0", "predicted: 100")],
        ),
    ],
)
def test_the_worst_mistakes_come_first(task, truth, outputs, expected):
    mistakes = Report(task, ["a", "b"], [CAT] * len(truth), truth, outputs).worst_mistakes(12)
    assert [mistake[: len(fields)] for mistake, fields in zip(mistakes, expected, strict=True)] == expected


def test_the_sheet_has_the_heat_of_the_wrong_class_by_each_images_own_model(tmp_path, monkeypatch):
    sheets = []
    monkeypatch.setattr(plots, "mistakes", lambda panels, draw=plots.mistakes: sheets.append(panels) or draw(panels))
    monkeypatch.setattr("vggnet.tasks.evaluate.report_files._figures", lambda report: ())
    paths = [write_noise(tmp_path / "1.png"), write_noise(tmp_path / "2.png", 2), tmp_path / "gone.png"]
    nets = [random_net(width=1 / 8, size=64, labels=["a", "b"], seed=seed) for seed in range(2)]
    report = Report(Task(), ["a", "b"], paths, [[1, 0], [0, 1], [0, 1]], [[0.1, 0.9], [0.8, 0.2], [0.7, 0.3]])
    save_report(report, tmp_path, dict(zip(paths, [*nets, nets[0]], strict=True)))
    (panels,) = sheets
    for panel, path, net, wrong in zip(panels, paths, nets, "ba", strict=False):
        assert panel.heat.max() == 1
        np.testing.assert_array_equal(panel.heat, vggnet.Locator(net).heat(path, wrong)[0])
    assert (panels[2].image, panels[2].truth) == (None, "true: b")


def test_an_oblong_model_has_heat_for_an_upright_image(tmp_path):
    trunk = Conv("conv1_1", channels=4), ReLU("relu1_1"), MaxPool("pool1")
    net = random_net(
        Architecture("oblong", (*trunk, FullyConnected("fc8", channels=2, kernel=4, kernel_width=8)), 8, image_width=16)
    )
    heat = image_heat(Ensemble(net, {}), write_noise(tmp_path / "1.png", size=(90, 30)), [0, 1])
    assert (heat.shape, heat.max()) == ((2, 54, 18), 1)


def test_the_files_replace_an_earlier_report_and_are_never_data(tmp_path):
    photos = [write_noise(tmp_path / name) for name in ("ant/roc.png", "bee/1.png")]
    folder = tmp_path / "report"
    save_report(random_report(images=12), folder, None)
    assert {path.name for path in folder.iterdir()} == set(REPORT_FILES) - {"predicted_against_true.png"}
    assert all(Image.open(path).width > 400 for path in folder.glob("*.png"))
    with (folder / "per_class.csv").open(encoding="utf-8-sig") as file:
        row = list(csv.DictReader(file))[1]
    assert row["label"] == "'=1+1" and float(row["f1_low"]) < float(row["f1"]) <= float(row["f1_high"])
    assert [example.path for example in datasets.from_folders(tmp_path).examples] == photos

    save_report(random_report("regress", 2, NAMES[:1]), folder, None)
    plotted = {path.name for path in folder.glob("*.png")}
    assert plotted == {"predicted_against_true.png", "mistakes.png"}
    assert all(f'src="{name}"' in Path(folder, "report.html").read_text("utf-8") for name in plotted)
