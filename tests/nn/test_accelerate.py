"""Training on the engine against PyTorch in float64."""

import copy
import pickle

import pytest
import torch
from guards import guarded
from hypothesis import example, given
from hypothesis import strategies as st
from sampling import examples
from support import CAT, in_float64, python, random_net, relative_error, rescaled
from torch import nn
from torch.nn import functional

import vggnet
from vggnet.nn.ops import ties
from vggnet.nn.ops import training as operators

MAPS = st.tuples(st.integers(1, 5), st.integers(1, 140), st.integers(2, 40), st.integers(2, 40))
PLANES, LAST = torch.contiguous_format, torch.channels_last
LAYOUTS = st.sampled_from([PLANES, LAST])


def assert_same_with_gradients(ours, exact, tensors, tolerance):
    """Compare two functions and their gradients. `exact` also gets our output, to take from it the ReLU's choices."""
    leaves, doubles = (
        [x.detach().to(dtype).requires_grad_() for x in tensors] for dtype in (torch.float32, torch.float64)
    )
    actual = ours(*leaves)
    expected = exact(*doubles, actual.detach())
    assert relative_error(actual, expected) < 2e-5
    grad_output = torch.randn(actual.shape)
    grads = torch.autograd.grad(actual, leaves, grad_output)
    for grad, exact_grad in zip(grads, torch.autograd.grad(expected, doubles, grad_output), strict=True):
        assert relative_error(grad, exact_grad) < tolerance


@examples(60)
@given(MAPS, st.integers(2, 140), st.booleans(), LAYOUTS, LAYOUTS, st.integers(1, 5))
@example(shape=(1, 1, 2, 2), outputs=2, relu=False, layout=PLANES, weight_layout=LAST, threads=5)
@example(shape=(5, 65, 40, 33), outputs=33, relu=True, layout=LAST, weight_layout=PLANES, threads=3)
@example(shape=(2, 64, 9, 8), outputs=129, relu=False, layout=LAST, weight_layout=LAST, threads=1)
def test_a_convolution_of_any_shape(shape, outputs, relu, layout, weight_layout, threads):
    x, weight = torch.randn(shape).to(memory_format=layout), torch.randn(outputs, shape[1], 3, 3)
    with guarded(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert_same_with_gradients(
            lambda *tensors: operators.convolve(*tensors, 1, relu, False),
            lambda x, weight, bias, y: functional.conv2d(x, weight, bias, padding=1) * (y > 0 if relu else 1),
            [x, weight.to(memory_format=weight_layout), torch.randn(outputs)],
            2e-5,
        )


@examples(40)
@given(MAPS.filter(lambda shape: shape[1] > 30), st.booleans(), st.booleans(), st.booleans(), st.booleans(), LAYOUTS)
@example(shape=(2, 33, 5, 7), relu=True, training=True, pool=True, positive=False, layout=PLANES)
@example(shape=(3, 64, 40, 40), relu=True, training=True, pool=False, positive=True, layout=LAST)
@example(shape=(1, 31, 2, 2), relu=False, training=False, pool=True, positive=True, layout=LAST)
def test_batch_norm_of_any_shape(shape, relu, training, pool, positive, layout):
    x, (gain, bias, mean) = torch.randn(shape).to(memory_format=layout) + 5, torch.randn(3, shape[1])
    gain = gain.abs() if positive else gain

    def ours(x, gain, bias):
        running, hashes = None if training else torch.stack([mean, mean.exp()]), ties.of_pixels(x).hashes()
        return operators.batch_norm(x, gain, bias, running, hashes, 1e-5, relu, pool)[0]

    def exact(x, gain, bias, y):
        normalised = functional.batch_norm(x, mean.double(), mean.exp().double(), gain, bias, training)
        return functional.max_pool2d(normalised, 2 if pool else 1) * (y > 0 if relu else 1)

    with guarded():
        assert_same_with_gradients(ours, exact, [x, gain, bias], 2e-5)


@examples(30)
@given(MAPS, st.sampled_from([(2, 2, 0), (2, 1, 1), (3, 2, 1)]), LAYOUTS)
@example(shape=(1, 1, 2, 2), window=(3, 2, 1), layout=PLANES)
@example(shape=(2, 17, 5, 7), window=(2, 2, 0), layout=LAST)
def test_a_pool_of_any_shape_with_ties(shape, window, layout):
    x = torch.randint(3, shape).float().to(memory_format=layout)
    with guarded():
        assert_same_with_gradients(
            lambda x: operators.max_pool(x, ties.of_pixels(x).hashes(), *window)[0],
            lambda x, _: functional.max_pool2d(x, *window),
            [x],
            1e-6,
        )


def step(net, x):
    net.zero_grad()
    functional.cross_entropy(net(x), torch.arange(len(x))).backward()
    return {name: parameter.grad for name, parameter in net.named_parameters()}


@pytest.mark.parametrize("name", ["vgg11_bn", "vgg16_c", "vgg11_lrn"])
def test_every_parameters_gradient_and_the_running_statistics(name):
    net = random_net(name, width=0.5, size=32, hidden=64, classes=16, dropout=0).train().requires_grad_()
    exact, cat = in_float64(net), rescaled(CAT, 128)
    x = cat[:, :, :128].unfold(1, 32, 32).unfold(2, 32, 32).flatten(1, 2).transpose(0, 1)
    actual = step(vggnet.accelerate(net), x)
    for key, expected in step(exact, x.double()).items():
        if expected.norm() < 1e-9:  # a bias before batch norm
            assert actual[key].norm() < 1e-4
        else:
            assert relative_error(actual[key], expected) < 1e-2, key  # rounding can tip a ReLU or a pool
    for ours, expected in zip(net.buffers(), exact.buffers(), strict=True):
        assert relative_error(ours, expected) < 1e-5


def test_pretrained_weights_as_they_lie_in_their_file():
    net, x = vggnet.load(head=False), rescaled(CAT, 48)[None]
    exact = in_float64(net)
    for model, images in ((vggnet.accelerate(net), x), (exact, x.double())):
        model(images).square().sum().backward()
    for ours, expected in zip(net.parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, expected.grad) < 1e-2


@pytest.fixture
def net():
    return random_net("vgg11_bn", width=0.15, size=32, classes=9, dropout=0).requires_grad_()


@pytest.fixture
def x():
    return torch.rand(4, 3, 32, 32)


def test_it_shares_parameters_and_sees_every_change(net, x):
    optimiser, fast = torch.optim.SGD(net.parameters(), 0.1), vggnet.accelerate(net)
    assert list(fast.state_dict()) == list(net.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), net.parameters(), strict=True))
    before = fast(x)
    step(fast, x)
    optimiser.step()
    net.conv2_1.weight.data.mul_(2)
    net.relu3_1, net.relu1_1.forward = nn.GELU(), torch.tanh
    assert relative_error(fast(x), net(x)) < 2e-5 < relative_error(fast(x), before)
    fast.train()
    assert net.training


