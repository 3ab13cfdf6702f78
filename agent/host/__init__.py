"""All that belongs to one operating system: Linux, or 64-bit Windows.

Each module here is an interface. It says what both systems promise, holds what they share, and takes the rest from the
module of the same name in `linux` or `windows`. Those import no interface, and assert their `sys.platform`, so that
mypy checks each under its own `--platform`. The rest of the code uses only the interfaces' public names, and never asks
which system it is on. tests/host/test_boundary.py holds it to that.

    transport   sockets, passed descriptors, shared memory, and waiting on them
    spinning    waiting without sleeping, while calls come back to back
    sockets     listening, and who is calling
    spawning    starting a process
    children    watching and ending one
    sandbox     confining one; `gpu` lists what a GPU's worker must still reach
    usage       processor time and memory
    huge_pages  quicker memory for a worker's weights
    files       durable writes, and locks
    signals     requests to stop or reload
    users       the service's account
    service     the service manager
    conventions usual places, and commands for hints
    threads     the event loop, and blocking work beside it
"""
