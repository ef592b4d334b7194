"""Quantised safetensors, with a module for each format.

A format stores a matrix as several tensors: codes, scales and so on. Its `merger` checks the
config, and gives a function that replaces those with one tensor of a type in `WEIGHT_TYPES`. A
module is quantised if it has the format's tensors, and their shapes tell its bits. So a config's
lists and patterns, which name modules as the packer's own classes do, are never matched.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from treadle.checkpoints.quantized import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    mlx,
    mxfp4,
)
from treadle.checkpoints.quantized.stored import Merge
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.weights import Tensor

_MERGERS: dict[str, Callable[[Settings], Merge]] = {
    "awq": awq.merger,
    "gptq": gptq.merger,
    "compressed-tensors": compressed_tensors.merger,
    "fp8": fp8.merger,
    "fbgemm_fp8": fp8.merger,
    "mxfp4": mxfp4.merger,
    "mlx": mlx.merger,
    "bitsandbytes": bitsandbytes.merger,
}
# Where packers keep their settings if config.json lacks them, and the method that each implies.
OWN_FILES = {
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
    "hf_quant_config.json": "modelopt",
}


def read_merger(
    folder: Path, listing: Collection[str], config: Settings
) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    """What makes one matrix of the tensors that store it. Other methods are refused by name."""
    found = _find_settings(folder, listing, config)
    if found is None:
        return dict
    settings, implied = found
    method = settings.text("quant_method", implied).lower()
    if method not in _MERGERS:
        raise ModelError(
            f"quantisation method {method!r:.80} is not supported (supported: "
            f"{', '.join(_MERGERS)}): use such a model, or a GGUF or float one"
        )
    return partial(_merged, _MERGERS[method](settings))


def _find_settings(
    folder: Path, listing: Collection[str], config: Settings
) -> tuple[Settings, str | None] | None:
    """The settings of a model's quantisation, and its method in case they name none."""
    if mlx.is_stated(config):
        return config.section("quantization").updated({"quant_method": None}), "mlx"
    for key in ("quantization_config", "compression_config"):
        for level in (config, config.section("text_config")):
            if key in level:
                settings = level.section(key)
                return settings, "bitsandbytes" if "load_in_8bit" in settings else None
    for name, method in OWN_FILES.items():
        if name in listing and (folder / name).is_file():
            return Settings.read(folder / name), method
    return None


def _merged(merge: Merge, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    merge(tensors := dict(stored))
    if expanded := [t for t in tensors.values() if t.label and t.type.is_float]:
        warnings.warn(
            f"{len(expanded)} matrices, such as {expanded[0].name}, have groups or rows that fit "
            "no kernel's blocks, so they are expanded to float32 and take up to 8 times the memory",
            stacklevel=2,
        )
    return tensors
