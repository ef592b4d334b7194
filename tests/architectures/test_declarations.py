"""What follows from a family's declarations, and that one file of them is enough."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import treadle
from tests.support import families as checks
from treadle.architectures import families
from treadle.architectures.hparams import REQUIRED, ConfigReader, Fixed, Key, gguf_keys, setting
from treadle.architectures.tensor_rows import Fused, RotaryPairs, Stacked
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import concatenated
from treadle.config import DeltaHeads, Hybrid, Rope
from treadle.errors import ModelError
from treadle.graph import ScanHeads
from treadle.weights import Tensor


@dataclass(frozen=True)
class Base:
    width: int = setting(hf=("width", "n_embd"), gguf="embedding_length")
    eps: float = setting(hf="eps", gguf="epsilon", default=1e-6, gguf_default=REQUIRED)
    inner: int = setting(
        hf="inner",
        gguf=Key("halves", lambda r: 2 * r.stated("inner"), lambda c: c.inner // 2),
        default=lambda r: 4 * r.width,
        check=lambda r, inner: "even" if inner % 2 else None,
    )

    fixed = Fixed(hf={"cap": (0,), "causal": (True,)})


@dataclass(frozen=True)
class Capped(Base):
    eps: float = setting(default=1e-5)
    cap: float = setting(hf="cap", gguf="softcap", default=30.0)


def read(config_class, format="hf", **keys):
    reader = ConfigReader(config_class, Settings(keys, "the file"), format)
    reader.refuse_unsupported()
    return reader.config()


def test_a_subclass_changes_only_what_it_declares():
    assert read(Base, n_embd=8) == Base(8, 1e-6, 32)
    assert read(Capped, width=8) == Capped(8, 1e-5, 32, 30.0)
    assert read(Capped, width=8, eps=0.5, cap=2, inner=6) == Capped(8, 0.5, 6, 2.0)


def test_written_keys_read_back():
    config = Capped(8, 0.5, 6, 2.0)
    keys = gguf_keys(config)
    assert keys == {"embedding_length": 8, "epsilon": 0.5, "halves": 3, "softcap": 2.0}
    assert read(Capped, "gguf", **keys) == config


@pytest.mark.parametrize(
    ("config_class", "format", "keys", "message"),
    [
        (Base, "hf", {}, "width in the file is missing"),
        (Base, "hf", {"n_embd": 1.5}, "n_embd in the file is 1.5, but must be a whole number"),
        (Base, "hf", {"width": 8, "inner": 3}, "inner in the file is 3, but must be even"),
        (Base, "hf", {"width": 8, "cap": 2}, "cap = 2 in the file is not supported"),
        (Capped, "hf", {"width": 8, "causal": False}, "causal = False"),
        (Capped, "gguf", {"embedding_length": 8}, "epsilon in the file is missing"),
    ],
)
def test_an_error_names_the_files_own_key(config_class, format, keys, message):
    with pytest.raises(ModelError, match=message):
        read(config_class, format, **keys)


# Every size that a transform reads, and the shape of each row that has one.
HEADS = DeltaHeads(key_heads=2, value_heads=6, key_dim=4, value_dim=3)
SIZES = SimpleNamespace(
    num_heads=4,
    num_kv_heads=2,
    head_dim=10,
    value_dim=3,
    kv_rank=5,
    delta_key_heads=2,
    delta_value_heads=6,
    delta_key_dim=4,
    delta_value_dim=3,
    intermediate_size=7,
    trained_context=1000,  # so that a table of positions has no unused rows to drop
    expert_count=3,
    expert_size=7,
    shared_size=7,
    hidden_size=2,
    mamba_heads=6,
    mamba_groups=2,
    scan_heads=ScanHeads(heads=6, head_dim=3, groups=2, state_dim=4),
    convolution_taps=5,
    rope=Rope(1e4, 6),
    hybrid=Hybrid(recurrent=(), heads=HEADS, taps=5),
    parallel=True,
    shared_norm=False,
)
SHAPES = {
    "query": (40, 5),
    "query_up": (40, 5),
    "key": (20, 5),
    "qkv": (80, 5),
    "gate_up": (14, 5),
    "shared.gate_up": (14, 5),
    "latent": (11, 5),
    "key_value_up": (28, 5),
    "shared_gate": (5,),
    "heads.key_up": (4, 5, 4),
    "heads.value_up": (4, 3, 5),
    "experts.gate_up": (3, 14, 5),
    "delta.qkv": (34, 5),
    "delta.convolution": (34, 5),
    "delta.gate": (18, 5),
    "delta.output": (5, 18),
    "delta.qkv_gate": (52, 5),
    "delta.b_a": (12, 5),
    "experts.{}.gate_up": (14, 5),
    "mamba.input": (58, 5),
    "mamba.norm": (2, 9),
    **dict.fromkeys(("mamba.decay_rate", "mamba.skip"), (6, 1)),
    **dict.fromkeys(("experts.gate", "experts.up", "experts.down"), (3, 7, 5)),
}
OTHER_HF_SHAPES = {"delta.convolution": (34, 1, 5), "gpt2 qkv": (5, 80)}
OTHER_HF_SHAPES |= {"mamba.convolution": (34, 1, 5), "conv.taps": (2, 1, 5)}
OTHER_HF_SHAPES |= {"gpt_oss experts.gate_up": (3, 5, 14)}
# These take either orientation, and write the upright one.
OTHER_HF_SHAPES |= {
    "qwen3_vl_moe experts.gate_up": (3, 14, 2),
    "qwen3_vl_moe experts.down": (3, 2, 7),
}


def every_transform():
    found = {}
    for family in families.all_families():
        for row in (*family.table.rows.values(), *(family.meta.tensors if family.meta else ())):
            for format in ("hf", "gguf"):
                name = row.name.removeprefix("layers.{}.")
                shape = SHAPES.get(name, (6, 5))
                if format == "hf":
                    shape = OTHER_HF_SHAPES.get(
                        f"{family.name} {name}", OTHER_HF_SHAPES.get(name, shape)
                    )
                if transform := row.transform(format):
                    case = pytest.param(transform, shape, id=f"{family.name}-{name}-{format}")
                    found.setdefault((transform, shape), case)
    return found.values()


def random_tensor(*shape):
    return Tensor.of(np.random.default_rng(0).normal(size=shape))


@pytest.mark.parametrize(("transform", "shape"), every_transform())
def test_every_familys_transforms_write_back_what_they_read(transform, shape):
    stored = random_tensor(*shape)
    parts = transform.read(stored, SIZES)
    assert len(parts) == len(set(transform.parts("layers.0.name", SIZES)))
    again = concatenated(transform.write(parts, SIZES))
    assert again.shape == shape
    np.testing.assert_allclose(again.floats(), stored.floats(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (RotaryPairs(lambda _: (1, 8)), [[0, 2, 4, 1, 3, 5, 6, 7]]),
        (RotaryPairs(lambda _: (1, 8), last=True), [[0, 1, 2, 4, 6, 3, 5, 7]]),
        (Fused(lambda _: {"a": 6, "b": 2}), [[0, 1, 2, 3, 4, 5], [6, 7]]),
        (Fused(lambda _: {"a": 6, "b": 2}, lambda _: 2), [[0, 1, 2, 4, 5, 6], [3, 7]]),
        (Stacked(lambda _: 8), [[row] for row in range(8)]),
    ],
)
def test_the_stored_rows_that_each_part_gets(transform, expected):
    parts = transform.read(Tensor.of(np.arange(8.0)[:, None]), SIZES)
    assert [part.floats().ravel().tolist() for part in parts] == expected


NEW_FAMILY = """
from dataclasses import dataclass

