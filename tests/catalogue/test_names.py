import shutil
from pathlib import Path

import pytest

import treadle
from tests.checkpoints.mock_hub import REPO, publish
from treadle import ModelError
from treadle.checkpoints import layout, locate

QWEN = "lmstudio-community/Qwen3-8B-GGUF"


@pytest.fixture
def stocked(home, ggufs, tiny):
    for name in ("llama3.2:3b", "llama3.2:latest", "hf.co/maker/Big-GGUF:Q4_K_M"):
        home.add_to_ollama(name, ggufs["Q4_0"])
    for key in (f"{QWEN}/m-Q8_0.gguf", f"{QWEN}/m-Q4_0.gguf", "one/Twin/m.gguf", "two/Twin/m.gguf"):
        home.add_to_lmstudio(key, ggufs["Q4_0"])
    home.add_to_lmstudio("mlx-community/Phi-4bit", tiny.folder)
    home.name_in_lmstudio("qwen/qwen3-8b", QWEN)


@pytest.mark.usefixtures("stocked")
def test_names_as_their_users_know_them(hub):
    assert {model.name for model in treadle.local_models()} == {
        *("llama3.2:3b", "llama3.2:latest", "hf.co/maker/Big-GGUF:Q4_K_M"),
        *("qwen/qwen3-8b@q8_0", "qwen/qwen3-8b@q4_0", "phi-4bit"),
        *("one/Twin/m.gguf", "two/Twin/m.gguf"),
    }
    for name, key in {
        "llama3.2:3b": "llama3.2:3b",
        "Llama3.2": "llama3.2:latest",
        "registry.ollama.ai/library/llama3.2:3b": "llama3.2:3b",
        "hf.co/maker/big-gguf:q4_k_m": "hf.co/maker/Big-GGUF:Q4_K_M",
        "qwen3-8b": f"{QWEN}/m-Q4_0.gguf",
        QWEN: f"{QWEN}/m-Q4_0.gguf",
        "qwen3-8b@Q8_0": f"{QWEN}/m-Q8_0.gguf",
        f"{QWEN.lower()}:q8_0": f"{QWEN}/m-Q8_0.gguf",
        f"{QWEN}/m-Q8_0.gguf": f"{QWEN}/m-Q8_0.gguf",
        "two/Twin/m.gguf": "two/Twin/m.gguf",
        "mlx-community/Phi-4bit": "mlx-community/Phi-4bit",
        "phi-4bit:latest": "mlx-community/Phi-4bit",
    }.items():
        assert locate(name).name == treadle.find_local_model(name).source.split("://")[1] == key
    assert hub.requests == 0


@pytest.mark.usefixtures("stocked")
def test_a_command_takes_a_name(command, ggufs):
    flags = "--threads", "1", "--temperature", "0", "--max-new-tokens", "4", "--raw", "Hi"
    expected = command("run", "-m", str(ggufs["Q4_0"]), *flags).out
    assert command("run", "-m", "llama3.2", *flags).out == expected
    assert command("run", "-m", "qwen3-8b", *flags).out == expected


def test_the_order_when_a_name_could_mean_several(hub, home, ggufs, tiny):
    publish(hub, tiny.folder)
    home.add_to_lmstudio("x/y/m.gguf", ggufs["Q4_0"])
    home.name_in_lmstudio(REPO, "x/y")
    home.add_to_ollama(f"registry.ollama.ai/{REPO}:latest", ggufs["Q8_0"])
    home.add_to_ollama("y:latest", ggufs["Q8_0"])
    assert (locate("y").name, locate("Y").name, hub.requests) == ("x/y/m.gguf", "y:latest", 0)
    cached = locate(f"hf.co/{REPO}")
    assert (locate(REPO), cached.gguf) == (cached, ())
    stores = {REPO: "huggingface", f"{REPO}:latest": "ollama", "y": "lmstudio"}
    stores["y:latest"] = "ollama"
    assert {model.name: model.store for model in treadle.local_models()} == stores
    assert {name: treadle.find_local_model(name).store for name in stores} == stores
    shutil.copytree(tiny.folder, REPO)
    assert locate(REPO).folder == Path(REPO).absolute()
    assert locate(treadle.find_local_model(REPO).source) == cached


@pytest.fixture(params=["Ollama's", "in LM Studio's catalogue", "its short name", "its folder"])
def add_namesake(request, home, ggufs):
    """Gives another program a quantised model that answers to a hub id."""

    def add(name):
        if request.param == "Ollama's":
            home.add_to_ollama(f"registry.ollama.ai/{name}:latest", ggufs["Q4_0"])
            return
        repo = {"its short name": f"{name}-GGUF", "its folder": name}.get(request.param, "x/y")
        home.add_to_lmstudio(f"{repo}/m-Q4_0.gguf", ggufs["Q4_0"])
        if repo == "x/y":
            home.name_in_lmstudio(name, repo)

    return add


