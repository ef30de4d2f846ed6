"""The device back end, with and without Triton's kernels, against the reference module in float64."""

import copy
import json
import pickle
from contextlib import nullcontext
from functools import partial
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from chains import architectures
from gpu import DEVICE, gpu_kernels, refusing_syncs, torch_steps
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import CAT, ROOT, in_float64, python, random_net, relative_error, write_noise
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vggnet
from vggnet.architecture import LRN, Architecture, AveragePool, BatchNorm, Conv, Dropout, FullyConnected, MaxPool, ReLU
from vggnet.architecture.geometry import smallest_input
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.engine.plan import check_supported
from vggnet.nn.ops import backends as backend_choice
from vggnet.tasks import ensemble

pytest.importorskip("triton")

HALF_TYPES = [torch.bfloat16, torch.float16]
UNIT_RANGE = {"value_range": (0, 1)}


@pytest.fixture(params=[torch_steps, gpu_kernels], ids=["torch", "triton"])
def backend(request):
    """A context in which one or the other runs."""
    return request.param


def example_counts(quick, full):
    """Run a test on a few examples by default, and on many in the slow run."""
    return pytest.mark.parametrize("examples", [quick, pytest.param(full, marks=pytest.mark.slow)])


def maps_and_gradient(net, x, names, grad_outputs, after=None):
    x = x.detach().requires_grad_()
    maps = net.activations(x, names, after=after)
    (gradient,) = torch.autograd.grad(list(maps.values()), x, [grad_outputs[name].to(maps[name]) for name in maps])
    return [tensor.cpu() for tensor in (*maps.values(), gradient)]


def assert_agrees(net, x, names, backend, after=None, tolerance=1e-5):
    grad_outputs = {
        name: torch.randint_like(maps, -2, 3) for name, maps in net.activations(x.float(), names, after=after).items()
    }
    exact = maps_and_gradient(in_float64(net), x.double(), names, grad_outputs, after)
    with backend():
        frozen = vggnet.freeze(net)
        actual = maps_and_gradient(frozen, x.to(DEVICE), names, grad_outputs, after)
        without_grad = frozen.activations(x.to(DEVICE), names, after=after).values()
    for ours, expected in zip([*actual, *without_grad], [*exact, *exact[:-1]], strict=True):
        assert relative_error(ours.cpu(), expected) <= tolerance


@example_counts(quick=15, full=30)
def test_every_config_is_exact_on_whole_numbers(examples):
    """Sums that are small and whole need no rounding, and tie often. So ReLUs and winners must be PyTorch's own."""

    @settings(max_examples=examples)
    @given(
        in_channels=st.sampled_from([1, 5, 64, 70, 130]),
        conv=st.builds(
            partial(Conv, "conv"),
            channels=st.sampled_from([1, 3, 16, 40, 64, 100, 140]),
            kernel=st.sampled_from([3, 3, 1, 2]),
            stride=st.sampled_from([1, 1, 2]),
            padding=st.integers(0, 2),
        ),
        size=st.tuples(st.integers(5, 13), st.integers(5, 13)),
        last=st.sampled_from(["conv", "relu", "pool"]),
        round_up=st.booleans(),
        dtype=st.sampled_from(HALF_TYPES),
        candidate=st.integers(0, 5),
    )
    def check(in_channels, conv, size, last, round_up, dtype, candidate):
        layers = Conv("first", channels=in_channels), conv, ReLU("relu"), MaxPool("pool", round_up=round_up)
        net = random_net(Architecture("one", layers))
        for tensor in net.conv.parameters():
            tensor.copy_(torch.randint_like(tensor, -1, 2))
        x = torch.randint(-1, 2, (2, in_channels, *size)).to(dtype)
        assert_agrees(net, x, [last], partial(gpu_kernels, candidate), "first", tolerance=0)
        assert_agrees(net, x, [last], torch_steps, "first", tolerance=0)

    check()


