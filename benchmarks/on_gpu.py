"""The device back end beside PyTorch, and the CPU engine on all cores. It checks values first.

python benchmarks/on_gpu.py [VGG16_FILE]

"Kernels" is vggnet with VGGNET_GPU_KERNELS=1, and "default" is vggnet without. With the file of torchvision's VGG-16,
it downloads nothing.
"""

import copy
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from peers import losses, networks
from PIL import Image
from timing import heading, relative_error, row, take_turns

import vggnet
from vggnet.nn.losses.calibration import channel_weights

CHANNELS_LAST = {"memory_format": torch.channels_last}


class Sizes(NamedTuple):
    """How large each measurement is, and how often it is repeated."""

    side: int = 224
    batch: int = 128
    cpu_batch: int = 32
    losses: tuple[tuple[int, int], ...] = ((16, 256), (1, 1024))
    checked_loss: int = 128
    photos: int = 2048
    product: int = 8192
    repeats: int = 20
    rounds: int = 5


def with_kernels(call, choice="1"):
    """Return `call`, wrapped so that it first sets VGGNET_GPU_KERNELS."""

    def switched(*arguments):
        os.environ["VGGNET_GPU_KERNELS"] = choice
        return call(*arguments)

    return switched


def by_default(call):
    return with_kernels(call, "0")


CHOICES = {"kernels": with_kernels, "default": by_default}


