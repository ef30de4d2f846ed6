from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import CAT, random_net, write_noise

import vggnet


@pytest.fixture
def show(command, small_model):
    return lambda *arguments: command("show", *arguments, "--model", small_model)


def test_it_writes_the_figure_and_the_arrays_of_the_python_call(show, small_model):
    options = "--layer", "relu2_1", "--layer", "fc8", "--channels", "5,0-1", "--out", "m.png", "--arrays", "m.npz"
    assert show("maps", CAT, *options) == (0, "m.png\nm.npz\n", "")
    expected = vggnet.show("maps", CAT, layer=["relu2_1", "fc8"], channels=[5, 0, 1], model=small_model)
    assert {name: array.tolist() for name, array in np.load("m.npz").items()} == {
        name: array.tolist() for name, array in expected.arrays.items()
    }
    assert [text.get_text() for text in expected.figure.axes[0].texts[-3:]] == ["fox", "ant", "bee"]
    assert np.asarray(Image.open("m.png")).std() > 20
    assert show("maps", CAT, *options)[0] == 2 and show("maps", CAT, *options, "--overwrite")[0] == 0


@pytest.mark.parametrize("name, start", [("f.JPG", b"\xff\xd8"), ("f.svg", b"<?xml"), ("f.pdf", b"%PDF")])
def test_the_extension_sets_the_format(show, name, start):
    assert show("filters", "--out", name)[0] == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_search_goes_on_past_a_broken_image(show):
    write_noise(Path("photos/good.png"))
    Path("photos/bad.png").write_text("no")
    status, _, error = show("units", "photos", CAT, "--layer", "relu2_1", "--out", "p.png", "--arrays", "p.npz")
    assert status == 1 and error.startswith("vgg: photos/bad.png: ")
    assert {"photos/good.png", str(CAT)} <= set(np.load("p.npz")["relu2_1_paths"].ravel())


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["weights"], "choose from filters, maps, saliency"),
        (["maps"], "maps needs an image"),
        (["maps", CAT, CAT], "maps takes one image"),
        (["maps", "absent.jpg"], "absent.jpg: no such file"),
        (["maps", "."], "a folder, not an image"),
        (["filters", CAT], "filters takes no image"),
        (["maps", CAT, "--steps", 3], "maps takes no steps"),
        (["units", CAT, "--seed", 3], "units with images takes no seed"),
        (["units", "."], "there are no images"),
        (["units", "absent"], "no image could be read (absent: no such file"),
        (["dream", CAT, "--layer", "relu9"], "no layer 'relu9': choose from conv1_1"),
        (["units", "--layer", "relu1_1", "--channels", "4"], "from 0 to 3, not 4"),
        (["units", "--channels", "3-1"], "as in 3,10-12"),
        (["units", "--channels", "0-999999999"], "from 1 to 1,024 channels"),
        (["units", "--class", "cat", "--layer", "relu1_1"], "give either classes"),
        (["units", "--steps", 0], "steps must be a whole number from 1"),
        (["saliency", CAT, "--class", "cot"], "cot"),
        (["saliency", CAT, "--method", "lime"], "choose from gradient"),
        (["saliency", CAT, "--scale", 64], "use a larger scale"),
        (["saliency", CAT, "--layer", "relu1_1", "--layer", "relu2_1"], "takes one layer"),
        (["inversion", CAT, "--scale", 5000], "from 1 to 2048"),
        (["maps", CAT, "--arrays", "m.txt"], "must end in .npz"),
    ],
)
def test_a_mistake_gets_one_line(show, arguments, message):
    status, printed, error = show(*arguments, "--out", "out.png")
    assert (status, printed, error.count("\n")) == (2, "", 1) and message in error
    assert not Path("out.png").exists()


def test_a_class_name_stays_text_in_the_figure():
    net = random_net(width=1 / 16, size=32, labels=[r"$\nonsense$", "猫\n"])
    shown = vggnet.show("maps", CAT, model=net, classes=[0, 1])
    assert [text.get_text() for text in shown.figure.axes[0].texts[1:]] == [r"$\nonsense$", r"\u732b\n"]
    assert shown._repr_png_().startswith(b"\x89PNG")
