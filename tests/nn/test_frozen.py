import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import CAT, in_float64, python, random_net, relative_error, rescaled
from torch import nn
from torch.autograd import forward_ad

import vggnet
from vggnet.architecture import Architecture, Conv, L2Pool
from vggnet.images.protocols import Protocol


@pytest.fixture
def net():
    return random_net("vgg11_bn", width=0.15, size=32, classes=9)


@pytest.fixture
def x():
    return torch.rand(2, 3, 45, 70)


def test_the_same_calls(net, x):
    fast = vggnet.freeze(net)
    assert not list(fast.parameters())
    assert relative_error(fast(x), net(x)) < 2e-5
    assert relative_error(fast.score_map(x), net.score_map(x)) < 2e-5
    assert relative_error(fast.activations(x, "conv3_1")["conv3_1"], net.activations(x, "conv3_1")["conv3_1"]) < 2e-5


def test_it_is_a_snapshot_and_results_are_the_callers(net, x):
    fast = vggnet.freeze(net)
    maps = fast.activations(x, ["relu1_1", "fc8"])
    before = copy.deepcopy(maps)
    for tensor in net.state_dict().values():
        tensor.zero_()
    fast.activations(1 - x, ["relu1_1", "fc8"])
    assert all(torch.equal(maps[name], before[name]) for name in maps)
    assert torch.equal(fast.activations(x, ["relu1_1", "fc8"])["fc8"], before["fc8"])
    assert relative_error(fast.score_map(x.double()), before["fc8"]) < 2e-5


def test_gradients_reach_the_input_even_after_inference_mode(net, x):
    fast = vggnet.freeze(net)
    with torch.inference_mode():
        assert relative_error(fast(x.double()), in_float64(net)(x.double())) < 1e-12
    for dtype in (torch.float32, torch.float64):
        ours, exact = x.to(dtype, copy=True).requires_grad_(), x.double().requires_grad_()
        fast(ours).square().sum().backward()
        in_float64(net)(exact).square().sum().backward()
        assert relative_error(ours.grad, exact.grad) < 2e-2


def test_half_precision_runs_in_float32(net, x):
    assert relative_error(vggnet.freeze(net)(x.bfloat16()), net(x.bfloat16().float())) < 2e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast)), vggnet.freeze])
def test_copies_work(net, x, duplicate):
    fast = vggnet.freeze(net)
    assert torch.equal(duplicate(fast)(x), fast(x))


def objective(net, x):
    maps = net.activations(x, ["fc8", "conv2_1", "relu1_1"])
    return maps["fc8"].square().sum() + maps["conv2_1"].abs().mean()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_whole_with_its_gradient(net, x, backend):
    fast = vggnet.freeze(net)
    torch.compiler.reset()
    compiled = torch.compile(objective, backend=backend, fullgraph=True)
    for pictures in (x, 1 - x, x[:, :, :40, :37]) if backend == "aot_eager" else (x,):
        ours, exact = pictures.clone().requires_grad_(), pictures.clone().requires_grad_()
        values = compiled(fast, ours), objective(net, exact)
        sum(values).backward()
        assert relative_error(*values) < 2e-5
        assert relative_error(ours.grad, exact.grad) < 2e-2