@st.composite
def any_layer(draw, name):
    window = {"kernel": draw(st.integers(1, 5)), "stride": draw(st.sampled_from([1, 1, 2]))}
    channels = draw(st.integers(1, 40))
    choices = [
        Conv(name, channels=channels),
        Conv(name, channels=channels, padding=draw(st.integers(0, 4)), **window),
        FullyConnected(name, channels=channels, kernel=window["kernel"]),
        MaxPool(name, round_up=draw(st.booleans())),
        MaxPool(name, **window),
        AveragePool(name),
        LRN(name, alpha=0.1),
        BatchNorm(name),
        ReLU(name),
        Dropout(name),
    ]
    return draw(st.sampled_from(choices))


@example_counts(quick=20, full=60)
def test_layers_in_any_order_with_any_of_them_named(examples, backend):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        layers = tuple(data.draw(any_layer(f"layer{i}")) for i in range(data.draw(st.integers(1, 5))))
        side = smallest_input(layers)
        net = random_net(Architecture("any", layers, side))
        names = data.draw(st.lists(st.sampled_from(net.architecture.names), min_size=1, unique=True))
        height, width = (side + data.draw(st.integers(0, 6)) for _ in range(2))
        dense, strided = torch.rand(2, 3, height, width), torch.rand(width, 6, height, 1).transpose(0, 3)[:, ::2]
        assert_agrees(net, data.draw(st.sampled_from([dense, strided])), names, backend)

    check()


@given(architectures(), st.integers(0, 3))
def test_every_setting_of_every_layer_on_pytorchs_operations(architecture, extra_width):
    try:
        check_supported(architecture.layers)
    except vggnet.VGGError:
        assume(False)
    assume(architecture.size <= 16)  # the widest global max-pool that has a gradient, with the extra width
    x = torch.rand(2, architecture.in_channels, architecture.size, min(16, architecture.size + extra_width))
    assert_agrees(random_net(architecture), x, architecture.names[-1:], torch_steps, tolerance=1e-4)


def test_only_signs_and_winners_are_kept():
    frozen, x = vggnet.freeze(random_net("vgg13", width=0.25)), torch.rand(1, 3, 32, 32, device=DEVICE)
    kept = []
    with torch_steps(), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        frozen.activations(x.requires_grad_(), "pool1")
    assert sum(tensor.nbytes for tensor in kept) == 2 * 16 * 32 * 32 / 8  # a bit for each sum of two convolutions


def test_any_output_can_be_changed_in_place(backend):
    net, x = random_net(width=0.05, size=32, classes=3), torch.rand(1, 3, 32, 32, device=DEVICE, requires_grad=True)
    with backend():
        outputs = vggnet.freeze(net).activations(x, ["conv1_1", "pool1", "fc6"])
        (gradient,) = torch.autograd.grad(sum(maps.relu_().sum() for maps in outputs.values()), x)
    expected = sum(maps.relu().sum() for maps in net.activations(x.cpu(), outputs).values())
    assert relative_error(gradient, torch.autograd.grad(expected, x)[0]) < 1e-4


def test_a_repvgg_with_groups(backend):
    net = vggnet.fuse(random_net("repvgg_b1g4", width=0.125, size=32, classes=5))
    assert_agrees(net, torch.rand(1, 3, 32, 32), [net.architecture.score_layer], backend, tolerance=1e-4)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("layer", "side"), [("relu3_3", 16), pytest.param("relu5_3", 32, marks=pytest.mark.slow)])
