"""Carries the `columns` and `sample_rate` of model.toml's inputs into the signatures, whatever the model's source."""

from collections.abc import Sequence

from msgspec.structs import replace

from agent.media.columns import example_of
from model_contracts.config import ModelConfig
from model_contracts.errors import ContractError
from model_contracts.tensors import Signature, TensorSpec


def with_columns_and_rates(signatures: Sequence[Signature], config: ModelConfig) -> tuple[Signature, ...]:
    """model.toml's [inputs] are those of the graph's first signature."""
    declared = {each.name: each for each in config.inputs}

    def completed(spec: TensorSpec) -> TensorSpec:
        if spec.name not in declared:
            return spec
        return replace(spec, columns=declared[spec.name].columns, sample_rate=declared[spec.name].sample_rate)

    first = [replace(each, inputs=tuple(map(completed, each.inputs))) for each in signatures[:1]]
    return (*first, *signatures[1:])


def check_columns(signatures: Sequence[Signature]) -> None:
    for spec in (spec for signature in signatures for spec in signature.inputs if spec.columns):
        if example_of(spec, len(spec.columns)) is None:
            raise ContractError(
                f"model.toml: input {spec.name!r} is {spec}, which {len(spec.columns)} columns do not fill. "
                "Name one for each value of a row."
            )
