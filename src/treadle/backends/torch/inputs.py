"""A batch as tensors: padded to one of a few shapes, in buffers that never move."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends import Media
from treadle.backends.torch.kernels import PADDING, Span, Step
from treadle.backends.torch.shapes import Shape
from treadle.backends.torch.transfers import upload, upload_to
from treadle.scheduling import Limits, Row


class Frame(NamedTuple):
    """All that a step reads besides weights and caches."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [3, rows]
    logit_rows: torch.Tensor | None  # None for all of them
    step: Step
    supplied: Sequence[tuple[int, torch.Tensor]] = ()  # embeddings, each run with its first row


class Inputs:
    """A step's integers travel in one copy. For one shape, each always lands at one address."""

    def __init__(self, limits: Limits, device: torch.device, *, persistent: bool) -> None:
        self._device, self._page_size = device, limits.page_size
        self._drawn = torch.zeros(limits.max_batch_tokens, dtype=torch.int32, device=device)
        self._buffer = self._page_table = None
        self._frames: dict[Shape, Frame] = {}
        if persistent:
            most = Shape.largest(limits)
            pages = limits.pages_for(most.context)
            size = sum(_sizes(most)) + most.sequences * pages
            self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
            self._page_table = self._buffer.new_zeros(most.sequences, pages)

    def remember(self, drawn: torch.Tensor) -> None:
        """In the next steps, the token `~i` stands for the i-th of these."""
        self._drawn[: len(drawn)] = drawn.clamp(min=0)

    def load(self, rows: Sequence[Row], media: Mapping[Hashable, Media], shape: Shape) -> Frame:
        # Only the pages in use travel, however long the context could be.
        used = max((len(row.block_table) for row in rows), default=1)
        fixed = sum(_sizes(shape))
        host = np.zeros(fixed + len(rows) * used, np.int32)
        spans = self._fill(host, rows, media, shape, used)
        if self._buffer is None or self._page_table is None:
            flat = upload(host, self._device)
            width = max(used, -(-shape.context // self._page_size))
            frame = _frame(flat, flat.new_zeros(shape.sequences, width), shape)
        else:
            flat = self._buffer[: len(host)]
            upload_to(flat, host)
            frame = self._frames.get(shape) or _frame(flat, self._page_table, shape)
            if shape.is_fixed:
                self._frames[shape] = frame
        frame.step.page_table[: len(rows), :used] = flat[fixed:].view(len(rows), used)
        if any(row.tokens[-1] < 0 for row in rows):
            tokens = frame.tokens
            tokens.copy_(tokens.where(tokens >= 0, self._drawn[(~tokens).clamp(min=0)]))
        supplied = [
            (span.first_row + at, upload(embeddings, self._device))
            for row, span in zip(rows, spans, strict=True)
            if row.request_id in media
            for at, embeddings in media[row.request_id].embeddings_of(row.start, span.rows)
        ]
        return frame._replace(step=frame.step._replace(spans=spans), supplied=supplied)

    def _fill(
        self,
        host: NDArray[np.int32],
        rows: Sequence[Row],
        media: Mapping[Hashable, Media],
        shape: Shape,
        used: int,
    ) -> list[Span]:
        parts = np.split(host, np.cumsum(_sizes(shape)))
        tokens, positions, slots, logit_rows, offsets, starts, state_slots, kept, table = parts
        positions, table = positions.reshape(3, -1), table.reshape(len(rows), used)
        spans, wanted, total = [], list[int](), 0
        for row, pages in zip(rows, table, strict=True):
            count = len(row.tokens)
            spans.append(Span(total, count, row.start, row.state_slot, count - row.drafts))
            total += count
            wanted += range(total - row.logit_count, total)
            pages[: len(row.block_table)] = row.block_table
        n = len(rows)
        offsets[:n], counts, starts[:n], state_slots[:n], kept[:n] = _columns(spans)
        offsets[n:] = total
        tokens[:total] = list(itertools.chain.from_iterable(row.tokens for row in rows))
        logit_rows[: len(wanted)] = wanted

        sequence = np.repeat(np.arange(n), counts)
        positions[:, :total] = indices = np.arange(total) + (starts[:n] - offsets[:n])[sequence]
        page, within = np.divmod(indices, self._page_size)
        slots[:total], slots[total:] = table[sequence, page] * self._page_size + within, PADDING
        for row, (first, count, *_) in zip(rows, spans, strict=True) if media else ():
            if own := media.get(row.request_id):
                positions[:, first : first + count] = own.positions_of(row.start, count)
        return spans


def _columns(spans: list[Span]) -> NDArray[np.int32]:
    return np.array(spans, np.int32).reshape(len(spans), len(Span._fields)).T


def _sizes(shape: Shape) -> list[int]:
    """Rounded up so that each part starts on 16 bytes: Triton compiles anew for other addresses."""
    return [-(-length // 4) * 4 for length in _lengths(shape)]


def _lengths(shape: Shape) -> list[int]:
    rows, sequences = shape.tokens, shape.sequences
    positions = 3 * (-(-rows // 4) * 4)
    return [rows, positions, rows, shape.logit_rows, sequences + 1, *[sequences] * 3]


def _frame(flat: torch.Tensor, page_table: torch.Tensor, shape: Shape) -> Frame:
    firsts = itertools.accumulate(_sizes(shape), initial=0)
    tokens, positions, slots, logit_rows, offsets, starts, state_slots, kept = (
        flat[first : first + length] for first, length in zip(firsts, _lengths(shape), strict=False)
    )
    table = page_table[: shape.sequences]
    step = Step(slots, offsets, starts, table, state_slots, kept, shape.decode, shape.context)
    positions = positions.view(3, -1)[:, : shape.tokens]
    return Frame(tokens, positions, None if shape.decode else logit_rows, step)
