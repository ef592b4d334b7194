"""Conversions that run the model: `calibration`, `bits` and `size`."""

import math
import re
import threading
from contextlib import contextmanager
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch

import treadle
from tests.architectures import test_deepseek, test_mixtures_and_hybrids, test_qwen3_5
from tests.conversion.imatrix.make import mixtral
from tests.conversion.test_compensation import product
from tests.support.commands import treadle_command
from tests.support.families import TinyModel, edit_tensors, logits_of, tiny_model
from tests.support.gemma import tiny_gemma4
from tests.support.limits import file_size_limit
from tests.support.peer import mean_kl, peer_logits
from tests.support.prediction import predicting_model
from tests.support.tiny import tiny_llama
from treadle.backends.cpu.stages import CpuStage
from treadle.checkpoints import locate
from treadle.conversion import RECIPES, windows
from treadle.conversion.converter import plan_file
from treadle.conversion.float_model import FloatModel
from treadle.conversion.tuning import Tuning, measured

TEXT, UNSEEN = topics["objects"][:1500], topics["naming"][:300]
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
HEADS = {"head_dim": 32, "num_key_value_heads": 1}
# Between them, these have every op, and every way of laying matrices out in a file.
FAMILIES = {
    "latent attention": lambda at: test_deepseek.deepseek(
        at, 3, test_deepseek.QUANTIZABLE | {"hidden_size": 64}
    ),
    "shared caches": lambda at: tiny_gemma4(
        at / "model", **SMALL, head_dim=32, global_head_dim=32, hidden_size_per_layer_input=32
    ),
    "reordered columns": lambda at: test_qwen3_5.build(
        at / "model", **test_qwen3_5.QUANTIZABLE | {"hidden_size": 64, "intermediate_size": 64}
    ),
    "clamped experts": lambda at: test_mixtures_and_hybrids.build(
        at / "model", "gpt_oss", **SMALL | HEADS
    ),
    "scans, and experts without gates": lambda at: test_mixtures_and_hybrids.build(
        at / "model",
        "nemotron_h with experts",
        **SMALL | HEADS,
        moe_intermediate_size=32,
        moe_latent_size=32,
    ),
    "fused and transposed": lambda at: tiny_model(
        at / "model", "gpt2", hidden_size=64, num_attention_heads=2
    ),
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama") / "model"
    reference = tiny_llama(folder, hidden_size=256, intermediate_size=64, num_hidden_layers=1)
    return TinyModel(folder, reference, treadle.load_tokenizer(folder).encode(UNSEEN))


@contextmanager
def measurement(folder, output, text, bits=None):
    files, tuning = locate(folder), Tuning.of(output, text, None, bits, None)
    with measured(files, plan_file(files, RECIPES["q8_0"]), tuning, 1, None) as found:
        yield found


def types_of(path):
    return {each.name: each.tensor_type for each in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_model_gains(family, text, tmp_path, output):
    model, options = FAMILIES[family](tmp_path), {"allow_differences": True, "threads": 1}
    floats = model.gguf("bf16", allow_differences=True)
    ids = treadle.load_tokenizer(floats).encode(UNSEEN)
    expected, staged, values = logits_of(floats, ids), FloatModel.open(locate(floats), 1), {}
    for stage, matrices in staged.in_turn(lambda _: None):
        values = CpuStage(staged.cpu, stage, matrices, len(ids))(np.array([ids]), values)
    assert len(staged.stages) > 3
    assert mean_kl(expected, values[staged.trace.result]) < 1e-9

    plain = treadle.convert(model.folder, tmp_path / "plain.gguf", "q4_0", **options)
    treadle.convert(model.folder, output, size=plain.stat().st_size, calibration=text, **options)
    assert output.stat().st_size <= plain.stat().st_size
    assert mean_kl(expected, logits_of(output, ids)) < 0.8 * mean_kl(
        expected, logits_of(plain, ids)
    )


def test_each_expert_has_the_moments_of_its_own_inputs(text, tmp_path, output):
    model, seen = mixtral(tmp_path / "model"), []
    experts = model.reference.model.layers[1].mlp.experts
    start, *ids = treadle.load_tokenizer(model.folder).encode(TEXT)
    with experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
        for at in range(0, len(ids), 511):
            model.reference(torch.tensor([[start, *ids[at : at + 511]]]))
    x, chosen, weights = map(torch.cat, zip(*seen, strict=True))
    with measurement(model.folder, output, text) as found:
        factors = {each.name: [read() for read in each.factors] for each in found.plan.exports}
    for index in range(3):
        gate, up = (x @ experts.gate_up_proj[index].T).chunk(2, 1)
        for name, rows in {"up": x, "down": torch.nn.functional.silu(gate) * up}.items():
            rows = (rows * (weights * (chosen == index)).sum(1, keepdim=True)).numpy()
            ours = product(factors[f"blk.1.ffn_{name}_exps.weight"][index])
            below = np.tril_indices(len(ours), -1)
            assert np.corrcoef(ours[below], (rows.T @ rows)[below])[0, 1] > 0.98


def test_a_recipe_keeps_its_types_and_llama_cpp_sees_the_gain(llama, text, output, llama_cpp):
    plain = llama.gguf("q3_k_m")
    treadle.convert(llama.folder, output, "q3_k_m", calibration=text)
    assert types_of(output) == types_of(plain)
    ours, before = (mean_kl(llama.logits, peer_logits(path, llama.ids)) for path in (output, plain))
    assert ours < 0.8 * before


@pytest.mark.parametrize("has_text", [True, False])
def test_bits_are_a_limit_that_is_nearly_reached(llama, text, output, llama_cpp, has_text):
    treadle.convert(llama.folder, output, bits=4.4, calibration=text if has_text else None)
    tensors = gguf.GGUFReader(output).tensors
    assert 4.3 < 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors) <= 4.4
    plain = llama.gguf("q4_0")
    assert output.stat().st_size < plain.stat().st_size
    ours, before = (mean_kl(llama.logits, peer_logits(path, llama.ids)) for path in (output, plain))
    assert ours < before


def test_bits_go_to_the_tensors_that_matter(source, text, output):
    """Two layers have the same sizes, and the output of one's MLP is made negligible."""
    for quiet in (0, 1):
        name = f"model.layers.{quiet}.mlp.down_proj.weight"
        edit_tensors(source, lambda tensors, name=name: tensors | {name: tensors[name] / 128})
        types = types_of(treadle.convert(source, output, bits=7, calibration=text))
        assert types[f"blk.{quiet}.ffn_up.weight"].name == "IQ4_NL"
        assert types[f"blk.{1 - quiet}.ffn_up.weight"].name in ("Q5_0", "Q5_1", "Q8_0")
        edit_tensors(source, lambda tensors, name=name: tensors | {name: tensors[name] * 128})


def test_the_command_gives_the_same_bytes_on_other_threads(llama, text, output, tmp_path):
    calls = []
    options = {"calibration": text, "threads": 1, "progress": lambda *call: calls.append(call)}
    treadle.convert(llama.folder, output, size=200_000, **options)
    flags = "--size", "0.2MB", "--calibration", text, "--threads", 3
    done = treadle_command("convert", "-m", llama.folder, "-o", tmp_path / "other.gguf", *flags)
    assert (tmp_path / "other.gguf").read_bytes() == output.read_bytes()
    assert "Calibrating" in done.stderr
    assert list(output.parent.iterdir()) == [output]
    shares = [done / total for stage, done, total in calls if stage == "calibrate"]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)
    assert len(set(shares)) > 5


