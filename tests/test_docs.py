import re
import shlex

import pytest
import typer
from support import ROOT

from vggnet import cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}
del EXAMPLES["export.md"]  # weights/test_deployment.py runs them, on exported models
STATED_VALUE = re.compile(r"^(\w+ = )?(\S.*?)  # (\(\d[\d, ]*\)|\d+(?:\.\d+)?).*", re.MULTILINE)


def check_stated(value, stated):
    if stated.startswith("("):
        assert str(tuple(value.shape)) == stated
    else:
        assert value == pytest.approx(float(stated), abs=1e-3)
    return value


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_the_python_examples_run(page, monkeypatch):
    """A comment that starts with a shape or a number is checked against its line's value."""
    monkeypatch.chdir(ROOT)
    names = {"check_stated": check_stated}
    exec(STATED_VALUE.sub(r'\1check_stated(\2, "\3")', "\n".join(EXAMPLES[page])), names)
    assert "vggnet" in names or "images" in names


def test_the_commands_take_the_options_that_are_shown():
    commands = typer.main.get_command(cli.build_app([])).commands
    lines = [line for page in PAGES for line in re.findall(r"^vgg ([a-z].*)", page.read_text("utf-8"), re.MULTILINE)]
    assert len(lines) > 30
    for name, *words in (shlex.split(line.removesuffix("\\"), comments=True) for line in lines):
        known = {flag for option in commands[name].params for flag in option.opts + option.secondary_opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, (name, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