def test_half_precision_errs_at_most_twice_as_much_as_pytorch(layer, side, dtype, backend):
    net, x, names = random_net("vgg16", width=0.25, size=32), torch.rand(2, 3, side, side), [layer]
    grad_outputs = {name: torch.randn_like(maps) for name, maps in net.activations(x, names).items()}
    exact = maps_and_gradient(in_float64(net), x.double(), names, grad_outputs)
    with torch.autocast(DEVICE, dtype):
        theirs = maps_and_gradient(copy.deepcopy(net).to(DEVICE), x.to(DEVICE), names, grad_outputs)
        with backend():
            ours = maps_and_gradient(vggnet.freeze(net), x.to(DEVICE), names, grad_outputs)
    assert (ours[0].dtype, ours[1].dtype) == (dtype, torch.float32)
    for our_result, their_result, expected in zip(ours, theirs, exact, strict=True):
        assert 0 < relative_error(our_result, expected) < 2 * relative_error(their_result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_comes_out_and_stays_in_its_own_image(dtype, backend):
    net, x = random_net("vgg13", width=0.1), torch.rand(3, 3, 8, 8)
    x[1, 0, 2, 3] = torch.nan
    with backend():
        actual = vggnet.freeze(net).activations(x.to(DEVICE, dtype), "pool1")["pool1"]
    assert actual.cpu()[net.activations(x, "pool1")["pool1"].isnan()].isnan().all()
    assert actual[1].isnan().any() and actual[::2].isfinite().all()


def value_and_gradient(loss, x, y):
    x = x.detach().requires_grad_()
    value = loss(x, y)
    return value.cpu(), torch.autograd.grad(value.sum(), x)[0].cpu()


LOSSES = {
    "l1": partial(vggnet.PerceptualLoss, {"conv1_2": 1, "relu2_2": 3}),
    "l2 and gram": partial(vggnet.PerceptualLoss, ["relu2_1"], distance="l2", style={"relu1_1": 50, "relu2_1": 90}),
    "average pools": partial(vggnet.PerceptualLoss, ["relu2_2"], pooling="average"),
    "in tiles": partial(vggnet.PerceptualLoss, ["relu1_2"], distance="l2", memory=3e5),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name, backend):
    net = random_net("vgg13", width=0.1)
    height = 70 if name == "in tiles" else 13
    x, y = torch.rand(2, 3, height, 15), torch.rand(1, 3, height, 15)
    exact = value_and_gradient(LOSSES[name](model=net, **UNIT_RANGE), x.double(), y.double())
    with backend():
        loss = pickle.loads(pickle.dumps(LOSSES[name](model=net, **UNIT_RANGE)))
        x, y = x.to(DEVICE), y.to(DEVICE)
        for target in (y, loss.encode(y)):
            assert max(map(relative_error, value_and_gradient(loss, x, target), exact, strict=True)) < 1e-4
        with torch.autocast(DEVICE, torch.float16):
            value, gradient = map(relative_error, value_and_gradient(loss, x, y), exact, strict=True)
    assert 0 < value < 5e-3 and gradient < 0.1


@pytest.mark.parametrize("kind", [vggnet.LPIPS, vggnet.DISTS])
def test_the_metrics(kind, backend):
    loss, (x, y) = kind(**UNIT_RANGE), torch.rand(2, 1, 3, 17, 20)
    exact = value_and_gradient(loss, x.double(), y.double())
    with backend():
        value, gradient = map(relative_error, value_and_gradient(loss, x.to(DEVICE), y.to(DEVICE)), exact, strict=True)
        assert value < 1e-5 and gradient < 2e-3
        assert not any(map(torch.any, value_and_gradient(loss, x.to(DEVICE), x.to(DEVICE))))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_dists_in_half_precision_keeps_its_pixels_term_in_float32(dtype):
    loss, (x, y) = vggnet.DISTS(**UNIT_RANGE), torch.rand(2, 1, 3, 32, 32)
    exact = value_and_gradient(loss, x.double(), y.double())
    with torch_steps(), torch.autocast(DEVICE, dtype):
        value, gradient = map(relative_error, value_and_gradient(loss, x.to(DEVICE), y.to(DEVICE)), exact, strict=True)
    assert value < 0.02 and gradient < 0.3


def test_the_kernel_takes_a_mask_and_charbonniers_distance():
    net, (x, y), mask = random_net("vgg13", width=0.1), torch.rand(2, 2, 3, 13, 15), torch.rand(2, 1, 13, 15)
    loss = vggnet.PerceptualLoss(["conv1_1", "pool1"], distance="charbonnier", epsilon=0.1, model=net, **UNIT_RANGE)
    for weights in (mask, mask[:1]):
        exact = value_and_gradient(partial(loss, mask=weights), x.double(), y.double())
        with gpu_kernels():
            found = value_and_gradient(partial(loss, mask=weights.to(DEVICE)), x.to(DEVICE), y.to(DEVICE))
        assert max(map(relative_error, found, exact, strict=True)) < 1e-5


class BadManners(TorchDispatchMode):
    """Lists the operations that touch the host's memory or float64, also inside our operators."""

    def __init__(self):
        super().__init__()
        self.seen, self.faults = set(), []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "vggnet":
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **options or {})
        result = operator(*arguments, **options or {})
        self.seen.add(operator.overloadpacket.__name__)
        tensors = [leaf for leaf in tree_leaves((arguments, options, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu or tensor.dtype == torch.float64 for tensor in tensors):
            self.faults.append(operator)
        return result


@pytest.mark.parametrize("name", [*LOSSES, "lpips", "dists", "network"])
def test_a_second_call_has_no_upload_sync_or_float64(name, monkeypatch):
    """Without a GPU the meta device stands in. It has no values, so there a sync raises an error."""
    device = "meta" if DEVICE == "cpu" else DEVICE
    if device == "meta":  # which has no autocast
        monkeypatch.setattr(backend_choice, "ACCELERATORS", (device,))
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    net, (x, y) = random_net("vgg13", width=0.1, size=32), torch.rand(2, 2, 3, 70, 32, device=device)
    make = {"lpips": vggnet.LPIPS, "dists": vggnet.DISTS}.get(name) or partial(LOSSES.get(name, dict), model=net)
    loss, frozen = make(**UNIT_RANGE), vggnet.freeze(net)

    def step():
        if name == "network":
            return frozen(x.requires_grad_()).sum().backward()
        plain, masked = loss(x.requires_grad_(), y), loss(x, y, mask=y[:, :1])
        return (plain + masked + sum(loss.terms(x, y).values())).sum().backward()

    with BadManners() as first:
        step()
    with BadManners() as second, refusing_syncs():
        step()
    assert first.faults and not second.faults and {"conv2d", "convolution"} & second.seen


@pytest.mark.skipif(DEVICE == "cpu", reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("kind", [vggnet.LPIPS, vggnet.DISTS])
def test_a_user_can_capture_a_loss_in_a_graph(kind, backend):
    loss, (x, y, other), graph = kind(**UNIT_RANGE), torch.rand(3, 2, 3, 40, 40, device=DEVICE), torch.cuda.CUDAGraph()

    def step(x):
        value = loss(x := x.detach().requires_grad_(), y, mask=y[:, :1])
        return value.detach(), torch.autograd.grad(value.sum(), x)[0]

    with backend():
        expected = step(other)
        with torch.cuda.graph(graph):
            results = step(x)
    x.copy_(other)
    graph.replay()
    assert max(map(relative_error, results, expected, strict=True)) < 1e-4


def test_float16_is_left_to_autograd_on_a_card_without_bfloat16(monkeypatch):
    monkeypatch.setattr(backend_choice, "lacks_bfloat16", lambda device: True)
    loss = vggnet.PerceptualLoss("relu1_2", model=random_net("vgg13", width=0.1), **UNIT_RANGE)
    x, y = torch.rand(2, 1, 3, 8, 8, device=DEVICE)
    with torch_steps(), torch.autocast(DEVICE, torch.float16), BadManners() as manners:
        monkeypatch.setattr(loss.net, "backend", lambda *_: pytest.fail("a back end was used"))
        assert value_and_gradient(loss, x, y)[1].any()
    assert "convolution_backward" in manners.seen


def test_autograd_can_be_chosen_for_a_second_derivative(monkeypatch):
    loss = vggnet.PerceptualLoss("relu1_2", distance="l2", model=random_net("vgg13", width=0.1), **UNIT_RANGE)
    x, y = torch.rand(2, 1, 3, 8, 8, device=DEVICE)

    def curvature(x):
        (gradient,) = torch.autograd.grad(loss(x := x.clone().requires_grad_(), y.to(x)), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    with torch_steps() as patch:
        with pytest.raises(vggnet.VGGError, match="VGGNET_BACKEND=autograd"):
            curvature(x)
        patch.setenv("VGGNET_BACKEND", "autograd")
        assert relative_error(curvature(x), curvature(x.double())) < 1e-4
        patch.setenv("VGGNET_BACKEND", "cudnn")
        with pytest.raises(vggnet.VGGError, match="no VGGNET_BACKEND 'cudnn': choose from torch, autograd"):
            loss(x, y)


def test_a_tiny_gradient_survives_float16(backend):
    net, (x, y) = random_net("vgg13", width=0.1), torch.rand(2, 1, 3, 12, 12)
    loss = vggnet.PerceptualLoss({"relu2_1": 1e-9}, distance="l2", model=net, **UNIT_RANGE)
    exact = value_and_gradient(loss, x.double(), y.double())
    with backend(), torch.autocast(DEVICE, torch.float16):
        assert max(map(relative_error, value_and_gradient(loss, x.to(DEVICE), y.to(DEVICE)), exact, strict=True)) < 0.05


def test_under_torch_compile(backend):
    net, x = random_net("vgg13", width=0.1), torch.rand(2, 3, 9, 10, device=DEVICE, dtype=torch.bfloat16)
    with backend():
        frozen = vggnet.freeze(net)

        def loss(x, y):
            return frozen.activations(x, ["relu1_1", "pool1"])["pool1"].float().square().sum()

        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        assert all(map(torch.equal, value_and_gradient(compiled, x, x), value_and_gradient(loss, x, x), strict=True))
        torch.library.opcheck(
            torch.ops.vggnet.forward.default,
            (x, None, frozen._cache.key, x.dtype, "relu1_1 pool1", None, False),
            test_utils=["test_schema", "test_faketensor"],
        )
        assert frozen.activations(x[:0], "pool1")["pool1"].shape[0] == 0


@pytest.mark.skipif(DEVICE == "cpu", reason="CUDA graphs need a GPU")
def test_replays_of_a_graph_keep_their_own_results():
    net, batches = random_net(width=0.05, size=32, classes=3), torch.rand(5, 1, 3, 32, 32)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    with gpu_kernels() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
        frozen = vggnet.freeze(net)
        with torch.inference_mode():
            scores = [frozen(x.to(DEVICE)) for x in batches[:-1]]
        scores.append(frozen(batches[-1].to(DEVICE)))
    assert len(replays) == 3 and len(set(replays)) == 1
    assert relative_error(torch.cat(scores).cpu(), net(batches[:, 0])) < 1e-4


def test_calls_in_and_out_of_inference_mode_share_a_back_end(backend):
    net, (x, y) = random_net(width=0.05, size=32, classes=3), torch.rand(2, 1, 3, 32, 32)
    with backend():
        frozen = vggnet.freeze(net)
        with torch.inference_mode():
            first = frozen(x.to(DEVICE))
        second = frozen(y.to(DEVICE))
    assert relative_error(torch.cat([first, second]).cpu(), net(torch.cat([x, y]))) < 1e-4


def test_the_fastest_candidate_that_fits_the_card_is_found_once(monkeypatch):
    from triton import OutOfResources

    from vggnet.engine.device.triton import autotune

    def too_large():
        raise OutOfResources(300_000, 200_000, "shared memory")

    timed, job = [], object()
    candidates = [lambda: 3, too_large, lambda: 1, lambda: 2]  # each returns its own time
    do_bench = create_autospec(autotune.do_bench, side_effect=lambda call, **_: timed.append(call) or call())
    monkeypatch.setattr(autotune, "do_bench", do_bench)
    assert [autotune.fastest(candidates, job, size)() for size in (600, 2000)] == [1, 1]
    assert timed == candidates
    with torch.backends.cudnn.flags(deterministic=True):
        assert autotune.fastest(candidates, job, 600)() == 3


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100(tmp_path):
    run = python(ROOT / "tests/support/gpu.py", TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    names = {kernel["name"] for kernel in kernels}
    assert names == {"conv2d", "conv2d_rgb", "epilogue_forward", "epilogue_backward", "distance"}
    for kernel in kernels:
        assert kernel["machine_code"] and kernel["shared"] <= 227 * 1024
        if kernel["name"] == "conv2d":
            assert kernel["instructions"] == ["wgmma.mma_async", "cp.async"]


def test_the_kernels_run_only_when_asked_for():
    from vggnet.engine.device.triton.steps import FusedStage

    frozen, x = vggnet.freeze(random_net(width=0.05, size=32)), torch.rand(1, 3, 4, 4, device=DEVICE)
    with gpu_kernels() as patch:
        run = create_autospec(FusedStage.forward, side_effect=FusedStage.forward)
        patch.setattr(FusedStage, "forward", run)
        frozen.activations(x, "relu1_1")
        assert run.call_count == 1
        patch.delenv("VGGNET_GPU_KERNELS")
        frozen.activations(x, "relu1_1")
        assert run.call_count == 1


def treat_cpu_as_gpu(monkeypatch):
    """Send tasks down a GPU's default path on any device: the device back end, and never the CPU engine."""
    monkeypatch.setattr(ensemble, "is_cpu", lambda device: False)
    monkeypatch.setenv("VGGNET_BACKEND", "torch")
    monkeypatch.setattr(CpuEngine, "__init__", lambda *_: pytest.fail("the CPU engine was used"))


def test_the_tasks_give_the_same_on_a_device(small_model, tmp_path, monkeypatch):
    files = [CAT, tmp_path / "absent.png", *(write_noise(tmp_path / f"{seed}.png", seed) for seed in range(4))]
    monkeypatch.setattr(ensemble, "MAX_BATCH_IMAGES", 2)

    def results(**device):
        locator = vggnet.Locator(small_model, **device)
        by_image = [result for _, result in locator.each(files, top=2)]
        assert isinstance(by_image.pop(1), vggnet.PictureError)
        boxes = [[(located.probability, *located.box) for located in result] for result in by_image]
        descriptors = vggnet.embed(files, small_model, skip_unreadable=True, **device).descriptors
        return np.array(boxes), locator.heat(CAT, [0, 4]), descriptors

    expected = results()
    treat_cpu_as_gpu(monkeypatch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert max(map(relative_error, results(device=DEVICE), expected, strict=True)) < 1e-2


def test_a_copy_of_a_task_stays_on_its_device(small_model, monkeypatch):
    treat_cpu_as_gpu(monkeypatch)
    classifier = vggnet.Classifier(small_model, device=DEVICE)
    for duplicate in (copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier))):
        assert duplicate.members[0].backend.device.type == DEVICE
        assert duplicate(CAT)[0].label == classifier(CAT)[0].label


@pytest.mark.parametrize(
    "arguments",
    [
        ["classify", CAT],
        ["distance", CAT, CAT],
        ["stylize", CAT, CAT, "--out", "never.png"],
        ["describe", "--effective", CAT],
    ],
)
def test_a_missing_device_is_named(command, arguments):
    status, _, error = command(*arguments, "--device", "cuda:99")
    assert (status, error.count("\n")) == (2, 1)
    assert "no device 'cuda:99' here: choose from cpu" in error
