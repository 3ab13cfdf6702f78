"""The `predict` command: files in; labels for people, or JSON or arrays for scripts, out."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.options import Json, ModelName, Socket, connect
from agent.cli.terminal import complain, print_json, say
from agent.client import Prediction
from agent.errors import FieldmodelError, InvalidInput, ModelFailure, UsageError
from agent.host import files

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_VALUES_SHOWN = 10


def predict(
    name: ModelName,
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Images, .npy, or .npz with an array per input.")
    ],
    socket: Socket = None,
    as_json: Json = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the outputs as .npy, .npz or .json.")
    ] = None,
    signature: Annotated[str | None, typer.Option(metavar="NAME", help="Which signature to call.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many labels to give for each row.")] = 3,
) -> None:
    """Ask the daemon for predictions on files."""
    if output and output.suffix.lower() not in (".npy", ".npz", ".json"):
        raise UsageError("--output must end in .npy, .npz or .json.")
    results: list[dict[str, Any]] = []
    with connect(socket, timeout=3600) as client:
        about = client.describe(name)
        for path in paths:
            try:
                answer = client.predict(name, _read(path, _inputs(about, signature)), signature=signature)
            except (InvalidInput, ModelFailure) as error:
                complain(f"Error: {path}: {error}")
                results.append({"file": str(path), "error": str(error)})
                continue
            about = about if answer.version == about["version"] else client.describe(name)
            labels = about["labels"] if signature in (None, about["signatures"][0]["name"]) else {}
            results.append(_result(path, answer, labels, top))
            if not as_json and not output:
                _show(results[-1])
    answered = [result for result in results if "error" not in result]
    document = {"model": name, "version": answered[-1]["version"] if answered else None, "results": results}
    if as_json:
        print_json(_builtin(document))
    if len(answered) < len(results):
        if output:
            complain(f"{output} was not written, since its rows would not match the files.")
        raise typer.Exit(1)
    if output:
        _save(output, document)
        complain(f"Wrote {output}.")


def _inputs(about: dict[str, Any], signature: str | None) -> list[dict[str, Any]]:
    signatures = about["signatures"]
    return list(next((s for s in signatures if s["name"] == signature), signatures[0])["inputs"])


def _read(path: Path, specs: list[dict[str, Any]]) -> Any:
    import numpy as np

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{error.strerror}.") from None
    if path.suffix.lower() not in (".npy", ".npz") and not data.startswith(b"\x93NUMPY"):
        return [data]
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _fitted(loaded, specs[0])
        named = {spec["name"]: _fitted(loaded[spec["name"]], spec) for spec in specs if spec["name"] in loaded}
        return named or (_fitted(loaded[loaded.files[0]], specs[0]) if len(loaded.files) == 1 else dict(loaded))
    except Exception:
        raise InvalidInput(
            "It is cut short, or is not a numpy file of plain arrays. Save it with numpy.save."
        ) from None


def _fitted(array: Array, spec: dict[str, Any]) -> Array:
    """numpy saves 64-bit numbers unless told otherwise, and people save one example without its batch axis."""
    import numpy as np

    wanted = np.dtype(object if spec["dtype"] == "string" else spec["dtype"])
    if array.dtype.kind == wanted.kind == "f" or (
        array.dtype.kind == "i"
        and wanted.kind in "iuf"
        and "image" not in spec
        and (array.astype(wanted) == array).all()
    ):
        array = array.astype(wanted)
    return array[None] if array.ndim + 1 == len(spec.get("shape") or ()) else array


def _result(path: Path, answer: Prediction, labels: dict[str, list[str]], top: int) -> dict[str, Any]:
    best = {
        name: [
            [
                {"label": names[index], "score": row[index]}
                for index in (-row.astype(float)).argsort(kind="stable")[:top]
            ]
            for row in array
        ]
        for name, array in answer.outputs.items()
        if (names := labels.get(name)) and array.shape[1:] == (len(names),)
    }
    return {"file": str(path), "version": answer.version, "outputs": answer.outputs, "top": best}


def _show(result: dict[str, Any]) -> None:
    for line in _lines(result):
        say(f"{line}  (version {result['version']})")


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for name, array in result["outputs"].items():
        rows = result["top"].get(name)
        if rows is None and (not array.ndim or not array.size or array[0].size > _VALUES_SHOWN):
            span = f", from {array.min():.4g} to {array.max():.4g}" if array.size and array.dtype != object else ""
            yield f"{result['file']}: {name} is {array.dtype} {list(array.shape)}{span}; --output saves it"
            continue
        for index in range(len(array)):
            where = result["file"] + (f"[{index}]" if len(array) > 1 else "")
            if rows:
                yield f"{where}: " + ", ".join(f"{best['label']} {best['score']:.3f}" for best in rows[index])
            else:
                values = _builtin(array[index : index + 1].reshape(-1))
                yield f"{where}: {name} = " + ", ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in values)


def _builtin(value: Any) -> Any:
    """For JSON, which has no NaN or infinity: they become null."""
    if hasattr(value, "tolist"):
        return _builtin(value.tolist())
    if isinstance(value, dict):
        return {key: _builtin(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_builtin(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if isinstance(value, float) and value - value != 0 else value


def _save(path: Path, document: dict[str, Any]) -> None:
    import numpy as np

    outputs, kind = [result["outputs"] for result in document["results"]], path.suffix.lower()
    if not path.parent.is_dir():
        raise FieldmodelError(f"There is no folder {path.parent} to write {path.name} in.")
    with files.replacing(path) as file:
        if kind == ".json":
            file.write(json.dumps(_builtin(document)).encode())
            return
        try:
            arrays = {name: np.concatenate([np.atleast_1d(each[name]) for each in outputs]) for name in outputs[0]}
        except ValueError:
            raise FieldmodelError("The files' outputs differ in shape, so they make no one array. Use .json.") from None
        arrays = {name: array.astype(bytes) if array.dtype == object else array for name, array in arrays.items()}
        if kind == ".npz":
            np.savez(file, **arrays)  # type: ignore[arg-type]
        elif len(arrays) == 1:
            np.save(file, next(iter(arrays.values())))
        else:
            raise FieldmodelError(f"A .npy holds one array, but the model gives {', '.join(arrays)}. Use .npz.")
