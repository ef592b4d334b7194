"""The kernels in torch ops alone, for any device."""

from treadle.backends.torch.kernels.plain import attention, experts, products, recurrent, rowwise


class PlainKernels:
    embed = staticmethod(products.embed)
    linear = staticmethod(products.linear)
    head_linear = staticmethod(products.head_linear)
    norm = staticmethod(rowwise.normalize)
    add_norm = staticmethod(rowwise.add_norm)
    activate = staticmethod(rowwise.activate)
    angles = staticmethod(rowwise.angles)
    rotate = staticmethod(rowwise.rotate)
    append = staticmethod(attention.append)
    attend = staticmethod(attention.attend)
    attend_whole = staticmethod(attention.attend_whole)
    route = staticmethod(experts.route)
    mixture = staticmethod(experts.mixture)
    convolve = staticmethod(recurrent.convolve)
    delta_rule = staticmethod(recurrent.delta_rule)
