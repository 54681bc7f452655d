"""A box on the ground that learns to drag itself along with a two-joint arm."""

import math
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from drl.core.records import Array

Point: TypeAlias = tuple[float, float]

NOTCHES = 7
SHOULDER_ANGLES = np.radians(np.linspace(-25, 50, NOTCHES))  # above the horizontal
ELBOW_ANGLES = np.radians(np.linspace(-135, -15, NOTCHES))  # relative to the upper arm
ACTIONS = {"shoulder down": (-1, 0), "shoulder up": (1, 0), "elbow in": (0, -1), "elbow out": (0, 1)}
BODY_LENGTH, BODY_HEIGHT, UPPER_ARM, FOREARM = 8.0, 4.0, 6.0, 5.0
START = NOTCHES**2 - 1 - NOTCHES // 2  # the arm raised, and half bent


def arm(state: int) -> list[Point]:
    """Shoulder, elbow and hand, measured from the body's rear bottom corner while the body lies flat."""
    shoulder, elbow = SHOULDER_ANGLES[state // NOTCHES], ELBOW_ANGLES[state % NOTCHES]
    joints = [(BODY_LENGTH, BODY_HEIGHT)]
    for length, angle in ((UPPER_ARM, shoulder), (FOREARM, shoulder + elbow)):
        joints.append((joints[-1][0] + length * math.cos(angle), joints[-1][1] + length * math.sin(angle)))
    return joints


def distance_dragged(state: int, next_state: int) -> float:
    """A hand that would be below the ground grips it and tips the body up, and the rear corner slides."""
    hands = [arm(state)[-1], arm(next_state)[-1]]
    (x0, y0), (x1, y1) = hands
    if min(y0, y1) >= 0:
        return 0.0
    # Only the part of the move in which the hand is on the ground counts.
    before, after = (math.hypot(x, y) if y < 0 else x0 + (x1 - x0) * y0 / (y0 - y1) for x, y in hands)
    return before - after


def _outcomes(state: int) -> dict[int, list[tuple[float, int, float, bool]]]:
    shoulder, elbow = divmod(state, NOTCHES)
    return {
        action: [(1.0, arrival, distance_dragged(state, arrival), False)]
        for action, (lift, reach) in enumerate(ACTIONS.values())
        if 0 <= shoulder + lift < NOTCHES and 0 <= elbow + reach < NOTCHES
        for arrival in [state + lift * NOTCHES + reach]
    }


class CrawlerEnv(gym.Env[int, int]):
    """The state is `shoulder notch × 7 + elbow notch`, and an action moves one joint one notch.

    The reward is the distance that the body moves forward. A joint at its limit is masked, and does not move.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_names = tuple(ACTIONS)
    suggested_gamma = 0.95

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Discrete(NOTCHES**2)  # type: ignore[assignment]
        self.action_space = spaces.Discrete(len(ACTIONS))  # type: ignore[assignment]
        self.P = {state: _outcomes(state) for state in range(NOTCHES**2)}
        self.state, self.position = START, 0.0

    def action_mask(self, state: int) -> Array:
        return np.array([action in self.P[state] for action in range(len(ACTIONS))], np.int8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.position = START, 0.0
        return self.state, {"action_mask": self.action_mask(self.state)}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        [(_, self.state, distance, _)] = self.P[self.state].get(int(action), [(1.0, self.state, 0.0, False)])
        self.position += distance
        return self.state, distance, False, False, {"action_mask": self.action_mask(self.state)}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (480, 256), (240, 240, 235))
        draw = ImageDraw.Draw(image)
        joints, dark, zoom, ground = arm(self.state), (45, 50, 60), 15, 220
        tip = max(0.0, -math.atan2(joints[-1][1], joints[-1][0]))

        def on_screen(point: Point) -> Point:
            x, y = point
            return 100 + zoom * (x * math.cos(tip) - y * math.sin(tip)), ground - zoom * (
                x * math.sin(tip) + y * math.cos(tip)
            )

        draw.rectangle([(0, ground), image.size], (205, 190, 160))
        for mark in range(5 * math.floor(self.position / 5) - 10, int(self.position) + 30, 5):  # the view follows
            x = 100 + zoom * (mark - self.position)
            draw.line([(x, ground), (x, ground + 8)], dark)
            draw.text((x, ground + 10), str(mark), dark, anchor="ma", font_size=13)
        body = [(0.0, 0.0), (BODY_LENGTH, 0.0), (BODY_LENGTH, BODY_HEIGHT), (0.0, BODY_HEIGHT)]
        draw.polygon([on_screen(corner) for corner in body], (35, 90, 200))
        draw.line([on_screen(joint) for joint in joints], dark, 6, "curve")
        for joint in joints[:2]:
            draw.circle(on_screen(joint), 6, (245, 200, 60))
        return np.array(image)
