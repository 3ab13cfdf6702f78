"""A model as its callers see it: the description that they are given, and the changes that would break them."""

import sys
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from model_contracts.build import Build
from model_contracts.tensors import FREE, Signature, TensorSpec, layout_of
from model_contracts.views import View

# By the name of the graph's output. A class number that a numbered file skips has an empty label.
Labels = Mapping[str, Sequence[str]]


class Description(msgspec.Struct, frozen=True):
    version: int
    signatures: tuple[Signature, ...]
    # Of the default signature, by output name.
    labels: dict[str, list[str]] = {}
    # Those of the other signatures that have any, by signature name.
    other_labels: dict[str, dict[str, list[str]]] = {}
    # The signatures that answer a row alike in any company, so that callers may split and merge their requests.
    independent: tuple[str, ...] = ()
    # By signature name, the outputs that have no batch axis, such as a detector's boxes.
    unbatched: dict[str, tuple[str, ...]] = {}


def describe(build: Build, version: int) -> Description:
    names = [signature.name for signature in build.signatures]
    # Nothing has probed what a hook does with its rows.
    hooked = {view.name for view in build.views if view.hooks}
    proved = {name for name, found in build.findings.items() if found.rows_independent and not found.probed_only}
    other_labels = {name: build.labels_of(name) for name in names[1:]}
    unbatched = {signature.name: _unbatched(build, signature) for signature in build.signatures}
    return Description(
        version,
        build.signatures,
        labels=build.labels,
        other_labels={name: labels for name, labels in other_labels.items() if labels},
        independent=tuple(name for name in names if name in proved and name not in hooked),
        unbatched={name: outputs for name, outputs in unbatched.items() if outputs},
    )


def _unbatched(build: Build, signature: Signature) -> tuple[str, ...]:
    """The outputs that have no batch axis."""
    view = next((view for view in build.views if view.name == signature.name), View("", signature.name))
    # The graph's own name for each result. One that is computed from an output has none.
    sources = {result.name: result.of if result.kind == "tensor" else None for result in view.results}
    sources |= {name: None for names in view.detections.values() for name in names}
    found: set[str | None] = set()
    if not view.hooks:
        found |= _unbatched_in_cases(build, signature, view)
        found |= {sources.get(name, name) or "" for name in _lists_of_one_row(build, signature)}
    return tuple(spec.name for spec in signature.outputs if spec.is_list or sources.get(spec.name, spec.name) in found)


def _takes_one_picture(signature: Signature) -> bool:
    return any(spec.image and layout_of(spec).axes == "hwc" for spec in signature.inputs)


def _unbatched_in_cases(build: Build, signature: Signature, view: View) -> set[str]:
    """The graph's outputs whose first size, in some case, is neither 1 nor an input's number of rows."""
    found = set()
    for case in build.cases:
        # The cases of a signature with state are sequences.
        if case.samples.signature != view.of or signature.state:
            continue
        row_counts: set[tuple[int, ...]] = {(1,)}
        if not _takes_one_picture(signature):
            row_counts |= {tensor.shape[:1] for tensor in case.samples.inputs if tensor.shape}
        found |= {tensor.name for tensor in case.samples.outputs if tensor.shape[:1] not in row_counts}
    return found


def _lists_of_one_row(build: Build, signature: Signature) -> Iterator[str]:
    """In a model that takes one row, a free first axis is a list's, even if it had one entry in every case."""
    batch_sizes = {spec.shape and spec.shape[0] for spec in signature.inputs if spec.shape != ()}
    if not _takes_one_picture(signature) and batch_sizes != {1}:
        return
    labelled = build.labels_of(signature.name)
    for spec in signature.outputs:
        # A classifier's scores may have a free batch axis all the same.
        is_scores = spec.name in labelled and spec.holds_scores
        if spec.shape and spec.shape[0] == FREE and not is_scores:
            yield spec.name


