"""`vgg export`: converts a model to another file format."""

from pathlib import Path
from typing import Annotated

import typer

from vggnet.cli import options
from vggnet.cli.output import check_output, show
from vggnet.utils.text import printable


def export(
    model: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A pretrained name, or any file of weights.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help=".onnx, .pth for torchvision, or our own .safetensors.")],
    convention: options.Convention = None,
    architecture: Annotated[
        str | None, typer.Option(metavar="FILE", help="The layers of a state dict whose layout is not known, as .json.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Name the classes: a text file with one name on each line.")
    ] = None,
    keep_normalisation: Annotated[
        bool, typer.Option("--keep-normalisation", help="For .pth: keep the model's own mean and deviation.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert a model to ONNX, to a torchvision state dict or to vggnet's own format."""
    from vggnet.weights.export import WRITERS, export

    check_output(out, overwrite, *WRITERS)
    written = export(
        model,
        out,
        convention=convention,
        architecture=architecture,
        labels=labels,
        keep_normalisation=keep_normalisation,
        overwrite=overwrite,
    )
    show(f"{printable(out)}: {printable(written.architecture.name)}")
    if keep_normalisation:
        show(f"It takes Normalize(mean={written.convention.mean}, std={written.convention.std}).")
    if written.protocol and written.protocol.pixel_range and out.suffix.lower() not in (".onnx", ".safetensors"):
        show("In its images, {:g} is black and {:g} is white.".format(*written.protocol.pixel_range))
