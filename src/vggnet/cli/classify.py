"""`vgg classify`: the most probable classes of images."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from typer import Exit

from vggnet.cli import options
from vggnet.cli.output import failure_as_data, progress, show, warn
from vggnet.errors import PictureError
from vggnet.utils.text import printable

if TYPE_CHECKING:
    from vggnet.tasks.classify import Prediction
    from vggnet.tasks.locate.locator import Located
    from vggnet.tasks.results import Results

type Predictions = Sequence[Prediction | Located]


def classify(
    paths: options.Images,
    models: options.Models = None,
    convention: options.Convention = None,
    top: options.Top = 5,
    protocol: options.Protocol = None,
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    pixel_range: options.PixelRange = None,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Classify images, and print the top classes."""
    from vggnet.tasks.classify import Classifier

    files = options.find_images(paths)
    settings = options.inference_options(protocol, scales, mirror, threads, device, convention, pixel_range, precision)
    print_predictions(Classifier(models or "vgg16", **settings).each(files, top), len(files), as_json)


def print_predictions(results: Results[Predictions], count: int, as_json: bool) -> None:
    """Print the classes and any boxes of `count` images as they come. Exit with 1 if any image failed."""
    failures = 0
    for number, (path, result) in enumerate(progress(results, total=count), 1):
        if isinstance(result, PictureError):
            failures += 1
            warn(f"{path!s}: {result}")
        if as_json:  # one list, an entry to a line
            show(("[" if number == 1 else " ") + _as_json(path, result) + ("]" if number == count else ","))
        elif not isinstance(result, PictureError):
            show(_as_table(path, result) + ("" if number == count else "\n"))
    if failures:
        if count > 1:
            warn(f"{failures} of {count} files could not be read")
        raise Exit(1)


def _as_json(path: object, result: Predictions | PictureError) -> str:
    if isinstance(result, PictureError):
        return json.dumps(failure_as_data(path, result))
    return json.dumps({"path": str(path), "predictions": [prediction._asdict() for prediction in result]})


def _as_table(path: object, predictions: Predictions) -> str:
    width = max(len(printable(prediction.label)) for prediction in predictions)
    lines = [printable(path)]
    for prediction in predictions:
        box = "".join(f"{edge:6.0f}" for edge in getattr(prediction, "box", ()))
        lines.append(f"  {prediction.probability:6.1%}  {printable(prediction.label):{width}}{box}".rstrip())
    return "\n".join(lines)
