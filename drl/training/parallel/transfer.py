"""A follower's state on its way to and from rank 0, which alone has the run's folder.

The small tree goes whole. Each block of a replay or a rollout goes by itself, compressed, and only if it is needed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import safetensors.numpy
import torch
import zstandard

from drl.core.records import Block, State
from drl.storage.checkpoint import replace_nodes

_AS_ON_RANK_0 = "$rank 0"


class _Listed(NamedTuple):
    """Stands for a block."""

    revision: int


def on_host(state: State) -> State:
    """Unpickling a tensor that was on a GPU would put it on the sender's GPU."""
    return replace_nodes(state, lambda node, _: node.detach().cpu() if torch.is_tensor(node) else None)


def take_out_blocks(state: State) -> tuple[State, dict[str, Block]]:
    """A tree that can be pickled, and its blocks by their places in it."""
    blocks: dict[str, Block] = {}

    def list_block(node: Any, place: str) -> _Listed | None:
        return _Listed(blocks.setdefault(place, node).revision) if isinstance(node, Block) else None

    return replace_nodes(on_host(state), list_block), blocks


def put_back_blocks(listing: State, fetch: Callable[[str], bytes]) -> State:
    """`fetch` is called when a block is read, with its place, and gives what `compress` made of it."""

    def read(place: str) -> dict[str, Any]:
        return safetensors.numpy.load(zstandard.decompress(fetch(place)))

    return replace_nodes(
        listing, lambda node, place: Block(node.revision, partial(read, place)) if isinstance(node, _Listed) else None
    )


def compress(block: Block) -> bytes:
    arrays = {name: array.copy() for name, array in block.read().items()}  # safetensors needs them contiguous
    return zstandard.compress(safetensors.numpy.save(arrays), 1)


def without_copies(state: State, leaders: State) -> State:
    """Weights, targets and the optimiser's moments are the same on every rank, so a checkpoint holds them once."""
    originals = _tensors_by_place(leaders)

    def mark(node: Any, place: str) -> str | None:
        original = originals.get(place)
        is_copy = torch.is_tensor(node) and original is not None and torch.equal(node, original.cpu())
        return _AS_ON_RANK_0 if is_copy else None

    return replace_nodes(state, mark)


def with_copies(state: State, leaders: State) -> State:
    originals = _tensors_by_place(leaders)
    return replace_nodes(
        state, lambda node, place: originals[place] if isinstance(node, str) and node == _AS_ON_RANK_0 else None
    )


def _tensors_by_place(state: State) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    replace_nodes(state, lambda node, place: found.setdefault(place, node) if torch.is_tensor(node) else None)
    return found
