"""The losses against their authors' packages, plain PyTorch and float64."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import losses as loss_peers
from support import CAT, in_float64, python, random_net, relative_error, rescaled
from torch import nn
from torch.nn import functional

import vggnet
from vggnet.nn.losses import modules as losses
from vggnet.nn.losses import tiles

UNIT = {"value_range": (0, 1)}
LAYERS = {"conv1_2": 0.5, "relu2_2": 2.0, "pool2": 1.0, "relu3_3": 1.0}


@pytest.fixture(scope="module")
def net():
    return random_net("vgg16", width=0.3, head=False)


@pytest.fixture(scope="module")
def photos():
    cat = rescaled(CAT, 100)
    return torch.stack([cat[:, :67, :83], cat[:, 20:87, 50:133]]), torch.stack([cat[:, 2:69, 1:84], cat[:, -67:, :83]])


@pytest.fixture(scope="module")
def pretrained():
    five = vggnet.PerceptualLoss(list(loss_peers.FIVE_LAYERS), **UNIT)
    return {"l1": five, "lpips": vggnet.LPIPS(**UNIT), "dists": vggnet.DISTS(**UNIT)}


@pytest.fixture(params=["l1", "lpips", "dists", "gram"])
def loss(request, pretrained, net):
    return pretrained.get(request.param) or vggnet.PerceptualLoss("relu3_1", style=LAYERS, model=net, **UNIT)


def with_gradients(loss, *pictures):
    """The value, then each picture's gradient, under weights that differ between the images."""
    pictures = [x.clone().requires_grad_() for x in pictures]
    value = loss(*pictures).flatten()
    return value, *torch.autograd.grad(value @ torch.arange(1, len(value) + 1).to(value), pictures)


def assert_close(found, expected, tolerance=1e-5):
    assert relative_error(found[0], expected[0]) < tolerance
    for gradient, exact in zip(found[1:], expected[1:], strict=True):
        assert relative_error(gradient, exact) < 2e-2


def gram(maps):
    return torch.einsum("nchw,ndhw->ncd", maps, maps) / maps[0].numel()


MEANS = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "charbonnier": lambda a, b: torch.hypot(a - b, a.new_tensor(1e-3)).mean(),
    "gram": lambda a, b: (gram(a) - gram(b)).square().mean(),
}


def by_hand(net, layers, distance):
    def loss(x, y):
        ours, theirs = (in_float64(net).activations(z.double(), layers) for z in (x, y))
        return sum(weight * MEANS[distance](ours[name], theirs[name]) for name, weight in layers.items())

    return loss


@pytest.mark.parametrize("name", ["l1", "lpips", "dists"])
def test_against_the_peers(name, pretrained, photos):
    make = {"l1": loss_peers.plain_loss, "lpips": loss_peers.authors_lpips, "dists": loss_peers.authors_dists}[name]
    exact = with_gradients(make(torch.float64), *(x.double() for x in photos))
    assert_close(with_gradients(pretrained[name], *photos), exact)
    assert_close(with_gradients(pretrained[name], *(x.double() for x in photos)), exact)


@pytest.mark.parametrize("memory", [None, 4e8])
def test_the_spatial_map(memory):
    x, y = torch.rand(2, 1, 3, 20, 2400 if memory else 45)
    ours, theirs = (
        vggnet.LPIPS(spatial=True, memory=memory and memory / 4, **UNIT),
        loss_peers.authors_lpips(spatial=True),
    )
    assert ours(x, y).shape == (1, 1, *x.shape[2:])
    assert_close(with_gradients(ours, x, y), with_gradients(theirs, x, y), 1e-4)


