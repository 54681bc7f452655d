"""Saving an agent's attributes, so that a subclass resumes exactly without code of its own."""

import logging
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drl.agents.stateful import is_stateful, load_part, part_state
from drl.core.plain import from_json, to_json
from drl.core.records import State
from drl.nets import TargetNetwork
from drl.nets.attributes import attribute_state, load_attribute_state
from drl.runtime.generators import GENERATOR_TYPES, generator_state, set_generator_state

_CONTAINERS = (list, dict, set, deque)
_warned: set[str] = set()


def attributes_state(attributes: Mapping[str, Any]) -> State:
    """Of parts that have a `state_dict`, tensors, arrays, numbers, generators, and containers of plain values."""
    state: State = {}
    for name, value in attributes.items():
        if is_stateful(value):
            state[name] = part_state(value)
            if (module := _module_of(value)) is not None:
                state[f"{name}.attributes"] = attribute_state(module)
        elif parts := parts_in(value):
            state[name] = attributes_state(parts)
        elif isinstance(value, Tensor | np.ndarray | int | float):
            state[name] = value
        elif isinstance(value, np.number):
            state[name] = np.asarray(value)
        elif type(value) in GENERATOR_TYPES:
            state[name] = generator_state(value)
        elif isinstance(value, _CONTAINERS):
            state |= _container_state(name, value)
    return state


def load_attributes(owner: Any, state: State, device: torch.device) -> None:
    """Writes in place where it can, since a captured graph keeps the addresses of its tensors."""
    for name, saved in state.items():
        if "." in name:
            continue
        value = getattr(owner, name, None)
        if is_stateful(value):
            load_part(value, saved)
            if (module := _module_of(value)) is not None:
                load_attribute_state(module, state.get(f"{name}.attributes", {}))
        elif isinstance(saved, dict) and (parts := parts_in(value)):
            load_attributes(SimpleNamespace(**parts), saved, device)
        elif type(value) in GENERATOR_TYPES:
            set_generator_state(value, saved)
        elif isinstance(saved, str):
            _load_container(owner, name, from_json(saved))
        elif isinstance(saved, Tensor) and isinstance(value, Tensor) and value.shape == saved.shape:
            value.detach().copy_(saved)
        else:
            setattr(owner, name, saved.to(device) if isinstance(saved, Tensor) else saved)


def parts_in(value: Any) -> dict[str, Any]:
    """The members of a list, tuple or dict, by their positions, if each has a `state_dict`."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {str(number): part for number, part in enumerate(members)} if all(map(is_stateful, members)) else {}


def _module_of(value: Any) -> nn.Module | None:
    return value.network if isinstance(value, TargetNetwork) else value if isinstance(value, nn.Module) else None


def _container_state(name: str, container: Any) -> State:
    try:
        return {name: to_json(container)}
    except TypeError as error:
        if name not in _warned:
            _warned.add(name)
            logging.getLogger("drl").warning(
                "The agent's %s holds %s, which a checkpoint cannot, so a resume will not be exact. Keep it in a "
                "tensor or a module, or in an object with state_dict and load_state_dict.", name, error,
            )  # fmt: skip
        return {}


def _load_container(owner: Any, name: str, items: Any) -> None:
    """Refills the one that exists, which keeps a Counter a Counter, and a deque's limit."""
    if not isinstance(container := getattr(owner, name, None), _CONTAINERS):
        setattr(owner, name, items)
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(items)
    else:
        container.extend(items)
