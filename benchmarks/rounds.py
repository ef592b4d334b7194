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

    A first round, which is not counted, drops the settings that are clearly slower everywhere.
    """
    entries = []
    for name, each in contenders.items():
        tried = {s: _speeds(each, work, s) for s in each.settings} if each.settings[1:] else {}
        entries += [(name, s) for s in each.settings if not tried or _is_near_best(s, tried)]
    results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for _ in range(rounds):
        for name, setting in entries:
            for measure, speed in _speeds(contenders[name], work, setting).items():
                results[measure][name][setting].append(speed)
    return {
        measure: {name: max(settings.values(), key=median) for name, settings in names.items()}
        for measure, names in results.items()
    }


def _speeds(contender, work, setting):
    time.sleep(0.1)  # lets the other engine's threads fall asleep
    return work.speeds(*contender.run(work, setting))


def _is_near_best(setting, tried):
    return any(
        speed > 0.9 * max(other[measure] for other in tried.values())
        for measure, speed in tried[setting].items()
    )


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
