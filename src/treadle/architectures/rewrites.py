"""Records how a conversion changed a model's matrices, so that an adapter can be changed alike.

A file needs no record to run. These are the changes that its other keys do not show.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from treadle.architectures.family import Family
from treadle.architectures.loading import Checkpoint, open_checkpoint
from treadle.checkpoints.contents import FAMILY_KEY
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.settings import Settings
from treadle.weights import Tensor

_KEY = "treadle.rewrites"


class Rewrites(NamedTuple):
    """What lies between the model that was trained and a file of it."""

    scales: Mapping[str, float] = {}  # what each matrix was multiplied by, by our names
    # Whether latent attention's rotating features were made neighbours. None if nothing says.
    paired: bool | None = False
    untied: bool = False  # the head is a copy of the embedding


def read_rewrites(files: ModelFiles, family: Family) -> Rewrites:
    """Folders have none, and nor do the files of llama.cpp's converter."""
    if not files.gguf or FAMILY_KEY not in files.metadata:
        return Rewrites()
    if _KEY not in files.metadata:  # early files had their pairs moved, and no record of it
        may_have_halves = False in family.config.fixed.hf.get("rope_interleave", ())
        return Rewrites(paired=None if may_have_halves else False)
    origin = str(files.gguf[0])
    record = Settings(Settings(files.metadata, origin).json(_KEY), f"{_KEY} of {origin}")
    scales = record.section("scales")
    return Rewrites(
        {name: scales.number(name) for name in scales.values},
        record.flag("paired") if "paired" in record else None,
        record.flag("untied", False),
    )


def rewrite_keys(files: ModelFiles, written: Checkpoint) -> dict[str, str]:
    """The record for a conversion of these files. It includes any that they have themselves."""
    if not (written.family.for_llama_cpp or written.config.latent):
        return {}
    source = open_checkpoint(files)
    scales, paired, untied = read_rewrites(files, source.family)
    scales = dict(scales)
    if source.config.latent and not source.config.rope.interleaved:
        paired = True
    if rewrite := source.family.for_llama_cpp:
        # Run on matrices of a single 1, a rewrite shows what it multiplies each by.
        matrices = [name for name, tensor in source.tensors.items() if len(tensor.shape) == 2]
        one = Tensor.of(np.ones((1, 1), np.float32), "one")
        _, probed = rewrite(source.config, {**source.tensors, **dict.fromkeys(matrices, one)})
        for name in matrices:
            if (scale := probed.get(name, one).floats().item()) != 1:
                scales[name] = scale * scales.get(name, 1)
        untied |= "head" in probed and source.config.tied_head
    found = Rewrites(scales, paired, untied)
    is_needed = found != Rewrites() or source.config.latent
    return {_KEY: json.dumps(found._asdict())} if is_needed else {}
