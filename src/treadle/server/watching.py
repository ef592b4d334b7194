"""Reloads a model when its files change."""

import asyncio
import logging
from contextlib import suppress

import watchfiles

from treadle.server import model_files
from treadle.server.errors import ApiError
from treadle.server.hosting import Served
from treadle.server.settings import local_path

_log = logging.getLogger("treadle.server")
_SETTLE_SECONDS = 1.0  # for which the files must stay as they are
_LOOK_MS = 2000  # no event comes from a network drive, nor when a link is pointed elsewhere


async def watch(served: Served, stop: asyncio.Event) -> None:
    """Events only wake it. The files' signature says whether anything has changed."""
    while not stop.is_set():
        if local := local_path(served.source):
            try:
                async for _ in watchfiles.awatch(
                    model_files.folder_of(local[0]),
                    stop_event=stop,
                    recursive=False,
                    rust_timeout=_LOOK_MS,
                    yield_on_timeout=True,
                ):
                    await _reload_if_changed(served)
            except (OSError, RuntimeError) as error:  # the folder has gone, or there are no watches
                _log.debug("cannot watch %s: %s", served.name, error)
                await _reload_if_changed(served)
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _LOOK_MS / 1000)


async def _reload_if_changed(served: Served) -> None:
    seen = model_files.signature(served.source)
    if not seen or seen == served.tried:
        return
    await asyncio.sleep(_SETTLE_SECONDS)
    if await asyncio.to_thread(model_files.writer_of, seen):
        return  # the next look may find the same files closed
    if model_files.signature(served.source) == seen != served.tried:
        with suppress(ApiError):  # it has been logged, and the next change is tried anew
            await served.reload()
