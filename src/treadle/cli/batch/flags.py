"""The flags that put a job on a cluster."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import treadle
from treadle.cli.declaring import Flag, FlagGroup

_flag = partial(Flag, section="Cluster")


@dataclass(frozen=True)
class ClusterFlags(FlagGroup):
    ray: Annotated[
        str | None,
        _flag("Run on Ray: HOST:PORT, or local.", metavar="ADDRESS", variable=True),
    ] = None
    workers: Annotated[
        int | None, _flag("Copies of the model. By default, one a node or a GPU.", least=1)
    ] = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.ray is None:
            raise treadle.InputError("--workers needs --ray, such as --ray local")
