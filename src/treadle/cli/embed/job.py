"""Reads a file's texts, and embeds and writes them a chunk at a time."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import treadle
from treadle.cli import tables
from treadle.cli.embed.outputs import EmbeddedChunk, TextRow, choose_writer
from treadle.cli.tables.table import LINE_COLUMN, PromptTemplate, Table, TableRow, cell_text
from treadle.cli.terminal import progress_bars, say
from treadle.errors import InputError
from treadle.system.atomic import atomic_file
from treadle.weights import Progress

_CHUNK_ROWS = 1024


def embed_file(
    path: Path,
    input_format: str | None,
    template_text: str | None,
    output: Path,
    overwrite: bool,
    load: Callable[[], treadle.Model],
    options: Mapping[str, Any],
) -> None:
    """Whatever is wrong with a row or the output is refused before any text is embedded."""
    write, is_printed = choose_writer(output), str(output) == "-"
    if not is_printed:
        _check_output(output, path, overwrite)
    template = None if template_text is None else PromptTemplate(template_text)
    table = tables.read_table(path, template.columns if template else [LINE_COLUMN], input_format)
    for note in table.notes:
        say(note)
    rows = _text_rows(table, template)
    if table.format == "lines" and output.suffix == ".npy" and rows[-1].line > len(rows):
        say("blank lines have no vector, so the rows of the output are not the lines' numbers")
    chunks = [rows[first : first + _CHUNK_ROWS] for first in range(0, len(rows), _CHUNK_ROWS)]
    truncated: list[TextRow] = []

    with load() as model:

        def job(chunk: list[TextRow]) -> Any:
            return model.pooler("embed").embedding_job(
                [row.text for row in chunk],
                **options,
                name_of=lambda index: f"{table.name}, {table.unit} {chunk[index].line},",
            )

        def embedded(progress: Progress) -> Iterator[EmbeddedChunk]:
            for number, chunk in enumerate(chunks):
                before, own = number * _CHUNK_ROWS, job(chunk)
                vectors = own.run(lambda done, at=before: progress("embed", at + done, len(rows)))
                truncated.extend(chunk[index] for index in own.truncated)
                yield EmbeddedChunk(chunk, vectors, set(own.truncated))

        for chunk in chunks[1:] if not options["truncate"] else ():
            job(chunk)  # only to find a text that is too long, now and not after hours
        with (
            nullcontext(sys.stdout.buffer) if is_printed else atomic_file(output, 0) as file,
            progress_bars(in_bytes=False) as progress,
        ):
            write(file, rows, embedded(progress))
    cut = (
        f", {len(truncated):,} truncated, from {table.unit} {truncated[0].line}"
        if truncated
        else ""
    )
    say(f"{len(rows):,} text{'s' * (len(rows) > 1)} embedded{cut}")


def _check_output(output: Path, source: Path, overwrite: bool) -> None:
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if output.exists():
        if not output.is_file() or (source.exists() and output.samefile(source)):
            raise InputError(f"--output must be a file of its own, which {output} is not")
        if not overwrite:
            raise InputError(f"{output} exists: give --overwrite to replace it")


def _text_rows(table: Table, template: PromptTemplate | None) -> list[TextRow]:
    wanted = template.columns if template else [LINE_COLUMN]
    header = TableRow(0, dict.fromkeys(table.columns))
    if table.columns and not all(map(header.column, wanted)):
        raise tables.missing_columns(table.name, wanted, table.columns)
    rows = []
    for row in table.rows:
        try:
            if row.error:
                raise InputError(row.error)
            text = template.fill(row) if template else _own_text(row)
        except InputError as error:
            raise InputError(f"{table.name}, {table.unit} {row.line}: {error}") from None
        rows.append(TextRow(row.line, row.cells.get(row.column("id") or "id"), text))
    return rows


def _own_text(row: TableRow) -> str:
    """An empty text has a vector too, which keeps the output's rows in step with the input's."""
    value = row.cells.get(row.column(LINE_COLUMN) or LINE_COLUMN)
    if value is None:
        raise InputError(f"the row has no {LINE_COLUMN!r}")
    if isinstance(value, list | dict):
        raise InputError(f"the row's {LINE_COLUMN!r} is a list or an object, and not a text")
    return cell_text(value)
