"""Messages and progress bars, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from treadle.weights import Progress

if TYPE_CHECKING:
    import rich.progress

_LABELS = {"download": "Downloading", "quantize": "Quantising", "load": "Loading"}
_QUIET_SECONDS = 0.5  # a load as quick as this needs no bar, nor the time to import one


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def complain(message: str) -> None:
    say(f"treadle: {' '.join(message.splitlines())}")


@contextmanager
def progress_bars(*, in_bytes: bool = True) -> Iterator[Progress]:
    """Gives a progress callback that shows one bar for each stage."""
    started = time.monotonic()
    display: rich.progress.Progress | None = None
    bars: dict[str, rich.progress.TaskID] = {}

    def update(stage: str, done: int, total: int) -> None:
        nonlocal display
        is_awaited = sys.stderr.isatty() and time.monotonic() - started > _QUIET_SECONDS
        if stage == "load" and not is_awaited:
            return
        display = display or _start_display(in_bytes)
        if stage not in bars:
            bars[stage] = display.add_task(_LABELS.get(stage, stage), completed=done)
        display.update(bars[stage], completed=done, total=total)

    try:
        yield update
    finally:
        if display:
            display.stop()


def _start_display(in_bytes: bool) -> "rich.progress.Progress":
    from rich import console, progress

    display = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    )
    display.start()
    return display
