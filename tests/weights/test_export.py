"""Exported models, run by ONNX Runtime and by torchvision."""

import json
from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
import torchvision
from chains import architectures
from hypothesis import given, settings
from support import MEAN, STD, random_net, relative_error
from torch import nn
from torchvision.transforms.functional import normalize

import vggnet
from vggnet import VGGError
from vggnet.architecture import AveragePool, BatchNorm, Conv, FullyConnected, GlobalMaxPool, GlobalPool, L2Pool, build
from vggnet.images.protocols import Protocol
from vggnet.weights import Convention, Task, conventions

NARROW = {"width": 1 / 16, "classes": 5}


def with_head(*head, size=224):
    trunk = build("vgg11", width=1 / 16, size=size, head=False)
    return trunk.with_layers((*trunk.layers, *head))


def with_changed(*names, **settings):
    architecture = build("vgg11", size=64, **NARROW)
    return architecture.with_layers(
        replace(one, **settings) if one.name in names else one for one in architecture.layers
    )


def with_own_convention(architecture):
    net, channels = random_net(architecture), architecture.in_channels
    net.convention = Convention((0.3, 0.5, 0.7, 0.4)[:channels], (0.1, 0.2, 0.3, 0.4)[:channels])
    return net


def with_other_pools():
    architecture = build("vgg11", **NARROW)
    pools = {"pool1": AveragePool("pool1", round_up=True), "pool2": L2Pool("pool2")}
    return architecture.with_layers(pools.get(layer.name, layer) for layer in architecture.layers)


