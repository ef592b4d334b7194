"""A batch as tensors: padded to one of a few shapes, so that a few graphs serve every step."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends import EMBEDDINGS, LOOKAHEAD, POSITION_OFFSETS, Runs, gather_lookahead
from treadle.backends.torch.adapters import StepAdapter
from treadle.backends.torch.devices import upload, upload_to
from treadle.backends.torch.kernels import PADDING, Span, StepLayout
from treadle.backends.torch.memory import TorchStorage
from treadle.backends.torch.settings import TorchSettings
from treadle.graph import Trace
from treadle.scheduling import Limits, Row

_LEAST_CONTEXT = 256


class StepShape(NamedTuple):
    """The sizes of a step, with its padding."""

    tokens: int
    sequences: int
    logit_rows: int
    context: int  # no sequence is longer
    decode: bool  # every sequence has one token, and wants its logits
    is_fixed: bool  # one of the few that recur, and so worth a graph

    @staticmethod
    def largest(limits: Limits) -> "StepShape":
        tokens = limits.max_batch_tokens
        sequences = min(limits.max_active, tokens)
        return StepShape(tokens, sequences, tokens, limits.max_length, decode=False, is_fixed=False)


def padded(count: int, step: int, most: int) -> int:
    """Rounds a count up: to a power of two until `step`, and then to a multiple of `step`."""
    return min(1 << (count - 1).bit_length(), -(-count // step) * step, most)


class ShapeBuckets:
    """Chooses the shape that a step is padded to."""

    def __init__(self, limits: Limits, settings: TorchSettings) -> None:
        self._most, self._settings = StepShape.largest(limits), settings

    def of(self, rows: Sequence[Row], *, has_images: bool = False) -> StepShape:
        tokens, context = sum(len(r.tokens) for r in rows), max(r.context_length for r in rows)
        wanted = sum(row.logit_count for row in rows)
        if tokens == wanted == len(rows) and not has_images:
            return self._decode(tokens, context)
        shape = self._prefill(tokens, len(rows), max(wanted, 1), context)
        is_usual = not has_images and wanted <= shape.logit_rows
        return shape if is_usual else shape._replace(logit_rows=max(wanted, 1), is_fixed=False)

    def to_warm(self) -> list[StepShape]:
        """The usual shapes, largest first, so that later graphs fit in the memory of earlier."""
        s, most = self._settings, self._most
        prefills = range(most.tokens, 0, -1) if s.prefill_graphs else (most.tokens,)
        decodes = range(most.sequences, 0, -1) if s.decode_graphs else (most.sequences, 1)
        shapes = [self._prefill(count, 1, 1, 1) for count in prefills]
        return list(dict.fromkeys(shapes + [self._decode(count, 1) for count in decodes]))

    def _decode(self, count: int, context: int) -> StepShape:
        s, most = self._settings, self._most
        count = padded(count, s.decode_padding, most.sequences)
        if s.decode_graphs and s.kernels == "plain":  # which read as much as the shape says
            context = padded(max(context, _LEAST_CONTEXT), most.context, most.context)
        elif s.decode_graphs:
            context = most.context
        return StepShape(count, count, count, context, True, s.decode_graphs)

    def _prefill(self, tokens: int, sequences: int, logit_rows: int, context: int) -> StepShape:
        s, most = self._settings, self._most
        tokens = padded(tokens, s.prefill_padding, most.tokens)
        if s.prefill_graphs:
            sequences = logit_rows = min(tokens, most.sequences)
            context = most.context
        return StepShape(tokens, sequences, logit_rows, context, False, s.prefill_graphs)


class StepInputs(NamedTuple):
    """All that a step reads besides weights and caches."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [3, rows]
    logit_rows: torch.Tensor | None  # None for all of them
    layouts: Sequence[
        StepLayout
    ]  # for each cache group. They differ in their slots and page tables
    named: Mapping[str, torch.Tensor]  # float32 [rows, width], for each input of the trace
    embeddings: Sequence[tuple[slice, torch.Tensor]] = ()  # in place of these rows' own
    adapters: Sequence[StepAdapter] = ()


