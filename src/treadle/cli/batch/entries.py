"""Turns a table's rows into the requests of a job."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import treadle
from treadle.cli import tables
from treadle.cli.flags import PromptFlags, system_messages
from treadle.cli.formats import format_type
from treadle.cli.tables import Row, Table, Template
from treadle.cli.terminal import say
from treadle.errors import InputError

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
class Entry:
    line: int
    id: Any = None
    prompts: list[Any] = field(default_factory=list)  # each is text, token ids or messages
    options: dict[str, Any] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)  # its row
    has_own_columns: bool = False  # which are no part of a request
    call: tuple[str, bytes] | None = None  # in OpenAI's format: its URL and its body
    error: str | None = None

    def merged(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Its options over those of the job, with `max_new_tokens` if anything limits a reply."""
        options = {**shared, **self.options}
        is_raw = bool(self.prompts) and not is_chat(self.prompts[0])
        if is_raw and options.get("max_new_tokens") is None and format_type(options) == "text":
            options["max_new_tokens"] = _RAW_TOKENS
        return options


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def read_input(path: Path, template: Template | None, format: str | None) -> Table:
    table = tables.read_table(path, template.columns if template else ["prompt"], format)
    for note in table.notes:
        say(note)
    return table


def entries_of(table: Table, form: PromptFlags, template: Template | None) -> list[Entry]:
    """A fault of one row fails that row. One of the whole table is refused."""
    if not (table.is_plain and template is None):
        _check_columns(table, template)
    return [_entry(table, row, form, template) for row in table.rows]


def _check_columns(table: Table, template: Template | None) -> None:
    columns = table.columns
    if not columns:  # no row could be read, and each says why
        return
    header = Row(0, dict.fromkeys(columns))
    if template and not all(map(header.column, template.columns)):
        raise tables.missing_columns(table.name, template.columns, columns)
    if not (template or header.column("prompt") or header.column("messages")):
        raise tables.missing_columns(table.name, ["prompt"], columns)
    used = list(map(header.column, template.columns)) if template else []
    options = [name for name in columns if name not in used and _option_like(name)]
    if options and template:
        say(f"with --template, these columns are data and set no option: {', '.join(options)}")
    elif options and table.format == "csv":
        raise InputError(
            f"{table.name} has a column {options[0]!r}, which could be data or an option: "
            '--template "{prompt}" passes it through, and JSON Lines can set options for each row'
        )


def _entry(table: Table, row: Row, form: PromptFlags, template: Template | None) -> Entry:
    id_column = row.column("id")
    entry = Entry(row.line, row.cells[id_column] if id_column else None, cells=row.cells)
    try:
        json.dumps(entry.id, allow_nan=False)
    except ValueError:
        return Entry(
            row.line, error='"id" holds NaN or an infinite number, which JSON does not have'
        )
    entry.has_own_columns = template is not None
    try:
        if row.error:
            raise InputError(row.error)
        if template:
            entry.prompts = [form.prompt(template.fill(row))]
        elif table.is_plain:
            entry.prompts = [form.prompt(row.cells[tables.LINE_COLUMN])]
        else:
            known = {id_column, *map(row.column, _REQUEST_FIELDS)}
            others = {name: value for name, value in row.cells.items() if name not in known}
            entry.has_own_columns = not all(map(_option_like, others))
            prompt, messages, nested = (row.cells.get(row.column(n) or n) for n in _REQUEST_FIELDS)
            entry.options = _options(others, nested)
            if table.format == "parquet":  # every row has every column, and null leaves one out
                entry.options = {k: v for k, v in entry.options.items() if v is not None}
            if table.format != "json" and isinstance(prompt, str) and not prompt.strip():
                raise InputError("the row's 'prompt' is empty")  # a cell that nobody filled in
            entry.prompts = [_prompt(prompt, messages, form)]
    except InputError as error:
        entry.error = str(error)
    return entry


def _prompt(prompt: object, messages: Any, form: PromptFlags) -> Any:
    if (prompt is None) == (messages is None):
        raise InputError('a row needs either "prompt" or "messages"')
    if messages is None:
        return form.prompt(prompt) if isinstance(prompt, str) else prompt
    if not is_chat(messages):
        raise InputError('"messages" must be a list of objects with a role and content')
    has_system = messages[0].get("role") == "system"
    return messages if has_system else system_messages(form.system) + messages


def _options(cells: dict[str, Any], nested: object) -> dict[str, Any]:
    if not isinstance(nested, dict | None):
        raise InputError('"options" must be an object; with --template it is data')
    options = {}
    for name, value in cells.items():
        if (option := _option_like(name)) == name:
            options[name] = value
        elif option and value is not None:
            raise InputError(
                f"{name!r} is no option: did you mean {option}? With --template it is data"
            )
    return options | (nested or {})


@cache
def _option_like(column: str) -> str | None:
    """The option that a column is, or may be a slip for."""
    name, options = column.strip().lower(), treadle.GenerationOptions.__annotations__
    # A short word is a letter away from many others: speed, top.
    slips = [each for each in options if len(each) > 4 or each == name]
    close = difflib.get_close_matches(name, slips, n=1, cutoff=0.88)
    return _MEANT.get(name) or next(iter(close), None)
