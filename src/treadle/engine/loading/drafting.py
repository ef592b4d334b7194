"""Makes the speculator, and opens any draft model in a form that is cheap to run."""

from contextlib import suppress
from copy import copy
from dataclasses import replace

from treadle.checkpoints import ModelFiles
from treadle.config import ModelConfig
from treadle.engine.loading.budget import (
    MIB,
    Budget,
    plan,
    pool_page_bytes,
    scheduler_limits,
    working_bytes,
)
from treadle.engine.loading.placement import Candidates, Fit, Placement, fit
from treadle.engine.loading.traced import TracedModel
from treadle.engine.speculation.grammar import GrammarProposer
from treadle.engine.speculation.lookup import LookupProposer
from treadle.engine.speculation.proposer import Proposer
from treadle.engine.speculation.speculator import Speculator
from treadle.errors import ModelError, TreadleError
from treadle.graph import LOGITS, Trace, Value, ops
from treadle.options.loading import LoadOptions
from treadle.scheduling import Limits
from treadle.text import Tokenizer, read_tokenizer
from treadle.weights import Progress, Tensor

_RECIPE = "q4_0"
_WORTH_QUANTIZING = 32 * MIB  # of floats. Smaller weights stay in a processor's cache
_LEAST_HEAD = 24_576  # tokens
_ELEMENTWISE = ops.Activate, ops.Arithmetic


def draft_options(target: LoadOptions) -> LoadOptions:
    """The options of a draft model."""
    return LoadOptions(
        threads=target.threads,
        kv_type=target.kv_type,
        max_batch_tokens=target.max_batch_tokens,
        max_active=8,
    )


