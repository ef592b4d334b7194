"""Models whose layers are of several kinds. GGUF tells them apart by sizes that are zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.hparams import Key, setting

KV_HEADS_KEY = "attention.head_count_kv"


def layers_with(r: Reader, key: str) -> tuple[bool, ...]:
    """For each layer, whether it has the part that this GGUF key gives the size of."""
    sizes, blocks = r.settings.get(key), r.stated("num_layers")  # with the predictors
    if not isinstance(sizes, list):
        return (True,) * int(r.num_layers)
    if len(sizes) != blocks:
        raise r.settings.invalid(key, f"a list with an entry for each of the {blocks} layers")
    return tuple(map(bool, sizes[: r.num_layers]))


def one_size(name: str, key: str, layers: Callable[[Any], Sequence[bool]] | None = None) -> Key:
    """The GGUF key of the setting `name`: a number, or a list with that or zero for each layer.

    `layers` says, from the config, which layers have the size. Without it a number is written.
    """

    def read(r: Reader) -> Any:
        if not isinstance(listed := r.settings.get(key), list):
            return r.stated(name)
        sizes = [size for size in listed if size]
        if not sizes or any(size != sizes[0] for size in sizes):
            raise r.settings.invalid(key, "one positive size, in all the layers that have any")
        return r.settings.updated({key: sizes[0]}).integer(key)

    def write(c: Any) -> Any:
        size = vars(c)[name]
        return np.array(layers(c), np.int32) * np.int32(size) if layers else size

    return Key(key, read, write)


def _check_attention(r: Reader, layers: tuple[bool, ...]) -> str | None:
    return None if any(layers) else "such that at least one layer has attention"


@dataclass(frozen=True)
class PartlyAttendingConfig(DecoderConfig):
    """Only some layers have attention. The family says how config.json lists them."""

    attention_layers: tuple[bool, ...] = setting(
        gguf_default=lambda r: layers_with(r, KV_HEADS_KEY), check=_check_attention
    )
    num_kv_heads: int = setting(
        gguf=one_size("num_kv_heads", KV_HEADS_KEY, lambda c: c.attention_layers)
    )
