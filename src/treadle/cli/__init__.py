"""The `treadle` command. Results go to standard output, and everything else to standard error."""

import os
import signal
import sys
from typing import NoReturn

INTERRUPTED = 130  # the status that shells give for Ctrl-C


def main() -> NoReturn:
    """The entry point. It imports the rest only once Ctrl-C is taken care of."""
    # An import that Ctrl-C interrupts ends in a traceback, and not always a KeyboardInterrupt's.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    from treadle.cli.dispatch import dispatch

    signal.signal(signal.SIGINT, handler)
    sys.exit(dispatch(sys.argv[1:]))
