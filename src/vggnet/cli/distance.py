"""`vgg distance`: LPIPS and DISTS between two images or two folders."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, progress, show, warn, warn_skipped
from vggnet.errors import VGGError
from vggnet.utils.files import PLOT_FORMATS, write_csv
from vggnet.utils.text import printable

if TYPE_CHECKING:
    from vggnet.tasks.compare import Comparer

DISTS_SIDE = 256
"""The shorter side to which the script of DISTS's authors shrinks larger images."""


class Row(NamedTuple):
    """Two images, with each metric's distance or else the reason that there is none."""

    a: Path
    b: Path
    distances: dict[str, float]
    error: str = ""
    shorter_side: int = 0


def distance(
    first: Annotated[Path, Argument(metavar="A", help="An image, or a folder of images.", exists=True)],
    second: Annotated[Path, Argument(metavar="B", help="An image of the same size, or another folder.", exists=True)],
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric",
            metavar="lpips|dists",
            help="Metric (default: lpips). Repeat for several. dists@256 first shrinks images to that shorter side.",
        ),
    ] = None,
    crop_border: Annotated[int, Option(min=0, metavar="N", help="Crop N pixels off each edge, before any resize.")] = 0,
    suffixes: Annotated[
        list[str] | None,
        Option(
            "--suffix",
            metavar="TEXT",
            help="Suffix of one folder's file names, as _x4 in 0001_x4.png. Its other files are ignored. "
            "Repeat it if both folders have one.",
        ),
    ] = None,
    results: Annotated[Path | None, Option(metavar="FILE.csv", help="Save each pair's distances as CSV.")] = None,
    plot: Annotated[
        Path | None, Option("--map", metavar="FILE", help="Plot where two images differ, by LPIPS.")
    ] = None,
    model: Annotated[str, Option(metavar="NAME|FILE", help="A copy of torchvision's VGG-16 weights.")] = "vgg16",
    convention: options.Convention = None,
    pixel_range: options.PixelRange = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Compare images by perceptual distance (LPIPS or DISTS).

    The distance is 0 for identical images. In two folders, images are paired by name, and the last line is the mean and
    the sample standard deviation. The exit code is 1 if any image could not be paired or compared.
    """
    if first.is_dir() != second.is_dir():
        raise VGGError("give two images or two folders, not one of each")
    names = list(dict.fromkeys(metric.lower() for metric in metrics or ["lpips"]))
    mapped = next((name for name in names if name.startswith("lpips")), "")
    if plot and (first.is_dir() or not mapped):
        raise VGGError("--map needs two images and the metric lpips")
    check_output(plot, overwrite, *PLOT_FORMATS)
    check_output(results, overwrite, ".csv")
    parsed_range = options.parse_pixel_range(pixel_range)
    from vggnet.tasks.compare import Comparer

    options.prepare_torch(threads)
    pairs, unpaired = _pair_folders(first, second, suffixes or []) if first.is_dir() else ([(first, second)], [])
    comparers = {
        name: Comparer(
            name,
            model=model,
            convention=convention,
            device=device or "cpu",
            precision=precision,
            pixel_range=parsed_range,
            crop_border=crop_border,
        )
        for name in names
    }
    rows = []
    for a, b in progress(pairs, total=len(pairs), unit=" pairs"):
        rows.append(row := _measure(a, b, comparers))
        if row.error:
            warn(f"cannot compare {a} with {b}: {row.error}")
        elif first.is_dir() and not as_json:
            show(f"{_as_text(row.distances)}  {printable(a.relative_to(first))}")
    measured = [row for row in rows if not row.error]
    if "dists" in names and "dists@256" not in names and any(row.shorter_side > DISTS_SIDE for row in measured):
        warn("dists is at the images' own size: for the resize that its authors' script does, use --metric dists@256")
    if plot and measured:
        from vggnet import plots

        comparer = comparers[mapped]
        plots.save(plots.differences(comparer.prepare(first, second), comparer.map(first, second)), plot)
    if results:
        cells = ({"a": row.a, "b": row.b, **row.distances, "error": row.error} for row in rows)
        write_csv(results, cells, ["a", "b", *names, "error"])
    columns = {name: [row.distances[name] for row in measured] for name in names}
    means = {name: fmean(column) for name, column in columns.items() if column}
    deviations = {name: stdev(column) for name, column in columns.items() if len(column) > 1}
    if as_json:
        show(json.dumps(_report(names, means, deviations, rows, unpaired)))
    elif measured:
        show(f"{_as_text(means, deviations)}  mean of {len(measured):,}" if first.is_dir() else _as_text(means))
    if unpaired or len(measured) < len(pairs):
        raise Exit(1)


def _pair_folders(first: Path, second: Path, suffixes: list[str]) -> tuple[list[tuple[Path, Path]], list[Path]]:
    from vggnet.tasks.compare import pair_by_name

    pairs, unpaired, found_suffix = pair_by_name(first, second, suffixes)
    if not pairs:
        raise VGGError(f"no image in {first} has one of the same name in {second}: give what names add with --suffix")
    if found_suffix:
        warn(f"names are paired without the suffix {found_suffix}")
    warn_skipped("images left out for having no match by name, or several", unpaired)
    return pairs, unpaired


def _measure(a: Path, b: Path, comparers: Mapping[str, Comparer]) -> Row:
    """Read each image once, for all the metrics."""
    from vggnet import images

    pixel_range = next(iter(comparers.values())).pixel_range
    try:
        pair = [images.read_named(path, pixel_range=pixel_range) for path in (a, b)]
        return Row(a, b, {name: comparer(*pair) for name, comparer in comparers.items()}, "", min(pair[0].size))
    except VGGError as error:
        return Row(a, b, {}, str(error))


def _as_text(distances: Mapping[str, float], deviations: Mapping[str, float] | None = None) -> str:
    """Format one metric as a bare number, and several each after its name."""
    cells = {name: f"{value:.4f}" for name, value in distances.items()}
    cells |= {name: f"{cells[name]} ± {deviation:.4f}" for name, deviation in (deviations or {}).items()}
    return "  ".join(f"{name} {cell}" if len(cells) > 1 else cell for name, cell in cells.items())


def _report(
    names: list[str],
    means: Mapping[str, float],
    deviations: Mapping[str, float],
    rows: Iterable[Row],
    unpaired: Iterable[Path],
) -> dict[str, Any]:
    """Return what `--json` prints. With several metrics a key is plural, and its numbers go by name."""

    def entry(key: str, numbers: Mapping[str, float]) -> dict[str, Any]:
        by_name = {name: numbers.get(name) for name in names}
        return {f"{key}s": by_name} if len(names) > 1 else {key: by_name[names[0]]}

    pairs = [
        {"a": str(row.a), "b": str(row.b)} | ({"error": row.error} if row.error else entry("distance", row.distances))
        for row in rows
    ]
    summary = entry("distance", means) | entry("deviation", deviations)
    summary |= {"metrics": names} if len(names) > 1 else {"metric": names[0]}
    return summary | {"pairs": pairs, "unpaired": list(map(str, unpaired))}
