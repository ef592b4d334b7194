"""Small random models, built and saved by Transformers."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

BOS, TURN_START, TURN_END = CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("Ġ", "a"), ("l", "l")]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LLAMA_DEFAULTS = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": CONTROL_TOKENS.index(BOS),
    "eos_token_id": CONTROL_TOKENS.index(TURN_END),
}


def tiny_llama(folder, *, dtype=torch.float32, seed=0, max_shard_size=None, **config_overrides):
    """Saves a Llama and its tokenizer. Returns the model in float32, with the values as saved."""
    logging.disable_progress_bar()
    model = LlamaForCausalLM(LlamaConfig(**LLAMA_DEFAULTS | config_overrides)).eval()
    randomise(model, seed)
    # Only parameters are cast: `model.to` would also round the rotary frequencies.
    _cast_parameters(model, dtype)
    model.save_pretrained(folder, **{"max_shard_size": max_shard_size} if max_shard_size else {})
    _cast_parameters(model, torch.float32)
    model.config.dtype = torch.float32
    save_tokenizer(folder, model.config.vocab_size)
    return model.requires_grad_(False)


def randomise(model, seed):
    """Keeps activations near unit size, so that attention is sharp and every parameter matters."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * 1.5 / parameter.shape[-1] ** 0.5
        else:
            parameter.data = noise * 0.3 + (0 if name.endswith("bias") else 1)


def save_tokenizer(folder, vocab_size):
    """Byte-level BPE: control tokens from id 0, then bytes, merges, and fillers to `vocab_size`."""
    tokens = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [left + right for left, right in MERGES]
    if vocab_size < len(tokens):
        raise ValueError(f"the tokenizer needs a vocabulary of {len(tokens)}, not {vocab_size}")
    tokens += [f"<filler{index}>" for index in range(len(tokens), vocab_size)]

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokens.index(BOS))]
    )
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": TURN_END,
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


def _cast_parameters(model, dtype):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
