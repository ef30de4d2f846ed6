"""Each view's arrays against an independent computation, on narrow networks."""

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM, LayerCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from support import CAT, in_float64, random_net, relative_error, rescaled, write_noise

import vggnet
from vggnet import VGGError
from vggnet.architecture import Architecture, Conv, FullyConnected, GlobalMaxPool, MaxPool, ReLU
from vggnet.tasks.show import VIEWS
from vggnet.tasks.show.priors import Spectrum, jitter

LABELS = ["ant", "bee", "cat", "dog"]
TINY = {"width": 1 / 16, "size": 32, "hidden": 16, "labels": LABELS}


@pytest.fixture(scope="module")
def net():
    return random_net(**TINY)


@pytest.fixture(scope="module")
def trunk():
    return vggnet.load("vgg16", head=False).requires_grad_(False)


def as_input(pixels):
    return torch.tensor(pixels).movedim(-1, -3).reshape(-1, 3, *pixels.shape[-3:-1]) / 255


def correlation(a, b):
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]


def test_filters_are_a_copy_of_the_weights(net):
    shown = vggnet.show("filters", model=net, layer=["conv1_1", "pool3"])
    assert list(shown.arrays) == ["conv1_1", "conv3_2"]
    assert np.array_equal(shown.arrays["conv3_2"], net.conv3_2.weight)
    assert not np.shares_memory(shown.arrays["conv3_2"], net.conv3_2.weight.numpy())
    assert np.array_equal(vggnet.show("filters", model=net, classes="cat").arrays["fc8"], net.fc8.weight[[2]])


def test_a_first_filter_is_drawn_in_its_own_colours():
    red_edge = random_net(**TINY)
    red_edge.conv1_1.weight[0] = 0
    red_edge.conv1_1.weight[0, 0, :, 2] = 3
    tile = vggnet.show("filters", model=red_edge).figure.axes[0].images[0].get_array()
    assert tile[1].tolist() == [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5], [1, 0.5, 0.5]]


def test_maps_are_each_blocks_output_and_the_strongest_are_drawn(net):
    shown = vggnet.show("maps", CAT, model=net, scale=64)
    names = ["relu1_1", "relu2_1", "relu3_2", "relu4_2", "relu5_2"]
    exact = in_float64(net).activations(rescaled(CAT, 64)[None].double(), names)
    assert list(shown.arrays) == ["image", *names]
    assert max(relative_error(shown.arrays[name], exact[name][0]) for name in names) < 2e-5
    strongest = exact["relu5_2"][0].square().sum((1, 2)).argsort(descending=True)[:6]
    assert [text.get_text() for text in shown.figure.axes[0].texts[-6:]] == list(map(str, strongest.tolist()))
    assert np.array_equal(shown.figure.axes[0].images[-6].get_array(), shown.arrays["relu5_2"][strongest[0]])


@pytest.mark.parametrize(
    "layer, target", [("fc8", {"classes": ["dog", 1]}), ("relu3_1", {"channels": torch.tensor([[3, 1]])})]
)
def test_the_gradient_is_autograds(net, layer, target):
    shown = vggnet.show("saliency", CAT, model=net, method="gradient", layer="relu3_1", **target)
    x = rescaled(CAT, 32)[None].double().requires_grad_()
    means = in_float64(net).activations(x, layer)[layer][0].mean((1, 2))
    exact = torch.stack([torch.autograd.grad(means[i], x, retain_graph=True)[0][0].abs().amax(0) for i in (3, 1)])
    assert relative_error(shown.arrays["gradient"], exact) < 1e-3


def test_smoothgrad_is_the_mean_over_noisy_copies(net):
    shown = vggnet.show("saliency", CAT, model=net, method="smoothgrad", steps=200)
    x = rescaled(CAT, 32)[None]
    (top,) = shown.arrays["indices"]
    assert top == net(x).argmax()
    copies = (x + 0.15 * torch.randn(400, *x.shape[1:])).requires_grad_()
    (grad,) = torch.autograd.grad(net(copies)[:, top].sum(), copies)
    assert relative_error(shown.arrays["smoothgrad"][0], grad.abs().amax(1).mean(0)) < 0.08  # other noise


