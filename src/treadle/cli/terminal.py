"""What commands print: messages and progress bars on standard error, and JSON lines."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from treadle.weights import Progress

if TYPE_CHECKING:
    import rich.progress

_LABELS = {
    "download": "Downloading",
    "calibrate": "Calibrating",
    "quantize": "Quantising",
    "load": "Loading",
    "embed": "Embedding",
}
_QUIET_SECONDS = 0.5  # a load as quick as this needs no bar, nor the time to import one


def say(message: str) -> None:
    """Prints a note on standard error."""
    print(message, file=sys.stderr, flush=True)


def complain(message: str) -> None:
    """Prints an error or a warning on standard error, as one line."""
    say(f"treadle: {printable(' '.join(message.splitlines()))}")


def printable(text: str) -> str:
    """Escapes what a terminal would obey or cannot show, as a file's name or header may hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_event(kind: str, **fields: Any) -> None:
    """Prints one line of a command's --json output."""
    print(json_line({"event": kind, **fields}), flush=True)


def json_line(record: Mapping[str, Any]) -> str:
    """One line of JSON. It escapes only what UTF-8 cannot hold, or readers take for a line end."""
    try:
        line = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity, so they become null
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
        line = json.dumps(finite, ensure_ascii=False)
    line = line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
    return line.encode(errors="backslashreplace").decode()


@contextmanager
def progress_bars(*, in_bytes: bool = True) -> Iterator[Progress]:
    """Gives a progress callback that shows one bar for each stage.

    A bar ends as soon as it is full, or it would garble the next line that the server logs.
    """
    started = time.monotonic()
    display: rich.progress.Progress | None = None
    shown = None

    def update(stage: str, done: int, total: int) -> None:
        nonlocal display, shown
        if stage != shown:
            finish()
        if display is None:
            is_awaited = sys.stderr.isatty() and time.monotonic() - started > _QUIET_SECONDS
            if done >= total or (stage == "load" and not is_awaited):
                return
            display, shown = _start_display(in_bytes), stage
            display.add_task(_LABELS.get(stage, stage), completed=done, total=total)
        display.update(display.task_ids[0], completed=done, total=total)
        if done >= total:
            finish()

    def finish() -> None:
        nonlocal display
        if display:
            display.stop()
        display = None

    try:
        yield update
    finally:
        finish()


def _start_display(in_bytes: bool) -> "rich.progress.Progress":
    from rich import console, progress

    display = progress.Progress(
        "{task.description:<11}",
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    )
    display.start()
    return display
