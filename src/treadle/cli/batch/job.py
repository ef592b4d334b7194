"""One run of a batch job, from its input to its totals."""

import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from treadle.cli.batch import inputs
from treadle.cli.batch.executor import (
    BatchExecutor,
    BatchResult,
    IndexedRequests,
    ModelIdentity,
    OnResult,
)
from treadle.cli.batch.formats import BatchFormat, CsvFormat, OpenAiFormat
from treadle.cli.batch.outputs import OrderedOutput, check_output, open_output
from treadle.cli.batch.row_digests import RowDigests
from treadle.cli.flags import LoadFlags, PromptFlags
from treadle.cli.tables.table import PromptTemplate
from treadle.cli.terminal import complain, progress_bars, say
from treadle.errors import InputError, ModelError

Run = Callable[[IndexedRequests, OnResult], None]  # `BatchExecutor.answer`, wherever the model is
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_UNWRITTEN = (".parquet", ".xlsx", ".xls", ".ods")  # a file of lines under such a name won't open
_MOST_CAUSES = 5  # of failure that are shown


class BatchRun:
    """Reads the input when it is made, so that a bad file is refused before a model loads."""

    def __init__(
        self,
        path: Path,
        input_format: str | None,
        template_text: str | None,
        prompting: PromptFlags,
        executor: BatchExecutor,
        adapters: Collection[str] = (),
    ) -> None:
        template = None if template_text is None else PromptTemplate(template_text)
        table = inputs.read_input(path, template, input_format)
        self._path, self._executor, self._unit = path, executor, table.unit
        self._is_openai = not template and inputs.is_openai_batch(table)
        self._failures: dict[int, str] = {}
        if not self._is_openai:
            self._requests = inputs.read_requests(table, prompting, template, bool(adapters))
        elif prompting.raw or prompting.system is not None:
            raise InputError("--raw and --system do not go with requests in OpenAI's format")
        else:
            self._requests = inputs.read_openai_requests(table, executor.source, adapters)

    def run(
        self,
        output: Path,
        overwrite: bool,
        loading: LoadFlags,
        ray: str | None,
        workers: int | None,
    ) -> bool:
        """Answers the rows that the output lacks. Returns whether every row has its answer."""
        is_printed, format = str(output) == "-", self._output_format(output, overwrite)
        if not is_printed:
            read = "/dev/stdin" if str(self._path) == "-" else self._path
            if output.exists() and output.samefile(read):
                raise InputError(f"--output must be a file of its own, which {output} is not")
            check_output(output, format, overwrite)
        total = len(self._requests)
        with _open_model(self._executor, loading, ray, workers) as (model, run):
            digests = RowDigests(self._requests, self._executor.options, model, loading)
            with (
                nullcontext(OrderedOutput(format))
                if is_printed
                else open_output(output, format, digests.match, overwrite)
            ) as results:
                if results.digests:
                    say(f"{output} already has {len(results.digests)} of {total} results")
                if results.missing():
                    self._answer(run, format, digests, results)
        if cut := sum(digests.lacked_room(*each) for each in results.digests.items()):
            complain(
                f"replies cut where the context or the KV pool ends, at {model.room} "
                f"tokens: {cut}. With a larger --context or --kv-cache-mib, they are done again"
            )
        self._show_causes()
        name = "standard output" if is_printed else output
        say(f"{name}: {len(results.digests)} answered, {len(self._failures)} failed")
        return not self._failures

    def _output_format(self, output: Path, overwrite: bool) -> BatchFormat:
        """The output's format: by what it holds already, or else by its name and the input."""
        suffix, start = output.suffix.lower(), b""
        if output.is_file() and not overwrite:
            with output.open("rb") as file:
                start = file.read(9)
        if start != b'{"index":':  # version 1 wrote JSON Lines under any name
            if suffix in _UNWRITTEN:
                raise InputError(f"{output} cannot be written: name it .csv, .tsv or .jsonl")
            if suffix in _SEPARATORS:
                return CsvFormat(self._requests, self._executor.options, _SEPARATORS[suffix])
        elif suffix in _SEPARATORS:
            say(f"{output} holds JSON Lines, and goes on so: --overwrite starts again as a table")
        return (OpenAiFormat if self._is_openai else BatchFormat)(self._requests)

    def _answer(
        self, run: Run, format: BatchFormat, digests: RowDigests, results: OrderedOutput
    ) -> None:
        requests, missing = self._requests, results.missing()
        with progress_bars(in_bytes=False) as progress:

            def record(index: int, answer: BatchResult) -> None:
                results.add(index, digests.of(index, answer.replies), format.fields(index, answer))
                if answer.error:
                    self._failures[index] = answer.error
                progress("Answering", len(results.digests) + len(self._failures), len(requests))

            progress("Answering", len(results.digests), len(requests))
            for index in missing:
                if error := requests[index].error:
                    record(index, BatchResult([], error))
            if runnable := [(i, requests[i]) for i in missing if not requests[i].error]:
                run(runnable, record)

    def _show_causes(self) -> None:
        """Prints the commonest causes of failure. Those that differ only in numbers are one."""
        alike: defaultdict[str, list[int]] = defaultdict(list)
        for index, error in sorted(self._failures.items()):
            alike["".join(c for c in error if not c.isdigit())].append(index)
        for first, *others in sorted(alike.values(), key=len, reverse=True)[:_MOST_CAUSES]:
            more = f" and {len(others)} more" if others else ""
            complain(f"{self._unit} {self._requests[first].line}{more}: {self._failures[first]}")
        if len(alike) > _MOST_CAUSES:
            complain(f"the output's rows show {len(alike) - _MOST_CAUSES} other causes")


@contextmanager
def _open_model(
    executor: BatchExecutor, loading: LoadFlags, ray: str | None, workers: int | None
) -> Iterator[tuple[ModelIdentity, Run]]:
    """Loads the model here, or on Ray. A bad model or shared option is refused at once."""
    if ray is None:
        with loading.load(executor.source) as model:
            yield executor.identify(model), partial(executor.answer, model)
        return

    from treadle import cluster

    with cluster.connect(ray, dict(loading), workers) as plan:
        job = cluster.BatchJob(cluster.anchored(executor.source), dict(loading), plan)
        identity = common_identity(executor.source, job.on_each_node(executor.identify))
        say(f"{executor.source}: {plan}")
        yield identity, partial(job.answer, executor.answer)


def common_identity(source: str, nodes: dict[str, ModelIdentity]) -> ModelIdentity:
    """The identity of the model on all these hosts, with the least room that any of them has."""
    # Fingerprints differ from copy to copy. This choice holds from run to run.
    first = socket.gethostname() if socket.gethostname() in nodes else min(nodes)
    for name, identity in nodes.items():
        if identity.digest != nodes[first].digest:
            raise ModelError(f"{source} is not the same model on {first} and on {name}")
    return nodes[first]._replace(room=min(identity.room for identity in nodes.values()))
