"""One module for each vision tower. `transformer` and `siglip` hold what several of them share."""

from contextlib import suppress
from pathlib import Path

from treadle.architectures import families
from treadle.architectures.family import Family
from treadle.architectures.vision import VisionTower, tower_of_mmproj
from treadle.errors import ModelError


def all_towers() -> list[type[VisionTower]]:
    """The towers of the registered and the built-in families."""
    known = *families.REGISTERED.values(), *families.all_families()
    return [family.vision for family in known if family.vision]


def tower_for(family: Family, mmproj: Path | None) -> type[VisionTower] | None:
    """A family's own tower, or else that of an mmproj file which is made for its kind of model.

    llama.cpp files SmolVLM's language model as a plain Llama, and Gemma 4 12B's as any other
    Gemma 4's, so only the mmproj file tells.
    """
    if mmproj is None:
        return family.vision
    if family.vision:  # the usual case, which imports no other family
        with suppress(ModelError):
            return tower_of_mmproj(mmproj, [family.vision])
    with suppress(ModelError):  # another model's file
        return tower_of_mmproj(mmproj, [t for t in all_towers() if family.gguf in t.plugs_into])
    return family.vision
