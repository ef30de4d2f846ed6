"""The tasks on images in memory, on torchvision's VGGs, and on models that do not take RGB."""

import io
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from support import CAT, MEAN, STD, random_net, relative_error, rescaled, roughen, write_noise
from torch import nn
from torchvision.models.vgg import VGG, make_layers
from torchvision.transforms import functional

import vggnet
from vggnet import images
from vggnet.weights import Convention

SMALL = {"width": 1 / 16, "size": 32, "labels": ["a", "b", "c"]}


class Stream(io.RawIOBase):
    """Gives its bytes once, as a download does."""

    def __init__(self, content):
        self.readinto = io.BytesIO(content).readinto


def probabilities(predictions):
    return [prediction.probability for prediction in sorted(predictions)]


@pytest.fixture
def folder(tmp_path):
    for index in range(9):
        write_noise(tmp_path / "data" / "abc"[index % 3] / f"{index}.png", index, np.roll((200, 60, 60), index))
    return tmp_path / "data"


class TestImagesInMemory:
    @pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO, Stream])
    def test_they_give_what_the_path_gives(self, wrap):
        net = random_net(**SMALL)
        classifier, content = vggnet.Classifier(net, scales=[32, 48]), CAT.read_bytes()
        assert np.array_equal(images.read(wrap(content)), Image.open(CAT))
        assert classifier(wrap(content)) == classifier(CAT)
        assert classifier([wrap(content), wrap(content)]) == [classifier(CAT)] * 2
        assert vggnet.Locator(net)(wrap(content)) == vggnet.Locator(net)(CAT)
        assert np.array_equal(*(vggnet.embed(one, net).descriptors for one in (wrap(content), CAT)))

    def test_an_open_file_is_left_as_it_was(self):
        classifier = vggnet.Classifier(random_net(**SMALL), threads=2)
        with tempfile.NamedTemporaryFile() as file:  # which is no `IOBase`
            end = file.write(CAT.read_bytes())
            assert [classifier(file), *classifier([file] * 4)] == [classifier(CAT)] * 5
            assert file.tell() == end

    def test_a_bad_one_gives_its_cause_and_stops_nothing(self):
        with CAT.open() as text, CAT.open("rb") as closed:
            closed.close()
            pictures = [text, closed, CAT.read_bytes()[:2000], b"words", CAT]
            *errors, last = (result for _, result in vggnet.Classifier(random_net(**SMALL)).each(pictures))
        for error, cause in zip(errors, ['mode "rb"', "closed file", "truncated", "not an image"], strict=True):
            assert isinstance(error, vggnet.PictureError) and cause in str(error)
        assert len(last) == 3


def torchvision_vgg(side=7, batch_norm=False):
    with torch.device("meta"):
        vgg = VGG(nn.Identity(), init_weights=False)
    vgg.features = make_layers([4, "M", 8, "M", 8, 8, "M", 8, 8, "M", 8, 8, "M"], batch_norm)
    vgg.avgpool = nn.AdaptiveAvgPool2d((side, side))
    vgg.classifier = nn.Sequential(nn.Linear(8 * side**2, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 3))
    for weight in vgg.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)
    return roughen(vgg)