def test_a_hub_id_keeps_meaning_the_hubs_weights(hub, tiny, add_namesake, caplog):
    publish(hub, tiny.folder)
    add_namesake(REPO)
    [namesake] = treadle.local_models()
    assert (len(locate(namesake.name).gguf), hub.requests, caplog.messages) == (1, 0, [])
    assert locate(REPO).gguf == ()
    assert f"is {namesake.name!r}, and is here" in caplog.text
    hub.down = True
    assert (locate(REPO).gguf, treadle.LocalModel.of(REPO).store) == ((), "huggingface")


@pytest.mark.parametrize(("name", "is_down"), [("owner/other", False), (REPO, True)])
def test_a_namesake_serves_if_the_hub_has_none(hub, add_namesake, caplog, name, is_down):
    hub.down = is_down
    add_namesake(name)
    [namesake] = treadle.local_models()
    assert locate(name).gguf == locate(namesake.source).gguf
    assert f"{namesake.name!r}; hf.co/{name} would mean the hub's" in caplog.text
    assert treadle.LocalModel.of(name) == treadle.find_local_model(name) == namesake


def test_a_listed_name_is_not_downloaded_again(gguf_repo, ggufs):
    gguf_repo.files["模型.gguf"] = ggufs["F16"].read_bytes()
    treadle.pull(f"{REPO}:Q8_0")
    treadle.pull(f"https://huggingface.co/{REPO}/blob/main/模型.gguf")
    gguf_repo.requests = 0
    for model in treadle.local_models():
        for name in (model.name, model.name.upper(), f"hf.co/{REPO.title()}:q8_0"):
            assert locate(name).gguf[0].is_file()
    assert gguf_repo.requests == 0


def test_ollamas_name_for_a_hub_model_starts_no_download(gguf_repo, home, ggufs):
    treadle.pull(f"{REPO}:F16")
    home.add_to_ollama(f"hf.co/{REPO}:latest", ggufs["Q4_0"])
    gguf_repo.requests = 0
    assert (locate(f"hf.co/{REPO}").name, gguf_repo.requests) == (f"hf.co/{REPO}:latest", 0)


def test_a_hub_id_in_another_case_means_the_hub(hub, home, ggufs, tiny):
    publish(hub, tiny.folder)
    home.add_to_lmstudio("x/y/m.gguf", ggufs["Q4_0"])
    home.name_in_lmstudio(REPO.upper(), "x/y")
    assert locate(REPO).gguf == ()


@pytest.mark.usefixtures("stocked")
def test_a_look_up_takes_no_path_and_downloads_nothing(gguf_repo, ggufs):
    shutil.copy(ggufs["Q4_0"], "here.gguf")
    path = ggufs["Q4_0"]
    for name in (REPO, "here.gguf", str(path), f"lmstudio://{path}", f"huggingface://{REPO}", ""):
        with pytest.raises(ModelError, match="has no model named"):
            treadle.find_local_model(name)
    with pytest.raises(ModelError, match="has no model named"):
        treadle.load(f"huggingface://{REPO}")
    assert gguf_repo.requests == 0


@pytest.mark.usefixtures("stocked")
@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("lama3.2:3b", "llama3.2:3b"),
        ("llama3.2:1b", "llama3.2:3b"),
        ("qwen3-8@q8_0", "qwen/qwen3-8b@q8_0"),
        ("phi4bit", "phi-4bit"),
        ("mlx-comunity/Phi-4bit", "phi-4bit"),
        ("something/else", None),
    ],
)
def test_a_misspelt_name_suggests_the_nearest(name, meant):
    for find in (treadle.load, treadle.find_local_model, treadle.remove_model):
        with pytest.raises(ModelError) as raised:
            find(name)
        assert str(raised.value).partition(". Did you mean ")[2] == (f"{meant}?" if meant else "")


@pytest.mark.parametrize(
    ("types", "chosen"),
    [
        ("F16 Q8_0 Q4_0 Q4_K_S Q4_K_M UD-Q4_K_XL IQ4_XS", "Q4_K_M"),
        ("q4_0 q4_k_s q5_k_m", "q4_k_s"),
        ("Q4_0_4_4 Q4_0 Q3_K_M", "Q4_0"),
        ("Q3_K_M Q5_K_M Q8_0", "Q5_K_M"),
        ("Q2_K Q6_K", "Q6_K"),
        ("BF16 F32 Q8_0 plain", "Q8_0"),
        ("fp16 f32", "fp16"),
        ("F16 MXFP4", "MXFP4"),
        ("1b-Q4_K_M 3b-Q4_K_M", None),
    ],
)
def test_the_type_nearest_to_q4_k_m(types, chosen):
    names = [f"Qwen3-8B-{kind}.gguf" for kind in types.split()]
    assert layout.default_gguf([*names, "mmproj-Q4_K_M.gguf"]) == (
        chosen and f"Qwen3-8B-{chosen}.gguf"
    )


def test_a_repository_of_several_ggufs_says_which_it_takes(gguf_repo, caplog):
    for _ in ("from the hub", "from the cache"):
        caplog.clear()
        assert locate(REPO).gguf[0].name == "m-Q4_0.gguf"
        [message] = caplog.messages
        assert "has 3 GGUF models: using m-Q4_0.gguf" in message
    assert gguf_repo.downloads == ["m-Q4_0.gguf"]
    caplog.clear()
    locate(treadle.find_local_model(REPO).source)
    assert caplog.messages == []
