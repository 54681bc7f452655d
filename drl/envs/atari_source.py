"""An Atari game under one protocol, as a source of environments."""

import copy
from contextlib import closing
from typing import Any

from gymnasium.wrappers import FrameStackObservation

from drl.core.errors import UserError
from drl.envs import atari
from drl.envs.gym import Env
from drl.envs.source import EnvSource, shortened
from drl.envs.vector import VectorEnv

# These wait for FIRE, and were seen to stand still for over 16,000 steps of waiting. A still picture alone proves
# nothing: Hangman ends by itself after 4,091 still steps, and Haunted House moves on after 1,279.
_GAMES_THAT_WAIT = ("beam_rider", "bowling", "breakout", "double_dunk", "video_pinball")


class AtariSource(EnvSource):
    has_emulators = True

    def __init__(self, game: str, protocol: atari.Protocol, options: dict[str, Any], limit: int | None) -> None:
        self.options = dict(options)
        full_action_space = options.pop("full_action_space", False)
        if options or not isinstance(full_action_space, bool):
            raise UserError(
                "Atari's only env_option is full_action_space, true or false. The id chooses the protocol: "
                "ALE/Pong-v5 is sticky and PongNoFrameskip-v4 is classic."
            )
        title = atari.playable_games()[game]
        self.name = f"ALE/{title}-v5" if protocol == "sticky" else f"{title}NoFrameskip-v4"
        self.protocol, self.stack = protocol, atari.STACK
        self.max_episode_steps = limit or atari.MAX_EPISODE_STEPS
        self.frames_per_second = atari.AtariEnv.metadata["render_fps"]
        self.waits_for_player = game in _GAMES_THAT_WAIT
        self._game = game
        self._render_mode: str | None = None
        self._options: dict[str, Any] = {
            "protocol": protocol,
            "full_action_space": full_action_space,
            "max_episode_steps": self.max_episode_steps,
        }
        with closing(atari.AtariVector(game, 1, **self._options)) as probe:
            self.spaces, self.action_names = probe.spaces, probe.action_names

    def single(self) -> Env:
        return FrameStackObservation(atari.AtariEnv(self._game, self._render_mode, **self._options), atari.STACK)

    def rendering(self, max_steps: int | None = None) -> EnvSource:
        source = copy.copy(self)
        source._render_mode = "rgb_array"
        source._options = self._options | {"max_episode_steps": shortened(self.max_episode_steps, max_steps)}
        return source

    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        return atari.AtariVector(self._game, num_envs, threads=threads, **self._options)