def test_the_backward_pass_outlives_the_module_keeps_no_activations_and_can_be_repeated():
    net, x, saved = vggnet.load(head=False), rescaled(CAT, 96)[None].requires_grad_(), []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        maps = vggnet.freeze(net)(x)
    gc.collect()
    given = torch.ones_like(maps)
    first, second = (torch.autograd.grad(maps, x, given, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert (given == 1).all()
    assert relative_error(first, torch.autograd.grad(net(x), x, given)[0]) < 2e-2
    assert sum(tensor.numel() for tensor in saved) < 64 * x[0, 0].numel() / 3  # a third of one of the first maps


def test_other_derivatives_are_right_or_refused(net, x):
    fast, tangent = vggnet.freeze(net), torch.randn_like(x)
    assert relative_error(*(torch.func.grad(partial(objective, one))(x) for one in (fast, net))) < 1e-5
    with forward_ad.dual_level():
        duals = [forward_ad.unpack_dual(one(forward_ad.make_dual(x, tangent))).tangent for one in (fast, net)]
    assert relative_error(*duals) < 1e-5
    assert relative_error(torch.export.export(vggnet.freeze(net), (x,)).module()(1 - x), net(1 - x)) < 1e-6
    (gradient,) = torch.autograd.grad(objective(fast, x.requires_grad_()), x, create_graph=True)
    with pytest.raises(vggnet.VGGError, match="second derivative"):
        gradient.square().sum().backward()


def test_train_mode_is_refused_where_it_matters(net, x):
    with pytest.raises(vggnet.VGGError, match=r"bn1_1 is in train mode.*eval"):
        vggnet.freeze(net.train())
    with pytest.raises(vggnet.VGGError, match="drop6"):
        vggnet.freeze(random_net(width=0.1).train())
    trunk = random_net(width=0.1, head=False).train()
    assert relative_error(vggnet.freeze(trunk)(x), trunk(x)) < 2e-5


def test_it_keeps_the_protocol():
    net = random_net(width=0.1, size=32)
    net.protocol = Protocol("dense", (40,), mirror=True)
    assert vggnet.freeze(net).protocol == vggnet.freeze(net).to_model().protocol == net.protocol


def test_the_module_uploads_nothing_in_a_call(monkeypatch):
    """On a GPU, making a tensor from a list waits for all the work that is queued."""
    net, x = random_net(Architecture("two", (Conv("conv", channels=4), L2Pool("pool")))), torch.rand(1, 3, 8, 8)
    expected = net(x)
    monkeypatch.delattr(torch, "tensor")
    assert torch.equal(net(x), expected)


def test_hooks_are_refused(net):
    net.relu2_1.register_forward_hook(print)
    with pytest.raises(vggnet.VGGError, match="relu2_1 has a hook"):
        vggnet.freeze(net)
    net.relu1_1.forward = torch.tanh
    with pytest.raises(vggnet.VGGError, match="relu1_1 has a hook or code"):
        vggnet.freeze(net)


def test_a_replaced_layer_is_followed_or_refused(net, x):
    net.fc8, net.pool1 = nn.Conv2d(net.fc8.in_channels, 4, 1), nn.MaxPool2d(3, 2, 1)
    assert relative_error(vggnet.freeze(net)(x), net(x)) < 2e-5
    for stranger in (nn.GELU(), nn.Conv2d(19, 19, (1, 3), padding=(0, 1)), nn.MaxPool2d((1, 2))):
        net.relu2_1 = stranger
        with pytest.raises(vggnet.VGGError, match="relu2_1"):
            vggnet.freeze(net)


def test_many_threads_call_at_once(net):
    fast = vggnet.freeze(net)
    inputs = [torch.rand(1 + i % 3, 3, 32 + 5 * (i % 9), 64) for i in range(90)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(fast, inputs), [fast(x) for x in inputs], strict=True))


class Scores(torch.utils.data.Dataset):
    def __init__(self, fast, inputs):
        self.fast, self.inputs = fast, inputs

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        torch.set_num_threads(2)
        return self.inputs[index], self.fast(self.inputs[index][None])[0]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_inside_and_beside_data_loader_workers(net, start):
    fast, inputs = vggnet.freeze(net), torch.rand(12, 3, 32, 32)
    expected = fast(inputs)
    loader = torch.utils.data.DataLoader(
        Scores(fast, inputs), 4, num_workers=2, multiprocessing_context=start, timeout=120
    )
    for (batch, inside), wanted in zip(loader, expected.split(4), strict=True):
        assert torch.equal(inside, wanted)
        assert torch.equal(fast(batch), wanted)


def test_a_thread_that_outlives_the_main_one(small_model):
    script = f"""
import threading, numpy, vggnet
classifier = vggnet.Classifier({str(small_model)!r})
def late():
    threading.main_thread().join()
    print(len(classifier(numpy.zeros((3, 9, 9, 3), "uint8"))))
threading.Thread(target=late).start()
"""
    assert python("-c", script).stdout == "3\n"
