"""`vgg distance`."""

import json
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vggnet.cli import options
from vggnet.cli.output import check_output, complain, mention, progress, show
from vggnet.errors import VGGError
from vggnet.files import PLOT_FORMATS
from vggnet.text import printable

if TYPE_CHECKING:
    from vggnet.distances import Comparer


def distance(
    first: Annotated[Path, typer.Argument(metavar="A", help="A picture, or a folder of them.", exists=True)],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another, of the same size or names.", exists=True)],
    metric: Annotated[str, typer.Option(metavar="lpips|dists", help="Both are 0 for equal pictures.")] = "lpips",
    plot: Annotated[
        Path | None, typer.Option("--map", metavar="FILE", help="Draw where two pictures differ, by LPIPS.")
    ] = None,
    model: options.Model = "vgg16",
    convention: options.Convention = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure how different pictures look."""
    if first.is_dir() != second.is_dir():
        raise VGGError("give two pictures or two folders, not one of each")
    if plot and (first.is_dir() or metric.lower() != "lpips"):
        raise VGGError("--map takes two pictures and the metric lpips")
    check_output(plot, overwrite, *PLOT_FORMATS)
    from vggnet.distances import Comparer, Pairing, pair_up

    options.prepare_torch(threads)
    pairs, alone = pair_up(first, second) if first.is_dir() else Pairing([(first, second)], [])
    if not pairs:
        raise VGGError(f"no picture in {first} has one of the same name in {second}")
    mention("pictures left out for having no single partner", alone)
    comparer = Comparer(metric, model=model, convention=convention, device=device or "cpu")
    results = []
    for result in progress((_compare(comparer, *pair) for pair in pairs), total=len(pairs), unit=" pairs"):
        results.append(result)
        if first.is_dir() and "distance" in result and not as_json:
            show(f"{result['distance']:.4f}  {printable(Path(result['a']).relative_to(first))}")
    found = [result["distance"] for result in results if "distance" in result]
    if plot and found:
        from vggnet import images, plots

        pictures = [images.read(path) for path in (first, second)]
        plots.save(plots.differences(pictures, comparer.map(*pictures)), plot)
    if as_json:
        summary = {"distance": fmean(found) if found else None, "metric": metric.lower()}
        show(json.dumps(summary | {"pairs": results, "unpaired": list(map(str, alone))}))
    elif found:
        show(f"{fmean(found):.4f}" + f"  mean of {len(found):,}" * first.is_dir())
    if alone or len(found) < len(pairs):
        raise typer.Exit(1)


def _compare(comparer: "Comparer", first: Path, second: Path) -> dict[str, Any]:
    names = {"a": str(first), "b": str(second)}
    try:
        return names | {"distance": comparer(first, second)}
    except VGGError as error:
        complain(f"cannot compare {first} with {second}: {error}")
        return names | {"error": str(error)}
