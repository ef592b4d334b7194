"""Rules that the declarations of every built-in family must keep."""

import pytest

from treadle.architectures.families import all_families
from treadle.architectures.hparams import _declarations

# Settings that a GGUF file shows by which tensors it has, or by other settings' lists of sizes.
IMPLIED = {"tied_head", "convolution_bias", "head_norms", "biased_choice", "key_is_value"}
IMPLIED |= {"dense_layers", "attention_layers", "pattern", "doubles_mlp"}


@pytest.mark.parametrize("family", list(all_families()), ids=lambda family: family.name)
def test_gguf_has_a_key_for_whatever_config_json_has(family):
    """Folding a setting into the weights is not enough: a registration has no `for_llama_cpp`."""
    settings = _declarations(family.config, "gguf")[0]
    keyless = {name for name, own in settings.items() if own.keys("hf") and not own.keys("gguf")}
    assert keyless <= IMPLIED
