"""MiniGrid's DoorKey, with its view as a vector and without its mission's text, which neither library reads."""

import gymnasium as gym
from minigrid.wrappers import ImgObsWrapper

gym.register(
    "DoorKey-v0", lambda **_: gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make("MiniGrid-DoorKey-8x8-v0")))
)
