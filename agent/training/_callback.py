"""A Keras callback that publishes the best epoch.

It inherits from neither Keras, so that one class serves both and imports none. Both call a callback only by these
methods, and the tests run it under each.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from agent.errors import FieldmodelError, UsageError
from agent.publisher.workflow import PublishResult
from agent.training._publish import PathLike, Publisher

log = logging.getLogger("agent.training")

# Of a metric's name, with a space between its words. A name that has both kinds, such as "dice loss", is of the first.
_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|divergence|perplexity|hinge|\b(mae|mape|mse|msle|rmse)\b")
_HIGHER_IS_BETTER = re.compile(r"acc|auc|precision|recall|f1|fbeta|io ?u|dice|r2|similarity|\b(map|psnr|ssim)\b")
_Logs = Mapping[str, Any] | None


class PublishCallback:
    """When `fit` ends, publishes the weights of its best epoch. The model keeps the weights that it ended with.

    `monitor` is the metric that says which is best: by default val_loss, or without validation data, loss. The other
    keywords are those of `publish`, and a mistake among them is refused here, before any training.

    After that nothing is raised. `result` is what `publish` returned, or else `error` is what went wrong, and is
    logged. `publish()` tries again.
    """

    def __init__(
        self,
        *,
        store: PathLike | None = None,
        keys: PathLike | None = None,
        monitor: str | None = None,
        mode: Literal["auto", "min", "max"] = "auto",
        quiet: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise UsageError(f"mode must be one of auto, min, max, not {mode!r}.")
        self._publisher = Publisher(store, keys, quiet, options)
        self._monitor = monitor
        self._is_higher_better = _is_higher_better(monitor or "loss") if mode == "auto" else mode == "max"
        self.model: Any = None
        self.params: Any = None
        self.on_train_begin()

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Any) -> None:
        self.params = params

    def on_train_begin(self, logs: _Logs = None) -> None:
        self.result: PublishResult | None = None
        self.error: Exception | None = None
        # Counted from 1, as Keras prints it.
        self.best_epoch: int | None = None
        self._best = math.inf
        self._best_weights: Any = None
        self._best_metrics: dict[str, float] = {}
        self._seen: set[str] = set()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._seen.update(logs or ())
        monitor = self._monitored()
        metrics = _finite(logs or {})
        if monitor not in metrics:
            return
        value = -metrics[monitor] if self._is_higher_better else metrics[monitor]
        # With validation only every few epochs, the training loss was all that there was to go by at first.
        if value < self._best or monitor not in self._best_metrics:
            try:
                self._best_weights = self.model.get_weights()
            except Exception:
                log.exception("The weights of epoch %d could not be kept for publishing.", epoch + 1)
                return
            self._best = value
            self._best_metrics = metrics
            self.best_epoch = epoch + 1

    def on_train_end(self, logs: _Logs = None) -> None:
        try:
            self.publish()
        except Exception as error:
            self.error = error
            log.error("The model was not published. %s", error, exc_info=not isinstance(error, FieldmodelError))

    def publish(self) -> PublishResult:
        """Publish the best epoch now. Unlike the end of `fit`, this raises."""
        if self.best_epoch is None:
            seen = ", ".join(sorted(self._seen)) or "none"
            raise FieldmodelError(f"No epoch had a finite {self._monitored()!r} to go by. The metrics are: {seen}.")
        request = self._publisher.request
        metrics = {**self._best_metrics, "epoch": self.best_epoch, **request.metrics}
        last_weights = self.model.get_weights()
        try:
            self.model.set_weights(self._best_weights)
            self.result = self._publisher.publish(self.model, dataclasses.replace(request, metrics=metrics))
        finally:
            self.model.set_weights(last_weights)
        self.error = None
        return self.result

    def _monitored(self) -> str:
        return self._monitor or ("val_loss" if "val_loss" in self._seen else "loss")

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    on_epoch_begin = on_test_begin = on_test_end = on_predict_begin = on_predict_end = _ignore
    on_batch_begin = on_batch_end = on_train_batch_begin = on_train_batch_end = _ignore
    on_test_batch_begin = on_test_batch_end = on_predict_batch_begin = on_predict_batch_end = _ignore
    # These tell Keras 3 and Keras 2 that no batch need wait for us.
    async_safe = True
    _supports_tf_logs = True
    _ignore._is_default = True  # type: ignore[attr-defined]

    def _implements_no_batch_hooks(self) -> bool:
        return False

    _implements_train_batch_hooks = _implements_no_batch_hooks
    _implements_test_batch_hooks = _implements_no_batch_hooks
    _implements_predict_batch_hooks = _implements_no_batch_hooks


def _is_higher_better(monitor: str) -> bool:
    """A wrong guess would publish the worst epoch, so a name that does not tell is refused."""
    name = monitor.lower().replace("_", " ")
    if _LOWER_IS_BETTER.search(name):
        return False
    if _HIGHER_IS_BETTER.search(name):
        return True
    raise UsageError(f'Is more of {monitor!r} better, or less? Give mode="max" or mode="min".')


def _finite(logs: Mapping[str, Any]) -> dict[str, float]:
    """Without metrics that have a value for each class."""
    numbers = {}
    for name, value in logs.items():
        with suppress(TypeError, ValueError):
            numbers[name] = float(value)
    return {name: number for name, number in numbers.items() if math.isfinite(number)}
