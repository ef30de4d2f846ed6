"""Masks, reductions, terms, slices and ported recipes, on each back end and in tiles, against their formulas."""

import copy
import pickle
import warnings
from functools import partial
from unittest.mock import patch

import lpips
import pytest
import torch
from peers import losses as peers
from support import CAT, in_float64, random_net, relative_error, rescaled
from torch import nn
from torch.nn import functional

import vggnet
from vggnet.nn.losses import calibration, fused, tiles

UNIT = {"value_range": (0, 1)}
LAYERS = {"conv1_2": 0.5, "relu2_1": 2.0}
STYLE = {"relu1_1": 30.0, "relu2_1": 50.0}
PENALTIES = {"l1": torch.abs, "l2": torch.square, "charbonnier": lambda d: (d * d + 0.05**2).sqrt()}


@pytest.fixture(scope="module")
def net():
    return random_net("vgg16", width=0.25, head=False)


@pytest.fixture(scope="module")
def metrics():
    return {"lpips": vggnet.LPIPS(**UNIT), "dists": vggnet.DISTS(**UNIT)}


@pytest.fixture(scope="module")
def photos():
    cat = rescaled(CAT, 100)
    x, y = (torch.stack([cat[:, top : top + 35, left : left + 77] for left in (0, 30, 60)]) for top in (20, 23))
    return x, y


@pytest.fixture
def mask():
    """One is soft, one has a hole that covers a whole tile, and one is empty."""
    weights = torch.rand(3, 1, 35, 77)
    weights[1, :, :, :50] = weights[2] = 0
    return weights


@pytest.fixture(params=["", "torch", "autograd"], ids=["numba", "torch", "autograd"])
def backend(request, monkeypatch):
    monkeypatch.setenv("VGGNET_BACKEND", request.param)


@pytest.fixture(params=[False, True], ids=["whole", "in tiles"])
def tiled(request, monkeypatch):
    if request.param:
        split = tiles.Tiler.split
        monkeypatch.setattr(tiles.Tiler, "split", lambda *arguments: split(*arguments[:-1], 35 * 50))
        monkeypatch.setattr(fused.FusedLoss, "fits_at_once", False)
        monkeypatch.setattr(fused, "BAND_CHANNELS", 0)  # a band for each row


def assert_same(ours, exact, *inputs):
    """Compare the values, and the gradients under a different weight for each value."""
    results = []
    for function, dtype in ((ours, torch.float32), (exact, torch.float64)):
        leaves = [z.to(dtype, copy=True).requires_grad_() for z in inputs]
        values = function(*leaves)
        weights = torch.arange(1, values.numel() + 1).to(values).view_as(values)
        results.append((values, *torch.autograd.grad((values * weights).sum(), leaves)))
    value_error, *gradient_errors = map(relative_error, *results, strict=True)
    assert value_error < 1e-5 and max(gradient_errors) < 2e-2


def stacked(terms):
    return torch.stack([terms[name] for name in sorted(terms)])


def area_weights(mask, maps):
    weights = functional.interpolate(mask.to(maps), maps.shape[2:], mode="area")
    return weights / weights.sum((2, 3), keepdim=True).clamp(min=1e-30)


def formula(net, distance, x, y, mask=None):
    """Return each layer's (N,) term."""
    mask = torch.ones_like(x[:, :1]) if mask is None else mask
    ours, theirs = (in_float64(net).activations(z.double(), LAYERS | STYLE) for z in (x, y))
    terms = dict.fromkeys(LAYERS | STYLE, 0)
    for name, weight in LAYERS.items():
        distances = PENALTIES[distance](ours[name] - theirs[name]).mean(1, keepdim=True)
        terms[name] += weight * (distances * area_weights(mask, distances)).sum((1, 2, 3))
    for name, weight in STYLE.items():
        a, b = (torch.einsum("nchw,ndhw->ncd", z * area_weights(mask, z), z) for z in (ours[name], theirs[name]))
        terms[name] += weight * PENALTIES[distance]((a - b) / a.shape[1]).mean((1, 2)) * mask.any((1, 2, 3))
    return terms


def make_loss(net, distance="l1", **options):
    return vggnet.PerceptualLoss(LAYERS, style=STYLE, distance=distance, epsilon=0.05, model=net, **UNIT | options)


