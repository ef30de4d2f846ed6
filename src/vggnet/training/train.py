"""`train`: sets a run up, or resumes it, then trains and scores the model."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vggnet.datasets import Example
from vggnet.errors import VGGError
from vggnet.images.boxes import ENOUGH_OVERLAP
from vggnet.images.protocols import Protocol
from vggnet.nn.devices import refusing_oom
from vggnet.nn.factory import load, save
from vggnet.nn.network import Network
from vggnet.tasks.classify import Classifier
from vggnet.tasks.evaluate.journal import fingerprint
from vggnet.tasks.evaluate.report import wilson
from vggnet.tasks.locate.locator import Locator
from vggnet.training.checkpoint import FINGERPRINT_KEY, open_run, resumable
from vggnet.training.context import RunContext
from vggnet.training.data.dataset import TrainingData, split_in_halves
from vggnet.training.data.reader import ImageReader
from vggnet.training.data.statistics import measure_dataset
from vggnet.training.distributed import join_process_group
from vggnet.training.loop import TrainingLoop
from vggnet.training.metrics import Epoch, select_epoch
from vggnet.training.model_init import ModelInit
from vggnet.training.recipes import RecipeOverrides
from vggnet.training.run_folder import RunFolder
from vggnet.training.settings import Recipe
from vggnet.utils.progress import Progress, no_progress
from vggnet.utils.text import printable
from vggnet.utils.threads import thread_count


class TrainResult(NamedTuple):
    """What a finished run has written and measured."""

    model: Path
    recipe: Recipe
    labels: list[str]
    images: int
    val_images: int
    held_out: bool
    """Whether the validation images were taken from the training folder."""
    epochs: list[Epoch]
    best: Epoch
    """The last stage's epoch whose weights the model has."""
    accuracy: float | None
    """On the validation images, each scored with an epoch that it did not help to choose. Any box must be right too."""
    protocol: Protocol
    """The model file's test protocol, under which `accuracy` was measured."""
    unreadable: list[tuple[Path, str]]
    leads: bool
    """Whether this is rank 0. torchrun's other processes write no file and measure no accuracy."""
    accuracy_interval: tuple[float, float] | None
    """Wilson's 95% confidence interval for `accuracy`."""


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
    progress: Progress = no_progress,
    say: Callable[[str], None] = _to_stderr,
    **settings: Any,
) -> TrainResult:
    """Train on the class folders in `folder`, and write `out`/model.safetensors. The same call resumes a stopped run.

    `recipe` is `finetune`, `modern`, `paper`, `localise`, `paper-localise` or a TOML file, and `settings` change its
    fields, as in `train("cifar10", "run", "modern", model="vgg11", width=0.5, epochs=10)`. `labels` is a file of
    labels or boxes, or a folder of those; boxes are looked for in `folder` by default. If `model` is a network, a copy
    of it is trained.
    """
    run = RunFolder(Path(out).expanduser())
    settings, unsaved = _name_networks(settings, run)
    overrides = RecipeOverrides.parse(recipe, settings)
    draft = overrides.draft()
    with join_process_group(device) as group, _torch_settings(threads, group.device) as threads, closing(run):
        if not group.is_rank0:
            progress, say = no_progress, lambda message: None
        data = TrainingData.find(Path(folder).expanduser(), Path(labels).expanduser() if labels else None, draft)
        init = ModelInit(draft, unsaved)
        pixel_range = draft.pixel_range or init.pixel_range

        # A checkpoint's statistics spare a pass over the images, if all that they depend on is the same.
        identity = {
            FINGERPRINT_KEY: data.fingerprint(),
            "holdout": draft.holdout,
            "seed": draft.seed,
            "pixel_range": list(pixel_range) if pixel_range else None,
        }
        if any(other != identity for other in group.all_gather(identity)):
            raise VGGError(f"the processes see different images in {folder}: give each the same files and options")
        checkpoint = group.run_on_rank0(lambda: open_run(run, overwrite))
        checkpoint = resumable(checkpoint, identity, run, overwrite)
        for note in data.notes:
            say(note)
        reader = ImageReader(threads, pixel_range)
        stats = checkpoint.stats if checkpoint else measure_dataset(data, reader, group, progress)
        unreadable = [*data.faulty, *((data.folder / name, cause) for name, cause in stats.unreadable.items())]
        for path, cause in unreadable:
            say(f"left out {path}: {cause}")
        data = data.without(stats.unreadable)

        # The statistics settle the recipe, which a checkpoint must match too.
        final = overrides.resolve(init.architecture.size, stats.usual_side, len(data.train))
        final = replace(final, pixel_range=pixel_range)
        context = RunContext(final, data, stats, reader, group, use_engine=accelerate and group.device.type == "cpu")
        # The micro-batch may change, since the next machine may have less memory.
        fixed = asdict(final) | {"architecture": init.architecture.to_data(), "micro_batch": None, "task": None}
        identity |= json.loads(json.dumps(fixed))  # as it comes back from a checkpoint
        checkpoint = resumable(checkpoint, identity, run, overwrite)

        say(data.summary + (f"; going on after step {checkpoint.state.total_steps:,}" if checkpoint else ""))
        net, state = init.prepare(context, checkpoint, progress)
        loop = TrainingLoop(net, context, run, identity, state, checkpoint_seconds, progress, say)
        group.run_on_rank0(lambda: loop.prepare_folder(overrides.base, resumes=checkpoint is not None))
        for file, network in unsaved.items():
            group.run_on_rank0(partial(save, network, file))
        loop.run(checkpoint.optimiser_state if checkpoint else {})
        try:
            correct = _count_correct(run, context, threads, progress) if group.is_rank0 and data.val else None
        except VGGError as error:  # such as a layer that the engine lacks, which takes nothing from the finished run
            say(f"{run.model} is written, but not scored: {error}")
            correct = None
    return TrainResult(
        model=run.model,
        recipe=final,
        labels=data.classes,
        images=len(data.train),
        val_images=len(data.val),
        held_out=data.held_out,
        epochs=state.epochs,
        best=select_epoch(state.stage_epochs, final.keep),
        accuracy=None if correct is None else correct / len(data.val),
        accuracy_interval=None if correct is None else wilson(correct, len(data.val)),
        protocol=context.test_protocol(final.stages[-1]),
        unreadable=unreadable,
        leads=group.is_rank0,
    )


