"""`freeze` and `accelerate` on models that are more than a VGG."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from guards import guarded
from hypothesis import given
from hypothesis import strategies as st
from other_tools import narrow_vgg
from peers import models
from sampling import examples
from support import in_float64, random_net, relative_error, roughen
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import vggnet
from vggnet import VGGError
from vggnet.nn.foreign import ModelCall

BOTH = [vggnet.freeze, vggnet.accelerate]
WIDTHS = 8, 16, 24, 32, 32


class Habits(nn.Module):
    """It shares a layer, calls conv2d itself, reads a weight, views its maps and returns several."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 16, 3, padding="same"), nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.again = nn.Sequential(self.shared, nn.ReLU(), self.shared)
        self.filters = nn.Parameter(torch.randn(4, 16, 3, 3) / 10)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 3))

    def forward(self, x):
        x = self.again(self.shared(self.first(x.to(self.first.weight.dtype))))
        x = functional.conv2d(x, self.shared.weight, self.shared.bias, padding=2, dilation=2)
        return {"maps": functional.conv2d(self.normed(x), weight=self.filters), "rows": [x.view(len(x), -1)]}


class Around(nn.Module):
    """It holds one of our networks."""

    def __init__(self):
        super().__init__()
        self.encoder, self.out = random_net(width=0.25, size=32, hidden=16), nn.ConvTranspose2d(64, 2, 2, 2)

    def forward(self, x):
        maps = self.encoder.activations(x.sigmoid(), "relu3_2")["relu3_2"]
        return self.out(maps), self.encoder(x.sigmoid()), self.encoder.conv1_1(x)


def narrow_encoder():
    blocks = zip(WIDTHS, (2, 2, 3, 3, 3), strict=True)
    return narrow_vgg([part for width, depth in blocks for part in [width] * depth + ["M"]]).features[:30]


MODELS = {
    "unet": lambda: models.UNet(narrow_encoder(), WIDTHS),
    "vae": lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), models.vae_decoder(8)),
    "esrgan": lambda: models.esrgan(16, 1),
    "resnet": lambda: timm.create_model("test_resnet"),
    "mobilenet": lambda: torchvision.models.mobilenet_v2(width_mult=0.25, num_classes=4),
    "habits": Habits,
    "around": Around,
}


def results(net, x):
    """Return the outputs, and the gradients of the input and then of the parameters that train."""
    x = x.clone().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(net(x))
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    grad_x, *grads = torch.autograd.grad(sum(y.sin().sum() for y in outputs), [x, *trained], materialize_grads=True)
    return outputs, grad_x, torch.cat([grad.flatten() for grad in [*grads, grad_x]])


def check_same(fast, net, x):
    with guarded():
        outputs, grad_x, grads = results(fast, x)
    exact_outputs, exact_grad_x, exact_grads = results(in_float64(net), x.double())
    for found, expected in zip(outputs, exact_outputs, strict=True):
        assert relative_error(found, expected) < 1e-4
        assert found.is_contiguous() or not expected.is_contiguous()
    assert relative_error(grad_x, exact_grad_x) < 2e-2
    assert len(grads) == grad_x.numel() or relative_error(grads, exact_grads) < 2e-2


def engine_calls(net, x):
    with torch.profiler.profile() as profile, torch.no_grad():
        net(x)
    names = [event.name for event in profile.events()]
    return {name: names.count(f"vggnet::{name}") for name in ("forward", "convolve", "swap_layout")}


@pytest.mark.parametrize("speed_up", BOTH)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same(speed_up, name):
    net, x = roughen(MODELS[name]()).requires_grad_(), torch.randn(2, 3, 40, 48)
    if (name, speed_up) == ("mobilenet", vggnet.accelerate):  # it has only pointwise, strided and grouped layers
        with pytest.raises(VGGError, match=r"nothing for the engine.*features\.0\.0 stays with PyTorch"):
            speed_up(net)
        return
    fast = speed_up(net)
    assert (
        isinstance(fast, type(net)) and any(engine_calls(fast, x).values()) and not any(engine_calls(net, x).values())
    )
    check_same(fast, net, x)
    check_same(copy.deepcopy(fast), net, x)


@pytest.mark.parametrize("speed_up", BOTH)
def test_ssds_backbone(speed_up):
    net, x = models.ssd_backbone().eval().requires_grad_(False), torch.randn(1, 3, 268, 270)
    fast = speed_up(net)
    assert max(map(relative_error, fast(x).values(), net(x).values(), strict=True)) < 1e-4
    assert "extra.0.7.1" in fast.engine_report.taken  # the dilated fc6


