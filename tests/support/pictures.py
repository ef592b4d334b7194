"""Pictures for tests, and what Transformers makes of them."""

import base64
import ctypes
import io
from contextlib import ExitStack, closing

import numpy as np
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.peer import open_peer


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


def peer_features(model_path, mmproj_path, image, tokens=-1):
    """The features that llama.cpp computes from an mmproj file, flattened, tile after tile."""
    from llama_cpp import llama_model_n_embd_inp
    from llama_cpp import mtmd_cpp as mtmd

    with ExitStack() as stack:
        model = stack.enter_context(closing(open_peer(model_path)))
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads, params.flash_attn_type = False, False, 2, 0
        params.image_min_tokens = params.image_max_tokens = tokens
        context = mtmd.mtmd_init_from_file(bytes(mmproj_path), model.model, params)
        assert context, f"llama.cpp cannot load {mmproj_path}"
        stack.callback(mtmd.mtmd_free, context)
        pixels = (ctypes.c_uint8 * image.size).from_buffer_copy(image)
        bitmap = mtmd.mtmd_bitmap_init(image.shape[1], image.shape[0], pixels)
        stack.callback(mtmd.mtmd_bitmap_free, bitmap)
        chunks = mtmd.mtmd_input_chunks_init()
        stack.callback(mtmd.mtmd_input_chunks_free, chunks)

        marker = mtmd.mtmd_default_marker()
        text = ctypes.pointer(mtmd.mtmd_input_text(marker, len(marker), False, True))
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        assert mtmd.mtmd_tokenize(context, chunks, text, bitmaps, 1) == 0
        parts = []
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                assert mtmd.mtmd_encode_chunk(context, chunk) == 0
                width = llama_model_n_embd_inp(model.model)
                size = mtmd.mtmd_input_chunk_get_n_tokens(chunk) * width
                parts.append(np.array(mtmd.mtmd_get_output_embd(context)[:size], np.float32))
        return np.concatenate(parts)
