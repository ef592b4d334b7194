"""Pictures for tests, and what Transformers makes of them."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def reference_patches(folder, images, **options):
    """`pixel_values` and `image_grid_thw`, of all the images together."""
    processor = Qwen2VLImageProcessorPil.from_pretrained(folder, **options)
    return processor([Image.fromarray(image) for image in images], return_tensors="pt")


def reference_features(model, folder, image):
    inputs = reference_patches(folder, [image])
    with torch.no_grad():
        output = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    return output.pooler_output.numpy()


def features(encoder, image):
    return encoder.encode(*encoder.processor.process(image))


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()