def _name_networks(settings: dict[str, Any], run: RunFolder) -> tuple[dict[str, Any], dict[str, Network]]:
    """Return the settings with a path in place of each network, and copies of the networks by those paths.

    A recipe holds only files, so that it can resume and repeat its run.
    """
    paths, networks = {}, {}
    for key, value in settings.items():
        if key in ("model", "init_from") and isinstance(value, torch.nn.Module):
            network = load(value, convention=settings.get("convention"))
            paths[key] = str(run.start_model(fingerprint(network.to_model())))
            networks[paths[key]] = network
    return settings | paths, networks


@contextmanager
def _torch_settings(threads: int | None, device: torch.device) -> Iterator[int]:
    """Set PyTorch up for training, and give the number of threads. The caller's threads and random state come back."""
    previous = torch.get_num_threads()
    threads = thread_count(threads or min(previous, thread_count(None)))  # PyTorch does not see a container's quota
    torch.set_num_threads(threads)
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad(), refusing_oom("use a smaller --micro-batch, or network"):
            yield threads
    finally:
        torch.set_num_threads(previous)


def _count_correct(run: RunFolder, context: RunContext, threads: int, progress: Progress) -> int:
    """Count the validation images that are correct, as `evaluate` does, under a model that they did not choose.

    The images that chose an epoch flatter it. So each half of them also chooses an epoch of its own, and is scored with
    the one that the other half chose: two-fold cross-fitting. The model kept is the choice of them all.
    """
    val = context.data.val
    first, second = split_in_halves(val)
    parts = {run.half_models[0]: second, run.half_models[1]: first} if context.selects_epoch else {run.model: val}
    results = (correct for model in parts for correct in _are_correct(model, parts[model], context, threads))
    try:
        return sum(progress(results, total=len(val), unit=" images"))
    finally:
        for path in run.half_models:
            path.unlink(missing_ok=True)


def _are_correct(model: Path, examples: list[Example], context: RunContext, threads: int) -> Iterator[bool]:
    """Yield whether the model gets each example's class right, and its box too if it has one."""
    annotations = context.data.annotations
    predictor = (Locator if annotations else Classifier)(model, threads=threads, device=str(context.group.device))

    def is_correct(example: Example, prediction: Any) -> bool:
        if annotation := annotations.get(example.path):
            return annotation.overlap([prediction.label], prediction.box) > ENOUGH_OVERLAP
        return bool(prediction.label == example.label)

    results = predictor.each((example.path for example in examples), top=1)
    for example, (_, predictions) in zip(examples, results, strict=True):
        yield isinstance(predictions, list) and is_correct(example, predictions[0])
