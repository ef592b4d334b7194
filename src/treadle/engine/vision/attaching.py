"""Puts images into prompts: their tokens, their rotary positions, and the work to encode them."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints import ModelFiles
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.vision import find_tower, read_vision_config
from treadle.config import ModelConfig
from treadle.config.vision import VisionConfig
from treadle.engine.vision.encoder import (
    MakeFunction,
    Slices,
    VisionEncoder,
    checked_mmproj,
    no_tower,
)
from treadle.engine.vision.tower import Tower
from treadle.errors import InputError, ModelError, TreadleError
from treadle.images.processor import checked_token_limit
from treadle.images.prompt import MultimodalPrompt, PromptImage, SharedImage
from treadle.options.loading import LoadOptions
from treadle.system.textfiles import read_json
from treadle.text import Tokenizer

_IMAGE_TOKEN, _VIDEO_TOKEN = "<|image_pad|>", "<|video_pad|>"


def open_vision(
    files: ModelFiles,
    config: ModelConfig,
    tokenizer: Tokenizer,
    make_function: MakeFunction,
    setup: LoadOptions,
) -> "Vision | None":
    """None for a family that takes no images. The tower's weights are read when one comes."""
    mmproj, limit = setup.mmproj, checked_token_limit(setup.max_image_tokens)
    if config.hybrid is None:
        if mmproj is not None:
            raise InputError(f"mmproj was given, but a {config.architecture} model takes no images")
        return None
    if mmproj is None:
        return Vision(files, find_tower(files), config, tokenizer, make_function, limit)
    tower = checked_mmproj(mmproj)
    _check_fit(tower, read_vision_config(tower), config)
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
        self._name, self._config = files.name, config
        self._tower: Tower | str | None = None  # or what is wrong with it, which text can ignore
        if tower:
            try:
                self._tower = Tower(tower)
                self._tower.remember()
            except ModelError as error:
                self._tower = str(error)
        self._files = self._tower.files if isinstance(self._tower, Tower) else []
        self._make_function, self._max_image_tokens = make_function, max_image_tokens
        self._encoder: VisionEncoder | None = None
        self._lock = threading.Lock()
        # Without a tower these are ordinary tokens, as they are in Transformers' text model.
        ids: list[int | None] = _placeholders(files, tokenizer) if tower else [None, None]
        self._image_id, self._video_id = ids

    def identity(self) -> str:
        """Changes whenever the tower's files do."""
        return ascii([(str(file.path), file.stamp) for file in self._files])

    def digests(self) -> list[str]:
        from treadle.engine.loading.digests import digest_of

        return [digest_of(file) for file in self._files]

    def warmup(self) -> None:
        """Reads the tower now. Whatever is wrong with it is told to a request with an image."""
        with suppress(TreadleError):
            self._open()

    def attach(
        self, token_ids: list[int], images: Sequence[object], *, bounded: bool = True
    ) -> MultimodalPrompt | None:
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
        return self._expand(token_ids, places, images, self._open(), bounded)

    def _open(self) -> VisionEncoder:
        if not isinstance(tower := self._tower, Tower):
            raise ModelError(tower) if tower else no_tower(self._name)
        with self._lock:
            if self._encoder is None:
                _check_fit(tower.path, tower.config, self._config)
                self._encoder = VisionEncoder(tower, self._make_function, self._max_image_tokens)
            return self._encoder

    def _expand(
        self,
        token_ids: list[int],
        places: list[int],
        images: Sequence[object],
        encoder: VisionEncoder,
        bounded: bool,
    ) -> MultimodalPrompt:
        patching = encoder._config.patching
        ids: list[int] = []
        positions, placed = [], []
        done = position = 0
        for number, (place, image) in enumerate(zip(places, images, strict=True), start=1):
            ids += token_ids[done:place]
            positions.append(_text_positions(position, place - done))
            position, done = position + place - done, place + 1

            shared = image if isinstance(image, SharedImage) else SharedImage(image)
            if (pixels := shared.pixels) is None:
                pixels = shared.pixels = encoder.processor._scale(shared.source, f"image {number}")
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
        return MultimodalPrompt(ids, np.hstack(positions).astype(np.int32), placed)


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


def _check_fit(tower: Path, own: VisionConfig, config: ModelConfig) -> None:
    size = own.output_size
    if size != config.hidden_size:
        raise ModelError(
            f"the vision tower in {tower} is another model's: it gives {size} features "
            f"for a token, and this model takes {config.hidden_size}"
        )
