import io
import itertools
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import CAT, random_net, relative_error
from torchvision.transforms import functional

import vggnet
from vggnet.cli import output


@pytest.fixture(scope="module")
def classifier(small_model):
    return vggnet.Classifier(small_model)


def test_probabilities_are_the_modules_on_torchvisions_crop(classifier, small_model):
    x = functional.to_tensor(functional.center_crop(functional.resize(Image.open(CAT), 256), 224))
    expected = vggnet.load(small_model)(x[None])[0].softmax(0).sort(descending=True)
    predictions = classifier(CAT, top=100)
    assert [p.index for p in predictions] == expected.indices.tolist()
    assert [p.label for p in predictions] == [classifier.labels[i].name for i in expected.indices]
    assert relative_error([p.probability for p in predictions], expected.values) < 1e-5


def test_paths_images_and_arrays_alone_or_together(classifier):
    pixels = np.asarray(Image.open(CAT))
    pictures = [CAT, str(CAT), Image.open(CAT), pixels, pixels / 255]
    expected = classifier(CAT)
    assert len(expected) == 5
    assert [classifier(picture) for picture in pictures] == [expected] * 5
    assert classifier(pictures * 8) == [expected] * 40
    assert classifier(np.stack([pixels] * 2)) == [expected] * 2
    assert classifier([]) == []


def test_a_bad_image_is_named_and_shifts_no_other(classifier):
    with pytest.raises(vggnet.PictureError, match=r"missing\.jpg: no such file"):
        classifier([CAT, "missing.jpg"])
    with pytest.raises(vggnet.PictureError, match=r"image 0: .*Tensor"):
        classifier(torch.rand(3, 224, 224))
    noise = np.random.default_rng(0).random((50, 50, 3))
    results = [result for _, result in classifier.each([CAT, "missing.jpg", noise])]
    assert results[::2] == [classifier(CAT), classifier(noise)]
    assert isinstance(results[1], vggnet.PictureError)


@pytest.mark.parametrize(
    ("picture", "cause"), [(np.zeros(()), r"shape \(\)"), (b"", "is empty"), (io.BytesIO(), "is empty"), (7, "not int")]
)
def test_what_is_no_image_is_not_taken_for_many(classifier, picture, cause):
    with pytest.raises(vggnet.PictureError, match=cause):
        classifier(picture)


def test_wrong_numbers_are_refused_before_any_image(classifier, small_model):
    locator = vggnet.Locator(small_model)
    for call in (
        lambda: classifier.each([], top=0),
        lambda: classifier.each([], top=2.5),
        lambda: classifier.score_map("missing.jpg", scale=0),
        lambda: classifier.score_map("missing.jpg", member=1),
        lambda: locator.each([], top=0),
        lambda: locator.each([], classes=1.5),
        lambda: locator.each([], classes=["ant", 7]),
    ):
        with pytest.raises(vggnet.VGGError, match="must be a whole number"):
            call()
    assert len(classifier(CAT, np.int64(2))) == 2


def test_an_endless_stream_is_read_as_it_goes(classifier):
    assert next(classifier.each(itertools.repeat(CAT))) == (CAT, classifier(CAT))


def test_diverged_weights_give_no_answer(tmp_path):
    net = random_net(width=0.1)
    net.conv2_1.bias[0] = torch.nan
    vggnet.save(net, tmp_path / "model")
    with pytest.raises(vggnet.VGGError, match="not finite"):
        vggnet.Classifier(tmp_path / "model")(CAT)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("[red]é.JPG", "inner/\x1b[2J.jpeg", os.fsdecode(b"\xff.jpg")):
        shutil.copy(CAT, tmp_path / name)
    (tmp_path / "notes.txt").write_text("not a picture")
    return tmp_path


def test_the_table_keeps_names_as_text(command, folder, small_model, classifier):
    status, out, err = command("classify", folder, "--model", small_model, "--top", 1)
    best = classifier(CAT)[0]
    assert (status, err) == (0, "")
    assert out.count(f"{best.probability:.1%}  {best.label}\n") == 3
    assert "[red]é.JPG\n" in out
    assert "\x1b" not in out


def test_json_reports_an_unreadable_file_and_goes_on(command, folder, small_model, classifier):
    (folder / "broken.png").write_bytes(b"oops")
    status, out, err = command("classify", folder, "--model", small_model, "--json")
    entries = json.loads(out)
    assert status == 1
    assert re.search(r"broken\.png: not an image", err)
    assert [entry["path"] for entry in entries if "error" in entry] == [str(folder / "broken.png")]
    expected = [prediction._asdict() for prediction in classifier(CAT)]
    assert [entry["predictions"] for entry in entries if "error" not in entry] == [expected] * 3


def test_a_long_run_logs_its_progress_on_stderr(monkeypatch, capsys):
    monkeypatch.setattr(output, "LOG_SECONDS", 0)
    assert list(output.progress("abc", total=3)) == ["a", "b", "c"]
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 3)
    assert "2/3" in printed.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Missing argument"),
        ([CAT, "--top", 0], "--top"),
        ([CAT, "--model", "vgg17"], "vgg19_bn"),
        (["."], "no images"),
    ],
)
def test_a_wrong_call_gets_one_line(command, arguments, cause):
    status, out, err = command("classify", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_network_serves_like_its_file(small_model):
    net = vggnet.load(small_model)
    expected = vggnet.Classifier(small_model)(CAT)
    for model in (net, vggnet.freeze(net), [net, small_model]):
        assert vggnet.Classifier(model)(CAT) == expected
    assert vggnet.Locator(net)(CAT) == vggnet.Locator(small_model)(CAT)
    assert np.array_equal(vggnet.embed(CAT, net).descriptors, vggnet.embed(CAT, small_model).descriptors)
    with pytest.raises(vggnet.VGGError, match=f"too small: {re.escape(net.architecture.name)} needs"):
        vggnet.Classifier(net, scales=100)
