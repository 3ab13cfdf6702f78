"""The configuration file that a package installs: every setting, explained and commented out."""

import json
import textwrap
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from agent.errors import UsageError
from agent.host import conventions
from agent.settings import run

_HEADING = f"""\
# fieldmodel's settings. Set `store` and `root`, run `{conventions.RESTART}`, and check with `fieldmodel doctor`.
# After a later change, `{conventions.RELOAD}` is enough unless `fieldmodel status` then says otherwise.
# A relative path starts from this folder. The service cannot see {", ".join(conventions.HIDDEN_FROM_SERVICE)}.
"""
# The unit gives these.
_LEFT_OUT = ("state", "socket", *run.PASSED_BY_SYSTEMD)
_EXAMPLES = {
    "store": "https://example.com/models",
    "root": conventions.SERVICE_CONFIG.with_name("root.json").as_posix(),
    "http": "127.0.0.1:8501",
    "grpc": "127.0.0.1:8500",
    "reports": "s3://example-reports",
    "poll": 60,
    "device_id": "pump-17",
    "window": ["* 2-4 * * *"],
    "proxy": "http://proxy.example.com:3128",
    "delegate": "libedgetpu.so.1",
    "delegate_option": ["device=pci"],
    "delegate_device": ["/dev/apex_*"],
    "max_request": "256MiB",
    "rate_limit": "500k",
}
_EXAMPLES_OF_KINDS = {run.PATH: "/srv/example", run.SIZE: "1GiB", run.COUNT: 2, run.LABELS: ["name"]}


def commented() -> str:
    return "\n".join([_HEADING, *(_entry(item) for item in fields(run.Settings) if item.name not in _LEFT_OUT)])


def names_a_source(file: Path) -> bool:
    """False while the file is still to be filled in. One that is wrong has been."""
    try:
        return bool({"store", "model"} & run.gather({}, file).keys())
    except UsageError:
        return True


def _entry(item: Field[Any]) -> str:
    kind = item.metadata["kind"]
    shown = item.metadata["shown"]
    text = item.metadata["help"].replace(" Repeatable.", "").replace(" Repeat it for more.", " List any number.")
    # A default that can be written in TOML is its own example.
    plain = isinstance(item.default, int | float | str | tuple) and item.default != ()
    example = _EXAMPLES.get(item.name, item.default if plain else _EXAMPLES_OF_KINDS.get(kind, kind.metavar))
    if shown:
        text += f" Default: {shown}."
    elif not plain:
        text += " Default: none."
    comment = textwrap.fill(text, 120, initial_indent="# ", subsequent_indent="# ")
    return f"{comment}\n#{item.name} = {json.dumps(example)}\n"
