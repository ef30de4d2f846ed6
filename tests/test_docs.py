"""The manual: its examples run as they are written, its options exist and its links lead somewhere."""

import re
import shlex
import shutil
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import typer
from stand_ins import write_stand_ins
from support import ROOT, random_net

import vggnet
from vggnet import cli
from vggnet.weights import hub
from vggnet.weights.formats import detect

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md")))
}
BLOCK = re.compile(r"```(python|sh)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
STATED_VALUE = re.compile(r"^(\w+ = )?(\S.*?)  # (\(\d[\d, ]*\)|\d+(?:\.\d+)?(?![\w-])).*", re.MULTILINE)
STAND_IN = re.compile(r"photo|painting|flowers|cifar10|imagenet|annotated|scans|originals|\.png ")
OPTIMISES = re.compile(r"stylize|show (saliency|units --|inversion|dream)")
COMMANDS = typer.main.get_command(cli.build_app([])).commands


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(folder)
    return folder


@pytest.fixture(scope="session")
def narrow_vgg16(tmp_path_factory):
    """What stands in for the pretrained model in commands that would take long with it."""
    path = tmp_path_factory.mktemp("narrow") / "vgg16.safetensors"
    vggnet.save(random_net("vgg16", width=1 / 8, hidden=32), path)
    return replace(detect.read(path, None), labels=hub.read("vgg16").labels)


def check_stated(value, stated):
    if stated.startswith("("):
        assert str(tuple(value.shape)) == stated
    else:
        assert value == pytest.approx(float(stated), abs=1e-3)
    return value


def run_python(code, names):
    """A comment that starts with a shape or a number is checked against its line's value."""
    code = re.sub(r"steps=\d{3,}", "steps=2", code).replace("repeat=5", "repeat=1")
    exec(STATED_VALUE.sub(r'\1check_stated(\2, "\3")', code), names)


def run_commands(code, command, narrow_vgg16):
    """Return what the block's `vgg` lines print."""
    printed = ""
    for line in re.findall(r"(?:^|\.venv/bin/)vgg (.*)", code, re.MULTILINE):
        words = shlex.split(line, comments=True)
        words += ["--steps", "2"] if OPTIMISES.match(line) else []
        is_long = words[0] in ("train", "export", "embed", "evaluate") or OPTIMISES.match(line)
        with patch.object(hub, "read", lambda _: narrow_vgg16) if is_long else nullcontext():
            status, out, err = command(*words)
        assert status == 0, f"vgg {line}\n{err}"
        printed += out
    return printed


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if BLOCK.search(text)])
def test_the_examples_run_in_order(page, command, stand_ins, narrow_vgg16, tmp_path):
    """Where a command needs no stand-in, it must also print the output that follows it."""
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    if "--out run" in PAGES[page]:
        shutil.rmtree("run")
    names = {"check_stated": check_stated}
    for language, code, output in BLOCK.findall(PAGES[page]):
        if language == "python":
            run_python(code, names)
            continue
        printed = run_commands(code, command, narrow_vgg16)
        if not STAND_IN.search(code):
            assert set(output.splitlines()) - {"..."} <= set(printed.splitlines())


@pytest.mark.parametrize("page", PAGES)
def test_the_options_that_are_named_exist(page):
    flags = {
        name: {flag for option in command.params for flag in option.opts + option.secondary_opts} | {"--help"}
        for name, command in COMMANDS.items()
    }
    for name, rest in re.findall(r"(?:^|`)vgg ([a-z]+)([^`\n]*)", PAGES[page], re.MULTILINE):
        assert set(re.findall(r"--[\w-]+", rest)) <= flags[name], (name, rest)
    if "background" not in page:  # those pages also name the benchmarks' options
        assert set(re.findall(r"`(--[\w-]+)", PAGES[page])) <= set().union(*flags.values())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
