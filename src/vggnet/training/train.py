"""`train`: sets a run up, or resumes it, then trains and scores the model."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset as TorchDataset

from vggnet.errors import VGGError
from vggnet.nn.devices import refusing_oom
from vggnet.nn.factory import load, save
from vggnet.nn.network import Network
from vggnet.tasks.evaluate.journal import fingerprint
from vggnet.tasks.evaluate.report import Report
from vggnet.training.checkpoint import (
    BEGUN_KEY,
    FINGERPRINT_KEY,
    Checkpoint,
    TrainState,
    begun_in_format,
    open_run,
    resumable,
)
from vggnet.training.context import RunContext
from vggnet.training.data.dataset import TrainingData
from vggnet.training.data.reader import ImageReader, Transform
from vggnet.training.data.statistics import measure_dataset
from vggnet.training.data.torch_dataset import DatasetImages
from vggnet.training.distributed import join_process_group
from vggnet.training.loop import TrainingLoop
from vggnet.training.metrics import select_epoch
from vggnet.training.model_init import ModelInit
from vggnet.training.recipes import RecipeOverrides
from vggnet.training.result import TrainResult
from vggnet.training.run_folder import RunFolder
from vggnet.training.scoring import Scoring, finish_run
from vggnet.training.settings import Recipe
from vggnet.utils.progress import Progress, no_progress
from vggnet.utils.text import printable
from vggnet.utils.threads import thread_count
from vggnet.weights.task import Task, Thresholds


def _to_stderr(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def train(
    folder: str | os.PathLike[str] | TorchDataset[Any],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "finetune",
    *,
    labels: str | os.PathLike[str] | None = None,
    val: TorchDataset[Any] | None = None,
    transform: Transform | None = None,
    thresholds: Thresholds | None = None,
    overwrite: bool = False,
    device: str | None = None,
    threads: int | None = None,
    accelerate: bool = True,
    checkpoint_seconds: float = 60,
    progress: Progress = no_progress,
    say: Callable[[str], None] = _to_stderr,
    **settings: Any,
) -> TrainResult:
    """Train or fine-tune a network on labelled images.

    It reads the class folders in `folder`, and writes `out`/model.safetensors. The same call resumes a stopped run.

    `recipe` is `finetune`, `modern`, `paper`, `localise`, `paper-localise` or a TOML file, and `settings` change its
    fields, as in `train("cifar10", "run", "modern", model="vgg11", width=0.5, epochs=10)`. `labels` is a file of
    labels or boxes, or a folder of those; boxes are looked for in `folder` by default. If `model` is a network, a copy
    of it is trained. `thresholds`, such as `{"defect": 0.2}`, are stored in the model.

    `folder` may be a PyTorch `Dataset` of images and labels, and `val` then another to validate on. `transform` is your
    own augmentation of each training image, which it gets as a PIL image, before the random crop.
    """
    run = RunFolder(Path(out).expanduser())
    settings, unsaved = _name_networks(settings, run)
    overrides = RecipeOverrides.parse(recipe, settings)
    with join_process_group(device) as group, _torch_settings(threads, group.device) as threads, closing(run):
        if not group.is_rank0:
            progress, say = no_progress, lambda message: None
        if not overwrite and (begun := group.run_on_rank0(partial(begun_in_format, run))):
            overrides = replace(overrides, format=begun)
        draft = overrides.draft()
        if transform and draft.localises:
            raise VGGError("a transform would not move the boxes with the image: leave it out")
        data, pictures = _find_data(folder, val, labels, draft, progress)
        data = data.with_validation(draft)
        Task(data.task).with_thresholds(thresholds, data.classes)  # refused before any work
        init = ModelInit(draft, unsaved)
        pixel_range = draft.pixel_range or init.pixel_range

        # A checkpoint's statistics spare a pass over the images, if all that they depend on is the same.
        identity = {
            FINGERPRINT_KEY: data.fingerprint(),
            BEGUN_KEY: overrides.format,
            "holdout": draft.holdout,
            "folds": draft.folds,
            "seed": draft.seed,
            "pixel_range": list(pixel_range) if pixel_range else None,
        }
        if any(other != identity for other in group.all_gather(identity)):
            raise VGGError(f"the processes see different images in {folder}: give each the same files and options")
        checkpoint = group.run_on_rank0(lambda: open_run(run, overwrite))
        checkpoint = resumable(checkpoint, identity, run, overwrite)
        for note in data.notes:
            say(note)
        reader = ImageReader(threads, pixel_range, pictures, transform)
        stats = checkpoint.stats if checkpoint else measure_dataset(data, reader, group, progress)
        unreadable = [*data.faulty, *((data.folder / name, cause) for name, cause in stats.unreadable.items())]
        data, copy_notes = data.without(stats.unreadable).with_copies(stats.copies)
        for note in (*(f"left out {path}: {cause}" for path, cause in unreadable), *copy_notes):
            say(note)

        # The statistics settle the recipe, which a checkpoint must match too.
        final = overrides.resolve(init.architecture.size, stats.usual_side, len(data.train))
        final = replace(final, pixel_range=pixel_range)
        folds = data.folds(final.folds, final.seed) if final.folds else []
        task = Task(data.task).with_thresholds(thresholds, data.classes)
        context = RunContext(final, data, stats, reader, group, accelerate and group.device.type == "cpu", task)
        # The micro-batch may change, since the next machine may have less memory.
        fixed = asdict(final) | {"architecture": init.architecture.to_data(), "micro_batch": None}
        fixed |= {"task": None if final.predicts_classes else final.task}
        identity |= json.loads(json.dumps(fixed))  # as it comes back from a checkpoint
        checkpoint = resumable(checkpoint, identity, run, overwrite)

        def fit(context: RunContext, run: RunFolder, checkpoint: Checkpoint | None) -> TrainState:
            """Train to the end of the last stage, from the checkpoint if there is one."""
            net, state = init.prepare(context, checkpoint, progress)
            loop = TrainingLoop(net, context, run, identity, state, checkpoint_seconds, progress, say)
            group.run_on_rank0(lambda: loop.prepare_folder(overrides.base, resumes=checkpoint is not None))
            for file, network in unsaved.items():
                group.run_on_rank0(partial(save, network, file))
            loop.run(checkpoint.optimiser_state if checkpoint else {})
            return state

        say(data.summary + (f"; going on after step {checkpoint.state.total_steps:,}" if checkpoint else ""))
        state = fit(context, run, checkpoint)
        fold_models = [_train_fold(number, fold, context, run, fit, say) for number, fold in enumerate(folds, 1)]
        score = None
        if group.is_rank0:
            score = finish_run(run, context, state, fold_models, progress, say)
    return TrainResult(
        model=run.model,
        recipe=final,
        labels=data.classes,
        images=len(data.train),
        val_images=len(data.train if folds else data.val),
        held_out=data.held_out,
        epochs=state.epochs,
        best=select_epoch(state.stage_epochs, final.keep),
        accuracy=score.accuracy if score else None,
        accuracy_interval=score.accuracy_interval if score else None,
        protocol=context.test_protocol(final.stages[-1]),
        unreadable=unreadable,
        leads=group.is_rank0,
        report=score if isinstance(score, Report) else None,
        copies=[[data.folder / name for name in names] for names in stats.copies],
    )


def _find_data(
    source: str | os.PathLike[str] | TorchDataset[Any],
    val: TorchDataset[Any] | None,
    labels: str | os.PathLike[str] | None,
    recipe: Recipe,
    progress: Progress,
) -> tuple[TrainingData, DatasetImages | None]:
    """Return the labelled examples of a folder or a PyTorch data set and, for the latter, what gives their images."""
    if isinstance(source, str | os.PathLike):
        if val is not None:
            raise VGGError("val goes with a Dataset: a folder has its validation images in a subfolder named val")
        return TrainingData.find(Path(source).expanduser(), Path(labels).expanduser() if labels else None, recipe), None
    if labels or recipe.localises or recipe.label_column or recipe.group_column:
        raise VGGError("a Dataset gives its own labels, and neither boxes nor groups: for those, train on a folder")
    pictures = DatasetImages({"train": source} | ({} if val is None else {"val": val}))
    return TrainingData.from_dataset(pictures.labelled(recipe.task, progress), Path(), "the Dataset", recipe), pictures


def _train_fold(
    number: int,
    data: TrainingData,
    context: RunContext,
    run: RunFolder,
    fit: Callable[[RunContext, RunFolder, Checkpoint | None], object],
    say: Callable[[str], None],
) -> Scoring:
    """Train one fold's model, unless a stopped run already has. The fold's own images decide nothing in it."""
    group, recipe = context.group, context.recipe
    with closing(run.fold(number)) as folder:
        checkpoint = group.run_on_rank0(lambda: open_run(folder, overwrite=True))
        if checkpoint or not group.run_on_rank0(folder.model.exists):
            say(f"fold {number} of {recipe.folds}: {len(data.train):,} images to train on")
            recipe = replace(recipe, batch=min(recipe.batch, len(data.train)), folds=None)
            fit(replace(context, recipe=recipe, data=replace(data, val=[])), folder, checkpoint)
            group.run_on_rank0(lambda: folder.stage_model(len(recipe.stages)).replace(folder.model))
            group.run_on_rank0(lambda: folder.finish(len(recipe.stages)))
    return Scoring(folder.model, data.val)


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
    gpus = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad(), refusing_oom("use a smaller --micro-batch, or network"):
            yield threads
    finally:
        torch.set_num_threads(previous)
