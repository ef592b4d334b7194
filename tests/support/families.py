"""The checks that every family must pass, on a small random model built by Transformers.

model = tiny_model(tmp_path / "model", "qwen2", use_sliding_window=True)
check_logits(model.folder, model.logits)
check_conversion(model); check_peer(model); check_quantized(model); check_exactness(model.folder)
"""

import json
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

import treadle
from tests.support.kernels import ISAS
from tests.support.peer import mean_kl, peer_logits
from tests.support.references import random_ids, reference_logits, relative_error
from tests.support.tiny import randomise, save_tokenizer
from treadle.architectures.families import REGISTERED, built_in

IDS = random_ids(75)
TEXT_IDS = [token + 4 * (token < 7) for token in IDS]  # 3 to 6 stand for images in Qwen3.5
SIZES = {  # no multiples of a tile
    "vocab_size": 301,
    "hidden_size": 120,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
QUANTIZABLE = {"hidden_size": 192, "intermediate_size": 256}  # rows of whole blocks


@dataclass
class TinyModel:
    folder: Path
    reference: torch.nn.Module
    ids: list[int] = field(default_factory=IDS.copy)

    @cached_property
    def logits(self):
        """Transformers', for `ids`."""
        return reference_logits(self.reference, self.ids)

    def gguf(self, recipe="f32", allow_differences=False):
        name = f"{self.folder.name}-{recipe}{'-different' * allow_differences}.gguf"
        path = self.folder.with_name(name)
        if not path.exists():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"llama\.cpp ignores")
                treadle.convert(self.folder, path, recipe, allow_differences=allow_differences)
        return path


def tiny_model(folder, model_type, *, seed=0, **settings):
    """A setting that is `...` is left to the family's default, in place of the one in `SIZES`."""
    settings = {key: value for key, value in (SIZES | settings).items() if value is not ...}
    config = AutoConfig.for_model(model_type, **settings)
    reference = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    randomise(reference, seed)
    for module in reference.modules():
        if isinstance(module, Conv1D):  # [inputs, outputs], and so scaled by the wrong side
            module.weight.data *= (module.nf / module.nx) ** 0.5
    return save_model(folder, reference)


def save_model(folder, reference, **options):
    """For a model that is built and randomised by hand. `options` go to `save_pretrained`."""
    logging.disable_progress_bar()
    reference.eval().requires_grad_(False).save_pretrained(folder, **options)
    save_tokenizer(folder, reference.config.get_text_config().vocab_size)
    return TinyModel(Path(folder), reference)


def edit_config(folder, **changes):
    """A setting that is `...` is removed."""
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def edit_tensors(folder, change):
    """`change` takes the torch tensors by stored name, and returns those to store."""
    path = Path(folder) / "model.safetensors"
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path)


def logits_of(source, ids=IDS, **options):
    with treadle.load(source, **{"kv_type": "f32", "threads": 1} | options) as model:
        return model.logits(ids)


def check_logits(source, expected, ids=IDS, **options):
    """Within 1e-4, whole and token by token, on both back ends and split between them."""
    whole = logits_of(source, ids, **options)
    assert relative_error(whole, expected) < 1e-4
    np.testing.assert_array_equal(logits_of(source, ids, max_batch_tokens=1, **options), whole)
    for count, setup in [
        (len(ids), {"max_batch_tokens": 32, "prefill_padding": 8, "page_size": 5}),
        (21, {"max_batch_tokens": 1}),  # as far as beyond the tests' windows
        (len(ids), {"gpu_layers": 1}),
    ]:
        logits = logits_of(source, ids[:count], backend="torch", **options | setup)
        assert relative_error(logits, expected[:count]) < 1e-4, setup


def check_conversion(model, **options):
    """The float GGUF is the same model, and so are a conversion of it and `quantize="f32"`."""
    logits = logits_of(model.gguf(), model.ids, **options)
    assert relative_error(logits, model.logits) < 1e-4
    assert mean_kl(model.logits, logits) < 1e-4
    names = {treadle.describe(s).config.architecture for s in (model.folder, model.gguf())}
    assert len(names) == 1
    for source in (model.folder, model.gguf()):
        np.testing.assert_array_equal(
            logits_of(source, model.ids, quantize="f32", **options), logits
        )


def check_peer(model, **options):
    """llama.cpp gives Transformers' logits from our float GGUF. Needs the `llama_cpp` fixture."""
    assert mean_kl(model.logits, peer_logits(model.gguf(**options), model.ids, "f32")) < 1e-4


def check_peer_refuses(model):
    with pytest.raises(ValueError, match="Failed to load model"):
        peer_logits(model.gguf(), model.ids)


