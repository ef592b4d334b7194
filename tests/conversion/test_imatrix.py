"""Importance matrices that llama.cpp's own tool wrote."""

import re

import gguf
import numpy as np
import pytest
import torch

import treadle
from tests.conversion.imatrix.make import CHUNK, FOLDER, TEXT, mixtral
from tests.support.families import logits_of
from tests.support.peer import mean_kl
from treadle.conversion.encoding import Export
from treadle.conversion.imatrix import Entry, imatrix_factors, read_imatrix
from treadle.weights import WEIGHT_TYPES

both_formats = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("mixtral.*")), ids=["dat", "gguf"]
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mixtral(tmp_path_factory.mktemp("imatrix") / "model")


def rewritten(path, change):
    """A copy of the GGUF matrix, after `change` has edited its tensors."""
    tensors = {
        each.name: each.data.copy() for each in gguf.GGUFReader(FOLDER / "mixtral.gguf").tensors
    }
    change(tensors)
    writer = gguf.GGUFWriter(path, "imatrix")
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@both_formats
def test_entries_are_the_mean_squares_of_each_experts_inputs(model, path):
    ids = treadle.load_tokenizer(model.folder).encode(TEXT)
    chunks = torch.tensor(ids[: len(ids) // CHUNK * CHUNK]).reshape(-1, CHUNK)
    chunks[:, 0] = ids[0]  # the tool puts a BOS in the place of each chunk's first token
    seen, experts = [], model.reference.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        model.reference(chunks)
    expected = [seen[0][(seen[1] == i).any(1)].square().mean(0).numpy() for i in range(3)]
    squares = read_imatrix(path)["blk.1.ffn_up_exps.weight"].squares.reshape(3, -1)
    np.testing.assert_allclose(squares / squares.mean(), expected / np.mean(expected), rtol=0.02)


def test_both_formats_steer_every_matrix_that_they_name(model, output):
    def tensors(**options):
        path = treadle.convert(model.folder, output, "q4_0", **options)
        return {each.name: each.data.tobytes() for each in gguf.GGUFReader(path).tensors}

    plain = tensors()
    for path in FOLDER.glob("mixtral.*"):
        changed = {name for name, data in tensors(imatrix=path).items() if data != plain[name]}
        assert changed == {name for name in read_imatrix(path) if "gate_inp" not in name}


def test_sums_of_the_inputs_are_read_as_means(model, output, tmp_path):
    def add_sums(tensors):
        for name in [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]:
            tensors[f"{name}.in_sum"] = tensors[f"{name}.counts"] * np.full_like(
                tensors[f"{name}.in_sum2"], 0.25
            )

    path = rewritten(tmp_path / "means.gguf", add_sums)
    assert all((entry.means == 0.25).all() for entry in read_imatrix(path).values())
    without = treadle.convert(
        model.folder, output, "q4_0", imatrix=FOLDER / "mixtral.gguf"
    ).read_bytes()
    assert treadle.convert(model.folder, output, "q4_0", imatrix=path).read_bytes() != without


def test_a_matrix_for_fused_tensors_serves_their_parts(model, output, tmp_path):
    def fuse(tensors):
        for name in list(tensors):
            fused = re.sub(
                r"attn_[qkv]\.", "attn_qkv.", re.sub("(gate|up)_exps", "gate_up_exps", name)
            )
            tensors[fused] = tensors.pop(name)

    paths = FOLDER / "mixtral.gguf", rewritten(tmp_path / "fused.gguf", fuse)
    files = {treadle.convert(model.folder, output, "q4_0", imatrix=p).read_bytes() for p in paths}
    assert len(files) == 1


def test_a_prediction_layer_that_the_source_lacks_is_passed_over(model, output, tmp_path):
    def add_layer(tensors):
        for name in [name for name in tensors if name.startswith("blk.1.attn_k.")]:
            for role in ("attn_k", "nextn.eh_proj"):
                tensors[name.replace("1.attn_k", f"2.{role}")] = tensors[name]

    paths = FOLDER / "mixtral.gguf", rewritten(tmp_path / "nextn.gguf", add_layer)
    files = {treadle.convert(model.folder, output, "q4_0", imatrix=p).read_bytes() for p in paths}
    assert len(files) == 1


def test_names_from_older_converters_are_the_same_models():
    shapes = {"blk.0.attn_v_b": (2, 8, 32), "blk.0.attn_output": (8, 32), "blk.1.attn_qkv": (8, 32)}
    exports = [Export(f"{n}.weight", (), s, WEIGHT_TYPES["Q4_0"]) for n, s in shapes.items()]
    names = "blk.0.attn_kv_b", "blk.0.attn_output", "blk.1.ssm_in"
    entries = {f"{name}.weight": Entry(np.ones(32, np.float32)) for name in names}
    found = imatrix_factors(entries, exports, 2, None)
    assert set(found) == {"blk.0.attn_output.weight", "blk.1.attn_qkv.weight"}


def test_types_are_chosen_on_the_models_own_text(model, output):
    kl = [
        mean_kl(
            model.logits,
            logits_of(
                treadle.convert(model.folder, output, bits=bits, imatrix=FOLDER / "mixtral.dat")
            ),
        )
        for bits in (5.2, 8)
    ]
    assert kl[1] < kl[0] / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "it has 32 columns for blk.0.attn_.*, not 64"),
        ({"num_local_experts": 4}, "it has 192 columns for blk.0.ffn_down_exps.weight, not 256"),
        ({"num_hidden_layers": 1}, "it has blk.1.attn_k.weight, which this model lacks"),
        ({"num_hidden_layers": 3}, "it has nothing for layer 2"),
    ],
)
def test_another_models_matrix_is_refused(tmp_path, output, changes, message):
    other = mixtral(tmp_path / "other", **changes).folder
    with pytest.raises(treadle.InputError, match=f"made for another model: {message}"):
        treadle.convert(other, output, "q4_0", imatrix=FOLDER / "mixtral.dat")
    assert not list(output.parent.iterdir())


@both_formats
def test_a_file_that_is_cut_off_is_refused(path, tmp_path):
    data = path.read_bytes()
    for size in range(0, len(data) - 64, 97):
        (cut := tmp_path / f"cut{size}").write_bytes(data[:size])
        with pytest.raises(treadle.InputError, match=cut.name):
            read_imatrix(cut)


def test_other_files_are_refused(model, tmp_path):
    def spoil(tensors):
        tensors["blk.0.attn_k.weight.in_sum2"].flat[3] = np.nan

    for path, message in [
        (model.gguf(), "not an importance matrix"),
        (model.folder / "config.json", "not an importance matrix"),
        (tmp_path / "absent", "absent"),
        (tmp_path, "must be a regular file"),
        (rewritten(tmp_path / "nan.gguf", spoil), "blk.0.attn_k.weight has a NaN"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            read_imatrix(path)
