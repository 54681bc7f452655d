"""The `state/` folder: one small file, and the replay's blocks, compressed.

A save writes only the blocks that changed, under new names, and then replaces the small file, which lists
them. Until that rename the last checkpoint is whole, and after it the new one is.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import zstandard

from drl.core.errors import UserError
from drl.core.files import PARTIAL_SUFFIX, sync_folder, write_atomically
from drl.core.records import Array, Block, State
from drl.run.storage import read_tree, write_tree

_MOST_THREADS = 8  # each holds a block or two in memory
_BLOCK_SUFFIX = ".zst"


class Checkpoints:
    def __init__(self, folder: Path, threads: int = 1) -> None:
        self.folder = folder
        self.file = folder / "state.safetensors"
        self._threads = min(threads, _MOST_THREADS)
        self._saved_blocks: set[str] = set()

    def save(self, state: State) -> None:
        blocks: dict[str, Block] = {}

        def list_block(node: Any, place: str) -> Any:
            if not isinstance(node, Block):
                return None
            name = f"{place}-{node.revision}{_BLOCK_SUFFIX}"
            blocks[name] = node
            return {"$block": name, "revision": node.revision}

        listing = _replace(state, list_block)
        changed = [name for name in blocks if name not in self._saved_blocks]
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(lambda name: _write_block(self.folder / name, blocks[name]), changed))
        sync_folder(self.folder)
        write_tree(self.file, "state", listing)
        sync_folder(self.folder)

        self._saved_blocks = set(blocks)
        for path in self.folder.iterdir():
            if path.suffix in (_BLOCK_SUFFIX, PARTIAL_SUFFIX) and path.name not in blocks:
                path.unlink()

    def load(self) -> State:
        """Blocks are read when they are used."""

        def open_block(node: Any, place: str) -> Block | None:
            if not isinstance(node, dict) or "$block" not in node:
                return None
            name = Path(node["$block"]).name
            self._saved_blocks.add(name)
            return Block(node["revision"], partial(_read_block, self.folder / name))

        return _replace(read_tree(self.file, "state"), open_block)


def _replace(node: Any, replacement: Callable[[Any, str], Any], place: str = "") -> Any:
    """A copy of the tree, in which nodes give way to their replacements where those are not None."""
    if (replaced := replacement(node, place)) is not None:
        return replaced
    if not isinstance(node, dict):
        return node
    return {key: _replace(value, replacement, f"{place}.{key}" if place else key) for key, value in node.items()}


def _write_block(path: Path, block: Block) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in block.read().items()}
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    write_atomically(path, compressor.compress(safetensors.numpy.save(arrays)))


def _read_block(path: Path) -> dict[str, Array]:
    try:
        return safetensors.numpy.load(zstandard.decompress(path.read_bytes()))
    except (FileNotFoundError, zstandard.ZstdError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged, so the run cannot resume. Copy it again.") from error
