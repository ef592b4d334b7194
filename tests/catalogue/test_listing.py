import hashlib
import json
import re
import shutil

import pytest
from huggingface_hub import hf_hub_download

import treadle
from tests.checkpoints.helpers import write_gguf
from tests.checkpoints.mock_hub import REPO, publish
from tests.support.commands import json_lines
from tests.support.encoders import tiny_encoder
from tests.support.stores import write_json
from tests.support.tiny import tiny_llama
from treadle.engine.catalogue import facts
from treadle.system import machine


def listed():
    return {model.name: model for model in treadle.local_models()}


def test_all_three_stores_are_listed_and_left_as_they_were(hub, home, tiny, ggufs):
    own = publish(hub, tiny.folder)
    treadle.pull(REPO)
    manifest = home.add_to_ollama("tiny:1b", ggufs["Q8_0"])
    home.add_to_lmstudio("maker/Tiny-Chat-GGUF/m-Q4_0.gguf", ggufs["Q4_0"])
    before, hub.requests = home.state(), 0
    models = listed()
    assert {name: (m.store, m.format, m.weight_type) for name, m in models.items()} == {
        REPO: ("huggingface", "safetensors", "F32"),
        "tiny:1b": ("ollama", "gguf", "Q8_0"),
        "tiny-chat": ("lmstudio", "gguf", "Q4_0"),
    }
    for model in models.values():
        assert (model.architecture, model.context, model.tasks) == ("llama", 512, ("generate",))
        assert (model.parameters, model.problem) == (tiny.reference.num_parameters(), None)
        with treadle.load(model.source, threads=1, quantize=None) as loaded:
            assert next(iter(loaded.config.weight_types)) == model.weight_type
    found = treadle.describe(REPO)
    assert models[REPO].memory == found.weight_bytes + found.kv_bytes + found.working_bytes
    assert models[REPO].size == sum(map(len, own.values()))
    assert models["tiny-chat"].size == ggufs["Q4_0"].stat().st_size
    assert models["tiny:1b"].digest == hashlib.sha256(manifest.read_bytes()).hexdigest()
    assert (home.state(), hub.requests) == (before, 0)


def test_what_other_programs_cached_is_listed(gguf_repo):
    for name in ("m-F16.gguf", "m-Q8_0.gguf"):
        hf_hub_download(REPO, name)
    assert {name: model.problem for name, model in listed().items()} == {
        f"{REPO}:F16": None,
        f"{REPO}:Q8_0": None,
    }


def test_an_embedding_model_that_was_cached_without_its_pooling_must_be_pulled(hub, tmp_path):
    folder = tmp_path / "m"
    tiny_encoder(folder, pooling="cls")
    paths = [path for path in folder.rglob("*") if path.is_file()]
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(REPO, name)  # as Transformers would
    assert "how it pools: `treadle pull`" in listed()[REPO].problem
    with pytest.raises(treadle.ModelError, match="how it pools"):
        treadle.load(listed()[REPO].source)
    treadle.pull(REPO)
    with treadle.load(listed()[REPO].source) as pulled, treadle.load(folder) as whole:
        assert pulled.embed(["a loom"]).tolist() == whole.embed(["a loom"]).tolist()


def test_a_model_that_was_only_inspected_is_not_listed(hub, tmp_path):
    tiny_llama(tmp_path / "m", max_shard_size="150KB")
    publish(hub, tmp_path / "m")
    treadle.describe(REPO)
    assert listed() == {}
    treadle.pull(REPO)
    assert listed()[REPO].problem is None


def test_headers_are_read_again_only_after_a_change(home, ggufs, monkeypatch):
    path = home.add_to_lmstudio("a/one/m.gguf", ggufs["Q8_0"])
    home.add_to_lmstudio("a/two/m.gguf", ggufs["F16"])
    write_gguf(home.add_to_lmstudio("a/odd/m.gguf", path), {"general.architecture": "odd"}, {})
    first, read, reads = listed(), facts._read, []
    monkeypatch.setattr(facts, "_read", lambda files: reads.append(files.name) or read(files))
    assert (listed(), reads) == (first, [])
    shutil.copy(ggufs["Q4_0"], path)
    second = listed()
    assert (reads, second["one"].weight_type) == (["a/one/m.gguf"], "Q4_0")
    assert [name for name in first if first[name].digest != second[name].digest] == ["one"]
    for entry in facts.cache_folder().glob("catalogue/*"):
        entry.write_text("[")
    assert listed() == second


def test_broken_entries_say_why_and_hide_no_other(home, ggufs, tiny, tmp_path):
    good = ggufs["Q8_0"]
    home.add_to_ollama("good:latest", good)
    home.add_to_ollama("adapted:latest", good, adapter="GGUF")
    home.add_to_ollama("garbled:latest", good).write_text("{")
    home.add_to_lmstudio("a/cut/m.gguf", good).write_bytes(good.read_bytes()[:-100])
    home.add_to_lmstudio("a/empty/m.gguf", good).write_bytes(b"")
    home.add_to_lmstudio("a/part/m-00001-of-00002.gguf", good)
    home.add_to_lmstudio("a/coming/downloading_m.gguf.part", good)
    write_json(home.add_to_lmstudio("a/odd", tiny.folder) / "config.json", {"model_type": "odd"})
    (home.add_to_lmstudio("a/mute", tiny.folder) / "tokenizer.json").unlink()
    (home.lmstudio / "models/stray").touch()
    write_json(home.lmstudio / "settings.json", {"downloadsFolder": 1})
    write_json(home.lmstudio / "hub/models/a/b/manifest.json", {"dependencies": [1]})
    (tmp_path / "cache/models--a--file").parent.mkdir()
    (tmp_path / "cache/models--a--file").touch()
    snapshot = tmp_path / "cache/models--a--gone/snapshots/1"
    snapshot.mkdir(parents=True)
    (snapshot / "m.gguf").symlink_to("../../blobs/1")
    reasons = {
        "good:latest": "None",
        "garbled:latest": "not valid JSON",
        "adapted:latest": "cut off",
        "cut": "cut off",
        "empty": "is empty",
        "part": "part 2 of 2 is missing",
        "odd": "'odd' is not supported",
        "mute": "has no tokenizer.json",
        "a/gone:m": "not downloaded in full",
    }
    models = listed()
    assert models.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert reason in str(models[name].problem)


