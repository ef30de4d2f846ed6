"""`vgg classify`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from vggnet.cli import options
from vggnet.cli.output import complain, failure_as_data, progress, show
from vggnet.errors import PictureError
from vggnet.text import printable

if TYPE_CHECKING:
    from vggnet.classify import Prediction


def classify(
    paths: options.Pictures,
    models: options.Models = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many classes to give.")] = 5,
    protocol: options.Protocol = None,
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Name what pictures show."""
    from vggnet.classify import Classifier

    files = options.find_pictures(paths)
    classifier = Classifier(models or "vgg16", **options.viewing(protocol, scales, mirror, threads))
    results = progress(classifier.each(files, top), total=len(files))
    failures = 0
    for number, (path, result) in enumerate(results, 1):
        if isinstance(result, PictureError):
            failures += 1
            complain(f"{path}: {result}")
        if as_json:
            show(("[" if number == 1 else " ") + _as_json(path, result) + ("]" if number == len(files) else ","))
        elif not isinstance(result, PictureError):
            show(_as_table(path, result) + "\n" * (number < len(files)))
    if failures:
        if len(files) > 1:
            complain(f"{failures} of {len(files)} files could not be read")
        raise typer.Exit(1)


def _as_json(path: object, result: "list[Prediction] | PictureError") -> str:
    if isinstance(result, PictureError):
        return json.dumps(failure_as_data(path, result))
    return json.dumps({"path": str(path), "predictions": [prediction._asdict() for prediction in result]})


def _as_table(path: object, predictions: "list[Prediction]") -> str:
    rows = (f"  {prediction.probability:6.1%}  {printable(prediction.label)}" for prediction in predictions)
    return "\n".join([printable(path), *rows])
