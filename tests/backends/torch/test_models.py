"""Types, formats, images and kernels. tests/architectures runs every family on this back end."""

import numpy as np
import pytest
import torch

import treadle
from tests.engine import test_images
from tests.support.awq import pack_awq
from tests.support.devices import assert_same_replies, load, native, on_every_device
from tests.support.engines import loader_of
from tests.support.families import IDS, edit_tensors
from tests.support.features import OPTIONS, ids
from tests.support.peer import mean_kl
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import reference_logits, relative_error, restore_weights
from tests.support.tiny import tiny_llama
from treadle.backends.torch import sampling

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    reference = tiny_qwen3_5(folder, vision=True)
    prompt, images = test_images.PROMPT, test_images.IMAGES
    return folder, test_images.reference_logits(reference, folder, prompt, images)


def need_the_interpreter():
    pytest.importorskip("triton")
    from treadle.backends.torch.kernels import fused

    if not fused.INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")


@on_every_device
@pytest.mark.parametrize(("dtype", "most_kl"), [("f32", 1e-8), ("f16", 1e-4), ("bf16", 5e-3)])
@pytest.mark.parametrize(
    "kind", ["llama", "hybrid", "windowed", "latent-every-expert", "latent-dense"]
)
def test_each_dtype_is_near_the_native_logits(small, kind, device, dtype, most_kl):
    """Where a router must choose, any rounding can tip a near tie. So none of these has to."""
    folder = small(kind)
    expected = native(folder).logits(IDS)
    model = load(folder, device, dtype=dtype, max_batch_tokens=32)
    logits = model.logits(IDS)
    assert mean_kl(expected, logits) < most_kl
    assert bool(model.config.latent) == kind.startswith("latent")
    assert (model.stats().dtype, model.stats().backend) == (dtype, "torch")
    # The last product keeps its sums in float32.
    assert (torch.tensor(logits).bfloat16().float().numpy() != logits).mean() > 0.9
    assert (logits.astype(np.float16) != logits).mean() > 0.9


@on_every_device
@pytest.mark.parametrize("recipe", ["q8_0", "q4_k_m"])
def test_a_quantised_file_runs_its_own_weights_and_they_stay_packed(tmp_path, device, recipe):
    reference = tiny_llama(tmp_path / "float", **WIDE)
    path = treadle.convert(tmp_path / "float", tmp_path / "model.gguf", recipe)
    expected = reference_logits(restore_weights(reference, path), IDS)
    model = load(path, device)
    assert relative_error(model.logits(IDS), expected) < 1e-4
    assert loader_of(model).footprint.weights < 1.1 * path.stat().st_size


@on_every_device
def test_awq_runs_its_own_weights(tmp_path, device):
    reference = tiny_llama(tmp_path / "float", **WIDE)
    reference.load_state_dict(pack_awq(tmp_path / "float", tmp_path / "awq", 64))
    logits = load(tmp_path / "awq", device).logits(IDS)
    assert relative_error(logits, reference_logits(reference, IDS)) < 1e-4


@pytest.mark.extended
def test_smollm2_answers_as_on_the_native_kernels(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"temperature": 0, "max_new_tokens": 8, "logprobs": 0}
    out = load(smol, context=64).chat(question, **options)
    assert "Paris" in out.text
    assert_same_replies([out], [native(smol).chat(question, **options)])


def test_the_weights_reach_the_device_without_a_copy_on_the_host(tmp_path):
    import tracemalloc  # which sees NumPy's memory, and not torch's

    tiny_llama(tmp_path, dtype=torch.bfloat16, intermediate_size=2**14)
    load(tmp_path)
    tracemalloc.start()
    try:
        model, (_, peak) = load(tmp_path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * 64 * 2**14 < loader_of(model).footprint.weights  # less than one matrix


def test_the_files_are_not_read_again(tmp_path):
    tiny_llama(tmp_path)
    model = load(tmp_path)
    before = model.logits(IDS)
    edit_tensors(tmp_path, lambda tensors: {name: 0 * x for name, x in tensors.items()})
    np.testing.assert_array_equal(model.logits(IDS), before)


@on_every_device
@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 7}, {"gpu_layers": 2}], ids=str)
def test_images_give_the_logits_of_transformers(qwen, device, options):
    folder, expected = qwen
    model, images = load(folder, device, **options), test_images.IMAGES
    assert relative_error(model.logits(test_images.PROMPT, images=images), expected) < 1e-4
    outs = (
        m.generate(test_images.PROMPT, images=images, **OPTIONS) for m in (model, native(folder))
    )
    assert_same_replies([next(outs)], [next(outs)])


