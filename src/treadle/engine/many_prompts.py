"""Many prompts at once, each succeeding or failing by itself."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from treadle.engine.core import Core
from treadle.engine.request import Request
from treadle.engine.requests.reply import Reply, gather
from treadle.engine.results import Generation
from treadle.errors import InputError, TreadleError
from treadle.options import checks
from treadle.options.generation import Options

OnResult = Callable[[int, Generation], None]


def generate_batch(
    core: Core,
    prompts: object,
    per_prompt: object,
    options: Mapping[str, Any],
    on_result: OnResult | None,
    progress_bar: bool,
) -> list[Generation]:
    read = core.options.share(options)  # a bad shared option is no single row's fault
    rows = checks.items("prompts", prompts)
    own = [None] * len(rows) if per_prompt is None else checks.items("per_prompt", per_prompt)
    if len(own) != len(rows):
        raise InputError(f"there are {len(rows)} prompts, but options for {len(own)}")
    results: dict[int, Generation] = {}
    with (
        _bar(len(rows), progress_bar) as advance,
        closing(_results(core, rows, own, read)) as ready,
    ):
        for index, result in ready:
            results[index] = result
            advance()
            if on_result:
                on_result(index, result)
    return [results[index] for index in range(len(rows))]


def _results(
    core: Core, prompts: list[object], own: list[Any], read: Callable[[object], Options]
) -> Generator[tuple[int, Generation]]:
    groups: dict[int, list[Reply]] = {}
    for index, (prompt, overrides) in enumerate(zip(prompts, own, strict=True)):
        try:
            groups[index] = core.build.replies(prompt, read(overrides))
        except TreadleError as error:
            yield index, Generation(finish_reason="error", error=str(error))
    index_of = {reply.id: index for index, group in groups.items() for reply in group}
    pending = {index: len(group) for index, group in groups.items()}
    with closing(
        core.engine.run([reply for group in groups.values() for reply in group])
    ) as events:
        for index in (index_of[event.id] for event in events if isinstance(event, Request)):
            pending[index] -= 1
            if not pending[index]:
                yield index, gather([reply.outcome() for reply in groups[index]])


@contextmanager
def _bar(total: int, shown: bool) -> Iterator[Callable[[], None]]:
    if not shown:
        yield lambda: None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=console.Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
