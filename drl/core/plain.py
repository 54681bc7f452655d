"""Plain data, which a checkpoint can hold without pickling: numbers, text, arrays, and containers of those."""

import base64
import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

NUMPY_TYPES = (np.ndarray, np.generic)
_SCALARS = {int, float, bool, str, bytes, type(None)}
_ARRAY_KINDS = "biufcSUmM"  # no objects or records
_DEEPEST = 8  # which also ends a container that holds itself
_NOT_PLAIN = object()


def to_json(value: Any) -> str:
    """Raises a TypeError that names whatever is not plain."""
    return json.dumps(_tagged(value))


def from_json(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_from_tagged)


def plain_entries(mapping: Mapping[Any, Any], omitted: Any = _NOT_PLAIN, depth: int = 0) -> dict[Any, Any]:
    """A deep copy, without the entries that are not plain or have the `omitted` key. Tensors become arrays."""
    copied = {}
    for key, value in mapping.items():
        if key == omitted:
            continue
        if type(key) is not str and (key := _plain_copy(key, depth)) is _NOT_PLAIN:
            continue
        if type(value) in _SCALARS or (value := _plain_copy(value, depth)) is not _NOT_PLAIN:
            copied[key] = value
    return copied


def _plain_copy(value: Any, depth: int) -> Any:
    if isinstance(value, NUMPY_TYPES):
        return value.copy() if value.dtype.kind in _ARRAY_KINDS else _NOT_PLAIN
    if type(value) in _SCALARS:
        return value
    if isinstance(value, int | float | str):  # such as an IntEnum, whose class a worker process may not be able to send
        return json.loads(json.dumps(value))
    if depth == _DEEPEST:
        return _NOT_PLAIN
    if isinstance(value, Mapping):
        return plain_entries(value, depth=depth + 1)
    if isinstance(value, list | deque | tuple | set):
        items = [_plain_copy(item, depth + 1) for item in value]
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, set) else list
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else kind(items)
    if type(value).__module__ == "torch" and hasattr(value, "tolist"):
        return np.array(value.tolist())
    return _NOT_PLAIN


def _tagged(value: Any) -> Any:
    """JSON has no tuples, sets, bytes or arrays, and only text as keys."""
    if isinstance(value, NUMPY_TYPES) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        contents = [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]
        return {"array" if isinstance(value, np.ndarray) else "scalar": contents}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(entry)] for key, entry in value.items()]}
    if isinstance(value, list | deque):
        return list(map(_tagged, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(_tagged, value))}
    if isinstance(value, set):
        return {"set": sorted(map(_tagged, value), key=repr)}
    raise TypeError(f"a {type(value).__name__}")


def _from_tagged(tagged: dict[str, Any]) -> Any:
    ((kind, contents),) = tagged.items()
    if kind in ("array", "scalar"):
        dtype, shape, data = contents
        array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    readers: dict[str, Any] = {"bytes": bytes.fromhex, "dict": dict, "tuple": tuple, "set": set}
    return readers[kind](contents)
