import copy
import pickle
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.checkpoints.helpers import open_model
from tests.support import families
from tests.support.references import reference_greedy, relative_error
from treadle.architectures import blocks
from treadle.architectures import families as registry
from treadle.architectures.families import gpt2, llama
from treadle.extending import register_architecture
from treadle.graph import Alibi, Graph
from treadle.weights import Tensor

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "custom_architecture.py"
# Files that version 0.1 converted under the manual's two registrations, and Transformers' logits
# after the first 12 of `IDS`.
RELEASED = ROOT / "tests" / "architectures" / "released"


@pytest.fixture(autouse=True)
def no_registrations(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})


def register_as_the_manual_does():
    runpy.run_path(str(EXAMPLE))
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    ):
        if "register_architecture(" in block:
            exec(block, {})


def test_the_example_adds_olmo2(tmp_path, monkeypatch, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    model = families.tiny_model(tmp_path / "model", "olmo2", num_key_value_heads=2)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(model.folder), "the hill"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    tokenizer = treadle.load_tokenizer(model.folder)
    reply = reference_greedy(model.reference, tokenizer.encode("the hill"), 3)
    assert capsys.readouterr().out.startswith(tokenizer.decode(reply))

    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)
    families.check_exactness(model.folder)


def test_the_manuals_family_has_settings_of_its_own(tmp_path):
    register_as_the_manual_does()
    model = families.tiny_model(
        tmp_path / "model",
        "smollm3",
        num_key_value_heads=2,
        num_hidden_layers=3,
        no_rope_layers=[1, 0, 1],
    )
    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)
    assert treadle.describe(model.gguf()).config.extra == {"no_rope_layers": [1, 0, 1]}
    families.check_refused(model.folder, "hidden_act", hidden_act="gelu")


@pytest.mark.parametrize("name", ["smollm3", "olmo2"])
def test_a_file_converted_under_a_registration_opens_with_it_alone(name):
    path = RELEASED / f"{name}.gguf"
    with pytest.raises(treadle.ModelError, match=rf"under register_architecture\('{name}'\)"):
        treadle.load(path)
    register_as_the_manual_does()
    logits = families.logits_of(path, families.IDS[:12])
    assert relative_error(logits[-1], np.load(RELEASED / f"{name}.npy")) < 1e-4


@pytest.mark.parametrize("name", ["smollm3", "olmo2"])
def test_a_built_in_familys_file_stays_right_under_a_registration_with_other_names(tmp_path, name):
    model = families.tiny_model(tmp_path / "model", name, num_key_value_heads=2)
    expected = families.logits_of(model.gguf())
    register_as_the_manual_does()
    np.testing.assert_array_equal(families.logits_of(model.gguf()), expected)


def test_a_registration_shadows_a_built_in_family(llama_cpp, tmp_path):
    model, calls = families.tiny_model(tmp_path / "model", "llama"), []
    built_in = model.gguf().rename(tmp_path / "built-in.gguf")
    register_architecture("llama", lambda *args: calls.append(1) or llama.logits(*args))
    for source in (model.folder, built_in, model.gguf()):
        calls.clear()
        assert relative_error(families.logits_of(source), model.logits) < 1e-4
        assert calls
    families.check_peer_refuses(model)  # it would take the rows for a Llama's, in another order


def test_a_family_may_return_outputs_by_name(tmp_path):
    model = families.tiny_model(tmp_path / "model", "llama")

    def outputs(g, w, c):
        logits = llama.logits(g, w, c)
        return {"halved": logits / 2, "logits": logits}

    register_architecture("llama", outputs)
    assert set(open_model(model.folder).trace().outputs) == {"halved", "logits"}
    assert relative_error(families.logits_of(model.folder), model.logits) < 1e-4
    register_architecture("llama", lambda *args: {"score": llama.logits(*args)})
    families.check_refused(model.folder, "must return a value with 301 logits")


def test_a_registered_norm_is_stored_as_its_familys_are():
    tensors = {"layers.{}.after_norm": "model.layers.{}.after", "shift": "model.shift"}
    register_architecture("mine", llama.logits, like="qwen3_5", tensors=tensors)
    table, zero = registry.REGISTERED["mine"].table, Tensor.of(np.zeros(1))
    stored = table.rename({"model.layers.3.after.weight": zero, "model.shift": zero}, "hf")
    values = {name: tensor.floats()[0] for name, tensor in table.read(stored, None, "hf").items()}
    assert values == {"layers.3.after_norm": 1, "shift": 0}


def test_a_family_can_be_like_one_with_fused_matrices(tmp_path):
    model = families.tiny_model(tmp_path / "model", "gpt2", intermediate_size=...)
    families.edit_config(model.folder, model_type="mine")
    register_architecture("mine", lambda g, w, c: None, like="gpt2")
    with pytest.raises(treadle.ModelError, match=r"'mine' must return .* 301 .* not None"):
        treadle.load(model.folder)
    register_architecture("mine", gpt2.logits, like="gpt2")
    families.check_conversion(model)


