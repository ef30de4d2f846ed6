"""`train`: from a request to a run that is ready to go, or to go on."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from vggnet import accelerated
from vggnet.boxes import ENOUGH_OVERLAP
from vggnet.classify import Classifier
from vggnet.datasets import Example
from vggnet.errors import VGGError
from vggnet.localisation import Locator
from vggnet.network import Network, grow
from vggnet.network.devices import within_memory
from vggnet.protocols import Protocol
from vggnet.text import printable
from vggnet.threads import thread_count
from vggnet.tracking import Tracker, untracked
from vggnet.training.checkpoint import Checkpoint
from vggnet.training.data import Data
from vggnet.training.history import Epoch, Position, kept
from vggnet.training.job import Job
from vggnet.training.loop import Loop
from vggnet.training.probe import fit_output, typical_pictures
from vggnet.training.reader import Reader
from vggnet.training.recipes import Recipe
from vggnet.training.request import Request
from vggnet.training.run_folder import RunFolder
from vggnet.training.start import Start
from vggnet.training.survey import survey
from vggnet.training.team import assembled
from vggnet.training.tuning import first_tuned


class Result(NamedTuple):
    model: Path
    recipe: Recipe
    labels: list[str]
    images: int
    val_images: int
    held_out: bool
    """Whether the validation pictures were taken from the training folder."""
    epochs: list[Epoch]
    best: Epoch
    """The last stage's epoch whose weights the model has."""
    accuracy: float | None
    """Of the model file on the validation pictures, which may have chosen the epoch. Any box must be right too."""
    protocol: Protocol
    """The file's own, under which that was measured."""
    unreadable: list[tuple[Path, str]]
    leads: bool
    """False in all but one of torchrun's processes. The others write no file and measure no accuracy."""


def _to_stderr(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def train(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "finetune",
    *,
    labels: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str | None = None,
    threads: int | None = None,
    accelerate: bool = True,
    checkpoint_seconds: float = 60,
    progress: Tracker = untracked,
    say: Callable[[str], None] = _to_stderr,
    **settings: Any,
) -> Result:
    """Learn the class folders in `folder`, and write `out`/model.safetensors. The same call resumes a stopped run.

    `recipe` is `finetune`, `modern`, `paper`, `localise`, `paper-localise` or a TOML file, and `settings` change its
    fields. `labels` is a file of labels or boxes, or a folder of those; boxes are looked for in `folder` by default.

    >>> train("cifar10", "run", "modern", model="vgg11", width=0.5, epochs=10).accuracy
    """
    request, run = Request.gather(recipe, settings), RunFolder(Path(out).expanduser())
    draft = request.draft
    with assembled(device) as team, _own_torch(threads, team.device), closing(run):
        if not team.leads:
            progress, say = untracked, lambda message: None
        data = Data.find(Path(folder).expanduser(), Path(labels).expanduser() if labels else None, draft)
        start = Start(draft)
        identity = {"set of pictures": data.fingerprint(), "holdout": draft.holdout, "seed": draft.seed}
        if any(other != identity for other in team.gather(identity)):
            raise VGGError(f"the processes see different pictures in {folder}: give each the same files and options")
        saved = run.matching(team.lead(lambda: run.open(overwrite)), identity, overwrite)

        for note in data.notes:
            say(note)
        reader = Reader(thread_count(threads))
        found = saved.survey if saved else survey(data, reader, team, progress)
        unreadable = [*data.faulty, *((data.folder / name, cause) for name, cause in found.unreadable.items())]
        for path, cause in unreadable:
            say(f"left out {path}: {cause}")
        data = data.without(found.unreadable)
        fitted = request.fitted(start.architecture.size, found.usual_side, len(data.train))
        job = Job(fitted, data, found, reader, team, accelerate and team.device.type == "cpu")
        identity |= _identity(fitted, start)
        saved = run.matching(saved, identity, overwrite)

        say(data.summary + (f"; going on after step {saved.position.total_steps:,}" if saved else ""))
        net, position = _begin(start, job, saved, progress)
        loop = Loop(net, job, run, identity, position, checkpoint_seconds, progress, say)
        team.lead(lambda: loop.begin(request.base, resumes=saved is not None))
        loop.run(saved.optimiser if saved else {})
        accuracy = _accuracy(run.model, data, threads, str(team.device), progress, say) if team.leads else None
    counts = len(data.train), len(data.val), data.held_out
    epochs, best = loop.position.epochs, kept(loop.position.stage_epochs, fitted.keep)
    protocol = fitted.test_protocol(fitted.stages[-1])
    return Result(run.model, fitted, data.classes, *counts, epochs, best, accuracy, protocol, unreadable, team.leads)


@contextmanager
def _own_torch(threads: int | None, device: torch.device) -> Iterator[None]:
    """Leave the caller's threads and random numbers as they were."""
    usual = torch.get_num_threads()
    torch.set_num_threads(thread_count(threads or usual))
    try:
        with (
            torch.random.fork_rng([device] * (device.type == "cuda")),
            torch.enable_grad(),
            within_memory("use a smaller --micro-batch, or network"),
        ):
            yield
    finally:
        torch.set_num_threads(usual)


def _identity(recipe: Recipe, start: Start) -> dict[str, Any]:
    """As it comes back from JSON. The micro-batch may change, since the next machine may have less memory."""
    settings = asdict(recipe) | {"architecture": start.architecture.to_data(), "micro_batch": None}
    identity: dict[str, Any] = json.loads(json.dumps(settings))
    return identity


def _begin(start: Start, job: Job, saved: Checkpoint | None, progress: Tracker) -> tuple[Network, Position]:
    recipe = job.recipe
    if recipe.batch <= (job.team.size - 1) * (1 + recipe.cutmix):
        raise VGGError(f"a batch of {recipe.batch} cannot be shared among {job.team.size} processes: raise it")
    torch.manual_seed(recipe.seed)
    net = start.network(recipe, job.data.classes, job.survey.statistics)
    fits_output = recipe.probe and not (saved or start.keeps_output(net))
    if recipe.grow:
        net = grow(net, recipe.grow, None if saved else typical_pictures(net, job))
    for stage in recipe.stages:
        first_tuned(net.architecture, stage.tune or recipe.tune)  # refused now, and not when its stage comes
    if saved:
        net.load_state_dict(saved.weights)
    net.to(job.team.device)
    position = (
        saved.position if saved else Position(feature_length=fit_output(net, job, progress) if fits_output else None)
    )
    return accelerated.accelerate(net) if job.on_engine else net, position


def _accuracy(
    model: Path, data: Data, threads: int | None, device: str, progress: Tracker, say: Callable[[str], None]
) -> float | None:
    """As `evaluate` measures it."""
    if not data.val:
        return None
    try:
        classifier = (Locator if data.annotations else Classifier)(model, threads=threads, device=device)
    except VGGError as error:  # a layer that the engine lacks, which takes nothing from the finished run
        say(f"{model} is written, but not scored: {error}")
        return None

    def is_right(example: Example, guess: Any) -> bool:
        if annotation := data.annotations.get(example.path):
            return annotation.overlap([guess.label], guess.box) > ENOUGH_OVERLAP
        return bool(guess.label == example.label)

    answers = classifier.each((example.path for example in data.val), top=1)
    pairs = zip(data.val, progress(answers, total=len(data.val), unit=" pictures"), strict=True)
    return fmean(isinstance(top, list) and is_right(example, top[0]) for example, (_, top) in pairs)
