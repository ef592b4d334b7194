"""What the prompts of one call share is prepared once."""

import treadle
from tests.support.features import OPTIONS, essence
from tests.support.pictures import noise
from tests.support.qwen3_5 import IMAGE_PAD, tiny_qwen3_5
from treadle.images import decoding


def test_shared_images_are_decoded_once(tmp_path, monkeypatch):
    tiny_qwen3_5(tmp_path, vision=True)
    prompts, shared, own = [[i, IMAGE_PAD, 21] for i in range(4)], noise(64, 64), noise(64, 96)
    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: decoded.append(1) or decode(*args))
    with treadle.load(tmp_path, threads=1) as model:
        overrides = [None, {"images": [own]}, {"seed": OPTIONS["seed"]}, None]
        results = model.generate_batch(prompts, per_prompt=overrides, images=[shared], **OPTIONS)
        assert len(decoded) == 2
        for prompt, image, result in zip(
            prompts, [shared, own, shared, shared], results, strict=True
        ):
            assert essence(result) == essence(model.generate(prompt, images=[image], **OPTIONS))
