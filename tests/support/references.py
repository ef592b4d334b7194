"""Transformers as a reference, and text to measure on."""

from pydoc_data.topics import topics

import gguf
import numpy as np
import torch

CHAPTERS = ("objects", "naming", "import", "debugger")  # of Python's reference: mostly prose


def prose(tokenizer, chapters=1, tokens=512):
    windows = [tokenizer.encode(topics[name])[:tokens] for name in CHAPTERS[:chapters]]
    assert all(len(window) == tokens for window in windows)
    return windows


def random_ids(count, seed=0, vocab_size=288):
    return np.random.default_rng(seed).integers(3, vocab_size, count).tolist()


@torch.no_grad()
def reference_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].numpy()


def reference_logprobs(model, token_ids):
    return torch.tensor(reference_logits(model, token_ids)).double().log_softmax(-1).numpy()


def reference_greedy(model, token_ids, count, **options):
    output = model.generate(
        torch.tensor([token_ids]),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        **options,
    )
    return output[0, len(token_ids) :].tolist()


def relative_error(logits, expected):
    return np.abs(logits - expected).max() / np.abs(expected).max()


@torch.no_grad()
def restore_weights(model, path):
    """Puts a GGUF file's weights, decoded by the gguf package, into a Transformers Llama."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:  # GGUF pairs up the two halves of each head
            values = values.reshape(-1, model.config.head_dim // 2, 2, *parameter.shape[1:])
            values = values.swapaxes(1, 2)
        parameter.copy_(torch.tensor(values.reshape(parameter.shape)))
    return model
