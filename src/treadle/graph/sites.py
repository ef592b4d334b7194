"""The places in a trace at which an adapter can act."""

from collections import Counter
from typing import NamedTuple

from treadle.graph.ops import Embed, Linear, Trace
from treadle.weights import Tensor


class Site(NamedTuple):
    """One use of a matrix. It is the same in every trace of a model: mapped, split or updated."""

    stored_name: str
    part: int  # among the matrices that were cut from that stored tensor
    is_lookup: bool  # a tied embedding has two sites: its lookup, and the head's product


def find_sites(trace: Trace) -> dict[tuple[Tensor, bool], Site]:
    """The site of each matrix of a plain product (False) and each table of tokens (True)."""
    sites: dict[tuple[Tensor, bool], Site] = {}
    parts = Counter[tuple[str, bool]]()
    for op in trace.ops:
        is_lookup = isinstance(op, Embed) and not op.by_position
        for matrix in op.matrices() if is_lookup or isinstance(op, Linear) else ():
            if (matrix, is_lookup) not in sites:
                sites[matrix, is_lookup] = Site(
                    matrix.name, parts[matrix.name, is_lookup], is_lookup
                )
                parts[matrix.name, is_lookup] += 1
    return sites
