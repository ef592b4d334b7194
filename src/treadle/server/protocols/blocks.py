"""A reply as a series of blocks of reasoning, text and calls, for protocols that frame each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import treadle
from treadle.server.json_text import to_json_in_pieces
from treadle.server.writer import Writer

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def blocks_of(out: treadle.Generation) -> Iterator[Block]:
    if out.reasoning:
        yield Block("reasoning", pieces=[out.reasoning])
    if out.text:
        yield Block("text", pieces=[out.text])
    for call in out.tool_calls:
        yield Block("call", call["id"], call["function"]["name"], [call["function"]["arguments"]])


class BlockWriter(Writer):
    """For one sample. The last of `blocks` is the open one."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def opened(self, block: Block) -> str:
        raise NotImplementedError

    def extended(self, block: Block, piece: str) -> str:
        raise NotImplementedError

    def closed(self, block: Block, is_cut_short: bool) -> str:
        raise NotImplementedError

    def write(self, index: int, delta: treadle.Delta) -> str:
        events = self._add("reasoning", delta.reasoning) + self._add("text", delta.text)
        for call in delta.tool_calls:
            if call.id:
                events += self._open(Block("call", call.id, call.name or ""))
            events += self._add("call", call.arguments)
        if delta.result and self.blocks:
            events += self.closed(self.blocks[-1], delta.result.finish_reason == "length")
        return events

    def _add(self, kind: Kind, piece: str) -> str:
        if not piece:
            return ""
        events = "" if self.blocks and self.blocks[-1].kind == kind else self._open(Block(kind))
        self.blocks[-1].pieces.append(piece)
        return events + self.extended(self.blocks[-1], piece)

    def _open(self, block: Block) -> str:
        events = self.closed(self.blocks[-1], False) if self.blocks else ""
        self.blocks.append(block)
        return events + self.opened(block)


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json_in_pieces({'type': kind, **fields})}\n\n"
