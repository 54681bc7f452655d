"""The saved policy that `init_from` names, and how its task relates to a new run's."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import torch

from drl.config.overrides import Settings
from drl.config.schema import dotted
from drl.core.records import State
from drl.envs import Spaces, names


@dataclass(frozen=True, eq=False)
class StartingPoint:
    """It holds only data, so it needs none of the code that trained it, and can be sent to another machine."""

    name: str
    tree: State  # as in a policy's file
    settings: Settings  # of the run that trained it, with the defaults that an older format leaves out

    @property
    def weights(self) -> State:
        return self.tree["network"]

    @property
    def spaces(self) -> Spaces:
        return Spaces.from_json(self.tree["spaces"])

    @property
    def q_head(self) -> str | None:
        """As `dqn.head` names it, or None if the network gives no Q-values."""
        return self.settings.get("dqn", {}).get("head", "scalar") if "head.weight" in self.weights else None

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name, value in sorted(self.weights.items()):
            digest.update(name.encode() + (value.numpy().tobytes() if torch.is_tensor(value) else b""))
        return digest.hexdigest()[:16]

    def settings_under(self, *keys: str) -> Settings:
        """Those settings, or all of those sections', with dotted keys. Any that it lacks are left out."""
        starts = tuple(f"{key}." for key in keys)
        return {key: value for key, value in dotted(self.settings).items() if f"{key}.".startswith(starts)}

    def has_task_of(self, settings: Settings) -> bool:
        """Whether it was trained on the same environment. Atari's two protocols count as one."""
        ours, theirs = (
            (_game(one) or one["env"].rpartition(":")[2], one["env_options"], one["clip_rewards"])
            for one in (self.settings, settings)
        )
        return ours == theirs

    def is_of_another_kind(self, settings: Settings) -> bool:
        """Whether its environment is known to be another game or problem. Of users' environments, nothing is known."""
        ours, theirs = _kind(self.settings), _kind(settings)
        whole_joystick = all(one["env_options"].get("full_action_space") for one in (self.settings, settings))
        return None not in (ours, theirs) and ours != theirs and not whole_joystick

    def has_actions_of(self, settings: Settings, spaces: Spaces) -> bool:
        """Whether each action means the same in both, as far as that can be known."""
        return self.spaces.actions.layout == spaces.actions.layout and not self.is_of_another_kind(settings)


def _id(settings: Settings) -> str:
    return names.without_checksum(settings["env"]).removeprefix(names.FUNCTION_PREFIX).rpartition(":")[2]


def _game(settings: Settings) -> str | None:
    found = settings["protocol"] != "none" and names.atari_game(_id(settings))
    return found[0] if found else None


def _kind(settings: Settings) -> str | None:
    """The Atari game, or the class of one of Gymnasium's or drl's own environments."""
    if game := _game(settings):
        return game
    spec = gym.registry.get(_id(settings))
    entry_point = str(spec.entry_point) if spec else ""
    if entry_point.endswith("MazeEnv") or settings["env"].lower().endswith(names.MAZE_SUFFIXES):
        return "maze" if spec is None or entry_point.startswith("drl.") else None
    return entry_point.partition(":")[2] if entry_point.startswith(("gymnasium.", "drl.")) else None
