"""`publish`, which sorts its keywords and hands a model folder to the code that the command runs."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent.errors import ReleaseFault, UsageError
from agent.publisher import workflow
from agent.publisher.keys import Keyring
from agent.publisher.repository import Repository
from agent.publisher.workflow import PublishRequest, PublishResult
from agent.settings.run import ACCESS, gather_access
from agent.store.locations import open_writer
from agent.training._keras import Description, write_folder
from model_contracts.errors import ContractError, suggest

PathLike = str | os.PathLike[str]


def publish(
    model_or_folder: Any,
    *,
    store: PathLike | None = None,
    keys: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> PublishResult:
    """Check a model, sign it and upload it, as `fieldmodel publish` does, and print what that prints.

    The model is a model folder, a .zip of one, a .tflite or .onnx file, or a Keras model. `store` and `keys` default to
    FIELDMODEL_STORE and FIELDMODEL_KEYS. Each other flag of the command is a keyword, such as `percent=5` or
    `if_better=True`, and `metrics` is a dict. A Keras model also takes what model.toml would say: `name`, `samples`,
    `truth`, `labels`, `image` and `config`. Its `reference` may be arrays, as its samples are.

    Raises PublishRefused for a model that should not ship, and FieldmodelError for any other failure that is explained.
    """
    return Publisher(store, keys, quiet, options).publish(model_or_folder)


class Publisher:
    """Its constructor refuses mistakes in the options, and touches neither the store nor the model."""

    def __init__(self, store: PathLike | None, keys: PathLike | None, quiet: bool, options: Mapping[str, Any]) -> None:
        self._store = _given_or_variable("store", store)
        self._keys = Path(_given_or_variable("keys", keys)).expanduser()
        self._quiet = quiet
        of_request = [each.name for each in dataclasses.fields(PublishRequest)]
        of_model = [each.name for each in dataclasses.fields(Description)]
        known = [*of_request, *of_model, *ACCESS]
        for name in options:
            if name not in known:
                raise UsageError(f"publish has no option {name!r}. {suggest(name, known)}")
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("reference"), str | os.PathLike):
            given["reference"] = Path(given["reference"]).expanduser()
        elif "reference" in given:
            given["reference_arrays"] = given.pop("reference")
        self.request = PublishRequest(**{name: given[name] for name in of_request if name in given})
        self._described = {name: given[name] for name in of_model if name in given}
        flags = {name: given[name] for name in ACCESS if name in given}
        self._access = gather_access(
            {name: each if isinstance(each, bool) else str(each) for name, each in flags.items()}
        )

    def publish(self, model: Any, request: PublishRequest | None = None) -> PublishResult:
        request = request or self.request
        try:
            if isinstance(model, str | os.PathLike):
                if "reference_arrays" in self._described:
                    raise UsageError("With a model folder, reference= is the path of an .npz or a folder of pictures.")
                if self._described:
                    raise UsageError(
                        f"{min(self._described)}= is for a Keras model in memory. A folder says that in its model.toml."
                    )
                return self._publish_folder(Path(model).expanduser(), request, None)
            with tempfile.TemporaryDirectory(prefix="fieldmodel-") as folder:
                reference = write_folder(model, Path(folder), Description(**self._described))
                request = dataclasses.replace(request, reference=reference or request.reference)
                return self._publish_folder(Path(folder), request, _training_script())
        except ContractError as error:
            # So that callers have one kind of error to catch.
            raise ReleaseFault(str(error)) from None

    def _publish_folder(self, folder: Path, request: PublishRequest, source: Path | None) -> PublishResult:
        repository = Repository(open_writer(self._store, self._access), Keyring(self._keys))
        result = workflow.publish(folder, repository, request, say=self._say, source=source)
        for warning in () if self._quiet else result.warnings:
            print(f"Warning: {warning}", file=sys.stderr, flush=True)
        return result

    def _say(self, line: str) -> None:
        if not self._quiet:
            print(line, flush=True)


def _given_or_variable(name: str, given: PathLike | None) -> str:
    variable = f"FIELDMODEL_{name.upper()}"
    value = os.environ.get(variable) if given is None else os.fspath(given)
    if not value:
        raise UsageError(f"Give {name}=, or set {variable}.")
    return value


def _training_script() -> Path:
    """In a notebook, or under a launcher that was installed as a package, it is the working folder."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    is_own = script and not Path(script).absolute().is_relative_to(sys.prefix)
    return Path(str(script)).absolute() if is_own else Path.cwd()
