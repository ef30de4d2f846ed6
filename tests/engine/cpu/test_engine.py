"""The engine against the reference module in float64."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from guards import guarded
from hypothesis import example, given
from hypothesis import strategies as st
from sampling import examples
from support import in_float64, random_net, relative_error

import vggnet
from vggnet.architecture import (
    LRN,
    Architecture,
    AveragePool,
    BatchNorm,
    Conv,
    Dropout,
    FullyConnected,
    GlobalMaxPool,
    GlobalPool,
    L2Pool,
    MaxPool,
    ReLU,
)
from vggnet.architecture.catalog import COLUMNS
from vggnet.architecture.geometry import smallest_input
from vggnet.architecture.layers import PADDING_MODES
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.engine.cpu.kernels import toom_cook
from vggnet.engine.cpu.plan import forward
from vggnet.engine.cpu.runtime import program


def scores(engine, x, threads=None):
    return engine.activations(x, ["fc8"], threads=threads)["fc8"].mean(axis=(2, 3))


def pinned(net, values):
    """Return the float64 network, made to give these values. Its ReLUs and winners are then those of the engine."""
    net = in_float64(net)
    for name, value in values.items():
        getattr(net, name).register_forward_hook(
            lambda _, inputs, output, value=value: torch.tensor(value) + (output - output.detach())
        )
    return net


def assert_agrees(net, x, names, after=None, threads=None):
    """Check the named activations, with and without a tape, and the input's gradient."""
    exact = in_float64(net).activations(x.double(), names, after=after)
    grad_outputs = {name: torch.randn(maps.shape).numpy() for name, maps in exact.items()}
    with guarded() as new_array:
        engine = CpuEngine(net.to_model())
        channels_last = new_array(len(x), *x.shape[2:], x.shape[1]).transpose(0, 3, 1, 2)
        channels_last[:] = x.numpy()  # which kernels may read in place
        plain = engine.activations(channels_last, names, after=after, threads=threads)
        plan = engine.plan(tuple(x.shape), tuple(names), after, needs_grad=True)
        with_tape, tape = engine.run(plan, x.numpy(), threads=threads)
        gradient = engine.backward(plan, tape, grad_outputs, threads=threads)
    np.testing.assert_array_equal(channels_last, x)
    for name, expected in exact.items():
        assert relative_error(plain[name], expected) < 2e-5, name
        assert relative_error(with_tape[name], expected) < 2e-5, name

    layers = net.architecture.layers_between(x.shape, names, after)
    values = {}
    if any(isinstance(layer, ReLU | MaxPool) for layer in layers):  # whose decisions rounding can tip
        before_relu = [layer.name for layer, following in pairwise(layers) if isinstance(following, ReLU)]
        values = engine.activations(x.numpy(), [*(stage.name for stage in plan.stages), *before_relu], after=after)
    x = x.double().requires_grad_()
    maps = pinned(net, values).activations(x, names, after=after)
    sum((maps[name] * torch.from_numpy(grad_outputs[name])).sum() for name in maps).backward()
    convolutions = sum(isinstance(layer, Conv) for layer in layers)  # whose rounding adds up in quadrature
    assert relative_error(gradient, x.grad) < 2e-5 * max(1, convolutions) ** 0.5
    errors, largest = (torch.from_numpy(gradient) - x.grad).abs(), x.grad.abs().max()
    assert errors.max() <= 5e-4 * largest and (errors > 1e-4 * largest).float().mean() < 1e-3


@pytest.mark.parametrize(("kernel", "tile"), [(k, tile) for k, tiles in toom_cook.TILES.items() for tile in tiles])
def test_the_matrices_convolve(kernel, tile):
    inputs, weights, outputs, _ = toom_cook.matrices(tile + kernel - 1, kernel)
    x, w = (np.random.default_rng(0).normal(size=size) for size in (tile + kernel - 1, kernel))
    np.testing.assert_allclose(outputs @ ((weights @ w) * (inputs @ x)), np.correlate(x, w), atol=1e-12)


