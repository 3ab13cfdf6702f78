import subprocess
import sys

import pytest

from agent.host import huge_pages
from tests.support.processes import environment

pytestmark = pytest.mark.linux

SCRIPT = """
import ctypes, mmap
from agent.host import huge_pages

def held():
    fields = dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))
    return int(fields["Anonymous:"]) >> 10, int(fields["AnonHugePages:"]) >> 10

full, sparse, trial = (mmap.mmap(-1, 20 << 20, mmap.MAP_PRIVATE) for _ in range(3))
full[:] = trial[:] = b"w" * len(full)
sparse[:: 1 << 20] = bytes(20)
try:
    trial.madvise(25)
except OSError:
    raise SystemExit
before = held()
huge_pages.gather()
assert full[:] == trial[:]
print(*before, *held())
"""


def test_what_is_in_memory_moves_to_huge_pages_and_takes_no_more():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment())
    if not printed or "[madvise]" not in huge_pages._SETTING.read_text():
        pytest.skip("this machine does not give huge pages on request")
    before, huge_before, after, huge_after = map(int, printed.split())
    assert huge_after - huge_before >= 16
    assert after - before <= 2
