"""Where a model's files are, once they are on this machine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoints import layout
from treadle.checkpoints.gguf_file import GgufHeader, read_header
from treadle.checkpoints.held import Snapshot
from treadle.checkpoints.manifest import Manifest
from treadle.checkpoints.ollama_gguf import usual_keys
from treadle.checkpoints.sentence_modules import module_paths
from treadle.errors import ModelError
from treadle.weights import Tensor

# A folder's other JSON files are no part of the model: a trainer's state, say, or results.
_SETTINGS = re.compile(r"config|params|token|vocab|template|index|modules")


@dataclass(frozen=True)
class ModelFiles:
    """A Hugging Face folder, or the parts of a GGUF model."""

    name: str  # for people: a hub id, or the name of the folder or file
    folder: Path
    gguf: tuple[Path, ...] = ()  # the parts in order; empty for a Hugging Face folder
    mmproj: Path | None = None
    # Tensors that stand in for those that the files have under the same names.
    replacements: Mapping[str, Tensor] = field(default_factory=dict)
    is_temporary: bool = False  # the file has no name, and lasts only as the mapping in `header`
    # A prediction layer beside a GGUF model. It changes no reply, so `paths` leaves it out.
    mtp: Path | None = None
    manifest: Manifest | None = None  # of a model in Ollama's store
    # Another program downloaded it from the hub, and never asked for a `modules.json`.
    may_lack_modules: bool = False

    @cached_property
    def header(self) -> GgufHeader:
        """The first GGUF part's header, parsed once for the tokenizer and the weights alike."""
        return read_header(self.gguf[0])

    @cached_property
    def snapshot(self) -> Snapshot:
        """The files, held open as they are when this is first used."""
        # Through a copy, since a cycle would keep the files open after their model has gone.
        return Snapshot(self.name, replace(self)._own_paths)

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        """The GGUF keys, in llama.cpp's spelling; none for a Hugging Face folder."""
        if not self.gguf:
            return {}
        shapes = {each.name: each.shape for each in self.header.descriptors}
        return usual_keys(self.header.metadata, shapes)

    def weight_paths(self) -> list[Path]:
        """The files that hold the language model's weights."""
        if self.gguf:
            return list(self.gguf)
        names = layout.weight_files(self.folder, layout.list_folder(self.folder))
        return [self.folder / name for name in names]

    def paths(self) -> list[Path]:
        """Every file that may hold a part of the model: its weights, settings and tokenizer."""
        if self.gguf:
            more = (self.manifest.path, self.manifest.adapter) if self.manifest else ()
            return [*self.gguf, *filter(None, (self.mmproj, *more))]
        listing = layout.list_folder(self.folder)
        names = sorted(name for name in listing if name.endswith((".json", ".jinja", ".model")))
        templates = sorted(self.folder.glob("additional_chat_templates/*.jinja"))
        others = templates + module_paths(self.folder, listing)
        return self.weight_paths() + [self.folder / name for name in names] + others

    def identity(self) -> list[tuple[str, int, int, int]]:
        """Each file's name, size and times. Hashing the weights would outlast loading them."""
        try:
            stats = [(path.name, path.stat()) for path in self.paths()]
        except OSError as cause:
            raise ModelError(f"cannot read {cause.filename}: {cause.strerror}") from cause
        return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]

    def _own_paths(self) -> list[Path]:
        return [p for p in self.paths() if p.suffix != ".json" or _SETTINGS.search(p.name)]