def breaking_changes(
    old: Sequence[Signature],
    new: Sequence[Signature],
    old_labels: Labels | None = None,
    new_labels: Labels | None = None,
) -> list[str]:
    """What is not known is not held against the new model: a shape before it is built, or labels that are None."""
    changes = []
    growth = {}
    for output, before in (old_labels or {}).items():
        if new_labels is None:
            growth[len(before)] = sys.maxsize
            continue
        after = _labels_now(output, new, new_labels)
        change = _label_change(before, after)
        if change:
            changes.append(f"in the labels of output {output!r}, {change}" if after else f"output {output!r} {change}")
        else:
            growth[len(before)] = max(len(after), growth.get(len(before), 0))
    if not old or not new:
        return changes
    # Callers that name no signature get the first, whatever it is called.
    changes += _compare(old[0], new[0], growth)
    by_name = {signature.name: signature for signature in new}
    for signature in old[1:]:
        if signature.name not in by_name:
            changes.append(f"signature {signature.name!r} is gone")
        else:
            found = _compare(signature, by_name[signature.name], growth)
            changes += (f"in {signature.name!r}, {change}" for change in found)
    return changes


def _labels_now(output: str, signatures: Sequence[Signature], labels: Labels) -> Sequence[str]:
    is_seen = any(spec.name == output for signature in signatures for spec in signature.outputs)
    if output not in labels and not is_seen and len(labels) == 1:
        # It was renamed in the graph, where a declared signature hides that from callers.
        return next(iter(labels.values()))
    return labels.get(output, ())


def _label_change(old: Sequence[str], new: Sequence[str]) -> str | None:
    if not new:
        return "no longer has labels"
    for number, label in enumerate(old):
        now = new[number] if number < len(new) else ""
        if label and now != label:
            return f"class {number} changed from {label!r} to {now!r}" if now else f"class {number} ({label!r}) is gone"
    return None


def _before_growth(old: TensorSpec, new: TensorSpec, growth: Mapping[int, int]) -> TensorSpec:
    """`growth` leads from a count of labels to what it has become. Scores, and lists of the top few, grow with it."""
    if old.shape and new.shape and old.shape[-1] < new.shape[-1] <= growth.get(old.shape[-1], 0):
        return replace(new, shape=(*new.shape[:-1], old.shape[-1]))
    return new


def _compare(old: Signature, new: Signature, growth: Mapping[int, int]) -> Iterator[str]:
    for kind, before, after in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        if not before or not after:
            continue
        now = {spec.name: spec for spec in after}
        for spec in before:
            if spec.name not in now:
                yield f"{kind} {spec.name!r} is gone (it has {', '.join(map(repr, now))})"
                continue
            compared = now[spec.name] if kind == "input" else _before_growth(spec, now[spec.name], growth)
            if _narrowed(spec, compared, is_input=kind == "input"):
                yield f"{kind} {spec.name!r} changed from {spec} to {now[spec.name]}"
            elif spec.image and not now[spec.name].image:
                yield f"{kind} {spec.name!r} no longer takes images"
            elif spec.columns and now[spec.name].columns not in ((), spec.columns):
                yield f"{kind} {spec.name!r} has other columns, or has them in another order"
            elif spec.sample_rate and now[spec.name].sample_rate not in (None, spec.sample_rate):
                yield f"{kind} {spec.name!r} changed from {spec.sample_rate} Hz to {now[spec.name].sample_rate} Hz"
    # Only a model that has been run is known to have no state.
    if new.state and not old.state and old.inputs and any(spec.dtype for spec in old.outputs):
        yield "it now carries state, so callers would have to open a stream"
    if old.inputs and len(new.inputs) > len(old.inputs):
        added = {spec.name for spec in new.inputs} - {spec.name for spec in old.inputs}
        yield f"callers would have to send {', '.join(map(repr, sorted(added)))} too"


def _narrowed(old: TensorSpec, new: TensorSpec, *, is_input: bool) -> bool:
    if old.dtype and new.dtype and old.dtype != new.dtype:
        return True
    if old.shape is None or new.shape is None:
        return False
    if len(old.shape) != len(new.shape):
        return True
    # An input may not fix a size that was free. An output's free size is only what shape inference could not tell.
    return any(a != b and b != FREE and (is_input or a != FREE) for a, b in zip(old.shape, new.shape, strict=True))
