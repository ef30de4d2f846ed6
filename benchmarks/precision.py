"""The engine's gradients against float64, and tiled losses against whole ones, as relative errors on photos.

python benchmarks/precision.py PHOTOS
"""

import copy
import sys
from functools import partial

import torch
from peers.losses import basicsr_loss
from photos import with_targets
from races.gradients import LOSSES
from timing import relative_error
from torch.nn import functional

import vggnet

PHOTOS, SIDE = 6, 160


def value_and_gradient(loss, x, y):
    x = x.clone().requires_grad_()
    value = loss(x, y).mean()
    return value.detach().double(), torch.autograd.grad(value, x)[0].double()


def report(what, pairs):
    errors = [[relative_error(*pair) for pair in zip(found, exact, strict=True)] for found, exact in pairs]
    value, gradient = map(max, zip(*errors, strict=True))
    print(f"{what}: value {value:.1e}, gradient {gradient:.1e} at worst", flush=True)


photos = list(zip(*(batch.split(1) for batch in with_targets(sys.argv[1], PHOTOS, SIDE)), strict=True))
layers = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_3": 1, "conv4_3": 1, "conv5_3": 1}
basicsr = (
    partial(vggnet.PerceptualLoss, layers, style={name: 100 * w for name, w in layers.items()}, distance="l1"),
    "BasicSR",
    partial(basicsr_loss, dict(zip((2, 7, 14, 21, 28), layers.values(), strict=True)), 100),
)
for name, (make, _, make_peer) in (LOSSES | {"L1 with style": basicsr}).items():
    ours, exact = make(value_range=(0, 1)), make_peer(torch.float64)
    report(
        name, ((value_and_gradient(ours, x, y), value_and_gradient(exact, x.double(), y.double())) for x, y in photos)
    )

ramp = torch.linspace(0.5, 0.55, SIDE).expand(1, 3, SIDE, SIDE)
make, _, make_peer = next(iter(LOSSES.values()))
losses, exact = {"the engine": make(value_range=(0, 1)), "PyTorch": make_peer(torch.float32)}, make_peer(torch.float64)
for case, pairs in {"+ 1e-4": [(x + 1e-4, x) for x, _ in photos], "ramp": [(ramp, y) for _, y in photos]}.items():
    expected = [value_and_gradient(exact, x.double(), y.double()) for x, y in pairs]
    for name, loss in losses.items():
        report(f"L1, {case}, {name}", zip((value_and_gradient(loss, *pair) for pair in pairs), expected, strict=True))

x, y = (batch[..., :501, :437] for batch in with_targets(sys.argv[1], 1, 512))
styled = {"layers": "relu4_2", "style": [f"relu{block}_1" for block in range(1, 6)], "distance": "gram"}
for kind, options in [
    (vggnet.LPIPS, {}),
    (vggnet.DISTS, {}),
    (vggnet.PerceptualLoss, styled),
    (vggnet.PerceptualLoss, {"layers": "relu5_3"}),
]:
    losses = (kind(value_range=(0, 1), memory=memory, **options) for memory in (1.6e8, None))
    report(
        f"{kind.__name__} {options.get('distance', '')} in tiles", [[value_and_gradient(loss, x, y) for loss in losses]]
    )

net, x = vggnet.load("vgg16"), with_targets(sys.argv[1], 2, 224)[0]
exact = copy.deepcopy(net).double()
for one, batch in ((vggnet.accelerate(net), x), (exact, x.double())):
    functional.cross_entropy(one(batch), torch.arange(len(x))).backward()
worst = max(
    relative_error(ours.grad, theirs.grad) for ours, theirs in zip(net.parameters(), exact.parameters(), strict=True)
)
print(f"accelerate: {worst:.1e} for VGG-16's worst parameter")
