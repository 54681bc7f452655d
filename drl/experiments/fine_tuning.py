"""Finding the policy that `init_from` names, for a request and for a run that is about to take its first step."""

import copy
import os
from typing import Any

import torch

from drl.algorithms import Algorithm
from drl.algorithms.registry import validate_saved
from drl.algorithms.starting_point import StartingPoint
from drl.core.errors import UserError
from drl.policies.policy import Policy
from drl.storage.folder import RunFolder
from drl.storage.pretrained import advice_for_missing_policy
from drl.storage.trees import read_tree


def name_of_start(given: Any) -> str:
    if not isinstance(given, Policy | str | os.PathLike):
        raise UserError(
            f"init_from must be a run's folder, a .safetensors file, a Run or a Policy, not {given!r:.100}."
        )
    return repr(given) if isinstance(given, Policy) else os.fspath(given)


def read_start(given: Policy | str | os.PathLike[str]) -> StartingPoint:
    """It imports nothing. A network of the user's is a setting, and needs permission as any other does."""
    if isinstance(given, Policy):
        tree = given.to_tree()
        tree["network"] = {
            name: value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
            for name, value in tree["network"].items()
        }
    else:
        folder = RunFolder(given)
        if not (file := folder.policy if folder.path.is_dir() else folder.path).is_file():
            raise UserError(f"init_from: there is no policy at {file}. {advice_for_missing_policy(file)}")
        tree = read_tree(file, "policy")
    return StartingPoint(name_of_start(given), tree, validate_saved(tree["config"]).model_dump())


def start_of_run(config: Algorithm, folder: RunFolder, requested: StartingPoint | None) -> StartingPoint:
    """A run keeps its own copy, since it may have to begin again after the file has gone."""
    start = requested or read_start(folder.initial if folder.initial.exists() else config.init_from)
    if start.checksum != config.init_checksum:
        raise UserError(f"{start.name} no longer holds the weights that {folder.path} was to start from.")
    return start
