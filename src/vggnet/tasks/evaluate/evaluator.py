"""Evaluates models on a data set: chooses the images to score, predicts their classes and boxes, and compares."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Unpack

from vggnet import datasets
from vggnet.datasets import Annotation, Dataset
from vggnet.datasets.folders import require_images
from vggnet.datasets.parts import left_out, relative_names
from vggnet.datasets.split_rules import mentioned_split
from vggnet.errors import PictureError, VGGError
from vggnet.images import UnknownRangeError
from vggnet.tasks.classify import Classifier, Prediction, top_classes
from vggnet.tasks.ensemble import Ensemble
from vggnet.tasks.evaluate.evaluation import TOP, BoxScore, Evaluation, Outcome
from vggnet.tasks.evaluate.journal import ImageRecord, Journal
from vggnet.tasks.members import InferenceOptions, Models, shared_labels
from vggnet.utils.progress import Progress, no_progress
from vggnet.weights import Label

type Targets = Mapping[Path, Sequence[int]]
"""Each image's true classes: one index, or one for each of its annotation's labels."""


def evaluate(
    folder: str | os.PathLike[str],
    model: Models = "vgg16",
    *,
    labels: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
    **options: Unpack[InferenceOptions],
) -> Evaluation:
    """Measure a model's errors on class folders, or on the images for which `labels` gives labels or boxes.

    For a model that predicts boxes, annotations are looked for in the folder. Of a split data set, `val` is scored,
    or else `test`. A call that was interrupted resumes where it stopped.
    """
    with evaluating(folder, model, labels, progress, options) as result:
        return result


@contextmanager
def evaluating(
    folder: str | os.PathLike[str],
    model: Models,
    labels: str | os.PathLike[str] | None,
    progress: Progress,
    options: InferenceOptions,
) -> Iterator[Evaluation]:
    """Do as `evaluate`, but keep the journal until the block ends well, so that a failure to save costs no work."""
    root = Path(folder).expanduser()
    label_path = Path(labels).expanduser() if labels else None
    if label_path:
        scored_folder, dataset = _select_by_labels(root, label_path)
    else:
        require_images(root)
    ensemble = Ensemble(model, options)  # only now, since it may take a download
    classes = shared_labels(ensemble.members)
    if not label_path and any(member.predicts_boxes for member in ensemble.members) and datasets.has_boxes(root):
        label_path = root
        scored_folder, dataset = _select_by_labels(root, root)
    elif not label_path:
        scored_folder, dataset = _select_by_class_folders(root, classes)
    origin = label_path or f"with no --labels, the folders in {scored_folder} are the labels"
    targets = _match_targets(dataset, classes, origin)

    with_boxes = bool(dataset.annotations)
    with Journal(scored_folder, ensemble.members, with_boxes) as journal:
        records, unreadable, resumed = _predict(ensemble, journal, targets, with_boxes, progress)
        flaws = {
            path: flaw
            for path, annotation in dataset.annotations.items()
            if path in records and (flaw := annotation.flaw(records[path].size))
        }
        valid = {path: annotation for path, annotation in dataset.annotations.items() if path not in flaws}
        scored = (path for path in targets if path in records)
        yield Evaluation(
            folder=scored_folder,
            protocols=[(member.name, member.protocol) for member in ensemble.members],
            class_names=[label.name for label in classes],
            outcomes=[_score(path, records[path], targets[path], valid.get(path)) for path in scored],
            unreadable=unreadable,
            flawed=[*dataset.faulty, *flaws.items()],
            unlabelled=dataset.unlabelled,
            absent=list(dataset.absent),
            resumed=resumed,
            notes=list(dataset.notes),
        )


# Choosing the images


def _select_by_class_folders(root: Path, classes: Sequence[Label]) -> tuple[Path, Dataset]:
    """Return the folder to score and its images. The model's classes settle which folders are classes."""
    splits = datasets.splits(root)
    if splits.keys() == {"train"}:
        raise VGGError(f"{root} has no val or test folder: to score the training images, give {splits['train']}")
    folder = splits.get("val") or splits.get("test", root)
    dataset = datasets.from_folders(folder, partial(datasets.are_among, classes))
    if not dataset.examples:
        raise VGGError(f"no image in {folder} has a label: put them in class folders, or give --labels")
    strays = left_out("being neither a class folder nor an image in one", relative_names(root, dataset.others))
    return folder, _held_out_part(_with_notes(dataset, *strays, *_unsplit_notes(root, splits)), folder)


def _select_by_labels(root: Path, label_path: Path) -> tuple[Path, Dataset]:
    """Return the folder to score and its images: those labelled in `val`, else in `test`, else all that are.

    A file that is not named for the folder to score is matched with the images of every split, as in training, since
    the splits may number their images alike.
    """
    splits = datasets.splits(root)
    split = "val" if "val" in splits else "test"
    if split in splits and (label_path.is_dir() or mentioned_split(label_path.stem) == split):
        with suppress(VGGError):  # the labels may be of other images, or else the error recurs below
            return splits[split], _with_notes(_read_labels(splits[split], label_path), *_unsplit_notes(root, splits))
    dataset = _read_labels(root, label_path)
    if not splits:
        return root, dataset
    paths = [path for path, _ in dataset.examples]
    if all(dataset.splits.get(path, "train") == "train" and path.is_relative_to(splits["train"]) for path in paths):
        raise VGGError(
            f"{label_path} labels only training images: give labels for val or test images or, "
            f"to score the training images, give {splits['train']} as the folder"
        )
    folder = next((folder for folder in splits.values() if all(path.is_relative_to(folder) for path in paths)), root)
    dataset = dataset._replace(unlabelled=[path for path in dataset.unlabelled if path.is_relative_to(folder)])
    return folder, dataset if folder == root else _with_notes(dataset, *_unsplit_notes(root, splits))


