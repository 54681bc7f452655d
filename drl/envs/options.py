"""What `env_options` mean to an environment that is registered with Gymnasium."""

import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from drl.core.errors import UserError

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHORT_FLAGS = {"t": True, "y": True, "1": True, "f": False, "n": False, "0": False}
_NOTHING = ("none", "null")
_UNKNOWN = inspect.Parameter.empty


def parameters(spec: EnvSpec) -> Mapping[str, inspect.Parameter]:
    try:
        maker = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        return inspect.signature(maker).parameters  # type: ignore[arg-type]
    except Exception:  # making the environment will say what is wrong
        return {}


def read_words(options: Mapping[str, Any], spec: EnvSpec) -> dict[str, Any]:
    """Any text is true in Python, so "no" must not reach a flag as text. A parameter that takes text gets it."""
    known, read = parameters(spec) if options else {}, {}
    for key, value in options.items():
        default, annotation = (known[key].default, known[key].annotation) if key in known else (_UNKNOWN, _UNKNOWN)
        default = spec.kwargs.get(key, default)
        if not (default is None and isinstance(value, str) and value.lower() in _NOTHING):
            read[key] = _read(key, value, default, "" if annotation is _UNKNOWN else str(annotation))
    return read


def _read(key: str, value: Any, default: Any, annotation: str) -> Any:
    if isinstance(value, Mapping):
        defaults = default if isinstance(default, Mapping) else {}
        return {name: _read(f"{key}.{name}", item, defaults.get(name, _UNKNOWN), "") for name, item in value.items()}
    if not isinstance(value, str) or isinstance(default, str) or "str" in annotation or "Literal" in annotation:
        return value
    word = value.strip().lower()
    if not (isinstance(default, bool) or "bool" in annotation):
        return _FLAGS.get(word, value)
    if word not in (flags := _FLAGS | _SHORT_FLAGS):
        raise UserError(f"env_options.{key} must be true or false, not {value!r}.")
    return flags[word]


def applicable(options: Mapping[str, Any], old: EnvSpec | None, new: EnvSpec) -> dict[str, Any]:
    """Those of one id's options that another takes, and does not replace with a value of its own."""
    same_maker, known = old is not None and old.entry_point == new.entry_point, parameters(new)

    def is_replaced(key: str) -> bool:
        return key in new.kwargs and (old is None or repr(old.kwargs.get(key)) != repr(new.kwargs[key]))

    return {key: value for key, value in options.items() if (same_maker or key in known) and not is_replaced(key)}
