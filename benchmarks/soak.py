"""Keeps a server under mixed load, with cancels and reloads. Fails on any error or leak.

python -m benchmarks.soak [SOURCE] --minutes 60    (Linux: it reads /proc)
"""

import argparse
import itertools
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import treadle
from tests.support.server import Server, wait_for
from treadle.machine import default_threads

ROUTES = {  # the fields of the prompt and of the reply's length
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
    "/v1/completions": ("prompt", "max_tokens"),
}
FAILURES = ('data: {"error"', "event: error", "event: response.failed")
# From the first half of the run to the second. Thread pools and kept connections vary a little.
ALLOWED_GROWTH = {"MiB": 50, "threads": 4, "descriptors": 16}


def request(server, seed):
    chance = random.Random(seed)
    route = chance.choice(list(ROUTES))
    prompt, length = ROUTES[route]
    text = "Tell me about looms. " * chance.randrange(1, 12) + str(seed)
    body = {
        prompt: text if prompt == "prompt" else [{"role": "user", "content": text}],
        length: chance.randrange(1, 48),
        "stream": chance.random() < 0.7,
    }
    if prompt == "messages" and chance.random() < 0.2:
        body["conversation"] = server.http.post("/v1/conversations").json()["id"]
    if route == "/v1/chat/completions" and chance.random() < 0.2:
        body["response_format"] = {"type": "json_object"}
    lines = chance.randrange(20) if chance.random() < 0.25 else None  # after which it leaves
    with server.http.stream("POST", route, json=body) as response:
        response.raise_for_status()
        for line in itertools.islice(response.iter_lines(), lines):
            if line.startswith(FAILURES):
                raise SystemExit(f"request {seed} failed: {line}")


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "MiB": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024,
        "threads": int(re.search(r"Threads:\s*(\d+)", status)[1]),
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=treadle.DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    flags = "--threads", args.threads, "--kv-cache-mib", 32, "--conversation-seconds", 30
    seeds, samples = itertools.count(), []
    with Server("-m", args.source, *flags) as server, ThreadPoolExecutor(16) as clients:
        deadline = time.monotonic() + 60 * args.minutes
        while len(samples) < 5 or time.monotonic() < deadline:
            requests = [clients.submit(request, server, next(seeds)) for _ in range(64)]
            server.http.post("/admin/reload").raise_for_status()
            for each in requests:
                each.result()
            server.wait_until_idle()
            wait_for(lambda: server.metric("treadle_versions_loaded") == 1)
            samples.append(footprint(server.process.pid))
            print(
                f"{64 * len(samples)} requests, {len(samples)} reloads: {samples[-1]}", flush=True
            )
    settled = samples[1:]
    halves = settled[: len(settled) // 2], settled[len(settled) // 2 :]
    for name, allowed in ALLOWED_GROWTH.items():
        early, late = (median(sample[name] for sample in half) for half in halves)
        if late - early > allowed:
            raise SystemExit(f"{name} grew from {early} to {late}")
    print("No request failed, and nothing grew.")


if __name__ == "__main__":
    main()
