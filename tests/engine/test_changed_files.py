"""A loaded model stays that model whatever befalls its files, or it fails and says why."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import treadle
from tests.support.awq import pack_awq
from tests.support.families import edit_config
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.pictures import noise
from tests.support.qwen3_5 import IMAGE_PAD, VISION_END, VISION_START, tiny_qwen3_5
from tests.support.tiny import tiny_llama
from treadle.backends.cpu import CpuBackend
from treadle.engine.loading import digests, reservations

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp ignores")
WEIGHTS, PROMPT = "model.safetensors", ids(70)
WRITTEN = "has been written to.* load the model again"


def overwrite(path, other):
    with path.open("r+b") as file:
        file.write(other.read_bytes())


def overwrite_keeping_times(path, other):
    before = path.stat()
    overwrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def overwrite_keeping_times_and_protect(path, other):
    overwrite_keeping_times(path, other)
    path.chmod(0o400)


def change_through_a_mapping(path, other):
    np.memmap(path, np.uint8, "r+")[-2000] ^= 1


def truncate(path, other):
    os.truncate(path, 100)


def rename_over(path, other):
    shutil.copy(other, path.with_name(".new")).replace(path)


def delete(path, other):
    path.unlink()


def move_away(path, other):
    path.rename(path.with_name("elsewhere"))


def link_and_protect(path, other):
    path.with_name(".backup").hardlink_to(path)
    path.chmod(0o400)


def touch(path, other):
    path.touch()


HARMFUL = [overwrite, overwrite_keeping_times, change_through_a_mapping, truncate]
HARMLESS = [rename_over, delete, move_away, link_and_protect]


@pytest.fixture
def live(small, tmp_path):
    return shutil.copytree(small("llama"), tmp_path / "live")


@pytest.fixture
def other(small):
    return small("llama", seed=1) / WEIGHTS


def mapped(source, **options):
    return treadle.load(source, mmap=True, threads=2, **options)


def wait_for_digests():
    for thread in threading.enumerate():
        if thread.name == "treadle-digest":
            thread.join()


def during_step(monkeypatch, number, before, after=lambda: None):
    """Acts between the checks around a step."""
    steps, forward = [], CpuBackend.forward

    def interrupted(*arguments):
        steps.append(1)
        if len(steps) != number:
            return forward(*arguments)
        before()
        is_done = forward(*arguments)
        after()
        return is_done

    monkeypatch.setattr(CpuBackend, "forward", interrupted)


@pytest.mark.parametrize("change", [*HARMLESS, touch])
def test_a_mapped_model_outlives_what_leaves_its_bytes_alone(small, live, other, change):
    model = mapped(live)
    longer = PROMPT + model.generate(PROMPT, **OPTIONS).token_ids
    change(live / WEIGHTS, other)
    wanted = cold(small("llama")).generate(longer, **OPTIONS)
    assert essence(model.generate(longer, **OPTIONS)) == essence(wanted)


def test_so_does_a_large_one_once_it_has_been_hashed(small, live, monkeypatch):
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    model = mapped(live)
    wait_for_digests()
    touch(live / WEIGHTS, None)
    np.testing.assert_array_equal(model.logits(PROMPT), cold(small("llama")).logits(PROMPT))


@pytest.mark.parametrize("change", [*HARMFUL, overwrite_keeping_times_and_protect])
def test_a_mapped_model_whose_bytes_have_changed_fails(live, other, change):
    model = mapped(live)
    model.generate(PROMPT, **OPTIONS)
    change(live / WEIGHTS, other)
    for _ in range(2):
        with pytest.raises(treadle.ModelError, match=WRITTEN):
            model.generate(PROMPT, **OPTIONS)


def test_no_later_rename_or_chmod_excuses_a_write(small, live, other):
    model = mapped(live)
    overwrite_keeping_times(live / WEIGHTS, other)
    for change in (lambda *_: None, link_and_protect, rename_over):
        change(live / WEIGHTS, other)
        with pytest.raises(treadle.ModelError, match=WRITTEN):
            model.generate(PROMPT, **OPTIONS)
        wanted = cold(other.parent).logits(PROMPT)
        np.testing.assert_array_equal(mapped(live).logits(PROMPT), wanted)


def test_so_does_one_that_was_mapped_for_lack_of_memory(tmp_path, monkeypatch):
    tiny_llama(tmp_path, hidden_size=256, intermediate_size=4096)
    monkeypatch.setattr(reservations, "available_memory", lambda **_: 80 << 20)
    model = treadle.load(tmp_path, max_batch_tokens=8)
    assert model.stats().mmap
    truncate(tmp_path / WEIGHTS, None)
    with pytest.raises(treadle.ModelError, match=WRITTEN):
        model.generate(PROMPT)


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_change_in_mid_step_gives_no_token_and_no_key(small, tmp_path, monkeypatch, kind, change):
    live, cache_dir = shutil.copytree(small(kind), tmp_path / "live"), tmp_path / "cache"
    tokens = []
    with mapped(live, cache_dir=cache_dir, max_batch_tokens=64) as model:
        during_step(monkeypatch, 1, lambda: change(live / WEIGHTS, small(kind, 1) / WEIGHTS))
        with pytest.raises(treadle.ModelError, match=WRITTEN):
            tokens.extend(model.stream(PROMPT[:40], **OPTIONS))
        assert (tokens, model.stats().cached_pages) == ([], 0)
    assert not [path for path in cache_dir.rglob("*") if path.is_file()]


def test_bytes_that_were_wrong_for_only_part_of_a_step_leave_no_trace(
    small, live, other, monkeypatch
):
    wanted, model = cold(small("llama")).generate(PROMPT, **OPTIONS), mapped(live)
    during_step(
        monkeypatch,
        3,
        lambda: overwrite(live / WEIGHTS, other),
        lambda: overwrite(live / WEIGHTS, small("llama") / WEIGHTS),
    )
    assert essence(model.generate(PROMPT, **OPTIONS)) == essence(wanted)


def test_pages_that_were_lost_stay_lost_though_the_file_is_whole_again(small, live, monkeypatch):
    path, model = live / WEIGHTS, mapped(live)
    whole = small("llama") / WEIGHTS
    during_step(monkeypatch, 1, lambda: truncate(path, None), lambda: overwrite(path, whole))
    with pytest.raises(treadle.ModelError, match=WRITTEN):
        model.generate(PROMPT, **OPTIONS)
    wanted = cold(small("llama")).generate(PROMPT, **OPTIONS)
    assert essence(mapped(live).generate(PROMPT, **OPTIONS)) == essence(wanted)


@pytest.mark.parametrize("copy", ["q8_0", "rearranged"])
def test_a_mapped_copy_in_the_cache_is_watched_too(tmp_path, monkeypatch, copy):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    tiny_llama(tmp_path / "float", intermediate_size=128)
    pack_awq(tmp_path / "float", tmp_path / "awq", 32)
    model = (
        mapped(tmp_path / "float", quantize=copy) if copy == "q8_0" else mapped(tmp_path / "awq")
    )
    truncate(*tmp_path.rglob(f"{copy}-*"), None)
    with pytest.raises(treadle.ModelError, match=WRITTEN):
        model.generate(PROMPT)


def test_a_session_can_be_saved_from_a_model_that_has_lost_its_file(small, live, tmp_path):
    session = mapped(live).session()
    session.feed(PROMPT)
    truncate(live / WEIGHTS, None)
    session.save(tmp_path / "saved")
    assert cold(small("llama")).load_session(tmp_path / "saved").token_ids == PROMPT


def test_a_pytorch_file_that_is_cut_short_gives_an_error(live):
    torch.save(load_file(live / WEIGHTS), live / "pytorch_model.bin")
    (live / WEIGHTS).unlink()
    model = mapped(live)
    with pytest.MonkeyPatch.context() as patch:
        during_step(patch, 1, lambda: truncate(live / "pytorch_model.bin", None))
        with pytest.raises(treadle.ModelError, match=WRITTEN):
            model.generate(PROMPT)


@pytest.mark.parametrize("change", [overwrite, truncate, rename_over])
@pytest.mark.parametrize("options", [{}, {"quantize": "q8_0"}], ids=str)
def test_a_change_during_a_load_fails_it(tmp_path, monkeypatch, other, options, change):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    tiny_llama(tmp_path / "live", intermediate_size=8192)  # which is repacked in two batches
    changes = [change]

    def progress(*_):
        if changes:
            changes.pop()(tmp_path / "live" / WEIGHTS, other)

    with pytest.raises(treadle.ModelError, match="live changed while it was being read"):
        treadle.load(tmp_path / "live", progress=progress, **options)
    assert not list(tmp_path.rglob("*.gguf"))


def test_so_does_a_change_to_the_draft_model(small, live, other):
    with pytest.raises(treadle.ModelError, match="live changed while it was being read"):
        treadle.load(
            small("llama"), speculate=live, progress=lambda *_: truncate(live / WEIGHTS, other)
        )


def test_other_files_in_the_folder_may_change_during_a_load(live):
    model = treadle.load(live, progress=lambda *_: (live / "trainer_state.json").write_text("{}"))
    model.update_weights({"model.norm.weight": np.ones(64, np.float32)})
    assert model.generate(PROMPT, max_new_tokens=1).token_ids


def test_a_file_may_be_protected_and_linked_during_a_load_or_before_an_update(live):
    changes = [link_and_protect]
    model = treadle.load(live, progress=lambda *_: changes and changes.pop()(live / WEIGHTS, None))
    assert not changes
    (live / WEIGHTS).chmod(0o600)
    model.update_weights({"model.norm.weight": np.zeros(64, np.float32)})
    assert not model.logits(PROMPT).any()


def test_an_update_takes_nothing_from_files_that_have_changed(small, live, other):
    model, weights = treadle.load(live), load_file(other)
    overwrite(live / WEIGHTS, other)
    as_many = {name: weights[name] for name in weights if name != "model.norm.weight"}
    as_many["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(64)  # which is dropped
    with pytest.raises(treadle.ModelError, match="pass every weight"):
        model.update_weights(as_many)
    edit_config(live, rms_norm_eps=0.1)
    with pytest.raises(treadle.ModelError, match="so has its config"):
        model.update_weights(weights)
    np.testing.assert_array_equal(model.logits(PROMPT), cold(small("llama")).logits(PROMPT))


def test_a_shard_takes_one_descriptor_and_a_lack_of_them_is_named(tmp_path):
    tiny_llama(tmp_path, num_hidden_layers=8, max_shard_size="10KB")
    shards = len(list(tmp_path.glob("*.safetensors")))
    script = f"""
