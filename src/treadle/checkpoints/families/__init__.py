"""One module for each family, imported when a file calls for it. See `checkpoints.family`."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

from treadle.checkpoints.family import Family
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.system.textfiles import read_json

FAMILY_KEY = "treadle.family"  # in the GGUF files that we write

_MODULES = {  # by `model_type`
    **{name: name for name in ("llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "gpt2")},
    **{name: name for name in ("gpt_neox", "mixtral", "qwen3_moe")},
    **dict.fromkeys(("falcon", "RefinedWeb", "RefinedWebModel"), "falcon"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen3_5"),
}
_GGUF_MODULES = {  # by `general.architecture`
    "llama": ("llama", "mixtral"),
    "qwen2": ("qwen2",),
    "qwen3": ("qwen3",),
    "phi2": ("phi",),
    "phi3": ("phi3",),
    "falcon": ("falcon",),
    "gptneox": ("gpt_neox",),
    "gpt2": ("gpt2",),
    "qwen3moe": ("qwen3_moe",),
    "deepseek2": ("deepseek",),
    "qwen35": ("qwen3_5",),
    "qwen35moe": ("qwen3_5",),
}
_REGISTERED: dict[str, Family] = {}


def register(family: Family) -> None:
    _REGISTERED[family.name] = family


def revision(files: ModelFiles) -> str:
    """Of the registered family that these files belong to, if any."""
    name, config = files.metadata.get("general.architecture"), files.folder / "config.json"
    if _REGISTERED and not files.gguf and config.is_file():
        name = read_json(config, error=ModelError).get("model_type")
    return next((family.revision for family in _REGISTERED.values() if family.name == name), "")


def is_built_in(name: str) -> bool:
    return name in _MODULES or name in _GGUF_MODULES


def find_family(model_type: str, expected: str | None = None) -> Family:
    """By Hugging Face's name, or by `config.architecture`."""
    family = _REGISTERED.get(model_type)
    if family is None:
        if model_type not in _MODULES:
            raise _unsupported(model_type, _MODULES)
        family = next(f for f in _load(_MODULES[model_type]) if model_type in (f.name, *f.aliases))
    return _as_expected(family, expected)


def find_gguf_family(general: Settings, expected: str | None = None) -> Family:
    """The family of the GGUF file with these keys."""
    found = general.text("general.architecture")
    if FAMILY_KEY in general or found in _REGISTERED:
        family = find_family(general.text(FAMILY_KEY, found))
        if family.gguf_architecture == found:
            return _as_expected(family, expected)
    settings = replace(general, prefix=f"{found}.")
    modules = _GGUF_MODULES.get(found, ())
    if isinstance(expected, str) and expected in _MODULES:
        modules = (_MODULES[expected], *modules)  # others' files do not tell Mistral from Llama
    for module in modules:
        for family in _load(module):
            if family.gguf_architecture == found and family.claims(settings):
                return _as_expected(family, expected)
    raise _unsupported(found, _GGUF_MODULES)


def _load(module: str) -> tuple[Family, ...]:
    families: tuple[Family, ...] = import_module(f"{__name__}.{module}").FAMILIES
    return families


def _as_expected(family: Family, expected: str | None) -> Family:
    if expected not in (None, family.name, *family.aliases):
        raise ModelError(
            f"the model's architecture is {family.name!r}, but {expected!r} was expected"
        )
    return family


def _unsupported(found: str, known: Iterable[str]) -> ModelError:
    supported = ", ".join(sorted(name for name in {*known, *_REGISTERED} if name.islower()))
    return ModelError(f"architecture {found!r:.80} is not supported (supported: {supported})")
