"""What the bulk benchmarks share: weighing process trees while they work, and writing their table."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import REPO

_MANUAL = REPO / "docs/bulk.md"
_END = "<!-- End of what is written. -->"


@dataclass
class Cost:
    seconds: float = 0
    # The most that all the processes held at one time. Shared memory counts as anonymous, once for each that maps it.
    anonymous: int = 0
    resident: int = 0


def family(pid: int) -> list[int]:
    found = [pid]
    for member in found:
        for children in Path(f"/proc/{member}/task").glob("*/children"):
            with suppress(OSError):
                found += map(int, children.read_text().split())
    return found


def _weigh(pids: Iterable[int]) -> tuple[int, int]:
    sizes = dict.fromkeys(("RssAnon:", "RssShmem:", "RssFile:"), 0)
    for pid in pids:
        with suppress(OSError):
            for words in map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines()):
                if words[0] in sizes:
                    sizes[words[0]] += int(words[1]) * 1024
    return sizes["RssAnon:"] + sizes["RssShmem:"], sum(sizes.values())


@contextmanager
def measured(pids: Callable[[], Iterable[int]]) -> Iterator[Cost]:
    cost, done = Cost(), threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with suppress(OSError):
                anonymous, resident = _weigh(pids())
                cost.anonymous, cost.resident = max(cost.anonymous, anonymous), max(cost.resident, resident)

    (watcher := threading.Thread(target=watch)).start()
    began = time.perf_counter()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - began
        done.set()
        watcher.join()


def publish(target: str, figures: str, machine: dict, *, update_docs: bool) -> None:
    text = f"{figures}\n\nMeasured on {machine['date']}, on {machine['cores']} cores of {machine['cpu']}."
    if machine["busy_cores"] > 0.2:
        text += f" **Other programs were using {machine['busy_cores']:.1f} cores, so these figures are rough.**"
    print(text)
    if update_docs:
        begin = f"<!-- Written by `make {target} BENCH=--update-docs`. -->"
        before, after = _MANUAL.read_text().split(begin)
        _MANUAL.write_text(f"{before}{begin}\n\n{text}\n\n{_END}{after.partition(_END)[2]}")
