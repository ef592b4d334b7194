import types

import treadle
from tests.support.engines import wait_for_an_arrival
from tests.support.features import ids
from treadle.backends.cpu import CpuBackend
from treadle.engine import runner


def chunks_beside_a_stream(small, monkeypatch, seconds_per_token, **options):
    """The steps' costs on a made-up clock, on which tokens cost more the deeper they are."""
    clock, chunks, forward = [0.0], [], CpuBackend.forward

    def costly(backend, batch, *arguments):
        if batch.kind == "decode" and not chunks:  # the stream must not end before the prompt comes
            wait_for_an_arrival(model)
        added = batch.prompt_tokens * seconds_per_token * (1 + batch.rows[-1].start / 4000)
        clock[0] += 0.02 + added
        if batch.kind == "mixed":
            chunks.append((batch.prompt_tokens, added))
        return forward(backend, batch, *arguments)

    monkeypatch.setattr(CpuBackend, "forward", costly)
    monkeypatch.setattr(runner, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    model = treadle.load(small("hybrid"), prefix_cache=False, **options)
    stream = model.stream(ids(20), ignore_eos=True, max_new_tokens=4000)
    next(stream)
    model.generate(ids(4000), max_new_tokens=1)
    model.close()
    assert sum(tokens for tokens, _ in chunks) == 4000
    return chunks[1:-1]


def test_a_long_prompt_adds_about_250_ms_to_a_step(small, monkeypatch):
    assert all(0.2 < added < 0.27 for _, added in chunks_beside_a_stream(small, monkeypatch, 0.002))


def test_the_limit_can_be_set_but_16_tokens_always_go(small, monkeypatch):
    assert {
        tokens for tokens, _ in chunks_beside_a_stream(small, monkeypatch, 0.002, prefill_ms=5)
    } == {16}
