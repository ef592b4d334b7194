"""OpenAI's batch format. The server's own code reads each request and spells its response."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import treadle
from treadle.cli.batch.entries import Entry
from treadle.cli.tables import Row, Table
from treadle.cli.terminal import say
from treadle.errors import InputError
from treadle.server.errors import as_api_error, failed_reply
from treadle.server.offline import translate


def entries_of(table: Table, source: str) -> list[Entry]:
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
    if others := sorted(named - {source}):
        say(f"the requests name {others[0]:.60}, and {source} answers them: -m sets the model")
    return list(map(_entry, table.rows))


def _entry(row: Row) -> Entry:
    name, url, body = (row.cells.get(each) for each in ("custom_id", "url", "body"))
    entry = Entry(row.line, name, cells={"custom_id": name}, error=row.error)
    if not (isinstance(name, str) and isinstance(url, str) and isinstance(body, dict)):
        entry.error = row.error or "a request needs a custom_id and a url, as text, and a body"
    elif str(row.cells.get("method", "POST")).upper() != "POST":
        entry.error = "a request's method must be POST"
    else:
        entry.call = url, json.dumps(body).encode()
        with suppress(treadle.TreadleError):  # `respond` meets it again, and reports it
            ask, _ = translate(*entry.call)
            entry.prompts, entry.options = ask.engine_prompts() * ask.generates, ask.options
    return entry


def respond(
    call: tuple[str, bytes], name: str, model: treadle.Model, replies: list[treadle.Generation]
) -> Mapping[str, Any]:
    """The status and the body that the server would have sent."""
    try:
        ask, writer = translate(*call)
        ask.engine_prompts()  # which may refuse it
        if failed := next((reply for reply in replies if reply.error), None):
            has_begun = failed.prompt_tokens > 0
            raise (failed_reply if has_begun else InputError)(str(failed.error))
        asyncio.run(writer.prepare(name, model, ask))
        return {"status_code": 200, "body": writer.whole(replies)}
    except treadle.TreadleError as cause:
        error = as_api_error(cause)
        return {"status_code": error.status, "body": error.for_openai()}
