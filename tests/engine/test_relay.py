import asyncio
from unittest.mock import Mock

import pytest

from treadle.engine.managing.relay import Relay


def test_many_calls_wake_the_loop_once_and_a_failure_loses_no_other():
    async def run():
        loop, seen, done = asyncio.get_running_loop(), [], asyncio.Event()
        loop.call_soon_threadsafe = wake = Mock(wraps=loop.call_soon_threadsafe)
        loop.set_exception_handler(lambda loop, context: seen.append(type(context["exception"])))
        relay = Relay(loop)
        relay.call(seen.append, 1)
        relay.call(int, "no number")
        relay.call(seen.append, 2)
        relay.call(asyncio.Event.set, done)
        await done.wait()
        assert (seen, wake.call_count) == ([1, ValueError, 2], 1)
        return relay

    relay = asyncio.run(run())
    with pytest.raises(RuntimeError, match="closed"):
        relay.call(print, 3)
