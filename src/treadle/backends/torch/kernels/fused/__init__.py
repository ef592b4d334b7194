"""The kernels in Triton, which run on the current CUDA device and stream. See `Kernels`.

Inside a kernel, pointers and numbers are all `tl.tensor`. Annotating one as `int` or with a dtype
would change how Triton specialises it. Unions are quoted, since Triton evaluates annotations.
"""

import triton

from treadle.backends.torch.kernels.fused.attention import angles, append, attend, rotate
from treadle.backends.torch.kernels.fused.experts import mixture, route
from treadle.backends.torch.kernels.fused.products import embed, head_linear, linear
from treadle.backends.torch.kernels.fused.recurrent import convolve, delta_rule, scan
from treadle.backends.torch.kernels.fused.rowwise import activate, add_norm, normalize
from treadle.backends.torch.kernels.plain import arithmetic, attend_whole  # each one kernel already

__all__ = [
    "activate",
    "add_norm",
    "angles",
    "append",
    "arithmetic",
    "attend",
    "attend_whole",
    "convolve",
    "delta_rule",
    "embed",
    "head_linear",
    "linear",
    "mixture",
    "normalize",
    "rotate",
    "route",
    "scan",
]

INTERPRETED: bool = triton.knobs.runtime.interpret  # and so able to run on the CPU, slowly


def obstacle() -> str | None:
    """Why Triton cannot launch kernels here. It first builds a C module, as slim images cannot."""
    try:
        if not INTERPRETED:
            _ = triton.runtime.driver.active
    except Exception as error:  # a missing compiler, header or libcuda: each has its own type
        cause = " ".join(str(error).split())
        return f"Triton cannot start (it needs a C compiler and Python's headers): {cause}"
    return None
