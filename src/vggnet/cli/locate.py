"""`vgg locate`: classes with their boxes, printed and drawn."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vggnet.cli import options
from vggnet.cli.classify import print_predictions
from vggnet.cli.output import check_output
from vggnet.errors import PictureError, VGGError
from vggnet.utils.files import replacing

if TYPE_CHECKING:
    from vggnet.tasks.locate.locator import Located

BOXES, HEAT = ".boxes.png", ".heat.png"
"""What follows an image's name in those of its drawings."""


def locate(
    paths: options.Images,
    models: options.Models = None,
    convention: options.Convention = None,
    top: options.Top = 5,
    classes: Annotated[
        list[str] | None,
        Option(
            "--class",
            metavar="NAME",
            help="Locate this class instead of the most probable ones. Repeat it for several.",
        ),
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="NAME", help=f"{options.PROTOCOL_HELP}  [default: the model's own, or else dense]")
    ] = None,
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    pixel_range: options.PixelRange = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save each image here with its boxes drawn on, as NAME.boxes.png.")
    ] = None,
    heat: Annotated[
        str | None,
        Option(
            metavar="METHOD",
            help="Also save heat maps of up to 24 classes in --out, as NAME.heat.png: grad-cam, layer-cam (better "
            "for early layers) or evidence (the map behind a classifier's boxes).",
        ),
    ] = None,
    layer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The layer of the heat maps; fc8 gives the dense score map. Without --heat, it implies grad-cam.  "
            "[default: the last before the final pool, relu5_3 in VGG-16]",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Find objects: bounding boxes and Grad-CAM heat maps.

    Prints each image's top classes, each with one box: xmin, ymin, xmax and ymax, in pixels.
    """
    from vggnet.tasks.locate.locator import Locator

    method = heat or ("grad-cam" if layer else None)
    if method and not out:
        raise VGGError("heat maps are saved as images: add --out with a folder for them")
    settings = options.inference_options(protocol, scales, mirror, threads, device, convention, pixel_range, precision)
    files = options.find_images(paths)
    if out:
        files = [file for file in files if not _is_drawing(file, out)] or files
        stems = _output_stems(files, out, [BOXES, HEAT] if method else [BOXES], overwrite)
    locator = Locator(models or "vgg16", **settings)

    def draw(path: Path, result: list[Located] | PictureError) -> list[Located] | PictureError:
        """Save an image's drawings if they are wanted. Return its result, or the error if it cannot be drawn."""
        if not out or isinstance(result, PictureError):
            return result
        from vggnet import images, plots

        member = locator.members[0]
        try:
            image = images.read(path, pixel_range=member.protocol.pixel_range)
            stems[path].parent.mkdir(parents=True, exist_ok=True)
            if method:
                maps = locator.heat(image, [located.index for located in result], method, layer)
                subtitle = f"{method.lower()} of {member.model.architecture.name} at {layer or 'its last convolution'}"
                plots.save(plots.heat_maps(image, result, maps, path.name, subtitle), f"{stems[path]}{HEAT}")
            with replacing(Path(f"{stems[path]}{BOXES}")) as draft:
                plots.boxes(image, result).save(draft, compress_level=1)
        except PictureError as error:
            return error
        return result

    results = zip(files, locator.each(files, top, classes or ()), strict=True)
    print_predictions(((path, draw(path, result)) for path, (_, result) in results), len(files), as_json)


def _is_drawing(file: Path, out: Path) -> bool:
    """Return whether an earlier run drew this file, which is then no input."""
    return file.name.endswith((BOXES, HEAT)) and out.resolve() in file.resolve().parents


def _output_stems(files: list[Path], out: Path, suffixes: list[str], overwrite: bool) -> dict[Path, Path]:
    """Return where each image's drawings go, less their suffix. Its folders and extension stay, so none collide."""
    absolute = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100, since resolving would follow links
    common = os.path.commonpath([path.parent for path in absolute.values()])
    stems = {file: out / path.relative_to(common) for file, path in absolute.items()}
    if out.exists() and not out.is_dir():
        raise VGGError(f"{out} is a file, and --out needs a folder")
    out.mkdir(parents=True, exist_ok=True)
    for path in (Path(f"{stem}{suffix}") for stem in stems.values() for suffix in suffixes):
        if path.parent.exists():
            check_output(path, overwrite, ".png")
    return stems
