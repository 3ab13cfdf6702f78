"""Notes, beside a .tflite file, which of its layers would gain from our own delegates."""

import mmap
from pathlib import Path

import msgspec

from agent.builder.exports.fused import fused_blocks
from agent.builder.exports.layers import Graph
from agent.builder.exports.winograd import winograd_layers
from model_contracts.build import FUSED_SUFFIX, WINOGRAD_SUFFIX


def write_hints(file: Path) -> None:
    with file.open("rb") as opened:
        # The map cannot be closed while the graph has views of it. It goes when they do.
        graph = Graph(memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)))
    hints = {WINOGRAD_SUFFIX: winograd_layers(graph), FUSED_SUFFIX: fused_blocks(graph)}
    for suffix, nodes in hints.items():
        if nodes:
            file.with_suffix(suffix).write_bytes(msgspec.json.encode(nodes))
