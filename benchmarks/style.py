"""One step of style transfer at 512 px, beside the same objective in plain PyTorch.

python benchmarks/style.py PHOTO PAINTING
"""

import sys
from functools import partial

import loss_peers
import torch
from timing import take_turns
from torch.nn import functional

from vggnet import images
from vggnet.style import canvas, objective
from vggnet.style.pixels import to_tensor

SIZE, ROUNDS = (512, 512), 7
INDICES = {"relu1_1": 1, "relu2_1": 6, "relu3_1": 11, "relu4_1": 18, "relu4_2": 20, "relu5_1": 25}

photo, painting = (to_tensor(images.read(file), SIZE) for file in sys.argv[1:])
loss = objective.balanced_loss(photo, [painting], None, 1, "vgg16", None)
ours = partial(loss, target=loss.encode_content(photo), style=loss.encode_style(painting))
trunk = loss_peers.features()


def statistics(x):
    """The content layer's maps, and the others' Gram matrices."""
    maps = dict(zip(INDICES, loss_peers.activations(trunk, x, INDICES.values()), strict=True))
    flat = {name: maps[name][0].flatten(1) for name in objective.STYLE_LAYERS}
    return maps | {name: rows @ rows.T / rows.numel() for name, rows in flat.items()}


targets = statistics(painting) | {name: statistics(photo)[name] for name in objective.CONTENT_LAYERS}
weights = objective.CONTENT_LAYERS | objective.STYLE_LAYERS
weights = {name: weight / targets[name].square().mean() for name, weight in weights.items()}


def theirs(x):
    return sum(weights[name] * functional.mse_loss(found, targets[name]) for name, found in statistics(x).items())


x, painted = photo.clone().requires_grad_(), canvas.Canvas(photo, SIZE)
optimiser = torch.optim.Adam([x], canvas.RATE, canvas.DECAYS)


def their_step(_):
    optimiser.zero_grad()
    roughness = sum(x.diff(dim=axis).square().sum() for axis in (2, 3)) / (2 * x.numel())
    (theirs(x) + canvas.SMOOTHNESS * roughness).backward()
    optimiser.step()
    x.data.clamp_(0, 1)


print(f"the objectives differ by {abs(ours(1 - photo) / theirs(1 - photo) - 1):.1e}")
mine, peers = take_turns({"ours": lambda _: painted.descend(ours, 100), "theirs": their_step}, ROUNDS).values()
print(f"{mine:.3f} s, PyTorch {peers:.3f} s ({peers / mine:.2f}x)")
