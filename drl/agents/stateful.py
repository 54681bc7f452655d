"""The state of any part that has a `state_dict`, as a tree that a checkpoint can hold."""

import copy
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from drl.core.records import State

# A tree has only text as keys, and no tensor in a list. PyTorch's optimisers and schedulers have both, and tuples.
_CONTAINERS: dict[str, Any] = {
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$dict": dict,
    "$list": list,
    "$tuple": tuple,
}


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def part_state(part: Any) -> State:
    return _as_tree(part.state_dict())


def load_part(part: Any, saved: State) -> None:
    state = _from_tree(saved)
    # These would keep the very tensors that they are given, and then write to them.
    part.load_state_dict(copy.deepcopy(state) if isinstance(part, torch.optim.Optimizer | LRScheduler) else state)
    if isinstance(part, torch.optim.Optimizer):
        _match_layouts(part)


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Files hold contiguous tensors, and a fused optimiser needs its moments laid out like their parameters."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        for name, slot in (slots := optimizer.state.get(parameter, {})).items():
            if isinstance(slot, Tensor) and slot.shape == parameter.shape and slot.stride() != parameter.stride():
                slots[name] = torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)


def _as_tree(node: Any) -> Any:
    if isinstance(node, dict):
        if not isinstance(node, Counter) and all(isinstance(key, str) for key in node):
            return {key: _as_tree(value) for key, value in node.items()}
        return _numbered("$counter" if isinstance(node, Counter) else "$dict", node.items())
    if isinstance(node, tuple):
        return _numbered("$tuple", node)
    if isinstance(node, list) and not all(isinstance(item, int | float | str | None) for item in node):
        return _numbered("$list", node)
    return node.item() if isinstance(node, np.generic) else node


def _numbered(tag: str, items: Any) -> State:
    return {tag: {str(number): _as_tree(item) for number, item in enumerate(items)}}


def _from_tree(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if len(node) == 1 and (tag := next(iter(node))) in _CONTAINERS:
        return _CONTAINERS[tag](map(_from_tree, node[tag].values()))
    return {key: _from_tree(value) for key, value in node.items()}
