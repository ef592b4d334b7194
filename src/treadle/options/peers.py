"""Our names for other engines' flags and options. docs/coming-from.md has the same tables."""

import difflib
from collections.abc import Collection
from typing import NamedTuple


class Row(NamedTuple):
    theirs: str  # names, with spaces between
    ours: str = ""  # likewise. Those with dashes are only flags
    note: str = ""


_FORMAT = "response_format --json-schema"
_ROPE = "It is JSON, as in config.json"
_NO_SAMPLER = "The filters are top-k, top-p and min-p"
TABLES = {
    "llama.cpp": [
        Row("-hf -hfr --hf-repo --hf-file model_path", "--model", "It takes owner/repo:Q4_K_M too"),
        Row("-t -tb --threads-batch n_threads n_threads_batch", "threads"),
        Row("-c --ctx-size n_ctx", "context", "It is for each request, and they share one KV pool"),
        Row("-np --parallel", "max_active", "It reserves nothing, so it rarely needs a change"),
        Row("-b -ub --batch-size --ubatch-size n_batch n_ubatch", "max_batch_tokens"),
        Row("-ctk -ctv --cache-type-k --cache-type-v type_k type_v", "kv_type"),
        Row("-cram --cache-ram", "kv_cache_mib", "Cached prefixes stay in the KV pool"),
        Row("--cache-prompt --no-cache-prompt --cache-reuse", "prefix_cache"),
        Row("--prompt-cache --slot-save-path", "cache_dir"),
        Row("-cb -nocb --cont-batching --no-cont-batching", "batching"),
        Row("-lm --load-mode use_mmap", "mmap", "By default, weights that fit are copied"),
        Row("-ngl --n-gpu-layers", "gpu_layers device"),
        Row("-dev -mg --main-gpu", "device"),
        Row("-sm -ts --split-mode --tensor-split", "tensor_parallel"),
        Row("-mm", "mmproj", "A file beside the model is found by itself"),
        Row("--image-max-tokens", "max_image_tokens"),
        Row("--jinja --chat-template-file chat_format", "chat_template", "Jinja is always on"),
        Row("--rope-scale --rope-freq-base --rope-freq-scale", "rope_scaling", _ROPE),
        Row("--yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor", "rope_scaling", _ROPE),
        Row("-md --model-draft --spec-draft-model --spec-type draft_model", "speculate"),
        Row("--draft --draft-max --draft-min", "speculate", "Drafts find their own length"),
        Row("-n --predict --n-predict", "max_new_tokens"),
        Row("--temp", "temperature"),
        Row("--repeat-penalty", "repetition_penalty"),
        Row("--repeat-last-n", "repetition_penalty", "It counts the whole prompt and reply"),
        Row("-s", "seed"),
        Row("-l", "logit_bias"),
        Row("-r --reverse-prompt", "stop"),
        Row("-sp --special", "skip_special_tokens", "It has the opposite sense"),
        Row("n_probs", "logprobs"),
        Row("-j -jf json_schema --json-schema-file", _FORMAT),
        Row("--grammar --grammar-file", "response_format", "Its type grammar takes GBNF"),
        Row("--reasoning-budget", "thinking_budget"),
        Row("-sys --system-prompt", "--system"),
        Row("-no-cnv --no-conversation", "--raw"),
        Row("-a --alias", "--name"),
        Row("--cors-origins", "--allow-origin"),
        Row("-p -f --prompt --file", "", "A prompt is an argument, or is piped in"),
        Row("-i -cnv --interactive --conversation", "", "Use treadle chat"),
        Row("-fa --flash-attn", "", "Attention always works that way"),
        Row("--context-shift --keep", "", "A prompt must fit, and a reply ends at the limit"),
        Row("--typical --typical-p --mirostat --xtc-probability --dry-multiplier", "", _NO_SAMPLER),
        Row("--lora lora_path", "", "Merge the adapter first"),
        Row("--sleep-idle-seconds", "", "A model stays loaded until it is closed"),
        Row("--metrics", "", "The server always has /metrics"),
    ],
    "vLLM": [
        Row("--max-model-len", "context"),
        Row("--max-num-seqs", "max_active"),
        Row("--max-num-batched-tokens --enable-chunked-prefill", "max_batch_tokens"),
        Row("--gpu-memory-utilization", "kv_cache_share", "It is a share of what the model leaves"),
        Row("--kv-cache-memory-bytes", "kv_cache_mib"),
        Row("--num-gpu-blocks-override", "kv_cache_pages"),
        Row("--block-size", "page_size"),
        Row("--kv-cache-dtype", "kv_type"),
        Row("--swap-space", "swap_mib", "It is in MiB, not GiB"),
        Row("--cpu-offload-gb", "gpu_layers"),
        Row("--enable-prefix-caching --no-enable-prefix-caching", "prefix_cache"),
        Row("--scheduling-policy", "policy"),
        Row("--async-scheduling", "overlap"),
        Row("--enforce-eager", "decode_graphs prefill_graphs", "They have the opposite sense"),
        Row("-tp --tensor-parallel-size", "tensor_parallel"),
        Row("-dp --data-parallel-size", "--replicas --workers"),
        Row("-q --quantization", "quantize --type", "A quantised checkpoint needs no option"),
        Row("--speculative-config --speculative-model", "speculate"),
        Row("--served-model-name", "--name"),
        Row("--allowed-origins", "--allow-origin"),
        Row("max_tokens max_completion_tokens", "max_new_tokens"),
        Row("guided_json guided_regex guided_choice guided_grammar", _FORMAT),
        Row("guided_decoding structured_outputs", _FORMAT),
        Row("logits_processors", "logits_processor"),
        Row("top_logprobs", "logprobs"),
        Row("use_tqdm", "", "generate_batch takes progress_bar"),
        Row("prompt_logprobs", "", "Use model.token_logprobs()"),
        Row("sampling_params", "", "Give each option as a keyword"),
        Row("stream", "", "Use model.stream()"),
        Row("--enable-auto-tool-choice --tool-call-parser", "", "The chat template tells"),
        Row("--reasoning-parser", "", "The chat template tells"),
        Row("--trust-remote-code", "", "No code of a model's is ever run"),
        Row("--enable-lora --lora-modules", "", "Merge the adapter first"),
    ],
    "Ollama": [
        Row("num_ctx", "context"),
        Row("num_predict", "max_new_tokens"),
        Row("num_thread", "threads"),
        Row("num_batch", "max_batch_tokens"),
        Row("num_gpu", "gpu_layers device"),
        Row("format", _FORMAT),
        Row("think", "reasoning_effort chat_template_kwargs"),
        Row("--verbose", "--stats"),
        Row("options", "", "Give each option as a keyword"),
        Row("keep_alive --keepalive", "", "A model stays loaded until it is closed"),
    ],
    "Transformers": [
        Row("torch_dtype", "dtype"),
        Row("device_map", "device gpu_layers"),
        Row("tp_plan tp_size", "tensor_parallel"),
        Row("load_in_4bit load_in_8bit quantization_config", "quantize"),
        Row("attn_implementation", "kernels"),
        Row("assistant_model prompt_lookup_num_tokens", "speculate"),
        Row("max_length", "max_new_tokens", "It does not count the prompt"),
        Row("min_new_tokens min_length", "min_tokens", "It does not count the prompt"),
        Row("do_sample", "temperature", "0 is greedy, and any other samples"),
        Row("num_return_sequences", "n"),
        Row("stop_strings", "stop"),
        Row("eos_token_id", "eos_token_ids stop_token_ids"),
        Row("suppress_tokens bad_words_ids sequence_bias", "logit_bias", "It takes single tokens"),
        Row("output_scores output_logits", "logprobs"),
        Row("enable_thinking", "reasoning_effort chat_template_kwargs"),
        Row("streamer", "", "Use model.stream()"),
        Row("num_beams", "", "There is no beam search"),
        Row("pad_token_id attention_mask", "", "Nothing is padded"),
    ],
    "Transformers' continuous batching": [
        Row("block_size", "page_size"),
        Row("num_blocks num_sectors", "kv_cache_pages"),
        Row("max_memory_percent", "kv_cache_share"),
        Row("max_requests_per_batch", "max_active"),
        Row("allow_block_sharing", "prefix_cache"),
        Row("scheduler_type", "policy"),
        Row("safety_margin", "admission_margin", "It is in pages"),
        Row("cpu_offload_space", "swap_mib", "It is capped by the free memory"),
        Row("return_logprobs", "logprobs"),
        Row("use_async_batching", "overlap"),
        Row("use_cuda_graph", "decode_graphs prefill_graphs"),
        Row("q_padding_interval_size", "decode_padding prefill_padding"),
        Row("default_compile_level", "compile_level"),
        Row("cpu_group_timeout", "rank_timeout"),
        Row("disable_nccl_graph_mixing", "", "Set NCCL's own NCCL_GRAPH_MIXING_SUPPORT=0"),
        Row(
            "max_blocks_per_request kv_padding_interval_size auto_switch_to_flash",
            note="The fused kernels always read the page tables in place",
        ),
        Row(
            "per_request_processors drop_unsupported_processors",
            note="Every option is per request, and an unknown one is an error",
        ),
    ],
}
# Named alike everywhere, but peers also take them where a model is loaded.
_OF_REQUESTS = "top_k top_p min_p presence_penalty frequency_penalty ignore_eos"


def row_for(name: str) -> Row | None:
    """By a flag or an option. One of our own names stands for itself."""
    rows, wanted = [row for table in TABLES.values() for row in table], _plain(name)
    if row := next((row for row in rows if wanted in map(_plain, row.theirs.split())), None):
        return row
    ours = " ".join([_OF_REQUESTS, *(row.ours for row in rows)]).split()
    return next((Row(name, each) for each in ours if _plain(each) == wanted), None)


def misspelled(name: str, known: Collection[str]) -> list[str]:
    """The known name that this may be. A looser likeness would mislead."""
    return difflib.get_close_matches(name, known, n=1, cutoff=0.8)


def as_flag(name: str) -> str:
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def _plain(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")
