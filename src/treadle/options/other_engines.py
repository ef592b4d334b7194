"""Hints for users who give another engine's flag or option. docs/coming-from.md lists them."""

import difflib
from collections.abc import Collection, Iterable
from typing import NamedTuple


class Hint(NamedTuple):
    """Some names of another engine's, and what to use here instead."""

    theirs: str  # names, with spaces between
    ours: str = ""  # names, with spaces between. One with dashes is only a flag
    note: str = ""


_FORMAT = "response_format --json-schema"
_ROPE = "It is JSON, as in config.json"
_NO_SAMPLER = "The filters are top-k, top-p and min-p"
TABLES = {
    "llama.cpp": [
        Hint(
            "-hf -hfr --hf-repo --hf-file model_path", "--model", "It takes owner/repo:Q4_K_M too"
        ),
        Hint("-t -tb --threads-batch n_threads n_threads_batch", "threads"),
        Hint(
            "-c --ctx-size n_ctx", "context", "It is for each request, and they share one KV pool"
        ),
        Hint("-np --parallel", "max_active", "It reserves nothing, so it rarely needs a change"),
        Hint("-b -ub --batch-size --ubatch-size n_batch n_ubatch", "max_batch_tokens"),
        Hint("-ctk -ctv --cache-type-k --cache-type-v type_k type_v", "kv_type"),
        Hint("-cram --cache-ram", "kv_cache_mib", "Cached prefixes stay in the KV pool"),
        Hint("--cache-prompt --no-cache-prompt --cache-reuse", "prefix_cache"),
        Hint("--prompt-cache --slot-save-path", "cache_dir"),
        Hint("-cb -nocb --cont-batching --no-cont-batching", "batching"),
        Hint("-lm --load-mode use_mmap", "mmap", "By default, weights that fit are copied"),
        Hint("-ngl --n-gpu-layers", "gpu_layers device"),
        Hint("-dev -mg --main-gpu", "device"),
        Hint("-sm -ts --split-mode --tensor-split", "tensor_parallel"),
        Hint("-mm", "mmproj", "A file beside the model is found by itself"),
        Hint("--image-max-tokens", "max_image_tokens"),
        Hint("--jinja --chat-template-file chat_format", "chat_template", "Jinja is always on"),
        Hint("--rope-scale --rope-freq-base --rope-freq-scale", "rope_scaling", _ROPE),
        Hint("--yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor", "rope_scaling", _ROPE),
        Hint("-md --model-draft --spec-draft-model --spec-type draft_model", "speculate"),
        Hint("--draft --draft-max --draft-min", "speculate", "Drafts find their own length"),
        Hint("-n --predict --n-predict", "max_new_tokens"),
        Hint("--temp", "temperature"),
        Hint("--repeat-penalty", "repetition_penalty"),
        Hint("--repeat-last-n", "penalty_window"),
        Hint("-s", "seed"),
        Hint("-l", "logit_bias"),
        Hint("-r --reverse-prompt", "stop"),
        Hint("-sp --special", "skip_special_tokens", "It has the opposite sense"),
        Hint("n_probs", "logprobs"),
        Hint("-j -jf json_schema --json-schema-file", _FORMAT),
        Hint("--grammar --grammar-file", "response_format", "Its type grammar takes GBNF"),
        Hint("--reasoning-budget", "thinking_budget"),
        Hint("-sys --system-prompt", "--system"),
        Hint("-no-cnv --no-conversation", "--raw"),
        Hint("-a --alias", "--name"),
        Hint("--cors-origins", "--allow-origin"),
        Hint("-p -f --prompt --file", "", "A prompt is an argument, or is piped in"),
        Hint("-i -cnv --interactive --conversation", "", "Use treadle chat"),
        Hint("-fa --flash-attn", "", "Attention always works that way"),
        Hint("--context-shift --keep", "", "A prompt must fit, and a reply ends at the limit"),
        Hint(
            "--typical --typical-p --mirostat --xtc-probability --dry-multiplier", "", _NO_SAMPLER
        ),
        Hint("--lora lora_path", "--adapter", "In Python, it is adapters"),
        Hint("--sleep-idle-seconds", "--keep-alive", "It is for treadle serve --on-demand"),
        Hint("--metrics", "", "The server always has /metrics"),
    ],
    "vLLM": [
        Hint("--max-model-len", "context"),
        Hint("--max-num-seqs", "max_active"),
        Hint("--max-num-batched-tokens --enable-chunked-prefill", "max_batch_tokens"),
        Hint(
            "--gpu-memory-utilization", "kv_cache_share", "It is a share of what the model leaves"
        ),
        Hint("--kv-cache-memory-bytes", "kv_cache_mib"),
        Hint("--num-gpu-blocks-override", "kv_cache_pages"),
        Hint("--block-size", "page_size"),
        Hint("--kv-cache-dtype", "kv_type"),
        Hint("--swap-space", "swap_mib", "It is in MiB, not GiB"),
        Hint("--cpu-offload-gb", "gpu_layers"),
        Hint("--enable-prefix-caching --no-enable-prefix-caching", "prefix_cache"),
        Hint("--scheduling-policy", "policy"),
        Hint("--async-scheduling", "overlap"),
        Hint("--enforce-eager", "decode_graphs prefill_graphs", "They have the opposite sense"),
        Hint("-tp --tensor-parallel-size", "tensor_parallel"),
        Hint("-dp --data-parallel-size", "--replicas --workers"),
        Hint("-q --quantization", "quantize --type", "A quantised checkpoint needs no option"),
        Hint("--speculative-config --speculative-model", "speculate"),
        Hint("--served-model-name", "--name"),
        Hint("--allowed-origins", "--allow-origin"),
        Hint("max_tokens max_completion_tokens", "max_new_tokens"),
        Hint("guided_json guided_regex guided_choice guided_grammar", _FORMAT),
        Hint("guided_decoding structured_outputs", _FORMAT),
        Hint("logits_processors", "logits_processor"),
        Hint("top_logprobs", "logprobs"),
        Hint("use_tqdm", "", "generate_batch takes progress_bar"),
        Hint("prompt_logprobs", "", "Use model.token_logprobs()"),
        Hint("sampling_params", "", "Give each option as a keyword"),
        Hint("stream", "", "Use model.stream()"),
        Hint("--enable-auto-tool-choice --tool-call-parser", "", "The chat template tells"),
        Hint("--reasoning-parser", "", "The chat template tells"),
        Hint("--trust-remote-code", "", "No code of a model's is ever run"),
        Hint("--enable-lora --lora-modules", "--adapter --adapter-dir"),
    ],
    "Ollama": [
        Hint("num_ctx", "context"),
        Hint("num_predict", "max_new_tokens"),
        Hint("num_thread", "threads"),
        Hint("num_batch", "max_batch_tokens"),
        Hint("num_gpu", "gpu_layers device"),
        Hint("format", _FORMAT),
        Hint("think", "reasoning_effort chat_template_kwargs"),
        Hint("--verbose", "--stats"),
        Hint("options", "", "Give each option as a keyword"),
        Hint("keep_alive --keepalive", "--keep-alive", "It is for treadle serve --on-demand"),
    ],
    "Transformers": [
        Hint("torch_dtype", "dtype"),
        Hint("device_map", "device gpu_layers"),
        Hint("tp_plan tp_size", "tensor_parallel"),
        Hint("load_in_4bit load_in_8bit quantization_config", "quantize"),
        Hint("attn_implementation", "kernels"),
        Hint("assistant_model prompt_lookup_num_tokens", "speculate"),
        Hint("max_length", "max_new_tokens", "It does not count the prompt"),
        Hint("min_new_tokens min_length", "min_tokens", "It does not count the prompt"),
        Hint("do_sample", "temperature", "0 is greedy, and any other samples"),
        Hint("num_return_sequences", "n"),
        Hint("stop_strings", "stop"),
        Hint("eos_token_id", "eos_token_ids stop_token_ids"),
        Hint("suppress_tokens bad_words_ids sequence_bias", "logit_bias", "It takes single tokens"),
        Hint("output_scores output_logits", "logprobs"),
        Hint("enable_thinking", "reasoning_effort chat_template_kwargs"),
        Hint("streamer", "", "Use model.stream()"),
        Hint("num_beams", "", "There is no beam search"),
        Hint("pad_token_id attention_mask", "", "Nothing is padded"),
    ],
    "Transformers' continuous batching": [
        Hint("block_size", "page_size"),
        Hint("num_blocks num_sectors", "kv_cache_pages"),
        Hint("max_memory_percent", "kv_cache_share"),
        Hint("max_requests_per_batch", "max_active"),
        Hint("allow_block_sharing", "prefix_cache"),
        Hint("scheduler_type", "policy"),
        Hint("safety_margin", "admission_margin", "It is in pages"),
        Hint("cpu_offload_space", "swap_mib", "It is capped by the free memory"),
        Hint("return_logprobs", "logprobs"),
        Hint("use_async_batching", "overlap"),
        Hint("use_cuda_graph", "decode_graphs prefill_graphs"),
        Hint("q_padding_interval_size", "decode_padding prefill_padding"),
        Hint("default_compile_level", "compile_level"),
        Hint("cpu_group_timeout", "rank_timeout"),
        Hint("disable_nccl_graph_mixing", "", "Set NCCL's own NCCL_GRAPH_MIXING_SUPPORT=0"),
        Hint(
            "max_blocks_per_request kv_padding_interval_size auto_switch_to_flash",
            note="The fused kernels always read the page tables in place",
        ),
        Hint(
            "per_request_processors drop_unsupported_processors",
            note="Every option is per request, and an unknown one is an error",
        ),
    ],
}


