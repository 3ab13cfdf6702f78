"""Converters for the optional engines. Each runs in a builder of its own, so its failure costs only its export."""

from pathlib import Path

from agent.builder.converters.frozen import freeze
from agent.builder.exports import reload_network
from agent.builder.faults import is_device_fault, summary
from agent.builder.materials import Report
from agent.wire.jobs import Stage
from model_contracts.build import read_build
from model_contracts.errors import ContractError


def convert(folder: Path, export: str, out: Path, report: Report) -> None:
    report(Stage("export"))
    build, network = read_build(folder).of_graph(), reload_network(folder / "tensorflow")
    out.mkdir(parents=True)
    signatures = (freeze(network, signature, build.findings[signature.name]) for signature in build.signatures)
    try:
        if export == "onnx":
            from agent.builder.converters.to_onnx import write_onnx

            write_onnx(signatures, out)
        else:
            from agent.builder.converters.to_stablehlo import write_stablehlo

            write_stablehlo(signatures, out, fp16=export == "xla-fp16")
    except Exception as error:
        if isinstance(error, ContractError) or is_device_fault(error):
            raise
        raise ContractError(f"Its converter refused the graph: {summary(error)[:300].rstrip('.')}.") from error
