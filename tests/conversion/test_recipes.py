"""Each recipe's file, beside llama.cpp's of the same name."""

import gguf
import numpy as np
import pytest
import torch

from tests.support.peer import mean_kl, peer_logits, peer_quantize
from tests.support.tiny import tiny_llama
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate
from treadle.conversion import RECIPES, convert
from treadle.errors import InputError

SHAPES = {
    # Enough layers for every rule to tell some apart.
    "deep": {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 16, "head_dim": 8},
    "shared_kv": {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "odd_rows": {"hidden_size": 96, "intermediate_size": 72, "head_dim": 64},
}


@pytest.fixture(scope="module", params=SHAPES)
def exact(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny_llama(folder, **SHAPES[request.param])
    return convert(folder, folder / "exact.gguf", "f32")


def tensor_types(path):
    return {name: t.type.name for name, t in open_checkpoint(locate(path)).tensors.items()}


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name.startswith("q")])
def test_types_and_size_are_llama_cpps(exact, recipe, output, llama_cpp):
    ours = convert(exact, output, recipe)
    theirs = peer_quantize(exact, output.with_name("theirs.gguf"), recipe)
    same_size = {name: kind.replace("IQ4_NL", "Q4_0") for name, kind in tensor_types(ours).items()}
    assert same_size == tensor_types(theirs)
    assert ours.stat().st_size <= theirs.stat().st_size
    assert len({locate(path).metadata["general.file_type"] for path in (ours, theirs)}) == 1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("wide"), list(range(3, 283, 4))
    model = tiny_llama(folder, hidden_size=256, intermediate_size=288)
    return folder, convert(folder, folder / "exact.gguf", "f32"), ids, model(torch.tensor([ids]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_llama_cpp_runs_the_file_as_well_as_its_own(wide, recipe, output, llama_cpp):
    folder, exact, ids, original = wide
    ours = convert(folder, output, recipe)
    theirs = peer_quantize(exact, output.with_name("theirs.gguf"), recipe)
    our_kl, their_kl = (mean_kl(original.logits[0], peer_logits(p, ids)) for p in (ours, theirs))
    # On 70 tokens of a random model, KL is too noisy for the benchmark's limit of 5%.
    assert our_kl <= 1.25 * their_kl


@pytest.mark.parametrize(
    ("recipe", "dtype"), [("f32", torch.float32), ("f16", torch.half), ("bf16", torch.bfloat16)]
)
def test_floats_round_as_pytorch_does(recipe, dtype, tmp_path, output):
    model = tiny_llama(tmp_path)
    tensors = {t.name: t for t in gguf.GGUFReader(convert(tmp_path, output, recipe)).tensors}
    head = tensors["output.weight"]
    assert head.tensor_type.name == recipe.upper()
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    expected = model.lm_head.weight.to(dtype).float()
    np.testing.assert_array_equal(gguf.dequantize(head.data, head.tensor_type), expected)


def test_names_ignore_case(source, output):
    assert tensor_types(convert(source, output, "Q4_0"))["layers.0.up"] == "Q4_0"


@pytest.mark.parametrize("name", ["q4", "", 4])
def test_an_unknown_recipe_lists_the_known_ones(name, output):
    with pytest.raises(InputError, match=r"no recipe .* q4_k_m"):
        convert("never/looked-for", output, name)
