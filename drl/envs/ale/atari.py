"""Atari on ALE's native vector environment, which skips frames, takes their maximum and resizes in C++."""

import ctypes
import os
from typing import Any, Literal, TypeAlias

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.spaces import Box, Discrete

from drl.core.errors import UserError
from drl.core.records import Array, TimeStep, any_true
from drl.core.seeds import ENV_SEED_LIMIT
from drl.envs.ale.consoles import Consoles, load_game
from drl.envs.spaces import Spaces
from drl.envs.vector import MAX_ENVS, NO_SEED, Outcome, VectorEnv

# sticky: actions repeat with probability 0.25. classic: no-op starts, FIRE pressed, and lives as episodes.
# custom: a game from `gymnasium.make`, which the user has preprocessed.
Protocol: TypeAlias = Literal["sticky", "classic", "custom"]

FRAMES_PER_STEP = 4
MAX_EPISODE_FRAMES = 108_000
MAX_EPISODE_STEPS = MAX_EPISODE_FRAMES // FRAMES_PER_STEP
STACK = 4
DEEPEST_STACK = 64
RAM_BYTES = 128
SCREEN = (84, 84)


def playable_games() -> dict[str, str]:
    """ROM names, with the names that ids use. Two-player ROMs, which end the process, are not registered."""
    return {spec.kwargs["game"]: spec.name for spec in gym.registry.values() if spec.namespace == "ALE"}


def emulator_seed(env_rng: np.random.Generator) -> int:
    """What `AtariEnv` seeds its emulator with, given its `np_random`."""
    return int(env_rng.integers(ENV_SEED_LIMIT))


def variants(game: str) -> dict[str, list[int]]:
    """The game's modes and difficulties, each with the default first."""
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = load_game(game)
    state = emulator.cloneState()
    return {
        "mode": sorted(emulator.getAvailableModes(), key=lambda mode: mode != state.getCurrentMode()),
        "difficulty": sorted(emulator.getAvailableDifficulties(), key=lambda level: level != state.getDifficulty()),
    }


def _unusual_variant(game: str, **asked: int | None) -> dict[str, int]:
    """The mode and difficulty that are not the game's defaults."""
    given = {name: number for name, number in asked.items() if number is not None}
    available = variants(game) if given else {}
    for name, number in given.items():
        if number not in available[name]:
            raise UserError(f"The {name} of {game} must be one of {sorted(available[name])}, not {number!r}.")
    return {name: number for name, number in given.items() if number != available[name][0]}


