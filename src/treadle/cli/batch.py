"""`treadle batch`: answers a file of prompts, and resumes after an interruption."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import treadle
from treadle.cli.batch_input import Entry, read_entries
from treadle.cli.batch_output import Results
from treadle.cli.flags import LoadFlags, PromptFlags, ReplyFlags, Source, with_flag_groups
from treadle.cli.records import reply_record
from treadle.cli.terminal import progress_bars, say

_WINDOW = 2048  # requests handed to the engine at a time, which bounds a long job's memory


@with_flag_groups
def batch(
    path: Annotated[Path, Argument(metavar="INPUT", help="JSON Lines, or a prompt on each line.")],
    output: Annotated[Path, Option("--output", "-o", help="JSON Lines, in the input's order.")],
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
) -> None:
    """Answer a file of prompts. Run it again after an interruption, and it resumes."""
    entries, options = read_entries(path, form), reply.options()
    if output.exists() and (output.samefile(path) or not output.is_file()):
        raise treadle.InputError(f"--output must be a file of its own, which {output} is not")
    job = [source, loading.quantize, loading.chat_template, options]
    digests = [_digest([job, entry.id, entry.prompt, entry.options]) for entry in entries]
    with output.open("a+b") as file:
        results = Results(file, output, digests)
        if results.written:
            say(f"{output} already has {results.written} of {len(entries)} results")
        if results.written < len(entries):
            with loading.load(source) as model:
                _answer(model, entries, options, results)
    say(f"{output}: {len(entries) - results.failed} answered, {results.failed} failed")


def _answer(
    model: treadle.Model, entries: list[Entry], options: treadle.GenerationOptions, results: Results
) -> None:
    model.generate_batch([], **options)  # refuses a bad shared option before any row is written
    done = results.written
    with progress_bars(in_bytes=False) as progress:

        def record(index: int, reply: treadle.Generation) -> None:
            nonlocal done
            results.add(index, _row(entries[index], reply))
            done += 1
            progress("Answering", done, len(entries))

        progress("Answering", done, len(entries))
        for first in range(results.written, len(entries), _WINDOW):
            window = entries[first : first + _WINDOW]
            # An entry that could not be read has no prompt, so it fails in its own row.
            model.generate_batch(
                [entry.prompt for entry in window],
                [cast(treadle.GenerationOptions, entry.options) for entry in window],
                on_result=lambda index, reply: record(first + index, reply),  # noqa: B023 (not kept)
                **options,
            )


def _row(entry: Entry, reply: treadle.Generation) -> dict[str, Any]:
    row = ({} if entry.id is None else {"id": entry.id}) | reply_record(reply)
    if len(reply.samples) > 1:
        row["samples"] = [reply_record(sample) for sample in reply.samples]
    if reply.error:
        row |= {"line": entry.line, "error": entry.error or reply.error}
    return row


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
