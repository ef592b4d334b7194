"""Chooses the kernels, and puts what `torch.compile` makes of the plain ones in place of some."""

import torch

from treadle.backends.torch.kernels import Kernels, load_kernels
from treadle.backends.torch.settings import Settings

_ROW_BY_ROW = ("norm", "add_norm", "activate", "angles", "rotate", "route")
_PRODUCTS = ("linear", "head_linear")
_VARIANTS = 64  # of one op: its options, weight types, and one row or many


def choose_kernels(settings: Settings) -> Kernels:
    """Level 1 compiles the ops between products; 2 the products too; 3 also tunes them."""
    kernels, level = load_kernels(settings.kernels), settings.compile_level
    if level:
        plain, config = load_kernels("plain"), torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _VARIANTS)
        mode = "max-autotune-no-cudagraphs" if level == 3 else None  # the graphs are our own
        for name in _ROW_BY_ROW + (_PRODUCTS if level > 1 else ()):
            setattr(kernels, name, torch.compile(getattr(plain, name), dynamic=True, mode=mode))
    return kernels
