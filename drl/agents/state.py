"""Saving an agent's attributes, so that a subclass resumes exactly without code of its own."""

import copy
import inspect
import logging
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from drl.agents.stateful import is_stateful, load_part, part_state
from drl.core.plain import from_json, to_json
from drl.core.records import State
from drl.nets import TargetNetwork
from drl.nets.attributes import attribute_state, load_attribute_state
from drl.runtime.generators import GENERATOR_TYPES, generator_state, set_generator_state

_CONTAINERS = (list, tuple, dict, set, deque)
_CONSTANTS = (
    type,
    ModuleType,
    partial,
    BaseModel,
    PurePath,
    logging.Logger,
    torch.device,
    torch.dtype,
    np.dtype,
    slice,
)
_DEEPEST = 8
_warned: set[str] = set()


class _NothingToLoadInto(Exception):
    pass


def attributes_state(attributes: Mapping[str, Any], owner: object) -> State:
    """A tree that a checkpoint can hold. An attribute that it cannot hold is left out, with a warning."""
    state: State = {}
    for name, value in attributes.items():
        try:
            state |= _entries(name, value, (id(owner),))
        except TypeError as error:
            if name not in _warned:
                _warned.add(name)
                logging.getLogger("drl").warning(
                    "The agent's %s holds %s, which a checkpoint cannot. If it affects training, a resume will not be "
                    "exact: give it state_dict and load_state_dict.", name, error,
                )  # fmt: skip
    return state


def _entries(name: str, value: Any, owners: tuple[int, ...]) -> State:
    """Raises a TypeError that names whatever cannot be saved. `owners` are the ids of the objects around `value`."""
    if id(value) in owners or isinstance(value, _CONSTANTS) or inspect.isroutine(value):
        return {}
    if is_stateful(value):
        module = _module_of(value)
        return {name: part_state(value)} | ({} if module is None else {f"{name}.attributes": attribute_state(module)})
    if type(value) in (int, float, bool) or (isinstance(value, Tensor) and value.dtype != torch.bfloat16):
        return {name: value}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {name: value}
    if type(value) in GENERATOR_TYPES:
        return {name: {"$generator": generator_state(value)}}
    if isinstance(value, Enum):
        return {name: {"$enum": value.name}}
    with suppress(TypeError, RecursionError):
        return {name: to_json(value)}
    if type(value).__module__.startswith("drl.") and not isinstance(value, tuple):
        return {}  # ours have a `state_dict` if they change
    has_members = isinstance(value, _CONTAINERS) or hasattr(value, "__dict__")
    if not has_members or isinstance(value, set | Tensor) or len(owners) > _DEEPEST:
        raise TypeError(f"a {getattr(value, 'dtype', type(value).__name__)}")
    members = members_of(value)
    saved: State = {}
    for position, member in enumerate(members.values()):
        saved |= _entries(str(position), member, (*owners, id(value)))
    kind = "dict" if isinstance(value, dict) else "list" if isinstance(value, _CONTAINERS) else "object"
    return {name: {"$members": saved, "keys": to_json(list(members)), "kind": kind}}


def members_of(value: Any) -> dict[Any, Any]:
    """A dict's entries, a sequence's items by their positions, or an object's attributes."""
    if isinstance(value, _CONTAINERS):
        return dict(value if isinstance(value, dict) else enumerate(value))
    return dict(getattr(value, "__dict__", {}))


def _module_of(value: Any) -> nn.Module | None:
    return value.network if isinstance(value, TargetNetwork) else value if isinstance(value, nn.Module) else None


def load_attributes(owner: object, state: State, device: torch.device) -> None:
    """Writes in place where it can, since optimisers and captured graphs keep hold of their tensors."""
    tensors: dict[int, Tensor] = {}  # that are loaded. Two attributes that start as one tensor may have parted since.

    def restored(value: Any, entries: State, key: str) -> Any:
        saved = entries[key]
        if is_stateful(value):
            load_part(value, saved)
            if (module := _module_of(value)) is not None:
                load_attribute_state(module, entries.get(f"{key}.attributes", {}))
        elif isinstance(saved, str):
            return _refilled(value, from_json(saved))
        elif isinstance(saved, Tensor):
            saved = saved.to(value.device if isinstance(value, Tensor) else device)
            if not isinstance(value, Tensor) or (value.shape, value.dtype) != (saved.shape, saved.dtype):
                return saved
            if not torch.equal(value, saved):
                if id(value) in tensors:
                    return saved
                value.detach().copy_(saved)
            tensors[id(value)] = value
        elif not isinstance(saved, dict):
            return saved
        elif "$generator" in saved and type(value) in GENERATOR_TYPES:
            set_generator_state(value, saved["$generator"])
        elif "$enum" in saved and isinstance(value, Enum):
            return type(value)[saved["$enum"]]
        elif "$members" in saved and (saved["kind"] != "object" or hasattr(value, "__dict__")):
            before, members = members_of(value), {}
            for position, member in enumerate(from_json(saved["keys"])):
                if str(position) in saved["$members"]:
                    members[member] = restored(before.get(member), saved["$members"], str(position))
                else:
                    members[member] = before.get(member)
            if saved["kind"] != "object":
                return _holding(value, members if saved["kind"] == "dict" else list(members.values()))
            vars(value).update(members)
        else:
            raise _NothingToLoadInto
        return value

    for name in (name for name in state if "." not in name):
        try:
            setattr(owner, name, restored(getattr(owner, name, None), state, name))
        except _NothingToLoadInto:
            logging.getLogger("drl").warning(
                "The agent's %s starts afresh, so this resume is not exact. It held an object that was made during "
                "training, and a checkpoint can only fill those that the agent's __init__ makes.", name,
            )  # fmt: skip


def _refilled(template: Any, plain: Any) -> Any:
    """Plain data in the template's containers, at any depth. A Counter stays a Counter, and a deque keeps its limit."""
    if not (isinstance(template, _CONTAINERS) and isinstance(plain, _CONTAINERS)):
        return plain
    before = members_of(template)
    make = template.default_factory if isinstance(template, defaultdict) else None

    def inner(key: Any, item: Any) -> Any:
        if not isinstance(item, _CONTAINERS):
            return item
        return _refilled(make() if make else copy.copy(before.get(key)), item)

    items = {key: inner(key, item) for key, item in members_of(plain).items()}
    return _holding(template, items if isinstance(plain, dict) else type(plain)(items.values()))


def _holding(container: Any, items: Any) -> Any:
    """The container with these items in place of its own, or the items themselves if they are of another kind."""
    if isinstance(container, tuple) and isinstance(items, list | tuple):
        return getattr(container, "_make", type(container))(items)  # a named tuple keeps its names
    for kind in (dict, set):
        if isinstance(container, kind) and isinstance(items, kind):
            container.clear()
            container.update(items)
            return container
    if isinstance(container, list | deque) and isinstance(items, list):
        container.clear()
        container.extend(items)
        return container
    return items
