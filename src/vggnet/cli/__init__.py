"""The `vgg` command: its subcommands, its exit status and its signals.

Each subcommand has a module that parses and prints. It imports its task only when it runs, so `--help` is quick.
"""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from math import inf
from types import FrameType
from typing import Annotated, Any

from typer import Context, Exit, Option, Typer, TyperException
from typer.core import TyperCommand, TyperOption

from vggnet.cli.output import safe_streams, warn
from vggnet.errors import VGGError

COMMANDS = "classify", "locate", "evaluate", "embed", "train", "distance", "stylize", "show", "describe", "export"
"""Each is a function in a module of the same name."""
INTERRUPTED = 128 + signal.SIGINT
TERMINATION_SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
GRACE_SECONDS = 10
"""`timeout` and a closing terminal send their signal twice, and the second must not cut the saving short."""
LEAK_CHECKERS = {"onnx", "torch"}
"""These load nanobind, which lists on stderr whatever is left uncollected at exit."""


class StrictCommand(TyperCommand):
    """A command that refuses two values for an option that takes one. Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, TyperOption) and not option.multiple]
        parser = self.make_parser(ctx)
        for option in map(copy, options):  # a first pass, in which every option collects all its values
            option.multiple = True
            option.add_to_parser(parser, ctx)
        parsed, _, _ = parser.parse_args(list(args))
        for option in options:
            values = list(dict.fromkeys(parsed.get(str(option.name), [])))
            if len(values) > 1 and option.secondary_opts:
                raise VGGError(f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other: leave one out")
            if len(values) > 1:
                raise VGGError(f"{option.opts[0]} takes one value, but was given {' and '.join(map(repr, values))}")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the options, in sections if the command's function has `help_topics`."""
        if not (topics := getattr(self.callback, "help_topics", None)):
            return super().format_options(ctx, formatter)
        records = {parameter.opts[0].lstrip("-"): parameter.get_help_record(ctx) for parameter in self.get_params(ctx)}
        arguments = (parameter.opts[0] for parameter in self.params if not isinstance(parameter, TyperOption))
        for title, names in {"Arguments": " ".join(arguments), **topics}.items():
            with formatter.section(title):
                formatter.write_dl([records[name] for name in names.split()], col_max=26)


def build_app(arguments: Sequence[str]) -> Typer:
    """Return the application. If the arguments name a command it has only that one, which starts 50 ms sooner."""
    app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(vgg)
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        app.command(cls=StrictCommand)(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def vgg(context: Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Run, train and inspect VGG networks. For a command's options, use: vgg COMMAND --help"""
    if version:
        from importlib import metadata

        print("vggnet", metadata.version("vggnet"))
        raise Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    """Run `vgg`. Exit with 0 on success, 1 if an input failed, 2 on a wrong call, and 128 plus a signal's number.

    Training handles SIGTERM itself, as it does Ctrl-C, and then exits with 130.
    """
    gc.set_threshold(200_000)  # imports otherwise spend a tenth of a second looking for garbage
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries would bury the one line that says what failed
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or NumPy's threads spin for 80 ms after its import
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    with safe_streams(), interrupt_on_termination() as signals:
        try:
            status = build_app(sys.argv[1:])(prog_name="vgg", standalone_mode=False)
        except TyperException as error:
            warn(f"{error.format_message()} (see --help)")
            status = 2
        except (VGGError, OSError, MemoryError) as error:
            warn(str(error) or "there is not enough memory")
            status = 2
        except KeyboardInterrupt:
            status = INTERRUPTED
    if status == INTERRUPTED and signals:
        status = 128 + signals[-1]
    if LEAK_CHECKERS.isdisjoint(sys.modules):
        gc.freeze()  # spares another tenth of a second of collecting on the way out
    sys.exit(status)


@contextmanager
def interrupt_on_termination() -> Iterator[list[int]]:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, as Ctrl-C does. Yield a list that collects those signals."""
    received: list[int] = []
    last_time = -inf

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last_time
        if time.monotonic() - last_time < GRACE_SECONDS:
            return
        last_time = time.monotonic()
        received.append(number)
        handler = signal.getsignal(signal.SIGTERM)
        if handler is interrupt or not callable(handler):
            raise KeyboardInterrupt
        handler(signal.SIGTERM, frame)  # training has its own, which stops between steps

    # Only the main thread may set handlers. A signal that is ignored, as under nohup, stays so.
    numbers = TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else []
    handled = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in handled:
        signal.signal(number, interrupt)
    try:
        yield received
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
