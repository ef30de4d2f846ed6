"""What holds for every command: repeated options, signals, and a quiet exit."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from support import CAT, random_net, vgg

import vggnet
from vggnet import cli
from vggnet.style.lbfgs import LBFGS
from vggnet.training.loop import defer_interrupts

posix = pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")


@pytest.mark.parametrize(("name", "definition"), typer.main.get_command(cli.build_app([])).commands.items())
def test_no_option_drops_one_of_two_values(command, name, definition):
    options = [each for each in definition.params if each.param_type_name == "option" and not each.multiple]
    for option in options:
        flag = option.opts[0]
        if option.secondary_opts:
            expected = f"vgg: {flag} and {option.secondary_opts[0]} contradict each other: leave one out\n"
            assert command(name, flag, option.secondary_opts[0]) == (2, "", expected)
        elif not option.is_flag:
            expected = f"vgg: {flag} takes one value, but was given '1' and '2'\n"
            assert command(name, flag, 1, f"{flag}=2") == (2, "", expected)


def test_the_same_value_may_be_given_twice(command):
    once = command("describe", "--size", 256, "--json")
    assert once[0] == 0 and command("describe", "--size", 256, "--json", "--size", 256, "--json") == once


@pytest.mark.parametrize("text", ["4095", "0,1,2", "9,3", "0,nan", "0;255", ""])
def test_a_wrong_pixel_range_gets_one_line_and_leaves_nothing_behind(command, small_model, monkeypatch, text):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    for arguments in (
        ("classify", CAT),
        ("locate", CAT, "--out", "drawn"),
        ("evaluate", CAT.parent),
        ("embed", CAT, "--out", "out.npz"),
        ("distance", CAT, CAT),
        ("stylize", CAT, CAT, "--out", "out.png"),
    ):
        status, out, err = command(*arguments, "--model", small_model, "--pixel-range", text)
        assert (status, out, err.count("\n")) == (2, "", 1) and "0,4095" in err
        assert not list(Path().iterdir())


def test_a_pixel_range_may_start_with_a_minus_sign(command, small_model):
    Image.fromarray(np.random.default_rng(0).uniform(-1, 1, (40, 40)).astype(np.float32)).save("scan.tif")
    assert command("classify", "scan.tif", "--model", small_model)[0] == 1
    status, out, _ = command("classify", "scan.tif", "--model", small_model, "--pixel-range", "-1,1", "--json")
    expected = vggnet.Classifier(small_model, pixel_range=(-1, 1))("scan.tif")
    assert (status, json.loads(out)[0]["predictions"]) == (0, [prediction._asdict() for prediction in expected])


@posix
class TestSignals:
    @pytest.fixture(autouse=True)
    def default_handlers(self):
        """The test run itself may be under nohup."""
        before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
        yield
        for number, handler in before.items():
            signal.signal(number, handler)

    @pytest.fixture
    def stylize(self, command, tmp_path_factory, monkeypatch):
        monkeypatch.setattr("torch.set_num_threads", lambda count: None)
        model = tmp_path_factory.mktemp("style") / "model.safetensors"
        vggnet.save(random_net("vgg16", width=1 / 16, size=32), model)
        return lambda: command("stylize", CAT, CAT, "--out", "out.png", "--size", 64, "--steps", 3, "--model", model)

    def signal_in(self, monkeypatch, owner, method, number, call=1):
        original, calls = getattr(owner, method), []

        def signalling(*arguments, **options):
            calls.append(None)
            if len(calls) == call:
                signal.raise_signal(number)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, method, signalling)

    @pytest.mark.parametrize(("name", "expected"), [("SIGTERM", 143), ("SIGHUP", 129)])
    def test_stylize_keeps_its_image_even_if_the_signal_comes_again(self, stylize, monkeypatch, name, expected):
        self.signal_in(monkeypatch, LBFGS, "step", signal.Signals[name], call=2)
        self.signal_in(monkeypatch, Image.Image, "save", signal.Signals[name])
        assert stylize() == (expected, "", "vgg: stopped early: out.png has the image so far\n")
        assert Image.open("out.png").size == (64, 43)
        assert signal.getsignal(signal.Signals[name]) is signal.SIG_DFL

    def test_stylize_finishes_writing(self, stylize, monkeypatch):
        self.signal_in(monkeypatch, Image.Image, "save", signal.SIGTERM)
        assert stylize()[0] == 143
        assert [Image.open(path).size for path in Path().iterdir()] == [(64, 43)]

    def test_an_ignored_signal_stays_ignored(self, stylize, monkeypatch):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self.signal_in(monkeypatch, LBFGS, "step", signal.SIGHUP)
        assert stylize() == (0, "out.png: 64x43\n", "")

    def test_no_draft_is_left(self, command, monkeypatch):
        self.signal_in(monkeypatch, os, "fsync", signal.SIGTERM)
        assert command("describe", "--save", "net.json") == (143, "", "")
        assert not list(Path().iterdir())

    @pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
    def test_training_still_stops_between_steps(self, name):
        with cli.interrupt_on_termination(), defer_interrupts(lambda message: None) as asked:
            signal.raise_signal(signal.Signals[name])
            signal.raise_signal(signal.Signals[name])
            assert asked.is_set()


def test_exporting_ends_quietly(small_model, tmp_path):
    run = vgg("export", small_model, "--out", tmp_path / "net.onnx")
    assert (run.returncode, run.stderr) == (0, "")