@pytest.mark.parametrize("distance", PENALTIES)
def test_masked_values_by_sample_and_by_layer(net, photos, mask, distance, backend, tiled):
    loss, exact = make_loss(net, distance, reduction="none"), partial(formula, net, distance, mask=mask)
    assert_same(partial(loss, mask=mask), lambda x, y: sum(exact(x, y).values()), *photos)
    assert_same(lambda x, y: stacked(loss.terms(x, y, mask=mask)), lambda x, y: stacked(exact(x, y)), *photos)
    assert loss(*photos, mask=mask)[2] == 0


def metric_formula(name, metric, x, y, mask):
    weights = calibration.channel_weights(name)
    maps = ({"": z} | metric.net.activations(z, filter(None, weights)) for z in (x, y))
    terms = {}
    for layer, a, b in zip(weights, *([found[layer] for layer in weights] for found in maps), strict=True):

        def mean(values):
            return (values * area_weights(mask, values)).sum((2, 3))

        if name == "lpips":
            terms[layer] = mean((functional.normalize(a) - functional.normalize(b)) ** 2) @ weights[layer].double()
            continue
        texture = (2 * mean(a) * mean(b) + 1e-6) / (mean(a) ** 2 + mean(b) ** 2 + 1e-6)
        variances = mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2
        structure = (2 * (mean(a * b) - mean(a) * mean(b)) + 1e-6) / (variances + 1e-6)
        total = sum(part.double().sum() for part in weights.values())
        terms[layer or "pixels"] = (weights[layer] * (1 - torch.stack([texture, structure], 1))).sum((1, 2)) / total
    return terms


@pytest.mark.parametrize("name", ["lpips", "dists"])
@pytest.mark.parametrize("chosen", ["", "torch"])
def test_the_metrics_under_a_mask(name, metrics, photos, mask, chosen, monkeypatch):
    monkeypatch.setenv("VGGNET_BACKEND", chosen)
    metric, (x, y, mask) = metrics[name], (z[..., 30:63] for z in (*photos, mask))
    exact = partial(metric_formula, name, metric, y=y.double(), mask=mask)
    assert_same(lambda x: stacked(metric.terms(x, y, mask=mask)), lambda x: stacked(exact(x)), x)
    assert relative_error(metric(x, y, mask=mask), sum(exact(x.double()).values())) < 1e-5


@pytest.mark.parametrize("chosen", ["", "torch"])
def test_masked_dists_in_tiles(chosen, metrics, monkeypatch):
    monkeypatch.setenv("VGGNET_BACKEND", chosen)
    (x, y), mask = torch.rand(2, 1, 3, 16, 640), torch.arange(640).expand(1, 1, 16, -1) > 450
    whole, split = metrics["dists"](x, y, mask=mask), tiles.Tiler.split
    monkeypatch.setattr(tiles.Tiler, "split", lambda *arguments: split(*arguments[:-1], 16 * 500))
    assert relative_error(metrics["dists"](x, y, mask=mask), whole) < 1e-5


def test_one_mask_and_one_target_for_all_and_an_encoded_target(net, photos, mask, backend):
    (x, y), one = photos, mask[:1] > 0.5
    loss = make_loss(net, reduction="none")
    assert_same(partial(loss, mask=one), lambda x, y: sum(formula(net, "l1", x, y, one).values()), x, y[:1])
    assert_same(partial(loss, mask=mask), lambda x, y: sum(formula(net, "l1", x, y, mask).values()), x, y[:1])
    content = vggnet.PerceptualLoss(LAYERS, model=net, **UNIT)
    assert relative_error(content(x, content.encode(y), mask=mask), content(x, y, mask=mask)) < 1e-5


def test_a_style_is_matched_within_the_mask_alone(net, backend):
    x, painting = torch.rand(1, 3, 16, 64), torch.rand(1, 3, 20, 30)
    loss = vggnet.PerceptualLoss("relu1_1", distance="gram", model=net, **UNIT)
    left = torch.arange(64).expand(1, 1, 16, -1) < 20
    ours, theirs = (net.activations(z, "relu1_1")["relu1_1"][0] for z in (x, painting))
    a, b = (z.flatten(1) @ z.flatten(1).T / z.numel() for z in (ours[..., :20], theirs))
    assert relative_error(loss(x, painting, mask=left), (a - b).square().mean()) < 1e-5


