"""Networks through `freeze`, beside the fastest of ncnn, OpenVINO, ONNX Runtime and PyTorch."""

import torch
from peers import losses, networks
from peers.runtimes import Runtimes
from photos import batch_of
from timing import LONG_SECONDS, heading, relative_error, row, seconds_of, take_turns

import vggnet
from vggnet.utils.threads import thread_count

CASES = {
    "vgg19_bn": [((224, 224), 1, None)],
    "repvgg_a0": [((224, 224), 1, None), ((224, 224), 16, None)],
    "trunk": [((32, 32), 16, None), ((333, 500), 1, 1), ((1024, 1024), 1, None)],
}
"""Each network's sizes, batches and threads. The trunk is VGG-16's, and None stands for all the threads."""
CONTENDER = 1.3
"""A peer whose heat takes this many times as long as the best one's stays out of the final."""
FINAL_SECONDS, MAX_ROUNDS = 3, 11


def run(photos, work, wanted):
    heading("network", "size", "batch", "threads", "ms a photo", "fastest peer", "its ms", "ratio", "results apart")
    threads_before = torch.get_num_threads()
    for subject in filter(wanted, CASES):
        (work / subject).mkdir(exist_ok=True)
        race = Race(subject, photos, work / subject)
        for size, batch, threads in CASES[subject]:
            race.run(size, batch, thread_count(threads))
    torch.set_num_threads(threads_before)


class Race:
    def __init__(self, subject, photos, folder):
        self.subject, self.photos, name = subject, photos, "vgg16" if subject == "trunk" else subject
        self.net = vggnet.load(name).requires_grad_(False) if name == "vgg16" else networks.untrained(name)
        theirs, fast = networks.twin(self.net, name), vggnet.freeze(self.net)
        self.runtimes = Runtimes(theirs.features if subject == "trunk" else theirs, folder)
        self.ours = (lambda x: fast.activations(x, "pool5")["pool5"]) if subject == "trunk" else fast

    def run(self, size, batch, threads):
        torch.set_num_threads(threads)
        batches = batch_of(self.photos, batch * (MAX_ROUNDS if batch == 1 and size[0] < 1000 else 2), *size).split(
            batch
        )
        taken = [losses.normalised(x).numpy() for x in batches]
        peers, heats = {}, {}
        for name, peer in self.runtimes.each(taken[0].shape, threads):
            peers[name], heats[name] = peer, heat(peer, taken[0])
            peers = {name: peer for name, peer in peers.items() if heats[name] <= CONTENDER * min(heats.values())}

        results = {}
        calls = {"vggnet": lambda i: results.update(vggnet=self.ours(batches[i % len(batches)]))}
        calls |= {
            name: lambda i, name=name: results.update({name: peers[name](taken[i % len(taken)])}) for name in peers
        }
        rounds = min(MAX_ROUNDS, max(1, int(FINAL_SECONDS / min(heats.values()))))
        calls["vggnet"](0)
        seconds = take_turns(calls, rounds, warm=min(heats.values()) > LONG_SECONDS)
        ours, best = seconds.pop("vggnet"), min(seconds, key=seconds.get)
        apart, ratio = relative_error(results["vggnet"], torch.from_numpy(results[best])), seconds[best] / ours
        mine, theirs = (f"{1000 * own / batch:,.1f}" for own in (ours, seconds[best]))
        row(self.subject, "{}x{}".format(*size), batch, threads, mine, best, theirs, f"{ratio:.2f}", f"{apart:.0e}")


def heat(peer, x):
    first = seconds_of(peer, x)
    return first if first > 2 * LONG_SECONDS else min(seconds_of(peer, x) for _ in range(3))