def _read_labels(folder: Path, label_path: Path) -> Dataset:
    dataset = datasets.from_labels(folder, label_path, task="classify")  # any that the model lacks are refused later
    if not dataset.examples:
        cause = " ({}: {})".format(*dataset.faulty[0]) if dataset.faulty else ""
        if dataset.absent and not cause:
            cause = ", which is about other images, or by its name or rows another split's: give this folder's labels"
        raise VGGError(f"no image in {folder} has a label in {label_path}{cause}")
    return _held_out_part(dataset, folder)


def _held_out_part(dataset: Dataset, folder: Path) -> Dataset:
    """Return the validation images of a split data set, or else its test images. Return any other set whole."""
    if not dataset.is_split:
        return dataset
    split = "val" if dataset.of_split("val") else "test"
    if not (examples := dataset.of_split(split)):
        raise VGGError(f"some images in {folder} are marked for training, and none as val or test: mark those to score")
    counts = Counter(dataset.splits.get(path, "no split") for path, _ in dataset.examples)
    others = ", ".join(f"{count:,} in {name}" for name, count in counts.items() if name != split)
    return _with_notes(dataset._replace(examples=examples), f"scoring the {split} split, and not {others}")


def _with_notes(dataset: Dataset, *notes: str) -> Dataset:
    return dataset._replace(notes=[*dataset.notes, *notes])


def _unsplit_notes(root: Path, splits: Mapping[str, Path]) -> list[str]:
    unsplit = datasets.outside(root, splits.values()) if splits else []
    return left_out("being in no split", relative_names(root, unsplit))


def _match_targets(dataset: Dataset, classes: Sequence[Label], origin: Path | str) -> Targets:
    """Match each image's labels to the model's classes. An error names `origin`, which is where the labels are from."""
    labels = {example.path: example.labels(dataset.annotations) for example in dataset.examples}
    try:
        indices = datasets.match_labels(chain.from_iterable(labels.values()), classes)
    except VGGError as error:
        raise VGGError(f"{origin}: {error}") from None
    return {path: [indices[name] for name in names] for path, names in labels.items()}


# Predicting and scoring


def _predict(
    ensemble: Ensemble, journal: Journal, targets: Targets, with_boxes: bool, progress: Progress
) -> tuple[dict[Path, ImageRecord], list[tuple[Path, str]], int]:
    """Return each readable image's record, the other images with their causes, and how many records were resumed."""
    records = {}
    for path, target in targets.items():
        if (record := journal.lookup(path)) and (not with_boxes or record.boxes.keys() >= set(target)):
            records[path] = record
    pending = {path: target for path, target in targets.items() if path not in records}
    results = _locate(ensemble, pending) if with_boxes else _classify(ensemble, pending)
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


def _classify(ensemble: Ensemble, targets: Targets) -> Iterator[ImageRecord | PictureError]:
    for _, result in Classifier(ensemble).each(list(targets), TOP):
        yield result if isinstance(result, PictureError) else ImageRecord(result, size=(0, 0), boxes={})


def _locate(ensemble: Ensemble, targets: Targets) -> Iterator[ImageRecord | PictureError]:
    """Yield each image's top classes, with a box for each of those and for each of its true classes."""
    from vggnet.tasks.locate.locator import Locator  # which imports SciPy, and plain labels can spare that time

    for target, (_, image) in zip(targets.values(), Locator(ensemble).score_each(list(targets)), strict=True):
        if isinstance(image, PictureError):
            yield image
            continue
        top = top_classes(image.probabilities, TOP)
        located = image.locate(list(dict.fromkeys([*top, *target])))
        predictions = [Prediction(index, label, probability) for index, label, probability, _ in located[: len(top)]]
        yield ImageRecord(predictions, image.size, {item.index: item.box for item in located})


def _score(path: Path, record: ImageRecord, target: Sequence[int], annotation: Annotation | None) -> Outcome:
    """Compare an image's predictions with its true classes, and with its annotated boxes if it has any."""
    top = [prediction.index for prediction in record.predictions]
    truth = next((index for index in top if index in target), target[0])
    if not annotation:
        return Outcome(path, truth, record.predictions)

    def overlap(index: int) -> float:
        names = [name for name, true_index in zip(annotation.labels, target, strict=True) if true_index == index]
        return annotation.overlap(names, record.boxes[index])

    score = BoxScore([record.boxes[index] for index in top], list(map(overlap, top)), overlap(target[0]))
    return Outcome(path, truth, record.predictions, score)
