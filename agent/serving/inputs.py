"""Checks a request against a signature, and says what was expected."""

from collections.abc import Sequence

from agent.errors import InvalidInput, NotFound
from agent.ipc.frames import Tensors
from model_contracts.errors import ContractError, suggest
from model_contracts.tensors import FREE, STRING, Signature, Tensor, TensorSpec, layout_of


def find_signature(signatures: Sequence[Signature], name: str | None) -> Signature:
    if not name:
        return signatures[0]
    for signature in signatures:
        if signature.name == name:
            return signature
    raise NotFound(f"The model has no signature {name[:100]!r}. {suggest(name[:100], (s.name for s in signatures))}")


def check_inputs(signature: Signature, tensors: Tensors, *, in_stream: bool = False) -> dict[str, Tensor]:
    """The tensors by input name. One with no name stands for the only input."""
    if signature.state and not in_stream:
        # Answering from the initial state would be silently wrong for every chunk but a recording's first.
        raise InvalidInput(
            "The model carries state from call to call, so it answers only in a stream. "
            "Use client.stream(name), or send a sequence_id over the Open Inference protocol."
        )
    specs = signature.inputs
    named = {specs[0].name: tensors[""]} if len(specs) == len(tensors) == 1 and "" in tensors else dict(tensors)
    if len(named) != len(specs) or any(spec.name not in named for spec in specs):
        expected = ", ".join(f"{spec.name!r} ({spec})" for spec in specs)
        got = ", ".join(repr(name[:100]) if name else "one with no name" for name in list(named)[:20]) or "none"
        raise InvalidInput(f"The model takes the inputs {expected}, but the request has {got}.")
    for spec in specs:
        _check(spec, named[spec.name])
    return named


def _check(spec: TensorSpec, tensor: Tensor) -> None:
    try:
        tensor.check()
    except ContractError as error:
        raise InvalidInput(f"Input {spec.name!r} must be {spec}, but {error}.") from None
    if spec.image and tensor.dtype == STRING != spec.dtype:
        rows = layout_of(spec).rows
        if len(tensor.shape) > 1 or rows not in (FREE, (*tensor.shape, 1)[0]):
            count = "" if rows == FREE else f"exactly {rows} "
            raise InvalidInput(f"Input {spec.name!r} takes a flat list of {count}images, not {list(tensor.shape)}.")
        return
    if (tensor.dtype == spec.dtype or (spec.image and tensor.dtype == "uint8")) and spec.fits(tensor.shape):
        return
    if spec.quantization and tensor.dtype == spec.quantization.dtype and spec.fits(tensor.shape):
        return
    if spec.image and tensor.dtype == "uint8" and _are_pictures(spec, tensor.shape):
        return
    also = f" (or {'' if spec.dtype == 'uint8' else 'uint8 pixels, or '}encoded images)" if spec.image else ""
    if spec.quantization:
        also += f" (or quantised, as {spec.quantization.dtype})"
    hint = ""
    if not spec.fits(tensor.shape) and spec.fits((1, *tensor.shape)):
        hint = " Add a batch axis. In NumPy that is array[None]."
    elif tensor.dtype == STRING != spec.dtype:
        hint = " To send image files, declare `image` for this input in model.toml."
    elif spec.image and tensor.dtype == "uint8" and len(tensor.shape) < 3:
        hint = " A file goes in a string tensor (BYTES), one element for each."
    elif spec.image and tensor.dtype == "uint8" != spec.dtype:
        rows = (layout := layout_of(spec)).rows
        channels = layout.channels
        hint = f" Pixels are shaped [{'count' if rows == FREE else rows}, height, width, {channels}]."
    elif spec.image and "int" in tensor.dtype and tensor.dtype not in ("uint8", spec.dtype):
        hint = " If these are pixels from 0 to 255, send them as uint8. Any other type would not be normalised."
    elif tensor.dtype != spec.dtype and STRING not in (tensor.dtype, spec.dtype):
        hint = f" Convert it to {spec.dtype}. In NumPy that is array.astype({spec.dtype!r})."
    raise InvalidInput(f"Input {spec.name!r} must be {spec}{also}, but is {tensor.dtype} {list(tensor.shape)}.{hint}")


def _are_pictures(spec: TensorSpec, shape: Sequence[int]) -> bool:
    """Of any size, since the worker fits them to the model's."""
    layout = layout_of(spec)
    return len(shape) == 4 and shape[3] == layout.channels and layout.rows in (FREE, shape[0])
