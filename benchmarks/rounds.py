"""Times contenders in turn, since a machine's speed drifts."""

import platform
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from treadle.backends.cpu import instruction_set
from treadle.backends.cpu.peaks import int8_peak, memory_bandwidth


def alternate(contenders, work, rounds):
    """{measure: {contender: its speed in each round}}, each contender at its best setting.

    A setting is dropped once it is clearly slower in every measure: by a fifth after one round, or
    by a tenth over two.
    """
    settings = {name: each.settings for name, each in contenders.items()}
    runs = defaultdict(list)
    for done in range(rounds):
        for name, contender in contenders.items():
            for setting in settings[name]:
                time.sleep(0.05)  # lets the other engine's threads fall asleep
                runs[name, setting].append(work.speeds(*contender.run(work, setting)))
            settings[name] = _near_best(
                {s: runs[name, s] for s in settings[name]}, 0.9 if done else 0.8
            )
    return {
        measure: {
            name: max(([run[measure] for run in runs[name, s]] for s in kept), key=median)
            for name, kept in settings.items()
        }
        for measure in work.speeds(1, 1)
    }


def _near_best(runs, share):
    speeds = {s: {m: median(run[m] for run in own) for m in own[0]} for s, own in runs.items()}

    def is_near(own):
        return any(own[m] > share * max(other[m] for other in speeds.values()) for m in own)

    return [setting for setting, own in speeds.items() if is_near(own)]


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def row(*cells):
    return f"| {' | '.join(cells)} |"


def heading(*cells):
    return f"{row(*cells)}\n{'|---' * len(cells)}|"


def processor_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def hardware(threads):
    return (
        f"{processor_name()}, {threads} threads, {instruction_set()}, "
        f"{memory_bandwidth(threads)[0] / 1e9:.0f} GB/s, "
        f"{int8_peak(threads) / 1e9:,.0f} G int8 products/s"
    )
