"""Properties of the boxes' geometry and of their merging."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

import vggnet
from vggnet import images
from vggnet.architecture import build
from vggnet.images import boxes
from vggnet.images.protocols import METHODS, Protocol
from vggnet.tasks.locate.heat import stitch
from vggnet.tasks.locate.regression import merge, regressed_box
from vggnet.training.data.augment import Augmentation, RandomCrop, crop_pixels
from vggnet.training.data.batches import box_targets
from vggnet.training.settings import Recipe

sizes = st.tuples(st.integers(40, 150), st.integers(40, 150))
shares = st.floats(0, 0.999)
protocols = st.builds(Protocol, st.sampled_from(list(METHODS)), st.sampled_from([(64,), (70, 101)]), st.booleans())


@st.composite
def boxes_in(draw, size):
    left, top = (draw(st.integers(0, side - 12)) for side in size)
    return left, top, draw(st.integers(left + 12, size[0])), draw(st.integers(top + 12, size[1]))


scenes = sizes.flatmap(lambda size: st.tuples(st.just(size), boxes_in(size)))
crowds = st.lists(st.tuples(boxes_in((40, 40)), st.sampled_from([0.5, 1.0, 3.0])), min_size=1, max_size=20)


def picture_of(size, box):
    picture = Image.new("RGB", size)
    picture.paste((255, 255, 255), box)
    return picture


def assert_shows(view, box):
    """The white pixels lie where the box says, to the pixel that rescaling blurs."""
    visible = box.clip(0, view.shape[1::-1] * 2)
    rows, columns = np.nonzero(view[..., 0] > 127)
    if boxes.sides(visible).min() > 2:
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(visible, abs=1)
    elif boxes.sides(visible).min() <= 0:
        assert len(rows) == 0


@given(scenes, st.builds(RandomCrop, st.integers(64, 120), shares, shares, st.booleans()))
def test_a_box_follows_its_pixels_through_rescaling_cropping_and_flipping(scene, crop):
    size, box = scene
    rescaled = images.rescale(picture_of(size, box), crop.scale)
    frame = Augmentation(Recipe(), 64, [], []).frame(crop, rescaled.size)
    assert_shows(crop_pixels(np.asarray(rescaled), frame), frame.into(box, size))
    assert frame.out_of(frame.into(box, size), size) == pytest.approx(box, abs=1e-9)


@settings(max_examples=25)
@given(scenes, protocols)
def test_a_box_follows_its_pixels_into_every_view(scene, protocol):
    size, box = scene
    for frames in protocol.frames(size, 64):
        pixels = np.asarray(images.rescale(picture_of(size, box), min(frames[0].size)))
        for frame in frames:
            assert_shows(frame.cut(pixels), frame.into(box, size))


@pytest.mark.parametrize("name", ["vgg11", "vgg16_c", "alexnet", "repvgg_a0"])
def test_positions_are_centred_on_what_they_see(name):
    net = vggnet.create(name, width=1 / 16, head=False).eval()
    architecture, x = net.architecture, torch.rand(1, 3, 300, 330, dtype=torch.float64, requires_grad=True)
    layers = architecture.layers[:6]
    for key, module in net.named_children():
        if isinstance(module, torch.nn.MaxPool2d):
            setattr(net, key, torch.nn.AvgPool2d(module.kernel_size, module.stride, module.padding))
    for parameter in net.double().parameters():
        parameter.data.fill_(1)
    net.activations(x + 1, layers[-1].name)[layers[-1].name][0, 0, 9, 12].backward()
    rows, columns = x.grad[0, 0].nonzero().T
    middle = [(columns.min() + columns.max() + 1) / 2, (rows.min() + rows.max() + 1) / 2]
    assert boxes.centres(layers, 10, 13)[9, 12].tolist() == middle


@settings(max_examples=25)
@given(scenes, protocols, st.sampled_from(["single-class", "per-class"]))
def test_a_network_that_gives_its_targets_in_every_window_gives_the_box(scene, protocol, regression):
    (size, box), architecture = scene, build("vgg11", size=64, classes=3, regression=regression)
    views = []
    for frame in (frame for frames in protocol.frames(size, 64) for frame in frames):
        outputs = np.zeros(architecture.shapes(frame.height, frame.width)["fc8"], np.float32)
        for (row, column), _ in np.ndenumerate(outputs[0]):
            window = frame.into(box, size) - 32 * np.array([column, row] * 2)
            target = box_targets(window[None], [2], np.array([[32.0, 32]]), 64)
            outputs[architecture.box_channels[2], row, column] = target[0, 2:]
        views.append((frame, {"fc8": outputs}))
    assert regressed_box([(architecture, views)], 2, size) == pytest.approx(box, abs=1e-3)


@settings(max_examples=25)
@given(sizes, protocols)
def test_maps_of_views_are_painted_where_the_views_lie(size, protocol):
    architecture, views = build("vgg11"), []
    for frame in (frame for frames in protocol.frames(size, 64) for frame in frames):
        places = boxes.centres(architecture.up_to("relu2_1"), frame.height // 2, frame.width // 2)
        views.append((frame, frame.out_of(np.tile(places, 2), size)[..., :2].transpose(2, 0, 1)))
    rows, columns = np.ix_(*(range(side // 2 - 8, side // 2 + 8) for side in size[::-1]))
    x, y = stitch(architecture, "relu2_1", views, size)[:, rows, columns]
    assert max(abs(x - 0.5 - columns).max(), abs(y - 0.5 - rows).max()) < 1.5  # at a view's edge its last value holds


def test_each_position_answers_for_the_object_that_it_lies_in():
    objects, centres = (
        np.array([[0, 0, 100, 224.0], [150, 80, 210, 140]]),
        np.array([[50, 112.0], [180, 110], [125, 0]]),
    )
    targets = box_targets(objects, [4, 1], centres, 224)
    assert targets[:2, 0].tolist() == [4, 1] and targets[:, 1] == pytest.approx([0.5, 0.5, 0], abs=1e-3)
    assert boxes.decode(targets[:2, 2:], centres[:2], 224) == pytest.approx(objects, abs=1e-4)


@given(crowds)
def test_overlap_is_torchvisions(crowd):
    given = np.array([box for box, _ in crowd], float)
    assert boxes.iou(given[:, None], given) == pytest.approx(box_iou(torch.tensor(given), torch.tensor(given)).numpy())


@given(crowds, st.randoms())
def test_merging_does_not_depend_on_order(crowd, random):
    merged, ratings = merge(*zip(*crowd, strict=True))
    again = merge(*zip(*random.sample(crowd, len(crowd)), strict=True))
    assert (merged.tolist(), ratings.tolist()) == (again[0].tolist(), again[1].tolist())
    assert np.triu(boxes.iou(merged[:, None], merged), 1).max() <= 0.5
    assert ratings.tolist() == sorted(ratings, reverse=True) and ratings.sum() == sum(rating for _, rating in crowd)
    assert ratings @ merged == pytest.approx(sum(rating * np.array(box) for box, rating in crowd))


def test_boxes_that_agree_outweigh_a_better_one():
    merged, ratings = merge([[50, 50, 90, 90], [0, 0, 20, 20], [0, 0, 24, 20]], [3, 1, 3])
    assert (merged.tolist(), ratings.tolist()) == ([[0, 0, 23, 20], [50, 50, 90, 90]], [4, 3])


def test_heat_maps_follow_the_pixel_range(small_model, tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (256, 256))
    Image.fromarray(grey.astype(np.uint8)).save(tmp_path / "bytes.png")
    Image.fromarray((grey * 16).astype(np.uint16)).save(tmp_path / "deep.png")
    expected = vggnet.Locator(small_model).heat(tmp_path / "bytes.png", 0, "layer-cam")
    found = vggnet.Locator(small_model, pixel_range=(0, 255 * 16)).heat(tmp_path / "deep.png", 0, "layer-cam")
    assert expected.max() == 1
    np.testing.assert_allclose(found, expected, atol=1e-5)