@examples(40)
@given(
    window=st.sampled_from([(0, 1), (1, 1), (2, 1), (3, 1), ("same", 1), ("valid", 2), (2, 2), (1, 3), ("same", 3)]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    size=st.tuples(st.integers(7, 32), st.integers(7, 32)),
    channels=st.sampled_from([1, 3, 20]),
    bias=st.booleans(),
    speed_up=st.sampled_from(BOTH),
)
def test_any_padding_and_dilation(window, mode, size, channels, bias, speed_up):
    conv = nn.Conv2d(channels, 18, 3, 1, *window, bias=bias, padding_mode=mode)
    net = nn.Sequential(conv, nn.ReLU(), nn.Conv2d(18, 5, 3, padding=1))
    check_same(speed_up(net), net, torch.randn(2, channels, *size))


@pytest.mark.parametrize("speed_up", BOTH)
def test_maps_change_their_layout_only_on_the_way_out(speed_up):
    calls = engine_calls(speed_up(MODELS["unet"]().eval()), torch.randn(1, 3, 32, 32))
    assert (
        calls["swap_layout"] <= 1 and calls["forward"] + calls["convolve"] >= 5 + 8
    )  # the encoder's blocks, and the decoder's layers


@pytest.mark.parametrize(("speed_up", "call"), [(vggnet.freeze, "forward"), (vggnet.accelerate, "convolve")])
def test_one_of_our_networks_inside_a_model_runs_on_the_engine(speed_up, call):
    calls = engine_calls(speed_up(Around().eval()), torch.randn(1, 3, 32, 32))
    assert calls[call] == {"forward": 3, "convolve": 4 + 8 + 1}[call]


@pytest.mark.parametrize("speed_up", BOTH)
def test_the_report_names_each_convolution(speed_up):
    layers = nn.Conv2d(3, 4, 3), nn.GELU(), nn.Conv2d(4, 4, (1, 3)), nn.ConvTranspose2d(4, 4, 2)
    report = speed_up(nn.Sequential(*layers)).engine_report
    assert report.taken == ("0",) and list(report.left) == ["2", "3"]
    assert "runs 1 of 3" in str(report) and f"It leaves 1 (2): {report.left['2']}" in str(report)
    with pytest.raises(VGGError, match=r"nothing for the engine.*no Conv2d"):
        speed_up(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))
    with pytest.raises(VGGError, match="takes a PyTorch module, not dict"):
        speed_up({})


def test_batch_norm_is_folded_into_a_layer_that_stays_unless_something_looks_between_them():
    def norms_called(model):
        with torch.profiler.profile() as profile:
            model(x)
        return [event.name for event in profile.events()].count("aten::batch_norm")

    depthwise = torchvision.ops.Conv2dNormActivation(16, 16, groups=16)
    net = roughen(nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), depthwise)).eval()
    fast, x, seen = vggnet.freeze(net), torch.randn(2, 3, 9, 9), []
    assert norms_called(fast) == 0 and list(fast.state_dict()) == list(net.state_dict())
    check_same(pickle.loads(pickle.dumps(fast)), net, x)
    assert relative_error(torch.compile(fast, fullgraph=True, backend="eager")(x), net(x)) < 1e-4
    assert relative_error(copy.deepcopy(fast).double()(x.double()), net(x)) < 1e-4
    with fast[2][0].register_forward_hook(lambda *call: seen.append(call[2])):
        check_same(fast, net, x)
    assert relative_error(seen[0], depthwise[0](net[:2](x))) < 1e-4
    assert norms_called(copy.deepcopy(fast).train()) == 1
    fast[2][1] = net[2][1] = nn.BatchNorm2d(16).eval().requires_grad_(False)
    check_same(fast, net, x)


def test_a_frozen_layers_settings_cannot_change():
    features = vggnet.freeze(narrow_vgg().features)
    for layer, setting in (features[4], "ceil_mode"), (features[0], "padding"), (features[0], "weight"):
        with pytest.raises(VGGError, match=f"{setting} of a frozen layer cannot change"):
            setattr(layer, setting, 1)


@pytest.mark.parametrize("speed_up", BOTH)
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_call_that_fails_does_not_spoil_the_next(speed_up, failure):
    net, x = MODELS["unet"]().eval(), torch.randn(1, 3, 32, 32)
    fast = pickle.loads(pickle.dumps(speed_up(net)))

    def fail(*_):
        raise failure

    with fast.out.register_forward_hook(fail), pytest.raises(failure):
        fast(x)
    check_same(fast, net, x)
    assert ModelCall.current() is None and fast.encoder(x).is_contiguous()


