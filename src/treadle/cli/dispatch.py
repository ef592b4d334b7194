"""Finds the command, runs it, and turns a user's mistake into one line and a status."""

import warnings

import click

from treadle import GenerationOptions, TreadleError
from treadle.cli import (
    INTERRUPTED,
    batch,
    bench,
    chat,
    compare,
    convert,
    embed,
    inspect,
    models,
    run,
    serve,
)
from treadle.cli.command import FunctionCommand
from treadle.cli.terminal import complain
from treadle.options import declared


def _show_version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        from importlib import metadata

        try:
            print(f"treadle {metadata.version('treadle')}")
        except metadata.PackageNotFoundError:
            print("treadle (from a source tree that is not installed)")
        ctx.exit()


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # as they were added, not by the alphabet


commands = _OrderedGroup(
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
    models.list_,
    models.pull,
    models.rm,
    batch.batch,
    embed.embed,
    convert.convert,
    inspect.inspect,
    compare.compare,
    bench.bench,
):
    commands.add_command(FunctionCommand(function), function.__name__.rstrip("_"))


def dispatch(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit status."""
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
    message = error.format_message()
    if isinstance(error, click.NoSuchOption):
        message = " ".join([f"No such option {error.option_name!r}.", *_flag_advice(error)])
    if message.startswith("Got unexpected extra argument"):
        message += ". A model goes after -m."
    return f"{message} See `{error.ctx.command_path} --help`."


def _flag_advice(error: click.NoSuchOption) -> list[str]:
    """Advice on an unknown flag. Click's own would offer --page-size for --ctx-size."""
    from treadle.options import other_engines  # only mistakes need it

    given, flags = error.option_name, _flags(error.ctx.command) if error.ctx else []
    hint = other_engines.hint_for(given, declared(GenerationOptions))
    ours = [*map(other_engines.as_flag, hint.ours.split())] if hint else [given]
    ours += ["--type"] * ("--quantize" in ours and "--type" not in ours)
    notes = [f"{hint.note}."] if hint and hint.note else []
    meant = [flag for flag in ours if flag in flags]
    takers = [name for name, each in commands.commands.items() if {*ours} & {*_flags(each)}]
    if not (hint or takers):
        meant = [flag for flag in flags if flag.startswith(given)] or other_engines.misspelled(
            given, flags
        )
    if meant:
        return [f"Did you mean {' or '.join(meant)}?", *notes]
    if takers:
        flag = next(each for each in ours if each in _flags(commands.commands[takers[0]]))
        return [f"`treadle {takers[0]}` has {flag}, but this command does not.", *notes]
    if hint and hint.ours:
        return [f"Ours is {hint.ours.split()[0]}, an option of a request.", *notes]
    return notes


def _flags(command: click.Command) -> list[str]:
    return [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
