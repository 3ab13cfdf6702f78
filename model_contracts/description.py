"""What callers are told of a version."""

import msgspec

from model_contracts.build import Build
from model_contracts.tensors import Signature


class Description(msgspec.Struct, frozen=True):
    version: int
    signatures: tuple[Signature, ...]
    # Of the default signature, by output name.
    labels: dict[str, list[str]] = {}
    # Those of the other signatures that have any, by signature name.
    other_labels: dict[str, dict[str, list[str]]] = {}
    # The signatures that answer a row alike in any company, so that callers may split and merge their requests.
    independent: tuple[str, ...] = ()


def describe(build: Build, version: int) -> Description:
    names = [signature.name for signature in build.signatures]
    # Nothing has probed what a hook does with its rows.
    hooked = {view.name for view in build.views if view.hooks}
    return Description(
        version,
        build.signatures,
        build.labels,
        {name: labels for name in names[1:] if (labels := build.labels_of(name))},
        tuple(name for name in names if build.findings[name].rows_independent and name not in hooked),
    )
