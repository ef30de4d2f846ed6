"""Generated architectures against what PyTorch does with the built module."""

import math

import numpy as np
import pytest
import torch
from chains import architectures
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support import kept_bytes
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import vggnet
from vggnet import VGGError, create, describe
from vggnet.architecture import (
    LRN,
    Architecture,
    AveragePool,
    BatchNorm,
    Conv,
    Dropout,
    ReLU,
)
from vggnet.architecture.geometry import receptive_field, smallest_input
from vggnet.effective_field import effective_fields
from vggnet.engine.plan import check_supported

generated = settings(max_examples=60)
MAX_FIELD = 100
"""Gradients on wider fields take seconds."""


@generated
@given(architectures(), st.integers(0, 7), st.integers(1, 3), st.sampled_from([torch.float32, torch.float64]))
def test_shapes_parameters_flops_and_bytes_equal_the_modules(architecture, wider, batch, dtype):
    size = architecture.size, architecture.size + wider
    description = describe(architecture, size=size, batch=batch, dtype=dtype)
    net, x = create(description.architecture).to(dtype).eval(), torch.zeros(batch, *description.input, dtype=dtype)
    with FlopCounterMode(display=False) as whole:
        net(x)
    assert description.flops == whole.get_total_flops()
    assert description.parameters == sum(tensor.numel() for tensor in net.parameters())

    for cost, (name, module) in zip(description.layers, net.named_children(), strict=True):
        with FlopCounterMode(display=False) as counter:
            y = module(x)
        assert (cost.name, (batch, *cost.output), cost.output_bytes) == (name, y.shape, y.nbytes)
        assert cost.parameters == sum(tensor.numel() for tensor in module.parameters())
        assert 2 * cost.macs == counter.get_total_flops()
        assert cost.weight_bytes == sum(t.nbytes for t in module.state_dict().values() if t.is_floating_point())
        assert cost.inference_bytes == x.nbytes + (0 if y.data_ptr() == x.data_ptr() else y.nbytes)
        x = y


@generated
@given(architectures(plain=(ReLU, BatchNorm, Dropout)))
def test_training_memory_equals_the_maps_that_autograd_keeps(architecture):
    x = torch.zeros(2, *architecture.input_shape)
    assert describe(architecture, batch=2).total.training_bytes == kept_bytes(create(architecture), x)


def transparent(architecture):
    """The built module with positive weights and means for maxima, so that every path carries a gradient."""
    net = create(architecture).double().eval()
    for name, module in list(net.named_children()):
        if isinstance(module, nn.MaxPool2d):
            setattr(net, name, nn.AvgPool2d(module.kernel_size, module.stride, module.padding, module.ceil_mode))
        elif isinstance(module, nn.Conv2d):
            nn.init.constant_(module.weight, 1 / module.weight[0].numel())
    return net


