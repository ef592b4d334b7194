"""Finds the command, runs it, and turns a user's mistake into one line and a status."""

import warnings

import click

from treadle import TreadleError
from treadle.cli import INTERRUPTED, batch, bench, chat, compare, convert, inspect, run, serve
from treadle.cli.declaring import Command
from treadle.cli.terminal import complain

# Flags that users know from other programs, or from another command. Click finds only misspellings.
_KNOWN_AS = {
    "-n": "--max-new-tokens",
    "--max-tokens": "--max-new-tokens",
    "-c": "--context",
    "-t": "--threads",
    "--quantize": "--type",
}


def _show_version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        from importlib import metadata

        try:
            print(f"treadle {metadata.version('treadle')}")
        except metadata.PackageNotFoundError:
            print("treadle (from a source tree that is not installed)")
        ctx.exit()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # as they were added, not by the alphabet


commands = _Commands(
    "treadle",
    help="Runs language models: fast, and with the same answer under any load.",
    epilog='Try: treadle run "What is the capital of France?"',
    params=[
        click.Option(
            ["--version"],
            is_flag=True,
            expose_value=False,
            callback=_show_version,
            help="Show the version.",
        )
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for function in (
    run.run,
    chat.chat,
    serve.serve,
    batch.batch,
    convert.convert,
    inspect.inspect,
    compare.compare,
    bench.bench,
):
    commands.add_command(Command(function))


def dispatch(arguments: list[str]) -> int:
    warnings.formatwarning = lambda message, *_: f"treadle: warning: {message}\n"
    try:
        return commands.main(arguments or ["--help"], "treadle", standalone_mode=False) or 0
    except click.Abort:
        return INTERRUPTED
    except click.UsageError as error:
        complain(_with_advice(error))
        return 2
    except (TreadleError, OSError, UnicodeEncodeError) as error:
        complain(str(error))
        return 1


def _with_advice(error: click.UsageError) -> str:
    if error.ctx is None:
        return error.format_message()
    if isinstance(error, click.NoSuchOption):  # Click would not think of --temperature for --temp
        flags = (flag for parameter in error.ctx.command.params for flag in parameter.opts)
        given = error.option_name
        if meant := [f for f in flags if f.startswith(given) or f == _KNOWN_AS.get(given)]:
            return f"No such option {given!r}. Did you mean {' or '.join(meant)}?"
    message = error.format_message()
    if message.startswith("Got unexpected extra argument"):
        message += ". A model goes after -m."
    return f"{message} See `{error.ctx.command_path} --help`."
