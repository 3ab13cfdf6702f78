"""What every command runs within: output that takes any text, and a message and an exit status for a failure."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from agent.cli.terminal import complain
from agent.errors import FieldmodelError, UsageError
from agent.host import conventions
from agent.store import urls
from model_contracts.errors import ContractError


@contextmanager
def as_command() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A label may hold letters that a device's locale lacks.
            stream.reconfigure(encoding=conventions.OUTPUT_ENCODING, errors="backslashreplace")
    try:
        yield
    except (FieldmodelError, ContractError) as error:
        complain(urls.without_secrets_of(sys.argv[1:], f"Error: {error}"))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        complain(f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
        sys.exit(1)