def option_hint(name: str, known: Collection[str], other_call: str, others: Iterable[str]) -> str:
    """What to tell a Python caller whose option is not `known`. `other_call` takes the `others`."""
    hint = hint_for(name, others) or Hint(name, " ".join(misspelled(name, known)))
    ours, note = hint.ours.split(), hint.note
    options = [each for each in ours if not each.startswith("-")]
    if meant := [each for each in options if each in known]:
        return f"did you mean {' or '.join(meant)}? {note}".rstrip()
    if ours:
        place = f"{other_call} takes {options[0]}" if options else f"the commands take {ours[0]}"
        return f"{place}. {note}" if note else place
    return note[0].lower() + note[1:] if note else "docs/python.md lists them"


def hint_for(name: str, own_names: Iterable[str] = ()) -> Hint | None:
    """The hint for a flag or an option. A name of ours, here or in `own_names`, leads to itself."""
    hints, wanted = [hint for table in TABLES.values() for hint in table], _plain(name)
    if found := next((each for each in hints if wanted in map(_plain, each.theirs.split())), None):
        return found
    ours = " ".join([*own_names, *(hint.ours for hint in hints)]).split()
    return next((Hint(name, each) for each in ours if _plain(each) == wanted), None)


def misspelled(name: str, known: Collection[str]) -> list[str]:
    """The known name that `name` may be a slip for. A looser likeness would mislead."""
    return difflib.get_close_matches(name, known, n=1, cutoff=0.8)


def as_flag(name: str) -> str:
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def _plain(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")
