"""The settings are stated once, and the command and the manual follow them."""

import re
from dataclasses import fields

import typer
from support import python

from vggnet import cli
from vggnet.images import protocols
from vggnet.nn.init import SCHEMES
from vggnet.training import allocator
from vggnet.training.recipes import RecipeOverrides
from vggnet.training.settings import INIT_SCHEMES, MAX_SCALE, PROTOCOLS, TASKS, Recipe
from vggnet.weights import task

SETTINGS = {setting.name for setting in fields(Recipe)} - {"stages"} | {"scales"}


def test_every_setting_is_an_option_with_help():
    options = typer.main.get_command(cli.build_app([])).commands["train"].params
    assert {option.opts[0] for option in options if option.help} >= {f"--{name.replace('_', '-')}" for name in SETTINGS}


def test_the_help_lists_every_option_once_with_the_papers_last(command):
    text = command("train", "--help")[1]
    options = typer.main.get_command(cli.build_app([])).commands["train"].params
    listed = re.findall(r"(?m)^  (--[\w-]+)", text)
    assert sorted(listed) == sorted(["--help", *(option.opts[0] for option in options[1:])])
    assert re.findall(r"(?m)^(\S.*):$", text)[-1] == "The paper's methods"
    assert "[default: 0.003]" in " ".join(text.split())


def test_options_reach_the_recipe_with_their_types(command, monkeypatch):
    def stop(recipe, keywords):
        raise SystemExit({key: value for key, value in keywords.items() if value is not None})

    monkeypatch.setattr(RecipeOverrides, "parse", stop)
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: None)
    options = "--lr 1 --micro-batch 2 --no-flip --batch-norm --blocks 1,2 --head local"
    keywords, _, _ = command("train", "images", "--out", "run", *options.split())
    expected = {"lr": 1.0, "micro_batch": 2, "flip": False, "batch_norm": True, "blocks": [1, 2], "head": "local"}
    assert repr(sorted(keywords.items())) == repr(sorted(expected.items()))


def test_the_choices_are_those_of_the_modules_that_act_on_them():
    assert protocols.MAX_SCALE == MAX_SCALE
    assert (tuple(SCHEMES), tuple(protocols.METHODS), task.TASKS) == (INIT_SCHEMES, PROTOCOLS, TASKS)


def test_the_commands_help_imports_nothing_heavy():
    run = python("-X", "importtime", "-m", "vggnet", "train", "--help")
    assert "--weight-decay" in run.stdout
    assert {"numpy", "torch"}.isdisjoint(line.rpartition("|")[2].strip() for line in run.stderr.splitlines())
