"""Small models with a prediction layer, and references for its logits.

Transformers builds a model with one layer too many. That one is stored under the names that
published models give their prediction layer, and is run behind the inputs that vLLM gives it.
"""

import copy
import ctypes
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tests.support import families, qwen3_5
from tests.support.families import edit_config, edit_tensors

LAYERS = 2
_COMMON = {"num_hidden_layers": LAYERS + 1, "vocab_size": 304}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
_ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
_LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 22, "q_lora_rank": 26, "v_head_dim": 18}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 14}
VARIANTS = {
    "qwen3_5": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe": _HYBRID,
    "qwen3_next": _HYBRID
    | qwen3_5.MOE_DEFAULTS
    | {"num_key_value_heads": 2, "head_dim": 24, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 6, "linear_key_head_dim": 12, "linear_value_head_dim": 12},
    "deepseek_v3": _ROUTED | _LATENT | {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2},
    "glm4_moe": _ROUTED
    | {"num_key_value_heads": 2, "head_dim": 24, "use_qk_norm": True, "attention_bias": True},
    # Without this key, llama.cpp knows the model's router only by the published sizes.
    "glm4_moe_lite": _ROUTED | _LATENT | {"scoring_func": "sigmoid"},
}
_QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}


@dataclass
class PredictingModel:
    folder: Path
    whole: torch.nn.Module  # with the prediction layer for its last
    own: torch.nn.ModuleDict  # what that has besides an ordinary layer's

    @torch.no_grad()
    def logits(self, ids, guessed=0, **inputs):
        """The layer's logits after each token but the first.

        The last `guessed` tokens are drafts, before which it has its own output for the model's.
        """
        decoder, own, seen = self.whole.get_decoder(), self.own, {}
        chained = []

        def keep_embeddings(_, args):
            seen["following"] = args[0].roll(-1, 1)

        def combine(_, args):
            hidden = decoder.norm(args[0])
            for at, state in enumerate(chained, len(ids) - 1 - guessed):
                hidden[0, at] = state
            both = torch.cat([own.enorm(seen["following"]), own.hnorm(hidden)], -1)
            return own.eh_proj(both), *args[1:]

        def keep_output(_, args, output):
            seen["states"] = own.norm(output)[0, :-1]

        with (
            decoder.layers[0].register_forward_pre_hook(keep_embeddings),
            decoder.layers[-1].register_forward_pre_hook(combine),
            decoder.layers[-1].register_forward_hook(keep_output),
        ):
            for depth in range(guessed + 1):
                self.whole(torch.tensor([ids]), use_cache=False, **inputs)
                chained.append(seen["states"][len(ids) - 2 - guessed + depth])
        return self.whole.lm_head(seen["states"]).numpy()


def predicting_model(folder, variant, *, adjust=None, **settings):
    """`adjust(whole, own)` may change the weights before they are saved."""
    settings = _COMMON | copy.deepcopy(VARIANTS[variant]) | settings
    if variant.startswith("qwen3_5"):
        whole = qwen3_5.tiny_qwen3_5(folder, moe="moe" in variant, **settings)
    else:
        whole = families.tiny_model(folder, variant, **settings).reference
    norm, random = whole.get_decoder().norm, torch.Generator().manual_seed(3)
    width = len(norm.weight)
    own = torch.nn.ModuleDict({name: copy.deepcopy(norm) for name in ("enorm", "hnorm", "norm")})
    own["eh_proj"] = torch.nn.Linear(2 * width, width, bias=False)
    for each in own.requires_grad_(False).parameters():
        noise = torch.randn(each.shape, generator=random)
        each.copy_(noise / width**0.5 if each.ndim > 1 else norm.weight + 0.3 * noise)
    for name, buffer in whole.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=random)
    if adjust:
        adjust(whole, own)
    whole.save_pretrained(folder)
    (_publish_as_qwen if variant.startswith("qwen") else _publish_as_deepseek)(folder, own)
    return PredictingModel(Path(folder), whole, own)


def _publish_as_qwen(folder, own):
    def change(tensors):
        moved = {}
        for name, value in tensors.items():
            _, is_last, rest = name.partition(f"layers.{LAYERS}.")
            moved[f"mtp.layers.0.{rest}" if is_last else name] = value
        return moved | {f"mtp.{_QWEN_NAMES.get(n, n)}.weight": m.weight for n, m in own.items()}

    edit_tensors(folder, change)
    config = json.loads((Path(folder) / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"num_hidden_layers": LAYERS, "layer_types": text["layer_types"][:LAYERS]}
    text["full_attention_interval"] = 2
    edit_config(folder, **config)


def _publish_as_deepseek(folder, own):
    def change(tensors):
        added = {{"norm": "shared_head.norm"}.get(n, n): m.weight for n, m in own.items()}
        added["embed_tokens"] = tensors["model.embed_tokens.weight"].clone()
        added["shared_head.head"] = tensors["lm_head.weight"].clone()
        return tensors | {f"model.layers.{LAYERS}.{n}.weight": w for n, w in added.items()}

    edit_tensors(folder, change)
    absent = dict.fromkeys(("mlp_layer_types", "num_mtp_layers"), ...)
    edit_config(
        folder,
        num_hidden_layers=LAYERS,
        num_nextn_predict_layers=1,
        first_k_dense_replace=1,
        **absent,
    )


def peer_predicted_logits(model_path, ids, layer_path=None):
    """What llama.cpp's own graphs give after each token but the first."""
    import llama_cpp as ll

    def run(path, kind, tokens, states):
        options = ll.llama_model_default_params()
        options.load_mtp = True
        model = ll.llama_model_load_from_file(bytes(path), options)
        assert model, f"llama.cpp cannot load {path}"
        options = ll.llama_context_default_params()
        options.ctx_type, options.n_ctx = kind, len(ids)
        options.n_threads = options.n_threads_batch = 1
        options.type_k = options.type_v = ll.GGML_TYPE_F32
        context, library = ll.llama_init_from_model(model, options), ll.llama_cpp._lib
        assert context, f"llama.cpp cannot run {path}"
        handle, pointer = ctypes.c_void_p(context), ctypes.POINTER(ctypes.c_float)
        library["llama_set_embeddings_nextn"](handle, True, False)
        batch, width = ll.llama_batch_ext_init(context), ll.llama_model_n_embd(model)
        for i, token in enumerate(tokens):
            ll.llama_batch_ext_add_token(batch, 0, token)
            ll.llama_batch_ext_set_pos(batch, i, (ll.llama_pos * 4)(i, i, i, 0))
            ll.llama_batch_ext_set_output_logits(batch, i, True)
            if states is not None:
                state = ll.llama_embd(states[i].ctypes.data_as(pointer), 1, width)
                assert ll.llama_batch_ext_set_embd_state(batch, i, state)
        assert ll.llama_process(context, ll.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        get_states = library["llama_get_embeddings_nextn"]
        get_states.restype = pointer
        vocabulary = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model))
        results = (
            np.ctypeslib.as_array(get_states(handle), (len(tokens), width)).copy(),
            np.ctypeslib.as_array(ll.llama_get_logits(context), (len(tokens), vocabulary)).copy(),
        )
        ll.llama_batch_ext_free(batch)
        ll.llama_free(context)
        ll.llama_model_free(model)
        return results

    ll.llama_backend_init()
    states, _ = run(model_path, ll.LLAMA_CONTEXT_TYPE_DEFAULT, ids, None)
    return run(layer_path or model_path, ll.LLAMA_CONTEXT_TYPE_MTP, ids[1:], states)[1]
