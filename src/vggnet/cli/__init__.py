"""The `vgg` command: parsing and printing. Each command imports its task when it runs."""

import gc
import os
import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from vggnet.cli import classify, describe, distance, embed, evaluate, export, locate, stylize, train
from vggnet.cli.output import command_streams, complain
from vggnet.errors import VGGError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(classify.classify)
app.command()(locate.locate)
app.command()(evaluate.evaluate)
app.command()(embed.embed)
app.command()(train.train)
app.command()(distance.distance)
app.command()(stylize.stylize)
app.command()(describe.describe)
app.command()(export.export)


@app.callback(invoke_without_command=True)
def vgg(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """The VGG networks, fast."""
    if version:
        print("vggnet", metadata.version("vggnet"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    """Exit with 0 on success, 1 if some input failed, and 2 on a wrong call."""
    gc.set_threshold(200_000)  # importing Numba otherwise spends a tenth of a second looking for garbage
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries would bury the one line that says what failed
    warnings.showwarning = lambda message, *_, **__: complain(str(message))
    with command_streams():
        try:
            status = app(prog_name="vgg", standalone_mode=False)
        except typer.TyperException as error:
            complain(f"{error.format_message()} (see --help)")
            status = 2
        except (VGGError, OSError, MemoryError) as error:
            complain(str(error) or "there is not enough memory")
            status = 2
    gc.freeze()  # and as long again on the way out
    sys.exit(status)