def test_a_prediction_layer_gets_usual_types(text, tmp_path, output):
    model = predicting_model(tmp_path / "model", "qwen3_5", hidden_size=32)
    largest = treadle.convert(model.folder, output, "q8_0", allow_differences=True).stat().st_size
    options = {"size": largest - 4000, "calibration": text, "allow_differences": True}
    types = types_of(treadle.convert(model.folder, output, **options))
    assert "Q8_0" in {kind.name for name, kind in types.items() if name.startswith("blk.2.")}


@pytest.mark.parametrize("room", [50_000, 1_000_000])  # the copy fails, or else a layer's inputs
def test_a_disk_that_fills_leaves_nothing(llama, text, output, room):
    with file_size_limit(room), pytest.raises(treadle.ResourceError, match="cannot write"):
        treadle.convert(llama.folder, output, bits=5, calibration=text)
    assert not list(output.parent.iterdir())


@pytest.mark.parametrize("stage", ["calibrate", "quantize"])
def test_ctrl_c_keeps_the_old_file_and_leaves_nothing_else(llama, text, output, stage):
    def interrupt(now, done, total):
        if now == stage and done > total / 4:
            raise KeyboardInterrupt

    output.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        treadle.convert(llama.folder, output, bits=5, calibration=text, progress=interrupt)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"old"]
    assert not [t for t in threading.enumerate() if t.name.startswith("treadle-calibrate")]