class TestTorchvision:
    @pytest.mark.parametrize(("side", "size", "batch_norm"), [(7, 224, False), (2, 64, True), (1, 224, False)])
    def test_a_classifier_gives_its_probabilities(self, side, size, batch_norm):
        vgg = torchvision_vgg(side, batch_norm)
        vgg.classifier.append(nn.LogSoftmax(1))
        expected = vgg(functional.normalize(functional.center_crop(rescaled(CAT, size), size), MEAN, STD)[None]).exp()
        classifier = vggnet.Classifier(vgg)
        for weight in vgg.parameters():
            weight.zero_()  # which the snapshot must not see
        assert relative_error(probabilities(classifier(CAT)), expected[0]) < 1e-5

    def test_load_copies_it_with_the_papers_names(self):
        vgg, x = torchvision_vgg(), torch.rand(1, 3, 224, 224)
        net = vggnet.load(vgg, convention="bgr:x/255")
        assert relative_error(net(x), vgg(x.flip(1))) < 1e-5
        assert (net.architecture.name, net.architecture.names[-1]) == ("vgg11", "fc8")
        assert torch.equal(net.conv3_2.weight, vgg.features[8].weight)
        assert net.conv3_2.weight.data_ptr() != vgg.features[8].weight.data_ptr()

    def test_a_grey_one_needs_its_convention(self):
        vgg, x = torchvision_vgg(2), torch.rand(1, 1, 64, 64)
        vgg.features[0] = nn.Conv2d(1, 4, 3, padding=1)
        with pytest.raises(vggnet.VGGError, match=r"1 input channel.*convention"):
            vggnet.load(vgg)
        assert relative_error(vggnet.load(vgg, convention="x/127.5-1")(x), vgg(2 * x - 1)) < 1e-5

    def test_a_loss_takes_its_features(self):
        features, (x, y) = torchvision_vgg().features[:5], torch.rand(2, 1, 3, 16, 16)
        expected = (features(functional.normalize(x, MEAN, STD)) - features(functional.normalize(y, MEAN, STD))).abs()
        found = vggnet.PerceptualLoss("relu2_1", value_range=(0, 1), model=features)(x, y)
        assert relative_error(found, expected.mean()) < 1e-5

    def test_every_task_takes_it_as_its_file(self, folder, tmp_path):
        vgg, file = torchvision_vgg(2), tmp_path / "vgg.safetensors"
        vggnet.save(vggnet.load(vgg), file)
        tasks = [
            lambda model: vggnet.Locator(model)(CAT),
            lambda model: vggnet.embed(CAT, [model, model]).descriptors.tolist(),
            lambda model: vggnet.stylize(CAT, CAT, size=48, steps=1, model=model).tobytes(),
            lambda model: vggnet.train_svm(folder, tmp_path / "svm.safetensors", model),
        ]
        for task in tasks:
            assert task(vgg) == task(file)

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            (lambda vgg: vgg.features.__setitem__(1, nn.LeakyReLU()), r"features\.1 is LeakyReLU"),
            (lambda vgg: vgg.features[0].register_forward_hook(print), r"features\.0 has a hook"),
            (lambda vgg: setattr(vgg, "avgpool", nn.AdaptiveMaxPool2d(7)), "avgpool is AdaptiveMaxPool2d"),
            (lambda vgg: setattr(vgg, "avgpool", nn.AdaptiveAvgPool2d((1, 49))), "avgpool is AdaptiveAvgPool2d"),
            (lambda vgg: setattr(vgg, "__class__", type("Mine", (VGG,), {"forward": lambda _, x: x})), "not Mine"),
        ],
    )
    def test_what_it_would_compute_otherwise_is_refused(self, change, cause):
        change(vgg := torchvision_vgg())
        with pytest.raises(vggnet.VGGError, match=cause):
            vggnet.Classifier(vgg)


class TestChannels:
    def test_grey_is_pillows(self):
        pixels = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
        assert np.array_equal(images.with_channels(pixels, 1)[..., 0], Image.fromarray(pixels).convert("L"))

    def test_a_grey_model_gets_grey_pixels_beside_a_colour_one(self):
        grey, rgb = random_net(**SMALL, in_channels=1, init="glorot"), random_net(**SMALL, init="glorot")
        crop = functional.center_crop(functional.resize(Image.open(CAT), 36), 32)
        scores = torch.cat([grey(functional.to_tensor(crop.convert("L"))[None]), rgb(functional.to_tensor(crop)[None])])
        assert relative_error(probabilities(vggnet.Classifier([grey, rgb])(CAT)), scores.softmax(1).mean(0)) < 1e-6
        found = vggnet.embed(crop, grey, layer="relu1_1", scales=32, mirror=False, normalise=False).descriptors
        expected = grey.activations(functional.to_tensor(crop.convert("L"))[None], "relu1_1")["relu1_1"].mean((2, 3))
        assert relative_error(found, expected) < 1e-5

    def test_on_a_grey_photo_the_tasks_agree_with_the_colour_model(self, folder):
        rgb, photo = random_net(**SMALL), Image.open(CAT).convert("L")
        style = photo.rotate(180).resize((50, 50))
        rgb.convention = Convention((0.5,) * 3, (0.25,) * 3)  # so that the padding is grey too
        tasks = [
            lambda model: vggnet.Locator(model, scales=96).heat(photo, "b"),
            lambda model: vggnet.Classifier(model).score_map(photo, 64),
            lambda model: np.array(vggnet.stylize(CAT, style, size=48, steps=2, model=model, keep_colours=True)),
        ]
        for task in tasks:
            assert relative_error(task(vggnet.load(rgb, in_channels=1)), task(rgb)) < 1e-3
        assert len(vggnet.evaluate(folder, vggnet.load(rgb, in_channels=1)).outcomes) == 9

    @pytest.mark.parametrize(
        "task",
        [
            vggnet.Classifier,
            vggnet.Embedder,
            vggnet.Locator,
            lambda net: vggnet.preprocess(CAT, net),
            lambda net: vggnet.stylize(CAT, CAT, model=net),
        ],
    )
    def test_channels_that_no_image_has_are_refused(self, task):
        with pytest.raises(vggnet.VGGError, match="takes 4 channels, and an image gives 3, or 1"):
            task(random_net(**SMALL, in_channels=4))
