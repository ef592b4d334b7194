import re
import runpy
import sys
from pathlib import Path

import pytest

import treadle
from tests.support import families
from tests.support.references import reference_greedy
from treadle.architectures import families as registry
from treadle.architectures.families import gpt2
from treadle.extending import register_architecture
from treadle.graph import Alibi, Graph

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "custom_architecture.py"


@pytest.fixture(autouse=True)
def no_registrations(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})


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
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    for block in blocks:
        exec(block, {})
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


def test_a_family_can_be_like_one_with_fused_matrices(tmp_path):
    model = families.tiny_model(tmp_path / "model", "gpt2", intermediate_size=...)
    families.edit_config(model.folder, model_type="mine")
    register_architecture("mine", lambda g, w, c: None, like="gpt2")
    with pytest.raises(treadle.ModelError, match=r"'mine' must return .* 301 .* not None"):
        treadle.load(model.folder)
    register_architecture("mine", gpt2.logits, like="gpt2")
    families.check_conversion(model)


def test_a_changed_registration_does_not_reuse_a_cached_conversion(tmp_path):
    model = families.tiny_model(tmp_path / "model", "gpt2", intermediate_size=...)
    families.edit_config(model.folder, model_type="mine", flavour="plum")
    for settings, expected in (({}, {}), ({"flavour": None}, {"flavour": "plum"})):
        register_architecture("mine", gpt2.logits, like="gpt2", settings=settings)
        with treadle.load(model.folder, quantize="f16") as loaded:
            assert loaded.config.extra == expected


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


@pytest.mark.parametrize("option", [{"window": 4}, {"alibi": Alibi((0.5,))}])
def test_attention_without_a_mask_refuses_what_it_would_ignore(option):
    graph = Graph()
    x = graph.input(16)
    assert graph.attention(x, x, x, 16, **option).width == 16
    with pytest.raises(treadle.ModelError, match="needs causal attention"):
        graph.attention(x, x, x, 16, causal=False, **option)
