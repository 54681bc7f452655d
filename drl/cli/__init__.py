"""The `drl` command. Heavy imports wait until a command runs."""

import errno
import gc
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import typer

from drl.cli import checking, comparing, policies, training
from drl.cli.shared import fail
from drl.core.errors import NumericalError, UserError, WorkerError
from drl.core.spelling import spelling
from drl.runtime.stop_signals import exit_on_stop_signals
from drl.runtime.streams import forgiving_output

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_NEED_PYTORCH = ("train", "resume", "eval", "watch", "export", "show")

app = typer.Typer(
    help="Train, evaluate and inspect reinforcement learning agents, from small mazes to Atari.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(training.train)
app.command()(training.resume)
app.command("eval")(policies.evaluate)
app.command()(policies.watch)
app.command()(policies.export)
app.command()(policies.show)
app.command()(training.solve)
app.command()(comparing.report)
app.command(cls=comparing.SeveralEnvs)(comparing.sweep)
app.command()(checking.check)
app.command("list")(training.list_recipes)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    sys.path.append(str(Path.cwd()))  # for module:Id and --import; last, so that it shadows nothing
    exit_on_stop_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr, a letter that its encoding lacks is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if arguments is None else arguments
    if (
        len(words) > 1
        and words[0] in _NEED_PYTORCH
        and not {"-h", "--help"} & set(words)
        and "torch" not in sys.modules
    ):
        _import_pytorch()
    with forgiving_output(), spelling(flags=True):
        _run(arguments)


def _import_pytorch() -> None:
    """Its many objects are never garbage, so the collector is kept from walking them: now, later and at exit."""
    gc.disable()
    try:
        import_module("drl.api")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # as within a command
    finally:
        gc.freeze()
        gc.enable()


def _run(arguments: Sequence[str] | None) -> NoReturn:
    try:
        app(arguments, prog_name="drl")
    except UserError as error:
        fail(str(error), 2)
    except (NumericalError, WorkerError) as error:
        fail(str(error), 1)
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        fail(f"Cannot write: {error}. The last checkpoint is whole: mend the cause, and run this again.", 1)
    sys.exit(0)
