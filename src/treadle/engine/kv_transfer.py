"""Carries out the copies and swaps that a batch begins with."""

from collections.abc import Hashable, Mapping

from treadle.backends import CopyingStorage, Storage
from treadle.engine.request import Request
from treadle.engine.saving.stored import Segment, Stored
from treadle.scheduling import Batch, CopyPage, CopyState, SwapIn, SwapOut


def apply_moves(batch: Batch, storage: Storage, requests: Mapping[Hashable, Request]) -> None:
    for move in batch.moves:
        match move:
            case CopyPage(source, target, tokens) if isinstance(storage, CopyingStorage):
                storage.copy_page(source, target, tokens)
            case CopyPage(source, target, tokens):
                storage.write_tokens([target], 0, tokens, storage.read_tokens([source], 0, tokens))
            case CopyState(source, target):
                storage.copy_state(source, target)
            case SwapOut(request_id, pages, start, end, slot):
                segment = Segment(start, end, storage.read_tokens(pages, start, end))
                requests[request_id].stored = Stored(end, [segment], storage.read_state(slot))
            case SwapIn(request_id, pages, _, _, slot):
                stored, requests[request_id].stored = requests[request_id].stored, None
                assert stored
                stored.write(storage, pages, slot)
