"""Each command as a whole process, with warm caches, beside a script that does the same."""

import os
import statistics
import sys
from pathlib import Path

from timing import heading, row, run_process

from races.jobs import STYLE_SIDE, STYLE_STEPS, Jobs

VGG, SCRIPT = [sys.executable, "-m", "vggnet"], [sys.executable, "-m", "peers.tasks"]
SECONDS, MAX_ROUNDS = 15, 7


def races(jobs):
    """A name, our arguments, the peer, and its command."""
    one, few, out = jobs.files[0], jobs.files[:8], jobs.work / "out"
    classify = [*SCRIPT, "classify", jobs.ncnn, "--"]
    yield "classify, 1 photo", ["classify", one], "ncnn", [*classify, one]
    yield f"classify, {len(jobs.files)} photos", ["classify", jobs.folder], "ncnn", [*classify, *jobs.files]
    yield f"evaluate, {len(jobs.files)} photos", ["evaluate", jobs.folder], "ncnn", [*classify, *jobs.files]
    fast = ["evaluate", jobs.folder, "--precision", "fast"]
    yield f"evaluate, {len(jobs.files)} photos, fast", fast, "ncnn", [*classify, *jobs.files]
    dense = ["classify", *few, "--protocol", "dense", "--scales", 384]
    yield "classify, 8 photos, dense at 384", dense, "timm", [*SCRIPT, "dense", "--", *few]
    yield (
        "embed, 8 photos",
        ["embed", *few, "--out", f"{out}.npz", "--overwrite"],
        "timm",
        [*SCRIPT, "embed", "--", *few],
    )
    heat = ["locate", one, "--top", 1, "--heat", "grad-cam", "--out", f"{out}-drawn", "--overwrite"]
    yield "locate, 1 photo, 1 Grad-CAM map", heat, "pytorch-grad-cam", [*SCRIPT, "grad_cam", "--", one]
    yield "distance, 512 px", ["distance", *jobs.pair], "lpips", [*SCRIPT, "distance", "--", *jobs.pair]
    stylize = [
        "stylize",
        *jobs.pair,
        "--out",
        f"{out}.png",
        "--overwrite",
        "--size",
        STYLE_SIDE,
        "--steps",
        STYLE_STEPS,
    ]
    yield (
        f"stylize, {STYLE_SIDE} px, few steps",
        stylize,
        "PyTorch",
        [*SCRIPT, "stylize", *jobs.levels, "--", *jobs.pair],
    )
    train = ["train", jobs.folder, "--out", out, "--overwrite", "--epochs", 1]
    yield (
        f"train, {len(jobs.files)} photos, 1 epoch",
        train,
        "the same on PyTorch's layers",
        [*VGG, *train, "--no-accelerate"],
    )
    yield "describe", ["describe", "vgg16"], "PyTorch's FLOP counter", [*SCRIPT, "describe", "--"]
    export = ["export", "vgg16", "--out", f"{out}.onnx", "--overwrite"]
    yield "export to ONNX", export, "torch.onnx", [*SCRIPT, "export", "--", f"{out}.onnx"]


def run(photos, work, wanted):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    heading("command", "seconds", "peer", "its seconds", "ratio", "peak MB", "its peak")
    jobs = Jobs(photos, work)
    run_process([*VGG, "classify", jobs.files[0]])  # which compiles, and reads the weights from the disk
    for name, arguments, peer, command in races(jobs):
        if not wanted(name):
            continue
        rounds = []
        while len(rounds) < MAX_ROUNDS and sum(mine + theirs for mine, _, theirs, _ in rounds) < SECONDS:
            rounds.append((*run_process([*VGG, *arguments]), *run_process(command)))
        ours, peak, theirs, their_peak = map(statistics.median, zip(*rounds, strict=True))
        row(name, f"{ours:.2f}", peer, f"{theirs:.2f}", f"{theirs / ours:.2f}", f"{peak:,.0f}", f"{their_peak:,.0f}")