def test_a_mask_that_is_learnt_gets_its_gradient(net, photos):
    loss, exact = make_loss(net, reduction="none"), partial(formula, net, "l1", *photos)
    assert_same(lambda mask: loss(*photos, mask=mask), lambda mask: sum(exact(mask).values()), torch.rand(3, 1, 35, 77))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(35, 77), r"shape \(3, 1, 35, 77\)"),
        (torch.ones(3, 3, 35, 77), "shape"),
        (torch.ones(2, 1, 35, 77), "shape"),
        (torch.ones(3, 1, 17, 38), "shape"),
        (-torch.ones(1, 1, 35, 77), "cannot be negative"),
        (torch.ones(1, 1, 35, 77).numpy(), "must be a tensor"),
        (torch.ones(1, 1, 35, 77, device="meta"), "move one of them"),
    ],
)
def test_wrong_masks(net, photos, mask, message):
    with pytest.raises(vggnet.VGGError, match=message):
        make_loss(net)(*photos, mask=mask)


@pytest.mark.parametrize(("reduction", "reduce"), [("mean", torch.mean), ("sum", torch.sum)])
def test_reductions(net, photos, reduction, reduce):
    loss, each = make_loss(net, reduction=reduction), formula(net, "l1", *photos)
    assert relative_error(loss(*photos), reduce(sum(each.values()))) < 1e-5
    terms = loss.terms(*photos)
    assert list(terms) == ["conv1_2", "relu2_1", "relu1_1"]
    assert max(relative_error(terms[name], reduce(each[name])) for name in each) < 1e-5


def test_each_term_can_go_backward_by_itself_but_not_twice_over(net, photos):
    loss, x = make_loss(net, "l2"), photos[0].clone().requires_grad_()
    terms, exact = loss.terms(x, photos[1]), formula(net, "l2", x, photos[1])
    for name, term in terms.items():
        found, expected = (torch.autograd.grad(z, x, retain_graph=True)[0] for z in (term, exact[name].mean()))
        assert relative_error(found, expected) < 1e-3
    (gradient,) = torch.autograd.grad(sum(terms.values()), x, create_graph=True)
    with pytest.raises(vggnet.VGGError, match="second derivative"):
        gradient.square().sum().backward()


@pytest.mark.slow
def test_masks_and_terms_compile_whole(net, photos, mask, backend):
    loss = make_loss(net).to("cpu")

    def both(x, y):
        return loss(x, y, mask=mask) + stacked(loss.terms(x, y, mask=mask))

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    assert_same(lambda x: compiled(x, photos[1]), lambda x: both(x, photos[1].double()), photos[0])


def test_videos_and_volumes_are_slices(net, backend):
    (x, y), mask = torch.rand(2, 2, 1, 3, 12, 16), torch.rand(2, 1, 3, 12, 16)
    mask[0, :, 1] = 0
    loss = make_loss(net, reduction="none")

    def by_slice(x, y, mask=None):
        masks = (torch.ones_like(x) if mask is None else mask.expand_as(x)).to(x).unbind(2)
        slices = zip(x.expand(-1, 3, -1, -1, -1).unbind(2), y.expand(-1, 3, -1, -1, -1).unbind(2), masks, strict=True)
        total = sum(sum(formula(net, "l1", a, b, m).values()) * m.sum((1, 2, 3)) for a, b, m in slices)
        return total / sum(masks).sum((1, 2, 3))

    assert_same(loss, by_slice, x, y[:1])
    assert_same(partial(loss, mask=mask), partial(by_slice, mask=mask), x, y)
    assert_same(partial(loss, mask=mask[:1, :, 0]), partial(by_slice, mask=mask[:1, :, :1]), x, y)
    assert relative_error(loss(x, loss.encode(y)), loss(x, y)) < 1e-4


def test_the_map_of_a_video(metrics):
    x, y = torch.rand(2, 2, 3, 2, 16, 16)
    expected = torch.stack([metrics["lpips"].map(x[:, :, frame], y[:, :, frame]) for frame in (0, 1)], 2)
    assert relative_error(metrics["lpips"].map(x, y), expected) < 1e-5


def test_a_target_may_be_brighter_than_white(net, photos):
    x, y = photos
    hdr = y.clone()
    hdr[..., :4] *= 300
    hdr = hdr * 0.3
    assert relative_error(make_loss(net)(x, hdr), sum(formula(net, "l1", x, hdr).values()).mean()) < 1e-5
    for bytes_ in (y * 255, (y**8 * 30).round()):
        with pytest.raises(vggnet.VGGError, match="check_range=False"):
            make_loss(net)(x, bytes_)
        assert make_loss(net, check_range=False)(x, bytes_) > 0


