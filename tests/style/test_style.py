import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from imagecodecs import cms_profile, tiff_encode
from PIL import Image
from support import CAT, relative_error
from torchvision.transforms.functional import to_tensor

import vggnet
from vggnet import images
from vggnet.cli import stylize
from vggnet.style import Interrupted, StyleTransfer, sizes
from vggnet.weights.formats import native

QUICK = {"size": 64, "steps": 12}


def stripes(colour, size=(70, 50)):
    return (np.indices(size[::-1]).sum(0)[..., None] // 3 % 2 * np.array(colour)).astype(np.uint8)


RED, BLUE = stripes((255, 40, 40)), stripes((40, 40, 255), (40, 90))


def redness(picture):
    red, _, blue = np.asarray(picture).mean((0, 1))
    return red - blue


def test_the_loss_falls_and_progress_reaches_the_end():
    steps = []
    picture = vggnet.stylize(CAT, np.asarray(Image.open(CAT))[:99, :99], on_step=steps.append, **QUICK)
    assert picture.size == steps[-1].size == (64, 43)
    assert steps[-1].loss < steps[0].loss / 2
    assert [step.done for step in steps] == pytest.approx(np.arange(1, 13) / 12)
    assert steps[-1].picture() == picture


def test_blending_lies_between_the_styles():
    red, both, blue = (vggnet.stylize(CAT, [RED, BLUE], blend=blend, **QUICK) for blend in ([1, 0], None, [0, 1]))
    assert redness(red) > redness(both) > redness(blue)
    assert red == vggnet.stylize(CAT, RED, **QUICK)


def small_cat():
    return Image.open(CAT).resize((64, 43), Image.Resampling.LANCZOS)


def test_less_strength_keeps_more_of_the_content():
    loss = vggnet.PerceptualLoss("relu4_2", distance="l2", value_range=(0, 1))
    pictures = small_cat(), *(vggnet.stylize(CAT, BLUE, strength=strength, **QUICK) for strength in (0.01, 1))
    photo, weak, strong = (to_tensor(picture)[None] for picture in pictures)
    assert loss(weak, photo) < loss(strong, photo) / 2


def test_keeping_colours():
    pictures = small_cat(), *(vggnet.stylize(CAT, BLUE, keep_colours=keep, **QUICK) for keep in (False, True))
    photo, *results = (np.asarray(picture.convert("YCbCr"), float) for picture in pictures)
    taken, kept = (np.abs(result - photo).mean((0, 1)) for result in results)
    assert kept[1:].max() < 2 < 5 < kept[0]
    assert taken[1:].max() > 4 * kept[1:].max()


def test_weights_of_another_scale_give_the_same_image():
    net = vggnet.load(head=False).requires_grad_(False)
    expected = np.asarray(vggnet.stylize(CAT, BLUE, model=net, size=64, steps=3))
    for name, parameter in net.named_parameters():
        parameter *= 64 if name.endswith("bias") or name.startswith("conv1_1") else 1
    with torch.inference_mode():
        assert relative_error(np.array(vggnet.stylize(CAT, BLUE, model=net, size=64, steps=3)), expected.copy()) < 1e-3


def test_sizes():
    levels = sizes.schedule((4000, 3000), 512, None)
    assert [size for size, _ in levels] == [(128, 96), (181, 136), (256, 192), (362, 272), (512, 384)]
    assert min(sizes.schedule((3000, 200), 1000, 1)[0][0]) >= sizes.MIN_SIDE
    assert sizes.style_size((800, 200), (100, 100), 1) == (200, 50)
    assert sizes.style_size((800, 200), (1600, 1600), 3) == (4800, 1200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 40}, "each side needs 32"),
        ({"size": "64"}, "size must be from 1 "),
        ({"steps": 0}, "steps must be from 1 "),
        ({"size": 90_000}, "once stylised"),
        ({"style_scale": 9000}, "style scale"),
        ({"strength": float("nan")}, "strength"),
        ({"blend": [1, 2]}, "1 styles"),
        ({"seed": -1}, "seed"),
        ({"mask": np.ones((50, 50))}, "the mask is 50x50 and the photo 451x300"),
        ({"init": RED.transpose(1, 0, 2)}, "the init image is 50x70"),
        ({"mask": np.zeros((30, 45))}, "nothing to paint"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(vggnet.VGGError, match=message):
        vggnet.stylize(CAT, RED, **options)


def test_a_thin_photo_and_too_little_memory_are_explained(small_model):
    with pytest.raises(vggnet.VGGError, match="each side needs 32"):
        vggnet.stylize(stripes((9, 9, 9), (2, 5000)), RED)
    with pytest.raises(vggnet.VGGError, match="too little memory: use a smaller size"):
        vggnet.stylize(CAT, RED, size=64, model=small_model, on_step=lambda step: np.empty(2**60, np.uint8))


def test_a_failed_preview_does_not_lose_the_image(small_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stylize, "check_output", lambda *_: None)  # as if the folder went after the check
    options = {"size": 64, "steps": 1, "model": small_model, "threads": torch.get_num_threads()}
    monkeypatch.setattr(images, "configure_pillow", lambda: None)
    stylize.stylize([CAT, CAT], tmp_path / "out.png", preview=tmp_path / "gone/preview.png", **options)
    assert "cannot write" in capsys.readouterr().err
    assert Image.open(tmp_path / "out.png").size == (64, 43)


def test_ctrl_c_in_python_carries_the_image():
    with pytest.raises(Interrupted) as stop:
        vggnet.stylize(CAT, RED, size=300, on_step=lambda step: signal.raise_signal(signal.SIGINT))
    assert stop.value.picture.size == (300, 200)


def test_the_command(command, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    out, preview = tmp_path / "out.PNG", tmp_path / "preview.jpg"
    _, printed, _ = command("stylize", CAT, CAT, "--out", out, "--size", 64, "--steps", 2, "--preview", preview)
    assert printed == f"{out}: 64x43\n"
    assert Image.open(out).size == Image.open(preview).size == (64, 43)
    assert "exists" in command("stylize", CAT, CAT, "--out", out)[2]
    assert "must end in" in command("stylize", CAT, CAT, "--out", tmp_path / "out.gif")[2]


def test_ctrl_c_in_the_command_keeps_the_image(tmp_path):
    out, preview = tmp_path / "out.png", tmp_path / "preview.png"
    command = [sys.executable, "-m", "vggnet", "stylize", CAT, CAT, "--out", out, "--preview", preview]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not preview.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("has the image so far\n")
    assert process.returncode == 130
    assert Image.open(out).size == (512, 341)


LEFT = np.broadcast_to(np.arange(64) < 32, (43, 64))


class TestMasksAndTransparency:
    def test_only_the_mask_is_painted_and_grey_paints_half(self):
        photo = np.asarray(small_cat(), int)
        full, half = (np.asarray(vggnet.stylize(CAT, BLUE, mask=mask, **QUICK)) for mask in (LEFT, LEFT / 2))
        assert np.array_equal(full[~LEFT], photo[~LEFT])
        assert redness(full[:, :32]) < redness(photo[:, :32]) - 20
        assert np.abs(half - photo).mean() == pytest.approx(np.abs(full - photo).mean() / 2, rel=0.2)

    def test_the_loss_looks_only_within_the_mask(self):
        """The left is the style already, and the right is far from it."""
        style, mask = stripes((255, 40, 40), (256, 32)), np.broadcast_to(np.arange(256) < 64, (32, 256))
        photo, steps = np.where(np.arange(256)[:, None] < 160, style, np.uint8(255)), []
        for own in (mask, None):
            vggnet.stylize(photo, style, mask=own, size=256, steps=1, on_step=steps.append)
        assert steps[0].loss / mask.mean() < steps[1].loss / 3

    def test_masks_as_people_save_them(self, small_model, tmp_path):
        Image.fromarray(LEFT).save(tmp_path / "bits.png")
        Image.fromarray(LEFT.astype(np.uint8)).save(tmp_path / "ones.png")
        cut_out = np.dstack([np.asarray(small_cat()), LEFT * np.uint8(255)])
        masks = LEFT, LEFT.astype(int), LEFT * np.uint16(65535), cut_out, *tmp_path.iterdir()
        first, *others = (vggnet.stylize(CAT, BLUE, mask=mask, size=64, steps=2, model=small_model) for mask in masks)
        assert others == [first] * 5

    def test_alpha_is_kept_and_hidden_colours_do_not_count(self, small_model):
        alpha = LEFT * np.linspace(40, 255, 43, dtype=np.uint8)[:, None]
        photos = [np.dstack([np.asarray(small_cat()) * keep[..., None], alpha]) for keep in (LEFT, LEFT | True)]
        first, second = (vggnet.stylize(photo, BLUE, size=64, steps=2, model=small_model) for photo in photos)
        assert first == second
        assert np.array_equal(first.getchannel("A"), alpha)

    def test_files_keep_alpha_or_say_so(self, command, small_model, monkeypatch):
        monkeypatch.setattr("torch.set_num_threads", lambda count: None)
        Image.fromarray(np.dstack([np.asarray(small_cat()), LEFT * np.uint8(255)])).save("photo.png")
        arguments = "stylize", "photo.png", CAT, "--size", 64, "--steps", 1, "--model", small_model, "--out"
        for name in ("out.png", "out.webp", "out.tif"):
            assert command(*arguments, name)[0] == 0
            assert np.array_equal(Image.open(name).getchannel("A"), LEFT * 255)
        with pytest.warns(UserWarning, match="cannot hold transparency"):
            StyleTransfer("photo.png", CAT, model=small_model).check_output("out.jpg")
        assert command(*arguments, "out.jpg")[0] == 0
        assert np.asarray(Image.open("out.jpg"))[:, 40:].min() > 250


def test_init_goes_on_where_a_run_ended():
    first, second = [], []
    earlier = vggnet.stylize(CAT, BLUE, on_step=first.append, **QUICK)
    assert vggnet.stylize(CAT, BLUE, init=earlier, steps=8, on_step=second.append).size == (64, 43)
    assert second[-1].loss < second[0].loss < 1.05 * first[-1].loss


def test_init_skips_the_sizes_that_it_has(small_model):
    transfer = StyleTransfer(CAT, BLUE, init=small_cat().resize((256, 170)), size=512, model=small_model)
    assert [size for size, _ in transfer.levels] == [(362, 241), (512, 341)]


def test_a_texture_has_the_statistics_of_its_style_and_follows_its_seed():
    steps = []
    texture = vggnet.stylize(None, RED, size=48, steps=35, on_step=steps.append)
    assert texture.size == (48, 34)
    assert steps[-1].loss < steps[0].loss / 10
    assert np.asarray(texture).mean((0, 1)) == pytest.approx(RED.mean((0, 1)), abs=15)
    first, again, other = (vggnet.stylize(None, RED, size=48, steps=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(vggnet.VGGError, match="need a photo"):
        vggnet.stylize(None, RED, keep_colours=True)


def test_textures_and_estimates_in_the_command(command, small_model, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    options = "--size", 64, "--steps", 1, "--model", small_model
    status, printed, _ = command("stylize", CAT, CAT, "--out", "none.png", "--estimate", *options)
    assert (status, list(Path().iterdir())) == (0, [])
    assert printed.startswith("64x43 will take about ")
    assert "making a texture" in command("stylize", CAT, "--out", "one.png", *options)[2]
    monkeypatch.setattr(stylize, "LONG_JOB", 0)
    assert command("stylize", CAT, CAT, "--texture", "--out", "two.png", *options)[2].startswith("64x43 will take")
    assert Image.open("one.png") == Image.open("two.png")


def test_estimates_count_steps_area_and_tiles(small_model, monkeypatch):
    monkeypatch.setattr("vggnet.style.transfer.time", SimpleNamespace(perf_counter=count().__next__))  # a second a step
    monkeypatch.setattr("vggnet.style.transfer.CPU_TRIAL_PIXELS", 64 * 43)
    assert StyleTransfer(CAT, RED, size=64, steps=99, model=small_model).estimate().seconds == 100
    whole, tiled = (
        StyleTransfer(CAT, RED, size=4000, memory=memory, model=small_model).estimate() for memory in (1e10, 1e8)
    )
    assert 12 * (4000 / 64) ** 2 < whole.seconds < tiled.seconds / 1.3
    assert whole.memory > tiled.memory + 4e8


class TestTiff:
    @pytest.mark.parametrize("space", ["adobergb", "linearrgb"])
    def test_depth_and_profile_are_the_photos(self, small_model, tmp_path, space):
        values = np.random.default_rng(0).integers(0, 65536, (43, 64, 3), np.uint16)
        photo = tiff_encode(values, photometric="rgb", iccprofile=(profile := cms_profile(space)))
        transfer = StyleTransfer(photo, BLUE, mask=LEFT, size=64, steps=2, model=small_model)
        transfer.run()
        transfer.save(out := tmp_path / "out.tif")
        written = cv2.imread(out, cv2.IMREAD_UNCHANGED)[..., ::-1]
        assert Image.open(out).info["icc_profile"] == profile
        assert np.array_equal(written[~LEFT], values[~LEFT])
        assert len(np.unique(written[LEFT])) > 2000
        assert np.abs(np.asarray(images.read(out), int) - transfer.picture()).mean() < 1

    def test_others_get_srgb_and_eight_bits_on_request(self, small_model, tmp_path):
        transfer = StyleTransfer(CAT, BLUE, size=64, steps=1, model=small_model)
        with pytest.raises(vggnet.VGGError, match="call run"):
            transfer.picture()
        transfer.run()
        transfer.save(out := tmp_path / "out.tif")
        assert b"acsp" in Image.open(out).info["icc_profile"]
        assert np.abs(cv2.imread(out, cv2.IMREAD_UNCHANGED)[..., ::-1] / 257 - transfer.picture()).max() < 0.51
        with pytest.raises(vggnet.VGGError, match="exists"):
            transfer.save(out, bits=8)
        transfer.save(out, bits=8, overwrite=True)
        assert np.array_equal(cv2.imread(out, cv2.IMREAD_UNCHANGED)[..., ::-1], transfer.picture())
        with pytest.raises(vggnet.VGGError, match="write TIFF"):
            transfer.save(tmp_path / "out.png", bits=16)


def test_a_model_file_is_read_once(small_model, monkeypatch):
    monkeypatch.setattr(native, "from_tensors", read := Mock(wraps=native.from_tensors))
    vggnet.stylize(CAT, RED, size=64, steps=1, model=small_model)
    assert read.call_count == 1
