"""A loss with its backward pass, beside the same in torchvision, lpips and DISTS-pytorch: time and added memory.

python benchmarks/losses.py PHOTOS
"""

import re
import subprocess
import sys
from pathlib import Path

import loss_peers
import torch
from timing import take_turns
from torchvision.transforms import functional

import vggnet
from vggnet import images

PAIRS = {
    "five-layer L1": (
        lambda: vggnet.PerceptualLoss(list(loss_peers.FIVE_LAYERS), value_range=(0, 1)),
        loss_peers.plain_loss,
    ),
    "LPIPS": (lambda: vggnet.LPIPS(value_range=(0, 1)), loss_peers.authors_lpips),
    "DISTS": (lambda: vggnet.DISTS(value_range=(0, 1)), loss_peers.authors_dists),
}
CASES = [(64, 16, 9), (256, 1, 9), (1024, 1, 1)]  # side, batch, rounds


def pictures(folder, side, batch):
    """Photos, and as their targets the same, a little blurred."""
    crops = [functional.center_crop(images.read(file, side), side) for file in images.find([folder])[:batch]]
    x = torch.stack([functional.to_tensor(crop) for crop in crops])
    return x, functional.gaussian_blur(x, 5)


def step(loss, x, y):
    x = x.detach().requires_grad_()
    value = loss(x, y).mean()
    value.backward()
    return value.item()


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_memory(folder, name, side, contestant):
    """In a new process: the peak of making the loss and calling it twice, over what the imports took."""
    x, y = pictures(folder, int(side), 1)
    Path("/proc/self/clear_refs").write_text("5")
    before, loss = megabytes("VmRSS"), PAIRS[name][int(contestant)]()
    step(loss, x, y), step(loss, x, y)
    print(megabytes("VmHWM") - before)


def compare(folder, name):
    ours, theirs = (make() for make in PAIRS[name])
    for side, batch, rounds in CASES:
        x, y = pictures(folder, side, batch)
        calls = {loss: lambda _, loss=loss, x=x, y=y: step(loss, x, y) for loss in (ours, theirs)}
        mine, peers = take_turns(calls, rounds).values()
        line = f"{name}, {batch} of {side} px: {mine:.3f} s, peer {peers:.3f} s ({peers / mine:.2f}x)"
        if batch == 1:
            runs = ([sys.executable, __file__, folder, name, str(side), str(contestant)] for contestant in (0, 1))
            mine, peers = (float(subprocess.check_output(run)) for run in runs)
            line += f"; {mine:.0f} MB, peer {peers:.0f} MB ({mine / peers:.2f})"
        print(line, flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        added_memory(*sys.argv[1:])
    else:
        for name in PAIRS:
            compare(sys.argv[1], name)
