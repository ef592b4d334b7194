import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import treadle
from tests.support.commands import user
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.qwen3_5 import tiny_qwen3_5

HISTORY = ids(70)
ROOT = Path(__file__).parents[2]


def tokens_in(rows):
    count = sum(len(row.tokens) for row in rows)
    rows.clear()
    return count


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_feeding_and_generating_never_recompute(folder, computed, prefix_cache):
    lone = cold(folder)
    logits, reply = lone.logits(HISTORY), lone.generate(HISTORY, **OPTIONS)
    session = treadle.load(folder, prefix_cache=prefix_cache).session()
    computed.clear()
    np.testing.assert_array_equal(session.feed(HISTORY[:50]), logits[49])
    for position in range(50, 70):
        np.testing.assert_array_equal(session.feed([HISTORY[position]]), logits[position])
    assert tokens_in(computed) == 70
    assert essence(session.generate(**OPTIONS)) == essence(reply)
    assert session.generate([30], max_new_tokens=1).cached_tokens == 70 + 23
    assert session.token_ids[:-1] == HISTORY + reply.token_ids + [30]
    session.reset()
    np.testing.assert_array_equal(session.feed(HISTORY[:2]), logits[1])


def test_forks_share_their_history_and_go_their_own_ways(folder, computed):
    session = treadle.load(folder).session()
    session.feed(HISTORY)
    fork = session.fork()
    computed.clear()
    results = [each.feed([token]) for each, token in [(session, 30), (fork, 31), (session, 32)]]
    assert tokens_in(computed) == 3
    for result, tail in zip(results, [[30], [31], [30, 32]], strict=True):
        np.testing.assert_array_equal(result, cold(folder).logits(HISTORY + tail)[-1])
    assert fork.token_ids == [*HISTORY, 31]


def test_a_chat_continues_as_the_model_would(smol):
    model = treadle.load(smol, "q8_0")
    session = model.session()
    first = session.chat(
        [{"role": "system", "content": "Be brief."}, user("I am Ada.")], temperature=0
    )
    second = session.chat("What is my name?", temperature=0)
    assert [m["role"] for m in session.messages] == [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
    ]
    assert (
        second.text == cold(smol, quantize="q8_0").chat(session.messages[:-1], temperature=0).text
    )
    assert second.cached_tokens == first.prompt_tokens + len(first.token_ids) - 1
    assert len(session.token_ids) == second.prompt_tokens + len(second.token_ids)


def test_a_callback_can_halt_and_a_failure_changes_nothing(small):
    model, seen = treadle.load(small("llama"), speculate="ngram"), []
    session = model.session()
    out = session.generate(
        HISTORY, on_token=lambda d: seen.append(d.token_id) or len(seen) < 5, **OPTIONS
    )
    assert (out.finish_reason, out.token_ids) == ("cancelled", seen)
    assert session.token_ids == HISTORY + model.generate(HISTORY, **OPTIONS).token_ids[:5]
    for call, message in [
        (lambda: session.generate([30], on_token=lambda delta: 1 / 0), "ZeroDivisionError"),
        (lambda: session.generate([30], on_token=lambda delta: model.generate([5])), "callback"),
        (lambda: session.feed([999]), "999"),
        (lambda: session.feed([30] * 500), "575 tokens"),
        (lambda: session.generate(n=2), "fork"),
        (lambda: session.chat("hello"), "reset"),
    ]:
        with pytest.raises(treadle.TreadleError, match=message):
            call()
    assert len(session.token_ids) == 75


def test_idle_sessions_hold_nothing(folder):
    model = treadle.load(folder, kv_cache_pages=6, state_slots=2)
    sessions = [model.session() for _ in range(5)]
    for seed, session in enumerate(sessions):
        session.feed(ids(80, seed))
    assert model.stats().free_pages == 6
    np.testing.assert_array_equal(sessions[0].feed([30]), cold(folder).logits([*ids(80), 30])[-1])


@pytest.mark.parametrize(
    ("options", "applies"),
    [
        ({}, True),
        ({"page_size": 4, "threads": 1}, True),
        ({"kv_type": "f32"}, False),
        ({"quantize": "q8_0"}, False),
    ],
)
def test_a_saved_session_resumes_or_is_rebuilt(folder, tmp_path, computed, options, applies):
    session = treadle.load(folder).session()
    session.generate(HISTORY, **OPTIONS)
    session.save(tmp_path / "saved")
    wanted = cold(folder, **options).generate(session.token_ids, **OPTIONS)
    model = treadle.load(folder, speculate=None, **options)  # wrong drafts would add to the count
    computed.clear()
    loaded = model.load_session(tmp_path / "saved")
    assert loaded.token_ids == session.token_ids
    assert essence(loaded.generate(**OPTIONS)) == essence(wanted)
    assert tokens_in(computed) == (1 + 24 if applies else 94 + 23)
    # What a window had left was not in the file, and must not pass for cached.
    shorter = HISTORY[:60]
    assert essence(model.generate(shorter, **OPTIONS)) == essence(
        cold(folder, **options).generate(shorter, **OPTIONS)
    )


def test_a_chat_with_images_is_saved_whole(tmp_path):
    tiny_qwen3_5(tmp_path / "model", vision=True)
    image = np.random.default_rng(0).integers(0, 256, (128, 160, 3), np.uint8)
    session = treadle.load(tmp_path / "model").session()
    session.chat(
        {
            "role": "user",
            "content": [{"type": "image", "image": image}, {"type": "text", "text": "?"}],
        },
        **OPTIONS,
    )
    session.save(tmp_path / "saved")
    for options in ({}, {"max_image_tokens": 6}):
        loaded = treadle.load(tmp_path / "model", **options).load_session(tmp_path / "saved")
        assert loaded.messages == session.messages
        assert (loaded.token_ids == session.token_ids) == (not options)
        wanted = cold(tmp_path / "model", **options).chat(
            [*session.messages, user("And?")], images=[image], **OPTIONS
        )
        assert essence(loaded.chat("And?", **OPTIONS)) == essence(wanted)


def test_other_models_and_other_files_are_refused_with_the_reason(small, tmp_path):
    model, path = treadle.load(small("llama")), tmp_path / "saved"
    session = model.session()
    session.feed(HISTORY)
    session.save(path)
    for other, reason in [(small("llama", seed=1), "final norm"), (small("hybrid"), "vocabulary")]:
        with pytest.raises(treadle.InputError, match=f"another model: its {reason}"):
            treadle.load(other).load_session(path)
    whole = path.read_bytes()
    for data, reason in [
        (b"hello", "other kind"),
        (whole[:8] + b"\x09" + whole[9:], "version 9"),
        (whole[:50], "cut off"),
        (whole[:50] + b"?" + whole[51:], "checksum"),
    ]:
        path.write_bytes(data)
        with pytest.raises(treadle.InputError, match=reason):
            model.load_session(path)
    path.write_bytes(whole[:-5] + b"wrong")  # only the stored keys and values are damaged
    np.testing.assert_array_equal(model.load_session(path).feed([30]), session.feed([30]))


def test_the_beam_search_example_matches_transformers(tiny):
    beam_search = runpy.run_path(str(ROOT / "examples" / "beam_search.py"))["beam_search"]
    beams = beam_search(treadle.load(tiny.folder, kv_type="f32"), HISTORY, width=3, length=6)
    options = {"num_beams": 3, "num_return_sequences": 3, "do_sample": False, "eos_token_id": None}
    expected = tiny.reference.generate(torch.tensor([HISTORY]), max_new_tokens=6, **options)
    assert [tokens for _, tokens in beams] == expected[:, 70:].tolist()
