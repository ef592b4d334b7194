"""The kernels in Triton. They run on the current CUDA device, and its current stream.

Inside a kernel, pointers and numbers are all `tl.tensor`. Annotating one as `int` or with a dtype
would change how Triton specialises it. Unions are quoted, since Triton evaluates annotations.
"""

import triton

from treadle.backends.torch.kernels.fused import (
    attention,
    experts,
    products,
    recurrent,
    rotary,
    rowwise,
    unpacking,
)
from treadle.backends.torch.kernels.plain.attention import attend_whole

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


class FusedKernels:
    embed = staticmethod(unpacking.embed)
    linear = staticmethod(products.linear)
    head_linear = staticmethod(products.head_linear)
    norm = staticmethod(rowwise.normalize)
    add_norm = staticmethod(rowwise.add_norm)
    activate = staticmethod(rowwise.activate)
    angles = staticmethod(rotary.angles)
    rotate = staticmethod(rotary.rotate)
    append = staticmethod(rotary.append)
    attend = staticmethod(attention.attend)
    attend_whole = staticmethod(attend_whole)  # torch's own is already a fused kernel
    route = staticmethod(experts.route)
    mixture = staticmethod(experts.mixture)
    convolve = staticmethod(recurrent.convolve)
    delta_rule = staticmethod(recurrent.delta_rule)
