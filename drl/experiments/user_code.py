"""Checksums of a user's code, and of the values and files that it can read.

Only what the environment, network or loss can reach is counted, so the rest of a script may be edited freely.
Code is counted as it is loaded, without its comments and layout, which also covers notebooks.
"""

import argparse
import array
import dataclasses
import datetime
import dis
import enum
import json
import numbers
import operator
import os
import re
import site
import sys
import sysconfig
import time
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from pydantic import BaseModel

_SPLIT_LEVELS = 3  # small dicts and objects get a checksum for each entry, since some entries may be counters
_MOST_SPLIT_ENTRIES = 100
_DEEPEST = 40
_MOST_BYTES = 2**28  # read from one array or file
_MOST_ITEMS = 20_000  # looked at in one container that is not a plain table
_SHOWN_WHOLE = (
    *(str, bytes, bytearray, array.array, numbers.Number, enum.Enum, range, slice, os.PathLike, re.Pattern, type(None)),
    *(datetime.date, datetime.time, datetime.timedelta, operator.itemgetter, operator.attrgetter, gym.Space),
)
_SCALARS = {int, float, bool, str, type(None)}
# The public attributes of these libraries' objects are their parameters. Others' may hold a port or a process id.
_PARAMETERISED = ("gymnasium.", "scipy.", "sklearn.", "torch.distributions.", "torchvision.transforms.")
_PYDANTIC_MEMBERS = ("_abc_impl", "model_config")
_WEEK_SECONDS = 7 * 24 * 3600


class Attributes(NamedTuple):
    """Stands for an object's attributes as they are when it is walked, even if its class is a library's."""

    owner: Any
    omitted: Collection[str]


def checksums(roots: Mapping[str, Any], packages: Collection[str] = ()) -> dict[str, int]:
    """One for each function, value and file that `roots` lead to, under a name that its author would know.

    Installed libraries are not followed, apart from `packages`.
    """
    walk = _Walk(packages)
    walk.waiting += [(label, value, _SPLIT_LEVELS) for label, value in roots.items()]
    while walk.waiting:
        with suppress(Exception):  # a user's object may raise anything when it is looked at
            walk.record(*walk.waiting.popleft())
    return walk.found


