"""Mazes as Gymnasium environments."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from drl.core.errors import UserError
from drl.core.mdp import FiniteMDP
from drl.core.records import Array
from drl.problems import layouts
from drl.problems.maze import ACTIONS, Maze

COLOURS = np.zeros((256, 3), np.uint8)
for _code, _colour in {
    layouts.WALL: (45, 50, 60),
    layouts.FREE: (240, 240, 235),
    layouts.START: (200, 215, 240),
    layouts.EXIT: (60, 175, 95),
    layouts.MINE: (215, 60, 55),
    layouts.CHARGER: (245, 200, 60),
}.items():
    COLOURS[_code] = _colour
_ROBOT_COLOUR = (35, 90, 200)

_RENDER_PIXELS = 384
_SMALLEST_PICTURE_SIDE = 8


class MazeEnv(gym.Env[Any, int]):
    """A small built-in maze, the one in `layout`, or one generated from `size` and `seed`.

    `observation` is "state" for the cell's number, or "picture" for an RGB image. Other options are `Maze`'s.
    `info["action_mask"]` gives the legal moves. An illegal one costs a move and goes nowhere.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    action_names = tuple(ACTIONS)
    suggested_gamma = 1.0

    def __init__(
        self,
        layout: str | None = None,
        *,
        size: int | None = None,
        seed: int | None = None,
        observation: str = "state",
        render_mode: str | None = None,
        **rules: float,
    ) -> None:
        if (size is not None and layout is not None) or (size is None and seed is not None):
            raise UserError("A maze takes either a layout, or a size with an optional seed.")
        if observation not in ("state", "picture"):
            raise UserError(f"A maze's observation is 'state' or 'picture', not {observation!r}.")
        if size is None:
            cells = layouts.parse_layout(layouts.SMALL if layout is None else str(layout))
        else:
            cells = layouts.generate_layout(size, seed or 0)
        self.maze = maze = Maze(cells, **rules)
        self.render_mode = render_mode
        open_cells = int(np.count_nonzero(~maze.walls))
        self.suggested_max_episode_steps = max(100, 10 * open_cells)
        self.suggested_steps = min(max(500_000, 2 * open_cells**2), 50_000_000)  # for a tabular agent
        self.state = maze.start
        self._zoom = math.ceil(_SMALLEST_PICTURE_SIDE / min(cells.shape)) if observation == "picture" else 0
        self.action_space = spaces.Discrete(len(ACTIONS))  # type: ignore[assignment]
        self.observation_space = (
            spaces.Box(0, 255, self._picture().shape, np.uint8) if self._zoom else spaces.Discrete(cells.size)
        )
        # Memory views give Python numbers, several times as fast as indexing an array does.
        self._masks = maze.legal.astype(np.int8)
        self._legal, self._rewards, self._terminal = maze.legal.data, maze.entry_rewards.data, maze.terminal.data

    def finite_mdp(self) -> FiniteMDP:
        return self.maze.mdp()

    def action_mask(self, state: int) -> Array:
        return self._masks[state].copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.maze.start
        return self._picture() if self._zoom else self.state, {"action_mask": self.action_mask(self.state)}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, maze = self.state, self.maze
        if not 0 <= action < len(ACTIONS):
            raise ValueError(f"a maze's actions are 0 to {len(ACTIONS) - 1}, not {action}")
        reward = -1.0 * maze.move_cost
        if self._legal[state, action]:
            if maze.slip and self.np_random.random() < maze.slip:
                (moves,) = maze.legal[state].nonzero()
                action = moves[int(self.np_random.random() * len(moves))]
            self.state = state = state + maze.offsets[action]
            reward = self._rewards[state]
        observation = self._picture() if self._zoom else state
        return observation, reward, bool(self._terminal[state]), False, {"action_mask": self._masks[state].copy()}

    def _picture(self) -> Array:
        image = COLOURS[self.maze.cells]
        image[divmod(self.state, image.shape[1])] = _ROBOT_COLOUR
        return _enlarge(image, self._zoom)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        cells = self.maze.cells
        zoom = max(1, _RENDER_PIXELS // max(cells.shape))
        image = _enlarge(COLOURS[cells], zoom)
        if zoom >= 8:
            image[::zoom] = image[:, ::zoom] = COLOURS[layouts.WALL]
        row, column = divmod(self.state, cells.shape[1])
        from_centre = np.linspace(-1, 1, zoom + 2)[1:-1]
        disc = np.hypot(from_centre[:, None], from_centre) < 0.65
        image[row * zoom : (row + 1) * zoom, column * zoom : (column + 1) * zoom][disc] = _ROBOT_COLOUR
        return image


class RobotMazeEnv(MazeEnv):
    """The 3×3 maze that the tutorial works by hand."""

    suggested_gamma = 0.8

    def __init__(self, **options: Any) -> None:
        super().__init__(layouts.ROBOT, **{"move_cost": 10, "exit_reward": 100, "charger_reward": 10, **options})


def _enlarge(image: Array, zoom: int) -> Array:
    return image.repeat(zoom, axis=0).repeat(zoom, axis=1)
