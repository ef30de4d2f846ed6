"""`vgg classify`: the most probable classes of images, or their labels or numbers."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, failure_as_data, progress, show, warn
from vggnet.errors import PictureError
from vggnet.utils.files import write_csv
from vggnet.utils.text import format_number, printable

if TYPE_CHECKING:
    from vggnet.tasks.answers import Answers
    from vggnet.tasks.locate.locator import Located
    from vggnet.tasks.results import Results

type Predictions = Answers | Sequence[Located]


def classify(
    paths: options.Images,
    models: options.Models = None,
    convention: options.Convention = None,
    top: options.Top = 5,
    thresholds: options.Thresholds = None,
    protocol: options.Protocol = None,
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    pixel_range: options.PixelRange = None,
    results: Annotated[
        Path | None, Option("--results", "--csv", metavar="FILE.csv", help="Save each image's predictions as CSV.")
    ] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Classify images, and print the most probable classes.

    A multi-label model says which labels are present, and a regression model gives its numbers.
    """
    import numpy as np

    from vggnet.tasks.answers import answer_row, answers
    from vggnet.tasks.classify import Classifier

    check_output(results, overwrite, ".csv")
    files = options.find_images(paths)
    settings = options.inference_options(protocol, scales, mirror, threads, device, convention, pixel_range, precision)
    classifier = Classifier(models or "vgg16", thresholds=thresholds, **settings)
    task, names = classifier.task, classifier.names
    printer = Printer(len(files), as_json, dict(task.thresholds))

    def rows() -> Iterator[dict[str, object]]:
        for path, outputs in progress(classifier.outputs(files), total=len(files)):
            result = outputs if isinstance(outputs, PictureError) else answers(task, names, outputs, top)
            with suppress(BrokenPipeError) if results else nullcontext():  # a closed pipe does not cost the file
                printer.print(path, result)
            if isinstance(outputs, PictureError):
                yield {"path": path, "error": str(outputs)}
            elif results:
                yield {"path": path} | answer_row(task, names, outputs, top)

    if results:
        write_csv(results, rows(), ["path", "error", *answer_row(task, names, np.zeros(len(names)), top)])
    else:
        deque(rows(), maxlen=0)
    printer.finish()


def print_predictions(results: Results[Predictions], count: int, as_json: bool) -> None:
    """Print the classes and any boxes of `count` images as they come. Exit with 1 if any image failed."""
    printer = Printer(count, as_json, {})
    for path, result in progress(results, total=count):
        printer.print(path, result)
    printer.finish()


class Printer:
    """Prints the results of `count` images one by one, as tables or as one JSON list."""

    def __init__(self, count: int, as_json: bool, thresholds: Mapping[str, float]) -> None:
        self._count, self._as_json, self._thresholds = count, as_json, thresholds
        self._done = self._failures = 0

    def print(self, path: object, result: Predictions | PictureError) -> None:
        self._done += 1
        is_last = self._done == self._count
        if isinstance(result, PictureError):
            self._failures += 1
            warn(f"{path!s}: {result}")
        if self._as_json:  # an entry to a line
            show(("[" if self._done == 1 else " ") + _as_json(path, result) + ("]" if is_last else ","))
        elif not isinstance(result, PictureError):
            show(_as_table(path, result, self._thresholds) + ("" if is_last else "\n"))

    def finish(self) -> None:
        """Exit with 1 if any image failed."""
        if self._failures:
            if self._count > 1:
                warn(f"{self._failures} of {self._count} files could not be read")
            raise Exit(1)


def _as_json(path: object, result: Predictions | PictureError) -> str:
    if isinstance(result, PictureError):
        return json.dumps(failure_as_data(path, result))
    return json.dumps({"path": str(path), "predictions": [prediction._asdict() for prediction in result]})


def _as_table(path: object, predictions: Predictions, thresholds: Mapping[str, float]) -> str:
    width = max(len(printable(prediction.label)) for prediction in predictions)
    lines = [printable(path)]
    for fields in (prediction._asdict() for prediction in predictions):
        label = printable(fields["label"]).ljust(width)
        if "value" in fields:
            line = f"  {label}  {format_number(fields['value'])}"
        else:
            box = "".join(f"{edge:6.0f}" for edge in fields.get("box", ()))
            line = f"  {fields['probability']:6.1%}  {label}{box}"
        if "present" in fields:
            line += "  yes" if fields["present"] else "  no "
        if threshold := thresholds.get(fields["label"]):
            line += f"  (threshold {100 * threshold:g}%)"
        lines.append(line.rstrip())
    return "\n".join(lines)
