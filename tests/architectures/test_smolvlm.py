"""SmolVLM on its published weights."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import treadle
from tests.support.pictures import noise, relative_error
from treadle.checkpoints import locate

pytestmark = pytest.mark.large_download
REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What word is written in the picture?"}
MESSAGES = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(locate(REPO).folder, backend="pil")


def reference_inputs(processor, picture):
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)
    return processor(text=text, images=[picture], return_tensors="pt")


def drawn(word, size=(1200, 280)):
    picture, font = Image.new("RGB", size, "white"), ImageFont.load_default(110)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), word, "black", font, "mm")
    return picture


@pytest.mark.parametrize("shape", [(768, 1024), (333, 333), (2501, 1250), (20, 900)])
def test_token_ids_and_pixels_are_those_of_transformers(processor, shape):
    picture = Image.fromarray(noise(*shape))
    expected = reference_inputs(processor, picture)
    patches, (tiles, _, _) = treadle.load_image_processor(REPO).process(picture)
    # [tile, token's row and column, patch's row and column within it, channel, y, x]
    pixels = patches.reshape(tiles, 8, 8, 4, 4, 3, 16, 16).transpose(0, 5, 1, 3, 6, 2, 4, 7)
    np.testing.assert_array_equal(pixels.reshape(tiles, 3, 512, 512), expected["pixel_values"][0])
    with treadle.load(REPO) as model:
        inputs = model._inputs
        prompt = inputs.chat_prompt(MESSAGES, inputs.options.read({"images": [picture]}))
    assert prompt.token_ids == expected["input_ids"][0].tolist()


def test_logits_are_those_of_transformers(processor):
    picture, folder = drawn("HARBOUR"), locate(REPO).folder
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(**reference_inputs(processor, picture)).logits[0].numpy()
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)
    with treadle.load(REPO, kv_type="f32") as model:
        logits = model.logits(processor.tokenizer.encode(text), images=[picture])
    assert relative_error(logits, expected) < 1e-4


def test_int16_features_are_as_close_to_float32_as_f16_would_be(processor):
    """With each module's output rounded to F16, Transformers is off by 1e-3 on this tile."""
    encoder = treadle.load_vision_encoder(REPO)
    picture, folder = drawn("HARBOUR"), locate(REPO).folder
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    whole = reference_inputs(processor, picture)["pixel_values"][:, -1:]
    with torch.no_grad():
        expected = (
            reference.model.get_image_features(whole).pooler_output[0].numpy().reshape(64, -1)
        )
    patches, (_, rows, columns) = encoder.processor.process(picture)
    features = encoder.encode(patches[-rows * columns :], (1, rows, columns))
    assert np.linalg.norm(features - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("word", "recipe"), [("HARBOUR", None), ("Walnut", "q8_0")])
def test_it_reads_a_word_in_a_picture(tmp_path, word, recipe):
    source = treadle.convert(REPO, tmp_path / "smolvlm.gguf", recipe) if recipe else REPO
    with treadle.load(source) as model:
        out = model.chat(MESSAGES, images=[drawn(word)], temperature=0, max_new_tokens=30)
    assert word.lower() in out.text.lower()
    assert out.finish_reason == "stop"