class AtariVector(VectorEnv):
    """Emulators of one Atari game, which run on their own threads between `send` and `recv`.

    A step is 4 emulator frames. It gives one grey frame in shape [1, 84, 84], and the unclipped reward. The step after
    an episode's last ignores its action, and starts a new episode.

    ALE's vector environment has no RAM, `mode` or `difficulty`. With those the emulators run in turn, in `recv`.

    Args:
        game: The ROM's name, such as "space_invaders".
        num_envs: The number of emulators, up to 1,024.
        protocol: "sticky" has sticky actions. "classic" has no-op starts, FIRE pressed for you, and lives as episodes.
        full_action_space: All 18 actions, in place of the game's own.
        mode, difficulty: A variant of the game.
        obs_type: With "ram", a step gives the console's 128 bytes.
        frame_stack: How many steps' frames the network sees: by default 4, or 1 of RAM. `FrameStack` joins them.
        repeat_action_probability: Of sticky actions. The default is the protocol's.
        life_loss_ends_episode: Whether a lost life sets `TimeStep.life_lost`. The default is the protocol's.
        max_episode_steps: Truncates each game after this many steps. The default is 27,000.
        threads: For the emulators.
        colour: A step gives the whole screen in RGB, for people to watch.
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        *,
        protocol: Protocol = "sticky",
        full_action_space: bool = False,
        mode: int | None = None,
        difficulty: int | None = None,
        obs_type: Literal["grayscale", "ram"] = "grayscale",
        frame_stack: int | None = None,
        repeat_action_probability: float | None = None,
        life_loss_ends_episode: bool | None = None,
        max_episode_steps: int = MAX_EPISODE_STEPS,
        threads: int = 1,
        colour: bool = False,
    ) -> None:
        self._ale: AtariVectorEnv | Consoles | None = None
        if game not in playable_games():
            raise ValueError(f"{game!r} is not the ROM name of a one-player Atari game, such as 'space_invaders'")
        if protocol not in ("sticky", "classic"):
            raise ValueError(f"protocol must be 'sticky' or 'classic', not {protocol!r}")
        if not (1 <= num_envs <= MAX_ENVS and threads >= 1 and 1 <= max_episode_steps < 2**29):
            raise ValueError(f"need 1 to {MAX_ENVS} environments, a thread, and a step limit from 1 to 2**29")
        if obs_type not in ("grayscale", "ram"):
            raise ValueError(f"obs_type must be 'grayscale' or 'ram', not {obs_type!r}")
        classic, ram = protocol == "classic", obs_type == "ram"
        self.stack = (1 if ram else STACK) if frame_stack is None else frame_stack
        if repeat_action_probability is None:
            repeat_action_probability = 0.0 if classic else 0.25
        if not (1 <= self.stack <= DEEPEST_STACK and 0 <= repeat_action_probability <= 1):
            raise ValueError(f"need a frame_stack from 1 to {DEEPEST_STACK}, and a probability from 0 to 1")
        self._life_loss_ends_episode = classic if life_loss_ends_episode is None else life_loss_ends_episode
        self._process = os.getpid()
        ALEInterface.setLoggerMode(LoggerMode.Error)  # or each emulator prints a banner
        height, width = load_game(game).getScreenDims() if colour else SCREEN  # most are 210×160, and some are taller
        self._frame_shape = (1, height, width, 3) if colour else (RAM_BYTES,) if ram else (1, *SCREEN)
        options: dict[str, Any] = {
            "img_height": height,
            "img_width": width,
            "grayscale": not colour,
            "frameskip": FRAMES_PER_STEP,
            "max_num_frames_per_episode": max_episode_steps * FRAMES_PER_STEP,
            "full_action_space": full_action_space,
            "repeat_action_probability": repeat_action_probability,
            "noop_max": 31 if classic else 0,  # an exclusive bound
        }
        self.is_native = not (_unusual_variant(game, mode=mode, difficulty=difficulty) or ram)
        if self.is_native:
            self._ale = AtariVectorEnv(
                game,
                num_envs,
                num_threads=min(threads, num_envs),
                stack_num=1,  # ALE pads its stacks with zeros, and they would be 4 times as much to copy
                reward_clipping=False,  # it would hide the real score
                use_fire_reset=False,  # it lasts one frame, and is not repeated after a lost life
                **options,
            )
            action_set = self._ale.ale.get_action_set()
        else:
            self._ale = Consoles(game, num_envs, mode=mode, difficulty=difficulty, ram=ram and not colour, **options)
            action_set = self._ale.action_set
        shape = (self.stack * RAM_BYTES,) if ram else (self.stack, *SCREEN)
        super().__init__(num_envs, Spaces(Box(0, 255, shape, np.uint8), Discrete(len(action_set))))
        self.action_names = [action.name for action in action_set]
        self._fire = action_set.index(Action.FIRE) if classic and Action.FIRE in action_set else None
        self._all_legal = np.ones((num_envs, len(action_set)), bool)
        self.lives, self._life_lost = np.zeros(num_envs, np.int32), np.zeros(num_envs, bool)

    def _emulators(self) -> AtariVectorEnv | Consoles:
        if self._ale is None:
            raise RuntimeError("these Atari environments are closed")
        if os.getpid() != self._process:
            raise RuntimeError("Atari environments do not survive fork. Make them in the process that uses them.")
        return self._ale

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        if self._fire is not None and self.latest is not None:
            actions[self.latest.first | self._life_lost] = self._fire
        stepping = seeds is None or any_true(seeds == NO_SEED)
        if stepping:
            self._emulators().send(actions)
        self._orders = actions, restarting, seeds, stepping

    def _recv(self) -> Outcome:
        ale = self._emulators()
        actions, restarting, seeds, stepping = self._orders
        if stepping:
            frames, rewards, terminated, truncated, info = ale.recv()
            lives = info["lives"]
        else:
            frames = np.empty((self.num_envs, *self._frame_shape), np.uint8)
            rewards, lives = np.zeros((2, self.num_envs), np.int32)
            terminated, truncated = np.zeros((2, self.num_envs), bool)

        if seeds is not None and any_true(seeded := seeds != NO_SEED):
            reset_frames, info = ale.reset(seed=seeds[seeded], options={"reset_mask": seeded})
            frames[seeded], lives[seeded] = reset_frames[seeded], info["lives"][seeded]
        if any_true(restarting):
            rewards[restarting] = terminated[restarting] = truncated[restarting] = 0

        # Some games show no lives for a few frames before they end. That is one ending, not two.
        self._life_lost, self.lives = (lives < self.lives) & (lives > 0) & ~restarting, lives
        life_lost = self._life_lost & self._life_loss_ends_episode
        return Outcome(frames, self._all_legal, actions, rewards, terminated, truncated, life_lost)

    def close(self) -> None:
        if self._ale is not None and os.getpid() != self._process:
            # Freeing it would wait for ever on threads that the fork did not copy, so it is kept for good.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._ale))
        self._ale = None  # ALE's own close does nothing

    def __del__(self) -> None:
        self.close()


class AtariEnv(gym.Env[Array, int]):
    """One preprocessed Atari game as a Gymnasium environment, with whole games and unclipped rewards.

    An observation is one grey frame in shape [84, 84], and `drl.make_env` adds the stack of frames. `info["lives"]`
    has the lives that are left.

    Args:
        game: The ROM's name, such as "space_invaders".
        render_mode: With "rgb_array", `render` gives the screen in colour.
        options: Keywords of `AtariVector`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAMES_PER_STEP}

    def __init__(self, game: str, render_mode: str | None = None, **options: Any) -> None:
        self._game, self.render_mode = AtariVector(game, 1, **options), render_mode
        # ALE's vector environment cannot render, so a twin in colour gets the same seeds and actions.
        self._games = [self._game, *([AtariVector(game, 1, colour=True, **options)] if render_mode else [])]
        self.protocol: Protocol = options.get("protocol", "sticky")
        self.suggested_max_episode_steps = options.get("max_episode_steps", MAX_EPISODE_STEPS)
        self._shape = (RAM_BYTES,) if options.get("obs_type") == "ram" else SCREEN
        self.observation_space = Box(0, 255, self._shape, np.uint8)
        self.action_space = Discrete(self._game.spaces.num_actions)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        latest = self._game.latest
        if seed is None and latest is not None and latest.last[0]:
            step = self._step_all(0)  # the emulator's own restart, which is far quicker than seeding it
        else:
            step = self._step_all(0, np.array([emulator_seed(self.np_random)]))
        return step.observation.reshape(self._shape), {"lives": int(self._game.lives[0])}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if self._game.latest is None or self._game.latest.last[0]:
            raise gym.error.ResetNeeded("No game is under way. Call reset first.")
        step = self._step_all(action)
        info = {"life_lost": bool(step.life_lost[0]), "lives": int(self._game.lives[0])}
        observation = step.observation.reshape(self._shape)
        return observation, float(step.reward[0]), bool(step.terminated[0]), bool(step.truncated[0]), info

    def _step_all(self, action: int, seeds: Array | None = None) -> TimeStep:
        for game in self._games:
            game.send([action], seeds)
        step, *_ = (game.recv() for game in self._games)
        return step

    def render(self) -> Any:
        step = self._games[-1].latest
        return step.observation[0, 0] if self.render_mode and step else None

    def close(self) -> None:
        for game in self._games:
            game.close()
