"""`vgg evaluate`: error rates on labelled images."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from vggnet.cli import options
from vggnet.cli.output import check_output, failure_as_data, progress, report_unreadable, show, warn, warn_skipped
from vggnet.utils.files import PLOT_FORMATS
from vggnet.utils.text import printable

if TYPE_CHECKING:
    from vggnet.tasks.evaluate.evaluation import Evaluation


def evaluate(
    folder: Annotated[Path, Argument(help="A folder with one subfolder per class, or the images for --labels.")],
    labels: options.Labels = None,
    models: options.Models = None,
    convention: options.Convention = None,
    protocol: options.Protocol = None,
    scales: options.Scales = None,
    mirror: options.Mirror = None,
    pixel_range: options.PixelRange = None,
    results: Annotated[Path | None, Option(metavar="FILE.csv", help="Save each image's predictions as CSV.")] = None,
    confusion: Annotated[Path | None, Option(metavar="FILE.png", help="Save a plot of the confusion matrix.")] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    as_json: options.Json = False,
) -> None:
    """Measure a model's accuracy on labelled images.

    Prints the top-1 and top-5 error, and the localisation error if there are boxes. To resume after an interruption,
    run the same command again.
    """
    from vggnet import images
    from vggnet.tasks.evaluate.evaluator import evaluating

    check_output(results, overwrite, ".csv")
    check_output(confusion, overwrite, *PLOT_FORMATS)
    images.configure_pillow()
    settings = options.inference_options(protocol, scales, mirror, threads, device, convention, pixel_range, precision)
    with evaluating(folder, models or "vgg16", labels, progress, settings) as result:
        report_left_out(result)
        try:
            show(json.dumps(as_data(result)) if as_json else _as_text(result))
        finally:  # a closed pipe does not cost the files
            if results:
                result.save_results(results)
            if confusion:
                result.plot_confusion(confusion)
    if result.unreadable or result.flawed:
        raise Exit(1)


def report_left_out(result: Evaluation) -> None:
    """Print on stderr whatever an evaluation did not score, and why."""
    for note in result.notes:
        warn(note)
    warn_skipped("images left out for having no label", result.unlabelled)
    warn_skipped("names left out for having no image", result.absent)
    report_unreadable(result.unreadable + [(path, f"boxes left out: {flaw}") for path, flaw in result.flawed])


def _as_text(result: Evaluation) -> str:
    """Return the table that the command prints."""
    from vggnet.tasks.evaluate.report import wilson

    def error(wrong: int, count: int) -> str:
        low, high = wilson(wrong, count)
        return f"{wrong / count:6.2%}  ({wrong:,} wrong; 95% interval {low:.1%} to {high:.1%})"

    tops = (1, 5) if len(result.class_names) > 5 else (1,)
    counts = {"taken from an interrupted run": result.resumed, "more unreadable": len(result.unreadable)}
    rows = [("model", f"{name}: {protocol}") for name, protocol in result.protocols]
    rows.append(("images", f"{result.images:,} in {result.folder}"))
    rows += [("", f"{count:,} {what}") for what, count in counts.items() if count]
    rows += [(f"top-{top} error", error(result.mistakes(top), result.images)) for top in tops]
    rows.append(("mean class recall", f"{result.mean_class_recall:6.2%}"))
    if boxed := len(result.box_scores):
        rows.append(("localisation", f"{boxed:,} images with boxes"))
        rows += [(f"  top-{top} error", error(result.misplaced(top), boxed)) for top in tops]
        rows.append(("  given the class", error(result.misplaced(None), boxed)))
    return "\n".join(f"{heading:19}{printable(text)}" for heading, text in rows)


def as_data(result: Evaluation) -> dict[str, object]:
    """Return what `--json` prints."""
    tops = {"top1": 1, "top5": 5, "true_class": None} if result.box_scores else {}
    return {
        "images": result.images,
        "top1_error": result.top1_error,
        "top5_error": result.top5_error,
        "top1_interval": result.interval(1),
        "top5_interval": result.interval(5),
        "mean_class_recall": result.mean_class_recall,
        "boxed_images": len(result.box_scores),
        **{f"{name}_localisation_error": result.localisation_error(top) for name, top in tops.items()},
        "models": [
            {"model": name, "protocol": protocol.name, "scales": protocol.scales, "mirror": protocol.mirror}
            for name, protocol in result.protocols
        ],
        "unreadable": [failure_as_data(path, cause) for path, cause in result.unreadable],
        "flawed": [failure_as_data(path, flaw) for path, flaw in result.flawed],
        "unlabelled": len(result.unlabelled),
        "absent": len(result.absent),
    }
