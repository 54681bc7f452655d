"""CartPole with the cart's position and the pole's angle, and without their velocities. It needs a memory."""

from typing import Any

import gymnasium as gym


def without_velocities(**options: Any) -> gym.Env[Any, Any]:
    env = gym.make("CartPole-v1", **options)
    space = env.observation_space
    assert isinstance(space, gym.spaces.Box)
    return gym.wrappers.TransformObservation(
        env, lambda seen: seen[::2], gym.spaces.Box(space.low[::2], space.high[::2])
    )


gym.register("CartPoleNoVelocity-v0", without_velocities, max_episode_steps=500)
