"""Finds the changes between two releases that would break a program that calls the first."""

from collections.abc import Iterator, Sequence

from model_contracts.tensors import FREE, Signature, TensorSpec


def breaking_changes(old: Sequence[Signature], new: Sequence[Signature]) -> list[str]:
    """What is not known, as before a model has been built, is not held against it."""
    if not old or not new:
        return []
    # Callers that name no signature get the first, whatever it is called.
    changes = list(_compare(old[0], new[0]))
    by_name = {signature.name: signature for signature in new}
    for signature in old[1:]:
        if signature.name not in by_name:
            changes.append(f"signature {signature.name!r} is gone")
        else:
            changes += (f"in {signature.name!r}, {change}" for change in _compare(signature, by_name[signature.name]))
    return changes


def _compare(old: Signature, new: Signature) -> Iterator[str]:
    for kind, before, after in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        if not before or not after:
            continue
        now = {spec.name: spec for spec in after}
        for spec in before:
            if spec.name not in now:
                yield f"{kind} {spec.name!r} is gone (it has {', '.join(map(repr, now))})"
            elif _narrowed(spec, now[spec.name], is_input=kind == "input"):
                yield f"{kind} {spec.name!r} changed from {spec} to {now[spec.name]}"
            elif spec.image and not now[spec.name].image:
                yield f"{kind} {spec.name!r} no longer takes images"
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
