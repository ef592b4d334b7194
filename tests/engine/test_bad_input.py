import math
import shutil

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import treadle


@pytest.fixture(scope="module")
def model(tiny):
    return treadle.load(tiny.folder, context=64)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, 288], "index 1 .* 0 to 287, not 288"),
        ([-1], "0 to 287, not -1"),
        ([1.5], "not 1.5"),
        ([1, [1]], r"not \[1\]"),
        ([[1]], "use generate_batch"),
        (["a", "b"], "use generate_batch"),
        (None, "text or a list of token ids"),
        (b"hi", "text or a list of token ids"),
        ([1] * 65, "65 tokens, but the context is 64"),
        ([1] * 64, "64 tokens leave none to reply"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(model, prompt, message):
    for method in (model.generate, model.stream):
        with pytest.raises(treadle.InputError, match=message):
            method(prompt)


def test_a_prompt_longer_than_the_whole_pool_is_refused(tiny):
    for context in (None, 512):
        with pytest.raises(treadle.InputError, match="33 tokens, but the whole KV pool holds 32"):
            treadle.load(tiny.folder, context=context, kv_cache_mib=2**-7).generate([1] * 33)


def test_other_methods_check_their_input_too(model):
    assert model.logits([1] * 64).shape == (64, 288)
    for call, message in [
        (lambda: model.logits([1] * 65), "65 tokens"),
        (lambda: model.logits([288]), "288"),
        (lambda: model.logits("text"), "list of token ids"),
        (lambda: model.logits([1], images=["a.png"]), "no images"),
        (lambda: model.score([[1]], [[1], [2]]), "1 prompts, but 2"),
        (lambda: model.score([[1] * 60], [[1] * 5]), "65 tokens"),
        (lambda: model.score(["a"], [""]), "continuation is empty"),
        (lambda: model.score("a", "b"), "prompts must be a list"),
        (lambda: model.chat("hello"), "messages"),
        (lambda: model.generate_batch("hello"), "prompts must be a list"),
        (lambda: model.generate_batch(["a"], [{}, {}]), "1 prompts, but options for 2"),
        (lambda: model.generate_batch(["a"], top_p=2), "top_p"),
        (lambda: model.generate("a", max_tokens=1), "did you mean max_new_tokens"),
        (lambda: model.generate("a", stream=True), "use model.stream"),
        (lambda: model.generate("a", zzz=1), "'zzz'; docs/python.md lists them$"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_new_tokens", value) for value in (0, 1.5, True, "3")],
        *[("temperature", value) for value in (-0.1, math.nan, math.inf, "hot", 10**400)],
        *[("top_p", value) for value in (0, 1.01)],
        *[
            ("logit_bias", value)
            for value in ({288: 1}, {1: math.nan}, {1: math.inf}, {"a": 1}, [1])
        ],
        *[("stop", value) for value in ("", ["a", ""], 3, [3])],
        ("top_k", -1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", math.nan),
        ("frequency_penalty", 1e40),
        ("seed", 2**64),
        ("eos_token_ids", [288]),
        ("ignore_eos", "no"),
        ("logprobs", 289),
        ("n", 0),
        ("images", ["a.png"]),
        ("seed", [10**5000]),
        ("logit_bias", {"9" * 5000: 1}),
        ("logit_bias", {1: np.array([1, 2])}),
        ("cache_salt", 3),
        ("logits_processor", 3),
        ("tools", [{}]),
        ("chat_template_kwargs", 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_option_out_of_range_is_named(model, name, value):
    with pytest.raises(treadle.InputError, match=name):
        model.generate("a", **{name: value})


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 3)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.integers() | st.text(), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.sampled_from([*treadle.GenerationOptions.__annotations__]), ANYTHING)
def test_any_option_value_works_or_is_refused_as_input(model, name, value):
    if name == "n" and isinstance(value, int):
        value = min(value, 3)
    try:
        out = model.generate([1] * 60, **{name: value})
    except treadle.InputError as error:
        out = str(error)
    assert name in out if isinstance(out, str) else out.finish_reason in ("stop", "length")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            (name, 0)
            for name in (
                "threads",
                "context",
                "kv_cache_mib",
                "max_batch_tokens",
                "page_size",
                "max_active",
            )
        ],
        ("threads", 10**9),
        ("kv_cache_mib", 1e-6),
        ("kv_cache_mib", math.nan),
        ("kv_type", "q3"),
        ("device", "tpu"),
        ("mmap", "yes"),
        ("thread", 1),
        ("kv_type", ("f16", "f16", "f16")),
        ("batching", "dynamic"),
        ("admission", "all"),
        ("admission_margin", -1),
        ("max_in_flight", 0),
        ("kv_cache_share", 1.5),
        ("swap_mib", -1),
        ("cache_dir", ""),
        ("speculate", 3),
        ("progress", True),
    ],
)
def test_a_load_option_out_of_range_is_named(tiny, name, value):
    with pytest.raises(treadle.InputError, match=name):
        treadle.load(tiny.folder, **{name: value})


