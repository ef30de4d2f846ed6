"""`vgg distance`: LPIPS and DISTS between two images or two folders."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Exit, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, progress, show, warn, warn_skipped
from vggnet.errors import VGGError
from vggnet.utils.files import PLOT_FORMATS
from vggnet.utils.text import printable


def distance(
    first: Annotated[Path, Argument(metavar="A", help="An image, or a folder of images.", exists=True)],
    second: Annotated[Path, Argument(metavar="B", help="An image of the same size, or another folder.", exists=True)],
    metrics: Annotated[
        list[str] | None, Option("--metric", metavar="lpips|dists", help="Metric (default: lpips). Repeat for both.")
    ] = None,
    plot: Annotated[Path | None, Option("--map", metavar="FILE", help="Save an LPIPS map of the differences.")] = None,
    model: options.Model = "vgg16",
    convention: options.Convention = None,
    pixel_range: options.PixelRange = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Compare images by perceptual distance (LPIPS or DISTS).

    The distance is 0 for identical images. In two folders, images are paired by name.
    """
    if first.is_dir() != second.is_dir():
        raise VGGError("give two images or two folders, not one of each")
    names = list(dict.fromkeys(metric.lower() for metric in metrics or ["lpips"]))
    if plot and (first.is_dir() or "lpips" not in names):
        raise VGGError("--map needs two images and the metric lpips")
    check_output(plot, overwrite, *PLOT_FORMATS)
    parsed_range = options.parse_pixel_range(pixel_range)
    from vggnet.tasks.compare import Comparer, pair_by_name

    options.prepare_torch(threads)
    pairs, unpaired = pair_by_name(first, second) if first.is_dir() else ([(first, second)], [])
    if not pairs:
        raise VGGError(f"no image in {first} has one of the same name in {second}")
    warn_skipped("images left out for having no match by name, or several", unpaired)
    comparers = {
        name: Comparer(
            name,
            model=model,
            convention=convention,
            device=device or "cpu",
            precision=precision,
            pixel_range=parsed_range,
        )
        for name in names
    }
    entries, measured = [], []
    for a, b in progress(pairs, total=len(pairs), unit=" pairs"):
        try:
            distances = {name: comparer(a, b) for name, comparer in comparers.items()}
        except VGGError as error:
            warn(f"cannot compare {a} with {b}: {error}")
            entries.append({"a": str(a), "b": str(b), "error": str(error)})
            continue
        measured.append(distances)
        entries.append({"a": str(a), "b": str(b), **_as_data(distances)})
        if first.is_dir() and not as_json:
            show(f"{_as_text(distances)}  {printable(a.relative_to(first))}")
    if plot and measured:
        from vggnet import images, plots

        both = [images.read(path, pixel_range=comparers["lpips"].pixel_range) for path in (first, second)]
        plots.save(plots.differences(both, comparers["lpips"].map(*both)), plot)
    means = {name: fmean(distances[name] for distances in measured) for name in names if measured}
    if as_json:
        summary = _as_data(means or dict.fromkeys(names))
        summary |= {"metric": names[0]} if len(names) == 1 else {"metrics": names}
        show(json.dumps(summary | {"pairs": entries, "unpaired": list(map(str, unpaired))}))
    elif measured:
        show(f"{_as_text(means)}  mean of {len(measured):,}" if first.is_dir() else _as_text(means))
    if unpaired or len(measured) < len(pairs):
        raise Exit(1)


def _as_text(distances: Mapping[str, float]) -> str:
    """Format one metric as a bare number, and several each after its name."""
    if len(distances) == 1:
        return f"{next(iter(distances.values())):.4f}"
    return "  ".join(f"{name} {value:.4f}" for name, value in distances.items())


def _as_data(distances: Mapping[str, float | None]) -> dict[str, Any]:
    return {"distance": next(iter(distances.values()))} if len(distances) == 1 else {"distances": distances}
