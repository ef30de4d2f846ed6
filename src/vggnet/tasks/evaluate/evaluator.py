"""Evaluates models on a data set: predicts each chosen image's outputs and boxes, and compares them with the truth."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

import numpy as np

from vggnet.datasets import Annotation
from vggnet.datasets.folders import require_images
from vggnet.errors import PictureError, VGGError
from vggnet.images import UnknownRangeError
from vggnet.tasks.answers import predictions, top_classes
from vggnet.tasks.classify import Classifier
from vggnet.tasks.ensemble import Ensemble
from vggnet.tasks.evaluate.evaluation import TOP, BoxScore, Evaluation, Outcome, require_classes
from vggnet.tasks.evaluate.journal import ImageRecord, Journal
from vggnet.tasks.evaluate.report import Report
from vggnet.tasks.evaluate.report_files import check_report_folder, save_report
from vggnet.tasks.evaluate.selection import Selection, Targets, select, trained_on_notes
from vggnet.tasks.members import InferenceOptions, Models
from vggnet.utils.progress import Progress, no_progress
from vggnet.weights.task import Outputs, Thresholds

MAX_FLOAT64_OUTPUTS = 100
"""More are kept as float32, in which 50,000 images of 1000 classes take 200 MB."""


def evaluate(
    folder: str | os.PathLike[str],
    model: Models = "vgg16",
    *,
    labels: str | os.PathLike[str] | None = None,
    label_column: str | None = None,
    thresholds: Thresholds | None = None,
    report: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
    **options: Unpack[InferenceOptions],
) -> Evaluation:
    """Measure a model's accuracy and other metrics on labelled images.

    - `folder`: class folders, or the images that `labels` describes. Of a split data set, `val` is scored, or else
      `test`.
    - `labels`: a file of labels or boxes, or a folder of those. For a model that predicts boxes, several labels or
      numbers, it is looked for in `folder`. `label_column` chooses a table's column.
    - `report`: a folder for the plots and the sheet of worst mistakes.
    - `progress`: `tqdm.tqdm` shows a progress bar.
    - `model`, `thresholds` and the `options`: as for `Classifier`.

    It returns an `Evaluation`, with `accuracy`, `top1_error`, `top5_error`, `per_class` and the `unreadable` images. A
    multi-label model has `mean_average_precision`, and a regression model `r2` and `mean_absolute_error`. A call that
    was interrupted resumes where it stopped.
    """
    with evaluating(folder, model, labels, label_column, thresholds, report, progress, options) as result:
        return result


@contextmanager
def evaluating(
    folder: str | os.PathLike[str],
    model: Models,
    labels: str | os.PathLike[str] | None,
    label_column: str | None,
    thresholds: Thresholds | None,
    report_folder: str | os.PathLike[str] | None,
    progress: Progress,
    options: InferenceOptions,
    *,
    for_confusion: bool = False,
) -> Iterator[Evaluation]:
    """Do as `evaluate`, but keep the journal until the block ends well, so that a failure to save costs no work."""
    root = Path(folder).expanduser()
    source = Path(labels).expanduser() if labels else None
    require_images(root)
    if source and not source.exists():
        raise VGGError(f"cannot read {source}: there is no such file or folder")
    if report_folder:
        check_report_folder(Path(report_folder).expanduser())
    ensemble = Ensemble(model, options)  # only now, since it may take a download
    classifier = Classifier(ensemble, thresholds=thresholds)
    if for_confusion:
        require_classes(classifier.task, "confusion matrix")
    selection = select(root, source, label_column, classifier)
    with Journal(selection.folder, ensemble.members, bool(selection.dataset.annotations)) as journal:
        result = _evaluation(ensemble, classifier, selection, journal, progress)
        for member in ensemble.members:
            result.notes.extend(trained_on_notes(member.name, root, selection))
        yield result
        if report_folder:
            save_report(result.report, report_folder, ensemble, summary=result.summary())


def _evaluation(
    ensemble: Ensemble, classifier: Classifier, selection: Selection, journal: Journal, progress: Progress
) -> Evaluation:
    folder, dataset, targets = selection
    records, unreadable, resumed = _predict(ensemble, classifier, journal, selection, progress)
    flaws = {
        path: flaw
        for path, annotation in dataset.annotations.items()
        if path in records and (flaw := annotation.flaw(records[path].size))
    }
    valid = {path: annotation for path, annotation in dataset.annotations.items() if path not in flaws}
    paths = [path for path in targets if path in records]
    outputs = np.stack([records[path].outputs for path in paths])
    truth = np.zeros(outputs.shape, float if classifier.task.name == "regress" else bool)
    outcomes = []
    for row, path in zip(truth, paths, strict=True):
        if classifier.task.name == "classify":
            outcomes.append(_score(classifier, path, records[path], targets[path], valid.get(path)))
            row[outcomes[-1].truth] = True
        else:
            row[targets[path]] = list(dataset.targets[path].values()) if dataset.targets else True
    return Evaluation(
        folder=folder,
        protocols=[(member.name, member.protocol) for member in ensemble.members],
        report=Report(classifier.task, classifier.names, paths, truth, outputs),
        outcomes=outcomes,
        unreadable=unreadable,
        flawed=[*dataset.faulty, *flaws.items()],
        unlabelled=dataset.unlabelled,
        absent=list(dataset.absent),
        resumed=resumed,
        notes=list(dataset.notes),
    )


def _predict(
    ensemble: Ensemble, classifier: Classifier, journal: Journal, selection: Selection, progress: Progress
) -> tuple[dict[Path, ImageRecord], list[tuple[Path, str]], int]:
    """Return each readable image's record, the other images with their causes, and how many records were resumed."""
    targets, with_boxes = selection.targets, bool(selection.dataset.annotations)
    records = {}
    for path, target in targets.items():
        record = journal.lookup(path)
        if record and (not with_boxes or record.boxes.keys() >= set(_to_locate(classifier, record.outputs, target))):
            records[path] = record
    pending = {path: target for path, target in targets.items() if path not in records}
    results = _locate(ensemble, classifier, pending) if with_boxes else _classify(classifier, pending)
    unreadable = []
    for path, result in zip(pending, progress(results, total=len(pending)), strict=True):
        if isinstance(result, UnknownRangeError):  # the image is not damaged, and the figures would be wrong without it
            raise UnknownRangeError(f"{path}: {result}")
        if isinstance(result, PictureError):
            unreadable.append((path, str(result)))
        else:
            records[path] = result
            journal.append(path, result)
    if not records:
        raise VGGError("none of the images could be read; the first is {}: {}".format(*unreadable[0]))
    return records, unreadable, len(targets) - len(pending)


