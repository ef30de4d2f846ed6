"""`vgg evaluate`: a model's quality on labelled images."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, progress, report_unreadable, show, warn, warn_skipped
from vggnet.errors import VGGError
from vggnet.utils.files import PLOT_FORMATS

if TYPE_CHECKING:
    from vggnet.tasks.evaluate.evaluation import Evaluation


def evaluate(
    folder: Annotated[
        Path,
        Argument(
            help="A folder with one subfolder per class, or the images for --labels. If it is split, val is scored, "
            "or else test."
        ),
    ],
    labels: options.Labels = None,
    label_column: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="The table's column of labels, or its columns of flags or numbers.  [default: those named like the "
            "model's outputs, or one with a heading such as label]",
        ),
    ] = None,
    models: options.Models = None,
    convention: options.Convention = None,
    thresholds: options.Thresholds = None,
    protocol: options.Protocol = None,
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    pixel_range: options.PixelRange = None,
    report: Annotated[
        Path | None,
        Option(metavar="DIR", help="Save report.html here, with ROC and other plots and the worst mistakes."),
    ] = None,
    results: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Save each image's true label and predictions as CSV.")
    ] = None,
    confusion: Annotated[
        Path | None,
        Option(
            metavar="FILE.png",
            help="Plot the confusion matrix as PNG, SVG or PDF. Of more than 25 classes, it shows those with the "
            "most mistakes.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Measure a model's accuracy on labelled images.

    Prints the accuracy, and each class's precision, recall, F1 and AUC; for regression, R² and the mean absolute error;
    with boxes, the localisation error. To resume after an interruption, run the same command again.

    Beside the metrics, --json has task, images, models (each with its protocol), unreadable and flawed (each with path
    and error), and the counts unlabelled, absent and boxed_images.
    """
    from vggnet import images
    from vggnet.tasks.evaluate.evaluator import evaluating

    if report:
        _check_report(report, overwrite, [path for path in (results, confusion) if path])
    check_output(results, overwrite, ".csv")
    check_output(confusion, overwrite, *PLOT_FORMATS)
    images.configure_pillow()
    settings = options.inference_options(protocol, scales, mirror, threads, device, convention, pixel_range, precision)
    with evaluating(
        folder,
        models or "vgg16",
        labels,
        label_column,
        thresholds,
        report,
        progress,
        settings,
        for_confusion=bool(confusion),
    ) as result:
        report_left_out(result)
        failed = bool(result.unreadable or result.flawed)
        try:
            show(json.dumps(result.as_data()) if as_json else result.text())
        except BrokenPipeError:  # which does not cost the files
            failed = True
        finally:
            if results:
                result.save_results(results)
            if confusion:
                result.plot_confusion(confusion)
    if failed:
        raise Exit(1)


def _check_report(folder: Path, overwrite: bool, other_outputs: list[Path]) -> None:
    """Refuse a report that could not be written. Make its folder now if other outputs are to go there too."""
    from vggnet.tasks.evaluate.report_files import REPORT_FILES, check_report_folder

    check_report_folder(folder)
    for path in other_outputs:
        if path.parent.resolve() == folder.resolve():
            if path.name in REPORT_FILES:
                raise VGGError(f"the report writes {path} itself: choose another name")
            folder.mkdir(parents=True, exist_ok=True)
    for name in REPORT_FILES if folder.is_dir() else ():
        check_output(folder / name, overwrite, Path(name).suffix)


def report_left_out(result: Evaluation) -> None:
    """Print on stderr whatever an evaluation did not score, and why."""
    for note in result.notes:
        warn(note)
    warn_skipped("images left out for having no label", result.unlabelled)
    warn_skipped("names left out for having no image", result.absent)
    report_unreadable(result.unreadable + [(path, f"boxes left out: {flaw}") for path, flaw in result.flawed])
