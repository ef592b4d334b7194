"""Advice for a model that does not fit in memory: the changes that would make it fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from treadle.checkpoints import stores
from treadle.engine.loading.budget import MIB, USEFUL_CONTEXT
from treadle.engine.loading.traced import TracedModel
from treadle.options.loading import LoadOptions

# Whether the model fits with these options, if its weights take this share of what they do now.
Fits = Callable[[LoadOptions, float], bool]

_RECIPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k")  # from the most accurate
_LEAST_CONTEXT_BITS = 10  # under 1,024 tokens, a context is not worth advising


def what_would_fit(traced: TracedModel, options: LoadOptions, fits: Fits) -> str:
    """A sentence that lists changes, each of which is enough. Empty if there is none."""
    ways = [*_smaller_pools(options, fits), *_smaller_weights(traced, options, fits)]
    if not ways and (options.context or 0) > USEFUL_CONTEXT:  # it may take both
        shorter = replace(options, context=USEFUL_CONTEXT)
        smaller = _smaller_weights(traced, shorter, fits)
        ways = [f"{way} and context={USEFUL_CONTEXT}" for way in smaller]
    return f". It would fit with {', or with '.join(ways)}" if ways else ""


def _smaller_pools(options: LoadOptions, fits: Fits) -> Iterator[str]:
    if options.sizes_pool:
        if fits(replace(options, kv_cache_mib=None, kv_cache_pages=None, kv_cache_share=None), 1):
            yield "a pool of the default size"
        return
    below = ((options.context or USEFUL_CONTEXT) - 1).bit_length()
    for context in (2**power for power in reversed(range(_LEAST_CONTEXT_BITS, below))):
        if fits(replace(options, context=context), 1):
            yield f"context={context}"
            break
    narrow = LoadOptions.read({"kv_type": "q8_0"}).kv_type
    if options.kv_type != narrow and fits(replace(options, kv_type=narrow), 1):
        yield "kv_type=q8_0"


def _smaller_weights(traced: TracedModel, options: LoadOptions, fits: Fits) -> Iterator[str]:
    """The largest other file that fits, and the most accurate recipe that does."""
    stored = sum(file.stamp.size for file in traced.weight_files)
    others = stores.other_versions(traced.source)
    for source, size in sorted(others.items(), key=lambda other: -other[1]):
        if size < stored and fits(options, size / stored):
            yield f"{source} ({size / MIB:,.0f} MiB)"
            break

    from treadle.conversion.recipes import RECIPES
    from treadle.conversion.sources import is_convertible

    tensors, config = traced.checkpoint.tensors, traced.checkpoint.config
    if options.quantize or all(map(is_convertible, tensors.values())):
        for name in _RECIPES:
            kinds = ((RECIPES[name].type_of(n, t.shape, config), t) for n, t in tensors.items())
            size = sum(kind.nbytes(tensor.shape) for kind, tensor in kinds)
            share = size / sum(tensor.nbytes for tensor in tensors.values())
            if share < 1 and fits(options, share):
                yield f"quantize={name}"
                break
