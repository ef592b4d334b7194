"""`treadle batch`: answers a file of prompts, and resumes after an interruption."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import treadle
from treadle.cli.batch.entries import Entry, read_entries
from treadle.cli.batch.results import Results, check_output, open_results
from treadle.cli.batch.runners import ClusterFlags, Runner, open_runner
from treadle.cli.declaring import Argument, Flag
from treadle.cli.flags import LoadFlags, PromptFlags, ReplyFlags, Source
from treadle.cli.records import reply_record
from treadle.cli.terminal import progress_bars, say


def batch(
    path: Annotated[Path, Argument("INPUT")],
    output: Annotated[Path, Flag("JSON Lines, in the input's order.", ("--output", "-o"))],
    form: PromptFlags,
    reply: ReplyFlags,
    loading: LoadFlags,
    cluster: ClusterFlags,
    source: Source = treadle.DEFAULT_MODEL,
) -> None:
    """Answer a file of prompts.

    INPUT is JSON Lines, or has a prompt on each line. Run again, it computes only what is missing
    or changed.
    """
    entries, options = read_entries(path, form), reply.options()
    if output.exists() and output.samefile(path):
        raise treadle.InputError(f"--output must be a file of its own, which {output} is not")
    check_output(output)
    with open_runner(source, loading, options, cluster) as runner:
        template = loading.chat_template or runner.chat_template
        job = _digest([runner.fingerprint, loading.context, template, sorted(options.items())])
        with open_results(output, list(_digests(job, entries))) as results:
            missing = results.missing()
            if kept := len(entries) - len(missing):
                say(f"{output} already has {kept} of {len(entries)} results")
            if missing:
                _answer(runner, entries, results)
    say(f"{output}: {len(entries) - results.failed} answered, {results.failed} failed")


def _answer(runner: Runner, entries: list[Entry], results: Results) -> None:
    missing = results.missing()
    done = len(entries) - len(missing)
    with progress_bars(in_bytes=False) as progress:

        def record(index: int, reply: treadle.Generation) -> None:
            nonlocal done
            results.add(index, _row(entries[index], reply))
            done += 1
            progress("Answering", done, len(entries))

        progress("Answering", done, len(entries))
        # An entry that could not be read has no prompt, so it fails in its own row.
        runner.answer([(i, entries[i].prompt, entries[i].options) for i in missing], record)


def _row(entry: Entry, reply: treadle.Generation) -> dict[str, Any]:
    row = ({} if entry.id is None else {"id": entry.id}) | reply_record(reply)
    if len(reply.samples) > 1:
        row["samples"] = [reply_record(sample) for sample in reply.samples]
    if reply.error:
        row |= {"line": entry.line, "error": entry.error or reply.error}
    return row


def _digests(job: str, entries: list[Entry]) -> Iterator[str]:
    """Each is the same wherever its line moves. Repeats are counted, as each has its own reply."""
    seen: Counter[str] = Counter()
    for entry in entries:
        request = _digest([job, entry.id, entry.prompt, sorted(entry.options.items())])
        seen[request] += 1
        yield _digest([request, seen[request]])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
