"""From whatever the caller has to an upright RGB picture. Importing this imports Pillow."""

import io
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from treadle.errors import InputError, TreadleError

MAX_PIXELS = 1 << 26  # 256 MiB once decoded, and room for a 64-megapixel photo
# A JPEG can be decoded at half its size, which admits the 200 megapixels of some phones.
MAX_JPEG_PIXELS = 4 * MAX_PIXELS

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(image: object, name: str) -> Image.Image:
    """An image as an upright RGB picture. The caller's stays as it is. `name` is for messages."""
    try:
        if isinstance(image, str | os.PathLike):
            path = _existing_file(image, name)
            name = f"{name} ({path})"
            with path.open("rb") as file:
                return _normalised(_open(file, name), name)
        if isinstance(image, bytes | bytearray | memoryview):
            return _normalised(_open(io.BytesIO(image), name), name)
        return _normalised(_from_memory(image, name), name)
    except TreadleError:
        raise
    except Exception as error:  # Pillow reports a corrupt file in many ways
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"{name} cannot be read: {reason or type(error).__name__}") from error


def _existing_file(given: str | os.PathLike[str], name: str) -> Path:
    text = os.fspath(given)
    if text.startswith(("http://", "https://", "data:")):
        raise InputError(f"{name} is a URL, and none is ever fetched: pass a path or the bytes")
    path = Path(text).expanduser()
    if not path.is_file():
        raise InputError(f"{name} is not a file: {text!r:.200}")
    return path


def _open(file: BinaryIO, name: str) -> Image.Image:
    """Reads the header alone. A stranger's bytes meet only these four of Pillow's decoders."""
    start = file.read(30)
    file.seek(0)
    if start.startswith(b"\x89PNG\r\n\x1a\n"):
        return PngImageFile(file)
    # Opening a GIF or a WebP file may already allocate its canvas.
    if start.startswith((b"GIF87a", b"GIF89a")):
        width, height = struct.unpack_from("<HH", start, 6)
        _check_size(width, height, MAX_PIXELS, name)
        return GifImageFile(file)
    if (start[:4], start[8:12]) == (b"RIFF", b"WEBP"):
        if start[12:16] == b"VP8X":  # without it, a side has at most 14 bits
            width, height = (int.from_bytes(start[at : at + 3], "little") + 1 for at in (24, 27))
            _check_size(width, height, MAX_PIXELS, name)
        return WebPImageFile(file)
    if not start.startswith(b"\xff\xd8\xff"):
        raise InputError(f"{name} is not a JPEG, PNG, WebP or GIF file")
    picture = JpegImageFile(file)
    _check_size(*picture.size, MAX_JPEG_PIXELS, name)
    if picture.width * picture.height > MAX_PIXELS:
        picture.draft(None, (picture.width // 2, picture.height // 2))
    return picture


def _from_memory(image: object, name: str) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"{name} must be a path, bytes, a PIL image or an array, not {type(image).__name__}"
        )
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise InputError(
            f"{name} is a {image.dtype} array of shape {list(image.shape)}, "
            "but must be uint8 of shape [height, width, 3]"
        )
    _check_size(image.shape[1], image.shape[0], MAX_PIXELS, name)
    return Image.fromarray(image)


def _check_size(width: int, height: int, limit: int, name: str) -> None:
    if width * height == 0:
        raise InputError(f"{name} is empty: it has {width} x {height} pixels")
    if width * height > limit:
        raise InputError(
            f"{name} has {width:,} x {height:,} pixels, and could be a decompression bomb: "
            f"the limit is {limit:,} in all"
        )


def _normalised(picture: Image.Image, name: str) -> Image.Image:
    _check_size(*picture.size, MAX_PIXELS, name)
    picture.load()
    turn = None
    with suppress(Exception):  # as in any viewer, broken EXIF data leaves the picture as it lies
        turn = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    if picture.mode == "F":
        raise InputError(f"{name} holds floats, whose range is unknown: convert it to RGB")
    if picture.mode.startswith("I"):
        picture = _eight_bits(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)


def _eight_bits(picture: Image.Image) -> Image.Image:
    """Keeps the high byte of 16-bit grey. Pillow's conversion clips, and turns a photo white."""
    levels = np.asarray(picture)
    grey = (levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    if "transparency" in picture.info:
        grey[levels == picture.info["transparency"]] = 255
    return Image.fromarray(grey)
