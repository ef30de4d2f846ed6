"""`vgg stylize`: neural style transfer and texture synthesis."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, progress, say, show, warn
from vggnet.errors import VGGError
from vggnet.utils.text import printable

if TYPE_CHECKING:
    from vggnet.style import Step, StyleTransfer

PREVIEW_SECONDS = 10
LONG_JOB = 20_000_000
"""In pixels times steps: about a minute on two cores. A longer job is estimated first."""


def stylize(
    pictures: Annotated[
        list[Path],
        Argument(
            metavar="[PHOTO] STYLE...",
            help="A photo, and then a style image or several to blend. A style alone gives a texture.",
            readable=False,
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Output image: PNG, JPEG, WebP or TIFF.")],
    size: Annotated[
        int | None, Option(metavar="N", help="Longer side of the output in pixels (default: 512, or that of --init).")
    ] = None,
    strength: Annotated[
        float, Option(metavar="X", help="Style weight: higher keeps less of the content. Try 0.2 or 5.")
    ] = 1.0,
    style_scale: Annotated[
        float, Option(metavar="X", help="Factor on the size of the style's strokes and patterns.")
    ] = 1.0,
    blend: Annotated[
        str | None, Option(metavar="X,...", help="Weight of each style image, as in 3,1 (default: equal).")
    ] = None,
    keep_colours: Annotated[
        bool, Option("--keep-colours", "--keep-colors", help="Keep the photo's colours, and paint only the brightness.")
    ] = False,
    mask: Annotated[
        Path | None, Option(metavar="FILE", help="Paint only where this image is white, or opaque if it is a cut-out.")
    ] = None,
    init: Annotated[
        Path | None, Option(metavar="FILE", help="Continue from this image, such as an earlier result.")
    ] = None,
    texture: Annotated[bool, Option("--texture", help="Take every image as a style, and make a texture.")] = False,
    seed: Annotated[int, Option(metavar="N", help="Seed of the noise that a texture starts from.")] = 0,
    steps: Annotated[
        int | None,
        Option(metavar="N", help="Iterations at full size (default: 32 at 512 px, fewer above). Smaller sizes follow."),
    ] = None,
    bits: Annotated[int | None, Option(metavar="8|16", help="Bits a channel in a TIFF (default: 16).")] = None,
    estimate: Annotated[bool, Option("--estimate", help="Print the time and memory it would take, and stop.")] = False,
    preview: Annotated[
        Path | None, Option(metavar="FILE", help=f"Save the image so far here every {PREVIEW_SECONDS} seconds.")
    ] = None,
    model: options.Model = "vgg16",
    convention: options.Convention = None,
    pixel_range: options.PixelRange = None,
    memory: Annotated[
        float | None,
        Option(
            metavar="GB",
            min=0.1,
            max=100_000,
            help="Memory for activations, above which it works in tiles (default: half of what is free, "
            "or on a CPU 1.2 above 4.2 megapixels).",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
) -> None:
    """Repaint a photo by neural style transfer, or make a texture from a style.

    Ctrl-C or SIGTERM stops early, and saves the image so far.
    """
    from vggnet.images.raster import SUFFIXES, check_format

    for path, depth in (out, bits), (preview, None):
        check_output(path, overwrite or estimate, *SUFFIXES)
        if path:
            check_format(path, size or 1, depth)
    proportions = None if blend is None else options.numbers("blend", blend, float)
    from vggnet import style

    options.prepare_torch(threads)
    content, styles = (None, pictures) if texture or len(pictures) == 1 else (pictures[0], pictures[1:])
    transfer = style.StyleTransfer(
        content,
        styles,
        size=size,
        strength=strength,
        style_scale=style_scale,
        blend=proportions,
        keep_colours=keep_colours,
        mask=mask,
        init=init,
        seed=seed,
        steps=steps,
        model=model,
        convention=convention,
        memory=None if memory is None else memory * 1e9,
        device=device or "cpu",
        pixel_range=options.parse_pixel_range(pixel_range),
    )
    transfer.check_output(out, bits=bits)
    if content is None and not texture:
        warn(f"making a texture from {styles[0]}; to repaint it as a photo, name a style after it")
    if estimate or sum(width * height * (count + 1) for (width, height), count in transfer.levels) > LONG_JOB:
        _report_estimate(transfer, show if estimate else say)
    if estimate:
        return

    save = partial(transfer.save, out, bits=bits, overwrite=True)
    try:
        _run(transfer, preview)
    except style.Interrupted:
        save()
        warn(f"stopped early: {out} has the image so far")
        raise
    try:
        save()
    except KeyboardInterrupt:  # a large image takes seconds to write, and the work is done
        save()
        raise
    show(f"{printable(out)}: {transfer.size[0]}x{transfer.size[1]}")


def _report_estimate(transfer: StyleTransfer, report: Callable[[str], None]) -> None:
    from vggnet.analysis.text import format_bytes

    estimate = transfer.estimate()
    (width, height), seconds, memory = transfer.size, estimate.seconds, format_bytes(estimate.memory)
    report(f"{width}x{height} will take about {_duration(seconds)} and {memory} of memory")
    if estimate.memory > estimate.available:
        warn(f"only {format_bytes(estimate.available)} is available: lower --size or --memory")


def _duration(seconds: float) -> str:
    """Return a time no more exactly than it is known.

    >>> _duration(0.2), _duration(43.2), _duration(400), _duration(9000)
    ('1 s', '43 s', '7 minutes', '2.5 hours')
    """
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def _run(transfer: StyleTransfer, preview: Path | None) -> None:
    """Paint with a progress bar, and write the preview now and then."""
    from vggnet.images.raster import write_image

    bar = progress(range(100), total=100, unit="%")
    percent = next(bar)
    last_preview = float("-inf")

    def on_step(step: Step) -> None:
        nonlocal percent, last_preview
        while percent < int(100 * step.done):
            percent = next(bar, 100)
        if preview and (time.monotonic() - last_preview >= PREVIEW_SECONDS or step.done == 1):
            try:
                write_image(step.picture(), preview)
            except VGGError as error:  # no reason to lose the work
                warn(str(error))
            last_preview = time.monotonic()

    with closing(bar):
        transfer.run(on_step)
