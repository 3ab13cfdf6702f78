"""A request whose whole body is one picture, as `curl --data-binary @photo.jpg` sends it to either protocol.

The answer is the protocol's usual one. A person reads it, so the best classes or the detections follow at its end,
where a terminal leaves them in view.
"""

import binascii
import json
import math
import re
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from agent.errors import InvalidInput
from agent.frontends import effort, values
from agent.frontends.gateway import Gateway, Target, signature_named
from agent.frontends.routes import HttpRequest
from agent.serving.plane import Answer
from model_contracts.build import Build
from model_contracts.detections import DetectionNames, detections_in
from model_contracts.tensors import STRING, Signature, Tensor, TensorSpec, pack_strings, unpack_strings
from model_contracts.views import DEFAULT_TOP

_SNIFFED = 256
# It need only tell a picture from JSON. The worker says if it is of a kind that cannot be read, such as HEIC.
_PICTURE = re.compile(rb"\xff\xd8|\x89PNG|BM|GIF8|P[1-6f]\s|RIFF|II[*+]|MM\0|\0\0\0.ftyp", re.DOTALL)
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_FILE_NAME = re.compile(rb"[^\0\r\n]{1,200}\.(jpe?g|png|webp|avif|gif|bmp|tiff?|p[bgnp]m)", re.IGNORECASE)
_HOW = "With curl, use --data-binary @FILE."
# An output with more class numbers than this is a mask.
_MOST_CLASS_NUMBERS = 100


class PictureAnswer(NamedTuple):
    answer: Answer
    signature: Signature
    # Members to add to the JSON object, each after a comma.
    summary: bytes


def says_picture(request: HttpRequest) -> bool:
    return request.headers.get("content-type", "").lower().startswith("image/")


async def is_picture(request: HttpRequest) -> bool:
    """The body counts for more than its Content-Type, which curl sets to a form's unless it is told otherwise."""
    start = await request.body.peek(_SNIFFED)
    if _JSON.match(start):
        return False
    if _PICTURE.match(start):
        return True
    if start.startswith(b"--") and request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise InvalidInput(f"The body is a form. Send the picture itself as the body. {_HOW}")
    if _FILE_NAME.fullmatch(start):
        raise InvalidInput(f"The body is the name of a file, and not its bytes. {_HOW}")
    return says_picture(request)


async def predict(gateway: Gateway, target: Target, request: HttpRequest) -> PictureAnswer:
    signature, top = _read_query(request.query)
    file = await request.body.read()
    return await gateway.on_one_version(target, partial(_predict, gateway, signature, top, file))


def _read_query(query: str) -> tuple[str | None, int]:
    given = dict(parse_qsl(query))
    signature = given.pop("signature", None)
    top = given.pop("top", str(DEFAULT_TOP))
    if given or not re.fullmatch("[0-9]{1,9}", top):
        raise InvalidInput("With a picture, the URL may have only signature=NAME and top=NUMBER after its '?'.")
    return signature, int(top)


async def _predict(
    gateway: Gateway, signature_name: str | None, top: int, file: memoryview, target: Target, build: Build
) -> PictureAnswer:
    signature = signature_named(build.signatures, signature_name)
    spec = _picture_input(signature, build.signatures)
    try:
        version, outputs, prediction_id, _ = await gateway.predict(
            target, signature, {spec.name: as_tensor(spec, file)}
        )
    except InvalidInput as error:
        if _PICTURE.match(file) and not re.search(rb"[\0\r\n]", file):
            raise InvalidInput(f"{error} It seems to have been sent as text, as by curl's -d. {_HOW}") from None
        raise
    labels = build.labels_of(signature.name)
    wanted = {name for names in detections_in(signature) for name in names}
    wanted.update(spec.name for spec in signature.outputs if _is_classes(spec, outputs[spec.name], labels))
    shown = {name: outputs[name] for name in wanted}
    summary = await gateway.convert(effort.of_tensors(shown.values()), summarise, signature, shown, labels, top)
    return PictureAnswer(Answer(version, dict(outputs), prediction_id), signature, summary)


def _takes_files(spec: TensorSpec) -> bool:
    """A graph may decode them itself."""
    return spec.image is not None or spec.dtype == STRING


