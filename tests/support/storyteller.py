"""A small random Llama that ends its replies and calls a tool unasked, as real clients expect.

A few dimensions of its residual stream, which no layer touches, say which slot of a sentence the
last token filled. The next token is from the next slot, and the random layers choose which. So a
reply is always well formed, and still depends on the whole prompt.
"""

import json

import torch
from tokenizers import AddedToken, Tokenizer

from tests.support.tiny import LLAMA_DEFAULTS, TURN_END, tiny_llama

CITIES = ["Oslo", "Lima", "Tromsø", "Quito"]
SENTENCE = [
    ["Every", "Some", "One", "That"],
    [" crimson", " naïve", " patient", " hollow", " gilded", " sleepy"],
    [" weaver", " heron", " 织工", " spindle", " tailor", " moth"],
    [" mends", " dyes", " folds", " sells", " unpicks", " counts"],
    [" linen.", " silk.", " tweed.", " felt.", " lace.", " 🧵."],
    [TURN_END],
]
CALL = [
    ["<tool_call>"],
    ['\n{"name": "weather", "arguments": {"city": "'],
    CITIES,
    ['"}}\n'],
    ["</tool_call>"],
    [TURN_END],
]
_CUE = "\n\n"  # ends the prompt where a call is due
# Of a tool it shows only what every client sends alike.
CHAT_TEMPLATE = r"""
{%- for tool in tools or [] %}
    {%- set f = tool.function %}
    {{- f.name ~ '(' ~ f.parameters.properties | join(', ') ~ '): ' ~ f.description ~ '\n' }}
{%- endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
        {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('\n' if tools and messages[-1].role == 'user' else '') }}
{%- endif %}
""".strip()


def storyteller(folder):
    """Saves the model. It is greedy unless a request says otherwise."""
    words = [word for slot in [[_CUE], *SENTENCE, *CALL] for word in slot if word != TURN_END]
    size = LLAMA_DEFAULTS["vocab_size"]
    model = tiny_llama(folder, vocab_size=size + len(words), max_position_embeddings=2048)
    _replace_last_tokens(folder / "tokenizer.json", words)
    token_id = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id

    steps = [*zip([[], *SENTENCE], SENTENCE, strict=False)]
    steps += zip([[_CUE], *CALL], CALL, strict=False)
    steps += [(['"'], CITIES)]  # a strict tool's grammar spells out the call's beginning
    states = slice(len(steps))
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    embedding[:, states], head[:, states], model.model.norm.weight[states] = 0, 0, 1
    embedding[:, 0] = 1  # any other token begins a sentence
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[states] = layer.mlp.down_proj.weight[states] = 0
        layer.self_attn.q_proj.weight *= 3  # so that the prompt counts for more than the last token
        layer.self_attn.o_proj.weight *= 2
    for state, (last, following) in enumerate(steps):
        for word in last:
            embedding[token_id(word), states] = torch.eye(len(steps))[state]
        head[[token_id(word) for word in following], state] = 200
    model.generation_config.do_sample = False
    model.save_pretrained(folder)
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"chat_template": CHAT_TEMPLATE}))
    return folder


def _replace_last_tokens(path, words):
    spec = json.loads(path.read_text())
    vocabulary = spec["model"]["vocab"]
    for token in sorted(vocabulary, key=vocabulary.get)[-len(words) :]:
        del vocabulary[token]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.save(str(path))