@on_every_device
def test_images_in_half_precision(qwen, device):
    folder, expected = qwen
    logits = load(folder, device, dtype="f16").logits(test_images.PROMPT, images=test_images.IMAGES)
    assert mean_kl(expected, logits) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_whole_model_runs_through_the_triton_kernels(small, kind):
    need_the_interpreter()
    model, expected = load(small(kind), kernels="fused"), native(small(kind))
    prompts, options = [ids(19), ids(2, 1)], OPTIONS | {"max_new_tokens": 2}
    outs = (each.generate_batch(prompts, **options) for each in (model, expected))
    assert_same_replies(*outs)
    assert model.stats().kernels == "fused"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "dtype", "most_error"),
    [("windowed", "f32", 1e-4), ("latent", "f32", 1e-4), ("llama", "f16", 2e-2)],
)
def test_triton_kernels_serve_windows_experts_and_half_precision(small, kind, dtype, most_error):
    need_the_interpreter()
    folder = small(kind)
    logits = load(folder, kernels="fused", dtype=dtype, max_batch_tokens=32).logits(IDS[:45])
    assert relative_error(logits, native(folder).logits(IDS[:45])) < most_error


@pytest.mark.extended
def test_triton_kernels_see_images(qwen):
    need_the_interpreter()
    models = load(qwen[0], kernels="fused", max_image_tokens=6), native(qwen[0], max_image_tokens=6)
    logits = (m.logits(test_images.PROMPT[:8], images=test_images.IMAGES[:1]) for m in models)
    assert relative_error(*logits) < 1e-4


@on_every_device
@pytest.mark.parametrize("on_device", [True, False])
def test_either_sampler_serves_scores_and_logits_processors(small, device, on_device, monkeypatch):
    def ban_the_best(token_ids, logits):
        logits[logits.argmax()] = -np.inf

    model = load(small("llama"), device, device_sampling=on_device)
    draws, sample = [], sampling.sample
    monkeypatch.setattr(sampling, "sample", lambda *given: draws.append(given) or sample(*given))
    own = [{"logits_processor": ban_the_best, "temperature": 0}, {"repetition_penalty": 1.3}]
    models = model, native(small("llama"))
    assert_same_replies(*(m.generate_batch([ids(9), ids(4)], own, **OPTIONS) for m in models))
    assert bool(draws) == on_device
    np.testing.assert_allclose(*(m.score([ids(9)], [ids(70, 1)])[0] for m in models), atol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("level", [1, 2, 3])
def test_each_compile_level_compiles_more_and_changes_nothing(small, monkeypatch, level):
    """Dynamo traces the ops whole. Inductor, which is slow, has the next test."""
    traced, modes, compile_ = set(), set(), torch.compile

    def tracing(function, *, mode, **options):
        def note(graph, inputs):
            traced.add(function.__name__)
            return graph

        modes.add(mode)
        return compile_(function, backend=note, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", tracing)
    torch.compiler.reset()
    model = load(small("llama"), compile_level=level)
    if level < 3:
        logits = model.logits(IDS)
        assert relative_error(logits, native(small("llama")).logits(IDS)) < 1e-4
        assert traced == {"angles", *["linear"] * (level > 1)}
    assert modes == {"max-autotune-no-cudagraphs" if level == 3 else None}


@pytest.mark.extended
@pytest.mark.thorough
@on_every_device
def test_inductor_gives_the_same_logits(small, device):
    torch.compiler.reset()
    logits = load(small("llama"), device, compile_level=1 if device == "cpu" else 2).logits(IDS)
    assert relative_error(logits, native(small("llama")).logits(IDS)) < 1e-4
