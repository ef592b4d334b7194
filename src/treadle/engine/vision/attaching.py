"""Puts images into prompts: their tokens, their rotary positions, and the work to encode them."""

import hashlib
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints import ModelFiles
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.vision import find_tower, read_vision_config, tower_paths
from treadle.config import ModelConfig
from treadle.engine.loading.setup import Setup
from treadle.engine.requests.request import Illustrated, PromptImage
from treadle.engine.vision.encoder import (
    MakeFunction,
    Slices,
    VisionEncoder,
    checked_mmproj,
    no_tower,
)
from treadle.errors import InputError, ModelError
from treadle.images.processor import checked_token_limit
from treadle.text import Tokenizer
from treadle.textfiles import read_json

_IMAGE_TOKEN, _VIDEO_TOKEN = "<|image_pad|>", "<|video_pad|>"


def open_vision(
    files: ModelFiles,
    config: ModelConfig,
    tokenizer: Tokenizer,
    make_function: MakeFunction,
    setup: Setup,
) -> "Vision | None":
    """None for a family that takes no images. The tower is not read until one comes."""
    mmproj, limit = setup.mmproj, checked_token_limit(setup.max_image_tokens)
    if config.hybrid is None:
        if mmproj is not None:
            raise InputError(f"mmproj was given, but a {config.architecture} model takes no images")
        return None
    if mmproj is None:
        return Vision(files, find_tower(files), config, tokenizer, make_function, limit)
    tower = checked_mmproj(mmproj)
    _check_fit(tower, config)
    return Vision(files, tower, config, tokenizer, make_function, limit)


class Vision:
    """Any thread may attach images, and the first loads the tower. One is encoded at a time."""

    def __init__(
        self,
        files: ModelFiles,
        tower: Path | None,
        config: ModelConfig,
        tokenizer: Tokenizer,
        make_function: MakeFunction,
        max_image_tokens: int,
    ) -> None:
        self._name, self._tower, self._config = files.name, tower, config
        self._make_function, self._max_image_tokens = make_function, max_image_tokens
        self._encoder: VisionEncoder | None = None
        self._lock = threading.Lock()
        # Without a tower these are ordinary tokens, as they are in Transformers' text model.
        ids: list[int | None] = _placeholders(files, tokenizer) if tower else [None, None]
        self._image_id, self._video_id = ids

    def identity(self) -> str:
        """Changes whenever the tower's files do."""
        try:
            paths = tower_paths(self._tower) if self._tower else []
            stats = {str(path.resolve()): path.stat() for path in paths}
        except OSError as cause:
            raise ModelError(f"cannot read {cause.filename}: {cause.strerror}") from cause
        return ascii([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()])

    def attach(
        self, token_ids: list[int], images: Sequence[object], *, bounded: bool = True
    ) -> Illustrated | None:
        """Decodes the images, and makes room for them in the prompt. None for plain text.

        Unless `bounded`, the prompt may outgrow the context: for counting its tokens.
        """
        if self._video_id is not None and self._video_id in token_ids:
            raise InputError(
                f"the prompt has a video token at index {token_ids.index(self._video_id)}, "
                "and videos are not supported"
            )
        if not images and (self._image_id is None or self._image_id not in token_ids):
            return None
        if self._tower is None:
            raise no_tower(self._name)
        if self._image_id is None:
            raise ModelError(f"{self._name} has no token {_IMAGE_TOKEN} to stand for an image")
        places = [index for index, token in enumerate(token_ids) if token == self._image_id]
        if len(places) != len(images):
            raise InputError(
                f"the prompt needs one {_IMAGE_TOKEN} placeholder for each image, "
                f"but has {len(places)} for {len(images)}"
            )
        return self._expand(token_ids, places, images, self._open(self._tower), bounded)

    def _open(self, tower: Path) -> VisionEncoder:
        with self._lock:
            if self._encoder is None:
                _check_fit(tower, self._config)
                self._encoder = VisionEncoder(tower, self._make_function, self._max_image_tokens)
            return self._encoder

    def _expand(
        self,
        token_ids: list[int],
        places: list[int],
        images: Sequence[object],
        encoder: VisionEncoder,
        bounded: bool,
    ) -> Illustrated:
        patching = encoder._config.patching
        ids: list[int] = []
        positions, placed = [], []
        done = position = 0
        for number, (place, image) in enumerate(zip(places, images, strict=True), start=1):
            ids += token_ids[done:place]
            positions.append(_text_positions(position, place - done))
            position, done = position + place - done, place + 1

            pixels = encoder.processor._scale(image, f"image {number}")
            side = patching.patch_size * patching.merge_size
            rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
            # These decide the patches and the grid, in an eighth of their bytes.
            digest = hashlib.sha256(ascii((patching, rows, columns)).encode())
            digest.update(pixels.data)
            encode = partial(_encode, encoder, pixels)
            placed.append(PromptImage(len(ids), rows * columns, digest.digest(), encode))
            ids += [token_ids[place]] * (rows * columns)
            positions.append(position + np.indices((1, rows, columns)).reshape(3, -1))
            position += max(rows, columns)
            if bounded and len(ids) > self._config.context:  # before the rest are decoded
                raise InputError(
                    f"the prompt has {len(ids)} tokens by the end of image {number}, but the "
                    f"context is {self._config.context}: max_image_tokens makes images smaller"
                )
        ids += token_ids[done:]
        positions.append(_text_positions(position, len(token_ids) - done))
        return Illustrated(ids, np.hstack(positions).astype(np.int32), placed)


def _encode(encoder: VisionEncoder, pixels: NDArray[np.uint8]) -> Slices:
    patches, (_, rows, columns) = encoder.processor._cut(pixels)
    yield None
    yield from encoder._slices(patches, rows, columns)


def _text_positions(first: int, count: int) -> NDArray[np.intp]:
    return np.tile(np.arange(first, first + count), (3, 1))


def _placeholders(files: ModelFiles, tokenizer: Tokenizer) -> list[int | None]:
    """The ids that stand for an image and for a video: the config's, or else the vocabulary's."""
    path = files.folder / "config.json"
    is_declared = not files.gguf and path.is_file()
    settings = Settings(read_json(path, error=ModelError) if is_declared else {}, str(path))
    return [
        settings.integer(key, least=0) if key in settings else tokenizer.token_to_id(token)
        for key, token in (("image_token_id", _IMAGE_TOKEN), ("video_token_id", _VIDEO_TOKEN))
    ]


def _check_fit(tower: Path, config: ModelConfig) -> None:
    size = read_vision_config(tower).output_size
    if size != config.hidden_size:
        raise ModelError(
            f"the vision tower in {tower} is another model's: it gives {size} features "
            f"for a token, and this model takes {config.hidden_size}"
        )