def test_lm_studio_may_keep_its_models_elsewhere(home, ggufs, tmp_path):
    moved, disk = tmp_path / "moved", tmp_path / "disk"
    roots = {"old": home.path / ".cache/lm-studio/models", "moved": moved / "models", "far": disk}
    for name, root in roots.items():
        home.add_to_lmstudio(f"a/{name}/m.gguf", ggufs["Q4_0"], root)
    assert listed().keys() == {"old"}
    (home.path / ".lmstudio-home-pointer").write_text(f"{moved}\n")
    write_json(moved / "settings.json", {"downloadsFolder": str(disk)})
    assert listed().keys() == roots.keys()


def test_details_need_no_load(home, ggufs, tiny):
    home.add_to_ollama("tiny:1b", ggufs["Q8_0"], system="Be brief.", params='{"top_k": 3}')
    stored, folder = treadle.find_local_model("tiny:1b"), treadle.LocalModel.of(tiny.folder)
    assert (folder.source, folder.store) == (str(tiny.folder), "")
    assert treadle.LocalModel.of("TINY:1b") == stored
    keys = json.loads(json.dumps(stored.metadata(), allow_nan=False))
    assert folder.metadata().items() <= keys.items()
    assert (keys["llama.block_count"], folder.metadata()["llama.embedding_length"]) == (2, 64)
    assert stored.capabilities() == folder.capabilities() == ("completion",)
    given = stored.defaults()
    assert (given["system"], given["options"]) == ("Be brief.", {"top_k": 3})
    assert "<|im_start|>" in folder.defaults()["template"]


def test_capabilities_follow_the_template(home, tiny):
    folder = home.add_to_lmstudio("a/able", tiny.folder)
    template = "{{ tools }}{% for m in messages %}<think></think>{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    assert treadle.find_local_model("able").capabilities() == ("completion", "tools", "thinking")


def test_a_source_that_is_not_here_is_not_fetched(gguf_repo):
    with pytest.raises(treadle.ModelError, match="not downloaded"):
        treadle.LocalModel.of(REPO)
    assert gguf_repo.requests == 0


@pytest.mark.parametrize("key", ["tokenizer.ggml.model", "tokenizer.ggml.pre"])
def test_a_tokenizer_that_would_be_refused_is_told(home, ggufs, key):
    data = bytearray(ggufs["Q4_0"].read_bytes())
    data[data.index(key.encode()) + len(key) + 12] = ord("?")  # after the value's type and length
    home.add_to_lmstudio("a/odd/m.gguf", ggufs["Q4_0"]).write_bytes(data)
    with pytest.raises(treadle.ModelError, match=r"'\?") as raised:
        treadle.load("odd", threads=1)
    assert listed()["odd"].problem in str(raised.value)


def test_odd_names_are_shown_as_escapes(command, home, ggufs):
    home.add_to_lmstudio("a/x\x1b[2J\ny/m.gguf", ggufs["Q4_0"]).write_bytes(b"")
    home.add_to_lmstudio("a/模型\u202e/m.gguf", ggufs["Q4_0"])
    rows = command("list").out.splitlines()
    assert {row.split()[0] for row in rows} == {"NAME", r"x\x1b[2j\ny", r"模型\u202e"}
    error = command("rm", "模型", status=1).err.rstrip()
    assert r"Did you mean 模型\u202e?" in error
    assert all(map(str.isprintable, [*rows, error]))


def test_a_template_that_would_be_refused_is_told(command, home, ggufs):
    home.add_to_ollama("good:latest", ggufs["Q4_0"], template="{{ .Prompt }}")
    home.add_to_ollama("odd:latest", ggufs["Q4_0"], template="{{ if .Prompt }}")
    good, odd = listed()["good:latest"], listed()["odd:latest"]
    assert (good.chat_problem, odd.problem) == (None, None)
    assert odd.chat_problem == treadle.load_tokenizer(odd.source).template_refusal
    assert "not to chat: Treadle cannot follow this model's Go template" in command("list").out


def test_the_command(command, home, ggufs, tiny, monkeypatch):
    assert "treadle pull" in command("list").err
    home.add_to_ollama("tiny:1b", ggufs["F16"])
    write_json(home.add_to_lmstudio("a/odd", tiny.folder) / "config.json", {"model_type": "odd"})
    assert [re.split(r"  +", line) for line in command("list").out.splitlines()] == [
        ["NAME", "STORE", "TYPE", "SIZE", "RUNS"],
        ["odd", "lmstudio", "-", "0.4 MiB", "no: architecture 'odd' is not supported"],
        ["tiny:1b", "ollama", "F16", "0.2 MiB", "yes"],
    ]
    sources = [row["source"] for row in json_lines(command("list", "--json").out)]
    assert sources == ["lmstudio://a/odd", "ollama://tiny:1b"]
    monkeypatch.setattr(machine, "available_memory", lambda: 2**20)
    assert re.search(r"slowly: it needs \d+\.\d MiB, and 1\.0 MiB are", command("list").out)
