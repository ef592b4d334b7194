"""Makes a server switch among three models under load. Fails on a lost request, or on a leak.

python -m benchmarks.switching --minutes 30    (Linux: it reads /proc)

The budget holds two of the models. They are small and random, since a leak grows with the number
of loads and requests, not with their cost. Each reply must be what the library gives.
"""

import argparse
import itertools
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import httpx

import treadle
from benchmarks.soak import footprint, judge
from tests.support.server import Server, wait_for
from tests.support.stores import Home

HOME = Home(Path.home() / ".cache/treadle/benchmarks/switching")
MODELS = FOLDER, GGUF, HYBRID = "folder", "gguf:q8_0", "hybrid"
BUDGET_MIB, POOL_MIB = 512, 16
CLIENTS, ROUND, TOKENS = 8, 48, 24
PROMPTS = [f"{'Tell me about looms. ' * count}Thread {count}." for count in range(1, 9)]
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS, OLLAMA = "/v1/completions", "/api/chat"
KEEP_ALIVES = [None] * 12 + [0, "50ms", "5m", "5m", -1, -1]


def build_models():
    """Two in LM Studio's folder, and one in Ollama's store. Gives their files, by name."""
    root, gguf = HOME.lmstudio / "models/soak", HOME.path / "model.gguf"
    if not HOME.ollama.exists():
        from tests.support.qwen3_5 import tiny_qwen3_5
        from tests.support.tiny import tiny_llama

        shape = {"vocab_size": 32_768, "hidden_size": 128, "intermediate_size": 256}
        tiny_llama(root / FOLDER, **shape)
        tiny_llama(HOME.path / "source", seed=1, **shape)
        tiny_qwen3_5(root / HYBRID)
        treadle.convert(HOME.path / "source", gguf, "q8_0")
        HOME.add_to_ollama(GGUF, gguf)
    return {FOLDER: root / FOLDER, GGUF: gguf, HYBRID: root / HYBRID}


def expected_replies(files):
    replies, options = {}, {"max_new_tokens": TOKENS, "temperature": 0}
    for name, path in files.items():
        with treadle.load(path, threads=1, kv_cache_mib=POOL_MIB) as model:
            for text in PROMPTS:
                said = [{"role": "user", "content": text}]
                replies[name, text, False] = model.generate(text, **options).text
                replies[name, text, True] = model.generate(said, thinking_budget=0, **options).text
    if len(set(replies.values())) < len(replies) / 2 or not all(replies.values()):
        raise SystemExit(f"these replies could not tell a wrong one from a right one: {replies}")
    return replies


def body_for(route, text):
    said, common = [{"role": "user", "content": text}], {"temperature": 0, "max_tokens": TOKENS}
    greedy = {"temperature": 0, "num_predict": TOKENS, "repeat_penalty": 1}
    return {
        CHAT: {"messages": said, "thinking_budget": 0, **common},
        MESSAGES: {"messages": said, **common},
        COMPLETIONS: {"prompt": text, **common},
        RESPONSES: {"input": said, "thinking_budget": 0, "store": False}
        | {"temperature": 0, "max_output_tokens": TOKENS},
        OLLAMA: {"messages": said, "think": False, "options": greedy},
    }[route]


def text_of(event):
    """What a body, or an event of a stream, adds to the reply, in any of the protocols."""
    match event:
        case {"error": error} if error:
            raise ValueError(error)
        case {"choices": [choice]}:
            message = choice.get("message") or choice.get("delta") or {}
            return choice.get("text") or message.get("content") or ""
        case {"message": {"content": str(text)}} | {"delta": {"text": text}} | {"delta": str(text)}:
            return text
        case {"output": parts} | {"content": parts}:
            return "".join(part.get("text") or text_of(part) for part in parts)
    return ""


