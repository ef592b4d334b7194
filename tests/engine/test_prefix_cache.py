import os
import stat
import subprocess
import sys

import numpy as np
import pytest

import treadle
from tests.support.commands import user
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.qwen3_5 import THINK_END, tiny_qwen3_5
from treadle.backends.cpu import backend

PREFIX = ids(100)
BRIEF = OPTIONS | {"max_new_tokens": 3}


def tokens_in(rows):
    return sum(len(row.tokens) for row in rows)


def test_requests_that_arrive_together_compute_their_prefix_once(folder, computed):
    prompts = [[*PREFIX, token, 30] for token in (31, 32, 33)]
    outs = treadle.load(folder).generate_batch(prompts, max_new_tokens=1)
    assert [out.cached_tokens for out in outs] == [0, 100, 100]
    assert tokens_in(computed) == 100 + 3 * 2


def test_samples_compute_their_prompt_once(folder, computed):
    out = treadle.load(folder).generate(PREFIX, n=4, max_new_tokens=1)
    assert [sample.cached_tokens for sample in out.samples] == [0, 99, 99, 99]
    assert tokens_in(computed) == 99 + 4


def test_a_reply_is_cached_too_and_a_salt_separates_tenants(folder):
    model = treadle.load(folder)
    longer = PREFIX + model.generate(PREFIX, cache_salt="a", **BRIEF).token_ids + [30]
    outs = [model.generate(longer, cache_salt=salt, **BRIEF) for salt in ("b", None, "a")]
    assert [out.cached_tokens for out in outs] == [0, 0, 102]
    assert essence(outs[0]) == essence(outs[2])


def test_it_can_be_turned_off(folder):
    model = cold(folder)
    assert [model.generate(PREFIX, **BRIEF).cached_tokens for _ in range(2)] == [0, 0]


def test_a_cancelled_prefill_resumes(folder, permits, monkeypatch):
    monkeypatch.setattr(backend, "SLICE_SECONDS", 600)  # or a slow third step would be abandoned
    model = treadle.load(folder, max_batch_tokens=30)
    manager = model.manager()
    request = manager.add_request(PREFIX)
    permits.release(2)
    while model.stats().steps < 3:
        assert manager.get_result(request, timeout=0.01) is None
    manager.cancel_request(request)
    permits.release(100)
    assert manager.get_result(request).finish_reason == "cancelled"
    assert model.generate(PREFIX, **BRIEF).cached_tokens == 90


def test_a_state_is_kept_where_prompts_were_seen_to_diverge(small):
    model = treadle.load(small("hybrid"))
    hits = [model.generate([*PREFIX, token, 30], **BRIEF).cached_tokens for token in (31, 32, 33)]
    assert hits == [0, 0, 100]


def test_a_state_is_kept_after_the_system_prompt(small):
    model = treadle.load(small("hybrid"))
    system = {"role": "system", "content": "You weave all day long. " * 3}
    model.chat([system, user("one")], **BRIEF)
    shared = model.render_chat([system, user("two")]).partition("two")[0]
    assert model.chat([system, user("two")], **BRIEF).cached_tokens == len(
        model.tokenizer.encode(shared)
    )


@pytest.mark.parametrize("restart", [False, True])
def test_each_turn_computes_only_from_the_previous_reply_on(small, tmp_path, restart):
    options = {"cache_dir": tmp_path} if restart else {}
    model, lone = treadle.load(small("hybrid"), **options), cold(small("hybrid"))
    messages, before_reply = [{"role": "system", "content": "Be brief."}], 0
    for turn in range(10):
        messages.append(user(f"Question number {turn}?"))
        out = model.chat(messages, **OPTIONS)
        assert out.cached_tokens == before_reply
        assert essence(out) == essence(lone.chat(messages, **OPTIONS))
        before_reply = len(model.tokenizer.encode(model.render_chat(messages, False)))
        reasoning = f"secret {turn}{model.tokenizer.decode([THINK_END])}"
        messages.append({"role": "assistant", "content": f"{reasoning}Answer {turn}."})
        assert "secret" not in model.render_chat([*messages, user("next")])
        if restart:
            model.close()
            model = treadle.load(small("hybrid"), **options)


