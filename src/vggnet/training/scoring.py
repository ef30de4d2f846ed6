"""The end of a run: calibrates the model, writes it, and scores it on images that decided nothing about their score.

Images flatter whatever they have chosen, be it an epoch or a temperature. So the images are in parts, and each part is
scored with the choices that the others make: cross-fitting. The model that is kept has the choices of them all.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from vggnet.architecture import Architecture
from vggnet.datasets import Example
from vggnet.errors import VGGError
from vggnet.images.boxes import ENOUGH_OVERLAP
from vggnet.tasks.classify import Classifier
from vggnet.tasks.evaluate.metrics import Interval, wilson
from vggnet.tasks.evaluate.report import Report
from vggnet.tasks.evaluate.report_files import save_report
from vggnet.tasks.locate.locator import Locator
from vggnet.training.calibration import Calibration, Calibrator, Scores, last_linear_layer, with_rescaled_scores
from vggnet.training.checkpoint import TrainState
from vggnet.training.context import RunContext
from vggnet.training.metrics import select_epoch
from vggnet.training.result import validation_line
from vggnet.training.run_folder import RunFolder
from vggnet.utils.files import replacing
from vggnet.utils.progress import Progress
from vggnet.weights import open_model
from vggnet.weights.formats import native

SMALLEST_PROBABILITY = 1e-300
"""Keeps logs finite."""


class Part(NamedTuple):
    """Some of the examples, and the model file that is scored on them."""

    model: Path
    examples: list[Example]


class BoxScore(NamedTuple):
    """The share of the images whose class and box are both right."""

    accuracy: float
    accuracy_interval: Interval


def finish_run(
    run: RunFolder,
    context: RunContext,
    state: TrainState,
    architecture: Architecture,
    folds: Sequence[Part],
    progress: Progress,
    say: Callable[[str], None],
) -> Report | BoxScore | None:
    """Write the run's model and its report, and return the score if there are images for one."""
    kept = run.stage_model(state.stage)
    parts = [part for part in folds or _validation_parts(run, context, state) if part.examples]
    scorer = Scorer(context, progress)
    calibrates = context.recipe.calibrate and context.task.name != "regress" and last_linear_layer(architecture)
    calibration = state.calibration if calibrates else None
    score: Report | BoxScore | None = None
    try:
        by_part: list[Calibration | None] = [None] * len(parts)
        if parts and calibrates:
            prior = None if folds else calibration  # the probe has seen the images that the folds score
            calibration = scorer.calibration(folds or [Part(kept, context.data.val)], prior)
            by_part = [scorer.calibration(_others(part, parts, folds), prior) for part in parts]
        if parts:
            score = scorer.box_score(parts) if context.recipe.localises else scorer.report(parts, by_part)
    except VGGError as error:  # such as a layer that the engine lacks, which takes nothing from the finished run
        say(f"{run.model} is not scored: {error}")

    _write_model(kept, calibration, scorer.calibrator, run.model)
    if isinstance(score, Report):
        _write_report(score, parts, context, run.path)
    run.finish(state.stage)
    return score


def _validation_parts(run: RunFolder, context: RunContext, state: TrainState) -> list[Part]:
    """Return each half of the validation images, with the model that the other half has chosen."""
    kept = run.stage_model(state.stage)
    models = [kept, kept]
    if context.selects_epoch:
        best = select_epoch(state.stage_epochs, "best")
        agrees = [epoch.step == best.step for epoch in state.chosen_by_halves] or [False, False]
        models = [kept if is_same else path for is_same, path in zip(agrees, run.half_models, strict=True)]
    return list(map(Part, reversed(models), context.data.val_halves, strict=True))


def _others(part: Part, parts: Sequence[Part], folds: Sequence[Part]) -> list[Part]:
    """Return what calibrates a part: the other folds with their own models, or the other half with this one's."""
    return [other if folds else other._replace(model=part.model) for other in parts if other is not part]


def _write_model(source: Path, calibration: Calibration | None, calibrator: Calibrator, path: Path) -> None:
    if calibration:
        offsets = calibration.apply(0, calibrator.log_odds)
        native.write(with_rescaled_scores(open_model(source), calibration.gain, offsets), path)
    else:
        with replacing(path) as draft:
            shutil.copyfile(source, draft)


def _write_report(report: Report, parts: Sequence[Part], context: RunContext, folder: Path) -> None:
    models = {example.path: part.model for part in parts for example in part.examples}
    summary = [validation_line(report.images, context.recipe, context.data.held_out), *report.summary()]
    save_report(report, folder, models, summary=summary, picture=context.reader.picture, **context.inference_options)


class Scorer:
    """Runs model files on examples as `vgg evaluate` does, each pair only once."""

    def __init__(self, context: RunContext, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self.calibrator = context.calibrator(context.data.train)
        self._outputs: dict[Path, dict[Example, Any]] = {}

    def report(self, parts: Sequence[Part], calibrations: Sequence[Calibration | None]) -> Report:
        """Return the report on all the parts, each with its own calibration."""
        data, task = self._context.data, self._context.task
        outputs = [
            task.outputs(calibration.apply(self._scores(part), self.calibrator.log_odds))
            if calibration
            else self._run(part)
            for part, calibration in zip(parts, calibrations, strict=True)
        ]
        examples = [example for part in parts for example in part.examples]
        return Report(task, data.classes, [path for path, _ in examples], data.targets(examples), np.vstack(outputs))

    def calibration(self, parts: Sequence[Part], prior: Calibration | None) -> Calibration | None:
        """Return the calibration that these images give, beside an earlier estimate."""
        if not parts:
            return prior
        truth = self._context.data.targets([example for part in parts for example in part.examples])
        return self.calibrator.fit(np.vstack([self._scores(part) for part in parts]), truth, prior)

    def box_score(self, parts: Sequence[Part]) -> BoxScore:
        """Return how often the models get both the class and the box right."""
        total = sum(len(part.examples) for part in parts)
        results = (is_right for part in parts for is_right in self._are_located(part))
        right = sum(self._progress(results, total=total, unit=" images"))
        return BoxScore(right / total, wilson(right, total))

    def _are_located(self, part: Part) -> Iterator[bool]:
        locator = Locator(part.model, **self._context.inference_options)
        for path, boxes in locator.each((path for path, _ in part.examples), top=1):
            annotation = self._context.data.annotations[path]  # type: ignore[index]
            yield isinstance(boxes, list) and annotation.overlap([boxes[0].label], boxes[0].box) > ENOUGH_OVERLAP

    def _scores(self, part: Part) -> Scores:
        """Return the scores that give the part's probabilities."""
        probabilities = self._run(part).clip(SMALLEST_PROBABILITY, np.nextafter(1, 0))
        scores: Scores = (logit if self._context.task.name == "multi-label" else np.log)(probabilities)
        return scores

    def _run(self, part: Part) -> Scores:
        """Return the (N, C) probabilities or numbers."""
        known = self._outputs.setdefault(part.model, {})
        if any(example not in known for example in part.examples):
            context = self._context
            needs_both_halves = context.data.val and (context.recipe.calibrate or not context.selects_epoch)
            examples = context.data.val if needs_both_halves else part.examples  # so that the model is opened once
            classifier = Classifier(part.model, **context.inference_options)
            known.update(zip(examples, context.run_task(classifier.outputs, examples, self._progress), strict=True))
        return np.array([known[example] for example in part.examples])
