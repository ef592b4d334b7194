"""LFM2-MoE: LFM2 with experts, chosen by a sigmoid router, after the first few layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.architectures import mixture
from treadle.architectures.blocks import gated_mlp
from treadle.architectures.decoder import Reader
from treadle.architectures.families import lfm2
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.mixture import (
    GATE_UP,
    STACKED,
    LeadingDenseConfig,
    choose_experts,
    run_experts,
)
from treadle.architectures.tensor_rows import Parameter, TensorRow, in_layers
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _has_bias(r: Reader) -> bool:
    return any(name.endswith(".choice_bias") for name in r.tensors)


def _check_bias(r: Reader, is_biased: bool) -> str | None:
    return "true in a model that has expert_bias" if _has_bias(r) and not is_biased else None


@dataclass(frozen=True)
class Config(lfm2.Config, LeadingDenseConfig):
    intermediate_size: int = setting(hf="intermediate_size")
    leading_dense: int = setting(hf="num_dense_layers", default=2, gguf_default=0)
    sigmoid_router: bool = setting(default=True)
    biased_choice: bool = setting(
        hf="use_expert_bias", default=True, gguf_default=_has_bias, check=_check_bias
    )

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {"scale on expert weights": self.route_scale != 1}


_EXPERTS = "feed_forward.experts"

TENSORS = (
    *lfm2.TENSORS,
    *mixture.TENSORS,
    *in_layers(
        TensorRow("router", "feed_forward.gate", "ffn_gate_inp", quantized=False),
        TensorRow(
            "choice_bias", Parameter("feed_forward.expert_bias"), Parameter("exp_probs_b.bias")
        ),
        TensorRow("experts.{}.gate", f"{_EXPERTS}.{{}}.w1"),
        TensorRow("experts.{}.up", f"{_EXPERTS}.{{}}.w3"),
        TensorRow("experts.{}.down", f"{_EXPERTS}.{{}}.w2"),
        TensorRow("experts.gate_up", Parameter(f"{_EXPERTS}.gate_up_proj"), hf_as=GATE_UP),
        TensorRow(
            "experts.down", Parameter(f"{_EXPERTS}.down_proj"), "ffn_down_exps", STACKED, STACKED
        ),
    ),
)


def _mlp(g: Graph, x: Value, w: Weights, c: Any, layer: int) -> Value:
    if layer not in c.dense_layers:
        if c.biased_choice:
            w.take("choice_bias", c.expert_count)  # the block would run without it
        return run_experts(g, x, choose_experts(g, x, w, c, epsilon=1e-6), w, c)
    return gated_mlp(g, x, w, c)


FAMILY = Family(
    "lfm2_moe",
    gguf="lfm2moe",
    config=Config,
    tensors=TENSORS,
    forward=partial(lfm2.logits, mlp=_mlp),
)
