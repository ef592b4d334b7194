"""The `treadle` command. Results go to standard output, and everything else to standard error."""

import sys
import warnings
from typing import Annotated, NoReturn

import typer

from treadle.cli import batch, bench, chat, compare, convert, inspect, run, serve
from treadle.cli.terminal import say
from treadle.errors import TreadleError

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    chat.chat,
    serve.serve,
    batch.batch,
    convert.convert,
    inspect.inspect,
    compare.compare,
    bench.bench,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        try:
            print(f"treadle {metadata.version('treadle')}")
        except metadata.PackageNotFoundError:
            print("treadle (from a source tree that is not installed)")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Runs language models: fast, and with the same answer under any load."""


def main() -> NoReturn:
    """A user's mistake ends in one line and a non-zero status, never in a traceback."""
    warnings.formatwarning = lambda message, *_: f"treadle: warning: {message}\n"
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="treadle", standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (TreadleError, OSError, UnicodeEncodeError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    say(f"treadle: {' '.join(message.splitlines())}")
    sys.exit(status)
