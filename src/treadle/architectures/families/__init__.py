"""One module for each family, named for its `model_type`. Adding the module is all it takes.

A module is imported only when a search reaches it, and the likeliest names are tried first.
"""

import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from os.path import commonprefix

from treadle.architectures.family import EXTRA_KEY, Family
from treadle.checkpoints.contents import FolderContents, GgufContents
from treadle.errors import ModelError

REGISTERED: dict[str, Family] = {}  # by `register_architecture`. These shadow the modules


def all_families(likely: str = "") -> Iterator[Family]:
    """The built-in families, beginning with those whose names are most like `likely`."""
    wanted = likely.replace("_", "")

    def distance(module: str) -> tuple[int, int, str]:
        shared = commonprefix([module.replace("_", ""), wanted])  # noqa: RUF071 (no paths)
        return -len(shared), len(module), module

    for module in sorted((found.name for found in pkgutil.iter_modules(__path__)), key=distance):
        yield import_module(f"{__name__}.{module}").FAMILY


def built_in(model_type: str) -> Family | None:
    return next((f for f in all_families(model_type) if model_type in (f.name, *f.aliases)), None)


def find(contents: FolderContents | GgufContents, expected: str | None = None) -> Family:
    """The family of a model's files. It is an error if that is not the `expected` one."""
    if isinstance(contents, GgufContents):
        family = _of_gguf(contents, expected)
    elif contents.model_type is None:
        family = _shadowed(next(family.meta for family in all_families() if family.meta))
    elif contents.model_type in REGISTERED:
        family = REGISTERED[contents.model_type]
    elif found := built_in(contents.model_type):
        family = REGISTERED.get(found.name, found)  # the files may have one of its aliases
    else:
        raise unsupported(contents.model_type)
    names = None, family.name, *family.aliases
    if not family.registration and (variant := family.variant(contents.settings)):
        family = built_in(variant) or family
    if expected not in (*names, family.name):
        raise ModelError(
            f"the model's architecture is {family.name!r}, but {expected!r} was expected"
        )
    return family


def unsupported(found: str, known: Iterable[str] | None = None) -> ModelError:
    """The error for an unknown architecture. `known` are by default all values of `model_type`."""
    known = known or (name for f in all_families() for name in (f.name, *f.aliases))
    supported = ", ".join(sorted(name for name in {*known, *REGISTERED} if name.islower()))
    return ModelError(
        f"architecture {found!r:.80} is not supported (supported: {supported}). "
        "treadle.register_architecture adds one: see docs/extending.md"
    )


def _of_gguf(contents: GgufContents, expected: str | None) -> Family:
    architecture, settings = contents.architecture, contents.settings
    if EXTRA_KEY in settings:  # its names and its order of rows may be the registration's own
        if architecture not in REGISTERED:
            raise ModelError(
                f"{settings.origin} was converted under register_architecture({architecture!r:.80}"
                "), and needs it: register that first, or convert the model again without it"
            )
        return REGISTERED[architecture]
    if contents.model_type:
        if (stated := built_in(contents.model_type)) is None:
            raise unsupported(contents.model_type)
        if architecture in stated.gguf_names:
            return _shadowed(stated)
    # Others' files do not tell Mistral from Llama, so the caller's word counts.
    named = built_in(expected) if isinstance(expected, str) else None
    for candidates in ([named] if named else [], all_families(architecture)):
        for family in candidates:
            if architecture in family.gguf_names and family.claims(settings):
                return _shadowed(family)
    if architecture in REGISTERED:
        return REGISTERED[architecture]
    raise unsupported(architecture, [name for f in all_families() for name in f.gguf_names])


def _shadowed(family: Family) -> Family:
    """A built-in family, for files in its own spelling, with any registered forward function.

    Such files lack a registration's own tensors and settings, so one that has any cannot run them.
    """
    shadow = REGISTERED.get(family.name)
    if shadow is None or (own := shadow.registration) is None or own.tensors or own.settings:
        return family
    return replace(family, forward=shadow.forward, for_llama_cpp=None)