@pytest.mark.parametrize("speed_up", BOTH)
def test_ctrl_c_within_a_model_leaves_all_other_code_alone(speed_up):
    net, x = MODELS["unet"]().eval(), torch.randn(1, 3, 32, 32, requires_grad=True)
    fast, other = speed_up(net), speed_up(copy.deepcopy(net))

    def interrupt(*_):
        raise KeyboardInterrupt

    with fast.out.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        fast(x)
    y = functional.conv2d(x, torch.ones(8, 3, 3, 3), padding=1)
    assert y.is_contiguous() and y.grad_fn.name() == "ConvolutionBackward0"
    with pytest.raises(RuntimeError, match="view size"):
        y.transpose(1, 2).view(-1)
    assert other(x).is_contiguous() and not torch.overrides.has_torch_function([x])


class WritesThroughAView(nn.Sequential):
    def forward(self, x):
        x = self[0](x) * 2
        x.view(len(x), -1).add_(1)
        return x.square()


@pytest.mark.parametrize("speed_up", BOTH)
def test_a_view_still_writes_to_its_map(speed_up):
    net = WritesThroughAView(nn.Conv2d(3, 16, 3))
    check_same(speed_up(net), net, torch.randn(2, 3, 9, 9))


def test_checkpointing_and_compiling():
    net, x = MODELS["esrgan"](), torch.randn(1, 3, 12, 12, requires_grad=True)
    fast, (expected,) = vggnet.accelerate(net), torch.autograd.grad(net(x).sum(), x)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    for y in (checkpoint(fast, x, use_reentrant=False), compiled(x)):
        assert relative_error(torch.autograd.grad(y.sum(), x)[0], expected) < 2e-2


def test_a_frozen_models_checkpoint_is_whole_and_takes_no_other_weights():
    def model():
        head = nn.AdaptiveAvgPool2d(32), nn.Flatten(), nn.Linear(4096, 2)
        return roughen(nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), *head))

    net, other = model(), model()
    fast = vggnet.freeze(net)
    torch.testing.assert_close(fast.state_dict(), net.state_dict(), rtol=0, atol=0)
    fast.load_state_dict(net.state_dict())
    fast.load_state_dict({})
    vggnet.freeze(net).bfloat16().load_state_dict(net.state_dict())
    assert fast.load_state_dict({"0.wieght": torch.ones(1)}, strict=False).unexpected_keys == ["0.wieght"]
    with pytest.raises(RuntimeError, match=r"0\.weight is frozen at other values"):
        fast.load_state_dict(other.state_dict(), strict=False)


@pytest.mark.parametrize(("side", "calls"), [(19, 0), (20, 1)])
def test_a_dilation_trains_on_the_engine_only_where_the_map_is_large_for_it(side, calls):
    net, x = nn.Sequential(nn.Conv2d(4, 4, 3, padding=4, dilation=4)), torch.randn(1, 4, side, 23)
    assert engine_calls(vggnet.accelerate(net), x)["convolve"] == calls
    check_same(vggnet.accelerate(net), net, x)


def test_a_wide_dilation_is_not_frozen():
    net = nn.Sequential(*(nn.Conv2d(3, 3, 3, dilation=dilation) for dilation in (12, 13)))
    assert vggnet.freeze(net).engine_report.taken == ("0",)


class DropsByMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return functional.dropout(self.conv(x), 1.0, self.training)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: torch.compile(net, fullgraph=True, backend="eager")])
def test_an_accelerated_model_and_its_original_change_mode_together(wrap):
    net, x = DropsByMode(), torch.randn(1, 3, 8, 8)
    fast = wrap(vggnet.accelerate(net))
    for switched, training in (net, False), (fast, True), (fast, False), (net, True):
        switched.train(training)
        assert [bool(model(x).any()) for model in (fast, net)] == [not training] * 2
    copied = pickle.loads(pickle.dumps(vggnet.accelerate(net))).eval()
    assert copied(x).any() and net.training
    frozen = vggnet.freeze(vggnet.accelerate(net))
    assert frozen(x).any() and net.training and b"SharedMode" not in pickle.dumps(frozen)


def test_a_folded_layer_follows_its_weights_and_statistics():
    net = roughen(nn.Sequential(nn.Conv2d(3, 16, 3), torchvision.ops.Conv2dNormActivation(16, 16, groups=16)))
    fast = pickle.loads(pickle.dumps(vggnet.freeze(net)))
    roughen(net[1])[0].weight.normal_()
    fast.load_state_dict(net.state_dict())
    check_same(fast, net, x := torch.randn(2, 3, 9, 9))
    for model in fast, net:
        model.train()(x + 1)
    check_same(fast.eval(), net.eval(), x)
