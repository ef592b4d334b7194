"""The native back end for `mmap`, which gives out nothing that it computed from changed files."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.backends import Media
from treadle.backends.cpu import CpuBackend
from treadle.checkpoints.held import HeldFile
from treadle.engine.loading.digests import digest_of, hash_aside
from treadle.errors import ModelError
from treadle.graph import Trace
from treadle.scheduling import Batch, Limits


class MappedBackend(CpuBackend):
    """A step that raises publishes no token and no page, so the check belongs inside it."""

    def __init__(
        self, files: Sequence[HeldFile], trace: Trace, limits: Limits, **options: Any
    ) -> None:
        super().__init__(trace, limits, mmap=True, **options)
        self._files = files
        size = sum(file.stamp.size for file in files)
        hash_aside(partial(_learn_digests, files, weakref.ref(self)), size)

    def forward(
        self, batch: Batch, media: Mapping[Hashable, Media], abandon: Callable[[], bool]
    ) -> bool:
        while True:
            before = self._checked_rewrites()
            is_done = super().forward(batch, media, abandon)
            if self._checked_rewrites() == before:
                return is_done
            # The bytes are right again, but may not have been throughout the step.
            if self.caches.states:  # which the step has moved on, so it cannot run twice
                raise ModelError("the model's files were touched during a step: try again")

    def _checked_rewrites(self) -> int:
        for file in self._files:
            file.check()
        return sum(file.rewrites for file in self._files)


def _learn_digests(files: Sequence[HeldFile], backend: weakref.ref[MappedBackend]) -> None:
    """With them, a check can tell a touch from a write."""
    for file in files:
        with suppress(ModelError):  # the next step reports it
            digest_of(file, stop=lambda: backend() is None)