def supports(net, name, side):
    """The columns of the input that reach each of two neighbouring outputs in the middle."""
    height = smallest_input(net.architecture.layers) + receptive_field(net.architecture.layers).size
    x = torch.ones(1, net.architecture.in_channels, height, side, dtype=torch.float64, requires_grad=True)
    row = net.activations(x, name)[name][0].sum((0, 1))
    gradients = (torch.autograd.grad(row[len(row) // 2 + i], x, retain_graph=True)[0] for i in (0, 1))
    return [gradient.abs().sum((0, 1, 2)).nonzero().flatten().tolist() for gradient in gradients]


@generated
@given(architectures(pools=()))
def test_receptive_fields_and_strides_equal_the_gradients_support(architecture):
    assume(receptive_field(architecture.layers).size <= MAX_FIELD)
    net, description = transparent(architecture), describe(architecture)
    side = 3 * description.total.receptive_field + 6 * description.total.stride
    for cost in description.layers:
        first, second = supports(net, cost.name, side)
        assert (cost.receptive_field, cost.stride) == (first[-1] - first[0] + 1, second[0] - first[0])


@pytest.mark.parametrize(("name", "layer", "field"), [("vgg16", "conv5_3", 196), ("vgg19", "conv5_4", 252)])
def test_the_disputed_fields_by_gradient(name, layer, field):
    columns, _ = supports(transparent(describe(name, width=1 / 64, head=False).architecture), layer, 448)
    assert len(columns) == field == describe(name)[layer].receptive_field


@generated
@given(architectures())
def test_the_smallest_input_runs_and_one_pixel_less_does_not(architecture):
    side, modules = describe(architecture).smallest_input, nn.Sequential(*create(architecture).eval().children())
    assert modules(torch.zeros(1, architecture.in_channels, side, side)).numel()
    if side > 1:
        with pytest.raises(RuntimeError):
            modules(torch.zeros(1, architecture.in_channels, side - 1, side - 1))
        with pytest.raises(VGGError, match=r"layer\d+'s (\d+x\d+ window|reflected padding)"):
            describe(architecture, size=side - 1)


@generated
@given(architectures(), st.integers(0, 3))
def test_the_explained_arithmetic_gives_the_stated_values(architecture, wider):
    description = describe(architecture, size=(architecture.size, architecture.size + wider), batch=2)
    for name in architecture.names:
        for formula in description.explain(name).formulas:
            if formula.numbers:
                assert eval(formula.numbers.replace(",", ""), {"floor": math.floor, "ceil": math.ceil}) == formula.value


@generated
@given(architectures())
def test_the_module_gives_its_architecture_back(architecture):
    layers = create(architecture).to_model().architecture.layers
    assert [layer for layer in layers if not isinstance(layer, LRN)] == [
        layer for layer in architecture.layers if not isinstance(layer, LRN)
    ]


@settings(generated, max_examples=25)
@given(architectures(pools=(), inputs=(3, 1)))
@example(Architecture("reflected", (Conv("conv", channels=1, kernel=1, padding=2, padding_mode="reflect"),), 8))
def test_the_effective_field_is_measured_on_exactly_the_theoretical_one(architecture):
    assume(receptive_field(architecture.layers).size <= MAX_FIELD)
    white = np.full((8, 8, 3), 255, np.uint8)
    for field in effective_fields(transparent(architecture), white, architecture.names).fields:
        influence = field.influence
        assert influence[0, 0] > 0 and influence[-1, -1] > 0
        assert np.allclose(influence, influence[::-1, ::-1])


def test_the_effective_field_needs_a_network_that_takes_photos():
    net = create(Architecture("bands", (Conv("conv", channels=1),), 8, in_channels=5)).eval()
    with pytest.raises(VGGError, match="takes 5 channels"):
        effective_fields(net, np.zeros((8, 8, 3), np.uint8))


def test_the_text_shows_dilation_padding_and_a_missing_bias():
    conv = Conv("fc6", channels=8, padding=6, dilation=6, extra_padding=1, padding_mode="reflect", bias=False)
    description = describe(Architecture("dilated", (conv,), 19))
    assert "3x3 d6" in str(description) and "dilation" in str(description) and "dilation" not in str(describe("A"))
    assert max(map(len, str(description.explain("fc6")).splitlines())) <= 80
    explained = " ".join(str(description.explain("fc6")).split())
    assert (
        "padding 6 and 1 extra at the right and the bottom, padding mode reflect, dilation 6, with no bias" in explained
    )


def test_the_effective_field_of_box_filters_is_their_convolution():
    layers = tuple(Conv(f"conv{number}", channels=1) for number in range(12))
    photos = np.random.default_rng(0).integers(256, size=(2, 40, 50, 3), dtype=np.uint8)
    (field,) = effective_fields(transparent(Architecture("boxes", layers, 32)), photos).fields
    profile = (np.polynomial.Polynomial([1 / 3] * 3) ** 12).coef
    assert np.allclose(field.influence, np.outer(profile, profile))
    assert field.effective == next(
        side for side in range(1, 26, 2) if profile[12 - side // 2 :][:side].sum() ** 2 >= 0.9
    )


@pytest.mark.parametrize("name", ["alexnet", "zfnet", "nin"])
def test_relatives_are_created_saved_and_described_again(name, tmp_path):
    torch.manual_seed(0)
    net = create(name, width=0.125, classes=5).eval()
    vggnet.save(net, tmp_path / "model.safetensors")
    x = torch.rand(1, 3, net.architecture.size, net.architecture.size)
    assert net(x).shape == (1, 5)
    torch.testing.assert_close(vggnet.load(tmp_path / "model.safetensors")(x), net(x))
    assert describe(tmp_path / "model.safetensors").layers == describe(name, width=0.125, classes=5).layers


def test_a_network_is_described_as_it_is_now():
    net = create("vgg11", width=0.125, hidden=16)
    net.fc8 = nn.Conv2d(16, 3, 1)
    assert describe(net).parameters == sum(tensor.numel() for tensor in net.parameters())


def test_layers_saved_without_the_newer_fields_still_open():
    architecture = describe("vgg11").architecture
    data = architecture.to_data()
    data["layers"] = [{k: v for k, v in layer.items() if k not in ("groups", "round_up")} for layer in data["layers"]]
    assert Architecture.from_data(data) == architecture


def test_the_engine_refuses_by_name_what_it_cannot_run():
    with pytest.raises(VGGError, match="cannot run odd"):
        check_supported([Conv("conv1", channels=3), AveragePool("odd", round_up=True)])


def test_a_layer_named_like_a_modules_attribute_is_refused():
    with pytest.raises(VGGError, match="'train'"):
        create(Architecture("clash", (Conv("train", channels=1),)))
