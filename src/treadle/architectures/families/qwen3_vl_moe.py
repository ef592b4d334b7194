"""Qwen3-VL-MoE: Qwen3-VL with Qwen3-MoE's experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from treadle.architectures.families import qwen3_moe, qwen3_vl
from treadle.architectures.hparams import Fixed, setting
from treadle.architectures.tensor_rows import Chained, Fused, Stacked, Transform
from treadle.checkpoints.transforms import transposed
from treadle.weights import Tensor


@dataclass(frozen=True)
class Config(qwen3_vl.Config, qwen3_moe.Config):
    head_dim: int = setting(default=lambda r: r.hidden_size // r.num_heads)
    num_kv_heads: int = setting(default=16)
    normalize_routes: bool = setting(hf=None, default=True)

    fixed = Fixed(hf={"norm_topk_prob": (True,), "use_sliding_window": (False,)})


class _EitherWay(Transform):
    """An expert is published as [inputs, outputs], and Transformers also takes it upright."""

    def __init__(self, upright: Callable[[Config], tuple[int, int]]) -> None:
        self._upright = upright

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        is_turned = stored.shape[::-1] == self._upright(c) != stored.shape
        return [transposed(stored) if is_turned else stored]


_STACKED = Stacked(lambda c: c.expert_count)
_GATE_UP = Fused(lambda c: {"gate": c.expert_size, "up": c.expert_size})
_HF_AS = {
    "layers.{}.experts.gate_up": Chained(
        _STACKED, Chained(_EitherWay(lambda c: (2 * c.expert_size, c.hidden_size)), _GATE_UP)
    ),
    "layers.{}.experts.down": Chained(
        _STACKED, _EitherWay(lambda c: (c.hidden_size, c.expert_size))
    ),
}

FAMILY = replace(
    qwen3_vl.FAMILY,
    name="qwen3_vl_moe",
    aliases=("qwen3_vl_moe_text",),
    gguf="qwen3vlmoe",
    config=Config,
    tensors=[row._replace(hf_as=_HF_AS.get(row.name, row.hf_as)) for row in qwen3_moe.TENSORS],
)
