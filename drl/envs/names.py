"""What an environment's name refers to: an Atari game, a maze file, a user's module or a function."""

import json
import os
import re
import zlib
from collections.abc import Collection
from importlib import import_module
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from drl.core.errors import UserError
from drl.envs.ale import atari
from drl.envs.gym import Env

# A function cannot be saved. Its runs carry a name with this prefix, which only tells them apart.
FUNCTION_PREFIX = "function/"

MAZE_SUFFIXES = (".txt", ".maze")

_ATARI_ID = re.compile(r"(ale_py:)?(ale/)?(?P<game>.+?)(?P<variant>noframeskip|deterministic)?(-v(?P<version>[045]))?")

_requested_modules: set[str] = set()


def module_of(name: str) -> str | None:
    """The user's module that `find_env` would import for this id."""
    module, colon, _ = name.strip().rpartition(":")
    return module if colon and module != "ale_py" and not is_maze_file(name) else None


def is_maze_file(name: str) -> bool:
    return name.lower().endswith(MAZE_SUFFIXES) or os.path.isfile(name)  # noqa: PTH113 (never raises)


def import_user_module(module: str) -> None:
    try:
        import_module(module)
    except (ModuleNotFoundError, TypeError, ValueError) as error:
        raise UserError(f"Cannot import {module!r}: {error}. Install it, or run from its folder.") from error
    _requested_modules.add(module)


def module_list(imports: Collection[str]) -> Collection[str]:
    return [imports] if isinstance(imports, str) else imports


def import_requested(imports: Collection[str]) -> None:
    for module in module_list(imports):
        import_user_module(module)


def requested_modules() -> list[str]:
    """Those that the user has asked for, and that were not merely imported by something else."""
    return sorted(_requested_modules)


def not_permitted(name: str, module: str) -> UserError:
    """Importing runs code, so a file alone can never ask for it."""
    return UserError(
        f"{name} needs the module {module!r}, and a file cannot import code by itself. "
        f"If you trust it, add --import {module} (in Python, imports=[{module!r}])."
    )


def require_permission(env: Any, imports: Collection[str]) -> None:
    if isinstance(env, str) and (module := module_of(env)) is not None and module not in module_list(imports):
        raise not_permitted(f"The environment {env!r}", module)


def atari_game(name: str) -> tuple[str, atari.Protocol] | None:
    match = _ATARI_ID.fullmatch(name.lower())
    if match is None:
        return None
    spelling = re.sub(r"[-_ *'.]", "", match["game"])
    game = next((rom for rom in atari.playable_games() if rom.replace("_", "") == spelling), None)
    if game is None:
        return None
    others = [spec.id for spec in gym.registry.values() if "ale_py" not in str(spec.entry_point)]
    if name in others:
        return None
    if namesakes := [other for other in others if other.lower().rpartition("-v")[0] == name.lower()]:
        raise UserError(f"{name!r} could be {namesakes[0]} or ALE/{atari.playable_games()[game]}-v5. Use the full id.")
    classic = match["version"] == "4" or (match["version"] is None and match["variant"] is not None)
    return game, "classic" if classic else "sticky"


def traits(layer: Env) -> set[str]:
    """The wrappers, numbers, text and functions that a new environment has."""
    # Gymnasium's own classes work out their arrays and lists from options that are counted anyway.
    containers = not type(layer).__module__.startswith("gymnasium.")
    plain = [(key, _plain(value, containers)) for key, value in vars(layer).items()]
    own = {f"{type(layer).__name__} {item}" for item in [None, *plain] if item is None or item[1] is not None}
    return own | (traits(layer.env) if isinstance(layer, gym.Wrapper) else set())


def function_name(core: Any, shared_traits: set[str]) -> str:
    """An unwrapped environment's name, and a checksum of the traits that two new ones share."""
    steady, spec = sorted(shared_traits), core.spec
    described = json.dumps([steady, spec and spec.kwargs], default=lambda value: type(value).__name__)
    return f"{FUNCTION_PREFIX}{spec.id if spec else type(core).__name__}-{zlib.crc32(described.encode()):08x}"


def without_checksum(name: str) -> str:
    return name.rpartition("-")[0] if name.startswith(FUNCTION_PREFIX) else name


def _plain(value: Any, containers: bool) -> Any:
    """What can be said of a value that will be the same in another process, or None."""
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, FunctionType) and not value.__module__.startswith("gymnasium."):
        code, captured = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        used = [*code.co_consts, *code.co_names, *(value.__defaults__ or ()), *captured]
        return code.co_code.hex(), [part for part in used if isinstance(part, int | float | str)]
    if containers and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return zlib.crc32(value.tobytes())
    if containers and isinstance(value, list | tuple) and value:
        return [_plain(item, containers) for item in value]
    return None
