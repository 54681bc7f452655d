"""What a user's layers keep outside `state_dict`: counters, coefficients and random generators of their own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from drl.core.records import State
from drl.runtime.generators import GENERATOR_TYPES, generator_state, set_generator_state

_NUMBERS = (bool, int, float)


def attribute_state(network: nn.Module) -> State:
    state = {}
    for place, layer in network.named_modules():
        if type(layer).__module__.partition(".")[0] in ("drl", "torch"):
            continue
        for name, value in vars(layer).items():
            if type(value) in GENERATOR_TYPES:
                state[f"{place}.{name}"] = generator_state(value)
            elif type(value) in _NUMBERS and name != "training":
                state[f"{place}.{name}"] = value
    return state


def load_attribute_state(network: nn.Module, state: State) -> None:
    for key, value in state.items():
        place, _, name = key.rpartition(".")
        layer = network.get_submodule(place)
        if type(value) in _NUMBERS:
            setattr(layer, name, value)
        elif type(source := getattr(layer, name, None)) in GENERATOR_TYPES:
            set_generator_state(source, value)


@contextmanager
def left_unchanged(network: nn.Module) -> Iterator[None]:
    """Undoes what forward passes inside it do to the network's attributes and buffers."""
    attributes = attribute_state(network)
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    try:
        yield
    finally:
        load_attribute_state(network, attributes)
        with torch.inference_mode():  # a buffer that was replaced under inference mode can be written only there
            for name, before in buffers.items():
                network.get_buffer(name).copy_(before)