class Bench:
    """VGG-16 and its PyTorch twin, with a method for each group of rows in the table."""

    def __init__(self, device, sizes, model="vgg16"):
        self.device, self.sizes, self.net = device, sizes, vggnet.load(model).requires_grad_(False)
        self.peer = networks.twin(self.net, "vgg16").to(device, **CHANNELS_LAST)
        self.lpips = vggnet.LPIPS(value_range=(0, 1), model=self.net)
        self.calibration = [weights.to(device)[:, None, None] for weights in channel_weights("lpips").values()]

    def images(self, batch, side):
        return torch.rand(batch, 3, side, side, device=self.device).contiguous(**CHANNELS_LAST)

    def eager_lpips(self, x, y, trunk=None):
        """Return LPIPS as the lpips package computes it."""
        maps = (losses.activations(trunk or self.peer.features, z, losses.FIVE_LAYERS.values()) for z in (x, y))
        units = ([z / (z.square().sum(1, keepdim=True).sqrt() + 1e-10) for z in layers] for layers in maps)
        return sum((w * (a - b) ** 2).sum(1).mean((1, 2)) for w, a, b in zip(self.calibration, *units, strict=True))

    def precision(self, dtype):
        return torch.autocast(self.device, dtype, enabled=dtype != torch.float32)

    def step(self, loss, x, y, dtype, scale=1):
        x = x.detach().requires_grad_()
        with self.precision(dtype):
            values = loss(x, y)
        return values, torch.autograd.grad(values.sum() * scale, x)[0] / scale

    def milliseconds(self, calls):
        def repeated(call, _):
            for _ in range(self.sizes.repeats):
                call()
            torch.cuda.synchronize()

        seconds = take_turns({name: partial(repeated, call) for name, call in calls.items()}, self.sizes.rounds)
        return {name: 1000 * total / self.sizes.repeats for name, total in seconds.items()}

    def errors(self):
        """Report errors against float64. Float32 is TF32 wherever PyTorch's settings allow it."""
        x, frozen = self.images(2, self.sizes.side), vggnet.freeze(self.net)
        first, second = (self.images(1, self.sizes.checked_loss) for _ in range(2))
        exact_peer, normalised = copy.deepcopy(self.peer).double(), losses.normalised(x)
        exact_lpips = partial(self.eager_lpips, trunk=exact_peer.features)
        exact = exact_peer(normalised.double()), *self.step(exact_lpips, first.double(), second.double(), torch.float32)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            with self.precision(dtype):
                theirs = self.peer(normalised), *self.step(self.eager_lpips, first, second, dtype, scale=2**16)
            for name, choose in CHOICES.items():
                with self.precision(dtype):
                    ours = choose(frozen)(x), *choose(self.step)(self.lpips, first, second, dtype)
                for what, *actual, expected in zip(("scores", "LPIPS", "gradient"), ours, theirs, exact, strict=True):
                    our_error, their_error = (relative_error(result, expected) for result in actual)
                    cells = f"error, {what}, {dtype}", f"{name} {our_error:.1e}", f"PyTorch {their_error:.1e}"
                    report(*cells, our_error / their_error, "at most 2")
                    check(actual[0], expected, max(1e-2, 10 * their_error))

    def inference(self):
        """Report VGG-16's forward pass beside PyTorch's, and beside the card's rate on one large product."""
        square = torch.randn(self.sizes.product, self.sizes.product, device=self.device, dtype=torch.bfloat16)
        (product,) = self.milliseconds({"product": lambda: square @ square.T}).values()
        macs_per_ms, macs = self.sizes.product**3 / product, vggnet.describe("vgg16").macs
        frozen, eager = vggnet.freeze(self.net), copy.deepcopy(self.peer).bfloat16()
        compiled = torch.compile(eager, mode="max-autotune", dynamic=False)
        races = [  # compiling takes minutes, so it comes last
            (self.sizes.batch, "eager", eager, "2"),
            (1, "eager", eager, "2"),
            (self.sizes.batch, "compiled", compiled, "1.25"),
            (1, "compiled", compiled, None),
        ]
        ours = {name: choose(frozen) for name, choose in CHOICES.items()}
        for batch, peer_name, peer, goal in races:
            x, rivals = self.images(batch, self.sizes.side).bfloat16(), ours | {peer_name: peer}
            with torch.no_grad():
                times = self.milliseconds({name: partial(rival, x) for name, rival in rivals.items()})
                x = torch.rand_like(x)  # a graph that ignored its input would show
                check(ours["kernels"](x), ours["default"](x))
            what = f"VGG-16, bf16, batch {batch}, at the card's limit {batch * macs / macs_per_ms:.2f} ms"
            report_both(what, times, peer_name, "ms", goal)

    def losses(self):
        """Report the time and memory of LPIPS with its gradient."""
        rivals = {name: choose(self.lpips) for name, choose in CHOICES.items()} | {"eager": self.eager_lpips}
        for batch, side in self.sizes.losses:
            for dtype in (torch.bfloat16, torch.float32):
                x, y = (self.images(batch, side) for _ in range(2))
                steps = {name: partial(self.step, loss, x, y, dtype) for name, loss in rivals.items()}
                for name in CHOICES:
                    check(steps[name]()[0], steps["eager"]()[0])
                times, peaks = self.milliseconds(steps), {name: added_megabytes(step) for name, step in steps.items()}
                report_both(what := f"LPIPS, {batch} of {side} px, {dtype}", times, "eager", "ms", "2")
                report_both(what, peaks, "eager", "MB", "4")

    def folder(self):
        """Report the rate on JPEG files beside that of the network alone."""
        with tempfile.TemporaryDirectory() as folder:
            vggnet.save(self.net, model := Path(folder, "model.safetensors"))
            noise = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
            Image.fromarray(noise).resize((500, 375)).save(photo := Path(folder, "photo.jpg"), quality=90)
            classifier = vggnet.Classifier(model, device=self.device)
            by_default(classifier)([photo] * self.sizes.batch)
            start = time.perf_counter()
            classifier([photo] * self.sizes.photos)
            rate = self.sizes.photos / (time.perf_counter() - start)
        x = self.images(self.sizes.batch, self.sizes.side)
        alone = 1000 * len(x) / self.milliseconds({"alone": partial(vggnet.freeze(self.net), x)})["alone"]
        report("JPEG files, by default", f"{rate:.0f} a second", f"the network alone {alone:.0f}", rate / alone)

    def cpu(self):
        """Report the CPU engine beside the quicker of PyTorch's two layouts."""
        x = torch.rand(self.sizes.cpu_batch, 3, self.sizes.side, self.sizes.side)
        plain = networks.twin(self.net, "vgg16")
        frozen = by_default(vggnet.freeze(self.net))
        last, last_x = copy.deepcopy(plain).to(**CHANNELS_LAST), x.contiguous(**CHANNELS_LAST)
        calls = {"ours": lambda _: frozen(x), "plain": lambda _: plain(x), "last": lambda _: last(last_x)}
        ours, *theirs = take_turns(calls, self.sizes.rounds).values()
        what = f"CPU, {torch.get_num_threads()} threads, batch {len(x)}"
        report(what, f"{1000 * ours:.0f} ms", f"PyTorch {1000 * min(theirs):.0f} ms", min(theirs) / ours, "3")


def added_megabytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def check(actual, expected, tolerance=0.03):
    if not relative_error(actual.float(), expected.float()) < tolerance:
        sys.exit("the values are wrong, so the times mean nothing")


def report(what, ours, beside, ratio, goal=None):
    row(what.replace("torch.", ""), ours, beside, f"{ratio:.2f}", goal or "")


def report_both(what, figures, peer, unit, goal):
    for name in CHOICES:
        ours, theirs = figures[name], figures[peer]
        report(what, f"{name} {ours:.4g} {unit}", f"{peer} {theirs:.4g} {unit}", theirs / ours, goal)


@patch.dict(os.environ)
def main(device, sizes, model="vgg16"):
    heading("", "vggnet", "beside", "ratio", "goal")
    bench = Bench(device, sizes, model)
    for part in (bench.errors, bench.losses, bench.cpu, bench.folder, bench.inference):
        part()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    torch.backends.cudnn.benchmark = True
    main("cuda", Sizes(), *sys.argv[1:2])
