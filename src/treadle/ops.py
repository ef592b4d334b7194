"""Attention, routing and experts on the caller's own arrays, by the kernels that models run on.

Arrays may be of any real type, and results are float32. They have the same bits for any number of
`threads` and on every instruction set. Each call prepares its own memory and repacks its own
weights, so these suit checks and experiments; a model does that once, when it is loaded.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle import _native
from treadle.backends.cpu import CpuFunction
from treadle.config import Routing
from treadle.errors import InputError, ModelError
from treadle.graph import Expert, Graph, Value
from treadle.options import checks
from treadle.weights import Tensor

__all__ = ["attention", "experts", "latent_attention", "route"]

_Floats = NDArray[np.float32]
_MAX_THREADS = 1024
_MAX_COUNT = 2**31 - 1


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    threads: int | None = None,
) -> _Floats:
    """Grouped-query attention over one sequence. The result has the query's shape.

    `query` is [tokens, heads, dim]; `key` and `value` are [tokens, kv_heads, dim]. Neighbouring
    query heads share a KV head. With a `window`, a token sees that many, itself included. `scale`
    multiplies the scores, and defaults to dim ** -0.5.
    """
    q = _array("query", query, tokens=None, heads=None, dim=None)
    tokens, heads, dim = q.shape
    k = _array("key", key, tokens=tokens, kv_heads=None, dim=dim)
    v = _array("value", value, tokens=tokens, kv_heads=k.shape[1], dim=dim)
    if heads % k.shape[1]:
        raise InputError(f"{heads} query heads cannot share {k.shape[1]} KV heads equally")
    causal = checks.flag("causal", causal)
    if window is not None:
        window = _count("window", window)
        if not causal:
            raise InputError("a window needs causal attention")
    factor = None if scale is None else _number("scale", scale)

    def record(g: Graph, q: Value, k: Value, v: Value) -> Value:
        return g.attention(q, k, v, dim, scale=factor, window=window, causal=causal)

    return _run(record, threads, q, k, v).reshape(q.shape)


def latent_attention(
    query: ArrayLike, latent: ArrayLike, value_dim: int, *, scale: float, threads: int | None = None
) -> _Floats:
    """Causal attention of absorbed queries over one vector a token: [tokens, heads, value_dim].

    `query` is [tokens, heads, dim] and `latent` is [tokens, dim]. A latent is every head's key, and
    its first `value_dim` features are the value. `scale` has no default, since it depends on the
    head size before absorption.
    """
    q = _array("query", query, tokens=None, heads=None, dim=None)
    tokens, heads, dim = q.shape
    cached = _array("latent", latent, tokens=tokens, dim=dim)
    value_dim, scale = _count("value_dim", value_dim, dim), _number("scale", scale)
    result = _run(
        lambda g, *x: g.latent_attention(x[0], x[1], value_dim, scale), threads, q, cached
    )
    return result.reshape(tokens, heads, value_dim)


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    sigmoid: bool = False,
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    ranked_by: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
    threads: int | None = None,
) -> tuple[NDArray[np.int32], _Floats]:
    """Each row's chosen experts, best first, and their weights: both [rows, top_k].

    Scores are the softmax, or the `sigmoid`, of `logits` [rows, experts]. `bias` [experts] is added
    to them for choosing only. Experts come from the best `top_groups` (by default all) of `groups`
    equal groups, each as good as the sum of its `ranked_by` best. Ties go to the lower index. The
    chosen scores are divided by their sum if `normalize`, and then multiplied by `scale`.
    """
    x = _array("logits", logits, rows=None, experts=None)
    count, groups = x.shape[1], _count("groups", groups)
    _count("the number of experts", count, _native.MAX_EXPERTS)
    if count % groups:
        raise InputError(f"{count} experts do not make {groups} equal groups")
    top_groups = groups if top_groups is None else _count("top_groups", top_groups, groups)
    routing = Routing(
        top_k=_count("top_k", top_k, count // groups * top_groups),
        sigmoid=checks.flag("sigmoid", sigmoid),
        groups=groups,
        top_groups=top_groups,
        ranked_by=_count("ranked_by", ranked_by, count // groups),
        normalize=checks.flag("normalize", normalize),
        scale=_number("scale", scale),
    )
    shift = None if bias is None else Tensor.of(_array("bias", bias, experts=count))
    chosen, weights = np.hsplit(_run(lambda g, x: g.route(x, routing, shift), threads, x), 2)
    return chosen.astype(np.int32), weights.copy()


def experts(
    x: ArrayLike,
    chosen: ArrayLike,
    weights: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    threads: int | None = None,
) -> _Floats:
    """For each row of `x` [rows, width], the weighted sum of down(silu(gate(x)) * up(x)).

    `chosen` and `weights` are [rows, top_k], as `route` gives them. `gate` and `up` are
    [experts, hidden, width], `down` is [experts, outputs, hidden], and the result [rows, outputs].
    """
    inputs = _array("x", x, rows=None, width=None)
    rows, width = inputs.shape
    gates = _array("gate", gate, experts=None, hidden=None, width=width)
    count, hidden, _ = gates.shape
    ups = _array("up", up, experts=count, hidden=hidden, width=width)
    downs = _array("down", down, experts=count, outputs=None, hidden=hidden)
    numbers = _array("chosen", chosen, rows=rows, top_k=None)
    if (strays := numbers[~np.isin(numbers, np.arange(count))]).size:
        raise InputError(f"chosen holds {strays[0]:g}, but the experts are 0 to {count - 1}")
    routes = np.hstack([numbers, _array("weights", weights, rows=rows, top_k=numbers.shape[1])])
    matrices = [Expert(*map(Tensor.of, each)) for each in zip(gates, ups, downs, strict=True)]
    return _run(lambda g, x, routes: g.experts(x, routes, matrices), threads, inputs, routes)


def _run(record: Callable[..., Value], threads: int | None, *arrays: _Floats) -> _Floats:
    """`record` is given a graph and a value for each array."""
    threads = None if threads is None else _count("threads", threads, _MAX_THREADS)
    graph, inputs = Graph(), [array.reshape(len(array), -1) for array in arrays]
    try:
        trace = graph.finish(record(graph, *(graph.input(x.shape[1]) for x in inputs)))
        function = CpuFunction(trace, len(inputs[0]), cpu=threads)
    except ModelError as error:  # a size beyond the kernels' limits
        raise InputError(str(error)) from None
    return function(*inputs)


def _array(name: str, given: ArrayLike, /, **axes: int | None) -> _Floats:
    """Finite numbers, with the named axes. An axis of size None may have any size but zero."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    sizes = zip(array.shape, axes.values(), strict=False)
    if array.ndim != len(axes) or any(size != (wanted or size) for size, wanted in sizes):
        shape = ", ".join(f"{axis}={size}" if size else axis for axis, size in axes.items())
        raise InputError(f"{name} has shape {list(array.shape)}, but must be [{shape}]")
    if not array.size:
        raise InputError(f"{name} is empty: it has shape {list(array.shape)}")
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32, copy=False)
    if not np.isfinite(floats).all():
        raise InputError(f"{name} holds a NaN, an infinity or a number too large for float32")
    return floats


def _count(name: str, value: object, most: int = _MAX_COUNT) -> int:
    return checks.integer(name, value, 1, most)


def _number(name: str, value: object) -> float:
    return checks.number(name, value, -1e38, 1e38)  # finite in float32
