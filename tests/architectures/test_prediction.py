"""A wrong prediction layer changes no reply, so its logits are compared with others'."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch

import treadle
from tests.support.experts import edit_gguf
from tests.support.families import TEXT_IDS, edit_tensors, logits_of
from tests.support.peer import mean_kl
from tests.support.peer_converter import peer_convert
from tests.support.prediction import LAYERS, VARIANTS, peer_predicted_logits, predicting_model
from tests.support.references import relative_error
from treadle.architectures.loading import lacks_predictor
from treadle.backends import RowInput
from treadle.checkpoints import locate
from treadle.engine.loading.budget import scheduler_limits
from treadle.engine.loading.placement import candidates, fit
from treadle.engine.loading.traced import TracedModel
from treadle.graph.prediction import HIDDEN_STATES
from treadle.options.loading import LoadOptions
from treadle.scheduling import Batch, Row

IDS = TEXT_IDS[:41]
FILLED = 19  # rows that only fill the layer's cache, as a prompt's do


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: predicting_model(tmp_path_factory.mktemp(name) / "model", name))


@pytest.fixture(scope="module")
def gguf_of(model_of):
    def converted(name):
        folder = model_of(name).folder
        return treadle.convert(folder, folder.with_name("m.gguf"), "f32", allow_differences=True)

    return cache(converted)


def opened(source, **options):
    usual = {"speculate": "auto", "kv_type": "f32", "threads": 1, "context": 64}
    return TracedModel.open(locate(source), LoadOptions.read(usual | options))


def predicted_logits(source, **options):
    """Those after `IDS[FILLED + 1 :]`, from a step that follows one without logits."""
    traced = opened(source, **options)
    placement, budget, *_ = fit(candidates(traced.options, has_batch_size=False), traced, None)
    limits = scheduler_limits(placement.options, placement.footprint(traced), budget)
    backend = placement.backend(traced, limits, budget.mmap, None)
    pages = (tuple(range(limits.pages_for(len(IDS))))[::-1],)
    for start, end in (0, FILLED), (FILLED, len(IDS) - 1):
        row = Row(0, IDS[start:end], start, pages, 0)
        backend.forward(Batch((row,)), {}, lambda: False)
        states = RowInput({start: backend.output(HIDDEN_STATES, range(end - start))})
        row = row._replace(tokens=IDS[start + 1 : end + 1], logit_count=start and end - start)
        backend.predictor.forward(Batch((row,)), {0: {HIDDEN_STATES: states}}, lambda: False)
    return backend.predictor.logits(range(row.logit_count)).copy()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_layers_in_either_format_and_back_end(model_of, gguf_of, variant):
    model = model_of(variant)
    expected = model.logits(IDS)[FILLED:]
    for source, options in [
        (model.folder, {}),
        (model.folder, {"mmap": True}),
        (model.folder, {"backend": "torch", "prefill_padding": 8}),
        (model.folder, {"quantize": "f32"}),
        (gguf_of(variant), {}),
    ]:
        assert relative_error(predicted_logits(source, **options), expected) < 1e-4, options


def test_rounded_keys_are_smoothed_alike_when_stored_and_read(model_of):
    """The native back end does these in two ops, and torch in one."""
    folder = model_of("glm4_moe").folder
    logits = [predicted_logits(folder, kv_type="q8_0", backend=b) for b in ("torch", "native")]
    assert mean_kl(*logits) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_runs_the_layer_that_convert_keeps(llama_cpp, gguf_of, variant):
    path = gguf_of(variant)
    assert mean_kl(peer_predicted_logits(path, IDS)[FILLED:], predicted_logits(path)) < 1e-4


# llama.cpp's converter leaves out DeepSeek-V3's layer.
CONVERTED = [name for name in VARIANTS if name != "deepseek_v3"]


@pytest.mark.large_download
def test_files_from_llama_cpps_converter(llama_cpp, model_of):
    folders = [model_of(name).folder for name in CONVERTED]
    for name, whole in zip(CONVERTED, peer_convert(folders, with_predictor=True), strict=True):
        expected = peer_predicted_logits(whole, IDS)[FILLED:]
        assert mean_kl(model_of(name).logits(IDS)[FILLED:], expected) < 1e-4, name
        for source in (whole, whole.with_name("apart")):
            assert mean_kl(expected, predicted_logits(source)) < 1e-4, source


def test_a_gguf_that_states_no_gating_function(model_of, gguf_of, tmp_path):
    """llama.cpp's converter writes none for GLM-4.7-Flash as it is published."""
    keys = {"expert_gating_func": None}
    path = edit_gguf(gguf_of("glm4_moe_lite"), tmp_path / "m.gguf", keys=keys)
    expected = model_of("glm4_moe_lite").logits(IDS)[FILLED:]
    assert relative_error(predicted_logits(path), expected) < 1e-4


