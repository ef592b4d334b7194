"""The one path from the engine's thread to an event loop, and those who use it."""

import asyncio
import threading
from contextlib import closing, suppress

import pytest

import treadle
from tests.support.commands import user
from tests.support.engines import wait_until_idle
from tests.support.features import OPTIONS, essence, ids
from treadle.engine.async_stream import running_dispatcher

PROMPTS = [ids(40), ids(9, 1)]
ENDLESS = {"ignore_eos": True, "max_new_tokens": 400}


@pytest.fixture
def model(tiny):
    with treadle.load(tiny.folder, threads=1) as model:
        yield model


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def count_wake_ups():
    loop, wake_ups = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    loop.call_soon_threadsafe = lambda *call, **more: (wake_ups.append(call), wake(*call, **more))
    return wake_ups


def test_many_calls_wake_the_loop_once_and_a_failure_loses_no_other():
    seen = []

    async def main():
        wake_ups, done = count_wake_ups(), asyncio.Event()
        asyncio.get_running_loop().set_exception_handler(
            lambda loop, context: seen.append(type(context["exception"]))
        )
        for call in [(seen.append, 1), (int, "x"), (seen.append, 2), (asyncio.Event.set, done)]:
            running_dispatcher().call(*call)
        await done.wait()
        assert len(wake_ups) == 1
        return running_dispatcher()

    run(main()).call(seen.append, "after the loop has closed")
    assert seen == [1, ValueError, 2]


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt])
def test_an_interrupted_call_loses_no_other(error):
    def interrupted(_):
        raise error

    async def main():
        done = asyncio.Event()
        running_dispatcher().call(interrupted, None)
        running_dispatcher().call(asyncio.Event.set, done)
        return await asyncio.wait_for(done.wait(), 20)

    with closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(main())
        with suppress(KeyboardInterrupt):
            loop.run_until_complete(task)
        assert loop.run_until_complete(task)


def test_the_async_methods_give_what_the_plain_ones_do(model):
    async def streamed():
        return [delta.token_id async for delta in model.astream(PROMPTS[0], **OPTIONS)]

    async def main():
        return await asyncio.gather(
            model.agenerate(PROMPTS[0], n=2, **OPTIONS),
            streamed(),
            model.achat([user("a")], **OPTIONS),
            model.atoken_logprobs(PROMPTS[1], 2),
        )

    out, tokens, answer, logprobs = run(main())
    expected = model.generate(PROMPTS[0], n=2, **OPTIONS)
    assert (essence(out), tokens) == (essence(expected), expected.token_ids)
    assert essence(answer) == essence(model.chat([user("a")], **OPTIONS))
    assert logprobs == model.token_logprobs(PROMPTS[1], 2)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_failure_is_raised_after_the_tokens_before_it(model, streaming):
    seen, options = [], ENDLESS | {"logits_processor": lambda ids, row: row / (1 / (4 - len(ids)))}

    async def main():
        if not streaming:
            await model.agenerate([5], **options)
            return
        async for delta in model.astream([5], **options):
            seen.append(delta)

    with pytest.raises(treadle.TreadleError, match="ZeroDivisionError"):
        run(main())
    assert len(seen) == 3 * streaming


def test_cancelling_the_task_cancels_the_request(model):
    async def main():
        loop, running, cancelled = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

        def hold(token_ids, logits):
            loop.call_soon_threadsafe(running.set)
            assert cancelled.wait(60)

        task = asyncio.create_task(model.agenerate([5], logits_processor=hold, **ENDLESS))
        await running.wait()
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    run(main())
    wait_until_idle(model)
    assert model.stats().steps == 1


def test_a_stream_numbers_its_replies_and_keeps_what_is_not_read(model):
    manager = model.manager()

    async def main():
        with manager.pause():
            stream = await manager.open_stream(PROMPTS, streaming=True, n=2, **OPTIONS)
            wake_ups = count_wake_ups()
        assert manager.join(60)  # while the loop is held up, so one wake-up serves every step
        results, batches = await stream.results(), []
        while batch := await stream.read(most=40):
            batches.append(batch)
        assert len(wake_ups) == 1
        return results, batches

    results, batches = run(main())
    expected = [s for p in PROMPTS for s in model.generate(p, n=2, **OPTIONS).samples]
    assert [out.token_ids for out in results] == [out.token_ids for out in expected]
    assert [len(batch) for batch in batches] == [40, 40, 16]
    for number, out in enumerate(results):
        own = [delta for batch in batches for n, delta in batch if n == number]
        assert ([delta.token_id for delta in own], own[-1].result) == (out.token_ids, out)
    assert manager.get_result() is None


def test_a_stream_counts_against_the_queue_until_it_is_cancelled(model):
    manager = model.manager(max_queue_size=2)

    async def main():
        with manager.pause():
            stream = await manager.open_stream(PROMPTS)
            with pytest.raises(treadle.QueueFullError):
                await manager.open_stream(PROMPTS)
            stream.cancel()
            cancelled = await stream.results()
            stopped = await manager.open_stream(PROMPTS)
            assert manager.stop(hard_stop=True)
        return cancelled + await stopped.results()

    assert [out.finish_reason for out in run(main())] == ["cancelled"] * 2 + ["error"] * 2


def test_the_first_failure_in_a_stream_cancels_the_other_replies(model, permits):
    def fail_the_longer(token_ids, logits):
        assert len(token_ids) != len(PROMPTS[0])

    async def main():
        stream = await model.manager().open_stream(
            PROMPTS, logits_processor=fail_the_longer, **ENDLESS
        )
        permits.release()
        await stream.read()
        permits.release(400)
        return await stream.results()

    assert [out.finish_reason for out in run(main())] == ["error", "cancelled"]


def test_cancelling_stops_a_streams_preparation_and_queues_nothing(model):
    prepared, preparing, cancelled = [], threading.Event(), threading.Event()

    class Prompt(list):
        def __iter__(self):
            prepared.append(self[0])
            preparing.set()
            assert cancelled.wait(60)
            return super().__iter__()

    async def main():
        task = asyncio.create_task(model.manager().open_stream([Prompt([5]), Prompt([6])]))
        assert await asyncio.to_thread(preparing.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    run(main())  # which waits for the loop's threads
    wait_until_idle(model)
    assert (set(prepared), model.stats().steps) == ({5}, 0)
