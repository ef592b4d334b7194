"""Mamba-2, a recurrent layer in the place of attention: its ops, settings and tensors."""

import math
from dataclasses import dataclass

from treadle.architectures.blocks import linear
from treadle.architectures.decoder import Reader
from treadle.architectures.hparams import REQUIRED, Key, setting
from treadle.architectures.layer_kinds import PartlyAttendingConfig
from treadle.architectures.tensor_rows import (
    LOG_OF_NEGATIVE,
    Bias,
    Fused,
    Parameter,
    Reshaped,
    TensorRow,
    depthwise,
    in_layers,
)
from treadle.graph import Graph, ScanHeads, Value
from treadle.weights import Weights

MAX_HEAD_DIM = 256
_LIMITS_KEYS = {"hf": ("mamba_dt_limit", "time_step_limit"), "gguf": ("treadle.step_limits",)}
_NO_LIMIT = 1e30  # stands for infinity, which JSON lacks


def mamba2(g: Graph, x: Value, w: Weights, c: "MambaConfig") -> Value:
    """Takes the layer's tensors under `mamba`."""
    w, h = w.scope("mamba"), c.scan_heads
    gate, xbc, step = (linear(g, x, w, name, width) for name, width in _inputs(c).items())
    bias = w.take("convolution.bias", h.xbc_width) if c.convolution_bias else None
    xbc = g.causal_convolution(xbc, w.take("convolution", h.xbc_width, c.convolution_taps), bias)
    rate, step_bias, skip = (w.take(name, h.heads) for name in ("decay_rate", "step_bias", "skip"))
    mixed = g.selective_scan(xbc, step, h, rate, step_bias, skip, c.step_limits or (0.0, math.inf))
    mixed = g.rms_norm(g.gate(gate, mixed), w.take("norm", h.width), c.norm_eps, groups=h.groups)
    return linear(g, mixed, w, "output", x.width)


def _inputs(c: "MambaConfig") -> dict[str, int]:
    h = c.scan_heads
    return {"gate": h.width, "xbc": h.xbc_width, "step": h.heads}


def _gguf_head_dim(r: Reader) -> int:
    """GGUF states the width of all the heads together."""
    width = r.stated("mamba_head_dim")
    if width % r.mamba_heads:
        raise r.invalid("mamba_head_dim", f"a multiple of the {r.mamba_heads} heads")
    return int(width // r.mamba_heads)


def _step_limits(r: Reader) -> tuple[float, float] | None:
    key = next((key for key in _LIMITS_KEYS[r.format] if key in r.settings), "")
    match r.settings.get(key, [0, math.inf]):
        case [int() | float() as least, {"__float__": "Infinity"}]:  # Transformers 5's spelling
            most = _NO_LIMIT
        case [int() | float() as least, int() | float() as stated]:
            most = min(stated, _NO_LIMIT)
        case _:
            least = most = math.nan
    if not 0 <= least <= most:
        raise r.settings.invalid(key, "the least and the greatest time step")
    return None if (least, most) == (0, _NO_LIMIT) else (float(least), float(most))


def _check_size(_: Reader, size: int) -> str | None:
    return f"for heads of at most {MAX_HEAD_DIM} features" if size > MAX_HEAD_DIM else None


def _check_groups(r: Reader, groups: int) -> str | None:
    return f"a divisor of the {r.mamba_heads} Mamba heads" if r.mamba_heads % groups else None


@dataclass(frozen=True)
class MambaConfig(PartlyAttendingConfig):
    """Each family has keys of its own for these in config.json."""

    mamba_heads: int = setting(gguf="ssm.time_step_rank", default=128, gguf_default=REQUIRED)
    mamba_head_dim: int = setting(
        gguf=Key("ssm.inner_size", _gguf_head_dim, lambda c: c.scan_heads.width),
        gguf_default=REQUIRED,
        check=_check_size,
    )
    mamba_groups: int = setting(gguf="ssm.group_count", gguf_default=REQUIRED, check=_check_groups)
    mamba_state_dim: int = setting(gguf="ssm.state_size", gguf_default=REQUIRED, check=_check_size)
    convolution_taps: int = setting(gguf="ssm.conv_kernel", default=4, gguf_default=REQUIRED)
    convolution_bias: bool = setting(
        default=True,
        gguf_default=lambda r: any(name.endswith(".convolution.bias") for name in r.tensors),
    )
    step_limits: tuple[float, float] | None = setting(
        hf=Key("time_step_limit", _step_limits), gguf=Key("treadle.step_limits", _step_limits)
    )

    @property
    def scan_heads(self) -> ScanHeads:
        return ScanHeads(
            heads=self.mamba_heads,
            head_dim=self.mamba_head_dim,
            groups=self.mamba_groups,
            state_dim=self.mamba_state_dim,
        )

    def llama_cpp_ignores(self) -> dict[str, bool]:
        has_mamba = not all(self.attention_layers)
        return super().llama_cpp_ignores() | {
            "limits on the time step": has_mamba and self.step_limits is not None,
            "convolution without a bias": has_mamba and not self.convolution_bias,
        }


_INPUTS = Fused(_inputs)
_DEPTHWISE = depthwise(lambda c: c.scan_heads.xbc_width)
_COLUMN = Reshaped(lambda c: (c.mamba_heads, 1), lambda c: (c.mamba_heads,))
_BY_GROUP = Reshaped(
    lambda c: (c.mamba_groups, c.scan_heads.width // c.mamba_groups),
    lambda c: (c.scan_heads.width,),
)


def tensors(module: str, bias: Bias) -> tuple[TensorRow, ...]:
    """The rows, given Hugging Face's name for the layer's module and its projections' `bias`."""

    def by_head(name: str, hf: str, gguf: str) -> TensorRow:
        stored = Parameter(f"{module}.{hf}"), Parameter(gguf)
        return TensorRow(f"mamba.{name}", *stored, quantized=False)

    return in_layers(
        TensorRow("mamba.input", f"{module}.in_proj", "ssm_in", _INPUTS, _INPUTS, bias),
        TensorRow(
            "mamba.convolution", f"{module}.conv1d", "ssm_conv1d", _DEPTHWISE, quantized=False
        ),
        by_head("decay_rate", "A_log", "ssm_a")._replace(hf_as=LOG_OF_NEGATIVE, gguf_as=_COLUMN),
        by_head("step_bias", "dt_bias", "ssm_dt.bias"),
        by_head("skip", "D", "ssm_d")._replace(gguf_as=_COLUMN),
        TensorRow("mamba.norm", f"{module}.norm", "ssm_norm", gguf_as=_BY_GROUP, quantized=False),
        TensorRow("mamba.output", f"{module}.out_proj", "ssm_out", bias=bias),
    )