@pytest.mark.parametrize("distance", losses.DISTANCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_weighted_sum_of_means(net, photos, distance, dtype):
    loss = vggnet.PerceptualLoss(LAYERS, distance=distance, model=net, value_range=(-1, 1))
    found = with_gradients(lambda x, y: loss(2 * x - 1, 2 * y - 1), *(x.to(dtype) for x in photos))
    assert_close(found, with_gradients(by_hand(net, LAYERS, distance), *photos))


def test_average_pooling(net, photos):
    averaging = copy.deepcopy(net)
    averaging.pool1 = averaging.pool2 = nn.AvgPool2d(2)
    loss = vggnet.PerceptualLoss(LAYERS, pooling="average", model=net, **UNIT)
    assert_close(with_gradients(loss, *photos), with_gradients(by_hand(averaging, LAYERS, "l1"), *photos))


@pytest.mark.parametrize("name", losses.PRESETS)
def test_presets(name, photos):
    preset = losses.PRESETS[name]
    net = random_net(preset.model, width=0.1, head=False)
    expected = by_hand(net, preset.layers, preset.distance)(*photos)
    assert relative_error(vggnet.PerceptualLoss(name.upper(), model=net, **UNIT)(*photos), expected) < 1e-5


def test_a_style_of_another_size_beside_a_content_target(net, photos):
    (x, y), paintings = photos, [torch.rand(1, 3, 40, 52), torch.rand(1, 3, 33, 90)]
    loss = vggnet.PerceptualLoss({"relu2_2": 0.1}, style=["relu2_2"], model=net, **UNIT)
    style = loss.encode_style(*paintings, weights=[3, 1])

    def expected(x):
        a, b, ours = (gram(net.activations(z, "relu2_2")["relu2_2"]) for z in (*paintings, x))
        return by_hand(net, {"relu2_2": 0.1}, "l1")(x, y) + (ours - 0.75 * a - 0.25 * b).square().mean()

    for target in (y, loss.encode_content(y)):
        assert_close(with_gradients(lambda x, target=target: loss(x, target, style), x), with_gradients(expected, x))


def test_a_style_never_replaces_the_content_target(net, photos):
    (x, y), loss = photos, vggnet.PerceptualLoss("relu2_2", style="relu1_1", model=net, **UNIT)
    assert loss(x, x, loss.encode(y)) == loss(x, x, loss.encode_style(y))
    with pytest.raises(vggnet.VGGError, match="has Gram terms"):
        vggnet.PerceptualLoss("relu2_2", model=net, **UNIT)(x, x, loss.encode(y))


def test_features_can_be_stored_and_serve_only_their_own_model_and_size(pretrained, photos, tmp_path):
    (x, y), lpips = photos, pretrained["lpips"]
    torch.save(vggnet.LPIPS(**UNIT).encode(y), tmp_path / "features.pt")
    assert relative_error(lpips(x, torch.load(tmp_path / "features.pt")), lpips(x, y)) < 1e-5
    with pytest.raises(vggnet.VGGError, match="encode the target with it"):
        lpips(x, pretrained["dists"].encode(y))
    with pytest.raises(vggnet.VGGError, match="do not fit an input of 67x80"):
        lpips(x[..., :80], lpips.encode(y))


def test_made_in_inference_mode_it_still_gives_gradients(net, photos):
    with torch.inference_mode():
        loss = vggnet.PerceptualLoss("relu1_2", model=net, **UNIT)
    assert_close(with_gradients(loss, *(x.double() for x in photos)), with_gradients(loss, *photos))


def test_gram_terms_alone_take_a_target_of_any_size(net, photos):
    loss, pictures = (
        vggnet.PerceptualLoss(LAYERS, distance="gram", model=net, **UNIT),
        (photos[0], photos[1][:1, :, :40]),
    )
    assert_close(with_gradients(loss, *pictures), with_gradients(by_hand(net, LAYERS, "gram"), *pictures))


def test_a_fixed_target_and_one_for_all(loss, photos):
    x, y = photos[0], photos[1][:1]
    expected = with_gradients(lambda x: loss(x, y.expand_as(x)), x)
    for target in (y, loss.encode(y)):
        assert_close(with_gradients(lambda x, target=target: loss(x, target), x), expected)


def test_a_target_alone_can_get_the_gradient(loss, photos):
    value, _, gradient = with_gradients(loss, *photos)
    assert_close(with_gradients(lambda y: loss(photos[0], y), photos[1]), (value, gradient))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_black_identical_and_half_precision_pictures(loss, photos, dtype):
    x, black = photos[0].to(dtype), torch.zeros_like(photos[0], dtype=dtype)
    for pair in ((black, x), (x, black)):
        found = with_gradients(loss, *pair)
        assert all(tensor.isfinite().all() for tensor in found)
        assert relative_error(found[0], loss(*(z.float() for z in pair)).flatten()) < 1e-6
    for same in (x, black):
        assert not any(tensor.any() for tensor in with_gradients(loss, same, same))


def test_a_nan_comes_out(loss, photos):
    x = photos[0].clone()
    x[1, 2, 30, 40] = torch.nan
    value, gradient = with_gradients(lambda x: loss(x, photos[1]), x)
    assert value[-1].isnan()
    assert gradient[1].isnan().any()
    assert gradient[0].isfinite().all()
    assert loss(photos[1], x).isnan().any()


def test_grey_and_overshoot(loss, photos):
    x, y = photos[0][:, :1] * 1.4 - 0.2, photos[1]
    assert_close(with_gradients(loss, x, y), with_gradients(lambda x, y: loss(x.repeat(1, 3, 1, 1), y), x, y))
    assert not torch.equal(loss(x * 2, y), loss((x * 2).clamp(0, 1), y))


def test_no_tile_shows_on_a_flat_background(pretrained):
    """Far from the edges, the gradient repeats with the pools' period. Where the pictures agree, L1 has none."""
    x, y = torch.full((2, 1, 3, 120, 200), 0.1).unbind()
    x[..., :30], y[..., :30] = torch.rand(2, 1, 3, 120, 30)
    loss = vggnet.PerceptualLoss(["relu1_2", "relu3_1"], **UNIT)
    flat = with_gradients(lambda x: loss(x, y + 0.5), x)[1][..., 32:88, 64:168]
    assert relative_error(flat.roll((4, 4), (2, 3)), flat) < 1e-3
    gradient = with_gradients(lambda x: loss(x, y), x)[1]
    assert gradient[..., 56:].abs().max() < 1e-4 * gradient.abs().max()


@settings(max_examples=25)
@given(
    size=st.tuples(st.integers(80, 150), st.integers(80, 150)),
    layers=st.lists(st.sampled_from(["conv1_1", "pool1", "relu2_2", "relu3_1"]), min_size=1, unique=True),
    distance=st.sampled_from(losses.DISTANCES),
    pooling=st.sampled_from(losses.POOLINGS),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64]),
    fixed=st.booleans(),
)
def test_tiles_change_nothing(net, size, layers, distance, pooling, dtype, fixed):
    x, y = torch.rand(2, 2, 3, *size, dtype=dtype)
    loss = vggnet.PerceptualLoss(layers, distance=distance, style=layers[:1], pooling=pooling, model=net, **UNIT)
    expected, split = with_gradients(lambda x: loss(x, y), x), tiles.Tiler.split
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles.Tiler, "split", lambda *arguments: split(*arguments[:-1], 72 * 72))
        target = loss.encode(y) if fixed else y
        assert_close(with_gradients(lambda x: loss(x, target), x), expected)


