"""What trainers and devices agree on. The names exported here are supported; the submodules are private."""

from model_contracts.definition import Definition, KerasDefinition
from model_contracts.errors import ContractError

__all__ = ["ContractError", "Definition", "KerasDefinition"]
