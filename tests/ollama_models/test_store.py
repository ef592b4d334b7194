"""Names, and the reasons that a manifest cannot run, in a store that is built by hand."""

import json

import pytest

import treadle
from treadle.checkpoints import ollama_store, stores

HELD = ("llama3.2:3b", "llama3.2:latest", "registry.ollama.ai/Me/Mine:v1", "hf.co/o/R-GGUF:Q4_K_M")


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("llama3.2", "llama3.2:latest"),
        ("LLaMA3.2:3B", "llama3.2:3b"),
        ("library/llama3.2:3b", "llama3.2:3b"),
        ("registry.ollama.ai/library/llama3.2", "llama3.2:latest"),
        ("me/mine:v1", "Me/Mine:v1"),
        ("hf.co/o/r-gguf:q4_k_m", "hf.co/o/R-GGUF:Q4_K_M"),
        *((name, None) for name in ("me/mine", "mine:v1", "o/R-GGUF:Q4_K_M", "llama3.2:", "")),
        *((name, None) for name in ("../library/llama3.2", "llama3.2/3b", "llama*", "llama3.2\n")),
    ],
)
def test_names_are_read_as_ollama_reads_them(home, tiny_gguf, typed, found):
    for name in HELD:
        home.add_to_ollama(name, tiny_gguf)
    model = stores.look_up(f"ollama://{typed}")
    assert (model and model.name) == found


def test_the_users_store_comes_before_the_services(home, tiny_gguf, tmp_path, monkeypatch):
    service = type(home)(tmp_path / "service")
    own = home.add_to_ollama("both:latest", tiny_gguf)
    paths = [service.add_to_ollama(name, tiny_gguf) for name in ("Both:latest", "only:latest")]
    own.with_name(".DS_Store").touch()
    monkeypatch.setattr(ollama_store, "SERVICE_STORES", (tmp_path / "absent", service.ollama))
    monkeypatch.setenv("HOME", str(home.path))
    monkeypatch.delenv("OLLAMA_MODELS")
    assert [model.path for model in ollama_store.models()] == [own, paths[1]]
    monkeypatch.setenv("OLLAMA_MODELS", f'"{service.ollama}"')
    assert [model.path for model in ollama_store.models()] == paths


def blob_of(home, layer):
    return home.ollama / "blobs" / layer["digest"].replace(":", "-")


def with_config(**config):
    return lambda home, manifest: manifest.update(
        config=home._blob("", json.dumps(config).encode())
    )


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (with_config(remote_host="a cloud", remote_model="big"), "runs at a cloud"),
        (with_config(model_format="safetensors"), "holds m:latest as safetensors"),
        (lambda home, m: blob_of(home, m["layers"][0]).unlink(), "incomplete: there is no"),
        (lambda home, m: blob_of(home, m["layers"][0]).write_text("GGUF"), "has 4 bytes, and its"),
        (lambda _, m: m["layers"][0].update(digest="sha256:../m"), "must be a SHA-256 digest"),
        (lambda _, m: m.update(layers=None), "has 0 files of weights"),
        (lambda _, m: m.update(layers=[3]), "must be a list of objects"),
    ],
)
def test_a_model_that_cannot_run_says_why(home, tiny_gguf, damage, reason):
    path = home.add_to_ollama("m:latest", tiny_gguf)
    damage(home, manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(treadle.ModelError, match=reason):
        treadle.load("m")


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"params": "{"}, "not valid JSON"),
        ({"params": '{"num_ctx": "big"}'}, "num_ctx in the parameters of"),
        ({"params": '{"stop": [1]}'}, "stop in the parameters of"),
        ({"params": '{"temperature": -1}'}, "generation config of m:latest, temperature"),
        ({"messages": "[1]"}, "role in the preset messages of m:latest"),
    ],
)
def test_a_bad_layer_is_named(home, tiny_gguf, layer, reason):
    home.add_to_ollama("m:latest", tiny_gguf, **layer)
    with pytest.raises(treadle.ModelError, match=reason):
        treadle.load("m", threads=1)