def _takes_only_a_file(signature: Signature) -> bool:
    return len(signature.inputs) == 1 and _takes_files(signature.inputs[0])


def _picture_input(signature: Signature, signatures: Sequence[Signature]) -> TensorSpec:
    if _takes_only_a_file(signature):
        return signature.inputs[0]
    if any(map(_takes_files, signature.inputs)):
        fixes = ['Send them all as JSON, with the picture as {"b64": "..."}.']
    else:
        fixes = ["Send JSON, or declare `image` for the input in model.toml."]
    suitable = [other.name for other in signatures if _takes_only_a_file(other)]
    if suitable:
        fixes.append(f"Or end the URL with ?signature=NAME, for one of: {', '.join(suitable)}.")
    takes = ", ".join(f"{spec.name!r} ({spec})" for spec in signature.inputs) or "no input"
    raise InvalidInput(f"The body is one picture, but the model takes {takes}. {' '.join(fixes)}")


def as_tensor(spec: TensorSpec, file: memoryview) -> Tensor:
    rank = len(spec.shape) if spec.dtype == STRING and spec.shape is not None else 1
    return Tensor(STRING, (1,) * rank, len(file).to_bytes(4, "little") + file)


def with_files_as_text(tensor: Tensor) -> Tensor:
    """A PNG result, in base64."""
    if tensor.dtype != STRING or tensor.data[4:8] != b"\x89PNG":
        return tensor
    texts = (binascii.b2a_base64(file, newline=False) for file in unpack_strings(tensor.data))
    return Tensor(STRING, tensor.shape, pack_strings(texts))


def _is_classes(spec: TensorSpec, tensor: Tensor, labels: dict[str, list[str]]) -> bool:
    if spec.name not in labels or tensor.dtype == STRING:
        return False
    count = math.prod(tensor.shape)
    return count == len(labels[spec.name]) if spec.holds_scores else count <= _MOST_CLASS_NUMBERS


def summarise(signature: Signature, outputs: dict[str, Tensor], labels: dict[str, list[str]], top: int) -> bytes:
    lists = {}
    detections = detections_in(signature)
    for names in detections:
        lists[names.boxes.removesuffix("boxes") + "detections"] = _detections(names, outputs)
    for spec in signature.outputs:
        if spec.name in outputs and not any(spec.name in names for names in detections):
            key = f"{spec.name}_top" if "top" in lists else "top"
            lists[key] = _classes(spec, outputs[spec.name], labels[spec.name], top)
    text = ""
    for key, items in lists.items():
        lines = ",".join(f"\n  {json.dumps(item, ensure_ascii=False)}" for item in items)
        text += f",\n{json.dumps(key)}: [{lines}\n]"
    return text.encode()


def _detections(names: DetectionNames, outputs: dict[str, Tensor]) -> list[dict[str, Any]]:
    boxes, scores, classes, labels, (count,) = (values.to_json(outputs[name]) for name in names)
    return [
        {
            "label": labels[index].decode(errors="replace"),
            "score": round(scores[index], 4),
            "class": classes[index],
            "box": [round(side, 1) for side in boxes[4 * index : 4 * index + 4]],
        }
        for index in range(count)
    ]


def _classes(spec: TensorSpec, tensor: Tensor, labels: list[str], top: int) -> list[dict[str, Any]]:
    numbers = values.unpack(tensor.dtype, tensor.data)
    if spec.holds_scores:
        best = values.best_places(numbers, top)
        return [{"label": labels[index], "score": float(f"{numbers[index]:.4g}"), "class": index} for index in best]
    classes = [int(number) for number in numbers if math.isfinite(number)]
    return [{"label": labels[each] if 0 <= each < len(labels) else str(each), "class": each} for each in classes]


def with_summary(text: bytes | AsyncIterator[bytes], summary: bytes) -> bytes | AsyncIterator[bytes]:
    """`text` is a JSON object."""
    if isinstance(text, bytes):
        return text.removesuffix(b"}") + summary + b"}\n"

    async def pieces() -> AsyncIterator[bytes]:
        last = b""
        async for piece in text:
            yield last
            last = piece
        yield last.removesuffix(b"}") + summary + b"}\n"

    return pieces()
