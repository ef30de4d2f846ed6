"""Losses with their backward pass, and training steps, in time and memory. The target goes through the network too."""

import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import torch
from peers import losses
from photos import batch_of, with_targets
from timing import heading, race, row
from torch.nn import functional

import vggnet

LOSSES = {
    "five-layer L1": (partial(vggnet.PerceptualLoss, list(losses.FIVE_LAYERS)), "torchvision", losses.plain_loss),
    "LPIPS": (vggnet.LPIPS, "lpips", losses.authors_lpips),
    "DISTS": (vggnet.DISTS, "DISTS-pytorch", losses.authors_dists),
}
TAPS = 3, 8, 15, 22  # relu1_2, relu2_2, relu3_3 and relu4_3
LAST = {"memory_format": torch.channels_last}


def cases(photos):
    """Each row's name, its peer, and a function that makes our call or the peer's."""
    for loss, batch, side in [*((loss, 1, 256) for loss in LOSSES), ("LPIPS", 16, 64), ("LPIPS", 1, 512)]:
        yield f"{loss}, {batch} of {side} px", LOSSES[loss][1], partial(loss_call, photos, loss, batch, side)
    yield "LPIPS with a mask, 1 of 256 px", "lpips", partial(masked_call, photos)
    yield "hand-written loss after freeze, 1 of 256 px", "torchvision", partial(hand_written_call, photos)
    small = partial(vggnet.create, "vgg11_bn", width=0.5, size=32, hidden=256, classes=10)
    for name, make, batch, side in (
        ("VGG-16", vggnet.load, 4, 224),
        ("half-width VGG-11 with batch norm", small, 128, 32),
    ):
        call = partial(training_call, photos, make, batch, side)
        yield f"SGD step, {name}, {batch} of {side} px", "PyTorch, channels last", call


def run(photos, work, wanted):
    heading("with the backward pass", "peer", "seconds", "the peer's", "ratio", "added MB", "the peer's")
    for name, peer, make in cases(photos):
        if wanted(name):
            times = race(make(is_ours=True), {peer: make(is_ours=False)}).times()
            row(name, peer, *times, *(f"{own:,.0f}" for own in added_megabytes(photos, make)))


def step(loss, x, y, _=None):
    loss(x.detach().requires_grad_(), y).mean().backward()


def loss_call(photos, loss, batch, side, is_ours):
    make, _, make_peer = LOSSES[loss]
    return partial(step, make(value_range=(0, 1)) if is_ours else make_peer(), *with_targets(photos, batch, side))


def masked_call(photos, is_ours):
    x, y = with_targets(photos, 1, 256)
    mask = torch.rand_like(x[:, :1])
    if is_ours:
        return partial(step, partial(vggnet.LPIPS(value_range=(0, 1)), mask=mask), x, y)
    lpips = losses.authors_lpips(spatial=True)
    return partial(step, lambda x, y: (lpips(x, y) * mask).sum() / mask.sum(), x, y)


def hand_written_call(photos, is_ours):
    trunk = losses.features()[: TAPS[-1] + 1]
    return partial(
        step, partial(four_slices, vggnet.freeze(trunk) if is_ours else trunk), *with_targets(photos, 1, 256)
    )


def four_slices(trunk, x, y):
    x, y, total = losses.normalised(x), losses.normalised(y), 0
    for start, end in pairwise((-1, *TAPS)):
        block = trunk[start + 1 : end + 1]
        x, y = block(x), block(y)
        total += functional.l1_loss(x, y)
    return total


def training_call(photos, make, batch, side, is_ours):
    def learn(_=None):
        optimiser.zero_grad()
        functional.cross_entropy(net(x), labels).backward()
        optimiser.step()

    net, x, labels = make().train(), batch_of(photos, batch, side), torch.arange(batch) % 10
    if is_ours:
        net = vggnet.accelerate(net)
    else:
        x = x.to(**LAST)
        for layer in net.architecture.trunk_layers:
            getattr(net, layer.name).to(**LAST)
    optimiser = torch.optim.SGD(net.parameters(), 1e-4, momentum=0.9)
    learn()  # the second step is the first with momentum in memory
    return learn


def added_megabytes(photos, make):
    """For us and for the peer, the peak of making the call and running it, over what a new process's imports took."""
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as fresh:
        return list(fresh.map(partial(_added_megabytes, photos, make), (True, False)))


def _added_megabytes(photos, make, is_ours):
    def megabytes(field):  # Linux
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    with_targets(photos, 1, 256)  # so that loading the decoders does not count
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    make(is_ours)()
    return megabytes("VmHWM") - before