def test_named_layers_and_hooks_get_their_own_outputs(net, x):
    fast, names, seen = vggnet.accelerate(net), ["conv1_1", "bn2_1", "relu2_1", "pool3"], []
    expected = net.activations(x, [*names, "conv3_1", "bn3_2"])
    for module in (net.conv3_1, net.bn3_2):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    actual = fast.activations(x, names)
    assert all(relative_error(*pair) < 2e-5 for pair in zip([*actual.values(), *seen], expected.values(), strict=True))


def test_copies_saving_freezing_and_other_types(net, x, tmp_path):
    fast = vggnet.accelerate(net)
    vggnet.save(fast, tmp_path / "net.safetensors")
    others = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), vggnet.freeze(fast)
    for other in (*others, vggnet.load(tmp_path / "net.safetensors")):
        assert relative_error(other(x), net(x)) < 2e-5
    assert relative_error(in_float64(fast)(x.double()), in_float64(net)(x.double())) == 0
    with torch.autocast("cpu"):
        assert fast.activations(x, "pool2")["pool2"].dtype == torch.float32
    with pytest.raises(vggnet.VGGError, match="accelerate takes"):
        vggnet.accelerate(others[2])


def test_compiled_whole(net, x):
    fast = vggnet.accelerate(net.train())
    expected = step(fast, x)
    actual = step(torch.compile(fast, backend="aot_eager", fullgraph=True), x)
    assert all(map(torch.allclose, actual.values(), expected.values(), strict=True))


def test_a_second_derivative_is_refused(net, x):
    (gradient,) = torch.autograd.grad(vggnet.accelerate(net)(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(vggnet.VGGError, match="second derivative"):
        gradient.square().sum().backward()


ONLY_FLOAT64 = """
import sys, torch, vggnet
from torch import nn

net = vggnet.create("vgg11_bn", width=0.1, size=32, classes=3).double().eval()
foreign = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)).double().eval()
for wrap in (vggnet.freeze, vggnet.accelerate):
    for module in (net, foreign):
        wrap(module)(torch.rand(2, 3, 32, 32, dtype=torch.float64, requires_grad=True)).sum().backward()
print([name for name in ("numba", "llvmlite", "vggnet.engine.cpu") if name in sys.modules])
"""


def test_float64_never_loads_the_kernels():
    run = python("-c", ONLY_FLOAT64)
    assert run.stdout.strip() == "[]", run.stderr