@pytest.mark.parametrize("metric", [vggnet.LPIPS, vggnet.DISTS])
def test_a_budget_tiles_the_metrics(metric, monkeypatch):
    x, y = torch.rand(2, 1, 3, 35, 1001)
    counts, split = [], tiles.Tiler.split
    monkeypatch.setattr(tiles.Tiler, "split", lambda *given: counts.append(len(split(*given)[1])) or split(*given))
    whole, tiled = (metric(memory=memory, **UNIT) for memory in (None, 2.5e7))
    assert_close(*(with_gradients(lambda x, loss=loss: loss(x, y), x) for loss in (tiled, whole)))
    assert counts[0] > 1 == counts[1]


@given(height=st.integers(16, 7000), width=st.integers(16, 7000), most=st.integers(300**2, 3000**2))
def test_tiles_fit_the_budget_and_their_cores_cover_the_picture_once(net, height, width, most):
    tiler = tiles.Tiler(net.architecture, ["relu5_3"])
    covered = torch.zeros(1, 1, height // 16, width // 16)
    for tile in tiler.split(1, height, width, most)[1]:
        assert (tile.rows.stop - tile.rows.start) * (tile.columns.stop - tile.columns.start) <= most
        tile.place(covered, 16).add_(1)
    assert (covered == 1).all()


def test_a_budget_below_one_tile_warns(net, photos):
    loss = vggnet.PerceptualLoss("relu2_1", model=net, memory=1000, **UNIT)
    with pytest.warns(UserWarning, match="needs tiles of"):
        assert relative_error(loss(*photos), by_hand(net, {"relu2_1": 1}, "l1")(*photos)) < 1e-5


def test_it_adds_nothing_to_its_parent(loss, photos):
    parent, before = nn.ModuleDict({"loss": loss}), loss(*photos)
    assert not [*parent.parameters(), *parent.buffers(), *parent.state_dict()]
    for duplicate in (copy.deepcopy(parent), pickle.loads(pickle.dumps(parent))):
        assert torch.equal(duplicate.train().half().loss(*photos), before)


def test_it_follows_to_another_device(loss, photos):
    moved = copy.deepcopy(loss).to("meta")
    assert with_gradients(moved, *(x.to("meta") for x in photos))[1].shape == photos[0].shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiled_whole_and_under_autocast(loss, photos, dtype):
    loss, (x, y) = copy.deepcopy(loss).to(dtype), (z.to(dtype) for z in photos)
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for width in (83, 40) if dtype == torch.float32 else (40,):
        pair = x[..., :width], y[..., :width]
        with torch.autocast("cpu"):
            found = with_gradients(lambda x, y=pair[1]: compiled(x, y), pair[0])
        assert_close(found, with_gradients(loss, *pair)[:2])


def test_a_second_derivative_is_refused_on_the_engine_and_right_in_float64(net, photos):
    def curvature(loss, x):
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(x, photos[1].to(x)), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    loss = vggnet.PerceptualLoss(LAYERS, distance="l2", model=net, **UNIT)
    with pytest.raises(vggnet.VGGError, match="second derivative"):
        curvature(loss, photos[0])
    x, y = (z.clone().requires_grad_() for z in photos)
    with pytest.raises(vggnet.VGGError, match="second derivative"):
        torch.autograd.grad(torch.autograd.grad(loss(x, y), x, create_graph=True)[0].square().sum(), y)
    x = photos[0].double()
    assert relative_error(curvature(loss, x), curvature(by_hand(net, LAYERS, "l2"), x)) < 1e-9


@pytest.mark.slow
def test_two_processes_train_with_it(tmp_path, small_model):
    script = tmp_path / "train.py"
    script.write_text(f"""
import torch, vggnet
class Model(torch.nn.Conv2d):
    def forward(self, x):
        return self.loss(super().forward(x), x)
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, x = Model(3, 3, 1), torch.rand(2, 3, 20, 20)
model.loss = vggnet.PerceptualLoss("relu2_1", value_range=(0, 1), model={str(small_model)!r})
(expected,) = torch.autograd.grad(model(x), model.weight)
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(x[torch.distributed.get_rank(), None]).backward()
torch.testing.assert_close(model.weight.grad, expected)
torch.distributed.destroy_process_group()
""")
    run = python("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script)
    assert run.returncode == 0, run.stderr


def test_value_range_is_required_and_checked_once(net, photos):
    with pytest.raises(TypeError, match="value_range"):
        vggnet.LPIPS()
    loss, (x, y) = vggnet.PerceptualLoss("relu1_1", model=net, **UNIT), photos
    for target, advice in ((y * 255, r"\(0, 255\)"), (y * 2 - 1, r"\(-1, 1\)"), (y * 5 - 2.5, "normalised")):
        with pytest.raises(vggnet.VGGError, match=advice):
            loss(x, target)
    assert loss(x * 9, y) > 0
    assert loss(x, y * 9) > 0


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ("relu9_9", {}, "choose from conv1_1, relu1_1"),
        ("gatys", {}, "choose from johnson"),
        ([], {}, "at least one layer"),
        ({"relu1_1": -1}, {}, "weight of relu1_1"),
        ("relu1_1", {"distance": "cosine"}, "choose from l1"),
        ("relu1_1", {"style_distance": "gram"}, "no style_distance 'gram'"),
        ("relu1_1", {"epsilon": 0}, "epsilon"),
        ("relu1_1", {"reduction": "batchmean"}, "choose from mean, sum, none"),
        ("relu1_1", {"pooling": "min"}, "choose from max"),
        ("relu1_1", {"value_range": (1, 0)}, "value_range"),
        ("relu1_1", {"memory": "2GB"}, "bytes"),
    ],
)
def test_wrong_options(net, layers, options, message):
    with pytest.raises(vggnet.VGGError, match=message):
        vggnet.PerceptualLoss(layers, model=net, **UNIT | options)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((1, 3, 12, 40), (1, 3, 12, 40), r"too small for relu5_3.*16x16.*fit are conv1_1.*relu4_3$"),
        ((1, 3, 20, 20), (1, 3, 20, 21), "20x20 and the target 20x21"),
        ((2, 3, 20, 20), (3, 3, 20, 20), "3 targets for 2"),
        ((1, 20, 20, 3), (1, 20, 20, 3), "shape"),
        ((1, 5, 3, 20, 20), (1, 5, 3, 20, 20), "slices of a video or volume come after the channels"),
        ((2, 3, 3, 20, 20), (3, 3, 2, 20, 20), "match their slices"),
        ((3, 20, 20), (3, 20, 20), "shape"),
    ],
)
def test_wrong_pictures(pretrained, x, y, message):
    with pytest.raises(vggnet.VGGError, match=message):
        pretrained["lpips"](torch.rand(x), torch.rand(y))


@pytest.mark.parametrize("metric", [vggnet.LPIPS, vggnet.DISTS])
def test_the_metrics_take_only_the_weights_that_they_were_calibrated_on(metric, net, photos):
    trunk = loss_peers.features()
    expected = metric(**UNIT)(*photos)
    assert torch.equal(metric(model=trunk, **UNIT)(*photos), expected)
    assert relative_error(metric(model=copy.deepcopy(trunk).bfloat16(), **UNIT)(*photos), expected) < 0.01
    with pytest.raises(vggnet.VGGError, match=r"calibrated on VGG-16.*other layers"):
        metric(model=net, **UNIT)
    with pytest.raises(vggnet.VGGError, match="takes another input"):
        metric(model=trunk, convention="x/255", **UNIT)
    trunk[26].weight.data = trunk[26].weight + 0.02 * trunk[26].weight.std() * torch.randn_like(trunk[26].weight)
    with pytest.raises(vggnet.VGGError, match="other weights, as in conv5_2"):
        metric(model=trunk, **UNIT)