@pytest.mark.parametrize(("value", "message"), [(math.nan, "a NaN"), (1e5, "reaches only")])
def test_weights_out_of_range_are_named(source, text, output, value, message):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(source, lambda tensors: tensors | {name: tensors[name].fill_(value)})
    with pytest.raises(treadle.ModelError, match=message):
        treadle.convert(source, output, bits=5, calibration=text)


def test_the_smallest_size_is_named_and_can_be_met(llama, text, output):
    stages = []
    with pytest.raises(treadle.InputError, match="does not fit in 1,000 bytes") as refusal:
        treadle.convert(
            llama.folder, output, size="1kB", progress=lambda *call: stages.append(call)
        )
    assert not stages
    size, bits = re.search(r"has ([\d,]+) bytes, or ([\d.]+) bits", str(refusal.value)).groups()
    size = int(size.replace(",", ""))
    assert treadle.convert(llama.folder, output, size=size, calibration=text).stat().st_size == size
    treadle.convert(llama.folder, output, bits=float(bits), calibration=text)
    with pytest.raises(treadle.InputError, match="does not fit"):
        treadle.convert(llama.folder, output, size=size - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"recipe": "q4_0", "bits": 4}, "exactly one of"),
        ({"bits": 4, "size": "1GB"}, "exactly one of"),
        ({"bits": 0}, "bits must be"),
        ({"bits": math.nan}, "bits must be"),
        ({"bits": 1.5}, "does not fit in 1.5 bits a weight"),
        ({"recipe": "f16", "calibration": "short"}, "f16 is not quantised"),
        ({"bits": 5, "calibration": "short", "imatrix": "short"}, "not both"),
        ({"bits": 5, "calibration": "absent"}, "cannot read absent"),
        ({"bits": 5, "calibration": 3}, "calibration must be a path"),
        ({"bits": 5, "calibration": "empty"}, "empty has no text"),
        ({"bits": 5, "calibration": "short"}, "short has 3 tokens, too few"),
        ({"bits": 5, "calibration": "kept"}, "kept is an input"),
    ],
)
def test_bad_requests_are_refused(llama, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    for name, content in {"empty": " \n", "short": "abc", "kept": TEXT}.items():
        (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(treadle.InputError, match=message):
        treadle.convert(llama.folder, "kept", **options)
    assert (tmp_path / "kept").read_text("utf-8") == TEXT


def test_a_long_text_is_sampled_throughout_and_probes_get_their_own_tokens():
    found = windows.cut_windows(np.arange(1, 1_000_001, dtype=np.int32), [0], 4096, probing=True)
    fitted, probed = (np.concatenate([each[1:] for each in part]) for part in found)
    assert all(each[0] == 0 for part in found for each in part)
    assert 0.99 * windows.MAX_TOKENS < len(fitted) <= windows.MAX_TOKENS
    assert np.histogram(fitted, 10, (0, 1e6))[0].min() > 0.08 * len(fitted)
    assert len(probed) > 500
    assert not np.isin(probed, fitted).any()
