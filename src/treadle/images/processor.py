"""Turns a user's image into the patches that a model's vision tower takes."""

import numbers
from dataclasses import dataclass

from treadle.architectures.vision import ImagePatches, Pixels, VisionTower
from treadle.errors import InputError

MAX_ASPECT_RATIO = 200


@dataclass
class SharedImage:
    """An image that many prompts hold, and that only the first has to decode."""

    source: object
    pixels: Pixels | None = None


class ImageProcessor:
    """Turns pictures into patches. Get one from `treadle.load_image_processor`."""

    def __init__(self, tower: VisionTower, max_image_tokens: int | None = None) -> None:
        self._tower = tower
        self._limit = checked_token_limit(max_image_tokens) or tower.default_limit

    @property
    def max_tokens(self) -> int:
        """The most tokens that an image becomes."""
        return self._tower.max_tokens(self._limit)

    def process(self, image: object) -> ImagePatches:
        """`image` is an image file's path or bytes, a PIL image or an RGB8 array."""
        return self._tower.patches(self.resize(image))

    def resize(self, image: object, name: str = "the image") -> Pixels:
        """The first half of `process`: the image decoded and scaled. `name` is for messages."""
        from treadle.images.decoding import decode

        picture = decode(image, name)
        if max(picture.size) > MAX_ASPECT_RATIO * min(picture.size):
            raise InputError(
                f"{name} has {picture.width:,} x {picture.height:,} pixels, "
                f"but one side may be at most {MAX_ASPECT_RATIO} times the other"
            )
        return self._tower.resize(picture, self._limit)


def checked_token_limit(limit: object) -> int | None:
    """The value of `max_image_tokens`. None leaves it to the tower."""
    if limit is None:
        return None
    if not isinstance(limit, numbers.Integral) or isinstance(limit, bool) or int(limit) < 1:
        raise InputError(f"max_image_tokens must be an integer of at least 1, not {limit!r:.40}")
    return int(limit)
