"""The program in which llguidance runs, so that no grammar can take the engine's process down.

It indexes a vocabulary, and then forks a worker for each socket that it is sent. A worker serves
one grammar at a time until its socket closes. The kernel ends one that overruns its time, memory or
stack.

It runs as a script, and imports nothing of Treadle, so that it starts and forks quickly.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import weakref
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# llguidance's limits count work, so they are the same on any machine. These are for what they miss:
# CPU times, far above what a grammar within those needs.
COMPILE_SECONDS, STEP_SECONDS = 10.0, 5.0  # a step is one mask
MEMORY = 512 * 2**20  # bytes, beyond the vocabulary
_STACK = 128 * 2**20  # llguidance takes about 10 KiB for each reference in a chain
_LONGEST_FORCED = 1024  # bytes to spell at a step, of which only the first token counts
_LIMITS = LLParserLimits(  # the defaults would refuse 2,000 tools
    max_items_in_row=20_000,
    step_max_items=500_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)


class PickleSocket:
    """One end of a socket that carries pickles. Each is one write, and so wakes its reader once."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._reader = open(end.fileno(), "rb", buffering=2**16, closefd=False)  # noqa: SIM115
        weakref.finalize(self, end.close)

    def send(self, message: object) -> None:
        self._end.sendall(pickle.dumps(message), getattr(socket, "MSG_NOSIGNAL", 0))

    def recv(self) -> Any:
        return pickle.load(self._reader)

    def fileno(self) -> int:
        return self._end.fileno()


class _WorkerTokenizer:
    """A tokenizer as llguidance wants one. End ids vary by request, so its own is an extra id."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1
        self.channel: PickleSocket | None = None
        self._usual_tokens = lru_cache(256)(self._ask)

    def __call__(self, text: bytes) -> Any:
        return self._usual_tokens(text[:_LONGEST_FORCED]) if self.channel else []

    def _ask(self, text: bytes) -> Any:
        """Has the engine's process, which has the tokenizer, encode text that a grammar forces."""
        assert self.channel
        self.channel.send(text.decode(errors="ignore").encode())  # less a character that was cut
        return self.channel.recv()


def main() -> None:
    """Reads the vocabulary from the socket on standard input, and then forks workers on request."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):  # a server drains after these
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=0)
    vocabulary = _WorkerTokenizer(PickleSocket(control.dup()).recv())
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=LLTokenizer.json_slices())
    threading.stack_size(_STACK)
    gc.freeze()  # a collection in a worker would copy the pages that it shares
    control.send(b".")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                vocabulary.channel = PickleSocket(socket.socket(fileno=descriptors[0]))
                thread = threading.Thread(target=_work, args=(vocabulary.channel, tokenizer))
                thread.start()
                thread.join()
            finally:
                os._exit(0)
        os.close(descriptors[0])
        control.send(b".")


def _work(channel: PickleSocket, tokenizer: LLTokenizer) -> None:
    with contextlib.suppress(OSError):  # if the machine runs out of memory, Linux ends this first
        Path("/proc/self/oom_score_adj").write_text("1000")
    base = _peak_memory()
    while True:
        _serve(channel, tokenizer, base)


def _serve(channel: PickleSocket, tokenizer: LLTokenizer, base: int) -> None:
    """Serves one grammar until an empty message. Given a list, it only tells which are valid."""
    grammar, share = channel.recv()
    _limit_memory(base + _STACK + int(share * MEMORY))
    signal.setitimer(signal.ITIMER_PROF, share * COMPILE_SECONDS)
    if isinstance(grammar, list):
        channel.send([not LLMatcher.validate_grammar(each) for each in grammar])
        return
    first = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    next_mask = _next_mask(first)
    _limit_memory(base + _STACK + MEMORY)
    channel.send(([next_mask], 0.0, _peak_memory() - base))  # with CPU seconds, and bytes gained
    matchers: dict[int, LLMatcher] = {}  # by reply
    while message := channel.recv():
        moves, ended = message
        start, next_masks = time.thread_time(), []
        for reply in ended:
            matchers.pop(reply, None)
        for reply, tokens, draft in moves:
            signal.setitimer(signal.ITIMER_PROF, STEP_SECONDS)
            if reply not in matchers:
                matchers[reply] = first.deep_copy()
            matcher = matchers[reply]
            matcher.consume_tokens(tokens)
            if draft:
                matcher = matcher.deep_copy()
                matcher.consume_tokens(draft)
            next_masks.append(_next_mask(matcher))
            if matcher.is_error():  # replies share a lexer, which keeps an error for good
                break
        channel.send((next_masks, time.thread_time() - start, _peak_memory() - base))


def _next_mask(matcher: LLMatcher) -> tuple[bytes, bool, str]:
    return matcher.compute_bitmask(), matcher.is_accepting(), matcher.get_error()[:2000]


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _limit_memory(size: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with contextlib.suppress(ValueError):  # a lower limit stands
        resource.setrlimit(resource.RLIMIT_DATA, (size, hard))


if __name__ == "__main__":
    main()
