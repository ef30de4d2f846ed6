"""`vgg export`: converts a model to another file format."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vggnet.cli import options
from vggnet.cli.output import check_output, show
from vggnet.utils.text import format_count, printable

if TYPE_CHECKING:
    from vggnet.weights import Model


def export(
    model: Annotated[
        str, typer.Argument(metavar="NAME|FILE", help="A pretrained model, or a weights file in any supported format.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="The output file. Its extension chooses the format: .onnx, .pth or .pt (torchvision), or "
            ".safetensors (vggnet).",
        ),
    ],
    convention: options.Convention = None,
    architecture: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="An architecture file (.json), for a state dict whose layers are not recognised."
        ),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Name the classes: a text file with one name on each line.")
    ] = None,
    threshold: options.StoredThresholds = None,
    float16: Annotated[
        bool,
        typer.Option(
            "--float16", help="Store the weights as float16, which halves the file. Arithmetic stays in float32."
        ),
    ] = False,
    end_to_end: Annotated[
        bool,
        typer.Option(
            "--end-to-end",
            help="For .onnx: put the preprocessing in the graph, which then takes a photo of any size and gives its "
            "probabilities.",
        ),
    ] = False,
    keep_normalisation: Annotated[
        bool,
        typer.Option(
            "--keep-normalisation",
            help="For .pth: keep the model's own input mean and standard deviation instead of torchvision's, and "
            "print them.",
        ),
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert a model to ONNX, to a torchvision state dict or to vggnet's own format."""
    from vggnet.weights.export import STATE_DICTS, WRITERS, export

    check_output(out, overwrite, *WRITERS)
    written = export(
        model,
        out,
        convention=convention,
        architecture=architecture,
        labels=labels,
        thresholds=threshold,
        float16=float16,
        end_to_end=end_to_end,
        keep_normalisation=keep_normalisation,
        overwrite=overwrite,
    )
    outputs = f" with {format_count(written.architecture.class_count, 'output')}" if written.architecture.head else ""
    show(f"{printable(out)}: {printable(written.architecture.name)}{outputs}")
    if keep_normalisation:
        show(f"It takes Normalize(mean={written.convention.mean}, std={written.convention.std}).")
    if out.suffix.lower() in STATE_DICTS:
        for line in _not_in_state_dict(written):
            show(line)
    elif written.task.thresholds:
        show(f"Its thresholds are {_thresholds(written)}.")
        if out.suffix.lower() == ".onnx":
            show('The output "decisions" applies them.' if end_to_end else "Only with --end-to-end does it apply them.")


def _not_in_state_dict(model: Model) -> Iterator[str]:
    """Yield a line for each thing that the user of a state dict must know, and that it cannot hold."""
    if model.protocol and model.protocol.pixel_range:
        yield "In its images, {:g} is black and {:g} is white.".format(*model.protocol.pixel_range)
    if model.task.name == "multi-label":
        yield "The sigmoid of each output is its label's probability."
    elif model.task.name == "regress":
        yield "Its outputs are the predicted numbers."
    if model.task.thresholds:
        yield f"It does not hold the model's thresholds, {_thresholds(model)}."


def _thresholds(model: Model) -> str:
    return ", ".join(f"{printable(label)}={value:g}" for label, value in model.task.thresholds)
