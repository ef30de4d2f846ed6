"""`precision="fast"` against float64, and the head that is read where it lies."""

import json
import pickle
import re
import weakref

import numpy as np
import pytest
import torch
import torchvision
from guards import guarded
from hypothesis import example, given
from hypothesis import strategies as st
from sampling import examples
from support import CAT, in_float64, python, random_net, relative_error, rescaled

import vggnet
from vggnet.architecture import Architecture, BatchNorm, Conv, FullyConnected, MaxPool, ReLU
from vggnet.engine.cpu import engine as cpu_engine
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.engine.cpu.plan import conv as methods
from vggnet.engine.cpu.plan import forward, packing
from vggnet.engine.cpu.runtime.target import has_quick_integers
from vggnet.weights import Model

BFLOAT16_ERROR = 4e-3


@pytest.fixture(autouse=True, scope="module")
def all_in_16_bits():
    """Use integers even if this processor gains nothing by them, and treat any head as large."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(methods, "QUICK_INTEGERS", True)
        patch.setattr(packing, "MIN_LARGE_HEAD", 0)
        yield


def one_convolution(inputs, outputs, **settings):
    layers = Conv("first", channels=inputs), Conv("conv", channels=outputs, **settings), BatchNorm("norm")
    return random_net(Architecture("one", (*layers, MaxPool("pool"))))


def run_fast(net, x, name, after="first", threads=None):
    with guarded():
        return CpuEngine(net.to_model(), "fast").activations(x.numpy(), [name], after=after, threads=threads)[name]


@examples(40)
@given(
    channels=st.tuples(st.sampled_from([32, 64, 96, 160]), st.integers(32, 90)),
    size=st.tuples(st.integers(5, 75), st.integers(5, 75)),
    images=st.integers(1, 3),
    last=st.sampled_from(["conv", "pool"]),
    threads=st.integers(1, 7),
)
@example(channels=(96, 33), size=(15, 29), images=3, last="pool", threads=5)
@example(channels=(160, 90), size=(75, 70), images=2, last="conv", threads=6)
def test_integer_products_of_any_shape(channels, size, images, last, threads):
    net, x = one_convolution(*channels), torch.randn(images, channels[0], *size)
    exact = in_float64(net).activations(x.double(), last, after="first")[last]
    assert 2e-5 < relative_error(run_fast(net, x, last, threads=threads), exact) < BFLOAT16_ERROR


@pytest.mark.parametrize("pattern", ["equal", "one channel", "two channels", "tiny", "huge"])
def test_no_sum_of_integers_overflows_on_any_data(pattern):
    """Inputs parallel to the weights reach the Cauchy-Schwarz bound, and a lone channel reaches that of 16 bits."""
    net, channels = one_convolution(64, 32), torch.ones(64, 1, 1)
    channels[{"one channel": 1, "two channels": 2}.get(pattern, 64) :] = 0
    net.conv.weight.copy_(channels * torch.randn(32, 1, 3, 3))
    net.conv.bias.zero_()
    x = channels * torch.randn(2, 1, 14, 14) * {"tiny": 1e-12, "huge": 1e12}.get(pattern, 1)
    exact = in_float64(net).activations(x.double(), "conv", after="first")["conv"]
    assert relative_error(run_fast(net, x, "conv"), exact) < 1e-2  # equal channels round alike; an overflow gives 1


def test_zeros_give_the_bias():
    net = one_convolution(64, 32)
    found = run_fast(net, torch.zeros(1, 64, 9, 9), "conv")
    np.testing.assert_array_equal(found, net.conv.bias[None, :, None, None].expand(found.shape))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_nan_comes_out_and_no_image_affects_another(bad):
    net, x = random_net("vgg13", width=0.5, size=32, hidden=64, classes=7), torch.rand(3, 3, 64, 32)
    frozen = vggnet.freeze(net, precision="fast")
    alone = torch.cat([frozen(image[None]) for image in x])
    x[1, 0, 13, 13] = bad
    together = frozen(x)
    assert torch.equal(together[::2], alone[::2]) and together[1].isnan().all()


def test_a_nan_in_the_weights_comes_out():
    net = random_net("vgg13", width=0.5, size=32, hidden=64, classes=7)
    net.fc8.weight.view(torch.int32)[2] = 0x7FFFFFFF  # a GPU's NaN, which careless rounding turns into zero
    assert vggnet.freeze(net, precision="fast")(torch.rand(1, 3, 32, 32))[0].isnan().nonzero().tolist() == [[2]]
    net.conv2_1.weight[0, 0, 0, 0] = torch.nan
    assert vggnet.freeze(net, precision="fast")(torch.rand(1, 3, 32, 32)).isnan().all()


def test_threads_and_bands_change_no_bit(monkeypatch):
    net, x = random_net("vgg13", width=0.5), torch.rand(2, 3, 150, 131)
    whole = run_fast(net, x, "pool3", None, threads=1)
    monkeypatch.setattr(forward, "MIN_BANDED_MAP", 0)
    for threads in (2, 6):
        np.testing.assert_array_equal(run_fast(net, x, "pool3", None, threads), whole)


def test_the_pretrained_network_is_as_exact_as_in_bfloat16():
    net, x, names = vggnet.load("vgg16"), rescaled(CAT, 224)[None], ["relu5_3", "fc8"]
    with torch.no_grad():
        found, exact = vggnet.freeze(net, precision="fast").activations(x, names), net.activations(x, names)
    assert all(1e-4 < relative_error(found[name], exact[name]) < BFLOAT16_ERROR for name in names)


def test_a_gradient_is_that_of_float32():
    net, x = random_net("vgg13", width=0.5, size=32, hidden=64), torch.rand(1, 3, 32, 32, requires_grad=True)
    fast, exact = (torch.autograd.grad(vggnet.freeze(net, precision=name)(x).sum(), x) for name in ("fast", "float32"))
    assert torch.equal(*fast, *exact)


def test_a_foreign_module_and_its_pickle_keep_the_precision():
    features, x = torchvision.models.vgg11().features[:6].requires_grad_(False), torch.randn(1, 3, 32, 32)
    frozen = vggnet.freeze(features, precision="fast")
    assert 2e-5 < relative_error(frozen(x), features(x)) < BFLOAT16_ERROR
    assert torch.equal(pickle.loads(pickle.dumps(frozen))(x), frozen(x))


@pytest.mark.parametrize("name", ["classify", "locate", "distance"])
def test_the_commands_take_it(command, name, tmp_path):
    vggnet.images.read(CAT).rotate(5).save(tmp_path / "turned.png")
    arguments = name, CAT, *["turned.png"] * (name == "distance"), "--json"
    outputs = (command(*arguments, *option)[1] for option in ([], ["--precision", "fast"]))
    exact, fast = (float(re.search(r'"(?:probability|distance)": ([\d.]+)', output)[1]) for output in outputs)
    assert fast != exact and fast == pytest.approx(exact, abs=5e-3)
    status, _, error = command(*arguments, "--precision", "int8")
    assert status == 2 and "choose from float32, fast" in error


@examples(30)
@given(
    channels=st.tuples(st.integers(1, 300), st.integers(1, 150)),
    kernel=st.integers(1, 4),
    extra=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    odd_bytes=st.integers(0, 3),
    precision=st.sampled_from(["float32", "fast"]),
)
def test_any_head_gives_the_same_bits_before_and_after_it_is_packed(channels, kernel, extra, odd_bytes, precision):
    layers = Conv("first", channels=channels[0]), FullyConnected("fc", channels=channels[1], kernel=kernel), ReLU("out")
    net, x = random_net(Architecture("head", layers)), torch.randn(2, channels[0], *(kernel + more for more in extra))
    tensors = dict(net.to_model().tensors)
    content = bytes(odd_bytes) + tensors["fc.weight"].tobytes()  # as in a mapped file
    tensors["fc.weight"] = np.frombuffer(content, np.float32, offset=odd_bytes).reshape(net.fc.weight.shape)
    with guarded(), pytest.MonkeyPatch.context() as patch:
        engine, results = CpuEngine(Model(net.architecture, tensors, net.convention, ()), precision), []
        for cost in (1000, 0):
            patch.setattr(cpu_engine, "PACKING_COST", cost)
            results.append(engine.activations(x.relu().numpy(), ["fc"], after="first")["fc"])
    np.testing.assert_array_equal(*results)
    exact = in_float64(net).activations(x.relu().double(), "fc", after="first")["fc"]
    assert relative_error(results[0], exact) < (1e-2 if precision == "fast" else 2e-5)


def test_the_head_is_packed_only_once_the_work_repays_it_and_then_is_held_once():
    model = random_net(width=0.25, size=32, hidden=64).to_model().snapshot()
    plain, engine = weakref.ref(model.tensors.plain_block("fc7.weight", 0)), CpuEngine(model)
    for calls, is_unpacked in (2, True), (20, False):
        for _ in range(calls):
            engine.activations(np.ones((1, 3, 32, 32), np.float32), ["fc8"], threads=1)
        assert (plain() is not None) == is_unpacked


def test_integers_are_chosen_by_the_processor():
    zen3, skylake_x = {"avx2": True}, {"avx2": True, "avx512f": True}
    assert has_quick_integers(zen3) and has_quick_integers(skylake_x | {"avx512vnni": True})
    assert not has_quick_integers(skylake_x) and not has_quick_integers({})


CROSS_COMPILE = """
import json, sys
from llvmlite import binding
from vggnet.engine.cpu.runtime import compiler
from vggnet.engine.cpu.kernels.products import multiply_integers
from vggnet.engine.cpu.runtime.lowering import routine_module
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2], opt=3)
print(json.dumps(machine.emit_assembly(routine_module([multiply_integers], machine))))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "processor", "lanes", "instruction"),
    [
        ("x86_64-linux-gnu", "znver5", 16, "vpdpwssd"),
        ("x86_64-linux-gnu", "sapphirerapids", 16, "vpdpwssd"),
        ("x86_64-linux-gnu", "cascadelake", 16, "vpdpwssd"),
        ("x86_64-linux-gnu", "skylake-avx512", 16, "vpmaddwd"),
        ("x86_64-linux-gnu", "znver3", 8, "vpmaddwd"),
        ("aarch64-linux-gnu", "neoverse-n1", 4, "smull"),
    ],
)
def test_each_processor_gets_its_own_instruction_and_spills_nothing(triple, processor, lanes, instruction):
    run = python("-c", CROSS_COMPILE, triple, processor, VGGNET_LANES=lanes)
    assert run.returncode == 0, run.stderr
    assembly = json.loads(run.stdout)
    assert assembly.count(instruction) >= {16: 156, 8: 42, 4: 84}[lanes]  # one for each sum, in each count of rows
    assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)", assembly)