def request(server, replies, seed):
    """Sends one, and gives how it ended."""
    chance = random.Random(seed)
    # Mostly a pair of models, which changes twice in a round, and sometimes the third.
    model = MODELS[(seed * 2 // ROUND + chance.choices(range(3), (10, 10, 1))[0]) % 3]
    route = chance.choice([CHAT, MESSAGES, RESPONSES, COMPLETIONS, OLLAMA])
    text, streams, leaves = chance.choice(PROMPTS), chance.random() < 0.7, chance.random() < 0.2
    body = body_for(route, text) | {"model": model, "stream": streams}
    body["keep_alive"] = chance.choice(KEEP_ALIVES)
    expected = replies[model, text, route != COMPLETIONS]
    if route == CHAT and chance.random() < 0.1:  # a grammar's processes must end with the model
        body["guided_choice"] = [expected := str(seed)]
    patience = {"read": chance.choice([0.005, 0.05, 0.5])} if leaves else {}
    timeout = httpx.Timeout(server.http.timeout.read, **patience)
    try:
        with server.http.stream("POST", route, json=body, timeout=timeout) as response:
            if response.status_code != 200:
                raise ValueError(response.read())
            lines = [*itertools.islice(response.iter_lines(), 3 if leaves else None)]
        if leaves:
            return "left"
        data = (line.removeprefix("data: ") for line in lines)
        reply = "".join(text_of(json.loads(each)) for each in data if each.startswith("{"))
        if reply != expected:
            print(f"request {seed} to {model} at {route} got {reply!r}, not {expected!r}")
            return "wrong"
    except (httpx.HTTPError, ValueError) as error:
        if leaves and isinstance(error, httpx.ReadTimeout):
            return "left"
        print(f"request {seed} to {model} at {route} was lost: {error!r}")
        return "lost"
    return "right"


def family_footprint(pid):
    """Of a process and its children together."""
    total = Counter()
    with suppress(OSError, TypeError):  # it has just ended
        total.update(footprint(pid), processes=1)
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                for child in children.read_text().split():
                    total.update(family_footprint(child))
    return total


def models_loaded(server):
    return len(server.http.get("/api/ps").json()["models"])


def unload_all(server):
    for name in MODELS:
        server.http.post("/api/generate", json={"model": name, "keep_alive": 0}).raise_for_status()
    return not server.metric("treadle_memory_reserved_bytes")


def soak(server, replies, minutes, rest):
    """Each round ends with no model loaded, so that its samples can be compared."""
    seeds, endings, samples, peak = itertools.count(), Counter(), [], 0
    pid, deadline = server.process.pid, time.monotonic() + 60 * minutes
    with ThreadPoolExecutor(CLIENTS) as clients:
        while len(samples) < 4 or time.monotonic() < deadline:
            requests = [clients.submit(request, server, replies, next(seeds)) for _ in range(ROUND)]
            while wait(requests, 0.2).not_done:
                peak = max(peak, family_footprint(pid)["MiB"])
                if models_loaded(server) == len(MODELS):
                    raise SystemExit("All three models are loaded, in a budget for two.")
            endings.update(each.result() for each in requests)
            wait_for(lambda: unload_all(server))
            time.sleep(rest)
            samples.append(dict(family_footprint(pid)))
            loads = server.metric("treadle_loads_total")
            print(f"{loads:g} loads, {dict(endings)}, peak {peak} MiB: {samples[-1]}", flush=True)
    return endings, samples, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rest", type=float, default=0, help="seconds between rounds")
    args = parser.parse_args()
    files = build_models()
    pool = {"kv_cache_mib": POOL_MIB, "tokenizer_process": True}
    sizes = [treadle.plan_memory(path, 2**40, **pool).size / 2**20 for path in files.values()]
    if not sum(sizes) - min(sizes) <= BUDGET_MIB < sum(sizes):
        raise SystemExit(f"the budget must hold two of the models, which take {sizes} MiB")
    replies = expected_replies(files)
    stores = {"HOME": HOME.path, "OLLAMA_MODELS": HOME.ollama, "HF_HUB_CACHE": HOME.path / "hub"}
    flags = "--on-demand", "--memory-budget-mib", BUDGET_MIB, "--kv-cache-mib", POOL_MIB
    with Server(*flags, env={name: str(path) for name, path in stores.items()}) as server:
        endings, samples, peak = soak(server, replies, args.minutes, args.rest)
    print(f"{endings.total()} requests: {endings['lost']} lost, {endings['wrong']} wrong")
    judge(samples)
    if endings["lost"] or endings["wrong"]:
        raise SystemExit("Requests failed.")
    if peak > samples[0]["MiB"] + BUDGET_MIB:
        raise SystemExit(f"At {peak} MiB, the models took more than their budget.")
    print("No request failed, the budget held, and nothing grew by more than is allowed.")


if __name__ == "__main__":
    main()
