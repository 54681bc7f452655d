"""Balancing a bicycle, in the model of Randløv and Alstrøm (ICML 1998)."""

import math
from collections import deque
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from drl.core.records import Array

STEP_SECONDS = 0.01
FALLEN_TILT = math.radians(12)
MAX_STEERING = math.radians(80)
# Torque on the handlebar in N·m, and the rider's displacement in metres.
ACTIONS = tuple(product((-2.0, 0.0, 2.0), (-0.02, 0.0, 0.02)))
DISPLACEMENT_NOISE = 0.02

# In metres, kilograms and seconds, with the paper's symbols.
FRONT_TO_CENTRE = 0.66  # c
RIDER_ABOVE_CENTRE = 0.30  # d_cm
HEIGHT = 0.94  # h
WHEELBASE = 1.11  # l
RADIUS = 0.34  # r
FRAME_MASS, TYRE_MASS, RIDER_MASS = 15.0, 1.7, 60.0  # M_c, M_d, M_p
MASS = FRAME_MASS + RIDER_MASS
SPEED = 10 / 3.6
GRAVITY = 9.82
SPIN = SPEED / RADIUS
TYRE_INERTIA = TYRE_MASS * RADIUS**2  # I_dc; I_dv is 1.5 times this, and I_dl half of it
INERTIA = 13 / 3 * FRAME_MASS * HEIGHT**2 + RIDER_MASS * (HEIGHT + RIDER_ABOVE_CENTRE) ** 2

_TRAIL_STEPS = 600


def accelerations(
    steering: float, steering_rate: float, tilt: float, tilt_rate: float, torque: float, displacement: float
) -> tuple[float, float]:
    """Of the tilt, and of the handlebar."""
    lean = tilt + math.atan(displacement / HEIGHT)
    # Signed curvatures, 1 / radius, of the paths of the two wheels and the centre of mass. Straight on is 0.
    front, back = math.sin(steering) / WHEELBASE, math.tan(steering) / WHEELBASE
    centre = back / math.hypot(1, (WHEELBASE - FRONT_TO_CENTRE) * back)
    turning = SPEED**2 * (TYRE_MASS * RADIUS * (front + back) + MASS * HEIGHT * centre)
    gyroscopic = TYRE_INERTIA * SPIN * steering_rate
    tilting = (MASS * HEIGHT * GRAVITY * math.sin(lean) - math.cos(lean) * (gyroscopic + turning)) / INERTIA
    return tilting, (torque - 1.5 * TYRE_INERTIA * SPIN * tilt_rate) / (0.5 * TYRE_INERTIA)


class BicycleEnv(gym.Env[Array, int]):
    """Observes the handlebar's angle and rate, and the tilt with its rate and acceleration.

    The reward is the time balanced, in seconds. It falls at a tilt of 12°.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 100}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        # The rates have no hard limits. These are far beyond what can build up before a fall.
        high = np.array([MAX_STEERING, 1000, 1, 20, 200], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Discrete(len(ACTIONS))  # type: ignore[assignment]
        self._stand_upright()

    def _stand_upright(self) -> None:
        self._state = (0.0, 0.0, 0.0, 0.0, 0.0)
        self._heading, self._steps = 0.0, 0
        self.back_wheel = (0.0, 0.0)
        self._trail = deque([self.back_wheel], _TRAIL_STEPS)

    @property
    def front_wheel(self) -> tuple[float, float]:
        x, y = self.back_wheel
        return x + WHEELBASE * math.cos(self._heading), y + WHEELBASE * math.sin(self._heading)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._stand_upright()
        return np.array(self._state, np.float32), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        torque, displacement = ACTIONS[action]
        displacement += DISPLACEMENT_NOISE * (2 * self.np_random.random() - 1)
        steering, steering_rate, tilt, tilt_rate, _ = self._state
        tilting, turning = accelerations(steering, steering_rate, tilt, tilt_rate, torque, displacement)
        tilt_rate += tilting * STEP_SECONDS
        tilt += tilt_rate * STEP_SECONDS
        steering_rate += turning * STEP_SECONDS
        steering += steering_rate * STEP_SECONDS
        if abs(steering) > MAX_STEERING:
            steering, steering_rate = math.copysign(MAX_STEERING, steering), 0.0
        self._state = steering, steering_rate, tilt, tilt_rate, tilting

        distance, (x, y) = SPEED * STEP_SECONDS, self.back_wheel
        self._heading += distance * math.tan(steering) / WHEELBASE
        self.back_wheel = x + distance * math.cos(self._heading), y + distance * math.sin(self._heading)
        self._trail.append(self.back_wheel)
        self._steps += 1
        fallen = abs(tilt) > FALLEN_TILT
        return np.array(self._state, np.float32), 0.0 if fallen else STEP_SECONDS, fallen, False, {}

    def render(self) -> Any:
        """From behind on the left, and from above on the right."""
        if self.render_mode is None:
            return None
        image = Image.new("RGB", (608, 320), (240, 240, 235))
        draw = ImageDraw.Draw(image)
        steering, _, tilt, _, _ = self._state
        dark, blue, grey = (45, 50, 60), (35, 90, 200), (175, 175, 175)

        def leaning(angle: float, metres: float) -> tuple[float, float]:  # a positive tilt is to the left
            return 150 - 140 * metres * math.sin(angle), 290 - 140 * metres * math.cos(angle)

        for limit in (-FALLEN_TILT, FALLEN_TILT):
            draw.line([leaning(0, 0), leaning(limit, 1.9)], (215, 60, 55))
        draw.line([(0, 290), (300, 290)], dark, 2)
        draw.line([leaning(tilt, 0), leaning(tilt, 2 * RADIUS)], dark, 9)
        draw.line([leaning(tilt, 2 * RADIUS), leaning(tilt, 1.55)], blue, 14)
        draw.circle(leaning(tilt, 1.68), 17, blue)

        def from_above(point: tuple[float, float], metres: float = 0, angle: float = 0) -> tuple[float, float]:
            x, y = point[0] + metres * math.cos(angle), point[1] + metres * math.sin(angle)
            return 454 + 45 * (x - self.back_wheel[0]), 160 - 45 * (y - self.back_wheel[1])

        for point in map(from_above, self._trail):
            if point[0] > 300:
                draw.circle(point, 1, grey)
        draw.line([from_above(self.back_wheel), from_above(self.front_wheel)], blue, 4)
        for wheel, angle in ((self.back_wheel, self._heading), (self.front_wheel, self._heading + steering)):
            draw.line([from_above(wheel, -RADIUS, angle), from_above(wheel, RADIUS, angle)], dark, 6)
        draw.line([(300, 0), (300, 320)], dark)
        draw.text((8, 6), f"{self._steps * STEP_SECONDS:.2f} s", dark, font_size=16)
        return np.array(image)
