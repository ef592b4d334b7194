"""Times contenders in turn, since a machine's speed drifts."""

import platform
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from treadle.backends.cpu import instruction_set
from treadle.measuring import memory_bandwidth


def alternate(contenders, work, rounds):
    """{measure: {contender: its speed in each round}}, each contender at its best setting.

    After the first round, settings that were clearly slower in every measure are dropped.
    """
    settings = {name: each.settings for name, each in contenders.items()}
    runs = defaultdict(list)
    for _ in range(rounds):
        for name, contender in contenders.items():
            for setting in settings[name]:
                time.sleep(0.05)  # lets the other engine's threads fall asleep
                runs[name, setting].append(work.speeds(*contender.run(work, setting)))
            settings[name] = _near_best({s: runs[name, s][0] for s in settings[name]})
    return {
        measure: {
            name: max(([run[measure] for run in runs[name, s]] for s in kept), key=median)
            for name, kept in settings.items()
        }
        for measure in work.speeds(1, 1)
    }


def _near_best(speeds):
    def is_near(own):
        return any(own[m] > 0.9 * max(other[m] for other in speeds.values()) for m in own)

    return [setting for setting, own in speeds.items() if is_near(own)]


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def row(*cells):
    return f"| {' | '.join(cells)} |"


def heading(*cells):
    return f"{row(*cells)}\n{'|---' * len(cells)}|"


def hardware(threads):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {threads} threads, {instruction_set()}, "
        f"{memory_bandwidth(threads) / 1e9:.0f} GB/s"
    )
