"""A vision tower's settings and mapped weights, opened together so that they are one model's."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from treadle.checkpoints.held import Snapshot, hold
from treadle.checkpoints.vision import read_vision_config, read_vision_tensors, tower_paths
from treadle.engine.loading.digests import hash_aside
from treadle.errors import ModelError


class Tower:
    def __init__(self, path: Path) -> None:
        self.path = path
        with Snapshot(path.name, partial(tower_paths, path)).reading():
            self.config = read_vision_config(path)
            self.tensors = read_vision_tensors(path, self.config)
            self.files = [hold(file) for file in tower_paths(path)]
        self._digest: bytes | None = None

    def remember(self) -> None:
        """For a tower that is read later, so that only a change to its own bytes can stop it."""
        hash_aside(self._learn_digest, sum(tensor.nbytes for tensor in self.tensors.values()))

    def check(self) -> None:
        """Raises unless the tensors have the bytes that they were opened with."""
        try:
            for file in self.files:
                file.check()
        except ModelError:
            if self._digest is None or self._hash() != self._digest:
                raise

    def _learn_digest(self) -> None:
        with suppress(ModelError):  # the first image reports it
            digest = self._hash()
            self.check()
            self._digest = digest

    def _hash(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in self.tensors.values():
            digest.update(tensor.read().data)
            tensor.release()
        return digest.digest()