def open_draft(
    files: ModelFiles, target: LoadOptions, tokenizer: Tokenizer, progress: Progress | None
) -> TracedModel:
    """Traces a draft model, which must have the main model's vocabulary.

    On a CPU its time goes on reading weights, so floats are quantised and the head is cut.
    """
    with files.snapshot.reading():
        if target.tokenizer_process:
            from treadle.text.tokenizer.process import read_tokenizer_apart

            own = read_tokenizer_apart(files, tokenizer.vocab_size)
        else:
            own = read_tokenizer(files)
    # Vocabularies of one family often differ in their last few, special, tokens.
    common = min(own.vocab_size, tokenizer.vocab_size)
    sample = range(0, common, max(1, common // 200))
    if sum(own.decode([i]) != tokenizer.decode([i]) for i in sample) > len(sample) / 10:
        raise ModelError(f"{files.name} cannot draft for this model, as its vocabulary is another")
    options = draft_options(target)
    draft = TracedModel.open(files, options, progress)
    if target.device != "cpu" or target.backend == "torch":
        return draft
    tensors = draft.checkpoint.tensors.values()
    if all(t.type.is_float for t in tensors) and sum(t.nbytes for t in tensors) > _WORTH_QUANTIZING:
        with suppress(TreadleError):  # one that cannot be converted drafts as it is
            draft = TracedModel.open(files, replace(options, quantize=_RECIPE), progress)
    size = max(_LEAST_HEAD, draft.trace.result.width // 1024 * 256)
    return replace(draft, trace=cut_head(draft.trace, size))


def cut_head(trace: Trace, size: int) -> Trace:
    """A trace with logits for only the first ids. Vocabularies list common tokens first."""
    width = trace.result.width
    at, head = [(i, op) for i, op in enumerate(trace.ops) if isinstance(op, ops.Linear)][-1]
    after = trace.ops[at + 1 :]  # such as a scale or a soft cap
    is_plain = len(head.inputs) == len(head.projections) == 1 and head.outputs[0].width == width
    if size >= width or not is_plain or not all(isinstance(op, _ELEMENTWISE) for op in after):
        return trace
    narrow = {v: replace(v, width=size) for op in (head, *after) for v in op.outputs}

    def narrowed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(narrow.get(value, value) for value in values)

    def cut(tensor: Tensor | None) -> Tensor | None:
        return tensor.rows(0, size) if tensor and tensor.shape[0] == width else tensor

    [whole] = head.projections
    projection = ops.Projection(whole.matrix.rows(0, size), cut(whole.bias))
    tail: list[ops.Op] = [replace(head, projections=(projection,))]
    for op in after:
        tail.append(
            replace(op, constant=cut(op.constant)) if isinstance(op, ops.Arithmetic) else op
        )
    tail = [replace(op, inputs=narrowed(op.inputs), outputs=narrowed(op.outputs)) for op in tail]
    return Trace((*trace.ops[:at], *tail), {LOGITS: narrow[trace.result]})


def draft_limits(draft: TracedModel, placement: Placement, memory: int, target: Limits) -> Limits:
    """Sizes a draft model's pool, which is never longer than the main model's."""
    need, backend = placement.footprint(draft), placement.options.backend
    options = replace(draft.options, kv_cache_share=1, mmap=False, backend=backend)
    context = min(draft.checkpoint.config.context, target.max_length)
    budget = plan(need, options, context, memory)
    pages = min(budget.pages, max(target.pool_tokens, context) // options.page_size + 1)
    return scheduler_limits(options, need, budget._replace(pages=pages))


def load_draft(
    draft: TracedModel,
    placement: Placement,
    limits: Limits,
    target: ModelConfig,
    progress: Progress | None,
) -> Proposer:
    """Reads a draft model's weights."""
    from treadle.engine.speculation.draft_model import ModelProposer

    with draft.reading():
        backend = placement.backend(draft, limits, False, progress)
    if placement.options.warmup:
        backend.warmup()
    common = min(draft.checkpoint.config.vocab_size, target.vocab_size)
    prefix_cache = placement.options.prefix_cache
    return ModelProposer(backend, limits, common, draft.trace.result.width, prefix_cache)


def fit_predictor(
    devices: Candidates, traced: TracedModel, draft: TracedModel | None
) -> tuple[TracedModel, Fit]:
    """Plans a model's memory. It keeps a prediction layer only if it gives up nothing for it."""
    plain = traced.with_predictor({}) if traced.has_predictor else traced
    without = fit(devices, plain, draft)
    options = without.placement.options
    # The layer needs each step's tokens before the next. So does a disk cache.
    overlaps = options.backend == "torch" and options.overlap and not options.cache_dir
    if traced.has_predictor and not overlaps:
        with suppress(TreadleError):  # there is no room for it
            if budget := _budget_with_predictor(traced, plain, without):
                return traced, without._replace(budget=budget)
    return plain, without


def _budget_with_predictor(traced: TracedModel, plain: TracedModel, without: Fit) -> Budget | None:
    """Keeps the context, `mmap`, and half of the memory that `without` leaves free, if it can."""
    placement, before, _ = without
    options, available = placement.options, placement.available()

    def context_and_bytes(model: TracedModel, budget: Budget) -> tuple[int, int]:
        need = placement.footprint(model)
        limits = scheduler_limits(options, need, budget)
        pools = limits.pages * pool_page_bytes(need, limits) + limits.state_slots * need.per_state
        weights = 0 if budget.mmap else need.weights
        return limits.max_length, weights + pools + working_bytes(need, options.max_batch_tokens)

    old_context, old_bytes = context_and_bytes(plain, before)
    budget = placement.plan(traced, available)
    if budget.context < old_context and not options.sizes_pool:  # then the pool may grow
        longer = copy(placement)
        longer.options = replace(options, context=old_context)
        budget = longer.plan(traced, available)
    context, size = context_and_bytes(traced, budget)
    has_room = size - old_bytes <= (available - old_bytes) / 2
    return budget if has_room and context >= old_context and budget.mmap == before.mmap else None


def make_speculator(models: list[Proposer], limits: Limits) -> Speculator:
    """Drafts from grammars, from look-ups, and with these proposers that run a model."""
    proposers = [GrammarProposer(), LookupProposer(prefix_cache=limits.prefix_cache), *models]
    is_recurrent = limits.state_slots > 0
    return Speculator(proposers, prefix_cache=limits.prefix_cache, is_recurrent=is_recurrent)
