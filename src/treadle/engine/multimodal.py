"""Puts images into prompts: their tokens, their rotary positions, and the work to encode them."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.vision import Pixels, VisionTower, find_tower
from treadle.backends import POSITION_OFFSETS, RowInput, position_offsets
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig
from treadle.engine.loading.digests import digest_of
from treadle.engine.vision_encoder import (
    MakeFunction,
    Slices,
    TowerCheckpoint,
    VisionEncoder,
    checked_mmproj,
    no_tower,
)
from treadle.errors import InputError, ModelError, TreadleError
from treadle.images.processor import SharedImage, checked_token_limit
from treadle.options.loading import LoadOptions
from treadle.text import Tokenizer


class PromptImage(NamedTuple):
    """One image of a prompt, decoded but not yet encoded."""

    start: int  # the index of its first token
    tokens: int  # with any separators
    runs: list[range]  # the indices of the tokens that its features go to
    digest: bytes  # equal only where the patches and the grid are
    encode: Callable[[], Slices]


@dataclass(frozen=True, eq=False)
class MultimodalPrompt:
    """A prompt in which each placeholder has been expanded to its image's tokens."""

    token_ids: list[int]
    images: list[PromptImage]
    positions: NDArray[np.int32] | None  # [3, tokens] for M-RoPE: time, row and column
    feeds: tuple[str, ...]  # see `VisionTower.feeds`

    def row_inputs(self, features: Sequence[NDArray[np.float32]]) -> dict[str, RowInput]:
        """What the language model takes beside the token ids, given each image's features."""
        by_start: dict[int, NDArray[np.float32]] = {}
        for image, rows in zip(self.images, features, strict=True):
            for run in image.runs:
                by_start[run.start], rows = rows[: len(run)], rows[len(run) :]
        count = len(self.feeds)
        inputs = {
            name: RowInput({start: np.hsplit(rows, count)[i] for start, rows in by_start.items()})
            for i, name in enumerate(self.feeds)
        }
        if self.positions is not None:
            inputs[POSITION_OFFSETS] = position_offsets(self.positions)
        return inputs


def open_multimodal(
    files: ModelFiles,
    kind: type[VisionTower] | None,
    config: ModelConfig,
    tokenizer: Tokenizer,
    make_function: MakeFunction,
    options: LoadOptions,
) -> "MultimodalProcessor | None":
    """`kind` is the family's `vision`. A family without one gets None."""
    checked_token_limit(options.max_image_tokens)
    if kind is not None:
        return MultimodalProcessor(files, kind, config, tokenizer, make_function, options)
    if options.mmproj is not None:
        raise InputError(f"mmproj was given, but a {config.architecture} model takes no images")
    return None


