"""One run of a batch job, from its input to its totals."""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from treadle.cli.batch.answering import Answer, Work
from treadle.cli.batch.csv_form import CsvForm
from treadle.cli.batch.digests import Digests
from treadle.cli.batch.entries import entries_of, read_input
from treadle.cli.batch.flags import ClusterFlags
from treadle.cli.batch.forms import Form, OpenAiForm
from treadle.cli.batch.results import Results, check_output, open_results
from treadle.cli.batch.runners import Runner, open_runner
from treadle.cli.flags import LoadFlags, PromptFlags
from treadle.cli.tables import Template
from treadle.cli.terminal import complain, progress_bars, say
from treadle.errors import InputError

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_UNWRITTEN = (".parquet", ".xlsx", ".xls", ".ods")  # a file of lines under such a name won't open
_MOST_CAUSES = 5  # that are shown


class Job:
    def __init__(
        self, path: Path, format: str | None, text: str | None, form: PromptFlags, work: Work
    ) -> None:
        template = None if text is None else Template(text)
        table = read_input(path, template, format)
        self._path, self._work, self._unit = path, work, table.unit
        self._is_openai = table.format == "json" and {"custom_id", "body"} <= set(table.columns)
        self._is_openai &= not (template or {"prompt", "messages"} & set(table.columns))
        self._failures: dict[int, str] = {}
        if not self._is_openai:
            self._entries = entries_of(table, form, template)
        elif form.raw or form.system is not None:
            raise InputError("--raw and --system do not go with requests in OpenAI's format")
        else:
            from treadle.cli.batch import openai_format  # it imports the server

            self._entries = openai_format.entries_of(table, work.source)

    def run(self, output: Path, overwrite: bool, loading: LoadFlags, cluster: ClusterFlags) -> bool:
        """Whether every row has its answer."""
        is_printed, form = str(output) == "-", self._form(output, overwrite)
        if not is_printed:
            read = "/dev/stdin" if str(self._path) == "-" else self._path
            if output.exists() and output.samefile(read):
                raise InputError(f"--output must be a file of its own, which {output} is not")
            check_output(output, form, overwrite)
        total = len(self._entries)
        with open_runner(self._work, loading, cluster) as runner:
            digests = Digests(self._entries, self._work.options, runner.model, loading)
            with (
                nullcontext(Results(form))
                if is_printed
                else open_results(output, form, digests.claim, overwrite)
            ) as results:
                if results.digests:
                    say(f"{output} already has {len(results.digests)} of {total} results")
                if results.missing():
                    self._answer(runner, form, digests, results)
        if cut := sum(digests.lacked_room(*each) for each in results.digests.items()):
            complain(
                f"replies cut where the context or the KV pool ends, at {runner.model.room} "
                f"tokens: {cut}. With a larger --context or --kv-cache-mib, they are done again"
            )
        self._show_causes()
        name = "standard output" if is_printed else output
        say(f"{name}: {len(results.digests)} answered, {len(self._failures)} failed")
        return not self._failures

    def _form(self, output: Path, overwrite: bool) -> Form:
        suffix, start = output.suffix.lower(), b""
        if output.is_file() and not overwrite:
            with output.open("rb") as file:
                start = file.read(9)
        if start != b'{"index":':  # version 1 wrote JSON Lines under any name
            if suffix in _UNWRITTEN:
                raise InputError(f"{output} cannot be written: name it .csv, .tsv or .jsonl")
            if suffix in _SEPARATORS:
                return CsvForm(self._entries, self._work.options, _SEPARATORS[suffix])
        elif suffix in _SEPARATORS:
            say(f"{output} holds JSON Lines, and goes on so: --overwrite starts again as a table")
        return (OpenAiForm if self._is_openai else Form)(self._entries)

    def _answer(self, runner: Runner, form: Form, digests: Digests, results: Results) -> None:
        entries, missing = self._entries, results.missing()
        with progress_bars(in_bytes=False) as progress:

            def record(index: int, answer: Answer) -> None:
                results.add(index, digests.of(index, answer.replies), form.fields(index, answer))
                if answer.error:
                    self._failures[index] = answer.error
                progress("Answering", len(results.digests) + len(self._failures), len(entries))

            progress("Answering", len(results.digests), len(entries))
            for index in missing:
                if error := entries[index].error:
                    record(index, Answer([], error))
            if requests := [(i, entries[i]) for i in missing if not entries[i].error]:
                runner.answer(requests, record)

    def _show_causes(self) -> None:
        """The commonest first. Causes that differ only in their numbers count as one."""
        alike: defaultdict[str, list[int]] = defaultdict(list)
        for index, error in sorted(self._failures.items()):
            alike["".join(c for c in error if not c.isdigit())].append(index)
        for first, *others in sorted(alike.values(), key=len, reverse=True)[:_MOST_CAUSES]:
            more = f" and {len(others)} more" if others else ""
            complain(f"{self._unit} {self._entries[first].line}{more}: {self._failures[first]}")
        if len(alike) > _MOST_CAUSES:
            complain(f"the output's rows show {len(alike) - _MOST_CAUSES} other causes")
