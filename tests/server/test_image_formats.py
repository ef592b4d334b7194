import base64

import pytest

from tests.support.commands import user
from tests.support.pictures import encoded, noise

PIXELS = noise(64, 96) & 0xC0  # few enough colours for a GIF


def ask(served, path, kind, pixels=PIXELS):
    data = base64.b64encode(encoded(pixels, kind, lossless=True)).decode()
    media_type = f"image/{kind.lower()}"
    part = {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
    if path == "messages":
        source = {"type": "base64", "media_type": media_type, "data": data}
        part = {"type": "image", "source": source}
    body = {"model": "thinker", "messages": [user([part])], "max_tokens": 8, "temperature": 0}
    reply = served.http.post(f"/v1/{path}", json=body).raise_for_status().json()
    return reply["content"] if path == "messages" else reply["choices"][0]["message"]


@pytest.mark.parametrize("path", ["chat/completions", "messages"])
@pytest.mark.parametrize("kind", ["WEBP", "GIF"])
def test_webp_and_gif_are_answered_as_the_same_png_is(served, path, kind):
    assert ask(served, path, kind) == ask(served, path, "PNG") != ask(served, path, "PNG", ~PIXELS)
