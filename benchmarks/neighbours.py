"""Measures what one served model costs another: while it loads, unloads and generates.

python -m benchmarks.neighbours    (both models must be on this machine)
"""

import argparse
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server, wait_for
from treadle.system.machine import default_threads

STEADY = {"model": "steady", "prompt": "Once upon a time", "ignore_eos": True}


def longest_gaps(server, phases):
    """The longest silence of a stream during each phase, and that phase's length, in seconds."""
    arrivals, spans, stop = [], {}, threading.Event()

    def read():
        body = STEADY | {"stream": True, "max_tokens": -1}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            for _ in response.iter_raw():
                arrivals.append(time.monotonic())
                if stop.is_set():
                    return

    reader = threading.Thread(target=read)
    reader.start()
    wait_for(lambda: arrivals)
    for name, phase in phases.items():
        started = time.monotonic()
        phase()
        spans[name] = started, time.monotonic()
    stop.set()
    reader.join()
    pairs = list(itertools.pairwise(arrivals))
    return {
        name: (max(b - a for a, b in pairs if b > start and a < end), end - start)
        for name, (start, end) in spans.items()
    }


def seconds_to_generate(server, names, tokens, at_once):
    def generate(name):
        body = STEADY | {"model": name, "max_tokens": tokens}
        server.http.post("/v1/completions", json=body).raise_for_status()

    started = time.monotonic()
    with ThreadPoolExecutor(len(names) if at_once else 1) as clients:
        list(clients.map(generate, names))
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steady", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a source")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a name")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    flags = "-m", args.steady, "--name", "steady", "--speculate", "none", "--threads", args.threads
    with Server("--on-demand", *flags) as server:

        def keep(duration):
            body = {"model": args.other, "keep_alive": duration}
            server.http.post("/api/generate", json=body).raise_for_status()

        phases = {"alone": lambda: time.sleep(1), "load": lambda: keep(-1)}
        phases["unload"] = lambda: keep(0)
        for _ in range(args.repeats):
            for name, (gap, length) in longest_gaps(server, phases).items():
                print(f"{name}: {length:.2f} s, with a longest gap of {gap * 1000:.0f} ms")
        keep(-1)
        for at_once in (False, True) * args.repeats:
            seconds = seconds_to_generate(server, ["steady", args.other], args.tokens, at_once)
            print(f"a reply of each, {'at once' if at_once else 'in turn'}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
