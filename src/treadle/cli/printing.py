"""Shows a reply as it arrives."""

import sys

import treadle


class ReplyPrinter:
    """The answer goes to standard output, and reasoning to standard error."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def show(self, delta: treadle.Delta) -> None:
        if delta.reasoning:
            self._is_reasoning = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if self._is_reasoning and (delta.text or delta.result):
            self._is_reasoning = False
            print("\n", file=sys.stderr, flush=True)
        print(delta.text, end="", flush=True)
