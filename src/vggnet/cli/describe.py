"""`vgg describe`: an architecture's costs, comparisons and plots."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from vggnet.cli import options
from vggnet.cli.options import Convention, Device, Json, Overwrite, PixelRange, find_images, numbers
from vggnet.cli.output import check_output, progress, report_unreadable, show
from vggnet.errors import VGGError
from vggnet.utils.files import PLOT_FORMATS

if TYPE_CHECKING:
    from vggnet.analysis.text import Report
    from vggnet.architecture import Architecture


class PlotView(StrEnum):
    """What `--plot` draws."""

    architecture = "architecture"
    costs = "costs"
    field = "field"


# The options that each report can use, beside --json. Any other would be ignored, so it is refused.
CHANGE_OPTIONS = {"blocks", "width", "kernel", "batch_norm", "fused", "classes", "hidden", "train_size"}
MODEL_OPTIONS = {"model", "convention", "architecture", "size", "trunk", *CHANGE_OPTIONS}
COST_OPTIONS = {*MODEL_OPTIONS, "batch", "dtype", "save", "overwrite"}
REPORT_OPTIONS = {
    "small_filters": {"kernel"},
    "family": MODEL_OPTIONS,
    "effective": {"model", "convention", "pixel_range", "device", "layer", "plot", "overwrite"},
    "explain": COST_OPTIONS,
    "against": {*COST_OPTIONS, "plot", "view"},
    "model": {*COST_OPTIONS, "plot", "view", "memory"},
}


def describe(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            help="A name such as vgg19, E or alexnet, an architecture file or a saved model. By default, vgg16."
        ),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Compare with this model, matching layers by name.")
    ] = None,
    explain: Annotated[str | None, Option(metavar="LAYER", help="Work through one layer's formulas.")] = None,
    memory: Annotated[bool, Option("--memory", help="Show each layer's memory in place of its compute.")] = False,
    family: Annotated[
        bool, Option("--family", help="Compare A to E and their relatives. A model or a change adds a row.")
    ] = False,
    small_filters: Annotated[
        bool, Option("--small-filters", help="Compare stacks of 3x3 with 5x5 to 11x11, or with --kernel.")
    ] = False,
    size: Annotated[
        str | None,
        Option(metavar="N|HxW", help="Input size (default: the training size). The layers stay as they are."),
    ] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Batch size (default: 1).")] = None,
    dtype: Annotated[
        str | None,
        Option(
            metavar="TYPE", help="Of weights and activations: float32 (default), float64, float16, bfloat16 or int8."
        ),
    ] = None,
    blocks: Annotated[
        str | None, Option(metavar="N,N,...", help="What if: convolutions in each block of a named VGG or RepVGG.")
    ] = None,
    width: Annotated[
        float | None, Option(metavar="FACTOR", help="What if: multiply the channels, by up to 16.")
    ] = None,
    kernel: Annotated[int | None, Option(metavar="N", help="What if: this odd kernel size. 1x1 layers stay.")] = None,
    batch_norm: Annotated[bool, Option("--batch-norm", help="What if: batch norm after each convolution.")] = False,
    fused: Annotated[bool, Option("--fused", help="Fuse a RepVGG's branches, as the engine does.")] = False,
    classes: Annotated[int | None, Option(metavar="N", help="What if: the number of classes.")] = None,
    hidden: Annotated[int | None, Option(metavar="N", help="What if: the channels of fc6 and fc7.")] = None,
    train_size: Annotated[int | None, Option(metavar="N", help="What if: fc6 is fitted to this input.")] = None,
    trunk: Annotated[bool, Option("--trunk", help="Leave out the classifier head.")] = False,
    effective: Annotated[
        list[Path] | None,
        Option(
            metavar="PHOTOS",
            help="Measure the weights' effective receptive field on a photo or folder; repeatable.",
            readable=False,
        ),
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A layer for --effective (default: each block's last); repeatable."),
    ] = None,
    convention: Convention = None,
    architecture: Annotated[
        str | None, Option(metavar="FILE", help="The layers of a state dict whose layout is not known, as .json.")
    ] = None,
    pixel_range: PixelRange = None,
    device: Device = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw a plot: .png, .svg or .pdf.")] = None,
    view: Annotated[PlotView | None, Option(help="What --plot draws. By default, the architecture.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the architecture file, as .json.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Count an architecture's parameters, FLOPs and memory, or compare two.

    With --against, the options --size, --batch, --dtype and --trunk apply to both models, and each "What if" to the
    first alone. Without --size, each model is at its own training size.
    """
    from vggnet import analysis
    from vggnet.architecture import file_format

    # `is not False`, since a zero equals False and must reach the check that refuses it.
    passed = {name: value for name, value in context.params.items() if value not in (None, ()) and value is not False}
    _check_options(set(passed) - {"as_json"})
    check_output(plot, overwrite, *PLOT_FORMATS)
    check_output(save, overwrite, ".json")
    if small_filters:
        return _show_report(analysis.small_filters() if kernel is None else analysis.small_filters([kernel]), as_json)
    model = "vgg16" if model is None else model
    if effective:
        return _show_effective_fields(model, convention, pixel_range, device, effective, layer or [], plot, as_json)

    keywords = {*CHANGE_OPTIONS, "batch", "dtype"}
    changes: dict[str, Any] = {name: value for name, value in passed.items() if name in keywords}
    if blocks is not None:
        changes["blocks"] = numbers("blocks", blocks, int)
    sides = None if size is None else _parse_size(size)
    description = analysis.describe(_subject(model, convention, architecture), size=sides, head=not trunk, **changes)
    if family:
        return _show_report(
            analysis.family(description) if MODEL_OPTIONS & passed.keys() else analysis.family(), as_json
        )

    compared = description if against is None else description.against(against, size=sides)
    report = compared if explain is None else description.explain(explain)
    if plot:
        from vggnet import plots

        draw_by_view = {"architecture": plots.architecture, "costs": plots.costs, "field": plots.receptive_field}
        plots.save(draw_by_view[view or PlotView.architecture](compared), plot)
    if save:
        file_format.write(description.architecture, save)
    return show(description.table(memory=True)) if memory and not as_json else _show_report(report, as_json)