def is_users_module(name: str, packages: Collection[str] = ()) -> bool:
    package = name.partition(".")[0]
    if package in ("drl", "gymnasium", "torch"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return package in packages or (not _is_installed(file) if file else package not in sys.stdlib_module_names)


@cache
def _is_installed(file: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    path = Path(file).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(Path(place).resolve()) for place in libraries)


class _Walk:
    def __init__(self, packages: Collection[str]) -> None:
        self.found: dict[str, int] = {}
        self.waiting: deque[tuple[str, Any, int]] = deque()
        self._packages = packages
        self._labels: dict[str, int] = {}
        self._followed: dict[Any, Any] = {}  # it keeps each owner alive, so that no id is used twice

    def record(self, label: str, value: Any, split_levels: int) -> None:
        self._labels[label] = namesakes = self._labels.get(label, 0) + 1
        label = label if namesakes == 1 else f"{label} ({namesakes})"
        if _belongs_to_this_process(value):
            return
        self._note_file(value)
        entries = self._entries(value) if split_levels else None
        if entries is None or (isinstance(value, dict) and len(entries) > _MOST_SPLIT_ENTRIES):
            summary = self._summary(value, {}, 0)
        else:
            summary = self._summary(type(value), {}, 0), sorted(entries)
            self.waiting += [(f"{label}.{name}", entry, split_levels - 1) for name, entry in sorted(entries.items())]
        self.found[label] = zlib.crc32(ascii(summary).encode())

    def _entries(self, value: Any) -> Mapping[str, Any] | None:
        """Of something that is made of named parts."""
        kind = type(value)
        if isinstance(value, Attributes):
            return {name: entry for name, entry in vars(value.owner).items() if name not in value.omitted}
        if isinstance(value, dict):
            return value if all(isinstance(key, str) for key in value) else None
        if isinstance(value, (*_SHOWN_WHOLE, type, tuple, list, deque, torch.nn.Module)):
            return None
        if isinstance(value, ModuleType):
            is_users = is_users_module(value.__name__, self._packages)
            return {name: entry for name, entry in vars(value).items() if name[0] != "_"} if is_users else None
        if kind.__module__.startswith(_PARAMETERISED) and hasattr(value, "__dict__"):
            return {name: entry for name, entry in vars(value).items() if name[0] != "_" and name != "spec"}
        is_record = dataclasses.is_dataclass(kind) or isinstance(value, SimpleNamespace | argparse.Namespace)
        if not (is_record or self._is_users_class(kind)):
            return None
        slots = {name: getattr(value, name, None) for base in kind.__mro__ for name in vars(base).get("__slots__", ())}
        return slots | getattr(value, "__dict__", {})

    def _summary(self, value: Any, seen: dict[int, Any], depth: int) -> Any:
        """Plain data that stands for the value in any process. What it refers to by name joins the queue."""
        if isinstance(value, float):
            return f"{value:.9g}"  # machines differ in the last bits
        if isinstance(value, _SHOWN_WHOLE):
            return repr(value)
        if depth > _DEEPEST or id(value) in seen:
            return "..."
        if not isinstance(value, tuple):
            seen[id(value)] = value
        inner = partial(self._summary, seen=seen, depth=depth + 1)
        if isinstance(value, type):
            return self._class_summary(value)
        if isinstance(value, list | tuple | dict):
            with suppress(TypeError, ValueError):
                return self._table_summary(value)
        if isinstance(value, dict):
            return len(value), sorted(ascii((inner(key), inner(entry))) for key, entry in _spread(value.items()))
        if isinstance(value, list | tuple | deque):
            return len(value), [inner(item) for item in _spread(value)]
        if isinstance(value, set | frozenset):
            return sorted(ascii(inner(item)) for item in value)
        if isinstance(value, FunctionType) and self._is_users_function(value):
            return self._function_summary(value)
        if (parts := _parts_of(value)) is not None:
            return inner(parts)
        if (entries := self._entries(value)) is not None:
            return inner(type(value)), inner(dict(entries))
        if hasattr(type(value), "__array__"):
            cells = np.asarray(value.detach().cpu().double() if isinstance(value, torch.Tensor) else value)
            return inner(cells.tolist()) if cells.dtype == object else (cells.shape, _array_checksum(cells))
        return getattr(value, "__name__", type(value).__name__) if callable(value) else type(value).__name__

    def _table_summary(self, table: Any) -> Any:
        """Far quicker than a walk, for data of numbers, text, dates and flat records. Anything else is a TypeError."""
        record_classes: dict[type, Any] = {}

        def plain(cell: Any) -> Any:
            kind = type(cell)
            if kind not in record_classes:
                if isinstance(cell, np.generic | datetime.date):
                    return str(cell)
                if isinstance(cell, type | ModuleType) or not self._is_users_class(kind):
                    raise TypeError
                record_classes[kind] = self._class_summary(kind)
            if not (fields := vars(cell)) or not _SCALARS.issuperset(map(type, fields.values())):
                raise TypeError
            return [kind.__name__, fields]

        return json.dumps(table, default=plain), list(record_classes.values())

    def _class_summary(self, kind: type) -> Any:
        summary: list[Any] = [kind.__name__]
        for base in filter(self._is_users_class, kind.__mro__):
            members = {
                name: member
                for name, member in sorted(vars(base).items())
                if not name.startswith("__") or isinstance(member, FunctionType)
            }
            if issubclass(base, BaseModel):  # pydantic moves the defaults of a user's settings out of the class
                members = {name: member for name, member in members.items() if name not in _PYDANTIC_MEMBERS}
                fields = base.model_fields.items()
                members |= {name: field.default for name, field in fields if name in base.__annotations__}
            summary.append(([parent.__name__ for parent in base.__bases__], list(members)))
            for name, member in members.items():
                self._follow(base, f"{base.__name__}.{name}", member)
        return summary

    def _function_summary(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        instructions = list(_instructions(code))
        names = sorted({argument for _, argument in instructions if isinstance(argument, str)})
        for operation, argument in instructions:
            if operation == "LOAD_CONST":
                self._note_file(argument)
            elif operation == "IMPORT_NAME" and argument in sys.modules:
                self._follow_name(scope, argument, sys.modules[argument], names)
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in scope and not argument.startswith("__"):
                self._follow_name(scope, argument, scope[argument], names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                self._follow_name(function, f"{name} in {code.co_name}", cell.cell_contents, names)
        if defaults := [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            self._follow(function, f"{code.co_name}'s defaults", {str(i): value for i, value in enumerate(defaults)})
        return [(operation, self._summary(argument, {}, 0)) for operation, argument in instructions]

    def _follow_name(self, owner: Any, label: str, value: Any, names: list[str]) -> None:
        """Of a user's module, only those `names` count that the function mentions."""
        if not isinstance(value, ModuleType):
            self._follow(owner, label, value)
        elif is_users_module(value.__name__, self._packages):
            for name in (name for name in names if name in vars(value) and not name.startswith("__")):
                others = [other for other in names if other != name]
                self._follow_name(value, f"{value.__name__}.{name}", vars(value)[name], others)

    def _follow(self, owner: Any, label: str, value: Any) -> None:
        if (id(owner), label) not in self._followed:
            self._followed[id(owner), label] = owner
            self.waiting.append((label, value, _SPLIT_LEVELS))

    def _note_file(self, name: Any) -> None:
        """Source files are left out: the code in them that matters is counted already."""
        if isinstance(name, str | Path) and os.path.isfile(name) and Path(name).suffix != ".py":  # noqa: PTH113
            with suppress(OSError), Path(name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                self.found[f"the file {name}"] = zlib.crc32(file.read(min(size, _MOST_BYTES)), size % 2**32)

    def _is_users_class(self, kind: type) -> bool:
        if kind.__module__ == "builtins":  # as is a class that `exec` has made
            return any(isinstance(member, FunctionType) for member in vars(kind).values())
        return is_users_module(kind.__module__, self._packages)

    def _is_users_function(self, function: FunctionType) -> bool:
        return is_users_module(function.__globals__.get("__name__", ""), self._packages)


def _parts_of(value: Any) -> list[Any] | None:
    """What a library's container or decorator holds."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping) and value is not os.environ:
        return [dict(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, torch.nn.Module):
        return [[(type(layer), _options_of(layer)) for layer in value.modules()], value.state_dict()]
    if isinstance(value, np.vectorize):
        return [value.pyfunc]
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return [value.__wrapped__]
    return None


def _options_of(layer: torch.nn.Module) -> dict[str, Any]:
    if type(layer).__module__.startswith("drl."):  # an upgrade may change these
        return {}
    return {name: option for name, option in vars(layer).items() if name[0] != "_" and name != "training"}


def _spread(items: Collection[Any]) -> Iterator[Any]:
    return islice(items, 0, None, 1 + len(items) // _MOST_ITEMS)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """With those of nested functions. Jumps are counted in instructions, since layout adds ones that do nothing."""
    kept = [entry for entry in dis.get_instructions(code) if entry.opname not in ("NOP", "EXTENDED_ARG")]
    for entry in kept:
        if isinstance(entry.argval, CodeType):
            yield from _instructions(entry.argval)
        elif entry.opcode in dis.hasjrel:
            yield entry.opname, sum(other.offset < entry.argval for other in kept)
        elif entry.opname == "KW_NAMES":  # Python 3.11 does not look these up
            yield entry.opname, code.co_consts[entry.arg or 0]
        else:
            yield entry.opname, entry.argval


def _belongs_to_this_process(value: Any) -> bool:
    """A time of starting or a process id is different at each start, and no part of the experiment."""
    if isinstance(value, datetime.datetime):
        value = value.timestamp()
    if isinstance(value, str | Path):
        return os.getpid() >= 1000 and str(os.getpid()) in str(value)
    return isinstance(value, int | float) and (value == os.getpid() >= 100 or abs(value - time.time()) < _WEEK_SECONDS)


def _array_checksum(cells: np.ndarray[Any, Any]) -> int:
    sample = cells.reshape(-1)[:: 1 + cells.nbytes // _MOST_BYTES]
    with np.errstate(over="ignore"):  # machines differ in the last bits of a float64
        return zlib.crc32((sample.astype(np.float32) if cells.dtype.kind == "f" else sample).tobytes())
