"""Sends a server requests that could exhaust it, and reports what each cost it.

python -m benchmarks.overload    (Linux: it reads /proc)

Each case has a server of its own on loopback, under a cap on its memory and descriptors. The run
fails if a server dies, answers with a 5xx, or keeps /health or a refusal waiting too long.
"""

import argparse
import json
import math
import re
import resource
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

import treadle
from tests.support.commands import user
from tests.support.server import Server, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
REFUSAL_SECONDS, HEALTH_SECONDS = 0.2, 0.25
DESCRIPTORS, CLIENT_SECONDS = 512, 2


class Case(NamedTuple):
    name: str
    prepare: Callable  # given the vocabulary's size, it gives what to do to a server
    is_past_a_limit: bool = False


def posting(path, body):
    return partial(post, path, json.dumps(body, separators=(",", ":")).encode())


def post(path, data, server):
    response = server.http.post(path, content=data)
    return response.status_code, "" if response.is_success else response.json()["error"]["message"]


def chat(**fields):
    return posting(CHAT, {"messages": HELLO, "max_tokens": 1, **fields})


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chain(length):
    def link(number):
        following = {"next": {"$ref": f"#/$defs/d{number + 1}"}}
        return {"type": "object", "properties": following, "required": ["next"]}

    links = {f"d{number}": link(number) for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def wide(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


def tools(count):
    functions = [{"name": f"tool_{n}", "parameters": wide(3)} for n in range(count)]
    return [{"type": "function", "function": function} for function in functions]


def hundred_prompts(**fields):
    return posting(COMPLETIONS, {"prompt": ["Hello"] * 100, "max_tokens": 1, **fields})


def tokenizing(text):
    return posting("/tokenize", {"prompt": text * (2**22 // len(text.encode()))})


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=60)


def head(length):
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def chat_beside_a_crowd(server):
    crowd = json.dumps({"messages": HELLO, "n": 128, "ignore_eos": True}).encode()
    with connect(server) as other:
        other.sendall(head(len(crowd)) + crowd)
        wait_for(lambda: server.metric("treadle_requests_running"))
        before, started = server.metric("treadle_steps_total"), time.perf_counter()
        status, _ = chat()(server)
        seconds, steps = (
            time.perf_counter() - started,
            server.metric("treadle_steps_total") - before,
        )
        deep = server.http.get("/health?deep=true").status_code
    return max(
        status, deep
    ), f"its first token took {steps:.0f} steps, {seconds:.2f} s; deep health is {deep}"


def stalling(sent, server):
    count, logged = 2 * DESCRIPTORS, len("".join(server.log))
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(server)) for _ in range(count)]
        for client in clients:
            with suppress(ConnectionError):
                client.sendall(sent)
        status, _ = chat()(server)
        for client in clients:
            with suppress(ConnectionError):
                while client.recv(4096):
                    pass
    return (
        status,
        f"all {count} were closed; the log grew {len(''.join(server.log)) - logged} bytes",
    )


def at_once(count, send, server):
    with ThreadPoolExecutor(count) as pool:
        return max(pool.map(send, [server] * count))


CASES = [
    Case("1,000 chained $defs", lambda _: chat(**shaped(chain(1000)))),
    Case(
        "regex of 20,000 a?",
        lambda _: chat(response_format={"type": "regex", "pattern": "a?" * 20_000}),
        True,
    ),
    Case(
        "pattern of 20,000 a?",
        lambda _: chat(**shaped({"type": "string", "pattern": "a?" * 20_000})),
        True,
    ),
    Case("a million {} as messages", lambda _: chat(messages=[{}] * 10**6), True),
    Case("a million unknown keys", lambda _: chat(**{f"k{n}": 0 for n in range(10**6)}), True),
    Case("ten million ids", lambda _: posting("/detokenize", {"tokens": [20] * 10**7}), True),
    Case("299,000 unknown keys", lambda _: chat(**{f"k{n}": "" for n in range(299_000)}), True),
    Case("a prompt of 1 MB", lambda _: chat(messages=[user("A weaver. " * 100_000)]), True),
    Case("1,400,000 ids", lambda _: posting("/detokenize", {"tokens": [20] * 1_400_000})),
    Case(
        "100 prompts, full logit_bias",
        lambda size: hundred_prompts(logit_bias=dict.fromkeys(range(size), 1)),
    ),
    Case("100 prompts, large schema", lambda _: hundred_prompts(**shaped(wide(1000)))),
    Case(
        "/tokenize at its limit", lambda _: tokenizing("The weaver presses a treadle, 12 times. ")
    ),
    Case("/tokenize of one word", lambda _: tokenizing("a")),
    Case("100,000 messages", lambda _: chat(messages=HELLO * 100_000), True),
    Case("20,000 messages", lambda _: chat(messages=HELLO * 20_000)),
    Case(
        "20,000 messages, 8 at once", lambda _: partial(at_once, 8, chat(messages=HELLO * 20_000))
    ),
    Case("2,000 messages, 32 at once", lambda _: partial(at_once, 32, chat(messages=HELLO * 2000))),
    Case("10,000 tools", lambda _: chat(tools=tools(10_000)), True),
    Case("2,048 tools", lambda _: chat(tools=tools(2048))),
    Case("n: 128 beside a chat", lambda _: chat_beside_a_crowd),
    Case("silent connections", lambda _: partial(stalling, b"")),
    Case("half-sent bodies", lambda _: partial(stalling, head(100) + b'{"messages"')),
]


@contextmanager
def watching_health(url):
    """Gives a list that fills with the seconds that each check took, on a new connection."""
    waits, stop = [], threading.Event()

    def watch():
        with httpx.Client(trust_env=False, timeout=60, headers={"Connection": "close"}) as http:
            while not stop.wait(0.01):
                started = time.perf_counter()
                try:
                    http.get(f"{url}/health").raise_for_status()
                    waits.append(time.perf_counter() - started)
                except httpx.HTTPError:
                    waits.append(math.inf)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        wait_for(lambda: waits)
        yield waits
    finally:
        stop.set()
        watcher.join()


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def run(case, send, options):
    """Prints its row, and gives whether it kept within the bounds."""
    flags = "-m", options.model, "--kv-cache-mib", 512, "--client-seconds", CLIENT_SECONDS
    flags += "--threads", options.threads
    with Server(*flags, descriptors=DESCRIPTORS) as server:
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().vms + options.cap_mib * 2**20
        process.rlimit(resource.RLIMIT_AS, (cap, cap))
        chat(response_format={"type": "json_object"})(server)  # the first of each kind is slower
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the peak starts again
        before = peak_mib(process.pid)
        with watching_health(server.url) as waits:
            started, used = time.perf_counter(), sum(process.cpu_times()[:2])
            status, words = send(server)
            seconds, used = time.perf_counter() - started, sum(process.cpu_times()[:2]) - used
        grown = peak_mib(process.pid) - before
    is_late = case.is_past_a_limit and (status != 400 or seconds > REFUSAL_SECONDS)
    is_sound = status < 500 and not is_late and max(waits) <= HEALTH_SECONDS
    figures = f"{status} | {seconds:.2f} | {used:.2f} | {grown:.0f} | {max(waits):.3f}"
    print(f"| {case.name} | {figures} | {'' if is_sound else 'MISSED: '}{words[:90]} |", flush=True)
    return is_sound


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cap-mib", type=int, default=1536, help="beyond the idle server's")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--only", default="", help="a regex for the names of the cases")
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * DESCRIPTORS, most), most))
    size = treadle.load_tokenizer(options.model).vocab_size
    print("| Case | Status | Seconds | Server's CPU, s | Peak growth, MiB | Slowest /health, s | |")
    print("|---|---|---|---|---|---|---|")
    chosen = [case for case in CASES if re.search(options.only, case.name)]
    outcomes = [run(case, case.prepare(size), options) for case in chosen]
    raise SystemExit(not all(outcomes))


if __name__ == "__main__":
    main()
