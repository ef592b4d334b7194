from pathlib import Path

import pytest

from treadle.checkpoints import ModelFiles
from treadle.checkpoints.sources import find
from treadle.errors import InputError, ModelError


@pytest.fixture(autouse=True)
def make(tmp_path, monkeypatch):
    """Makes empty files in the current folder."""
    monkeypatch.chdir(tmp_path)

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
    assert find(source) == ModelFiles("m", tmp_path / "m", (), None)
    assert find(source).metadata == {}


def test_parts_and_vision_file_are_one_model(make, tmp_path):
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-F16.gguf"]
    make(*names, "mmproj-BF16.gguf", "._other.gguf", "config.json")
    first, second, mmproj = (tmp_path / name for name in names)
    assert find(".") == find(second) == ModelFiles("m", tmp_path, (first, second), mmproj)
    second.unlink()
    with pytest.raises(ModelError, match="part 2 of 2 is missing"):
        find(first)
    assert find(first, weights=False).gguf[0] == first


def test_only_files_and_links_to_them_count_in_a_folder(make, tmp_path):
    make("blob", "folder.gguf/other")
    for name, target in {"m": "blob", "broken": "absent", "loop": "loop.gguf"}.items():
        Path(f"{name}.gguf").symlink_to(target)
    assert find(".").gguf == (tmp_path / "m.gguf",)


def test_another_models_vision_file_is_left_alone(make):
    make("llama-Q8_0.gguf", "Qwen-2B-Q4_K_M.gguf", "mmproj-Qwen-2B-f16.gguf")
    assert find("llama-Q8_0.gguf").mmproj is None
    assert find("Qwen-2B-Q4_K_M.gguf").mmproj.name == "mmproj-Qwen-2B-f16.gguf"


def test_links_keep_their_names_and_a_gguf_needs_no_suffix(make, tmp_path):
    make("blobs/sha256-1f")
    Path("m.gguf").symlink_to("blobs/sha256-1f")
    assert find("m.gguf").gguf == (tmp_path / "m.gguf",)
    assert find("blobs/sha256-1f").gguf == (tmp_path / "blobs/sha256-1f",)


def test_choosing_among_several_models(make):
    make("d/m-Q4_K.gguf", "d/m-Q4_K_M.gguf", "d/m.f16.gguf", "d/m.bf16.gguf")
    with pytest.raises(ModelError, match=r"4 GGUF models.*m-Q4_K_M\.gguf, m\.bf16\.gguf"):
        find("d")
    tags = {"Q4_K": "m-Q4_K", "q4_k_m": "m-Q4_K_M", "F16": "m.f16", "m.bf16.gguf": "m.bf16"}
    assert {tag: find(f"d:{tag}").name for tag in tags} == tags
    with pytest.raises(ModelError, match=r"no GGUF model for Q2_K; it has m-Q4_K\.gguf"):
        find("d:Q2_K")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_tokenizer_needs_no_weights(make, tmp_path, name):
    make(f"t/{name}")
    for source in ("t", f"t/{name}"):
        assert find(source, weights=False) == ModelFiles("t", tmp_path / "t")
    with pytest.raises(ModelError, match=r"has no GGUF model, nor a config.json with"):
        find("t")
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        find(".", weights=False)


def test_a_stray_weight_file_does_not_stand_for_its_neighbour(make):
    make("config.json", "model.safetensors", "other.safetensors")
    with pytest.raises(ModelError, match="not a whole model"):
        find("other.safetensors")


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
        find(source)


def test_hub_ids():
    assert find("owner/Model-1.5B") == ("owner/Model-1.5B", None, "main")
    assert find("owner/repo:Q4_K_M") == ("owner/repo", "Q4_K_M", "main")
    assert find("owner/repo:Q8_0/m.gguf") == ("owner/repo", "Q8_0/m.gguf", "main")
    assert find("gpt2") == ("gpt2", None, "main")


