"""Where a model's files are, once they are on this machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoints.gguf_file import Header, read_header
from treadle.weights import Tensor


@dataclass(frozen=True)
class ModelFiles:
    name: str  # for people: a hub id, or the name of the folder or file
    folder: Path
    gguf: tuple[Path, ...] = ()  # the parts in order; empty for a Hugging Face folder
    mmproj: Path | None = None
    # Tensors that stand in for those that the files have under the same names.
    replacements: Mapping[str, Tensor] = field(default_factory=dict)

    @cached_property
    def header(self) -> Header:
        """The first GGUF part's header, parsed once for the tokenizer and the weights alike."""
        return read_header(self.gguf[0])

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The GGUF keys; none for a Hugging Face folder."""
        return self.header.metadata if self.gguf else {}
