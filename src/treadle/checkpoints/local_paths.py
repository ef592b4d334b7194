"""The files of the model that a folder holds, or that a file is a part of."""

from pathlib import Path

from treadle.checkpoints import layout
from treadle.checkpoints.files import ModelFiles
from treadle.errors import ModelError

FOLDER_FILE_SUFFIXES = (".safetensors", ".pth", ".json", ".model")


def locate_folder(folder: Path, tag: str | None, weights: bool) -> ModelFiles:
    """`tag` chooses among GGUF models. Without `weights`, only a tokenizer has to be there."""
    names = layout.list_folder(folder)
    if tag is None:
        if layout.weight_entries(names):
            return ModelFiles(folder.name, folder)
        models = layout.gguf_models(names)
        if not weights and len(models) != 1 and layout.has_vocabulary(names):
            return ModelFiles(folder.name, folder)
        if not weights and not models:
            raise ModelError(f"{folder} has no tokenizer.json, tokenizer.model or GGUF file")
    return _locate_gguf(folder / layout.choose_gguf(names, tag, str(folder)), weights)


def locate_file(path: Path, weights: bool) -> ModelFiles:
    """One of a Hugging Face folder's own files stands for the folder. Any other must be GGUF."""
    folder = path.parent
    if path.suffix not in (".bin", *FOLDER_FILE_SUFFIXES):
        return _locate_gguf(path, weights)
    names = layout.list_folder(folder)
    if not weights and path.name in layout.VOCABULARY_FILES:
        return ModelFiles(folder.name, folder)
    entries = layout.weight_entries(names)
    if entries and path.name in (
        *layout.CONFIG_FILES,
        *entries,
        *layout.weight_files(folder, names),
    ):
        return ModelFiles(folder.name, folder)
    if path.suffix == ".bin" and not path.name.startswith("pytorch_model"):
        return _locate_gguf(path, weights)
    raise ModelError(
        f"{path} is not a whole model: give a GGUF file, or a folder with a config.json and weights"
    )


def _locate_gguf(path: Path, weights: bool) -> ModelFiles:
    folder = path.parent
    parts = tuple(folder / name for name in layout.gguf_parts(path.name))
    for number, part in enumerate(parts if weights else parts[:1], start=1):
        if not part.is_file():
            raise ModelError(f"part {number} of {len(parts)} is missing: there is no {part}")
    names = layout.list_folder(folder)
    mmproj, mtp = (
        folder / name if (name := choose(names, path.name)) else None
        for choose in (layout.choose_mmproj, layout.choose_mtp)
    )
    return ModelFiles(layout.gguf_stem(path.name), folder, parts, mmproj, mtp=mtp)