@pytest.mark.parametrize("method, oracle", [("grad-cam", GradCAM), ("layer-cam", LayerCAM)])
def test_heat_is_that_of_pytorch_grad_cam(method, oracle):
    net = random_net(**TINY).requires_grad_()
    shown = vggnet.show("saliency", CAT, model=net, method=method, layer="relu3_2", classes=range(4), scale=67)
    with oracle(net, [net.relu3_2]) as cam:
        theirs = cam(as_input(shown.arrays["image"]).repeat(4, 1, 1, 1), list(map(ClassifierOutputTarget, range(4))))
    assert theirs.max() > 0.9
    assert np.abs(shown.arrays[method] - theirs).max() < 1e-3


def test_units_excite_their_channels_far_more_than_a_photo_and_are_not_noise(trunk):
    pictures = vggnet.show("units", model=trunk, layer="relu3_1", channels=[0, 1, 2], scale=40, steps=45).arrays
    x = as_input(pictures["relu3_1"])
    means = trunk.activations(x, "relu3_1")["relu3_1"].mean((2, 3))[:, :3]
    photo = trunk.activations(rescaled(CAT, 64)[None], "relu3_1")["relu3_1"].mean((0, 2, 3))[:3]
    assert means.argmax(0).tolist() == [0, 1, 2] and (means.diag() > 3 * photo).all()
    assert correlation(x[..., 1:], x[..., :-1]) > 0.6


def test_a_unit_that_is_off_at_the_start_is_found():
    shy = random_net(**TINY)
    shy.conv2_1.bias[0] = -shy.activations(torch.full((1, 3, 32, 32), 0.5), "conv2_1")["conv2_1"][0, 0].max() - 1
    assert not shy.activations(torch.full((1, 3, 32, 32), 0.5), "pool2")["pool2"][0, 0].any()
    x = as_input(vggnet.show("units", model=shy, layer="pool2", channels=0, steps=60).arrays["pool2"])
    assert shy.activations(x, "pool2")["pool2"][0, 0].max() > 0


def test_the_image_of_a_class_raises_its_score(net):
    pictures = vggnet.show("units", model=net, classes=["dog", "cat"], steps=30).arrays["fc8"]
    gains = net(as_input(pictures)) - net(torch.full((1, 3, 32, 32), 0.5))
    assert gains[0, 3] > max(0, gains[1, 3]) and gains[1, 2] > max(0, gains[0, 2])


def test_a_seed_repeats_and_the_callers_state_is_kept(net):
    def units(**options):
        return vggnet.show("units", model=net, layer="relu2_1", steps=4, threads=1, **options).arrays["relu2_1"]

    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.inference_mode():
        first = units(channels=[0, 1])
    assert np.array_equal(first, units(channels=[0, 1])) and not np.array_equal(first, units(channels=[0, 1], seed=1))
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


def test_patches_are_the_receptive_fields_of_the_highest_units(net, tmp_path):
    paths = [write_noise(tmp_path / f"{seed:02}.png", seed, size=(64, 96)) for seed in range(36)]
    (tmp_path / "broken.jpg").write_bytes(b"no")
    shown = vggnet.show("units", tmp_path, model=net, layer="conv2_1", channels=[5], scale=64)
    outputs = net.activations(torch.stack([rescaled(path, 64) for path in paths]), "conv2_1")["conv2_1"][:, 5]
    peaks, order = outputs.amax((1, 2)).sort(descending=True)
    assert relative_error(shown.arrays["conv2_1_activations"][0], peaks[:9]) < 2e-5
    assert shown.arrays["conv2_1_paths"][0].tolist() == [str(paths[index]) for index in order[:9]]
    assert [path.name for path, _ in shown.unreadable] == ["broken.jpg"]
    for index, box, patch in zip(order, shown.arrays["conv2_1_boxes"][0], shown.arrays["conv2_1"][0], strict=False):
        assert np.array_equal(patch, Image.open(paths[index]).crop(tuple(box)))
        alone = Image.new("RGB", (96, 64))
        alone.paste(Image.fromarray(patch), tuple(map(int, box[:2])))
        again = net.activations(as_input(np.array(alone)), "conv2_1")["conv2_1"][0, 5]
        assert again.flatten()[outputs[index].argmax()] == pytest.approx(float(outputs[index].max()), rel=1e-4)


