"""VGG-16 in both precisions, beside each peer in float32, with its defaults and at its fastest, with their errors."""

import copy
from functools import partial

import numpy as np
import torch
from peers import losses, networks
from peers.runtimes import Runtimes
from photos import batch_of
from timing import heading, relative_error, row, take_turns

import vggnet
from vggnet.utils.threads import thread_count

PHOTOS = 32
"""That are timed and checked. As many others calibrate int8."""
ROUNDS = {1: 21, 16: 5}
OURS = {"vggnet": "float32", "vggnet, fast": "fast"}


def run(photos, work, wanted):
    if not wanted("vgg16"):
        return
    (work / "vgg16").mkdir(exist_ok=True)
    net, threads = vggnet.load("vgg16").requires_grad_(False), thread_count(None)
    runtimes = Runtimes(networks.twin(net, "vgg16"), work / "vgg16")
    x, others = batch_of(photos, 2 * PHOTOS, 224).split(PHOTOS)
    exact, calibration = (
        torch.cat(list(map(copy.deepcopy(net).double(), x.double().split(4)))),
        losses.normalised(others),
    )
    times, errors = {}, {}
    for batch, rounds in ROUNDS.items():
        inputs, shape = x.split(batch), (batch, *x.shape[1:])
        normalised = [losses.normalised(one).numpy() for one in inputs]
        rivals = {name: (vggnet.freeze(net, precision=precision), inputs) for name, precision in OURS.items()}
        peers = dict(runtimes.each(shape, threads)) | dict(runtimes.with_defaults(shape, threads))
        peers |= dict(runtimes.at_fastest(shape, threads, calibration.numpy()))
        rivals |= {name: (peer, normalised) for name, peer in peers.items()}
        for name, (rival, batches) in rivals.items():  # which also warms them up
            errors[name] = relative_error(torch.from_numpy(np.concatenate([rival(one) for one in batches])), exact)
        times[batch] = take_turns({name: partial(on_batch, *rival) for name, rival in rivals.items()}, rounds)
    columns = (f"batch {batch}: {what}" for batch in ROUNDS for what in ("ms a photo", "over float32", "over fast"))
    heading("VGG-16", "error", *columns)
    for name, error in errors.items():
        cells = []
        for batch, seconds in times.items():
            cells += f"{1000 * seconds[name] / batch:.1f}", *(f"{seconds[name] / seconds[own]:.2f}" for own in OURS)
        row(name, f"{error:.1e}", *cells)


def on_batch(rival, batches, number):
    rival(batches[number % len(batches)])