def test_images_count_by_content(tmp_path):
    tiny_qwen3_5(tmp_path, vision=True)
    model = treadle.load(tmp_path)
    first, second = np.random.default_rng(0).integers(0, 256, (2, 128, 128, 3), np.uint8)
    outs = [
        model.chat([user("What is it?")], images=[i], **BRIEF)
        for i in (first, second, first.copy())
    ]
    assert outs[1].cached_tokens < 10 < 16 + 10 < outs[2].cached_tokens
    assert essence(outs[0]) == essence(outs[2]) != essence(outs[1])


def cached_after_restart(folder, cache_dir, prompt=PREFIX, salt=None, **options):
    with treadle.load(folder, cache_dir=cache_dir, **options) as model:
        out = model.generate(prompt, cache_salt=salt, **BRIEF)
    options.pop("cache_dir_mib", None)
    assert essence(out) == essence(cold(folder, **options).generate(prompt, **BRIEF))
    return out.cached_tokens


def test_the_disk_is_keyed_by_model_numerics_and_salt(small, tmp_path):
    assert cached_after_restart(small("llama"), tmp_path) == 0
    assert cached_after_restart(small("llama"), tmp_path, page_size=7, threads=1) == 96
    assert cached_after_restart(small("llama", seed=1), tmp_path) == 0
    assert cached_after_restart(small("llama"), tmp_path, kv_type="bf16") == 0
    assert cached_after_restart(small("llama"), tmp_path, quantize="q8_0") == 0
    assert (
        cached_after_restart(
            small("llama"), tmp_path, rope_scaling={"rope_type": "linear", "factor": 2}
        )
        == 0
    )
    assert cached_after_restart(small("llama"), tmp_path, salt="tenant") == 0


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(small, tmp_path, damage):
    cached_after_restart(small("llama"), tmp_path)
    [first], [second] = tmp_path.glob("*/32-*"), tmp_path.glob("*/64-*")
    data = second.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    second.write_bytes(
        {"flip": flipped, "cut": data[:-1], "empty": b"", "swap": first.read_bytes()}[damage]
    )
    assert [cached_after_restart(small("llama"), tmp_path) for _ in range(2)] == [32, 96]


def test_the_disk_is_private_and_bounded_and_spares_other_files(small, tmp_path):
    (tmp_path / "mine.txt").write_text("x" * 10**6)
    with treadle.load(small("llama"), cache_dir=tmp_path, cache_dir_mib=0.25) as model:
        model.generate_batch([ids(400, seed) for seed in range(10)], **BRIEF)
    [own] = [path for path in tmp_path.iterdir() if path.name != "mine.txt"]
    assert 0.2 * 2**20 < sum(path.stat().st_size for path in own.iterdir()) <= 0.25 * 2**20
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (own, *own.iterdir())} == {0}
    assert (tmp_path / "mine.txt").exists()


def test_a_link_in_place_of_the_folder_is_refused(small, tmp_path):
    (tmp_path / f"prefixes-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(treadle.InputError, match="link"):
        treadle.load(small("llama"), cache_dir=tmp_path)


def test_two_processes_share_a_folder(small, tmp_path):
    script = (
        "import sys, treadle\n"
        "for turn in range(12):\n"
        "    with treadle.load(sys.argv[1], cache_dir=sys.argv[2], cache_dir_mib=0.2) as model:\n"
        "        print(model.generate([20 + turn % 3] * 300, seed=1, max_new_tokens=9).token_ids)"
    )
    line = [sys.executable, "-c", script, small("llama"), tmp_path]
    processes = [subprocess.Popen(line, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    lone = cold(small("llama"))
    wanted = [
        str(lone.generate([20 + t % 3] * 300, seed=1, max_new_tokens=9).token_ids)
        for t in range(12)
    ]
    assert [process.communicate()[0].splitlines() for process in processes] == [wanted] * 2