def test_one_image_gives_patches_apart_and_a_dead_channel_gives_none():
    net = random_net(**TINY)
    net.conv2_1.bias[:2] = torch.tensor([-1e4, 10])
    arrays = vggnet.show("units", CAT, model=net, layer="relu2_1", channels=[0, 1], scale=150).arrays
    assert np.isnan(arrays["relu2_1_activations"][0]).all() and (arrays["relu2_1"][0] == 255).all()
    boxes = arrays["relu2_1_boxes"][1]
    assert len(np.unique(boxes, axis=0)) == 9 and np.allclose(boxes[:, 2:] - boxes[:, :2], 16, atol=0.1)


def test_the_inversion_of_relu3_3_is_the_photo(trunk):
    arrays = vggnet.show("inversion", CAT, model=trunk, scale=48).arrays
    photo, rebuilt = as_input(arrays["image"]), as_input(arrays["relu3_3"])
    assert relative_error(*(trunk.activations(x, "relu3_3")["relu3_3"] for x in (rebuilt, photo))) < 0.35
    assert correlation(rebuilt, photo) > 0.7


def test_a_dream_amplifies_the_layer_and_keeps_the_photo(trunk, tmp_path):
    shown = vggnet.show("dream", CAT, model=trunk, layer="relu3_1", scale=51, steps=20)
    photo, dream = as_input(shown.arrays["image"]), as_input(shown.arrays["dream"])
    before, after = (trunk.activations(x, "relu3_1")["relu3_1"].norm() for x in (photo, dream))
    assert after > 1.3 * before and correlation(photo, dream) > 0.7
    shown.save(tmp_path / "dream.png")
    assert np.array_equal(Image.open(tmp_path / "dream.png").convert("RGB"), shown.arrays["dream"])


@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (1, 1, 8, 7)])
def test_a_spectrum_stands_for_its_image_and_no_jitter_moves_nothing(shape):
    x, spectrum = torch.rand(shape) * 0.9 + 0.05, Spectrum()
    assert relative_error(spectrum.decode(spectrum.encode(x)), x) < 1e-5
    assert relative_error(jitter(x, torch.Generator(), shift=0), x) < 1e-5


def hand_made(*head, **options):
    layers = Conv("first", channels=4, kernel=5, padding=0), ReLU("on"), MaxPool("halved"), *head
    return vggnet.create(Architecture("own", layers, 20, **options))


MODELS = {
    "grey with batch norm": lambda: random_net(**TINY, in_channels=1, batch_norm=True),
    "RepVGG": lambda: random_net("repvgg_a0", width=1 / 16, size=32, classes=3),
    "trunk": hand_made,
    "one score": lambda: hand_made(GlobalMaxPool("top"), FullyConnected("score", channels=1)),
    "oblong": lambda: hand_made(FullyConnected("score", channels=2, kernel=8, kernel_width=18), image_width=40),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_view_takes_any_model_at_its_first_and_last_layer(name):
    model = MODELS[name]()
    for view, image in [*((view, None if view in ("filters", "units") else CAT) for view in VIEWS), ("units", [CAT])]:
        steps = {} if view in ("filters", "maps") or image == [CAT] else {"steps": 1}
        scale = {"scale": 40} if view == "dream" else {}
        for layer in (model.architecture.names[0], model.architecture.names[-1]):
            shown = vggnet.show(view, image, model=model, layer=layer, **steps, **scale)
            assert all(array.size for array in shown.arrays.values())
        assert shown.figure.axes[0].images


def test_torchvisions_module_and_any_number_of_input_channels_have_filters(theirs):
    assert np.array_equal(vggnet.show("filters", model=theirs).arrays["conv1_1"], theirs.features[0].weight)
    satellite = hand_made(in_channels=5)
    assert vggnet.show("filters", model=satellite).arrays["first"].shape == (4, 5, 5, 5)
    with pytest.raises(VGGError, match="takes 5 channels"):
        vggnet.show("maps", CAT, model=satellite)


@pytest.mark.parametrize("view", VIEWS)
def test_damaged_weights_are_refused(view):
    broken = random_net(**TINY)
    broken.conv1_1.weight[:] = torch.inf
    options = {} if view in ("filters", "maps") else {"steps": 2}
    with pytest.raises(VGGError, match="not finite"):
        vggnet.show(view, None if view in ("filters", "units") else CAT, model=broken, layer="conv1_1", **options)
