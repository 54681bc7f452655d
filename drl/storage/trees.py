"""Files that hold tensors and JSON but never code."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from drl.config.versions import FORMAT, require_known_format
from drl.core.errors import UserError
from drl.core.records import Array, State
from drl.storage.files import write_atomically

_METADATA_KEY = "drl"


def write_tree(path: Path, kind: str, tree: State) -> None:
    """A safetensors file. Tensors are named by their place in the tree, and the rest of it is JSON metadata."""
    arrays: dict[str, Array] = {}

    def pack(node: Any, name: str) -> Any:
        if isinstance(node, dict):
            return {key: pack(value, f"{name}.{key}" if name else key) for key, value in node.items()}
        if isinstance(node, torch.Tensor):
            arrays[name] = np.asarray(node.numpy(force=True), order="C")
            return {"$tensor": name}
        if isinstance(node, np.ndarray):
            arrays[name] = np.asarray(node, order="C")
            return {"$array": name}
        return node

    packed = pack(tree, "")
    header = {"format": FORMAT, "kind": kind, "sha256": _digest(packed, arrays), "tree": packed}
    write_atomically(path, safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(header)}))


def read_tree(path: Path, kind: str) -> State:
    """Tensors come back on the CPU, wherever they were saved from."""
    damaged = UserError(f"{path} is damaged, cut short or not a drl {kind} file. Copy it again from its source.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_METADATA_KEY])
            require_known_format(header["format"], path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header["kind"] != kind or header["sha256"] != _digest(header["tree"], arrays):
            raise damaged
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise damaged from error

    def unpack(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "$tensor" in node:
            return torch.from_numpy(arrays[node["$tensor"]])
        if "$array" in node:
            return arrays[node["$array"]]
        return {key: unpack(value) for key, value in node.items()}

    return unpack(header["tree"])


def _digest(packed: Any, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(packed).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