from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import LESS_ONE, TensorRow


@dataclass(frozen=True)
class Config(llama.Config):
    norm_eps: float = setting(hf="loom_epsilon", gguf="loom.epsilon")


FAMILY = Family(
    "loom",
    aliases=("weaver",),
    gguf="jacquard",
    config=Config,
    tensors=(*llama.TENSORS, TensorRow("final_norm", "model.last", "last", LESS_ONE, LESS_ONE)),
    forward=llama.logits,
)
"""


def test_a_new_file_in_the_package_is_all_that_a_family_takes(tmp_path, monkeypatch):
    model = checks.tiny_model(tmp_path / "model", "llama", rms_norm_eps=0.5)
    checks.edit_config(model.folder, model_type="weaver", rms_norm_eps=..., loom_epsilon=0.5)

    def respell(found):
        return {"model.last.weight": found.pop("model.norm.weight") - 1} | found

    checks.edit_tensors(model.folder, respell)
    checks.check_refused(model.folder, "'weaver' is not supported")

    (tmp_path / "loom.py").write_text(NEW_FAMILY)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    assert checks.relative_error(checks.logits_of(model.folder), model.logits) < 1e-4
    checks.check_conversion(model)
    unnamed = tmp_path / "unnamed.gguf"  # as another converter's, with only the architecture
    unnamed.write_bytes(model.gguf().read_bytes().replace(b"treadle.family", b"someone.family"))
    assert treadle.describe(unnamed).config.architecture == "loom"


def test_each_module_is_named_for_its_family_and_no_name_is_taken_twice():
    found = list(families.all_families())
    modules = {path.stem for path in Path(families.__file__).parent.glob("[!_]*.py")}
    assert {family.name.replace("-", "_") for family in found} == modules
    names = [name for family in found for name in (family.name, *family.aliases)]
    assert len(set(names)) == len(names)


def test_opening_a_llama_imports_no_other_family(tmp_path):
    model = checks.tiny_model(tmp_path / "model", "llama")
    unnamed = tmp_path / "unnamed.gguf"
    unnamed.write_bytes(model.gguf().read_bytes().replace(b"treadle.family", b"someone.family"))
    code = (
        "import sys, treadle; [treadle.describe(path) for path in sys.argv[1:]];"
        "print(*(name for name in sys.modules if '.architectures.families.' in name))"
    )
    sources = model.folder, model.gguf(), unnamed
    imported = subprocess.check_output([sys.executable, "-c", code, *sources], text=True)
    assert imported.split() == ["treadle.architectures.families.llama"]


@pytest.mark.parametrize("package", ["checkpoints", "conversion"])
def test_formats_and_conversion_name_no_family(package):
    names = {n for f in families.all_families() for n in (f.name, f.gguf, *f.aliases)}
    quoted = re.compile("|".join(f'"{name}"' for name in names))
    for path in (Path(treadle.__file__).parent / package).rglob("*.py"):
        code = path.read_text().replace('KIND_KEY] == "llama"', "")  # GGUF's kinds of vocabulary
        code = re.sub(r'KIND_KEY(\) ==|:) "gpt2"', "", code)
        assert not quoted.findall(code), path
