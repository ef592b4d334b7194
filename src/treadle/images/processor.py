"""Scales pictures and cuts them into the patches that a vision tower takes."""

import math
import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.config.vision import CHANNELS, Patching
from treadle.errors import InputError

DEFAULT_IMAGE_TOKENS = 1024
MAX_ASPECT_RATIO = 200


class ImagePatches(NamedTuple):
    """Transformers' `pixel_values` and `image_grid_thw`, for one image."""

    patches: NDArray[np.float32]  # [rows * columns, channels * frames * patch size ** 2]
    grid: tuple[int, int, int]  # 1, and then the rows and the columns of patches


def checked_token_limit(limit: object) -> int:
    if limit is None:
        return DEFAULT_IMAGE_TOKENS
    if not isinstance(limit, numbers.Integral) or isinstance(limit, bool) or int(limit) < 1:
        raise InputError(f"max_image_tokens must be an integer of at least 1, not {limit!r:.40}")
    return int(limit)


class ImageProcessor:
    """Turns pictures into patches. Get one from `treadle.load_image_processor`."""

    def __init__(self, patching: Patching, max_image_tokens: int | None = None) -> None:
        self._patching = patching
        self._token_side = patching.patch_size * patching.merge_size  # in pixels
        allowed = checked_token_limit(max_image_tokens) * self._token_side**2
        self._max_pixels = min(patching.max_pixels, allowed)
        self._min_pixels = min(patching.min_pixels, self._max_pixels)
        levels = (np.arange(256) * (1 / 255)).astype(np.float32)
        mean, std = np.array([patching.mean, patching.std], np.float32)[:, :, None]
        self._normalised = (levels - mean) / std  # [channel, level]

    @property
    def max_tokens(self) -> int:
        """The most tokens that an image becomes."""
        return max(self._max_pixels // self._token_side**2, 1)

    def process(self, image: object) -> ImagePatches:
        """`image` is an image file's path or bytes, a PIL image or an RGB8 array."""
        return self._cut(self._scale(image, "the image"))

    # The engine calls the two halves apart: an image that waits its turn is 8 times smaller so.

    def _scale(self, image: object, name: str) -> NDArray[np.uint8]:
        """[height, width, channel], with sides that are whole tokens."""
        from PIL.Image import Resampling

        from treadle.images.decoding import decode

        picture = decode(image, name)
        if max(picture.size) > MAX_ASPECT_RATIO * min(picture.size):
            raise InputError(
                f"{name} has {picture.width:,} x {picture.height:,} pixels, "
                f"but one side may be at most {MAX_ASPECT_RATIO} times the other"
            )
        columns, rows = self._tokens_along(picture.size)
        size = columns * self._token_side, rows * self._token_side
        return np.asarray(picture.resize(size, Resampling.BICUBIC))

    def _tokens_along(self, sides: tuple[int, int]) -> list[int]:
        unit, area = self._token_side, math.prod(sides)
        counts = [round(side / unit) for side in sides]
        if math.prod(counts) * unit**2 > self._max_pixels:
            shrink = math.sqrt(area / self._max_pixels)
            counts = [max(math.floor(side / shrink / unit), 1) for side in sides]
        elif math.prod(counts) * unit**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / area)
            counts = [math.ceil(side * grow / unit) for side in sides]
        while math.prod(counts) > self.max_tokens:  # a side that was rounded up can overshoot
            counts[counts.index(max(counts))] -= 1
        return counts

    def _cut(self, pixels: NDArray[np.uint8]) -> ImagePatches:
        p = self._patching
        rows, columns = (side // p.patch_size for side in pixels.shape[:2])
        tiles = pixels.reshape(rows, p.patch_size, columns, p.patch_size, CHANNELS)
        down, across = patch_places(rows, columns, p.merge_size)
        ordered = tiles[down, :, across]  # [patch, y, x, channel]
        patches = np.empty((rows * columns, CHANNELS, p.frames, p.patch_size**2), np.float32)
        for channel, values in enumerate(self._normalised):
            patches[:, channel] = values[ordered[..., channel]].reshape(len(patches), 1, -1)
        return ImagePatches(patches.reshape(len(patches), -1), (1, rows, columns))


def patch_places(rows: int, columns: int, merge_size: int) -> NDArray[np.intp]:
    """Each patch's row and column, [2, patches]. The patches of one token are consecutive."""
    blocks = rows // merge_size, merge_size, columns // merge_size, merge_size
    return np.indices((rows, columns)).reshape(2, *blocks).swapaxes(2, 3).reshape(2, -1)
