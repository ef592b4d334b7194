"""Scores three local tasks, through the server and through Transformers on the folder given."""

import json
import sys
from functools import partial
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager
from scenario import URL, report

EOS = 2
WORDS = ["warp", "weft", "heddle", "reed", "shuttle", "bobbin", "treadle", "beam", "naïve 织"]
rows = [
    {"question": f"After the {a} is the", "choices": [b, c, d], "label": number % 3}
    for number, (a, b, c, d) in enumerate(WORDS[at : at + 4] for at in range(6))
]
Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
DATA = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
    "test_split": "test",
    "doc_to_text": "question",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 24, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


def evaluate(kind, **arguments):
    found = lm_eval.simple_evaluate(
        kind,
        arguments,
        tasks=[{"task": name, **DATA, **task} for name, task in TASKS.items()],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    scores = {
        metric["metric"]: found["results"][name][f"{metric['metric']},none"]
        for name, task in TASKS.items()
        for metric in task["metric_list"]
    }
    answers = {name: [row["filtered_resps"] for row in found["samples"][name]] for name in TASKS}
    return {"scores": scores, **answers}


served = partial(evaluate, "local-completions", model="random", base_url=f"{URL}/v1/completions")
reference = partial(evaluate, "hf", pretrained=sys.argv[1], device="cpu")
# At its defaults, lm-eval adds no BOS through a server. To score a whole text it then begins with
# the EOS, since it takes this BOS's id, 0, for none.
report(
    without_bos=[served(), reference(add_bos_token=False, prefix_token_id=EOS)],
    with_bos=[
        served(tokenizer=sys.argv[1], tokenizer_backend="huggingface", add_bos_token=True),
        reference(),
    ],
)
