"""The default fine-tuning beside linear models on frozen features, scored on images that chose nothing.

python benchmarks/finetune.py flowers/ cells/
python benchmarks/finetune.py bccd/ --task regress --label-column red_cells

Each folder has `train` and `test`, as subfolders or in its table. The linear models get the best of several penalties
as the test images judge them, which favours those models.
"""

import argparse
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, balanced_accuracy_score, r2_score
from sklearn.multiclass import OneVsRestClassifier

import vggnet
from vggnet import datasets
from vggnet.tasks.ensemble import Ensemble

MEASURES = {"classify": "mean_class_recall", "multi-label": "mean_average_precision", "regress": "r2"}
LAYERS = "pool5", "relu6", "relu7"
PENALTIES = 0.01, 0.1, 1


def descriptors(paths):
    """Return the unit-length descriptors of each of `LAYERS`, from one dense and mirrored pass."""
    ensemble = Ensemble("vgg16", {"protocol": "dense"})

    def pooled(member, views):
        return zip(*(maps.mean((2, 3)) for maps in ensemble.activations(member, views, LAYERS).values()), strict=True)

    images = [[view.value for view in image.members[0].flat()] for _, image in ensemble.map_views(pooled, paths)]
    means = {name: np.mean([[view[i] for view in views] for views in images], 1) for i, name in enumerate(LAYERS)}
    return {name: rows / np.linalg.norm(rows, axis=1, keepdims=True) for name, rows in means.items()}


def linear_scores(folder, task, label_column):
    """Return the test score of a linear model on each layer. Classes are weighted to count the same."""
    if task == "classify":
        train, test = (datasets.from_folders(datasets.splits(folder)[split]).examples for split in ("train", "test"))
        y, truth = ([label for _, label in part] for part in (train, test))
    else:
        data = datasets.from_labels(folder, folder, task=task, label_column=label_column)
        train, test = data.of_split("train"), data.of_split("test")
        y, truth = (
            np.array([[data.targets[path].get(name, 0) for name in data.target_names] for path, _ in part])
            for part in (train, test)
        )

    def score(x, x_test, alpha):
        if task == "regress":
            return r2_score(truth, Ridge(alpha).fit(x, y).predict(x_test))
        if task == "multi-label":
            model = OneVsRestClassifier(LogisticRegression(alpha=alpha)).fit(x, y)
            return average_precision_score(truth, model.decision_function(x_test))
        model = LogisticRegression(alpha=alpha, class_weight="balanced").fit(x, y)
        return balanced_accuracy_score(truth, model.predict(x_test))

    features = descriptors([path for path, _ in train + test])
    return {name: max(score(*np.split(x, [len(train)]), alpha) for alpha in PENALTIES) for name, x in features.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--task", choices=MEASURES, default="classify")
    parser.add_argument("--label-column")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--peers", nargs="*", choices=["svm", "linear"], default=["svm", "linear"])
    parser.add_argument("--set", default="", help="settings, as lines of TOML")
    arguments = parser.parse_args()
    task, column, settings = arguments.task, arguments.label_column, tomllib.loads(arguments.set)

    def report(folder, name, model, start):
        seconds = time.perf_counter() - start
        result = vggnet.evaluate(folder, model, label_column=column).report
        calibration = f", calibration error {result.calibration_error:.1%}" if task != "regress" else ""
        print(f"{folder.name}, {name}: {getattr(result, MEASURES[task]):.1%}{calibration}, {seconds:.0f} s", flush=True)

    print(MEASURES[task].replace("_", " "))
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as run:
            if "linear" in arguments.peers:
                scores = linear_scores(folder, task, column)
                print(f"{folder.name}, linear:", ", ".join(f"{name} {score:.1%}" for name, score in scores.items()))
            if "svm" in arguments.peers and task == "classify":
                start, model = time.perf_counter(), Path(run, "svm.safetensors")
                vggnet.train_svm(folder, model)
                report(folder, "SVM", model, start)
            for seed in arguments.seeds:
                start, options = time.perf_counter(), {"task": task, "label_column": column, "seed": seed} | settings
                result = vggnet.train(folder, run, overwrite=True, say=lambda _: None, **options)
                report(folder, f"seed {seed}", result.model, start)


if __name__ == "__main__":
    main()
