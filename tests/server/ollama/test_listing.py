"""The routes that describe models, for those given with `-m`."""

import shutil
from datetime import UTC, datetime

import pytest

import treadle
from tests.support.adapters import write_adapter
from tests.support.asgi import serving
from tests.support.commands import user
from tests.support.exchanges import refusal


def show(http, **body):
    response = http.post("/api/show", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_what_apps_probe(served):
    assert served.http.get("/api/version").json() == {"version": "0.24.0"}
    assert {served.http.head(p).status_code for p in ("/", "/api/version", "/api/tags")} == {200}


def test_the_models_are_listed_under_names_that_work(guarded, tiny):
    listed, loaded = (guarded.http.get(f"/api/{r}").json()["models"] for r in ("tags", "ps"))
    names = ["llama:latest", "team/thinker:latest"]
    assert [m["name"] for m in listed] == [m["model"] for m in loaded] == names
    assert listed[0]["size"] >= (tiny.folder / "model.safetensors").stat().st_size
    assert listed[0]["details"] == {
        "parent_model": "",
        "format": "safetensors",
        "family": "llama",
        "families": ["llama"],
        "parameter_size": f"{tiny.reference.num_parameters() / 1000:.0f}K",
        "quantization_level": "F32",
    }
    assert (loaded[0]["context_length"], loaded[0]["size_vram"]) == (512, 0)
    assert loaded[0]["size"] > 32 * 2**20
    assert datetime.fromisoformat(loaded[0]["expires_at"]).year > datetime.now(UTC).year + 100
    capabilities = [set(show(guarded.http, model="", name=name)["capabilities"]) for name in names]
    assert capabilities == [{"completion"}, {"completion", "vision", "tools", "thinking"}]


def test_a_model_given_at_the_start_is_never_unloaded(served):
    for route in ("chat", "generate"):
        reply = served.http.post(f"/api/{route}", json={"model": "thinker", "keep_alive": 0}).json()
        assert reply["done"]
    assert len(served.http.get("/api/ps").json()["models"]) == 1


def test_show_has_the_served_context_and_no_path(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "source")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.25}')
    path = treadle.convert(folder, tmp_path / "m.gguf", "f16")
    with serving(path, {"context": 256}) as http:
        shown = show(http, model="m")
        texts = [str(shown), *(http.get(f"/api/{r}").text for r in ("tags", "ps"))]
        path.unlink()
        assert [m["name"] for m in http.get("/api/tags").json()["models"]] == ["m:latest"]
        assert show(http, model="m")["capabilities"] == []
    assert not any(tmp_path.name in text for text in texts)
    info = shown["model_info"]
    assert (info["llama.context_length"], info["llama.embedding_length"]) == (256, 64)
    assert info["general.parameter_count"] == tiny.reference.num_parameters()
    assert shown["parameters"].split() == ["repeat_penalty", "1.25"]
    assert shown["template"] == treadle.load_tokenizer(folder).chat_template


def test_an_adapter_is_listed_as_a_model_and_answers(tiny, tmp_path):
    write_adapter(tmp_path, tiny.reference)
    body = {"prompt": "Hello", "stream": False, "options": {"seed": 1, "num_predict": 12}}
    with serving(tiny.folder, {"adapters": {"tuned": str(tmp_path)}}, names=("base",)) as http:
        models = http.get("/api/tags").json()["models"]
        replies = [http.post("/api/generate", json=body | m).json() for m in models]
    assert [m["details"]["parent_model"] for m in models] == ["", "base:latest"]
    with treadle.load(tiny.folder, threads=1, adapters={"tuned": tmp_path}) as model:
        same = {"seed": 1, "max_new_tokens": 12}
        outs = [model.chat([user("Hello")], **same, adapter=name) for name in (None, "tuned")]
    assert outs[0].text != outs[1].text
    assert [reply["response"] for reply in replies] == [out.text for out in outs]


@pytest.mark.parametrize(
    "route",
    ["POST create", "POST blobs/sha256:00", "POST copy", "POST push", "DELETE delete"],
)
def test_routes_that_would_change_a_store_say_why_not(served, route):
    method, path = route.split()
    response = served.http.request(method, f"/api/{path}", json={"model": "thinker"})
    assert "not offered" in refusal(response, 501)