def split_gguf(whole, folder, name="mtp-m-F32.gguf", change=dict):
    """Writes the model and its layer as two files, as llama.cpp's converter can."""

    def part(tensors, keeps_layer):
        own = f"blk.{LAYERS}."
        return {n: t for n, t in tensors.items() if "blk" not in n or (own in n) == keeps_layer}

    edit_gguf(whole, folder / name, lambda tensors: change(part(tensors, True)))
    keys = {"block_count": LAYERS, "nextn_predict_layers": None, "attention.recurrent_layers": None}
    return edit_gguf(whole, folder / "m-F32.gguf", lambda tensors: part(tensors, False), keys)


@pytest.mark.parametrize("variant", ["qwen3_5", "deepseek_v3"])
def test_a_layer_in_a_file_beside_the_model(gguf_of, variant, tmp_path):
    path, expected = split_gguf(gguf_of(variant), tmp_path), predicted_logits(gguf_of(variant))
    (tmp_path / "out").mkdir()
    joined = treadle.convert(path, tmp_path / "out" / "joined.gguf", "f32", allow_differences=True)
    for source in (path, tmp_path, joined):
        np.testing.assert_array_equal(predicted_logits(source), expected)
    assert [lacks_predictor(locate(source)) for source in (path, joined)] == [True, False]
    digest = opened(path).digest()
    with pytest.raises(treadle.ModelError, match="holds only a prediction layer"):
        treadle.load(tmp_path / "mtp-m-F32.gguf")
    (tmp_path / "mtp-m-F32.gguf").unlink()
    assert opened(path).digest() == digest  # so a batch job resumes with the file or without


def test_the_embedding_and_head_are_shared_and_the_cache_is_counted(model_of):
    traces = [opened(model_of("glm4_moe").folder, speculate=s).trace for s in ("auto", None)]
    for trace in traces:
        assert sum(matrix.shape[0] == 304 for matrix in set(trace.matrices())) == 2
    assert [len(trace.caches) for trace in traces] == [LAYERS + 1, LAYERS]


@pytest.mark.parametrize(
    "options",
    [
        {"speculate": None},
        {"speculate": "ngram"},
        {"backend": "torch", "gpu_layers": 1},
        {"backend": "torch", "tensor_parallel": 2},
    ],
)
def test_where_the_layer_is_not_loaded(model_of, options):
    traced = opened(model_of("qwen3_5").folder, **options)
    assert not any("mtp" in tensor.name for tensor in traced.checkpoint.tensors.values())
    assert not traced.has_predictor


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mtp.fc.weight": None}, "no tensor for layers.2.combine"),
        ({"mtp.fc.weight": torch.ones(96, 96)}, "mtp.fc.weight has shape [96, 96]"),
        ({"mtp.fc.weight": torch.ones(96, 192, dtype=torch.int8)}, "not supported"),
        ({"mtp.layers.0.other.weight": torch.ones(96)}, "does not use: mtp.layers.0.other"),
        ({"mtp.norm.weight": torch.ones(2, 3, 16)}, "mtp.norm.weight has shape"),
    ],
)
def test_a_broken_layer_is_left_out(model_of, tmp_path, caplog, change, cause):
    source = model_of("qwen3_5").folder
    folder = shutil.copytree(source, tmp_path / "model")
    edit_tensors(folder, lambda old: {n: t for n, t in (old | change).items() if t is not None})
    assert not opened(folder).has_predictor
    assert cause in caplog.text
    assert not opened(folder, quantize="f32").has_predictor
    np.testing.assert_array_equal(logits_of(folder, IDS), logits_of(source, IDS))


@pytest.mark.parametrize("fault", ["cut off", "another family's", "another depth's"])
def test_a_broken_file_beside_the_model_is_left_out(gguf_of, tmp_path, caplog, fault):
    def deeper(tensors):
        return {name.replace(f"blk.{LAYERS}.", "blk.7."): t for name, t in tensors.items()}

    path = split_gguf(gguf_of("qwen3_5"), tmp_path, change=deeper if "depth" in fault else dict)
    beside = tmp_path / "mtp-m-F32.gguf"
    if fault == "cut off":
        beside.write_bytes(beside.read_bytes()[:-5000])
    elif fault == "another family's":
        shutil.copy(gguf_of("glm4_moe"), beside)
    assert not opened(path).has_predictor
    assert beside.name in caplog.text
    np.testing.assert_array_equal(logits_of(path, IDS), logits_of(gguf_of("qwen3_5"), IDS))
