"""How much memory requests may take on this device, and the kernel's limit that holds a process to it.

What a request needs cannot be told from its size: a small file may be a huge picture, and a graph's working memory may
be any multiple of its input. So a worker is not asked to estimate. Past its limit an allocation fails before a byte of
it is touched, and the request is refused.
"""

import sys

from agent.host import usage

if sys.platform == "win32":
    from agent.host.windows import memory as _system
else:
    from agent.host.linux import memory as _system

_MOST_TENSOR_BYTES = 256 << 20
# However full it is, a process must be able to answer small requests.
_LEAST_ROOM = 64 << 20


def max_request(stated: int | None) -> int:
    """The most tensor bytes in one request. The supervisor may hold six such requests at once."""
    return stated or min(usage.total_memory() // 16, _MOST_TENSOR_BYTES)


def for_requests(stated_max_request: int | None) -> int:
    """What a child may take for its work. Whoever raises `max_request` raises this with it."""
    return max(usage.total_memory() // 3, 5 * max_request(stated_max_request))


class GrowthLimit(_system.AllocationLimit):
    """Within `with`, an allocation fails if it takes this process more than `size` past what it held at first.

    It is for work that can be refused. Reading a frame or sending an answer cannot be, and must stay outside it.

    The kernel counts what is allocated, and malloc keeps much that has been freed. So the room shrinks with use, until
    `renew` measures it again by the memory that the process really holds.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._most_held = usage.own_memory() + size
        self.renew()

    def make_room(self) -> None:
        usage.give_back_memory()
        self.renew()

    def renew(self) -> None:
        # Other programs and other models have their needs too.
        room = min(self._most_held - usage.own_memory(), usage.free_memory() * 2 // 3)
        self.set_size(usage.own_data() + max(room, _LEAST_ROOM))


def for_worker(share: int) -> int:
    """How much a proved worker may grow: `share`, and whatever the proof took and gave back, as any request may."""
    return share + usage.own_peak_memory() - usage.own_memory()
