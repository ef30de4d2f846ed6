"""Other libraries' models under `freeze` and `accelerate`, beside the quicker of PyTorch's two layouts."""

import copy
from functools import partial

import torch
import torchvision
from peers import models
from timing import heading, race, relative_error, row

import vggnet

LAST = {"memory_format": torch.channels_last}
MODELS = {
    "U-Net": (models.UNet, (2, 3, 192, 192)),
    "SSD300's backbone": (models.ssd_backbone, (1, 3, 300, 300)),
    "VAE decoder": (models.vae_decoder, (1, 4, 24, 24)),
    "ESRGAN": (models.esrgan, (1, 3, 64, 64)),
    "ResNet-18": (torchvision.models.resnet18, (8, 3, 224, 224)),
    "ResNet-50": (torchvision.models.resnet50, (1, 3, 224, 224)),
    "MobileNetV2": (torchvision.models.mobilenet_v2, (1, 3, 224, 224)),
}


def run(photos, work, wanted):
    heading(
        "model", "input", "`freeze`: ms", "ratio", "output's error", "training step: ms", "ratio", "gradients' error"
    )
    for name in filter(wanted, MODELS):
        make, shape = MODELS[name]
        frozen, training = cells(make, shape, vggnet.freeze, infer), cells(make, shape, vggnet.accelerate, learn)
        row(name, "x".join(map(str, shape)), *frozen, *training)


def cells(make, shape, speed_up, call):
    torch.manual_seed(0)
    net, x = make().train(call is learn), torch.randn(shape)
    try:
        ours = partial(call, speed_up(copy.deepcopy(net)), x)
    except vggnet.VGGError:  # it has no layer for the engine
        return "refused", "", ""
    peers = {"PyTorch": partial(call, net, x)}
    peers["PyTorch, channels last"] = partial(call, copy.deepcopy(net).to(**LAST), x.contiguous(**LAST))
    error = relative_error(*(torch.cat([y.flatten() for y in one()]) for one in (ours, peers["PyTorch"])))
    result = race(ours, peers)
    return f"{1000 * result.ours:,.0f}", result.ratio, f"{error:.0e}"


def outputs(net, x):
    y = net(x)
    return list(y.values()) if isinstance(y, dict) else [y]


@torch.no_grad()
def infer(net, x, _=None):
    return outputs(net, x)


def learn(net, x, _=None):
    net.zero_grad()
    sum(y.sin().mean() for y in outputs(net, x)).backward()
    return [parameter.grad for parameter in net.parameters()]
