"""The kernels in Triton. They run on the current CUDA device, and its current stream."""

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


class FusedKernels:
    captures_prefill = True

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
