"""Each task on a small and a larger input, through its command and through Python, beside a script that does the same.

A command is timed as a whole process, with warm caches. A Python call goes from files to results. `Classifier`,
`Embedder`, `Locator` and `Comparer` have their model loaded; the other calls load theirs, and so do their peers.
"""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from peers import tasks as peers
from timing import Result, heading, race, row, run_process, seconds_of

import vggnet
from races.jobs import STYLE_SIDES, STYLE_STEPS, Jobs
from vggnet.utils.text import format_count

VGG, SCRIPT = [sys.executable, "-m", "vggnet"], [sys.executable, "-m", "peers.tasks"]
COMMAND_SECONDS, MAX_ROUNDS = 6, 5
LONG_SECONDS = 4
"""A peer whose work takes longer does not run again for Python: its script has timed that work."""


class Task(NamedTuple):
    name: str
    arguments: list
    """Of `vgg`."""
    prepare: Callable
    """Returns the Python call."""
    peer: str
    script: list
    """A function in `peers.tasks`, and its settings."""
    files: list


def classify(jobs, count, precision):
    _, files = jobs.class_folders(count)
    return Task(
        f"classify{', fast' * (precision == 'fast')}, {format_count(count, 'photo')}",
        ["classify", *files, "--precision", precision],
        lambda: partial(vggnet.Classifier(precision=precision), files),
        "ncnn, defaults" if precision == "fast" else "ncnn",
        ["classify", jobs.ncnn, precision],
        files,
    )


def evaluate(jobs, count):
    (folder, files), out = jobs.class_folders(count), jobs.root / "report"
    return Task(
        f"evaluate with a report, {format_count(count, 'photo')}",
        ["evaluate", folder, "--report", out, "--overwrite"],
        lambda: partial(vggnet.evaluate, folder, report=out),
        "ncnn, scikit-learn, pytorch-grad-cam",
        ["evaluate", jobs.ncnn, jobs.root / "report.png"],
        files,
    )


def embed(jobs, count):
    _, files = jobs.class_folders(count)
    arguments = ["embed", *files, "--out", jobs.root / "out.npz", "--overwrite"]
    return Task(
        f"embed, {format_count(count, 'photo')}",
        arguments,
        lambda: partial(vggnet.Embedder(), files),
        "timm",
        ["embed"],
        files,
    )


def locate(jobs, count):
    def prepare():
        locator = vggnet.Locator(scales=256)
        return lambda: [locator.heat(file, [0]) for file in files]

    _, files = jobs.class_folders(count)
    arguments = ["locate", *files, "--top", 1, "--heat", "grad-cam", "--out", jobs.root / "drawn", "--overwrite"]
    return Task(
        f"Grad-CAM, {format_count(count, 'photo')}", arguments, prepare, "pytorch-grad-cam", ["grad_cam"], files
    )


def distance(jobs, count, side):
    def prepare():
        comparer = vggnet.Comparer()
        return lambda: [comparer(*pair) for pair in pairs]

    pairs = jobs.pairs(count, side)
    name, paths = ("1 pair", pairs[0]) if count == 1 else (f"folders of {count}", [file.parent for file in pairs[0]])
    return Task(f"distance, {name}, {side} px", ["distance", *paths], prepare, "lpips", ["distance"], [*chain(*pairs)])


def saliency(jobs, copies):
    file, out = jobs.photos[0], jobs.root / "saliency.png"
    return Task(
        f"show saliency, {copies} noisy copies",
        ["show", "saliency", file, "--steps", copies, "--scale", 224, "--out", out, "--overwrite"],
        lambda: lambda: vggnet.show("saliency", file, steps=copies, scale=224).save(out),
        "timm, pytorch-grad-cam",
        ["saliency", copies, out],
        [file],
    )


def stylize(jobs, side):
    (photo, _), (style, _) = jobs.pairs(2, 512)
    options = ["--size", side, "--steps", STYLE_STEPS, "--out", jobs.root / "out.png", "--overwrite"]
    return Task(
        f"stylize, {side} px, few steps",
        ["stylize", photo, style, *options],
        lambda: partial(vggnet.stylize, photo, style, size=side, steps=STYLE_STEPS),
        "torchvision",
        ["stylize", *jobs.style_levels[side]],
        [photo, style],
    )


def export(jobs, part):
    model, out = jobs.trunk if part == "trunk" else "vgg16", jobs.root / "out.onnx"
    return Task(
        f"export to ONNX, {part}",
        ["export", model, "--out", out, "--overwrite"],
        lambda: partial(vggnet.export, model, out, overwrite=True),
        "torch.onnx",
        ["export", part],
        [out],
    )


def train(jobs, task, training, validation, epochs):
    (folder, table), out = jobs.table(task, training, validation), jobs.root / "run"
    options = {"labels": table, "task": task, "epochs": epochs}
    return Task(
        f"train, {task}, {training} + {validation} photos, {format_count(epochs, 'epoch')}",
        ["train", folder, "--out", out, "--overwrite", *(f"--{key}={value}" for key, value in options.items())],
        lambda: partial(vggnet.train, folder, out, overwrite=True, say=lambda _: None, **options),
        "torchvision",
        ["finetune", task, epochs, jobs.root / "tuned.pth"],
        [folder, table],
    )


def tasks(jobs):
    yield from (classify(jobs, count, precision) for precision in ("float32", "fast") for count in (1, 32))
    yield from (evaluate(jobs, count) for count in (2, 32))
    yield from (task(jobs, count) for task in (embed, locate) for count in (1, 4))
    yield from (distance(jobs, 1, 256), distance(jobs, 8, 256))
    yield from (saliency(jobs, copies) for copies in (2, 8))
    yield from (stylize(jobs, side) for side in STYLE_SIDES)
    yield from (export(jobs, part) for part in ("trunk", "VGG-16"))
    yield from (train(jobs, "classify", 8, 2, 1), train(jobs, "classify", 32, 8, 1))
    yield from (train(jobs, task, 8, 2, 1) for task in ("multi-label", "regress"))


def race_commands(task):
    """Return the cells for the command, and the seconds that the peer's work took within its script."""
    rounds = []
    while len(rounds) < MAX_ROUNDS and sum(ours + theirs for ours, theirs, *_ in rounds) < COMMAND_SECONDS:
        ours, peak, _ = run_process([*VGG, *task.arguments])
        theirs, their_peak, output = run_process([*SCRIPT, *task.script, "--", *task.files])
        rounds.append((ours, theirs, peak, their_peak, float(output.split()[-1])))
    ours, theirs, *peaks, work = map(statistics.median, zip(*rounds, strict=True))
    return [*Result(ours, task.peer, theirs).times(), *(f"{peak:,.0f}" for peak in peaks)], work


def race_calls(task, their_seconds):
    ours = task.prepare()
    if their_seconds > LONG_SECONDS:
        first = seconds_of(ours)
        return Result(first if first > LONG_SECONDS else seconds_of(ours), task.peer, their_seconds)
    name, *settings = map(str, task.script)
    theirs = getattr(peers, name)(*settings)
    return race(lambda _: ours(), {task.peer: lambda _: theirs(*task.files)})


def run(photos, work, wanted):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    chosen = [task for task in tasks(Jobs(photos, work)) if wanted(task.name)]
    commands = list(map(race_commands, chosen))  # all of them before the calls make this process large
    beside = "the peer's", "ratio"
    heading("task", "peer", "command: seconds", *beside, "peak MB", "the peer's", "Python: seconds", *beside)
    for task, (cells, their_seconds) in zip(chosen, commands, strict=True):
        row(task.name, task.peer, *cells, *race_calls(task, their_seconds).times())
