"""M-RoPE as Qwen interleaves it: each frequency turns with a token's time, row or column."""

from dataclasses import replace
from typing import Any

import numpy as np

from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.hparams import Key
from treadle.checkpoints import rope
from treadle.checkpoints.settings import Settings
from treadle.config import Rope

_SECTIONS_KEY = "rope.dimension_sections"


def mrope_keys(
    sections: list[int], *, theta: float = rope.DEFAULT_THETA, share: float = 1
) -> dict[str, Any]:
    """For a family's `rope` setting. The arguments are its defaults, as for `hf_rope`."""

    def read_hf(r: Reader) -> Rope:
        config = r.settings
        for key in ("rope_parameters", "rope_scaling"):  # M-RoPE's keys move out of these sections
            section = dict(config.section(key).values)
            mrope = {name: section.pop(name) for name in list(section) if name.startswith("mrope_")}
            config = config.updated({key: section, **mrope})
        config.require("mrope_interleaved", (True,))
        plain = rope.read_hf(config, r.head_dim, r.trained_context, theta, share)
        return _with_axes(plain, config, "mrope_section", sections)

    def read_gguf(r: Reader) -> Rope:
        plain = rope.read_gguf(r.settings, r.tensors, r.head_dim, r.trained_context)
        return _with_axes(plain, r.settings, _SECTIONS_KEY, sections)

    return {"hf": Key("rope_parameters", read_hf), "gguf": Key(_SECTIONS_KEY, read_gguf, _keys)}


def _with_axes(plain: Rope, settings: Settings, key: str, default: list[int]) -> Rope:
    """Frequencies take time, row and column in turn. Once a section runs out, time stands in."""
    sections = settings.get(key, default)
    is_counts = isinstance(sections, list) and all(type(n) is int and n >= 0 for n in sections)
    if not is_counts or len(sections) < 3 or any(sections[3:]):
        raise settings.invalid(key, "three counts of frequencies: for time, rows and columns")
    axes = tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(plain.dims // 2))
    return replace(plain, axes=axes)


def _keys(c: DecoderConfig) -> dict[str, Any]:
    sections = np.bincount(c.rope.axes or [], minlength=4).astype(np.int32)
    return rope.gguf_keys(c.rope, c.rope_tensors) | {_SECTIONS_KEY: sections}