def _classify(classifier: Classifier, targets: Targets) -> Iterator[ImageRecord | PictureError]:
    for _, result in classifier.outputs(list(targets)):
        yield result if isinstance(result, PictureError) else ImageRecord(_compact(result), size=(0, 0), boxes={})


def _locate(ensemble: Ensemble, classifier: Classifier, targets: Targets) -> Iterator[ImageRecord | PictureError]:
    """Yield each image's probabilities, with the boxes that its score needs."""
    from vggnet.tasks.locate.locator import Locator  # which imports SciPy

    for target, (_, image) in zip(targets.values(), Locator(ensemble).score_each(list(targets)), strict=True):
        if isinstance(image, PictureError):
            yield image
            continue
        outputs = _compact(image.probabilities)
        located = image.locate(_to_locate(classifier, outputs, target))
        yield ImageRecord(outputs, image.size, {item.index: item.box for item in located})


def _to_locate(classifier: Classifier, probabilities: Outputs, target: Sequence[int]) -> list[int]:
    """Return an image's top classes and its true ones."""
    return list(dict.fromkeys([*top_classes(classifier.task, classifier.names, probabilities, TOP), *target]))


def _compact(outputs: Outputs) -> Outputs:
    return outputs.astype(np.float32) if len(outputs) > MAX_FLOAT64_OUTPUTS else outputs


def _score(
    classifier: Classifier, path: Path, record: ImageRecord, target: Sequence[int], annotation: Annotation | None
) -> Outcome:
    """Compare an image's predictions with its true classes, and with its annotated boxes if it has any."""
    predicted = predictions(classifier.task, classifier.names, record.outputs, TOP)
    top = [prediction.index for prediction in predicted]
    truth = next((index for index in top if index in target), target[0])
    if not annotation:
        return Outcome(path, truth, predicted)

    def overlap(index: int) -> float:
        names = [name for name, true_index in zip(annotation.labels, target, strict=True) if true_index == index]
        return annotation.overlap(names, record.boxes[index])

    score = BoxScore([record.boxes[index] for index in top], list(map(overlap, top)), overlap(target[0]))
    return Outcome(path, truth, predicted, score)
