"""Gradients where pixels are equal, which must show no tile, and nearly equal, which must not count as equal."""

import copy
from itertools import pairwise

import pytest
import torch
from guards import guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CAT, in_float64, random_net, relative_error, rescaled, roughen
from torch import nn
from torch.nn import functional

import vggnet
from vggnet.architecture import Conv, MaxPool
from vggnet.nn.ops import ties

UNIT = {"value_range": (0, 1)}
LAYERS = ["relu1_2", "relu2_2", "relu3_1"]
SIDE = 64


def gradient(loss, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(loss(x).sum(), x)[0]


def assert_as_good_as_pytorch(ours, plain, exact, x):
    expected = gradient(exact, x.double())
    bar = max(2e-2, 8 * relative_error(gradient(plain, x), expected))
    assert relative_error(gradient(ours, x), expected) < bar


def ramp(start, stop, channels=3):
    return torch.linspace(start, stop, SIDE).expand(1, channels, SIDE, SIDE).contiguous()


def stack(*widths):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    net = roughen(nn.Sequential(*layers))
    for conv in [*net[::5], *net[2::5]]:
        conv.bias.add_(0.5)  # so that a narrow layer is not all dead
    return net


def layer_by_layer(net):
    def run(x):
        for layer in net:
            x = layer(x)
        return x

    return run


def in_slices(convert, net):
    """Cut before each pool, as the lpips package does."""
    return nn.Sequential(*(convert(net[start:stop]) for start, stop in [(0, 4), (4, 9), (9, 15)]))


WAYS = {
    "frozen": vggnet.freeze,
    "frozen, layer by layer": lambda net: layer_by_layer(vggnet.freeze(net)),
    "frozen in slices": lambda net: in_slices(vggnet.freeze, net),
    "accelerated": vggnet.accelerate,
    "accelerated in slices": lambda net: in_slices(vggnet.accelerate, net),
}


@pytest.fixture(scope="module")
def vgg16():
    return vggnet.load("vgg16", head=False).requires_grad_(False)


@pytest.fixture(scope="module")
def photo():
    return rescaled(CAT, SIDE)[None, :, :, :SIDE]


@pytest.mark.parametrize("case", ["brighter", "noisy", "ramp", "two ramps"])
@pytest.mark.parametrize("encoded", [False, True])
def test_l1_keeps_small_differences(vgg16, photo, case, encoded):
    x, y = {
        "brighter": (photo + 1e-4, photo),
        "noisy": (photo + 1e-4 * torch.randn_like(photo), photo),
        "ramp": (ramp(0.5, 0.51), photo),
        "two ramps": (ramp(0.5, 0.55).mT, ramp(0.5, 0.551).mT),
    }[case]

    def by_hand(net):
        target = net.activations(y.to(net.conv1_1.weight), LAYERS)
        return lambda x: sum(functional.l1_loss(own, target[name]) for name, own in net.activations(x, LAYERS).items())

    loss = vggnet.PerceptualLoss(LAYERS, model=vgg16, **UNIT)
    target = loss.encode(y) if encoded else y
    assert_as_good_as_pytorch(lambda x: loss(x, target), by_hand(vgg16), by_hand(in_float64(vgg16)), x)


def test_adam_closes_a_small_gap(vgg16, photo):
    loss, x = vggnet.PerceptualLoss(LAYERS, model=vgg16, **UNIT), (photo + 1e-4).requires_grad_()
    optimiser, before = torch.optim.Adam([x], lr=2e-6), loss(x, photo).item()
    for _ in range(30):
        optimiser.zero_grad()
        loss(x, photo).backward()
        optimiser.step()
    assert loss(x, photo) < 0.7 * before


@pytest.mark.parametrize("encoded", [False, True])
def test_l1_has_no_gradient_where_the_pictures_agree(vgg16, encoded):
    x, y = torch.rand(1, 3, 40, 100).repeat(2, 1, 1, 1).split(1)
    x[..., :20] = 0.5
    loss = vggnet.PerceptualLoss(["relu1_2", "relu2_2"], model=vgg16, **UNIT)
    found = gradient(lambda x: loss(x, loss.encode(y) if encoded else y), x)
    assert found[..., :20].all()
    assert found[..., 34:].abs().max() < 1e-5 * found.abs().max()  # relu2_2 sees 14 pixels


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("width", [1, 2, 3, 16])
def test_pools_keep_small_differences(way, width):
    net, x = stack(3, width, width, width), ramp(0.5, 0.52) + ramp(0, 0.01).mT
    assert gradient(net, x).any()
    assert_as_good_as_pytorch(WAYS[way](net), net, in_float64(net), x)


@pytest.mark.parametrize("way", [*WAYS, "compiled in slices"])
def test_no_tile_shows_on_a_flat_background(way):
    net, x = stack(3, 32, 32, 32), torch.full((1, 3, 120, 152), 0.1)
    x[..., :20] = torch.rand(1, 3, 120, 20)
    if way in WAYS:
        ours = WAYS[way](net)
    else:
        ours = torch.compile(in_slices(vggnet.freeze, net), backend="aot_eager", fullgraph=True)
    flat = gradient(ours, x)[..., 40:80, 64:112]
    assert relative_error(flat.roll((8, 8), (2, 3)), flat) < 1e-3


def test_a_change_between_two_calls_ends_a_tie():
    net, x = stack(3, 16, 16, 16), torch.full((1, 3, 32, 32), 0.5)
    noise, frozen = torch.rand(1, 16, 32, 32), vggnet.freeze(net)
    ours, exact = (lambda x, own=own: own[4:](own[:4](x) + noise) for own in (frozen, in_float64(net)))
    assert relative_error(gradient(ours, x), gradient(exact, x.double())) < 2e-2


def test_a_large_bias_before_batch_norm_ties_nothing():
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    nn.init.constant_(net[0].bias, 1e4)
    x, weights = torch.randn(2, 3, 16, 16), torch.randn(2, 8, 8, 8)
    ours, plain, exact = (
        lambda x, own=own: own(x) * weights for own in (vggnet.accelerate(copy.deepcopy(net)), net, in_float64(net))
    )
    assert_as_good_as_pytorch(ours, plain, exact, x)


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(9, 20), st.integers(9, 20)),
    channels=st.integers(1, 5),
    windows=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 1)), min_size=1, max_size=2),
)
def test_hashes_are_equal_exactly_where_any_fields_are(size, channels, windows):
    """Unfolding lists what each position sees. A layer's padding differs from every value, and from earlier padding."""
    x = (torch.rand(2, channels, *size) < 0.03) * torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1)  # also gives -0.0
    layers = [Conv("conv", channels=1, kernel=k, stride=s, padding=p) for k, s, p in windows]
    with guarded():
        hashes = ties.of_pixels(x).through(layers).hashes()
    seen = x
    for kernel, stride, padding in windows:
        height = (seen.shape[2] + 2 * padding - kernel) // stride + 1
        seen = functional.unfold(seen + 5, kernel, padding=padding, stride=stride).unflatten(2, (height, -1))
    groups = seen.movedim(1, -1).flatten(0, 2).unique(dim=0, return_inverse=True)[1]
    assert torch.equal(hashes.flatten()[:, None] == hashes.flatten(), groups[:, None] == groups)


def test_hashes_follow_a_pool_that_rounds_up():
    fields = ties.of_pixels(torch.ones(1, 3, 5, 5)).through([MaxPool("pool", round_up=True)])
    assert fields.hashes().unique(return_counts=True)[1].sort()[0].tolist() == [1, 2, 2, 4]


@pytest.mark.parametrize("convert", [vggnet.freeze, vggnet.accelerate])
def test_hooks_that_round_saved_floats_leave_the_tape_whole(convert):
    net, x = random_net(width=0.25, head=False), torch.rand(1, 3, 32, 32)
    expected = gradient(convert(net), x)

    def pack(tensor):
        return tensor.dtype, tensor.bfloat16() if tensor.is_floating_point() else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        found = gradient(convert(net), x)
    assert relative_error(found, expected) <= (0 if convert is vggnet.freeze else 2e-2)  # accelerate saves weights too