class InputBuffers:
    """A step's integers travel in one copy. For one shape, each always lands at one address."""

    def __init__(
        self,
        trace: Trace,
        limits: Limits,
        storage: TorchStorage,
        device: torch.device,
        *,
        persistent: bool,
    ) -> None:
        self._storage, self._device, self._looks_ahead = storage, device, trace.looks_ahead
        self._page_size, self._groups = limits.page_size, len(limits.groups)
        self._drawn = torch.zeros(limits.max_batch_tokens, dtype=torch.int32, device=device)
        self._named = {
            name: torch.zeros(limits.max_batch_tokens, x.width, dtype=torch.float32, device=device)
            for name, x in trace.inputs.items()
        }
        self._buffer = self._page_tables = None
        self._fixed: dict[StepShape, StepInputs] = {}
        if persistent:
            most = StepShape.largest(limits)
            tables = self._groups, most.sequences, limits.pages_for(most.context)
            size = sum(map(_aligned, self._lengths(most))) + math.prod(tables)
            self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
            self._page_tables = self._buffer.new_zeros(tables)

    def remember(self, drawn: torch.Tensor) -> None:
        """In the next steps, the token `~i` stands for the i-th of these."""
        self._drawn[: len(drawn)] = drawn.clamp(min=0)

    def load(self, rows: Sequence[Row], given: Mapping[str, Runs], shape: StepShape) -> StepInputs:
        """Sends a step's rows to the device, with the inputs that their requests have given."""
        # Only the pages in use travel, however long the context could be.
        used = max((len(row.block_table) for row in rows), default=1)
        fixed = sum(map(_aligned, self._lengths(shape)))
        host = np.zeros(fixed + self._groups * len(rows) * used, np.int32)
        spans = self._fill(host, rows, given.get(POSITION_OFFSETS, []), shape, used)
        if self._buffer is None or self._page_tables is None:
            flat = upload(host, self._device)
            width = max(used, -(-shape.context // self._page_size))
            tables = flat.new_zeros(self._groups, shape.sequences, width)
            inputs = self._views(flat, tables, shape)
        else:
            flat, tables = self._buffer[: len(host)], self._page_tables
            upload_to(flat, host)
            inputs = self._fixed.get(shape) or self._views(flat, tables, shape)
            if shape.is_fixed:
                self._fixed[shape] = inputs
        tables[:, : len(rows), :used] = flat[fixed:].view(self._groups, len(rows), used)
        if any(row.tokens[-1] < 0 for row in rows):
            tokens = inputs.tokens
            tokens.copy_(tokens.where(tokens >= 0, self._drawn[(~tokens).clamp(min=0)]))
        for name, target in inputs.named.items():
            values = np.zeros(target.shape, np.float32)
            for place, run in given.get(name, ()):
                values[place] = run
            upload_to(target, values)
        ahead = None
        if self._looks_ahead and LOOKAHEAD in given:
            counts = gather_lookahead(rows, given[LOOKAHEAD])
            ahead = upload(np.pad(counts, (0, shape.tokens - len(counts))), self._device)
        return inputs._replace(
            layouts=[layout._replace(spans=spans, lookahead=ahead) for layout in inputs.layouts],
            embeddings=[(at, upload(run, self._device)) for at, run in given.get(EMBEDDINGS, ())],
        )

    def _fill(
        self,
        host: NDArray[np.int32],
        rows: Sequence[Row],
        shifts: Runs,
        shape: StepShape,
        used: int,
    ) -> list[Span]:
        *parts, tables = np.split(host, np.cumsum([*map(_aligned, self._lengths(shape))]))
        tokens, positions, logit_rows, offsets, starts, state_slots, kept, *slots = parts
        positions, tables = positions.reshape(3, -1), tables.reshape(self._groups, len(rows), used)
        spans, wanted, total = [], list[int](), 0
        for number, row in enumerate(rows):
            count = len(row.tokens)
            spans.append(Span(total, count, row.start, row.state_slot, count - row.drafts))
            total += count
            wanted += range(total - row.logit_count, total)
            tables[:, number, : len(row.block_table)] = row.block_tables
        n = len(rows)
        columns = np.array(spans, np.int32).reshape(n, len(Span._fields)).T
        offsets[:n], counts, starts[:n], state_slots[:n], kept[:n] = columns
        offsets[n:] = total
        tokens[:total] = list(itertools.chain.from_iterable(row.tokens for row in rows))
        logit_rows[: len(wanted)] = wanted

        sequence = np.repeat(np.arange(n), counts)
        positions[:, :total] = indices = np.arange(total) + (starts[:n] - offsets[:n])[sequence]
        for place, run in shifts:
            positions[:, place] = indices[place] + run.T
        page, within = np.divmod(indices, self._page_size)
        for group, (table, own) in enumerate(zip(tables, slots, strict=True)):
            table[:] = self._storage.locate(table, group)
            own[:total], own[total:] = table[sequence, page] * self._page_size + within, PADDING
        return spans

    def _lengths(self, shape: StepShape) -> list[int]:
        """The lengths of the parts of a step's integers, in the order that `_views` names them."""
        rows, sequences = shape.tokens, shape.sequences
        by_sequence = sequences + 1, sequences, sequences, sequences
        return [rows, 3 * _aligned(rows), shape.logit_rows, *by_sequence, *[rows] * self._groups]

    def _views(self, flat: torch.Tensor, tables: torch.Tensor, shape: StepShape) -> StepInputs:
        lengths = self._lengths(shape)
        firsts = itertools.accumulate(map(_aligned, lengths), initial=0)
        tokens, positions, logit_rows, offsets, starts, state_slots, kept, *slots = (
            flat[first : first + length] for first, length in zip(firsts, lengths, strict=False)
        )
        layouts = [
            StepLayout(own, offsets, starts, table, state_slots, kept, shape.decode, shape.context)
            for own, table in zip(slots, tables[:, : shape.sequences], strict=True)
        ]
        positions = positions.view(3, -1)[:, : shape.tokens]
        named = {name: buffer[: shape.tokens] for name, buffer in self._named.items()}
        return StepInputs(tokens, positions, None if shape.decode else logit_rows, layouts, named)


def _aligned(length: int) -> int:
    """Rounded up so that each part starts on 16 bytes: Triton compiles anew for other addresses."""
    return -(-length // 4) * 4
