"""What people do with any PyTorch model: other classes and channels, a new `nn.Linear`, `torch.fx`, a photo."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from support import CAT, random_net, relative_error, rescaled
from torch import nn
from torch.nn import functional
from torchvision import transforms
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import vggnet
from vggnet.architecture import Conv, L2Pool, build
from vggnet.images.protocols import Protocol
from vggnet.weights import Convention

SMALL = {"width": 1 / 16, "size": 64, "classes": 5}


def names(net):
    return [label.name for label in net.labels]


def with_first(**settings):
    plain = build("vgg11", **SMALL)
    return plain.with_layers([replace(plain.layers[0], **settings), *plain.layers[1:]])


class TestClasses:
    @pytest.mark.parametrize(
        "options", [{"classes": 3}, {"labels": list("abc")}, {"classes": 3, "labels": list("abc")}]
    )
    def test_only_the_output_layer_is_new(self, small_model, options):
        old, new = vggnet.load(small_model).state_dict(), vggnet.load(small_model, **options)
        assert names(new) == options.get("labels", [])
        assert [key for key, x in new.state_dict().items() if not torch.equal(x, old[key])] == [
            "fc8.weight",
            "fc8.bias",
        ]
        assert new.fc8.weight.std().item() == pytest.approx(0.01, rel=0.2) and not new.fc8.bias.any()
        new.train()(torch.rand(2, 3, 224, 224))[:, 2].sum().backward()
        assert new.conv1_1.weight.grad.any()

    def test_as_many_labels_name_the_trained_classes(self):
        old = random_net(**SMALL)
        new = vggnet.load(old, labels=list("abcde"))
        assert names(new) == list("abcde") and torch.equal(new.fc8.weight, old.fc8.weight)
        assert new.fc8.weight.data_ptr() != old.fc8.weight.data_ptr()

    def test_too_few_names_for_nameless_classes_get_a_warning(self):
        with pytest.warns(UserWarning, match="has 5 classes, so 4 labels give it an untrained"):
            vggnet.load(random_net(**SMALL), labels=list("abcd"))

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"classes": 3, "labels": ["a"]}, "1 labels for 3 classes"),
            ({"classes": 0}, "whole number"),
            ({"classes": 3, "head": False}, "is a trunk"),
            ({"labels": "cat"}, "names of the classes"),
            ({"in_channels": 0}, "in_channels must be"),
        ],
    )
    def test_a_wrong_call_is_refused(self, small_model, options, cause):
        with pytest.raises(vggnet.VGGError, match=cause):
            vggnet.load(small_model, **options)


class TestChannels:
    @pytest.mark.parametrize("architecture", ["vgg11", "repvgg_a0", with_first(bias=False)])
    @pytest.mark.parametrize("count", [1, 2])
    def test_grey_gives_what_its_rgb_copy_gave_away_from_the_padding(self, architecture, count):
        rgb, x = random_net(architecture, **SMALL), torch.rand(2, count, 16, 16)
        expected = rgb.activations(x.mean(1, keepdim=True).expand(-1, 3, -1, -1), "conv1_1")["conv1_1"]
        found = vggnet.load(rgb, in_channels=count).activations(x, "conv1_1")["conv1_1"]
        assert relative_error(found[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1]) < 1e-6

    def test_with_a_grey_mean_the_scores_are_the_same(self):
        rgb, x = random_net(**SMALL), torch.rand(2, 1, 64, 64)
        rgb.convention = Convention((0.4,) * 3, (0.2, 0.3, 0.5))
        assert relative_error(vggnet.load(rgb, in_channels=1)(x), rgb(x.expand(-1, 3, -1, -1))) < 1e-5

    def test_rgb_copies_give_what_grey_gave(self):
        grey, x = random_net(**SMALL, in_channels=1), torch.rand(2, 1, 64, 64)
        assert relative_error(vggnet.load(grey, in_channels=3)(x.expand(-1, 3, -1, -1)), grey(x)) < 1e-5

    def test_further_channels_change_nothing_until_they_learn(self):
        rgb, x = random_net(**SMALL), torch.rand(2, 5, 64, 64)
        wider = vggnet.load(rgb, in_channels=5)
        assert relative_error(wider(x), rgb(x[:, :3])) < 1e-6
        wider(x).sum().backward()
        assert wider.conv1_1.weight.grad[:, 3:].any()

    @pytest.mark.parametrize("count", [1, 4])
    @pytest.mark.parametrize("init", ["he", "paper"])
    def test_they_are_saved(self, count, init, tmp_path):
        net, x = random_net(**SMALL, in_channels=count, init=init), torch.rand(1, count, 64, 64)
        vggnet.save(net, path := tmp_path / "net.safetensors")
        assert torch.equal(vggnet.load(path)(x), net(x))
        with safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["vggnet"])
        assert (description["version"], len(description["convention"]["std"])) == (3, count)

    def test_a_convention_must_fit(self):
        with pytest.raises(vggnet.VGGError, match=r"has 1 channel.*is for 3"):
            replace(random_net(**SMALL, in_channels=1).to_model(), convention=Convention())

    @pytest.mark.parametrize("distance", ["l1", "l2", "gram"])
    @pytest.mark.parametrize(("count", "given"), [(1, 1), (1, 3), (4, 4)])
    def test_a_loss_takes_them(self, count, given, distance):
        net = random_net(**SMALL, in_channels=count)
        x, y = torch.rand(2, given, 24, 24, requires_grad=True), torch.rand(2, given, 24, 24)

        def features(images):
            if count < given:
                images = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]))[:, None]
            maps = net.activations(images, "relu2_1")["relu2_1"].flatten(2)
            return maps @ maps.mT / maps[0].numel() if distance == "gram" else maps

        difference = features(x) - features(y)
        expected = (difference.abs() if distance == "l1" else difference.square()).mean()
        found = vggnet.PerceptualLoss("relu2_1", value_range=(0, 1), distance=distance, model=net)(x, y)
        assert relative_error(found, expected) < 1e-4
        assert relative_error(*(torch.autograd.grad(loss, x)[0] for loss in (found, expected))) < 1e-3

    def test_a_loss_names_the_channels_that_it_needs(self):
        loss = vggnet.PerceptualLoss("relu1_1", value_range=(0, 1), model=random_net(**SMALL, in_channels=4))
        with pytest.raises(vggnet.VGGError, match=r"shape \(N, 4, H, W\), not \(1, 3"):
            loss(torch.rand(1, 3, 8, 8), torch.rand(1, 3, 8, 8))
        with pytest.raises(vggnet.VGGError, match="whose input has 3 channels"):
            vggnet.DISTS(value_range=(0, 1), model=random_net("vgg16", **SMALL, in_channels=1))


def with_linear_head(bias=True):
    """Return a network whose head is of `nn.Linear`s, of other widths than it had."""
    net = random_net(**SMALL)
    net.fc6, net.fc7, net.fc8 = nn.Linear(net.fc6.in_features, 24), nn.Linear(24, 16), nn.Linear(16, 3, bias)
    return net


def dense_by_hand(net, x):
    """Return the score map, from one crop of the last map at a time."""
    maps = net.activations(x, "pool5")["pool5"]
    head = nn.Sequential(nn.Flatten(), net.fc6, nn.ReLU(), net.fc7, nn.ReLU(), net.fc8)
    rows, columns = (range(side - 1) for side in maps.shape[2:])
    return torch.stack([torch.stack([head(maps[..., i : i + 2, j : j + 2]) for j in columns], -1) for i in rows], -2)


class TestLinear:
    @pytest.mark.parametrize("size", [(64, 64), (96, 128)])
    @pytest.mark.parametrize("prepare", [lambda net: net, vggnet.accelerate])
    def test_scores_and_gradients(self, prepare, size):
        net, x = with_linear_head().requires_grad_(), torch.rand(2, 3, *size)
        found, expected = prepare(net).score_map(x), dense_by_hand(net, x)
        assert relative_error(found, expected) < 1e-5
        weights = net.conv1_1.weight, net.fc6.weight, net.fc8.weight
        for pair in zip(*(torch.autograd.grad(y.square().sum(), weights) for y in (found, expected)), strict=True):
            assert relative_error(*pair) < 1e-3

    @pytest.mark.parametrize("bias", [True, False])
    def test_it_is_saved_and_frozen(self, bias, tmp_path):
        net, x = with_linear_head(bias), torch.rand(2, 3, 96, 64)
        net.labels = ["a", "b", "c"]
        vggnet.save(net, tmp_path / "net.safetensors")
        for same in (vggnet.load(tmp_path / "net.safetensors"), vggnet.freeze(net)):
            assert relative_error(same.score_map(x), dense_by_hand(net, x)) < 1e-5
            assert names(same) == ["a", "b", "c"]

    def test_a_sequential_runs_but_is_not_saved(self):
        net, x = with_linear_head(), torch.rand(2, 3, 96, 64)
        net.fc8 = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).eval()
        assert relative_error(net.score_map(x), dense_by_hand(net, x)) < 1e-5
        with pytest.raises(vggnet.VGGError, match="fc8 is now Sequential"):
            net.to_model()

    def test_it_takes_its_places_stride_padding_and_dilation(self):
        plain = build("vgg11", **SMALL)
        settings = {"kernel": 3, "stride": 2, "padding": 2, "dilation": 2}
        net = random_net(plain.with_layers(replace(x, **settings) if x.name == "fc7" else x for x in plain.layers))
        conv, x = net.fc7, torch.rand(1, 256, 5, 6)
        net.fc7 = nn.Linear(conv.in_features, conv.out_features)
        expected = functional.conv2d(x, net.fc7.weight.view_as(conv.weight), net.fc7.bias, 2, 2, 2)
        assert relative_error(net.activations(x, "fc7", after="drop6")["fc7"], expected) < 1e-5

    def test_one_of_the_wrong_width_is_named(self):
        net = random_net(**SMALL)
        net.fc8 = nn.Linear(100, 3)
        with pytest.raises(vggnet.VGGError, match="fc8 takes 100 values, but the layers before it give 256"):
            vggnet.freeze(net)

    def test_it_compiles_to_one_graph(self):
        net, x = with_linear_head(), torch.rand(1, 3, 64, 96)
        assert torch.equal(torch.compile(net, fullgraph=True, backend="eager")(x), net(x))


def unusual_net():
    plain = build("A-LRN", **SMALL, in_channels=1)
    odd = {"conv2_1": Conv("conv2_1", channels=8, kernel=4).padded_to_same(), "pool2": L2Pool("pool2")}
    return random_net(plain.with_layers(odd.get(layer.name, layer) for layer in plain.layers))


NETS = {
    "vgg": lambda: random_net("vgg16_bn", **SMALL),
    "trunk": lambda: random_net(width=1 / 16, head=False),
    "repvgg": lambda: random_net("repvgg_a0", blocks=[1, 2, 3], **SMALL),
    "boxes": lambda: random_net(**SMALL, regression="per-class"),
    "unusual": unusual_net,
}


class TestFx:
    @pytest.mark.parametrize("make", [*NETS.values(), with_linear_head])
    def test_a_trace_gives_the_same_at_any_size(self, make):
        net = make()
        for traced in (torch.fx.symbolic_trace(net), torch.fx.symbolic_trace(vggnet.accelerate(net))):
            for size in ((64, 64), (96, 128)):
                x = torch.rand(2, net.architecture.in_channels, *size)
                assert torch.equal(traced(x), net(x))

    @pytest.mark.parametrize("make", NETS.values(), ids=NETS)
    def test_the_extractor_gives_each_layer_by_its_name(self, make):
        net = make()
        layers, x = list(net.architecture.names), torch.rand(2, net.architecture.in_channels, 64, 96)
        expected, found = net.activations(x, layers), create_feature_extractor(net, layers)(x)
        assert [name for name in layers if not torch.equal(found[name], expected[name])] == []

    def test_the_nodes_are_listed_by_the_layers_names(self):
        net = random_net("vgg16", **SMALL)
        assert [name for name in get_graph_node_names(net)[1] if hasattr(net, name) and name != "mean"] == list(
            net.architecture.names
        )

    def test_a_network_that_is_called_twice_within_another(self):
        class Siamese(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = random_net(**SMALL)

            def forward(self, x, y):
                return self.net(x) - self.net.activations(y, "relu3_2")["relu3_2"].mean()

        model, (x, y) = Siamese(), torch.rand(2, 1, 3, 64, 64)
        found = create_feature_extractor(model, ["net.relu3_1", "net.relu3_1_1"])(x, y)
        for output, images in zip(found.values(), (x, y), strict=True):
            assert torch.equal(output, model.net.activations(images, "relu3_1")["relu3_1"])

    def test_a_frozen_network_says_why_not(self):
        with pytest.raises(vggnet.VGGError, match="trace the network that it was made from"):
            torch.fx.symbolic_trace(vggnet.freeze(random_net(**SMALL)))


class TestPreprocess:
    def test_it_is_torchvisions_transform(self):
        expected = transforms.CenterCrop(224)(rescaled(CAT, 256))
        assert torch.equal(vggnet.preprocess(CAT), expected[None])
        assert torch.equal(vggnet.preprocess([CAT, CAT.read_bytes()]), torch.stack([expected] * 2))
        assert torch.equal(vggnet.preprocess(CAT, scale=50, crop=False)[0], rescaled(CAT, 50))

    def test_it_follows_the_network(self):
        net = random_net(**SMALL, in_channels=1)
        net.protocol = Protocol("dense", (80,), mirror=True)
        steps = transforms.Resize(80), transforms.CenterCrop(64), transforms.Grayscale(), transforms.ToTensor()
        expected = transforms.Compose(steps)(Image.open(CAT))[None]
        assert torch.equal(vggnet.preprocess(CAT, vggnet.freeze(net)), expected)
        assert vggnet.preprocess(CAT, copy.deepcopy(net).double()).dtype == torch.float64

    @pytest.mark.parametrize(
        ("arguments", "options", "cause"),
        [
            (["missing.jpg"], {}, r"missing\.jpg: no such file"),
            ([[]], {}, "at least one image"),
            ([CAT], {"scale": 100}, "crop of 224 must be"),
            ([CAT, "vgg16"], {}, "takes a network"),
            ([[CAT, Image.new("L", (9, 9))]], {"crop": False}, "different shapes"),
        ],
    )
    def test_a_wrong_call_is_refused(self, arguments, options, cause):
        with pytest.raises(vggnet.VGGError, match=cause):
            vggnet.preprocess(*arguments, **options)
