"""`tf.contrib.training.HParams`: settings whose overrides take the types of their defaults."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any, Self

_ASSIGNMENT = re.compile(r"([A-Za-z][\w.]*)\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))(?:$|,\s*)")


class HParams:
    def __init__(self, hparam_def: None = None, model_structure: Any = None, **values: Any) -> None:
        # For each name, the type of its value or of its list's members, and whether it is a list.
        self._kinds: dict[str, tuple[type, bool]] = {}
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(f"the hyperparameter's name {name!r} is taken")
        is_list = isinstance(value, list | tuple)
        if is_list and not value:
            raise ValueError(f"the hyperparameter {name!r} is an empty list")
        self._kinds[name] = (type(value[0] if is_list else value), is_list)
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        kind, is_list = self._kinds[name]
        if isinstance(value, list) != is_list:
            raise ValueError(f"the hyperparameter {name!r} takes {'a list' if is_list else 'one value'}, not {value!r}")
        setattr(self, name, [_cast(name, kind, each) for each in value] if is_list else _cast(name, kind, value))

    def del_hparam(self, name: str) -> None:
        if name in self:
            delattr(self, name)
            del self._kinds[name]

    def parse(self, values: str) -> Self:
        """From text such as "rate=0.1,sizes=[8,4]"."""
        parsed: dict[str, Any] = {}
        rest = values
        while rest:
            assignment = _ASSIGNMENT.match(rest)
            if not assignment:
                raise ValueError(f"{rest!r} is not of the form name=value")
            name, members, single = assignment.groups()
            if name not in self:
                raise ValueError(f"there is no hyperparameter {name!r}")
            if name in parsed:
                raise ValueError(f"the hyperparameter {name!r} is given twice")
            kind = self._kinds[name][0]
            if members is None:
                parsed[name] = _read(name, kind, single)
            else:
                parsed[name] = [_read(name, kind, each) for each in re.findall("[^ ,]+", members)]
            rest = rest[assignment.end() :]
        return self.override_from_dict(parsed)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> Self:
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    set_from_map = override_from_dict

    def parse_json(self, values_json: str) -> Self:
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._kinds}

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default

    def __contains__(self, key: str) -> bool:
        return key in self._kinds

    def __repr__(self) -> str:
        return f"HParams({sorted(self.values().items())})"


def _read(name: str, kind: type, text: str) -> Any:
    try:
        if kind is bool:
            return text in ("true", "True") or (text not in ("false", "False") and bool(int(text)))
        return kind(text)
    except (ValueError, TypeError):
        raise ValueError(f"the hyperparameter {name!r} takes {kind.__name__}, not {text!r}") from None


def _cast(name: str, kind: type, value: Any) -> Any:
    if kind in (type(value), type(None)):
        return value
    is_other_sort = any(
        issubclass(kind, sort) and not isinstance(value, sort)
        for sort in (str | bytes, numbers.Integral, numbers.Number)
    )
    if is_other_sort or (kind is bool) != isinstance(value, bool):
        raise ValueError(f"the hyperparameter {name!r} takes {kind.__name__}, not {value!r}")
    return kind(value)
