"""A batch job's input: each row of a table, or of OpenAI's batch format, becomes a request."""

import difflib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import treadle
from treadle.cli import tables
from treadle.cli.flags import PromptFlags, system_messages
from treadle.cli.replies import format_type
from treadle.cli.tables.table import LINE_COLUMN, PromptTemplate, Table, TableRow
from treadle.cli.terminal import say
from treadle.errors import InputError
from treadle.options import declared

_RAW_TOKENS = 128  # raw text may never reach an end token
_REQUEST_FIELDS = ("prompt", "messages", "options")
# What other programs call an option or a part of the prompt. To pass one through would drop it.
_MEANT = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "n_predict": "max_new_tokens",
    "json_schema": "response_format",
    "image_url": "images",
    "system": "messages",
    "system_prompt": "messages",
}


@dataclass
class BatchRequest:
    """What one row asks for, or the `error` that keeps it from running."""

    line: int
    id: Any = None
    prompts: list[Any] = field(default_factory=list)  # each is text, token ids or messages
    options: dict[str, Any] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)  # the whole row, by column
    has_own_columns: bool = False  # whether some are no part of the request, and pass through
    call: tuple[str, bytes] | None = None  # in OpenAI's format: its URL and its body
    error: str | None = None

    def options_over(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """The job's options with the row's over them, and `max_new_tokens` if a limit applies."""
        options = {**shared, **self.options}
        is_raw = bool(self.prompts) and not is_chat(self.prompts[0])
        if is_raw and options.get("max_new_tokens") is None and format_type(options) == "text":
            options["max_new_tokens"] = _RAW_TOKENS
        return options


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def read_input(path: Path, template: PromptTemplate | None, format: str | None) -> Table:
    """Reads the input file, and says what in it was passed over."""
    table = tables.read_table(path, template.columns if template else ["prompt"], format)
    for note in table.notes:
        say(note)
    return table


def read_requests(
    table: Table,
    prompting: PromptFlags,
    template: PromptTemplate | None,
    has_adapters: bool = False,
) -> list[BatchRequest]:
    """A request for each row. A bad row fails alone, and a table with bad columns is refused.

    Unless the job `has_adapters`, a column named `adapter` is data like any other.
    """
    if not (table.is_plain and template is None):
        _check_columns(table, template, has_adapters)
    return [_request(table, row, prompting, template, has_adapters) for row in table.rows]


def _check_columns(table: Table, template: PromptTemplate | None, has_adapters: bool) -> None:
    columns = table.columns
    if not columns:  # no row could be read, and each says why
        return
    header = TableRow(0, dict.fromkeys(columns))
    if template and not all(map(header.column, template.columns)):
        raise tables.missing_columns(table.name, template.columns, columns)
    if not (template or header.column("prompt") or header.column("messages")):
        raise tables.missing_columns(table.name, ["prompt"], columns)
    used = list(map(header.column, template.columns)) if template else []
    options = [name for name in columns if name not in used and _option_like(name, has_adapters)]
    if options and template:
        say(f"with --template, these columns are data and set no option: {', '.join(options)}")
    elif options and table.format == "csv":
        raise InputError(
            f"{table.name} has a column {options[0]!r}, which could be data or an option: "
            '--template "{prompt}" passes it through, and JSON Lines can set options for each row'
        )


def _request(
    table: Table,
    row: TableRow,
    prompting: PromptFlags,
    template: PromptTemplate | None,
    has_adapters: bool,
) -> BatchRequest:
    id_column = row.column("id")
    request = BatchRequest(row.line, row.cells[id_column] if id_column else None, cells=row.cells)
    try:
        json.dumps(request.id, allow_nan=False)
    except ValueError:
        return BatchRequest(
            row.line, error='"id" holds NaN or an infinite number, which JSON does not have'
        )
    request.has_own_columns = template is not None
    try:
        if row.error:
            raise InputError(row.error)
        if template:
            request.prompts = [prompting.prompt(template.fill(row))]
        elif table.is_plain:
            request.prompts = [prompting.prompt(row.cells[LINE_COLUMN])]
        else:
            known = {id_column, *map(row.column, _REQUEST_FIELDS)}
            others = {name: value for name, value in row.cells.items() if name not in known}
            request.has_own_columns = not all(_option_like(name, has_adapters) for name in others)
            prompt, messages, nested = (row.cells.get(row.column(n) or n) for n in _REQUEST_FIELDS)
            request.options = _options(others, nested, has_adapters)
            if table.format == "parquet":  # every row has every column, and null leaves one out
                request.options = {k: v for k, v in request.options.items() if v is not None}
            if table.format != "json" and isinstance(prompt, str) and not prompt.strip():
                raise InputError("the row's 'prompt' is empty")  # a cell that nobody filled in
            request.prompts = [_prompt(prompt, messages, prompting)]
    except InputError as error:
        request.error = str(error)
    return request


def _prompt(prompt: object, messages: Any, prompting: PromptFlags) -> Any:
    if (prompt is None) == (messages is None):
        raise InputError('a row needs either "prompt" or "messages"')
    if messages is None:
        return prompting.prompt(prompt) if isinstance(prompt, str) else prompt
    if not is_chat(messages):
        raise InputError('"messages" must be a list of objects with a role and content')
    has_system = messages[0].get("role") == "system"
    return messages if has_system else system_messages(prompting.system) + messages


def _options(cells: dict[str, Any], nested: object, has_adapters: bool) -> dict[str, Any]:
    """A row's options: its columns that are named for one, and then its `options` object."""
    if not isinstance(nested, dict | None):
        raise InputError('"options" must be an object; with --template it is data')
    options = {}
    for name, value in cells.items():
        if (option := _option_like(name, has_adapters)) == name:
            options[name] = value
        elif option and value is not None:
            raise InputError(
                f"{name!r} is no option: did you mean {option}? With --template it is data"
            )
    return options | (nested or {})


@cache
def _option_like(column: str, has_adapters: bool) -> str | None:
    """The option that a column is, or may be a slip for."""
    name, options = column.strip().lower(), declared(treadle.GenerationOptions)
    usable = [each for each in options if has_adapters or each != "adapter"]
    # A short word is a letter away from many others: speed, top.
    slips = [each for each in usable if len(each) > 4 or each == name]
    close = difflib.get_close_matches(name, slips, n=1, cutoff=0.88)
    return _MEANT.get(name) or next(iter(close), None)


def is_openai_batch(table: Table) -> bool:
    """Whether the rows are requests in OpenAI's batch format."""
    columns = set(table.columns)
    is_ours = {"prompt", "messages"} & columns
    return table.format == "json" and {"custom_id", "body"} <= columns and not is_ours


def read_openai_requests(
    table: Table, source: str, adapters: Collection[str] = ()
) -> list[BatchRequest]:
    """A request for each row in OpenAI's batch format, read by the server's own code."""
    lines: dict[str, int] = {}
    for row in table.rows:
        name = row.cells.get("custom_id")
        if isinstance(name, str) and lines.setdefault(name, row.line) != row.line:
            raise InputError(
                f"{table.name}: {table.unit}s {lines[name]} and {row.line} have the same "
                f"custom_id, {name!r:.60}, so their replies could not be told apart"
            )
    bodies = (row.cells.get("body") for row in table.rows)
    named = {str(body.get("model") or source) for body in bodies if isinstance(body, dict)}
    if others := sorted(named - {source, *adapters}):
        say(f"the requests name {others[0]:.60}, and {source} answers them: -m sets the model")
    return [_openai_request(row, adapters) for row in table.rows]


def _openai_request(row: TableRow, adapters: Collection[str]) -> BatchRequest:
    from treadle.server.protocols.openai_batch import translate  # slow to import

    name, url, body = (row.cells.get(each) for each in ("custom_id", "url", "body"))
    request = BatchRequest(row.line, name, cells={"custom_id": name}, error=row.error)
    if not (isinstance(name, str) and isinstance(url, str) and isinstance(body, dict)):
        request.error = row.error or "a request needs a custom_id and a url, as text, and a body"
    elif str(row.cells.get("method", "POST")).upper() != "POST":
        request.error = "a request's method must be POST"
    else:
        request.call = url, json.dumps(body).encode()
        with suppress(treadle.TreadleError):  # the executor meets it again, and reports it
            parsed, _ = translate(*request.call)
            request.prompts = parsed.engine_prompts() * parsed.generates
            request.options = parsed.options
            if parsed.model in adapters:
                request.options = parsed.options | {"adapter": parsed.model}
    return request
