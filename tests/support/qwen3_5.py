"""Small random Qwen3.5 models, built and saved by Transformers."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.tiny import MERGES, randomise

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CONTROL_TOKENS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added, but not special
TOKENS = CONTROL_TOKENS + MARKUP_TOKENS
TEXT_END, TURN_START, TURN_END, VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD = range(7)
THINK, THINK_END = TOKENS.index("<think>"), TOKENS.index("</think>")
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHAT_TEMPLATE = r"""
{%- macro flatten(content) %}
    {%- for part in ([{'text': content}] if content is string else content or []) %}
        {%- if 'text' in part %}
            {{- part.text }}
        {%- else %}
            {%- set kind = 'video' if part.type == 'video' else 'image' %}
            {{- '<|vision_start|><|' ~ kind ~ '_pad|><|vision_end|>' }}
        {%- endif %}
    {%- endfor %}
{%- endmacro %}
{%- set roles = messages | map(attribute='role') | list %}
{%- if 'user' not in roles or 'system' in roles[1:] %}
    {{- raise_exception('a chat needs a user query, and its system message comes first') }}
{%- endif %}
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>' }}
    {{- '\n\n' if roles[0] == 'system' else '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- set text = flatten(message.content) | trim %}
    {%- if message.role == 'assistant' %}
        {%- set thought, closed, reply = text.rpartition('</think>') %}
        {{- '<|im_start|>assistant\n' }}
        {%- if 'user' not in roles[loop.index:] %}
            {%- set thought = message.reasoning_content or thought.replace('<think>', '') %}
            {{- '<think>\n' ~ thought | trim ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- reply.lstrip('\n') }}
        {%- for each in message.tool_calls or [] %}
            {%- set call = each.function or each %}
            {{- '\n' if not loop.first else '\n\n' if reply else '' }}
            {{- '<tool_call>\n<function=' ~ call.name ~ '>\n' }}
            {%- for key, value in call.arguments | items %}
                {%- set nested = value is iterable and value is not string %}
                {{- '<parameter=' ~ key ~ '>\n' }}
                {{- (value | tojson if nested else value) ~ '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
    {%- elif message.role == 'tool' %}
        {{- '' if roles[loop.index0 - 1] == 'tool' else '<|im_start|>user' }}
        {{- '\n<tool_response>\n' ~ text ~ '\n</tool_response>' }}
    {%- elif message.role in ['system', 'user'] %}
        {{- '' if tools and message.role == 'system' else '<|im_start|>' ~ message.role ~ '\n' }}
        {{- text }}
    {%- else %}
        {{- raise_exception('there is no role ' ~ message.role) }}
    {%- endif %}
    {{- '' if roles[loop.index0:loop.index + 1] == ['tool', 'tool'] else '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false) }}
{%- endif %}
""".strip()

TEXT_DEFAULTS = {
    "vocab_size": 300,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 80,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,  # llama.cpp needs keys and values of one size
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [4, 3, 3],
        "mrope_interleaved": True,
    },
    "tie_word_embeddings": False,
    "eos_token_id": TEXT_END,  # as in the real config, and not the token that ends a turn
}
DENSE_DEFAULTS = {"intermediate_size": 136}
MOE_DEFAULTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
VISION_DEFAULTS = {
    "depth": 2,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_heads": 3,
    "patch_size": 16,
    "num_position_embeddings": 49,
}
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 4096 * 4096},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def tiny_qwen3_5(folder, *, vision=False, moe=False, seed=0, **text_overrides):
    """Saves a Qwen3.5 and its tokenizer, and returns the model in float32.

    `vision` makes it a multimodal checkpoint, and may be a dict of the tower's own settings.
    """
    transformers.logging.disable_progress_bar()
    family = "Qwen3_5Moe" if moe else "Qwen3_5"
    text = TEXT_DEFAULTS | (MOE_DEFAULTS if moe else DENSE_DEFAULTS) | text_overrides
    text["rope_parameters"] = dict(text["rope_parameters"])  # Transformers writes to it
    if vision:
        tower = VISION_DEFAULTS | {"out_hidden_size": text["hidden_size"]}
        config = getattr(transformers, f"{family}Config")(
            text_config=text,
            vision_config=tower | (vision if isinstance(vision, dict) else {}),
            tie_word_embeddings=text["tie_word_embeddings"],
            image_token_id=IMAGE_PAD,
            video_token_id=VIDEO_PAD,
            vision_start_token_id=VISION_START,
            vision_end_token_id=VISION_END,
        )
        model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    else:
        config = getattr(transformers, f"{family}TextConfig")(**text)
        model = getattr(transformers, f"{family}ForCausalLM")(config)
    _randomise(model.eval().requires_grad_(False), seed)
    model.save_pretrained(folder)
    save_tokenizer(folder, text["vocab_size"])
    if vision:
        preprocessor = PREPROCESSOR | {"patch_size": config.vision_config.patch_size}
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return model


def _randomise(model, seed):
    randomise(model, seed)
    generator = torch.Generator().manual_seed(seed + 1)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A state then lasts from about 3 tokens, in the fastest head, to about 500.
            spread = torch.linspace(-6.5, -1.5, len(parameter))
            parameter += spread[torch.randperm(len(parameter), generator=generator)] - 1
        elif name.endswith("patch_embed.proj.weight"):
            parameter *= (parameter.shape[-1] / parameter[0].numel()) ** 0.5
        elif name.endswith("norm.weight") and "visual" not in name and "linear_attn" not in name:
            parameter -= 1  # these norms add it back


def save_tokenizer(folder, vocab_size):
    """Byte-level BPE without a BOS: added tokens from id 0, then bytes, merges and fillers."""
    tokens = TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [left + right for left, right in MERGES]
    tokens += [f"<filler{index}>" for index in range(len(tokens), vocab_size)]

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in MARKUP_TOKENS])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": TOKENS[TURN_END],
        "pad_token": TOKENS[TEXT_END],
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