def test_a_family_like_gpt2_without_learned_positions_rotates_whole_heads(tmp_path):
    folder = families.tiny_model(tmp_path / "model", "gpt2", intermediate_size=...).folder
    families.edit_tensors(folder, lambda all_: {k: v for k, v in all_.items() if "wpe" not in k})
    families.check_refused(folder, "no tensor for position_embedding")
    families.edit_config(folder, model_type="mine")
    register_architecture("mine", gpt2.logits, like="gpt2")
    assert open_model(folder).config.rope.dims == 20


def test_a_changed_registration_does_not_reuse_a_cached_conversion(tmp_path):
    model = families.tiny_model(tmp_path / "model", "gpt2", intermediate_size=...)
    families.edit_config(model.folder, model_type="mine", flavour="plum")
    for settings, expected in (({}, {}), ({"flavour": None}, {"flavour": "plum"})):
        register_architecture("mine", gpt2.logits, like="gpt2", settings=settings)
        with treadle.load(model.folder, quantize="f16") as loaded:
            assert loaded.config.extra == expected


def llama_with(**attention):
    def layer(g, x, w, c, index):
        options = {name: c.extra.get(value, value) for name, value in attention.items()}
        normed = blocks.rms_norm(g, x, w, "attention_norm", c)
        x = x + blocks.self_attention(g, normed, w, c, **options)
        return x + blocks.gated_mlp(g, blocks.rms_norm(g, x, w, "mlp_norm", c), w, c)

    return lambda g, w, c: blocks.decoder(g, w, c, layer)


@pytest.mark.parametrize("format", ["folder", "gguf"])
def test_the_disk_cache_serves_only_the_function_that_filled_it(tmp_path, format):
    model = families.tiny_model(tmp_path / "model", "llama")
    source = model.gguf() if format == "gguf" else model.folder

    def cached_tokens():
        with treadle.load(source, threads=1, cache_dir=tmp_path / "cache") as loaded:
            return loaded.generate(families.IDS, max_new_tokens=1).cached_tokens

    assert cached_tokens() == 0
    for scale, is_known in [(0.5, False), (0.25, False), (0.5, True)]:
        register_architecture("llama", llama_with(scale=scale))
        assert bool(cached_tokens()) == is_known


def test_a_constant_is_part_of_a_registered_models_fingerprint(tmp_path):
    model, seen = families.tiny_model(tmp_path / "model", "llama"), []
    for factor in (2, 3, 2):
        register_architecture("llama", lambda *args, factor=factor: llama.logits(*args) * factor)
        with treadle.load(model.folder, threads=1) as loaded:
            seen.append(loaded.fingerprint)
    assert seen[0] == seen[2] != seen[1]


def test_a_registration_may_implement_the_window_that_its_family_refuses(tmp_path):
    model = families.tiny_model(
        tmp_path / "model", "mistral", num_key_value_heads=2, sliding_window=8
    )
    families.edit_config(model.folder, model_type="mine")
    register_architecture("mine", llama.logits)
    families.check_refused(model.folder, "sliding_window")
    forward = llama_with(window="sliding_window")
    register_architecture("mine", forward, settings={"sliding_window": None})
    for source in (model.folder, model.gguf()):
        assert relative_error(families.logits_of(source), model.logits) < 1e-4


def test_a_registration_shadows_its_familys_other_model_types_too(tmp_path):
    model = families.tiny_model(tmp_path / "model", "falcon", intermediate_size=...)
    families.edit_config(model.folder, model_type="RefinedWeb")
    forward = registry.built_in("falcon").forward
    register_architecture("falcon", lambda *args: forward(*args) * 2, like="falcon")
    assert relative_error(families.logits_of(model.folder), model.logits * 2) < 1e-4


def test_a_family_that_is_like_a_registered_one_has_its_settings(tmp_path):
    model = families.tiny_model(tmp_path / "model", "llama")
    families.edit_config(model.folder, model_type="second", hidden_act="relu")
    register_architecture("first", llama.logits, settings={"hidden_act": "silu"})
    register_architecture("second", llama.logits, like="first", settings={"flavour": "plum"})
    config = treadle.describe(model.folder).config
    assert config.extra == {"hidden_act": "relu", "flavour": "plum"}
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_type": "a b"}, "letters, digits"),
        ({"model_type": None}, "letters, digits"),
        ({"logits": "forward"}, "must be a function"),
        ({"like": "mamba"}, "like: .*'mamba' is not supported"),
        ({"tensors": ["a"]}, "must be a mapping"),
        ({"tensors": {"layers.{}.a": "model.a"}}, "as many {}"),
        ({"tensors": {"a": "model.{x}.a"}}, "dotted names"),
        ({"settings": {"scale": object()}}, "JSON values"),
    ],
)
def test_bad_registrations(arguments, message):
    with pytest.raises(treadle.InputError, match=message):
        register_architecture(**{"model_type": "mine", "logits": gpt2.logits} | arguments)


@pytest.mark.parametrize("option", [{"soft_cap": 4.0}, {"alibi": Alibi((0.5,))}])
def test_attention_without_a_mask_refuses_what_it_would_ignore(option):
    graph = Graph()
    x = graph.input(16)
    assert graph.attention(x, x, x, 16, **option).width == 16
    with pytest.raises(treadle.ModelError, match=r"needs? causal attention"):
        graph.attention(x, x, x, 16, causal=False, **option)
