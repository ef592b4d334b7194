import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.pictures import encoded, noise
from treadle.errors import InputError
from treadle.images import decoding

PIXELS = noise(12, 20)
GREY = PIXELS[..., 0]


def decode(image):
    return np.asarray(decoding.decode(image, "image 1"))


def as_rgb(grey):
    return np.stack([grey] * 3, axis=-1)


def png(width, height, depth, colour_type, rows):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + data) + chunk(b"IEND")


def jpeg_claiming(width, height):
    data = encoded(PIXELS, "JPEG")
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def test_every_form_gives_the_same_pixels(tmp_path):
    data, path = encoded(PIXELS), tmp_path / "photo.jpg"  # the content decides, not the name
    path.write_bytes(data)
    strided = np.asfortranarray(PIXELS)
    for image in (path, str(path), data, bytearray(data), Image.open(io.BytesIO(data)), strided):
        assert np.array_equal(decode(image), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_photo_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PIXELS, kind, exif=exif)
    opened = Image.open(io.BytesIO(data))
    expected = np.asarray(ImageOps.exif_transpose(opened))
    assert expected.shape[:2] == ((12, 20) if orientation < 5 else (20, 12))
    assert np.array_equal(decode(data), expected)
    assert np.array_equal(decode(opened), expected)
    assert opened.size == (20, 12)


def test_broken_exif_data_is_no_obstacle():
    assert np.array_equal(decode(encoded(PIXELS, exif=b"Exif\0\0rubbish, and no TIFF")), PIXELS)


def test_a_photo_with_a_second_picture_inside_gives_the_first():
    data = encoded(PIXELS, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert np.array_equal(decode(data), np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("colour", [PIXELS, GREY[..., None]], ids=["RGBA", "LA"])
def test_alpha_is_blended_onto_white(colour):
    alpha = noise(12, 20, seed=1)[..., :1]
    expected = colour * (alpha / 255) + (255 - alpha)
    assert np.abs(decode(encoded(np.dstack([colour, alpha]))) - expected).max() < 1


def test_greyscale_and_one_bit():
    assert np.array_equal(decode(encoded(GREY)), as_rgb(GREY))
    assert np.array_equal(decode(encoded(GREY > 127)), as_rgb((GREY > 127) * 255))


def test_a_palette_with_a_transparent_entry():
    palette, indices = noise(1, 4)[0], GREY % 4
    picture = Image.fromarray(indices)
    picture.putpalette(palette.tobytes())
    assert np.array_equal(decode(encoded(picture)), palette[indices])
    palette[2] = 255
    assert np.array_equal(decode(encoded(picture, transparency=2)), palette[indices])


def test_cmyk():
    data = encoded(Image.new("CMYK", (16, 16), (0, 255, 155, 0)), "JPEG", quality=100)
    assert np.abs(decode(data) - np.array([255, 0, 100])).max() <= 2


def test_sixteen_bits_are_scaled_and_not_clipped():
    deep = (PIXELS.astype(np.uint16) * 257).astype(">u2")
    assert np.array_equal(decode(png(20, 12, 16, 2, deep)), PIXELS)
    assert np.array_equal(decode(png(20, 12, 16, 0, deep[..., 0])), as_rgb(GREY))
    clear = encoded(deep[..., 0].astype("<u2"), transparency=int(deep[0, 0, 0]))
    assert np.array_equal(decode(clear), as_rgb(np.where(GREY[0, 0] == GREY, 255, GREY)))


def test_a_very_large_jpeg_is_decoded_at_half_size(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    assert decode(encoded(PIXELS, "JPEG")).shape == (6, 10, 3)


FRAMES = {"save_all": True, "append_images": [Image.fromarray(255 - PIXELS)]}
GIF, WEBP = encoded(PIXELS, "GIF"), encoded(PIXELS, "WEBP", lossless=True)
MOVING_WEBP = encoded(PIXELS, "WEBP", lossless=True, **FRAMES)


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def gif_with_frame(width, height):
    """A frame that is larger than its screen."""
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0, 0, 0)
    return screen + b"," + struct.pack("<HHHHB", 0, 0, width, height, 0) + b"\x02\x00;"


@pytest.mark.parametrize(
    "data",
    [GIF, WEBP, encoded(PIXELS, "GIF", **FRAMES), MOVING_WEBP],
    ids=["gif", "webp", "moving gif", "moving webp"],
)
def test_gif_and_webp_give_their_first_frame(data, tmp_path):
    (tmp_path / "picture").write_bytes(data)
    assert np.array_equal(decode(data), PIXELS)  # its 240 colours fit a palette
    assert np.array_equal(decode(tmp_path / "picture"), PIXELS)


@pytest.mark.parametrize("kind", ["GIF", "WEBP"])
def test_gif_and_webp_are_white_where_they_are_clear(kind):
    rgba = np.full((4, 6, 4), (200, 0, 0, 255), np.uint8)
    rgba[:2, :, 3] = 0
    expected = np.where(rgba[..., 3:], rgba[..., :3], 255)
    assert np.array_equal(decode(encoded(rgba, kind, lossless=True)), expected)


def test_a_webp_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(PIXELS, "WEBP", lossless=True, exif=exif)
    assert np.array_equal(decode(data), np.rot90(PIXELS, -1))


BAD_IMAGES = {
    "png bomb": (png(10_000, 10_000, 8, 2, []), "10,000 x 10,000 pixels.*decompression bomb"),
    "jpeg bomb": (jpeg_claiming(60_000, 50_000), "60,000 x 50,000 pixels.*decompression bomb"),
    "cut png": (encoded(PIXELS)[:300], "cannot be read.*truncated"),
    "cut jpeg": (encoded(noise(64, 64), "JPEG")[:1000], "cannot be read.*truncated"),
    "cut header": (encoded(PIXELS)[:20], "cannot be read"),
    "gif bomb": (patched(GIF, 6, struct.pack("<HH", 60_000, 50_000)), "60,000 x 50,000 pixels"),
    "gif frame bomb": (gif_with_frame(9_000, 9_000), "9,000 x 9,000 pixels.*decompression bomb"),
    "webp bomb": (patched(MOVING_WEBP, 24, b"\xff\xff\0" * 2), "65,536 x 65,536 pixels"),
    "plain webp bomb": (patched(WEBP, 21, struct.pack("<I", 8999 << 14 | 8999)), "9,000 x 9,000"),
    "cut gif": (GIF[:-100], "cannot be read.*truncated"),
    "cut gif header": (GIF[:8], "cannot be read"),
    "cut webp": (WEBP[:-100], "cannot be read"),
    "no bytes": (b"", "not a JPEG, PNG, WebP or GIF"),
    "tiff": (encoded(PIXELS, "TIFF"), "not a JPEG, PNG, WebP or GIF"),
    "no file": ("absent.png", "is not a file: 'absent.png'"),
    "folder": (".", "is not a file"),
    "url": ("https://example.invalid/cat.png", "none is ever fetched"),
    "floats": (PIXELS / 255, r"float64 array of shape \[12, 20, 3\], but must be uint8"),
    "planes": (PIXELS.T, r"shape \[3, 20, 12\]"),
    "no pixels": (PIXELS[:0], "is empty"),
    "float picture": (Image.new("F", (4, 4)), "holds floats"),
    "none": (None, "not NoneType"),
}


@pytest.mark.parametrize(("image", "message"), BAD_IMAGES.values(), ids=BAD_IMAGES)
def test_a_bad_image_is_named_with_its_fault(image, message):
    with pytest.raises(InputError, match=f"^image 1 .*{message}"):
        decode(image)
