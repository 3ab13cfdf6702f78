"""All that belongs to one operating system: Linux, or 64-bit Windows.

Each module here is an interface. It says what both systems promise and holds what they share. Where they differ by more
than a line or two, it takes the rest from its namesake in `linux` or `windows`. Those import no interface, and assert
their `sys.platform`, so that mypy checks each under its own `--platform`. The rest of the code uses only the
interfaces' public names, and never asks which system it is on. tests/host/test_boundary.py holds it to that.

    transport   sockets, passed descriptors, shared memory, and waiting on them
    spinning    waiting without sleeping, while calls come back to back
    sockets     listening, and who is calling
    spawning    starting a process; `program` has our own command and clock, and `command_line` our arguments
    children    watching and ending one
    sandbox     confining one; `sandbox_spec` says how, and `gpu` lists what a GPU's worker must still reach
    usage       processor time and memory
    memory      the limits on what requests take
    huge_pages  quicker memory for a worker's weights; `mapped_pages` gives back what loading libraries took
    libraries   those that are not Python packages
    files       durable writes, and locks; `names` says which a system can hold
    disk        free room, and what a child's files take
    signals     requests to stop or reload
    users       the service's account
    service     the service manager
    conventions usual places, and commands for hints
    threads     the event loop, and blocking work beside it
"""
