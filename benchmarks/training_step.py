"""A whole SGD step under `accelerate`, beside the same network in PyTorch in the quicker of its two layouts.

python benchmarks/training_step.py PHOTOS
"""

import copy
import sys

import torch
from losses import pictures
from timing import take_turns
from torch.nn import functional

import vggnet

CASES = {
    "VGG-16, 16 of 224 px": (lambda: vggnet.load("vgg16"), 224, 16, 2),
    "half-width VGG-11 with batch norm, 128 of 32 px": (
        lambda: vggnet.create("vgg11_bn", width=0.5, size=32, hidden=256, classes=10),
        32,
        128,
        11,
    ),
}


def stepper(net, x):
    optimiser, labels = torch.optim.SGD(net.train().parameters(), 1e-4, momentum=0.9), torch.arange(len(x)) % 10

    def step(_):
        optimiser.zero_grad()
        functional.cross_entropy(net(x), labels).backward()
        optimiser.step()

    return step


def compare(folder, name):
    make, side, batch, rounds = CASES[name]
    net, (x, _), last = make(), pictures(folder, side, batch), {"memory_format": torch.channels_last}
    channels_last = copy.deepcopy(net)
    for layer in net.architecture.trunk_layers:
        getattr(channels_last, layer.name).to(**last)
    calls = {
        "ours": stepper(vggnet.accelerate(copy.deepcopy(net)), x),
        "contiguous": stepper(net, x),
        "channels last": stepper(channels_last, x.to(**last)),
    }
    seconds = take_turns(calls, rounds)
    ours = seconds.pop("ours")
    print(
        f"{name}: {ours:.3f} s;", "; ".join(f"{how} {time:.3f} s ({time / ours:.2f}x)" for how, time in seconds.items())
    )


if __name__ == "__main__":
    for name in CASES:
        compare(sys.argv[1], name)
