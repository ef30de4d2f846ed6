"""State dicts under other keys than torchvision's, against modules that are built as their users' are."""

import json
from collections import OrderedDict

import pytest
import torch
from other_tools import NARROW, X, caffe_pixels, check, refused
from safetensors.torch import save_file
from support import MEAN, STD, relative_error, roughen
from torch import nn
from torch.nn import functional
from torchvision.models.vgg import cfgs, make_layers
from torchvision.transforms.functional import normalize

import vggnet
from vggnet import VGGError

ODD = X[..., :75, :67]
"""Its sides show how each pool rounds."""
NARROW_19 = [[4] * 2, [6] * 2, [8] * 4, [8] * 4, [8] * 4]


@pytest.fixture
def saved(tmp_path):
    def save(state, name="weights.pth"):
        (torch.save if name.endswith(".pth") else save_file)(state, tmp_path / name)
        return tmp_path / name

    return save


def chain(*modules, **named):
    """With weights that carry the input through any depth."""
    net = nn.Sequential(OrderedDict(named)) if named else nn.Sequential(*modules)
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
    return roughen(net)


def matches(path, expected, x, **options):
    net = vggnet.load(path, **options)
    assert relative_error(net(x), expected) < 1e-5
    assert relative_error(vggnet.freeze(net)(x), expected) < 1e-4
    return net


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_names_and_bystanders_do_not_matter(saved, theirs, name):
    linears = theirs.classifier[::3]
    model = nn.ModuleDict({"encoder": theirs.features, "fc1": linears[0], "fc2": linears[1], "out": linears[2]})
    lightning = nn.ModuleDict({"net": model, "criterion": nn.CrossEntropyLoss(torch.ones(7))})
    lightning["perceptual_loss"] = nn.Sequential(nn.Conv2d(3, 4, 3))
    check(saved(lightning.state_dict(), name), theirs(normalize(X, MEAN, STD)), convention="torchvision")
    lightning["act"] = nn.PReLU(7)
    refused(saved(lightning.state_dict(), name), "no place in a VGG.*act.weight")


def test_a_second_head_that_may_be_unused_is_refused(saved, theirs):
    model = nn.ModuleDict({"vgg": theirs, "fc": nn.Linear(7, 2)})
    refused(saved(model.state_dict()), r"several modules .*\(vgg.classifier, fc\).*architecture file")


def test_the_papers_widths_tell_where_the_pools_are(saved):
    features = chain(*make_layers(cfgs["A"], batch_norm=True))
    ends = [index + 1 for index, module in enumerate(features) if isinstance(module, nn.MaxPool2d)]
    blocks = {f"block{end}": nn.Sequential(*features[start:end]) for start, end in zip([0, *ends], ends, strict=False)}
    net = chain(**blocks, flatten=nn.Flatten(), fc=nn.Linear(512, 3))
    matches(saved(net.state_dict()), net(X[..., :32, :32]), X[..., :32, :32], convention="x/255")


def test_gatyss_trunk(saved):
    convs, inputs, x = nn.ModuleDict(), 3, caffe_pixels(ODD)
    for block, widths in enumerate(NARROW_19, 1):
        for position, width in enumerate(widths, 1):
            convs[f"conv{block}_{position}"] = conv = chain(nn.Conv2d(inputs, width, 3, padding=1))[0]
            inputs, x = width, conv(x).relu()
        x = functional.max_pool2d(x, 2)
    check(saved(convs.state_dict()), x, ODD, convention="caffe")
    del convs["conv3_2"]
    refused(saved(convs.state_dict()), "missing before conv3_3")


