from pathlib import Path

import pytest

from treadle.checkpoints import ModelFiles, hub, locate
from treadle.errors import InputError, ModelError


@pytest.fixture(autouse=True)
def make(tmp_path, monkeypatch):
    """Makes empty files in the current folder. The hub answers with what it was asked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch", lambda repo, tag, **options: ("hub", repo, tag))

    def make(*names):
        for name in names:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).touch()

    return make


@pytest.mark.parametrize(
    "source", ["m", "m/", "./m", Path("m"), "~/m", "m/config.json", "m/model.safetensors"]
)
def test_hugging_face_folder(make, tmp_path, monkeypatch, source):
    monkeypatch.setenv("HOME", str(tmp_path))
    make("m/config.json", "m/model.safetensors", "m/converted.gguf")
    assert locate(source) == ModelFiles("m", tmp_path / "m", (), None)
    assert locate(source).metadata == {}


def test_parts_and_vision_file_are_one_model(make, tmp_path):
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-F16.gguf"]
    make(*names, "mmproj-BF16.gguf", "._other.gguf", "config.json")
    first, second, mmproj = (tmp_path / name for name in names)
    assert locate(".") == locate(second) == ModelFiles("m", tmp_path, (first, second), mmproj)
    second.unlink()
    with pytest.raises(ModelError, match="part 2 of 2 is missing"):
        locate(first)
    assert locate(first, weights=False).gguf[0] == first


def test_another_models_vision_file_is_left_alone(make):
    make("llama-Q8_0.gguf", "Qwen-2B-Q4_K_M.gguf", "mmproj-Qwen-2B-f16.gguf")
    assert locate("llama-Q8_0.gguf").mmproj is None
    assert locate("Qwen-2B-Q4_K_M.gguf").mmproj.name == "mmproj-Qwen-2B-f16.gguf"


def test_links_keep_their_names_and_a_gguf_needs_no_suffix(make, tmp_path):
    make("blobs/sha256-1f")
    Path("m.gguf").symlink_to("blobs/sha256-1f")
    assert locate("m.gguf").gguf == (tmp_path / "m.gguf",)
    assert locate("blobs/sha256-1f").gguf == (tmp_path / "blobs/sha256-1f",)


def test_choosing_among_several_models(make):
    make("d/m-Q4_K.gguf", "d/m-Q4_K_M.gguf", "d/m.f16.gguf", "d/m.bf16.gguf")
    with pytest.raises(ModelError, match=r"4 GGUF models.*m-Q4_K_M\.gguf, m\.bf16\.gguf"):
        locate("d")
    tags = {"Q4_K": "m-Q4_K", "q4_k_m": "m-Q4_K_M", "F16": "m.f16", "m.bf16.gguf": "m.bf16"}
    assert {tag: locate(f"d:{tag}").name for tag in tags} == tags
    with pytest.raises(ModelError, match=r"no GGUF model for Q2_K; it has m-Q4_K\.gguf"):
        locate("d:Q2_K")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_tokenizer_needs_no_weights(make, tmp_path, name):
    make(f"t/{name}")
    for source in ("t", f"t/{name}"):
        assert locate(source, weights=False) == ModelFiles("t", tmp_path / "t")
    with pytest.raises(ModelError, match=r"has no GGUF model, nor a config.json with"):
        locate("t")
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        locate(".", weights=False)


def test_a_stray_weight_file_does_not_stand_for_its_neighbour(make):
    make("config.json", "model.safetensors", "other.safetensors")
    with pytest.raises(ModelError, match="not a whole model"):
        locate("other.safetensors")


@pytest.mark.parametrize(
    "source",
    [
        "./typo", "../typo", "/typo/x", "~/typo", "~no-such-user/x", "typo/", "a/b/c", "typo.gguf",
        "a/typo.GGUF", "models/typo", "models/typo:Q8_0", "C:\\models\\x", "C:/models/x",
        "my model", "https://example.invalid/a/b", Path("owner/repo"),
    ],
)  # fmt: skip
def test_a_mistyped_path_does_not_go_to_the_hub(make, source):
    make("models/other.txt")
    with pytest.raises(ModelError, match="there is no file or folder"):
        locate(source)


def test_hub_ids():
    assert locate("owner/Model-1.5B") == ("hub", "owner/Model-1.5B", None)
    assert locate("owner/repo:Q4_K_M") == ("hub", "owner/repo", "Q4_K_M")
    assert locate("owner/repo:Q8_0/m.gguf") == ("hub", "owner/repo", "Q8_0/m.gguf")
    assert locate("gpt2") == ("hub", "gpt2", None)


@pytest.mark.parametrize("source", ["", " ", None, 3, b"model", "a\0b"])
def test_what_is_no_source(source):
    with pytest.raises(InputError, match="a folder, a GGUF file or a hub id"):
        locate(source)