import resource, treadle
for limit in ({shards + 20}, {shards // 2}):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    print(treadle.load({str(tmp_path)!r}, threads=1).config.num_layers)
    import gc; gc.collect()
"""
    child = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=False
    )
    assert shards > 40
    assert child.stdout == "8\n"
    assert child.stderr.endswith("Too many open files\n")


def look(model):
    return model.logits([20, VISION_START, IMAGE_PAD, VISION_END, 30], images=[noise(64, 64)])


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """The folder of a model with a tower, by its format and seed."""

    @cache
    def build(form, seed):
        folder = tmp_path_factory.mktemp("seeing")
        if form == "gguf":
            treadle.convert(build("folder", seed), folder / "m.gguf", "f32")
        else:
            tiny_qwen3_5(folder, vision=True, seed=seed)
        return folder

    return build


@pytest.mark.parametrize("change", [rename_over, delete, touch, overwrite, truncate])
@pytest.mark.parametrize(("form", "name"), [("folder", WEIGHTS), ("gguf", "mmproj-m.gguf")])
def test_the_first_image_meets_the_tower_that_was_loaded(seeing, tmp_path, form, name, change):
    live = shutil.copytree(seeing(form, 0), tmp_path / "live")
    model, warm = treadle.load(live), treadle.load(live, warmup=True)
    change(live / name, seeing(form, 1) / name)
    (live / "preprocessor_config.json").write_text('{"image_mean": 0.1}')
    wanted = look(treadle.load(seeing(form, 0)))
    np.testing.assert_array_equal(look(warm), wanted)
    if change not in HARMFUL:
        np.testing.assert_array_equal(look(model), wanted)
    else:
        with pytest.raises(treadle.ModelError, match=WRITTEN):
            look(model)
        assert model.generate([20], max_new_tokens=1).token_ids


def test_a_tower_outlives_a_fine_tuning_that_left_it_alone(seeing, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)  # so that it is hashed in the background
    live = shutil.copytree(seeing("folder", 0), tmp_path / "live")
    model, weights = treadle.load(live), load_file(seeing("folder", 0) / WEIGHTS)
    wait_for_digests()
    tuned = {name: w if "visual" in name else w * 2 for name, w in weights.items()}
    (live / WEIGHTS).write_bytes(save(tuned, {"format": "pt"}))
    np.testing.assert_array_equal(look(model), look(treadle.load(seeing("folder", 0))))


@pytest.mark.parametrize("other_handler", ["", "faulthandler.enable()"])
def test_only_the_models_bus_errors_are_caught(live, other_handler):
    script = f"""
import faulthandler, mmap, os, treadle
from treadle.checkpoints.held import hold
from pathlib import Path
path = Path({str(live / WEIGHTS)!r})
held, foreign = hold(path), mmap.mmap(os.open(path, os.O_RDONLY), 0, access=mmap.ACCESS_READ)
ours = held.mapping()
{other_handler}
held.check()
os.truncate(path, 0)
print(ours[-1], held.has_faulted(), flush=True)
foreign[-1]
"""
    child = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=False
    )
    assert (child.stdout, child.returncode) == ("0 True\n", -signal.SIGBUS)
    assert ("Bus error" in child.stderr) == bool(other_handler)