@pytest.mark.parametrize("length", [4, 11, 31, 53])
def test_the_normalised_encoders(saved, length):
    modules, inputs = [nn.Conv2d(3, 3, 1)], 3
    for widths in NARROW_19:
        for width in widths:
            modules += [nn.ReflectionPad2d(1), nn.Conv2d(inputs, width, 3), nn.ReLU()]
            inputs = width
        modules.append(nn.MaxPool2d(2, ceil_mode=True))
    encoder = chain(*modules[:length])
    refused(saved(encoder.state_dict()), "--convention")
    matches(saved(encoder.state_dict()), encoder(ODD * 2 - 1), ODD, convention="x/127.5-1")
    encoder[0].weight[..., 0, 0] = 255 * torch.eye(3).flip(0)
    encoder[0].bias[:] = -torch.tensor([103.939, 116.779, 123.68])
    net = matches(saved(encoder.state_dict()), encoder(ODD), ODD)
    assert net.architecture.names[-1] == {4: "relu1_1", 11: "relu2_1", 31: "relu4_1", 53: "relu5_4"}[length]
    refused(saved(encoder.state_dict()), "records its own input", convention="caffe")


def test_ssds_base_network(saved):
    base = make_layers(NARROW)
    base[16].ceil_mode, base[30] = True, nn.MaxPool2d(3, 1, 1)
    base = chain(*base, nn.Conv2d(16, 20, 3, padding=6, dilation=6), nn.ReLU(), nn.Conv2d(20, 20, 1), nn.ReLU())
    x = X[..., :151, :139]
    net = matches(saved(base.state_dict()), base(x * 255 - torch.tensor([123, 117, 104])[:, None, None]), x)
    assert net.architecture.size == 300


def test_network_slimmings_pruned_classifier(saved):
    feature = make_layers([5, "M", 7, "M", 3, 9, "M", 6, 4, "M", 11, 8], batch_norm=True)
    for conv in (module for module in feature if isinstance(module, nn.Conv2d)):
        conv.bias = None
    net = chain(feature=feature, pool=nn.AvgPool2d(2), flatten=nn.Flatten(), classifier=nn.Linear(8, 10))
    x = X[..., :32, :32]
    ours = matches(saved({"cfg": [5, "M"], "state_dict": net.state_dict()}), net(x), x, convention="x/255")
    assert ours.architecture.size == 32
    renamed = {key.replace("feature", "features"): tensor for key, tensor in net.state_dict().items()}
    refused(saved(renamed), "how the map is pooled before classifier.*architecture file")


@pytest.mark.parametrize("padding", [0, 1])
def test_a_small_network_is_read_if_its_size_confirms_the_layout(saved, command, padding):
    blocks = [(nn.Conv2d(inputs, 4, 3, padding=padding), nn.ReLU(), nn.MaxPool2d(2)) for inputs in (1, 4)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * (5 + 2 * padding) ** 2, 10))
    net, x = chain(features=nn.Sequential(*blocks[0], *blocks[1]), classifier=head), X[:, :1, :28, :28]
    path = saved(net.state_dict())
    refused(path, "add the training size.*or give its layers", convention="0.5/0.5")
    if padding:
        matches(path, net(2 * x - 1), x, convention="0.5/0.5@28")
        assert "28x28" in command("describe", path, "--convention", "0.5/0.5@28")[1]
    else:
        refused(path, "does not fit images of 28 pixels.*padded", convention="0.5/0.5@28")


class Tutorial(nn.Module):
    """Its layers are defined in another order than they run, and two pairs of them have the same shapes."""

    def __init__(self):
        super().__init__()
        self.out, self.hidden = nn.Linear(6, 3), nn.Linear(4 * 3 * 3, 6, bias=False)
        self.start, self.middle, self.end = nn.Conv2d(3, 4, 5), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, stride=2)
        self.bn2, self.bn1, self.norm = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm1d(6)

    def forward(self, x):
        x = functional.avg_pool2d(self.bn1(self.start(x)).relu(), 2)
        x = self.end(self.bn2(self.middle(x).relu()))
        return self.out(self.norm(self.hidden(x.flatten(1))).relu())