@examples(120)
@given(
    channels=st.tuples(st.integers(1, 150), st.integers(1, 90)),
    size=st.tuples(st.integers(2, 75), st.integers(2, 75)),
    images=st.integers(1, 4),
    kernel=st.sampled_from([3, 3, 3, 5, 1]),
    pool=st.booleans(),
    threads=st.integers(1, 7),
)
@example(channels=(1, 1), size=(2, 2), images=1, kernel=3, pool=True, threads=7)
@example(channels=(65, 33), size=(15, 29), images=3, kernel=3, pool=True, threads=5)
@example(channels=(128, 64), size=(57, 56), images=2, kernel=3, pool=False, threads=6)
@example(channels=(129, 17), size=(2, 75), images=4, kernel=5, pool=False, threads=2)
@example(channels=(150, 90), size=(9, 3), images=1, kernel=1, pool=False, threads=3)
def test_a_convolution_of_any_shape(channels, size, images, kernel, pool, threads):
    conv = Conv("conv", channels=channels[1], kernel=kernel, padding=kernel // 2)
    layers = (Conv("first", channels=channels[0]), conv, BatchNorm("norm"), MaxPool("pool"))
    net = random_net(Architecture("one", layers))
    assert_agrees(net, torch.randn(images, channels[0], *size), ["pool" if pool else "conv"], "first", threads)


@examples(60)
@given(
    groups=st.sampled_from([1, 2, 3, 4]),
    each=st.tuples(*[st.sampled_from([1, 7, 16, 32, 40, 64, 128])] * 2),
    size=st.tuples(st.integers(5, 60), st.integers(5, 60)),
    window=st.tuples(st.sampled_from([3, 3, 5, 1]), st.sampled_from([1, 2, 2, 3]), st.integers(0, 2)),
    threads=st.integers(1, 3),
)
@example(groups=1, each=(1, 40), size=(6, 8), window=(3, 2, 0), threads=1)
@example(groups=1, each=(1, 7), size=(5, 5), window=(5, 2, 0), threads=1)
@example(groups=4, each=(16, 16), size=(12, 13), window=(3, 1, 1), threads=2)
@example(groups=2, each=(64, 32), size=(12, 13), window=(3, 2, 1), threads=3)
@example(groups=3, each=(7, 40), size=(13, 8), window=(3, 2, 2), threads=2)
@example(groups=2, each=(32, 128), size=(7, 9), window=(3, 3, 0), threads=3)
def test_any_groups_and_stride(groups, each, size, window, threads):
    inputs, outputs = (groups * channels for channels in each)
    conv = Conv("conv", channels=outputs, groups=groups, kernel=window[0], stride=window[1], padding=window[2])
    net = random_net(Architecture("one", (Conv("first", channels=inputs), conv, BatchNorm("norm"))))
    assert_agrees(net, torch.randn(2, inputs, *size), ["norm"], "first", threads)
    CpuEngine(model := net.to_model().snapshot()).activations(np.ones((1, 3, 5, 5), np.float32), ["norm"])
    np.testing.assert_array_equal(model.tensors["conv.weight"], net.conv.weight)


@examples(90)
@given(
    channels=st.tuples(st.sampled_from([1, 3, 20, 70]), st.sampled_from([5, 32, 128])),
    size=st.tuples(st.integers(0, 30), st.integers(0, 30)),
    kernel=st.sampled_from([3, 3, 3, 1, 2, 5]),
    spacing=st.sampled_from([(1, 1), (2, 1), (3, 1), (1, 2), (1, 3), (1, 6)]),
    padding=st.tuples(st.integers(0, 6), st.integers(0, 1), st.sampled_from(PADDING_MODES)),
    bias=st.booleans(),
    last=st.sampled_from(["norm", "pool"]),
    threads=st.integers(1, 3),
)
def test_any_dilation_and_padding(channels, size, kernel, spacing, padding, bias, last, threads):
    window = dict(
        zip(("stride", "dilation", "padding", "extra_padding", "padding_mode"), spacing + padding, strict=True)
    )
    layers = Conv("conv", channels=channels[1], kernel=kernel, bias=bias, **window), BatchNorm("norm"), MaxPool("pool")
    side = smallest_input(layers)
    net = random_net(Architecture("one", (Conv("first", channels=channels[0]), *layers), side))
    assert_agrees(net, torch.randn(2, channels[0], side + size[0], side + size[1]), [last], "first", threads)


@st.composite
def any_layer(draw, name):
    window = {"kernel": draw(st.integers(1, 7)), "stride": draw(st.sampled_from([1, 1, 2, 3]))}
    channels = draw(st.integers(4, 70))
    return draw(
        st.sampled_from(
            [
                Conv(name, channels=channels),
                Conv(name, channels=channels, padding=draw(st.integers(0, 4)), **window),
                FullyConnected(name, channels=channels, kernel=window["kernel"]),
                MaxPool(name),
                MaxPool(name, round_up=True, **window),
                AveragePool(name, padding=draw(st.integers(0, window["kernel"] // 2)), **window),
                L2Pool(name),
                MaxPool(name, padding=draw(st.integers(0, window["kernel"] // 2)), **window),
                LRN(name, size=window["kernel"], alpha=0.1, beta=draw(st.sampled_from([0.75, 0.6]))),
                BatchNorm(name),
                ReLU(name),
                Dropout(name),
            ]
        )
    )


@examples(200)
@given(st.data())
def test_layers_in_any_order_with_any_of_them_named(data):
    layers = tuple(data.draw(any_layer(f"layer{i}")) for i in range(data.draw(st.integers(1, 5))))
    layers += data.draw(st.sampled_from([(), (), (GlobalPool("mean"),)]))
    side = smallest_input(layers)
    net = random_net(Architecture("any", layers, side))
    names = data.draw(st.lists(st.sampled_from(net.architecture.names), min_size=1, unique=True))
    height, width = (side + data.draw(st.integers(0, 70)) for _ in range(2))
    assert_agrees(net, torch.rand(2, 3, height, width), names, threads=data.draw(st.integers(1, 3)))


@pytest.mark.parametrize(
    "layer",
    [
        Conv("layer", channels=9, kernel=7, stride=3, padding=4),
        FullyConnected("layer", channels=70, kernel=7),
        MaxPool("layer", kernel=3, round_up=True),
        MaxPool("layer", kernel=7, stride=1, padding=3),
        AveragePool("layer", kernel=3, padding=1),
        L2Pool("layer"),
        GlobalPool("layer"),
        GlobalMaxPool("layer"),
        LRN("layer", size=4, alpha=0.1, beta=0.6),
        LRN("layer", size=5, alpha=0.1, beta=0.75),
        BatchNorm("layer"),
        ReLU("layer"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_any_kind_of_layer_by_itself(layer):
    net = random_net(Architecture("one", (Conv("first", channels=21), layer)))
    assert_agrees(net, torch.randn(2, 21, 10, 13), ["layer"], "first", threads=2)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("name", COLUMNS)
def test_every_architecture(name, batch_norm):
    """VGG-16 has the full size. At 64 px the others still have large maps, small ones and a score map."""
    size = 224 if name == "vgg16" else 64
    net = random_net(name, width=0.15, batch_norm=batch_norm, classes=11, size=size)
    x = torch.rand(2, 3, size + 5, size + 38)
    assert_agrees(net, x, ["fc8"])
    assert_agrees(net, x, net.architecture.names)


def test_from_every_layer_to_every_later_one():
    net = random_net("vgg11_lrn_bn", width=0.1, size=32, classes=5)
    names, engine = net.architecture.names, CpuEngine(net.to_model())
    exact = in_float64(net).activations(torch.rand(2, 3, 37, 70).double(), names)
    for index, start in enumerate(names):
        for end in names[index + 1 :]:
            found = engine.activations(exact[start].float().numpy(), [end], after=start)[end]
            assert relative_error(found, exact[end]) < 2e-5, (start, end)


@examples(40)
@given(
    inputs=st.integers(1, 150),
    size=st.tuples(st.integers(2, 4), st.integers(2, 4)),
    images=st.integers(1, 9),
    kernel=st.sampled_from([3, 5]),
    last=st.sampled_from(["conv", "pool"]),
    threads=st.integers(1, 5),
)
@example(inputs=1, size=(2, 2), images=1, kernel=5, last="pool", threads=5)
@example(inputs=129, size=(4, 4), images=7, kernel=3, last="conv", threads=2)
def test_wide_layers_on_a_tiny_map(inputs, size, images, kernel, last, threads):
    conv = Conv("conv", channels=256, kernel=kernel, padding=kernel // 2)
    net = random_net(Architecture("tiny", (Conv("first", channels=inputs), conv, MaxPool("pool"))))
    assert_agrees(net, torch.randn(images, inputs, *size).relu(), [last], "first", threads)


@pytest.mark.parametrize("threads", [1, 3, 5])
def test_wide_layers_on_a_large_map(threads):
    """Too many weights to keep and too many tiles for one pass."""
    net = random_net(Architecture("wide", (Conv("a", channels=260), Conv("b", channels=250), MaxPool("pool"))))
    assert_agrees(net, torch.rand(1, 3, 131, 97), ["pool"], threads=threads)


@examples(40)
@given(
    size=st.tuples(st.integers(57, 150), st.integers(57, 70)),
    kernel=st.sampled_from([3, 5]),
    padding=st.integers(0, 5),
    pool=st.booleans(),
)
@example(size=(57, 57), kernel=3, padding=0, pool=True)
@example(size=(150, 70), kernel=5, padding=5, pool=False)
def test_any_two_convolutions_in_bands(size, kernel, padding, pool):
    layers = (
        Conv("stem", channels=5),
        Conv("a", channels=20),
        ReLU("relu"),
        Conv("b", channels=9, kernel=kernel, padding=padding),
        MaxPool("pool"),
    )
    net, x, names = random_net(Architecture("two", layers)), torch.rand(2, 3, *size), ["pool" if pool else "b"]
    whole = vggnet.freeze(net).activations(x, names)[names[0]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward, "MIN_BANDED_MAP", 0)
        patch.setattr(forward, "BAND_CELLS", 2)
        assert_agrees(net, x, names)
        assert torch.equal(vggnet.freeze(net).activations(x, names)[names[0]], whole)


@examples(30)
@given(
    size=st.tuples(st.integers(8, 90), st.integers(8, 90)),
    channels=st.sampled_from([5, 32, 70]),
    first=st.tuples(st.integers(1, 2), st.integers(0, 2)),
    padding=st.integers(0, 1),
    last=st.sampled_from(["b", "pool"]),
    threads=st.integers(1, 6),
)
def test_any_stem_inside_the_next_convolution(size, channels, first, padding, last, threads):
    stem = Conv("a", channels=channels, stride=first[0], padding=first[1])
    layers = stem, ReLU("relu"), Conv("b", channels=20, padding=padding), MaxPool("pool")
    net, x = random_net(Architecture("two", layers)), torch.rand(2, 3, size[0] + 2, size[1] + 2)
    apart = vggnet.freeze(net).activations(x, ["relu", last])[last]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward, "MIN_FUSED_STEM", 0)
        assert_agrees(net, x, [last], threads=threads)
        assert torch.equal(vggnet.freeze(net).activations(x, last)[last], apart)


def test_batch_size_and_threads_never_change_a_result():
    engine = CpuEngine(random_net(width=0.25, size=64).to_model())
    x = torch.rand(300, 3, 64, 64).numpy()
    whole = scores(engine, x, threads=2)
    for start, stop, threads in [(0, 1, 1), (1, 8, 5), (250, 300, 40)]:
        np.testing.assert_array_equal(scores(engine, x[start:stop], threads=threads), whole[start:stop])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[:, ::-1, :, ::-1],
        lambda x: x[::2, :, 1::2],
        lambda x: np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
        lambda x: np.broadcast_to(x[:1, :1], x.shape),
        lambda x: np.frombuffer(b"?" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: x[:0],
    ],
)
def test_any_strides(arrange):
    net = random_net(width=0.1, size=32)
    x = arrange(torch.rand(3, 3, 70, 41).numpy())
    assert relative_error(scores(CpuEngine(net.to_model()), x), net(torch.from_numpy(x.copy()))) < 2e-5


@pytest.mark.parametrize("name", ["vgg11_lrn", "vgg16_c_bn"])
@pytest.mark.parametrize("place", [(0, 0), (6, 7), (13, 13), (63, 31)])
def test_a_nan_comes_out_and_stays_in_its_own_image(name, place):
    net, x = random_net(name, width=0.1, size=32), torch.rand(3, 3, 64, 32)
    x[1, 0, *place] = torch.nan
    names = ["pool1", "relu2_1", "fc8"]
    found, expected = vggnet.freeze(net).activations(x, names), net.activations(x, names)
    for layer in names:
        assert found[layer][expected[layer].isnan()].isnan().all()
        assert found[layer][::2].isfinite().all()
    assert found["fc8"][1].isnan().all()


def test_a_thread_that_comes_too_late_touches_nothing(monkeypatch):
    """By then its scratch may have been lent to another run."""
    late, lent = [], []
    engine, x = CpuEngine(random_net(width=0.25, size=32).to_model()), torch.rand(1, 3, 32, 32).numpy()
    scores(engine, x, threads=3)  # which packs the weights
    monkeypatch.setattr(program, "submit", late.append)
    monkeypatch.setattr(program.Workspace, "give_back", lambda _, memory: lent.append(memory))
    scores(engine, x, threads=3)
    for buffer in lent:
        buffer.fill(7)
    for work in late:
        work()
    assert len(late) == 2 and lent and all((buffer == 7).all() for buffer in lent)


@pytest.mark.parametrize("size", [(21, 21), (32, 32), (28, 35), (63, 70), (4, 3)])
def test_saving_for_backward_never_changes_a_result(size):
    """A loss keeps a tape for its input and not for its target, and must find them equal."""
    net = random_net(Architecture("two", (Conv("a", channels=96), Conv("b", channels=128), MaxPool("pool"))))
    engine, x = CpuEngine(net.to_model()), torch.rand(2, 3, *size).numpy()
    plain, with_tape = (
        engine.run(engine.plan(x.shape, ("pool",), None, needs_grad), x)[0] for needs_grad in (False, True)
    )
    np.testing.assert_array_equal(plain["pool"], with_tape["pool"])
