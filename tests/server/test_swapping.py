import asyncio
import os
import random
import shutil
import signal
import sys
import threading

import openai
import pytest
from safetensors.numpy import load_file, save_file

import treadle
from tests.support.commands import user
from tests.support.exchanges import refusal
from tests.support.pictures import data_url, noise
from tests.support.server import PATIENCE, Server
from tests.support.tiny import tiny_llama
from treadle.server import model_files
from treadle.server.api_error import ApiError
from treadle.server.registry import ModelRegistry
from treadle.server.settings import ServerSettings

PROMPT = {"prompt": "the loom", "max_tokens": 12, "temperature": 0}
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    tiny_llama(folder, seed=1, max_position_embeddings=400_000)
    return folder


def answer_of(source, **options):
    with treadle.load(source, threads=1, kv_cache_mib=1, **options) as model:
        return model.generate(PROMPT["prompt"], max_new_tokens=12, temperature=0).text


def answer(server):
    return server.http.post("/generate", json=PROMPT).json()["text"]


def test_a_watched_file_is_swapped_in_only_once_it_is_whole(endless_folder, other_folder, tmp_path):
    path = treadle.convert(endless_folder, tmp_path / "live.gguf", "f32")
    new = treadle.convert(other_folder, tmp_path / "new.gguf", "f32")
    old_answer, new_answer, data = answer_of(path), answer_of(new), new.read_bytes()
    assert old_answer != new_answer
    with Server("-m", path, "--watch", "--kv-cache-mib", 128) as server:
        endless = {"prompt": [20], "max_tokens": 10**6, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=endless):
            path.write_bytes(data[: len(data) // 2])
            assert "live.gguf is cut off" in refusal(server.http.post("/admin/reload"), 409)
            os.truncate(path, len(data))
            server.logged(f"live stays at version 1: {path} is unfinished")
            with path.open("r+b", buffering=0) as file:
                file.write(data)
                if sys.platform == "linux":
                    assert "being written" in refusal(server.http.post("/admin/reload"), 409)
                    assert answer(server) == old_answer
            server.logged("live is now at version 2")
            assert answer(server) == new_answer
            assert server.metric("treadle_versions_loaded") == 2
        server.logged("live version 1 is freed")
        assert server.metric("treadle_versions_loaded") == 1
        assert server.metric("treadle_failed_reloads_total") >= 1


def sharded(folder, seed):
    tiny_llama(folder, seed=seed, max_shard_size="250KB")
    return sorted(folder.glob("*.safetensors"))


def test_a_watched_folder_is_swapped_in_only_once_every_shard_is_new(tmp_path):
    live, new, scratch = (tmp_path / name for name in ("live", "new", "scratch"))
    _, (first, second) = sharded(live, 0), sharded(new, 1)
    scratch.mkdir()
    with Server("-m", live, "--watch", "--kv-cache-mib", 1, env={"TMPDIR": str(scratch)}) as server:
        before = answer(server)
        shutil.copy(first, live)
        server.logged(
            rf"(stays at version 1: only 1 of its 2 shards .* {second.name} has not|now at)"
        )
        assert "1 of its 2 shards" in refusal(server.http.post("/admin/reload"), 409)
        assert answer(server) == before
        shutil.copy(second, live)
        server.logged("live is now at version 2")
        assert answer(server) == answer_of(new) != before
        server.process.kill()
    assert not list(scratch.iterdir())


@pytest.fixture
def reloading(tmp_path):
    """The shards of a served folder, those of another model, and a function that reloads."""
    live, new = sharded(tmp_path / "live", 0), sharded(tmp_path / "new", 1)
    options = {"threads": 1, "kv_cache_mib": 1}
    [served] = ModelRegistry(
        ServerSettings(sources=(str(tmp_path / "live"),), load_options=options)
    )

    async def reload():
        try:
            await served.reload()
        except ApiError as error:
            return str(error)
        return served.current.model.generate(
            PROMPT["prompt"], max_new_tokens=12, temperature=0
        ).text

    return live, new, lambda: asyncio.run(reload())


@pytest.mark.parametrize("disguise", ["times", "chmod", "no index"])
def test_a_half_replaced_folder_is_known_in_any_guise(reloading, disguise):
    live, new, reload = reloading
    before = live[0].stat()
    shutil.copyfile(new[0], live[0])
    if disguise == "times":
        os.utime(live[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    elif disguise == "chmod":
        live[1].chmod(0o400)
    else:
        live[0].with_name("model.safetensors.index.json").unlink()
    assert "only 1 of its 2 shards" in reload()
    for shard in live:
        shard.touch()
    assert reload() == answer_of(live[0].parent)


def test_shards_must_be_newer_than_the_last_whole_model_though_it_was_refused(reloading):
    live, new, reload = reloading
    config, old = live[0].with_name("config.json"), live[0].read_bytes()
    settings = config.read_text()
    config.write_text("{")
    for source, target in zip(new, live, strict=True):
        shutil.copy(source, target)
    assert "not valid JSON" in reload()
    config.write_text(settings)
    live[0].write_bytes(old)
    assert "only 1 of its 2 shards" in reload()


def test_a_shard_that_was_cut_off_can_be_finished_alone(reloading):
    live, new, reload = reloading
    shutil.copy(new[0], live[0])
    live[1].write_bytes(new[1].read_bytes()[:5000])
    assert "cut off" in reload()
    shutil.copy(new[1], live[1])
    assert reload() == answer_of(new[0].parent)
    if sys.platform == "linux":
        with live[0].with_name(f".{live[0].name}.Ab12Cd").open("wb"):  # as rsync names it
            assert "still being written" in reload()


@pytest.mark.parametrize("shard_size", ["250KB", "150KB"])
def test_a_folder_that_is_emptied_and_filled_again_is_taken_at_the_end(
    reloading, tmp_path, shard_size
):
    live, _, reload = reloading
    folder, new = live[0].parent, tmp_path / "next"
    tiny_llama(new, seed=2, max_shard_size=shard_size)
    for shard in live:
        shard.unlink()
    for file in sorted(new.iterdir(), key=lambda file: file.suffix == ".safetensors"):
        assert "stays at version 1" in reload()
        shutil.copy(file, folder)
    assert reload() == answer_of(new)


@pytest.mark.parametrize("loads", [False, True])
def test_a_shard_that_was_still_changing_during_a_load_can_be_finished_alone(
    reloading, monkeypatch, loads
):
    (live, new, reload), load = reloading, treadle.load
    shutil.copy(new[0], live[0])
    live[1].touch()

    def while_written(source, **options):
        if not loads:
            options["progress"] = lambda *_: live[1].touch()
        model = load(source, **options)
        shutil.copy(new[1], live[1])
        return model

    with monkeypatch.context() as patch:
        patch.setattr(treadle, "load", while_written)
        assert "stays at version 1" in reload()
    shutil.copy(new[1], live[1])
    assert reload() == answer_of(new[0].parent)


def test_a_shard_that_is_only_protected_or_linked_is_not_new(reloading, tmp_path):
    live, _, reload = reloading
    live[0].chmod(0o400)
    assert reload() == answer_of(live[0].parent)
    (tmp_path / "backup").hardlink_to(live[1])
    assert reload() == answer_of(live[0].parent)


def test_each_quantisation_in_a_folder_has_shards_of_its_own(tmp_path):
    parts = [tmp_path / f"m-Q{q}_0-0000{n}-of-00002.gguf" for q in (4, 8) for n in (1, 2)]
    for part in parts:
        part.write_text("old")
    before = model_files.signature(str(tmp_path))
    parts[0].write_text("newer")
    with pytest.raises(treadle.ModelError, match="only 1 of its 2 shards"):
        model_files.check_all_replaced(model_files.signature(str(tmp_path)), before)
    parts[1].write_text("newer")
    model_files.check_all_replaced(model_files.signature(str(tmp_path)), before)


def test_a_reload_checks_the_weights_and_keeps_one_conversion(
    endless_folder, other_folder, tmp_path
):
    folder, cache = shutil.copytree(endless_folder, tmp_path / "live"), tmp_path / "cache"
    flags = "--quantize", "f16", "--kv-cache-mib", 1
    with Server("-m", folder, *flags, env={"TREADLE_CACHE": str(cache)}) as server:
        before, weights = answer(server), load_file(other_folder / WEIGHTS)
        weights["model.norm.weight"] = weights["model.norm.weight"] * 0
        save_file(weights, folder / WEIGHTS)
        assert "damaged" in refusal(server.http.post("/admin/reload"), 409)
        assert answer(server) == before
        shutil.copy(other_folder / WEIGHTS, folder)
        assert server.http.post("/admin/reload").json()["version"] == 2
        assert answer(server) == answer_of(other_folder, quantize="f16") != before
    assert len(list(cache.rglob("*.gguf"))) == 1


def test_emptying_an_unwatched_models_file_changes_nothing(thinker_folder, tmp_path):
    folder = shutil.copytree(thinker_folder, tmp_path / "live")
    with Server("-m", folder, "--kv-cache-mib", 16, "--no-prefix-cache") as server:

        def look():
            part = {"type": "image_url", "image_url": {"url": data_url(noise(64, 64))}}
            return server.openai.chat.completions.create(
                model="m", messages=[user([part])], max_tokens=8, seed=1
            ).choices

        before = look()
        (folder / WEIGHTS).write_bytes(b"")
        assert look() == before
        assert "empty" in refusal(server.http.post("/admin/reload"), 409)


def test_64_clients_get_their_own_answers_across_a_swap(endless_folder, other_folder, tmp_path):
    """The pool is so small that they also wait for pages, and lose them."""
    folder = shutil.copytree(endless_folder, tmp_path / "live")
    chats = [[user(f"Client {number} " + "wool " * (number % 9))] for number in range(64)]
    alone = []
    for source in (endless_folder, other_folder):
        with treadle.load(source, threads=1, kv_cache_mib=1, prefix_cache=False) as model:
            options = {"max_new_tokens": 24, "ignore_eos": True}
            alone.append([model.chat(chat, seed=n, **options).text for n, chat in enumerate(chats)])

    request_ids, ended = [], threading.Semaphore(0)

    async def client(api, number, swapped):
        """Asks until it has had an answer from after the swap. Gives the versions that it saw."""
        chance, versions = random.Random(number), []
        options = {
            "model": "m",
            "max_tokens": 24,
            "seed": number,
            "extra_body": {"ignore_eos": True},
        }
        while True:
            is_last, text = swapped.is_set(), ""
            leaves_at = chance.randrange(20) if chance.random() < 0.3 else None
            async with await api.create(messages=chats[number], stream=True, **options) as stream:
                request_ids.append(stream.response.headers["x-request-id"])
                async for chunk in stream:
                    text += chunk.choices[0].delta.content or ""
                    if leaves_at is not None and len(text) >= leaves_at:
                        break
            ended.release()
            if leaves_at is None:
                versions.append([each[number] for each in alone].index(text))
                if is_last:
                    return versions

    async def crowd(server):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **server.client_options) as api:
            swapped = asyncio.Event()

            def swap():
                assert all(ended.acquire(timeout=PATIENCE) for _ in range(64))
                shutil.copy(other_folder / WEIGHTS, folder)
                return server.http.post("/admin/reload")

            clients = asyncio.gather(*(client(api.chat.completions, n, swapped) for n in range(64)))
            response = await asyncio.to_thread(swap)
            swapped.set()
            assert response.status_code == 200
            return await clients

    with Server("-m", folder, "--kv-cache-pages", 64) as server:
        seen = asyncio.run(crowd(server))
        assert all(versions == sorted(versions) and versions[-1] == 1 for versions in seen)
        assert any(versions[0] == 0 for versions in seen)
        server.logged("POST /v1/chat/completions", count=len(request_ids))
        server.logged("version 1 is freed")
        assert server.is_idle()
        assert server.metric("treadle_versions_loaded") == 1
        assert server.metric("treadle_replies_total", finish_reason="error") == 0


@pytest.mark.extended
def test_a_watched_link_can_be_pointed_at_another_folder(endless_folder, other_folder, tmp_path):
    link, new_link = tmp_path / "current", tmp_path / "next"
    link.symlink_to(endless_folder)
    new_link.symlink_to(other_folder)
    with Server("-m", link, "--watch", "--kv-cache-mib", 1) as server:
        new_link.replace(link)
        server.logged("current is now at version 2")
        assert answer(server) == answer_of(other_folder)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 130
