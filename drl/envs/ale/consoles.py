"""Emulators stepped from Python, for what ALE's vector environment lacks: modes, difficulties and RAM."""

from functools import cache
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, roms

from drl.core.records import Array


def load_game(game: str) -> ALEInterface:
    emulator = ALEInterface()
    emulator.loadROM(str(roms.get_rom_path(game)))
    return emulator


class Consoles:
    """Answers the calls that `AtariVector` makes of `ale_py.vector_env.AtariVectorEnv`, with the same frames.

    The emulators run one after another, in `recv`. `noop_max` is an exclusive bound, as it is there.
    """

    def __init__(self, game: str, num_envs: int, *, full_action_space: bool, **options: Any) -> None:
        self._consoles = [_Console(game, **options) for _ in range(num_envs)]
        emulator = self._consoles[0].emulator
        self.action_set = emulator.getLegalActionSet() if full_action_space else emulator.getMinimalActionSet()

    def reset(self, *, seed: Array, options: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        for index, number in zip(options["reset_mask"].nonzero()[0].tolist(), seed.tolist(), strict=True):
            self._consoles[index].reset(number)
        return self._observe()

    def send(self, actions: Array) -> None:
        self._actions = actions.tolist()

    def recv(self) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        orders = zip(self._consoles, self._actions, strict=True)
        rewards, terminated, truncated = zip(*(console.step(self.action_set[i]) for console, i in orders), strict=True)
        observations, info = self._observe()
        return observations, np.array(rewards, np.int32), np.array(terminated), np.array(truncated), info

    def _observe(self) -> tuple[Array, dict[str, Array]]:
        lives = np.array([console.emulator.lives() for console in self._consoles], np.int32)
        return np.array([console.observe() for console in self._consoles]), {"lives": lives}


class _Console:
    def __init__(
        self,
        game: str,
        *,
        mode: int | None,
        difficulty: int | None,
        ram: bool,
        img_height: int,
        img_width: int,
        grayscale: bool,
        frameskip: int,
        max_num_frames_per_episode: int,
        repeat_action_probability: float,
        noop_max: int,
    ) -> None:
        self._rom, self._mode, self._difficulty, self._ram = str(roms.get_rom_path(game)), mode, difficulty, ram
        self._size, self._frameskip, self._noop_max = (img_height, img_width), frameskip, noop_max
        self._frame_limit, self._frames, self._over = max_num_frames_per_episode, 0, True
        self.emulator = emulator = ALEInterface()
        emulator.setFloat("repeat_action_probability", repeat_action_probability)
        emulator.loadROM(self._rom)
        self._read_screen = emulator.getScreenGrayscale if grayscale else emulator.getScreenRGB
        self._last_screen, self._screen_before = self._read_screen(), self._read_screen()

    def reset(self, seed: int | None = None) -> None:
        emulator = self.emulator
        if seed is not None:
            self._rng = np.random.default_rng(seed)
            emulator.setInt("random_seed", seed)
            emulator.loadROM(self._rom)  # only this reads the seed, and it forgets the mode
            if self._mode is not None:
                emulator.setMode(self._mode)
            if self._difficulty is not None:
                emulator.setDifficulty(self._difficulty)
        emulator.reset_game()
        for _ in range(self._rng.integers(max(1, self._noop_max))):
            emulator.act(Action.NOOP)
            if emulator.game_over():
                emulator.reset_game()
        self._read_screen(self._last_screen)
        self._screen_before[:] = 0
        self._frames, self._over = 0, False

    def step(self, action: Action) -> tuple[int, bool, bool]:
        if self._over:
            self.reset()
            return 0, False, False
        reward, terminated = 0, False
        for left in reversed(range(self._frameskip)):
            reward += self.emulator.act(action)
            self._frames += 1
            terminated = self.emulator.game_over()
            if terminated or self._frames >= self._frame_limit:
                self._over = True
                break
            if left < 2 and not self._ram:
                self._read_screen(self._screen_before if left else self._last_screen)
        return reward, terminated, self._over and not terminated

    def observe(self) -> Array:
        if self._ram:
            return self.emulator.getRAM()
        screen = np.maximum(self._last_screen, self._screen_before, out=self._last_screen)
        return (screen if screen.shape[:2] == self._size else shrink(screen, *self._size))[None]


def shrink(image: Array, height: int, width: int) -> Array:
    """Each new pixel is the mean of the area that it covers. The sums are in OpenCV's order, so they round alike."""
    levels = image.astype(np.float32)
    for size in (width, height):
        levels = np.ascontiguousarray(levels.T)
        levels = sum(levels[rows] * weights for rows, weights in _overlaps(len(levels), size))  # type: ignore[assignment]
    return np.rint(levels).astype(np.uint8)


@cache
def _overlaps(before: int, after: int) -> list[tuple[Array, Array]]:
    """For the first, the second and each further old row that a new row covers: its number, and its weight."""
    scale = before / after
    starts = np.arange(after) * scale
    overlaps = []
    for offset in range(int(np.ceil(scale)) + 1):
        rows = np.floor(starts).astype(np.int64) + offset
        covered = np.minimum(rows + 1, starts + scale) - np.maximum(rows, starts)
        if (covered > 1e-3).any():
            weights = np.where(covered > 1e-3, covered / scale, 0).astype(np.float32)
            overlaps.append((np.minimum(rows, before - 1), weights[:, None]))
    return overlaps