@pytest.mark.parametrize(
    ("architecture", "variation"),
    [
        ("vgg11_lrn_bn", NARROW),
        ("vgg16_oxford", NARROW | {"regression": "per-class"}),
        ("vgg11", {"width": 1 / 16, "head": False}),
        ("repvgg_b1g4", NARROW | {"blocks": [1, 2, 2, 2, 1]}),
        (with_other_pools(), {}),
    ],
)
def test_onnx_runtime_gives_the_same_at_any_size(tmp_path, architecture, variation):
    net = random_net(architecture, **variation)
    net.convention = Convention((0.3, 0.5, 0.7), (0.1, 0.2, 0.3))
    vggnet.export(net, tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    for shape in [(1, 3, 224, 224), (2, 3, 256, 256), (3, 3, 233, 301)]:
        x = torch.rand(shape)
        found, *rest = session.run(None, {"image": x.numpy()})
        assert relative_error(found, net(x)) < 1e-5
        assert not net.architecture.head or relative_error(rest[0], net.score_map(x)) < 1e-5


@settings(max_examples=80)
@given(architectures())
def test_onnx_runtime_gives_the_same_for_any_chain(tmp_path_factory, architecture):
    net, path = with_own_convention(architecture), tmp_path_factory.mktemp("chain") / "net.onnx"
    vggnet.export(net, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for taller, wider in [(0, 0), (1, 5)]:
        x = torch.rand(2, architecture.in_channels, architecture.size + taller, architecture.size + wider)
        found, *rest = session.run(None, {"image": x.numpy()})
        assert relative_error(found, net(x)) < 1e-5
        assert not architecture.head or relative_error(rest[0], net.score_map(x)) < 1e-5


@given(architectures())
def test_our_own_file_keeps_any_chain(tmp_path_factory, architecture):
    net, path = with_own_convention(architecture), tmp_path_factory.mktemp("chain") / "net.safetensors"
    vggnet.export(net, path)
    back, x = vggnet.load(path), torch.rand(2, *architecture.input_shape)
    assert (back.architecture, back.convention) == (net.to_model().architecture, net.convention)
    assert torch.equal(back(x), net(x))


def test_onnx_states_the_pixel_range(tmp_path):
    net = random_net(**NARROW)
    net.protocol = Protocol("center", (256,), mirror=False, pixel_range=(0, 4095))
    vggnet.export(net, tmp_path / "net.onnx")
    recorded = {entry.key: entry.value for entry in onnx.load(tmp_path / "net.onnx").metadata_props}
    assert json.loads(recorded["pixel_range"]) == [0, 4095]


def in_torchvision(path, batch_norm=False, classes=5):
    """Its VGG-11, with the widths that the file has."""
    state = torch.load(path, weights_only=True)
    widths = [width if width == "M" else width // 16 for width in torchvision.models.vgg.cfgs["A"]]
    with torch.device("meta"):
        net = torchvision.models.VGG(torchvision.models.vgg.make_layers(widths, batch_norm), init_weights=False)
    for index, shape in {0: (32 * 49, 256), 3: (256, 256), 6: (256, classes)}.items():
        net.classifier[index] = nn.Linear(*shape)
    net.load_state_dict(state, assign=True)
    return net.eval()


@pytest.mark.parametrize(
    ("architecture", "variation"),
    [
        ("vgg11_bn", NARROW),
        ("vgg11", NARROW | {"regression": "single-class"}),
        ("vgg11", NARROW | {"size": 32}),
        ("vgg11", NARROW | {"size": 100}),
        (with_head(FullyConnected("fc8", channels=5)), {}),
        (with_head(FullyConnected("fc8", channels=5), size=128), {}),
        (with_head(FullyConnected("fc8", channels=5, kernel=7)), {}),
        (with_head(GlobalPool("all"), *build("vgg11", size=32, **NARROW).head[3:], size=448), {}),
        (with_changed("conv1_1", "conv3_2", "fc6", "fc8", bias=False), {}),
    ],
)
def test_torchvision_gives_the_same_scores(tmp_path, architecture, variation):
    net = random_net(architecture, **variation)
    net.convention = Convention(MEAN, (0.5, 0.1, 1))
    vggnet.export(net, tmp_path / "net.pth")
    x = torch.rand(2, 3, net.architecture.size, net.architecture.size)
    theirs = in_torchvision(tmp_path / "net.pth", architecture == "vgg11_bn")
    assert relative_error(theirs(normalize(x, MEAN, STD)), net(x)) < 1e-5


@pytest.mark.parametrize(("task", "hint"), [("multi-label", "sigmoid"), ("regress", "numbers")])
def test_a_model_of_one_output_goes_to_torchvision_and_to_our_own_file(command, tmp_path, task, hint):
    net, x = random_net(with_head(FullyConnected("fc8", channels=1))), torch.rand(4, 3, 224, 224)
    net.task = Task(task)
    vggnet.export(net, tmp_path / "net.safetensors")
    assert vggnet.load(tmp_path / "net.safetensors").task == net.task
    assert hint in command("export", "net.safetensors", "--out", "net.pth")[1]
    assert relative_error(in_torchvision(tmp_path / "net.pth", classes=1)(normalize(x, MEAN, STD)), net(x)) < 1e-5


def test_caffes_mean_changes_only_the_edges_and_another_is_refused(tmp_path):
    net, x, path = random_net(**NARROW), torch.rand(1, 3, 224, 224), tmp_path / "net.pth"
    net.convention = conventions.CAFFE.convention
    vggnet.export(net, path)
    found, expected = (
        in_torchvision(path).features[0](normalize(x, MEAN, STD)),
        net.activations(x, "conv1_1")["conv1_1"],
    )
    assert relative_error(found[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1]) < 1e-5
    assert relative_error(found, expected) < 1e-3
    net.convention = replace(net.convention, mean=(0.3, 0.4, 0.5))
    with pytest.raises(VGGError, match=r"another mean.*--keep-normalisation"):
        vggnet.export(net, path, overwrite=True)
    kept = vggnet.export(net, path, keep_normalisation=True, overwrite=True).convention
    assert relative_error(in_torchvision(path)(normalize(x, kept.mean, kept.std)), net(x)) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "variation", "layer"),
    [("C", {}, "conv3_3"), ("A-LRN", {}, "lrn1"), ("repvgg_a0", {}, "conv1_1"), ("A", {"size": 256}, "fc6")],
)
def test_what_torchvision_lacks_is_named(tmp_path, architecture, variation, layer):
    with pytest.raises(VGGError, match=f"no layer like {layer} .*onnx"):
        vggnet.export(random_net(architecture, **NARROW | variation), tmp_path / "net.pth")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        (with_changed("conv1_1", padding_mode="reflect"), "no layer like conv1_1"),
        (with_changed("conv2_1", extra_padding=1), "no layer like conv2_1"),
        (with_changed("fc7", extra_padding=1), "no layer like fc7"),
        (with_head(Conv("wide", channels=4, dilation=2)), "no layer like wide"),
        (with_head(FullyConnected("fc8", channels=5, kernel=4, dilation=2)), "no layer like fc8"),
        (with_head(GlobalMaxPool("top"), FullyConnected("fc8", channels=5)), "no layer like top"),
        (with_head(AveragePool("mean", kernel=7), FullyConnected("fc8", channels=5)), "no layer like mean"),
        (with_head(GlobalPool("all"), BatchNorm("norm"), FullyConnected("fc8", channels=5)), "no layer like norm"),
        (with_head().with_layers([FullyConnected("fc8", channels=5)]), "no layer like fc8"),
        (replace(with_head(), in_channels=1), "takes 3 channels, and conv1_1 takes 1"),
    ],
)
def test_what_torchvision_lacks_of_vggs_descendants_is_named(tmp_path, architecture, cause):
    with pytest.raises(VGGError, match=f"{cause}.*onnx"):
        vggnet.export(random_net(architecture), tmp_path / "net.pth")
    assert not any(tmp_path.iterdir())


def test_the_command(command, small_model, tmp_path):
    assert command("export", small_model, "--out", tmp_path / "a.onnx")[0] == 0
    recorded = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(recorded["labels"])[:2] == ["ant", "bee"]
    for out, cause in (("a.onnx", "--overwrite"), ("a.h5", "must end in .onnx")):
        status, _, stderr = command("export", small_model, "--out", tmp_path / out)
        assert (status, stderr.count("\n")) == (2, 1) and cause in stderr
    with pytest.raises(VGGError, match="exists"):
        vggnet.export(small_model, tmp_path / "a.onnx")


@pytest.mark.parametrize("name", ["a.onnx", "a.pth", "a.safetensors"])
def test_a_full_disk_keeps_the_old_file(small_model, tmp_path, name):
    resource = pytest.importorskip("resource")
    (tmp_path / name).write_bytes(b"old")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))
    try:
        with pytest.raises(VGGError, match=f"cannot write .*{name}: File too large"):
            vggnet.export(small_model, tmp_path / name, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_there_and_back(command, small_model, tmp_path):
    vggnet.export(small_model, tmp_path / "theirs.pth")
    status, _, stderr = command("export", "theirs.pth", "--convention", "torchvision", "--out", "ours.safetensors")
    assert status == 0, stderr
    back, original = vggnet.load(tmp_path / "ours.safetensors"), vggnet.load(small_model)
    assert back.architecture == original.architecture
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)
