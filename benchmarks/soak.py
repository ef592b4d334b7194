"""Keeps a server under mixed load, with cancels and reloads. Fails on any error or leak.

python -m benchmarks.soak --minutes 30    (Linux: it reads /proc)

The model is tiny and random, since a leak grows with the number of requests, not with their cost.
"""

import argparse
import itertools
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

from tests.support.exchanges import WEATHER, WEATHER_FUNCTION, WEATHER_TOOL
from tests.support.pictures import data_url, noise
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.server import Server, wait_for

CLIENTS, ROUND = 16, 64  # a round of requests has one reload in its midst
ALLOWED_GROWTH = {"MiB": 8, "threads": 2, "descriptors": 4}  # from the second quarter to the last
MODELS = KEPT, RELOADED = "kept", "reloaded"  # a reload would hide a leak inside one engine
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS, GENERATE = "/v1/completions", "/generate"
LAST_EVENTS = {
    CHAT: "data: [DONE]",
    COMPLETIONS: "data: [DONE]",
    MESSAGES: "event: message_stop",
    RESPONSES: ("event: response.completed", "event: response.incomplete"),
}
FAILURES = ('data: {"error"', "event: error", "event: response.failed")
TOOLS = {
    CHAT: {"tools": [WEATHER_TOOL], "tool_choice": "required"},
    MESSAGES: {
        "tools": [{"name": "weather", "input_schema": WEATHER}],
        "tool_choice": {"type": "any"},
    },
    RESPONSES: {"tools": [{"type": "function", **WEATHER_FUNCTION}], "tool_choice": "required"},
}


def json_reply(route, schema):
    shape = {"type": "json_schema", "name": "reply", "schema": schema}
    return {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": shape}},
        MESSAGES: {"output_config": {"format": shape}},
        RESPONSES: {"text": {"format": shape}},
    }[route]


def body_for(server, route, seed, chance):
    text = "Tell me about looms. " * chance.randrange(1, 12) + str(seed)  # a shared prefix
    length = chance.randrange(1, 48)
    if route in (COMPLETIONS, GENERATE):
        return {"prompt": text, "max_tokens": length}
    if route == CHAT and chance.random() < 0.2:
        picture = {"type": "image_url", "image_url": {"url": data_url(noise(64, 64, seed))}}
        text = [picture, {"type": "text", "text": text}]
    said = [{"role": "user", "content": text}]
    if route == RESPONSES:
        body = {"input": said, "max_output_tokens": length, "thinking_budget": 4}
    else:
        body = {"messages": said, "max_tokens": length}
    if chance.random() < 0.2:  # it is left to expire
        body["conversation"] = server.http.post("/v1/conversations").json()["id"]
    # Every schema differs, so that a cache of grammars without a bound would show.
    return body | chance.choice([{}, {}, TOOLS[route], json_reply(route, {"enum": [seed, "a"]})])


def request(server, seed):
    """Sends one, and gives how it ended. Any failure is raised."""
    chance = random.Random(seed)
    route = chance.choice([*LAST_EVENTS, GENERATE])
    body = body_for(server, route, seed, chance) | {"model": chance.choice(MODELS)}
    leaves = chance.random() < 0.25
    if route == GENERATE or chance.random() < 0.3:
        timeout = httpx.Timeout(server.http.timeout.read, **{"read": 0.02} if leaves else {})
        try:
            response = server.http.post(route, json=body, timeout=timeout)
        except httpx.ReadTimeout:
            if leaves:
                return "left"
            raise
        check(response.status_code == 200, seed, response.text)
        return "whole"
    with server.http.stream("POST", route, json=body | {"stream": True}) as response:
        check(response.status_code == 200, seed, response.status_code)
        lines = [*itertools.islice(response.iter_lines(), chance.randrange(9) if leaves else None)]
    check(not any(line.startswith(FAILURES) for line in lines), seed, lines)
    check(leaves or any(line.startswith(LAST_EVENTS[route]) for line in lines), seed, lines)
    return "left" if leaves else "streamed"


def check(is_fine, seed, answer):
    if not is_fine:
        raise SystemExit(f"request {seed} failed: {answer}")


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "MiB": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024,
        "threads": int(re.search(r"Threads:\s*(\d+)", status)[1]),
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def judge(samples):
    """Compares medians. The first quarter is left out, since pools and caches fill in it."""
    quarter, grown = len(samples) // 4, []
    for name, allowed in ALLOWED_GROWTH.items():
        values = [sample[name] for sample in samples]
        early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        print(f"{name}: {early:g} in the second quarter, {late:g} in the last")
        grown += [name] if late - early > allowed else []
    if grown:
        raise SystemExit(f"These grew: {', '.join(grown)}")


def soak(server, minutes, rest):
    seeds, endings, samples = itertools.count(), Counter(), []
    deadline = time.monotonic() + 60 * minutes
    with ThreadPoolExecutor(CLIENTS) as clients:
        while len(samples) < 4 or time.monotonic() < deadline:
            requests = [clients.submit(request, server, next(seeds)) for _ in range(ROUND)]
            server.http.post("/admin/reload", json={"model": RELOADED}).raise_for_status()
            endings.update(each.result() for each in requests)
            wait_for(server.is_idle)
            wait_for(lambda: server.metric("treadle_versions_loaded") == len(MODELS))
            samples.append(footprint(server.process.pid))
            print(f"{len(samples)} reloads, {dict(endings)}: {samples[-1]}", flush=True)
            time.sleep(rest)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rest", type=float, default=0, help="seconds between rounds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny_qwen3_5(folder, vision=True)
        flags = [flag for name in MODELS for flag in ("-m", folder, "--name", name)]
        flags += ["--stored-responses-mib", 0.25]  # full within the first quarter
        with Server(*flags, "--kv-cache-mib", 32, "--conversation-seconds", 60) as server:
            samples = soak(server, args.minutes, args.rest)
    judge(samples)
    print("No request failed, and nothing grew by more than is allowed.")


if __name__ == "__main__":
    main()
