"""Writes a report to a folder: a page with its figures and plots, a table, and a sheet of the worst mistakes."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from vggnet import images
from vggnet.datasets.folders import REPORT_FILES as REPORT_FILES
from vggnet.datasets.folders import REPORT_PAGE
from vggnet.errors import PictureError, VGGError
from vggnet.images import Picture
from vggnet.tasks.ensemble import Ensemble
from vggnet.tasks.evaluate.metrics import wilson
from vggnet.tasks.evaluate.report import Mistake, Report, Summary
from vggnet.tasks.members import AnyModel, InferenceOptions
from vggnet.utils.files import check_writable, replacing, save_figure, write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from vggnet.plots.report import Curve, Panel

MISTAKES = 12
THUMBNAIL = 256
"""The shorter side of an image on the sheet of mistakes."""
PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Evaluation report</title>
<style>
body {{ font-family: sans-serif; max-width: 75em; margin: 2em auto; padding: 0 1em }}
table {{ border-collapse: collapse; margin: 1em 0 }}
td, th {{ padding: 0.2em 1.5em 0.2em 0 }}
img {{ max-width: 100%; max-height: 95vh; vertical-align: top }}
</style>
<h1>Evaluation report</h1>
{figures}
<p><a href="per_class.csv">per_class.csv</a> has every row in full.</p>
{plots}
</html>
"""

type HeatModels = AnyModel | Ensemble | Mapping[Path, AnyModel] | None
"""The model that made a report's predictions or, after cross-validation, each image's own. None draws no heat maps."""


def save_report(
    report: Report,
    folder: str | os.PathLike[str],
    model: HeatModels,
    *,
    summary: Summary | None = None,
    picture: Callable[[Path], Picture] = Path,
    **options: Unpack[InferenceOptions],
) -> None:
    """Write those of `REPORT_FILES` that suit the task, in place of any earlier report in the folder.

    `summary` replaces the page's headline figures. `picture` gives a path's image, if the paths are only names.
    """
    root = Path(folder).expanduser()
    figures = dict(_figures(report))
    if mistakes := report.worst_mistakes(MISTAKES):
        figures["mistakes.png"] = _sheet(report, mistakes, picture, model, options)
    try:
        root.mkdir(parents=True, exist_ok=True)
        if (root / REPORT_PAGE).exists():
            for name in set(REPORT_FILES) - {REPORT_PAGE}:
                (root / name).unlink(missing_ok=True)
    except OSError as error:
        raise VGGError(f"cannot write {root}: {error.strerror}") from error
    plots = "\n".join(f'<img src="{name}" alt="{Path(name).stem}">' for name in figures)
    with replacing(root / REPORT_PAGE) as draft:  # first, since it keeps the others from being read as data
        draft.write_text(PAGE.format(figures=report.html(summary), plots=plots), "utf-8")
    write_csv(root / "per_class.csv", [_flattened(row._asdict()) for row in report.per_class or report.per_output])
    for name, figure in figures.items():
        save_figure(figure, root / name, dpi=100, bbox_inches="tight")


def check_report_folder(folder: Path) -> None:
    """Raise `VGGError` unless a report could be written to this folder, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise VGGError(f"{nearest} is a file, and a report needs a folder")
    check_writable(nearest / REPORT_PAGE)


def confusion_figure(report: Report) -> Figure:
    """Draw the confusion matrix of a report on classes."""
    from vggnet.plots.confusion import plot

    return plot(report.confusion(), report.labels, f"Accuracy {report.accuracy:.1%} on {report.images:,} images")


def _flattened(row: Mapping[str, object]) -> dict[str, object]:
    """Return the row with a column for each end of an interval."""
    flat: dict[str, object] = {}
    for key, value in row.items():
        if (name := key.removesuffix("_interval")) == key:
            flat[key] = value
        else:
            flat[f"{name}_low"], flat[f"{name}_high"] = value if isinstance(value, tuple) else (None, None)
    return flat


def _figures(report: Report) -> Iterator[tuple[str, Figure]]:
    """Yield each plot that the images define, with its file's name."""
    from vggnet.plots import report as plots

    if report.task.name == "regress":
        r2 = [row.r2 for row in report.per_output]
        scatter = plots.predicted_against_true(report.labels, report.truth, report.outputs, r2)
        yield "predicted_against_true.png", scatter
        return
    roc: list[Curve] = []
    precision_recall: list[Curve] = []
    for index, ranking in report.rankings.items():
        row = report.per_class[index]
        point = None if row.precision is None or row.recall is None else (row.recall, row.precision)
        precision_recall.append(
            plots.Curve(row.label, ranking.average_precision, ranking.precision_recall_curve, point)
        )
        if row.auc is not None and row.recall is not None:
            false_rate = (row.predicted - row.recall * row.images) / (report.images - row.images)
            roc.append(plots.Curve(row.label, row.auc, ranking.roc_curve, (false_rate, row.recall)))
    if roc:
        yield "roc.png", plots.roc(roc)
    if precision_recall:
        yield "precision_recall.png", plots.precision_recall(precision_recall)
    counts, hits, stated = report.calibration
    intervals = list(map(wilson, hits.tolist(), counts.tolist(), strict=True))
    subject = "the most probable class" if report.task.name == "classify" else "a label"
    error = report.calibration.error
    yield "reliability.png", plots.reliability(stated, hits / counts, intervals, counts, error, subject)
    if report.task.name == "classify":
        yield "confusion.png", confusion_figure(report)


def _sheet(
    report: Report,
    mistakes: Sequence[Mistake],
    picture: Callable[[Path], Picture],
    model: HeatModels,
    options: InferenceOptions,
) -> Figure:
    """Draw each mistake beside the heat map of the output that was wrong. One model is in memory at a time."""
    from vggnet.plots import report as plots

    sources = {m: model[report.paths[m.row]] if isinstance(model, Mapping) else model for m in mistakes}
    panels: dict[Mistake, Panel] = {}
    for source in dict.fromkeys(sources.values()):
        ensemble = source if source is None or isinstance(source, Ensemble) else Ensemble(source, options)
        for mistake in (mistake for mistake in mistakes if sources[mistake] == source):
            panel = plots.Panel(Path(*report.paths[mistake.row].parts[-2:]), mistake.truth, mistake.prediction)
            panels[mistake] = _with_images(panel, picture(report.paths[mistake.row]), mistake.output, ensemble, options)
    return plots.mistakes([panels[mistake] for mistake in mistakes])


def _with_images(
    panel: Panel, picture: Picture, output: int, ensemble: Ensemble | None, options: InferenceOptions
) -> Panel:
    """Return the panel with its image and heat map. The image may have gone since, or be too thin for a map."""
    from vggnet.tasks.locate.locator import image_heat

    pixel_range = ensemble.members[0].protocol.pixel_range if ensemble else options.get("pixel_range")
    with suppress(PictureError):
        picture = images.rereadable(picture)
        panel = panel._replace(image=images.read(picture, THUMBNAIL, pixel_range=pixel_range))
        if ensemble:
            panel = panel._replace(heat=image_heat(ensemble, picture, [output])[0])
    return panel
