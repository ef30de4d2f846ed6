"""Other libraries' modules on the engine, and our modules under PyTorch's tools."""

import copy
import pickle
import sys

import pytest
import timm
import torch
from guards import guarded
from other_tools import NARROW, narrow_vgg
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from support import MEAN, STD, in_float64, python, random_net, relative_error, roughen
from torch import nn
from torchvision.transforms import Normalize

import vggnet
from vggnet import VGGError
from vggnet.engine.cpu.engine import CpuEngine

BOTH = [vggnet.freeze, vggnet.accelerate]


def timms_vgg(**options):
    return timm.models.vgg.VGG(NARROW, num_classes=7, mlp_ratio=1 / 256, **options)


def output_and_gradient(net, x):
    x = x.clone().requires_grad_()
    y = net(x * 1)
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def check_same(fast, net, x):
    with guarded():
        found = output_and_gradient(fast, x)
    expected = output_and_gradient(in_float64(net), x.double())
    assert relative_error(found[0], expected[0]) < 2e-5
    assert relative_error(found[1], expected[1]) < 2e-2  # a ReLU or a pool near a tie may go the other way
    assert found[0].stride() == expected[0].stride()


@pytest.mark.parametrize("speed_up", BOTH)
@pytest.mark.parametrize("make", [narrow_vgg, lambda: narrow_vgg(batch_norm=True), timms_vgg])
def test_a_whole_vgg_keeps_its_class_and_its_own_pooling(speed_up, make):
    net = roughen(make())
    fast = speed_up(net)
    assert type(fast) is type(net)
    for shape in [(2, 3, 64, 96), (1, 3, 259, 224)]:
        check_same(fast, net, torch.randn(shape))


@pytest.mark.parametrize("speed_up", BOTH)
@pytest.mark.parametrize("part", [slice(23), slice(3), slice(4, 9), slice(3, 6), slice(3, 16), slice(12, None)])
def test_a_slice_before_or_after(speed_up, part):
    features = roughen(narrow_vgg([70, 70, *NARROW[2:]])).features
    x = features[: part.start or 0](torch.randn(2, 3, 67, 40))
    for fast in (speed_up(features[part]), speed_up(features)[part]):
        for given in (x, x[0], x.contiguous(memory_format=torch.channels_last)):
            check_same(fast, features[part], given)


class HandWritten(nn.Module):
    """Its ReLUs work in place, so they change the convolutions' outputs that it has kept."""

    def __init__(self, features):
        super().__init__()
        self.normalise, self.features = Normalize(MEAN, STD), features

    def forward(self, x):
        x, kept = self.normalise(x), []
        for layer in self.features:
            x = layer(x)
            kept += [x] * isinstance(layer, nn.Conv2d | nn.MaxPool2d)
        return torch.cat([maps.view(len(maps), -1) for maps in kept], dim=1)


def test_a_loop_over_frozen_layers_gives_the_same():
    net, x = HandWritten(roughen(narrow_vgg()).features[:10]), torch.rand(2, 3, 33, 48)
    check_same(HandWritten(vggnet.freeze(net.features)), net, x)
    check_same(vggnet.freeze(net), net, x)


@pytest.mark.parametrize("speed_up", BOTH)
def test_one_pool_in_two_places_that_rounds_up(speed_up):
    pool, relu = nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()
    net = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), relu, pool, nn.Conv2d(5, 9, 3, padding=1), relu, pool)
    check_same(speed_up(net), net, torch.randn(2, 3, 18, 16))


def test_a_frozen_vgg_takes_one_call_for_its_trunk_and_one_for_its_head(monkeypatch):
    fast, calls, run = vggnet.freeze(roughen(narrow_vgg(batch_norm=True))), [], CpuEngine.run
    monkeypatch.setattr(CpuEngine, "run", lambda *given, **more: calls.append(1) or run(*given, **more))
    fast(torch.rand(1, 3, 32, 32))
    assert len(calls) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only there are PyTorch's threads borrowed")
