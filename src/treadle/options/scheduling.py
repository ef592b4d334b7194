"""The options that `load` and a bare `Scheduler` have in common."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from treadle.options import Option

SECTION = "Scheduling and reuse"
_option = partial(Option, section=SECTION, env=True)
_size = partial(_option, low=1, high=2**16)


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)  # only a base class
class SchedulingOptions:
    """The limits and policies of the scheduler, as docs/scheduling.md describes them."""

    page_size: Annotated[int, _size("Tokens in a KV page.", section="Memory")] = 16
    max_batch_tokens: Annotated[int, _size("Tokens in a step.")] = 512
    max_active: Annotated[int, _size("Requests that run at once.")] = 256
    max_in_flight: Annotated[int, Option("Batches scheduled at once.", low=1, flags=())] = 1
    batching: Annotated[
        str, _option("Whether a request may join others mid-run.", choices=("continuous", "static"))
    ] = "continuous"
    admission: Annotated[
        str, _option("What to do about pages running out.", choices=("preempt", "reserve"))
    ] = "preempt"
    admission_margin: Annotated[
        int | None,
        _option("Pages that admission leaves free. By default, one for each request.", low=0),
    ] = None
    policy: Annotated[
        str,
        _option(
            "The order in which requests get their turn.", choices=("fair", "fifo", "prefill_first")
        ),
    ] = "fair"
    prefix_cache: Annotated[bool, _option("Reuse computed prefixes.")] = True
