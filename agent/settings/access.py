"""How to reach and authenticate to a store."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from agent.errors import UsageError
from model_contracts.errors import ContractError
from model_contracts.text import decode_text

_ASSIGNMENT = re.compile(r"(?:export\s+)?(\w+)\s*=\s*([\"']?)(.*)\2")


@dataclass(frozen=True)
class Access:
    credentials: Path | None = None
    anonymous: bool = False
    instance_identity: bool = False
    ca_file: Path | None = None
    proxy: str | None = None
    # Bytes a second.
    rate_limit: int | None = None

    def variables(self) -> dict[str, str]:
        """The environment, overlaid with the credentials file. Names are in upper case."""
        found = {name.upper(): value for name, value in os.environ.items() if value}
        if self.credentials is None:
            return found
        try:
            text = decode_text(self.credentials.read_bytes(), str(self.credentials))
        except OSError as error:
            raise UsageError(f"Cannot read the credentials file {self.credentials}: {error.strerror}.") from None
        except ContractError as error:
            raise UsageError(str(error)) from None
        if text.lstrip().startswith("{"):
            return found | {"GOOGLE_SERVICE_ACCOUNT_KEY": text}
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if assignment := _ASSIGNMENT.fullmatch(line):
                found[assignment[1].upper()] = assignment[3]
            elif line and line != "[default]" and not line.startswith(("#", ";")):
                # Not quoted here, since it may be a secret.
                raise UsageError(f"{self.credentials}, line {number}: write one NAME=value a line.")
        return found