@pytest.mark.parametrize("source", ["", " ", None, 3, b"model", "a\0b"])
def test_what_is_no_source(source):
    with pytest.raises(InputError, match="a folder, a GGUF file or a hub id"):
        find(source)


@pytest.mark.parametrize(
    ("source", "revision", "tag"),
    [
        ("hf.co/o/r", "main", None),
        ("hf.co/o/r:Q4_K_M", "main", "Q4_K_M"),
        ("hf.co/o/r:latest", "main", None),
        ("huggingface.co/o/r:m.gguf", "main", "m.gguf"),
        ("https://huggingface.co/o/r/", "main", None),
        ("https://www.huggingface.co/o/r?library=transformers#usage", "main", None),
        ("https://huggingface.co/o/r/tree/main", "main", None),
        ("https://huggingface.co/o/r/tree/v1.2/Q8_0", "v1.2", "Q8_0"),
        ("https://huggingface.co/o/r/tree/refs%2Fpr%2F3", "refs/pr/3", None),
        ("https://huggingface.co/o/r/blob/main/config.json", "main", None),
        ("https://huggingface.co/o/r/blob/refs/pr/3/a%20b/m.gguf", "refs/pr/3", "a b/m.gguf"),
        ("http://hf.co/o/r/resolve/c0ffee/m.Q4_0.gguf?download=true", "c0ffee", "m.Q4_0.gguf"),
    ],
)
def test_hub_addresses(source, revision, tag):
    assert find(source) == ("o/r", tag, revision)


@pytest.mark.parametrize(
    "rest",
    ["", "datasets/o", "datasets/o/r", "spaces/o/r", "o/r/discussions/1", "o/r/tree/..%2F..%2Fx"],
)
def test_a_page_that_is_no_model(rest):
    with pytest.raises(ModelError, match="not the address of a model"):
        find(f"https://huggingface.co/{rest}")


COMPANIONS = [
    "mtp-m-Q4_0.gguf", "eagle3-m-Q4_0.gguf", "dflash-m-Q4_0.gguf", "dspark-m-Q4_0.gguf",
    "imatrix.gguf", "imatrix_unsloth.gguf", "m.imatrix.gguf", "m-imatrix.gguf",
]  # fmt: skip


@pytest.mark.parametrize("name", [*COMPANIONS, "m-mtp-Q4_0.gguf", "m-f16.imatrix.gguf"])
def test_a_file_beside_a_model_is_no_model(make, name):
    make("d/m-Q8_0.gguf", f"d/{name}")
    assert find("d").name == "m-Q8_0"
    with pytest.raises(ModelError, match=f"no GGUF model for Q4_0.*not taken for models: {name}"):
        find("d:Q4_0")
    assert find(f"d:{name}").gguf[0].name == name


@pytest.mark.parametrize("name", ["m-MTP-Q4_0", "m-Q4_0-imatrix", "smtp-helper-Q4_0"])
def test_a_model_may_have_such_a_word_in_its_name(make, name):
    make(*(f"d/{companion}" for companion in COMPANIONS))
    with pytest.raises(ModelError, match="has no GGUF model"):
        find("d")
    make(f"d/{name}.gguf")
    assert find("d").name == find("d:Q4_0").name == name


@pytest.mark.parametrize("name", ["m-Q4_K_M-imatrix", "m-imatrix-Q4_K_M", "m.Q4_K_M.imatrix"])
def test_a_model_quantised_with_an_imatrix_counts_beside_plainer_ones(make, name):
    make("d/m-F16.gguf", "d/m.imatrix.gguf", f"d/{name}.gguf")
    assert find("d:Q4_K_M").name == name
    with pytest.raises(ModelError, match="has 2 GGUF models"):
        find("d")


def test_a_tag_with_a_drafters_word_picks_the_model_that_has_it(make):
    make("d/m-Q4_0.gguf", "d/m-MTP-Q4_0.gguf", "d/mtp-Q4_0.gguf")
    assert (find("d:Q4_0").name, find("d:MTP-Q4_0").name) == ("m-Q4_0", "m-MTP-Q4_0")
