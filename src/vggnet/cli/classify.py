"""`vgg classify`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vggnet.cli.output import complain, printable, progress, show
from vggnet.errors import PictureError, VGGError

if TYPE_CHECKING:
    from vggnet.classify import Prediction


def classify(
    paths: Annotated[list[Path], typer.Argument(help="Pictures, or folders to search.", readable=False)],
    model: Annotated[str, typer.Option(help="A pretrained model's name, or a model file.")] = "vgg16",
    top: Annotated[int, typer.Option(min=1, help="How many classes to give.")] = 5,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, one for each core.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Name what pictures show."""
    from vggnet import images
    from vggnet.classify import Classifier

    images.configure_pillow()
    files = images.find(paths)
    if not files:
        raise VGGError(f"there are no pictures in {', '.join(map(str, paths))}")
    results = progress(Classifier(model, threads=threads).each(files, top), len(files))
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
        return json.dumps({"path": str(path), "error": str(result)})
    return json.dumps({"path": str(path), "predictions": [prediction._asdict() for prediction in result]})


def _as_table(path: object, predictions: "list[Prediction]") -> str:
    rows = (f"  {prediction.probability:6.1%}  {printable(prediction.label)}" for prediction in predictions)
    return "\n".join([printable(path), *rows])