TUTORIAL = [
    {"kind": "conv", "channels": 4, "kernel": 5, "padding": 0},
    *({"kind": kind} for kind in ("batch_norm", "relu", "average_pool")),
    {"kind": "conv", "channels": 4, "padding": 0},
    *({"kind": kind} for kind in ("relu", "batch_norm")),
    {"kind": "conv", "channels": 4, "padding": 0, "stride": 2},
    {"kind": "fc", "channels": 6, "bias": False},
    *({"kind": kind} for kind in ("batch_norm", "relu")),
    {"kind": "fc", "channels": 3},
]
SMALL = X[..., :22, :22]


@pytest.fixture
def described(tmp_path):
    def describe(layers=TUTORIAL):
        (tmp_path / "tutorial.json").write_text(json.dumps({"size": 22, "layers": layers}))
        return tmp_path / "tutorial.json"

    return describe


def test_an_architecture_takes_tensors_by_shape_and_order(saved, described):
    net = roughen(Tutorial())
    path = saved(net.state_dict())
    refused(path, r"convolutions \(start, middle, end\) are in no known layout.*architecture file")
    refused(path, "--convention", architecture=described())
    matches(path, net(SMALL), SMALL, architecture=described(), convention="x/255")
    matches(path, net(SMALL.flip(1)), SMALL, architecture=described(), convention="bgr:x/255")


def test_without_an_order_the_architecture_needs_the_files_names(saved, described):
    net = roughen(Tutorial())
    path = saved(net.state_dict(), "weights.safetensors")
    refused(path, "which of end, middle comes first", architecture=described(), convention="x/255")
    names = {0: "start", 1: "bn1", 4: "middle", 6: "bn2", 7: "end", 8: "hidden", 9: "norm", 11: "out"}
    named = [layer | {"name": names.get(index, f"layer{index}")} for index, layer in enumerate(TUTORIAL)]
    matches(path, net(SMALL), SMALL, architecture=described(named), convention="x/255")


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (TUTORIAL[:-3], r"no place in tutorial: 2 \(out, norm\)"),
        ([*TUTORIAL[:3], *TUTORIAL[4:]], r"needs a weight of shape \(6, 4, 7, 7\).*hidden \(6, 36\)"),
        ([*TUTORIAL[:8], {"kind": "fc", "channels": 6}, *TUTORIAL[9:]], 'hidden has no bias.*"bias": false'),
    ],
)
def test_an_architecture_that_does_not_fit_is_refused(saved, described, layers, cause):
    refused(saved(Tutorial().state_dict()), cause, architecture=described(layers), convention="x/255")


def test_only_a_state_dict_takes_an_architecture(small_model, described):
    for source in (small_model, "vgg16"):
        with pytest.raises(VGGError, match="only for a PyTorch state dict"):
            vggnet.load(source, architecture=described())


def test_the_command_converts_a_file_with_its_architecture_and_labels(saved, described, command, tmp_path):
    net = roughen(Tutorial())
    path, names = saved(net.state_dict()), tmp_path / "names.txt"
    options = "--architecture", described(), "--convention", "x/255"
    names.write_text("sea lion\ncat\n")
    status, _, stderr = command("export", path, *options, "--labels", names, "--out", "ours.safetensors")
    assert status == 2 and "2 labels for 3 classes" in stderr
    names.write_text("sea lion\ncat\ndog\n")
    assert command("export", path, *options, "--labels", names, "--out", "ours.safetensors")[0] == 0
    ours = matches(tmp_path / "ours.safetensors", net(SMALL), SMALL)
    assert [label.name for label in ours.labels] == ["sea lion", "cat", "dog"]
    assert command("describe", path, *options) == command("describe", "ours.safetensors")


@pytest.mark.parametrize("name", ["model.pth", "model.weights", "model"])
def test_describe_gives_the_cause_that_load_gives(command, tmp_path, name):
    torch.save(Tutorial().state_dict(), tmp_path / name)
    status, _, stderr = command("describe", name)
    assert status == 2 and "in no known layout" in stderr