def test_pytorchs_threads_give_the_same_and_a_forked_child_does_without_them():
    script = """
import multiprocessing, threading, torch, vggnet
fast, x = vggnet.freeze(torch.nn.Sequential(torch.nn.Conv2d(20, 20, 3))), torch.rand(1, 20, 40, 40)
torch.set_num_threads(1)
alone, threads = fast(x).numpy(), threading.active_count()
def compare():
    assert (fast(x).numpy() == alone).all()
torch.set_num_threads(3)
compare()
assert threading.active_count() == threads
child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    run = python("-c", script)
    assert run.returncode == 0, run.stderr


def test_a_frozen_vgg_is_a_snapshot_that_travels():
    net, x = roughen(narrow_vgg()), torch.randn(1, 3, 32, 32)
    fast, expected, exact = vggnet.freeze(net), net(x), in_float64(net)(x.double())
    net.features[0].weight.zero_()
    assert not list(fast.parameters()) and type(net.features) is nn.Sequential
    for same in (fast.train(), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert relative_error(same(x), expected) < 2e-5
    assert relative_error(fast.double()(x.double()), exact) < 1e-12


@pytest.mark.parametrize("make", [narrow_vgg, timms_vgg])
def test_an_accelerated_vgg_trains_the_same_parameters(make):
    net, x = make() if make is narrow_vgg else make(norm_layer=nn.BatchNorm2d), torch.randn(4, 3, 40, 40)
    fast, exact = vggnet.accelerate(net), in_float64(net)
    assert list(fast.state_dict()) == list(net.state_dict())
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), net.parameters(), strict=True))
    with torch.profiler.profile() as profile:
        for one, given in ((fast, x), (exact, x.double())):
            one.eval().features.train()
            one(given).square().sum().backward()
    assert [event.name for event in profile.events()].count("vggnet::convolve_backward") == 13
    gradients = [torch.cat([parameter.grad.flatten() for parameter in one.parameters()]) for one in (net, exact)]
    assert relative_error(*gradients) < 2e-2
    torch.testing.assert_close(net.state_dict(), exact.float().state_dict(), rtol=1e-4, atol=1e-5)


def test_a_child_that_is_the_first_to_import_vggnet_does_without_them_too():
    script = """
import multiprocessing, torch
torch.set_num_threads(2)
torch.rand(1 << 20).exp()  # which starts OpenMP's threads
def run():
    import vggnet
    vggnet.freeze(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1)))(torch.ones(1, 3, 20, 20))
child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    run = python("-c", script)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("speed_up", BOTH)
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_global_hooks_fire_for_every_layer(speed_up, kind):
    features, seen = narrow_vgg().features.eval(), []
    fast = speed_up(features)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(lambda module, *_: seen.append(module)):
        fast(torch.rand(1, 3, 32, 32))
    assert [module for module in seen if module is not fast] == list(fast)


def test_freeze_refuses_train_mode_and_hooks():
    net = narrow_vgg()
    with pytest.raises(VGGError, match=r"classifier\.2 is in train mode"):
        vggnet.freeze(net)
    net.features[5].register_forward_hook(lambda *_: None)
    with pytest.raises(VGGError, match="5 has a hook"):
        vggnet.freeze(net.features)


@pytest.mark.parametrize("speed_up", BOTH)
@pytest.mark.parametrize("index", [5, 6, 9])
def test_hooks_fire(speed_up, index):
    net, x, seen = roughen(narrow_vgg()), torch.randn(1, 3, 32, 32), []
    expected, fast = net.features[: index + 1](x), speed_up(net)
    fast.features[index].register_forward_hook(lambda module, given, output: seen.append(output.clone()))
    assert relative_error(fast(x), net(x)) < 2e-5
    assert relative_error(seen[0], expected) < 2e-5


@pytest.mark.parametrize("wrap", [lambda net: net, vggnet.accelerate])
def test_grad_cam_gives_torchvisions_map(wrap, tmp_path):
    theirs, x, targets = narrow_vgg().eval(), torch.rand(1, 3, 224, 224), [ClassifierOutputTarget(2)]
    torch.save(theirs.state_dict(), tmp_path / "net.pth")
    ours = wrap(vggnet.load(tmp_path / "net.pth", convention="torchvision"))
    with GradCAM(theirs, [theirs.features[22]]) as expected, GradCAM(ours, [ours.relu4_3]) as found:
        heat = expected(Normalize(MEAN, STD)(x), targets)
        assert heat.std() > 0.01 and relative_error(found(x, targets), heat) < 1e-3


MODULES = {
    "network": lambda: random_net(width=1 / 16, size=32),
    "frozen": lambda: vggnet.freeze(MODULES["network"]()),
    "accelerated": lambda: vggnet.accelerate(MODULES["network"]()),
    "frozen torchvision": lambda: vggnet.freeze(roughen(narrow_vgg(NARROW[:6]))),
    "accelerated torchvision": lambda: vggnet.accelerate(roughen(narrow_vgg(NARROW[:6]))),
}


@pytest.mark.parametrize("name", MODULES)
def test_compile_and_export(name):
    net, x = MODULES[name](), torch.rand(2, 3, 64, 64)
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    last = x.contiguous(memory_format=torch.channels_last)  # so that PyTorch's own layers round alike in both
    for found, expected in zip(output_and_gradient(compiled, last), output_and_gradient(net, last), strict=True):
        assert relative_error(found, expected) < 1e-5
    assert relative_error(compiled(x), net(x)) < 1e-5
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported, other = torch.export.export(net, (x,), dynamic_shapes=(free,)).module(), torch.rand(3, 3, 96, 130)
    assert relative_error(exported(other), net(other)) < 2e-5