class MultimodalProcessor:
    """A model's side of images. Any thread may attach them, and the first loads the tower."""

    def __init__(
        self,
        files: ModelFiles,
        kind: type[VisionTower],
        config: ModelConfig,
        tokenizer: Tokenizer,
        make_function: MakeFunction,
        options: LoadOptions,
    ) -> None:
        self._name, self._kind, self._config, self._tokenizer = files.name, kind, config, tokenizer
        self._make_function, self._max_image_tokens = make_function, options.max_image_tokens
        self._encoder: VisionEncoder | None = None
        self._lock = threading.Lock()
        if options.mmproj is None:
            path = find_tower(files)
        else:  # a file that was asked for by name must be right at once
            path = checked_mmproj(options.mmproj)
            self._check_fit(kind.read(path), path)

        self._checkpoint: TowerCheckpoint | None = None
        self._fault: str | None = None  # what is wrong with the tower, which text can ignore
        # Without a tower these are ordinary tokens, as they are in Transformers' text model.
        self._image_id = self._placeholder_id = self._video_id = None
        if path:
            self._image_id, self._placeholder_id, self._video_id = self._special_ids(files)
            try:
                self._checkpoint = TowerCheckpoint(kind, path)
            except ModelError as error:
                self._fault = str(error)
        self._files = self._checkpoint.files if self._checkpoint else []
        if self._checkpoint and not options.warmup:
            self._checkpoint.learn_digest()

    def identity(self) -> str:
        """Changes whenever the tower's files do."""
        return ascii([(str(file.path), file.stamp) for file in self._files])

    def digests(self) -> list[str]:
        """The SHA-256 of each of the tower's files."""
        return [digest_of(file) for file in self._files]

    def warmup(self) -> None:
        """Reads the tower now. Whatever is wrong with it is told to a request with an image."""
        if self._checkpoint:
            with suppress(TreadleError):
                self._load(self._checkpoint)
            if self._encoder is None:
                self._checkpoint.learn_digest()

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
        if not images and (self._placeholder_id is None or self._placeholder_id not in token_ids):
            return None
        if self._checkpoint is None and self._fault is None:
            raise no_tower(self._name)
        placeholder = self._kind.placeholder or self._kind.image_token
        if self._image_id is None or self._placeholder_id is None:
            missing = self._kind.image_token if self._image_id is None else placeholder
            raise ModelError(f"{self._name} has no token {missing} to stand for an image")
        places = [index for index, token in enumerate(token_ids) if token == self._placeholder_id]
        if len(places) != len(images):
            raise InputError(
                f"the prompt needs one {placeholder} placeholder for each image, "
                f"but has {len(places)} for {len(images)}"
            )
        if self._checkpoint is None:
            raise ModelError(self._fault)

        tower, encoder = self._checkpoint.tower, self._load(self._checkpoint)
        ids, placed, grids, done = list[int](), [], [], 0
        for number, (place, image) in enumerate(zip(places, images, strict=True), start=1):
            shared = image if isinstance(image, SharedImage) else SharedImage(image)
            if (pixels := shared.pixels) is None:
                pixels = shared.pixels = encoder.processor.resize(shared.source, f"image {number}")
            ids += token_ids[done:place]
            start, runs, done = len(ids), [], place + 1
            for piece in tower.tokens(*pixels.shape[:2]):
                if isinstance(piece, str):
                    ids += self._tokenizer.encode(piece, add_special_tokens=False)
                else:
                    runs.append(range(len(ids), len(ids) + piece))
                    ids += [self._image_id] * piece
            if bounded and len(ids) > self._config.context:  # before the rest are decoded
                raise InputError(
                    f"the prompt has {len(ids)} tokens by the end of image {number}, but the "
                    f"context is {self._config.context}: max_image_tokens makes images smaller"
                )
            digest, encode = _digest(tower, pixels), partial(_encode, tower, encoder, pixels)
            placed.append(PromptImage(start, len(ids) - start, runs, digest, encode))
            if (grid := tower.positions(*pixels.shape[:2])) is not None:
                grids.append((start, grid))
        ids += token_ids[done:]
        return MultimodalPrompt(ids, placed, _positions(grids, len(ids)), tower.feeds)

    def detach(self, token_ids: list[int], spans: Sequence[Sequence[int]]) -> list[int]:
        """The ids that `attach` was given, from its own and each image's (start, tokens)."""
        if self._placeholder_id is None:
            raise no_tower(self._name)
        ids = list(token_ids)
        for start, count in reversed(spans):
            ids[start : start + count] = [self._placeholder_id]
        return ids

    def _load(self, checkpoint: TowerCheckpoint) -> VisionEncoder:
        with self._lock:
            if self._encoder is None:
                self._check_fit(checkpoint.tower, checkpoint.path)
                self._encoder = VisionEncoder(
                    checkpoint, self._make_function, self._max_image_tokens
                )
            return self._encoder

    def _check_fit(self, tower: VisionTower, path: Path) -> None:
        if tower.output_size != self._config.hidden_size:
            raise ModelError(
                f"the vision tower in {path} is another model's: it gives {tower.output_size} "
                f"features for a token, and this model takes {self._config.hidden_size}"
            )

    def _special_ids(self, files: ModelFiles) -> tuple[int | None, int | None, int | None]:
        """The image token, the placeholder and the video token, by the config or the vocabulary."""
        path, kind, by_name = files.folder / "config.json", self._kind, self._tokenizer.token_to_id
        config = Settings.read(path) if not files.gguf and path.is_file() else Settings({}, "")

        def find(key: str, token: str) -> int | None:
            return config.integer(key, least=0) if key in config else by_name(token)

        image = find("image_token_id", kind.image_token)
        video = find("video_token_id", kind.video_token) if kind.video_token else None
        return image, by_name(kind.placeholder) if kind.placeholder else image, video


def _digest(tower: VisionTower, pixels: Pixels) -> bytes:
    """The settings and the scaled pixels decide the patches, in a fraction of their bytes."""
    digest = hashlib.sha256(ascii((tower, pixels.shape)).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()


def _encode(tower: VisionTower, encoder: VisionEncoder, pixels: Pixels) -> Slices:
    patches, grid = tower.patches(pixels)
    yield None
    yield from encoder.slices(patches, grid)


def _positions(
    grids: Sequence[tuple[int, NDArray[np.intp]]], length: int
) -> NDArray[np.int32] | None:
    """M-RoPE's positions, from each image's start and grid. Text goes on after its highest."""
    if not grids:
        return None
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for start, grid in grids:
        end = start + grid.shape[1]
        positions[:, start:end] = positions[0, start] + grid
        positions[:, end:] -= grid.shape[1] - (grid.max() + 1)
    return positions
