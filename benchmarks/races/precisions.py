"""VGG-16 in both precisions, beside each peer in float32 and OpenVINO in lower precisions, with their errors."""

import copy
from functools import partial

import torch
from peers import losses, networks
from peers.runtimes import Runtimes
from photos import batch_of
from timing import heading, relative_error, row, take_turns

import vggnet
from vggnet.utils.threads import thread_count

PHOTOS, CALIBRATION_PHOTOS = 16, 32
ROUNDS = {1: 7, PHOTOS: 2}
OURS = {"vggnet": "float32", "vggnet, fast": "fast"}


def run(photos, work, wanted):
    if not wanted("vgg16"):
        return
    (work / "vgg16").mkdir(exist_ok=True)
    net, threads = vggnet.load("vgg16").requires_grad_(False), thread_count(None)
    runtimes = Runtimes(networks.twin(net, "vgg16"), work / "vgg16")
    calibration, x = batch_of(photos, CALIBRATION_PHOTOS + PHOTOS, 224).split(CALIBRATION_PHOTOS)
    exact = torch.cat(list(map(copy.deepcopy(net).double(), x.double().split(4))))
    calibration = losses.normalised(calibration).numpy()
    ours = {name: vggnet.freeze(net, precision=precision) for name, precision in OURS.items()}
    times, errors = {}, {}
    for batch, rounds in ROUNDS.items():
        inputs, shape = x.split(batch), (batch, *x.shape[1:])
        normalised = [losses.normalised(one).numpy() for one in inputs]
        peers = dict(runtimes.each(shape, threads)) | dict(runtimes.in_lower_precision(shape, threads, calibration))
        rivals = {name: (own, inputs) for name, own in ours.items()}
        rivals |= {name: (peer, normalised) for name, peer in peers.items()}
        if batch == PHOTOS:  # which also warms them up
            errors = {
                name: relative_error(torch.as_tensor(rival(one)), exact) for name, (rival, (one,)) in rivals.items()
            }
        calls = {name: partial(on_batch, *rival) for name, rival in rivals.items()}
        times[batch] = take_turns(calls, rounds, warm=batch == PHOTOS)
    columns = (f"batch {batch}: {what}" for batch in ROUNDS for what in ("ms a photo", "over float32", "over fast"))
    heading("VGG-16", "error", *columns)
    for name, error in errors.items():
        cells = []
        for batch, seconds in times.items():
            cells += f"{1000 * seconds[name] / batch:.1f}", *(f"{seconds[name] / seconds[own]:.2f}" for own in OURS)
        row(name, f"{error:.1e}", *cells)


def on_batch(rival, batches, number):
    rival(batches[number % len(batches)])
