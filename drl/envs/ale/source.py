"""An Atari game under one protocol, as a source of environments."""

import copy
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Annotated, Any, Literal

from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from drl.core.errors import UserError
from drl.envs.ale import atari
from drl.envs.gym import Env
from drl.envs.source import EnvSource, shortened
from drl.envs.subprocesses import SubprocessVector
from drl.envs.vector import VectorEnv

# These wait for FIRE, and were seen to stand still for over 16,000 steps of waiting. A still picture alone proves
# nothing: Hangman ends by itself after 4,091 still steps, and Haunted House moves on after 1,279.
_GAMES_THAT_WAIT = ("beam_rider", "bowling", "breakout", "double_dunk", "video_pinball")


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: int | None = None
    difficulty: int | None = None
    obs_type: Literal["grayscale", "ram"] = "grayscale"
    frame_stack: Annotated[int, Field(ge=1, le=atari.DEEPEST_STACK)] | None = None
    repeat_action_probability: Annotated[float, Field(ge=0, le=1)] | None = None
    full_action_space: bool = False


def _read_options(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return _Options(**options).model_dump(exclude_unset=True, exclude_none=True)
    except ValidationError as error:
        mistake = error.errors()[0]
        key = mistake["loc"][0]
        if mistake["type"] != "extra_forbidden":
            reason = mistake["msg"].replace("Input should", "it should")
            raise UserError(f"env_options.{key} cannot be {mistake['input']!r}: {reason}.") from None
        raise UserError(
            f"Atari's env_options are {', '.join(_Options.model_fields)}, and not {key}. clip_rewards and "
            "life_loss_ends_episode are settings of their own. The id chooses the rest of the protocol: "
            "ALE/Pong-v5 is sticky and PongNoFrameskip-v4 is classic."
        ) from None


class AtariSource(EnvSource):
    has_emulators = has_plain_resets = True

    def __init__(self, game: str, protocol: atari.Protocol, options: dict[str, Any], limit: int | None) -> None:
        self.options = _read_options(options)
        title = atari.playable_games()[game]
        self.name = f"ALE/{title}-v5" if protocol == "sticky" else f"{title}NoFrameskip-v4"
        self.protocol, self.life_loss_ends_episode = protocol, protocol == "classic"
        self.own_limit = atari.MAX_EPISODE_STEPS
        self.max_episode_steps = limit or atari.MAX_EPISODE_STEPS
        self.frames_per_second = atari.AtariEnv.metadata["render_fps"]
        self._game = game
        self._render_mode: str | None = None
        self._options: dict[str, Any] = {"protocol": protocol, "max_episode_steps": self.max_episode_steps}
        self._options |= self.options
        with closing(atari.AtariVector(game, 1, **self._options)) as probe:
            self.spaces, self.action_names, self.stack = probe.spaces, probe.action_names, probe.stack
            self._is_native = probe.is_native
        self.waits_for_player = game in _GAMES_THAT_WAIT and self._is_native  # another mode may have a clock

    def single(self) -> Env:
        stacked = FrameStackObservation(atari.AtariEnv(self._game, self._render_mode, **self._options), self.stack)
        return stacked if self.spaces.kind == "image" else FlattenObservation(stacked)

    def rendering(self, max_steps: int | None = None) -> EnvSource:
        source = copy.copy(self)
        source._render_mode = "rgb_array"
        source._options = self._options | {"max_episode_steps": shortened(self.max_episode_steps, max_steps)}
        return source

    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        options: dict[str, Any] = self._options | {"life_loss_ends_episode": self.life_loss_ends_episode}
        make: Callable[[int], VectorEnv] = partial(atari.AtariVector, self._game, threads=threads, **options)
        if not processes:
            return make(num_envs)
        if self._is_native:
            raise UserError("machine.env_processes is for Python environments: emulators have threads of their own.")
        return SubprocessVector(make, num_envs, self.spaces, processes, self.stack)