def test_a_wrong_path_and_a_cut_off_file_are_named(tiny, tmp_path):
    with pytest.raises(treadle.ModelError, match="nowhere"):
        treadle.load(tmp_path / "nowhere")
    path = treadle.convert(tiny.folder, tmp_path / "model.gguf", "q8_0")
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(treadle.ModelError, match=f"cut off.* {path.stat().st_size:,}"):
        treadle.load(path)


def test_random_damage_to_a_file_is_run_or_refused(tiny, tmp_path):
    whole = np.fromfile(treadle.convert(tiny.folder, tmp_path / "model.gguf", "q4_0"), np.uint8)
    random, outcomes = np.random.default_rng(0), set()
    for trial in range(300):
        damaged, reach = whole.copy(), len(whole) if trial % 3 == 0 else 8000
        damaged[random.integers(0, reach, 2)] = random.integers(0, 256, 2)
        damaged.tofile(tmp_path / f"{trial}.gguf")
        try:
            with treadle.load(tmp_path / f"{trial}.gguf", context=64) as model:
                model.generate([1, 2, 3], max_new_tokens=2)
            outcomes.add("ran")
        except treadle.TreadleError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


def test_a_huge_prompt_is_refused_before_it_is_tokenised_whole(model):
    for prompt in ("word " * 10**6, [{"role": "user", "content": "word " * 10**6}]):
        with pytest.raises(treadle.InputError, match=r"5,000,000 characters .* context is 64"):
            model.generate(prompt)


def test_a_tokenizer_larger_than_the_model_is_refused(tiny, smol):
    with pytest.raises(treadle.InputError, match="49152 tokens, and the model 288"):
        treadle.load(tiny.folder, tokenizer=smol)


def test_a_nan_survives_int8_activations(tiny, tmp_path):
    path = treadle.convert(tiny.folder, tmp_path / "model.gguf", "q8_0")
    [tensor] = [t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "blk.0.ffn_up.weight"]
    tensor.data[3, :2] = np.array([np.nan], np.float16).view(np.uint8)
    with pytest.raises(treadle.TreadleError, match="not finite"):
        treadle.load(path).generate([5])


def test_nan_weights_fail_only_the_request_that_meets_them(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    tensors = {
        name: value.copy() for name, value in load_file(folder / "model.safetensors").items()
    }
    tensors["model.embed_tokens.weight"][7] = np.nan
    save_file(tensors, folder / "model.safetensors")
    model, options = treadle.load(folder), {"temperature": 0, "max_new_tokens": 5}
    with pytest.raises(treadle.TreadleError, match="not finite"):
        model.generate([7] * 16, **options)
    good, bad = model.generate_batch([[5], [7]], **options)  # on the pages that hold the NaNs
    assert good.token_ids == treadle.load(tiny.folder).generate([5], **options).token_ids
    assert bad.finish_reason == "error"


def test_many_messages_that_are_huge_together_are_refused_before_they_are_tokenised(model):
    with pytest.raises(treadle.InputError, match="characters are too many"):
        model.chat([{"role": "user", "content": "x" * 100}] * 5000)