def warns_of_llama_cpp(model, **options):
    """Whether converting the model says that llama.cpp would ignore a setting."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        treadle.convert(model.folder, model.folder.with_name("warned.gguf"), "f32", **options)
    return any("llama.cpp ignores" in str(warning.message) for warning in caught)


def check_quantized(model, recipe="q8_0", most_kl=0.01, **options):
    """Runs in both engines, near Transformers. Needs `llama_cpp`, and sizes like `QUANTIZABLE`."""
    path = model.gguf(recipe, **options)
    with treadle.load(path, threads=1) as loaded:
        assert next(iter(loaded.config.weight_types)) not in ("F32", "F16")  # the commonest
        assert mean_kl(model.logits, loaded.logits(model.ids)) < most_kl
    assert mean_kl(model.logits, peer_logits(path, model.ids)) < most_kl


def check_exactness(source, **options):
    """Equal bits under batching, chunking, page size, threads, mmap and instruction set."""
    prompts = [IDS, IDS[40:43], IDS[9:42], IDS[:1]]
    sampling = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 2}

    def run(together, **setup):
        with treadle.load(source, **{"threads": 1} | options | setup) as model:
            outs = (
                model.generate_batch(prompts, **sampling)
                if together
                else [model.generate(prompt, **sampling) for prompt in prompts]
            )
            return model.logits(IDS).tobytes(), [(out.token_ids, out.logprobs) for out in outs]

    expected = run(together=False)
    for setup in ({}, {"max_batch_tokens": 7, "page_size": 5}, {"threads": 3, "mmap": True}):
        assert run(together=True, **setup) == expected, setup
    for isa in ISAS[1:]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TREADLE_ISA", isa)
            assert run(together=True) == expected, isa


def check_reuse(source, session_path):
    """Equal bits after a hit in the prefix cache, with drafts, and in a session and its file."""
    sampling = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    prompts = [[*IDS[:50], token, 9] for token in (31, 32, 33)]

    def essence(out):
        return out.token_ids, out.logprobs

    with treadle.load(source, threads=1, prefix_cache=False, speculate=None) as cold:
        expected = [essence(cold.generate(prompt, **sampling)) for prompt in prompts]
        later = essence(cold.generate([*prompts[0], *expected[0][0], 7], **sampling))
        # A reply of two tokens in a random order repeats itself: some guesses are right, some not.
        free = {"max_new_tokens": 40, "logit_bias": dict.fromkeys(IDS[:2], 12.0), "seed": 1}
        free = sampling | free | {"temperature": 1.0}
        undrafted = essence(cold.generate(IDS[:9], **free))
    with treadle.load(source, threads=1, speculate="ngram") as model:
        outs = [model.generate(prompt, **sampling) for prompt in prompts]
        assert [essence(out) for out in outs] == expected
        assert outs[-1].cached_tokens >= 48
        assert essence(model.generate(IDS[:9], **free)) == undrafted
        assert 0 < model.stats().accepted_tokens < model.stats().drafted_tokens
        session = model.session()
        assert essence(session.generate(prompts[0], **sampling)) == expected[0]
        session.save(session_path)
    with treadle.load(source, threads=1) as model:
        out = model.load_session(session_path).generate([7], **sampling)
        assert essence(out) == later
        assert out.cached_tokens >= len(prompts[0])


def check_preemption(source):
    """Equal bits when requests outgrow the cache, whether they are recomputed or swapped."""
    prompts = [IDS[:21], IDS[30:47], IDS[50:73]]
    sampling = {"max_new_tokens": 30, "temperature": 0, "ignore_eos": True, "logprobs": 2}

    def run(**setup):
        with treadle.load(source, threads=1, prefix_cache=False, speculate=None, **setup) as model:
            outs = model.generate_batch(prompts, **sampling)
            return [(out.token_ids, out.logprobs) for out in outs], model.stats()

    expected, _ = run()
    for swap_mib in (0, 8):
        results, stats = run(kv_cache_pages=8, page_size=8, admission_margin=0, swap_mib=swap_mib)
        assert results == expected
        assert stats.preemptions > 0
        assert (stats.swaps > 0) == (swap_mib > 0)


def check_registration(model, path):
    """A registration is converted without its family's `for_llama_cpp`, and must lose nothing."""
    family = built_in(treadle.describe(model.folder).config.architecture)
    treadle.register_architecture(family.name, family.forward, like=family.name)
    try:
        treadle.convert(model.folder, path, "f32")
        assert relative_error(logits_of(path, model.ids), model.logits) < 1e-4
    finally:
        del REGISTERED[family.name]


def check_refused(folder, message, **changes):
    """With these settings in its config.json, the model does not load."""
    path = Path(folder) / "config.json"
    original = path.read_text()
    edit_config(folder, **changes)
    try:
        with pytest.raises(treadle.ModelError, match=message):
            treadle.load(folder)
    finally:
        path.write_text(original)