def test_a_normalised_target_is_refused_even_if_it_has_nothing_dark(net, photos):
    x, y = photos
    y = (y - y.min()) / (y.max() - y.min())
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    snow, fog, resized = (200 + 55 * y).round(), (130 + 40 * y).round(), 105 + 150 * y
    for levels in (snow, fog, resized):
        with pytest.raises(vggnet.VGGError, match="already normalised"):
            make_loss(net)(x, (levels / 255 - mean) / std)
    highlight = torch.zeros_like(y[..., ::2, ::2])
    highlight[..., 4:7, 4:7] = 1.7
    ringing = functional.interpolate(highlight, y.shape[2:], mode="bicubic")
    for target in (ringing, snow / 255, 2 * y, torch.zeros_like(y), torch.ones_like(y)):
        expected = sum(formula(net, "l1", x, target).values()).mean()
        assert relative_error(make_loss(net)(x, target), expected) < 1e-5


@pytest.mark.parametrize("value_range", [(0, 1), (-1, 1)])
def test_recipes_that_never_normalised(photos, value_range):
    trunk, (low, high) = peers.features()[:7], value_range
    loss = vggnet.PerceptualLoss("relu2_1", value_range=value_range, preprocess=False)
    x, y = (low + (high - low) * z for z in photos)
    assert_same(loss, lambda x, y: functional.l1_loss(trunk.double()(x), trunk(y)), x, y)


def test_basicsrs_default_loss_with_style(photos, backend):
    layers, basicsr = {"conv1_2": 0.1, "conv3_3": 1.0}, peers.basicsr_loss({2: 0.1, 14: 1.0}, 40, torch.float64)
    loss = vggnet.PerceptualLoss(layers, style={name: 40 * w for name, w in layers.items()}, distance="l1", **UNIT)
    assert_same(lambda x: loss(x, photos[1]), lambda x: basicsr(x, photos[1].double()), photos[0])


def test_gram_terms_stay_squared_unless_a_distance_is_named(net, photos):
    def value(**options):
        return vggnet.PerceptualLoss(LAYERS, style=STYLE, model=net, **UNIT, **options)(*photos)

    assert value() == value(distance="l1", style_distance="l2") != value(distance="l1") == value(style_distance="l1")


def test_tamings_term_broadcasts_and_takes_the_reconstruction_second(photos):
    theirs, ours = peers.authors_lpips(torch.float64), vggnet.LPIPS(value_range=(-1, 1), keepdim=True)
    inputs, reconstructions = (2 * z[..., :32, :32] - 1 for z in photos)

    def taming(perceptual, reconstructions):
        return (inputs - reconstructions).abs() + perceptual(inputs.to(reconstructions), reconstructions)

    exact = partial(taming, lambda a, b: theirs((a + 1) / 2, (b + 1) / 2))
    assert_same(partial(taming, ours), exact, 5 * reconstructions)  # an untrained decoder keeps to no range
    assert ours(inputs, reconstructions).shape == (3, 1, 1, 1)


@pytest.mark.parametrize("trunk", ["vgg", "alex"])
def test_a_checkpoint_with_the_lpips_packages_keys_loads(trunk, metrics):
    with patch("torch.load", peers.load_packaged), warnings.catch_warnings(action="ignore"):
        make = partial(lpips.LPIPS, net=trunk, verbose=False, pnet_rand=True)
        theirs = peers.with_our_weights(make)
    old = nn.ModuleDict({"decoder": nn.Linear(2, 2), "loss": theirs})
    new = pickle.loads(pickle.dumps(nn.ModuleDict({"decoder": nn.Linear(2, 2), "loss": metrics["lpips"]})))
    state = old.state_dict()
    with warnings.catch_warnings(record=True, action="always") as caught:
        new.load_state_dict(state)
    assert ["distances will differ" in str(warning.message) for warning in caught] == [True] * (trunk == "alex")
    assert torch.equal(new.decoder.weight, old.decoder.weight) and state.keys() == old.state_dict().keys()
    with pytest.raises(RuntimeError, match=r"Unexpected key.*loss\.other"):
        copy.deepcopy(new).load_state_dict(new.state_dict() | {"loss.other": torch.ones(1)})