def _subject(model: str, convention: str | None, architecture: str | None) -> str | Architecture:
    """Return what to describe. Another library's file may need these two options before its layers are known."""
    if convention is None and architecture is None:
        return model
    if Path(model).suffix.lower() == ".json" or not Path(model).expanduser().is_file():
        option = "--convention" if architecture is None else "--architecture"
        raise VGGError(f"{option} is for a file of weights, and {model} is not one")
    from vggnet.weights import open_architecture

    return open_architecture(model, convention, architecture)


def _show_effective_fields(
    model: str,
    convention: str | None,
    pixel_range: str | None,
    device: str | None,
    paths: list[Path],
    layers: list[str],
    plot: Path | None,
    as_json: bool,
) -> None:
    """Run `--effective`, the one report that needs weights and PyTorch."""
    if Path(model).suffix.lower() == ".json":
        raise VGGError(f"--effective needs weights, and {model} has none: give a pretrained name or a saved model")
    files = find_images(paths)

    from vggnet.effective_field import effective_fields

    measured = effective_fields(
        model,
        progress(files, total=len(files)),
        layers,
        convention=convention,
        device=device or "cpu",
        pixel_range=options.parse_pixel_range(pixel_range),
        skip_unreadable=True,
    )
    report_unreadable(measured.unreadable)
    if plot:
        from vggnet import plots

        plots.save(plots.effective_field(measured), plot)
    _show_report(measured, as_json)
    if measured.unreadable:
        raise typer.Exit(1)


def _show_report(report: Report, as_json: bool) -> None:
    show(json.dumps(report.to_data(), indent=2) if as_json else str(report))


def _check_options(passed: set[str]) -> None:
    """Refuse an option that lacks the one it depends on, or that the chosen report would ignore."""
    for dependent, needed in (("view", "plot"), ("layer", "effective"), ("pixel_range", "effective")):
        if dependent in passed and needed not in passed:
            raise VGGError(f"{_flag(dependent)} needs {_flag(needed)}")
    report = next((name for name in REPORT_OPTIONS if name in passed), "model")
    if unused := passed - REPORT_OPTIONS[report] - {report}:
        raise VGGError(f"{_flag(min(unused))} does not go with {_flag(report)}: leave one out")


def _flag(name: str) -> str:
    return "a model" if name == "model" else "--" + name.replace("_", "-")


def _parse_size(text: str) -> tuple[int, int]:
    """Return the height and width that `N` or `HxW` means."""
    height, cross, width = text.lower().partition("x")
    try:
        return int(height), int(width if cross else height)
    except ValueError:
        raise VGGError(f"--size takes a side, or a height and a width as in 480x640, not {text!r}") from None
