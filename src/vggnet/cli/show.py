"""`vgg show`: pictures of what is inside a network."""

import re
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from vggnet.cli import options, output
from vggnet.errors import VGGError
from vggnet.utils.files import PICTURE_FORMATS
from vggnet.utils.text import printable


def show(
    view: Annotated[str, Argument(help="filters, maps, saliency, units, inversion or dream.")],
    out: Annotated[Path, Option(metavar="FILE", help="Output figure: PNG, JPEG, SVG or PDF.")],
    images: Annotated[
        list[Path] | None, Argument(help="An image; for units, any images or folders to search.", readable=False)
    ] = None,
    layer: Annotated[
        list[str] | None, Option(metavar="NAME", help="A layer, such as relu3_3; vgg describe lists them. Repeatable.")
    ] = None,
    channels: Annotated[
        str | None, Option(metavar="N,...", help="Up to 1,024 of the layer's channels, as in 3,40 or 0-15.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="A class to explain or draw. Repeatable.")
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="For saliency: gradient, smoothgrad, grad-cam or layer-cam. Repeatable."),
    ] = None,
    scale: Annotated[
        int | None,
        Option(metavar="N", help="Shorter side of the image (default: the training size; units 128; dream up to 512)."),
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Optimiser steps (default: units 120, inversion 150, dream 60), or SmoothGrad's copies (32).",
        ),
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seed of the noise and the jitter (default: 0).")] = None,
    arrays: Annotated[Path | None, Option(metavar="FILE.npz", help="Also save the numbers behind the figure.")] = None,
    model: options.Model = "vgg16",
    convention: options.Convention = None,
    pixel_range: options.PixelRange = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
) -> None:
    """Visualise filters, feature maps, saliency or DeepDream.

    \b
    filters          the weights
    maps IMAGE       what the image becomes, at a layer or block by block
    saliency IMAGE   what a class depends on: gradient, SmoothGrad, Grad-CAM
    units            the images that most excite channels or classes
    units FOLDER     the patches of your own images that do
    inversion IMAGE  the image rebuilt from a layer
    dream IMAGE      the image with what a layer sees amplified
    """
    output.check_output(out, overwrite, *PICTURE_FORMATS)
    output.check_output(arrays, overwrite, ".npz")
    import vggnet.images
    import vggnet.tasks.show

    vggnet.images.configure_pillow()
    shown = vggnet.tasks.show.show(
        view,
        images[0] if images and len(images) == 1 else images or None,
        layer=layer or None,
        channels=None if channels is None else chain.from_iterable(_parse_channels(channels)),
        classes=classes or None,
        method=method or None,
        scale=scale,
        steps=steps,
        seed=seed,
        model=model,
        convention=convention,
        pixel_range=options.parse_pixel_range(pixel_range),
        device=device or "cpu",
        threads=threads,
        progress=output.progress,
    )
    output.report_unreadable(shown.unreadable)
    for path in filter(None, (out, arrays)):
        shown.save(path)
        output.show(printable(path))
    if shown.unreadable:
        raise Exit(1)


def _parse_channels(text: str) -> list[range]:
    """Parse numbers and inclusive ranges with commas between them.

    >>> _parse_channels("3,10-12")
    [range(3, 4), range(10, 13)]
    """
    parts = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip()) for part in text.split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(ranges):
        raise VGGError(f"--channels takes numbers or rising ranges with commas between, as in 3,10-12, not {text!r}")
    return ranges
