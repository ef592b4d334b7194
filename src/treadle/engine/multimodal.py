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

from treadle.architectures.family import Family
from treadle.architectures.towers import tower_for
from treadle.architectures.vision import Pixels, VisionTower, find_tower
from treadle.backends import LOOKAHEAD, POSITION_OFFSETS, RowInput, lookahead, position_offsets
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
from treadle.graph import Trace
from treadle.graph.ops import EMBEDDINGS
from treadle.images.processor import SharedImage, checked_token_limit
from treadle.options.loading import LoadOptions
from treadle.text import Tokenizer

_NO_VIDEO = "the prompt has a video token at index {}, and videos are not supported"
_NO_AUDIO = "the prompt has an audio token at index {}, and audio is not supported"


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
    tower: VisionTower
    spans: list[range]  # the runs of tokens that see each other, in a model where any do

    def row_inputs(self, features: Sequence[NDArray[np.float32]]) -> dict[str, RowInput]:
        """What the language model takes beside the token ids, given each image's features."""
        by_start: dict[int, NDArray[np.float32]] = {}
        for image, rows in zip(self.images, features, strict=True):
            if (scale := self.tower.embedding_scale) != 1:
                rows = rows / np.float32(scale)
            for run in image.runs:
                by_start[run.start], rows = rows[: len(run)], rows[len(run) :]
        count = len(self.tower.feeds)
        inputs = {
            name: RowInput({start: np.hsplit(rows, count)[i] for start, rows in by_start.items()})
            for i, name in enumerate(self.tower.feeds)
        }
        if self.positions is not None:
            inputs[POSITION_OFFSETS] = position_offsets(self.positions)
        if self.spans:
            inputs[LOOKAHEAD] = lookahead(self.spans)
        return inputs


def open_multimodal(
    files: ModelFiles,
    family: Family,
    trace: Trace,
    config: ModelConfig,
    tokenizer: Tokenizer,
    make_function: MakeFunction,
    options: LoadOptions,
) -> "MultimodalProcessor | None":
    """None for a model that takes no images. `trace` is the language model's."""
    checked_token_limit(options.max_image_tokens)
    mmproj = files.mmproj if options.mmproj is None else checked_mmproj(options.mmproj)
    if kind := tower_for(family, mmproj):
        return MultimodalProcessor(files, kind, trace, config, tokenizer, make_function, options)
    if options.mmproj is not None:
        raise InputError(f"mmproj was given, but a {config.architecture} model takes no images")
    return None


class MultimodalProcessor:
    """A model's side of images. Any thread may attach them, and the first loads the tower."""

    def __init__(
        self,
        files: ModelFiles,
        kind: type[VisionTower],
        trace: Trace,
        config: ModelConfig,
        tokenizer: Tokenizer,
        make_function: MakeFunction,
        options: LoadOptions,
    ) -> None:
        self._name, self._kind, self._config, self._tokenizer = files.name, kind, config, tokenizer
        self._make_function, self._max_image_tokens = make_function, options.max_image_tokens
        self._feeds, self._looks_ahead = {EMBEDDINGS, *trace.inputs}, trace.looks_ahead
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
        self._image_id: int | None = None
        self._placeholder_id: int | None = None
        self._refused: dict[int, str] = {}  # the error for each of these tokens
        if path:
            self._find_special_ids(files)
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

    def with_margins(self, token_ids: list[int]) -> list[int]:
        """Ids that were made from text, as if it had the tower's margin around each placeholder."""
        margin, mark, tokenizer = self._kind.margin, self._placeholder_id, self._tokenizer
        if not margin or mark not in token_ids:
            return token_ids
        ids, breaks = list[int](), ""  # line breaks join their neighbours in one token
        for token in token_ids:
            if token == mark:
                ids += [*tokenizer.encode(self._pop_breaks(ids) + breaks + margin, False), token]
                breaks = margin
            elif breaks and (more := self._pop_breaks([token])):
                breaks += more
            else:
                ids += [*tokenizer.encode(breaks, False), token] if breaks else [token]
                breaks = ""
        return ids + tokenizer.encode(breaks, False)

    def _pop_breaks(self, ids: list[int]) -> str:
        """Removes the last tokens that are nothing but line breaks, and gives their text."""
        breaks = ""
        while ids and set(text := self._tokenizer.decode(ids[-1:])) == {"\n"}:
            breaks += text
            ids.pop()
        return breaks

    def attach(
        self, token_ids: list[int], images: Sequence[object], *, bounded: bool = True
    ) -> MultimodalPrompt | None:
        """Decodes the images, and makes room for them in the prompt. None for plain text.

        Unless `bounded`, the prompt may outgrow the context: for counting its tokens.
        """
        for token, refusal in self._refused.items():
            if token in token_ids:
                raise InputError(refusal.format(token_ids.index(token)))
        if not images and (self._placeholder_id is None or self._placeholder_id not in token_ids):
            return None
        if self._checkpoint is None and self._fault is None:
            raise no_tower(self._name)
        placeholder = self._kind.placeholder or self._kind.image_token
        if self._image_id is None or self._placeholder_id is None:
            raise ModelError(f"{self._name} has no token {placeholder} to stand for an image")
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
        spans = [run for image in placed for run in image.runs if self._looks_ahead]
        return MultimodalPrompt(ids, placed, _positions(grids, len(ids)), tower, spans)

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
        if set(tower.feeds) != self._feeds:
            raise ModelError(
                f"the vision tower in {path} is another model's: it gives features for "
                f"{len(tower.feeds)} layers, and this model takes them at {len(self._feeds)}"
            )

    def _find_special_ids(self, files: ModelFiles) -> None:
        """Each is as the config says, or else as the vocabulary does."""
        path, kind, by_name = files.folder / "config.json", self._kind, self._tokenizer.token_to_id
        config = Settings.read(path) if not files.gguf and path.is_file() else Settings({}, "")

        def find(key: str, token: str) -> int | None:
            return config.integer(key, least=0) if key in config else by_name(token)

        image = find("image_token_id", kind.image_token)
        self._placeholder_id = by_name(kind.placeholder) if kind.placeholder else image
        # Some GGUF vocabularies stop short of the image token, whose own embedding is never used.
        is_known = image is not None and image < self._config.vocab_size
        self._image_id = image if is_known else self._placeholder_id
        for key, token, refusal in (
            ("video_token_id", kind.video_token, _NO_VIDEO),
            ("audio_token_id", kind.audio_token, _NO_AUDIO),
        ):
            if token and (found := find(key, token)) is not None:
                self._refused[found] = refusal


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
