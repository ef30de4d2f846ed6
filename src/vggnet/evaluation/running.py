"""Classifying a data set."""

import os
from pathlib import Path
from typing import Unpack

from vggnet import datasets
from vggnet.classify import Classifier
from vggnet.ensemble import Models, Viewing
from vggnet.errors import PictureError, VGGError
from vggnet.evaluation.journal import Journal
from vggnet.evaluation.report import Evaluation, Outcome
from vggnet.tracking import Tracker, untracked


def evaluate(
    folder: str | os.PathLike[str],
    model: Models = "vgg16",
    *,
    labels: str | os.PathLike[str] | None = None,
    progress: Tracker = untracked,
    **viewing: Unpack[Viewing],
) -> Evaluation:
    """Errors on class folders, or on the pictures that the table `labels` names.

    If the folder holds `train`, its `val` is used, or else its `test`. A call that was interrupted goes on from where
    it stopped.
    """
    folder, dataset = _open(Path(folder).expanduser(), labels)
    classifier = Classifier(model, **viewing)
    try:
        classes = datasets.match_labels((example.label for example in dataset.examples), classifier.labels)
    except VGGError as error:
        source = labels or f"with no --labels, the folders in {folder} are the labels"
        raise VGGError(f"{source}: {error}") from None

    unreadable = []
    with Journal(folder, classifier) as journal:
        predictions = {path: journal.recall(path) for path, _ in dataset.examples}
        to_do = [path for path, known in predictions.items() if not known]
        for path, (_, result) in zip(to_do, progress(classifier.each(to_do), total=len(to_do)), strict=True):
            if isinstance(result, PictureError):
                unreadable.append((path, str(result)))
            else:
                predictions[path] = result
                journal.record(path, result)

    outcomes = [
        Outcome(path, classes[label], predictions[path]) for path, label in dataset.examples if predictions[path]
    ]
    if not outcomes:
        raise VGGError(f"none of the pictures could be read; the first is {': '.join(map(str, unreadable[0]))}")
    return Evaluation(
        folder=folder,
        protocols=[(member.name, member.protocol) for member in classifier.members],
        class_names=[label.name for label in classifier.labels],
        outcomes=outcomes,
        unreadable=unreadable,
        unlabelled=dataset.unlabelled,
        absent=list(dataset.absent),
        resumed=len(predictions) - len(to_do),
    )


def _open(folder: Path, labels: str | os.PathLike[str] | None) -> tuple[Path, datasets.Dataset]:
    if splits := datasets.splits(folder):
        if splits.keys() == {"train"}:
            raise VGGError(
                f"{folder} has no val or test folder: to score the training pictures, give {splits['train']}"
            )
        folder = splits.get("val") or splits["test"]
    dataset = (
        datasets.from_folders(folder) if labels is None else datasets.from_table(folder, Path(labels).expanduser())
    )
    if not dataset.examples:
        raise VGGError(f"no picture in {folder} has a label: put them in class folders, or give a table with --labels")
    return folder, dataset
