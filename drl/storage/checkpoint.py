"""The `state/` folder: one small file, and the replay's blocks, compressed.

A save writes only the blocks that changed, under new names, and then replaces the small file, which lists
them. Until that rename the last checkpoint is whole, and after it the new one is.
"""

import json
import re
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import zstandard

from drl.core.errors import UserError
from drl.core.records import Array, Block, State
from drl.storage.files import PARTIAL_SUFFIX, replacing, sync_folder
from drl.storage.trees import read_tree, write_tree

_MOST_THREADS = 8  # each holds a block or two in memory
_BLOCK_SUFFIX = ".zst"
# A block's place in the state, and its revision. A save that was killed leaves some that no state lists.
_BLOCK_NAME = re.compile(rf"(loop\.[\w.]+\.)?blocks\.\d+-\d+{re.escape(_BLOCK_SUFFIX)}")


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

        listing = replace_nodes(state, list_block)
        changed = [name for name in blocks if name not in self._saved_blocks]
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(lambda name: _write_block(self.folder / name, blocks[name]), changed))
        sync_folder(self.folder)
        write_tree(self.file, "state", listing)
        sync_folder(self.folder)

        self._saved_blocks = set(blocks)
        for path in self.own_files():
            if path != self.file and path.name not in blocks:
                with suppress(PermissionError):  # Windows keeps a file that is open. The next save tries again.
                    path.unlink()

    def own_files(self) -> list[Path]:
        """Whatever else is in the folder is someone else's."""
        names = {path: path.name.removesuffix(PARTIAL_SUFFIX) for path in self.folder.glob("*")}
        return [path for path, name in names.items() if name == self.file.name or _BLOCK_NAME.fullmatch(name)]

    def load(self) -> State:
        """Blocks are read when they are used."""

        def open_block(node: Any, place: str) -> Block | None:
            if not isinstance(node, dict) or "$block" not in node:
                return None
            name = Path(node["$block"]).name
            self._saved_blocks.add(name)
            return Block(node["revision"], partial(_read_block, self.folder / name))

        return replace_nodes(read_tree(self.file, "state"), open_block)


def replace_nodes(node: Any, replacement: Callable[[Any, str], Any], place: str = "") -> Any:
    """A copy of the tree, in which nodes give way to their replacements where those are not None."""
    if (replaced := replacement(node, place)) is not None:
        return replaced
    if not isinstance(node, dict):
        return node
    prefix = f"{place}." if place else ""
    return {key: replace_nodes(value, replacement, f"{prefix}{key}") for key, value in node.items()}


def _write_block(path: Path, block: Block) -> None:
    """The arrays go straight into the compressor. `safetensors.numpy.save` would copy them, and hold the GIL."""
    arrays = {name: np.ascontiguousarray(array) for name, array in block.read().items()}
    pieces = [_safetensors_header(arrays), *(array.reshape(-1).view(np.uint8).data for array in arrays.values())]
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    with (
        replacing(path) as (beside,),
        beside.open("wb") as file,
        compressor.stream_writer(file, size=sum(map(len, pieces))) as stream,
    ):
        for piece in pieces:
            stream.write(piece)


def _safetensors_header(arrays: dict[str, Array]) -> memoryview:
    entries, offset = {}, 0
    for name, array in arrays.items():
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(entries).encode()
    return memoryview(struct.pack("<Q", len(text)) + text)


def _read_block(path: Path) -> dict[str, Array]:
    try:
        return safetensors.numpy.load(zstandard.decompress(path.read_bytes()))
    except (FileNotFoundError, zstandard.ZstdError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged, so the run cannot resume. Copy it again.") from error
