"""Memory, masks, several actions, images among other parts, vector environments and time limits, all at once."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation
from support import assert_same_state, train

import drl
from drl.agents import ActorCritic
from drl.experiments.request import Request

NEXT, SAME, DISABLED = AutoresetMode
GRU, LSTM = ({"model.recurrent": kind, "model.recurrent_size": 4} for kind in ("gru", "lstm"))
DIALS, TORQUES = spaces.MultiDiscrete([3, 4]), spaces.Box(np.float32([0, -300]), np.float32([5, 100]))


class Workshop(gym.Env):
    """It has raw units and a camera, and fails on an illegal action."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(7), camera=spaces.Box(0, 255, (5, 7, 3), np.uint8), load=spaces.Box(0, 5e3, (2,))
    )

    def __init__(self, action_space=DIALS):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def look(self):
        rng = self.np_random
        self.mask = np.int8(np.concatenate([rng.permutation(size) > 0 for size in (3, 4)]))
        camera = rng.integers(256, size=(5, 7, 3), dtype=np.uint8)
        return {"action_mask": self.mask, "camera": camera, "load": 5e3 * rng.random(2, np.float32)}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.action_space == TORQUES or self.mask[np.add(action, [0, 3][: np.size(action)])].all()
        return self.look(), 1000.0 * np.sum(action), self.np_random.random() < 0.15, False, {}


def workshops(mode, action_space=DIALS, size=3):
    return lambda: SyncVectorEnv([partial(Workshop, action_space)] * size, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("recipe", "env", "changes"),
    [
        ("ppo", workshops(SAME), LSTM),
        ("pqn", workshops(NEXT), GRU),
        ("sac", workshops(DISABLED, TORQUES), {"sac.warmup_steps": 30}),
    ],
)
def test_a_split_run_equals_an_eager_one_that_never_stopped(recipe, env, changes):
    changes = changes | {"max_episode_steps": 5, "horizon_steps": 100, "envs.reseed_steps": 8}
    assert train(env, recipe, changes | {"machine.graphs": False}, num_envs=3, out="whole", steps=100).updates
    for steps in (50, 100):
        train(env, recipe, changes, num_envs=3, out="split", steps=steps)
    assert_same_state("whole", "split")


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_learning_starts_from_the_log_probabilities_that_acted(mode, monkeypatch):
    remembered = []

    def check(agent, observations, weights, *, memory, mask, action, log_prob, **columns):
        logits, _ = agent.network.heads(observations, mask, memory)
        torch.testing.assert_close(agent.network.distribution.log_prob_and_entropy(logits, action)[0], log_prob)
        remembered.append(bool(memory.state.any()))
        with torch.no_grad():
            agent.network.actor.weight.normal_()

    monkeypatch.setattr(ActorCritic, "update", check)
    changes = {"max_episode_steps": 5, "envs.reseed_steps": 8, "machine.graphs": False, "rollout.minibatches": 1}
    train(workshops(mode), "a2c", GRU | changes, num_envs=3, steps=150)
    assert sum(remembered) > 2


@pytest.mark.parametrize("action_space", [DIALS, spaces.Discrete(7)])
def test_the_newest_of_stacked_masks_counts_however_the_parts_are_read(action_space):
    def stacked():
        return SyncVectorEnv([lambda: FrameStackObservation(Workshop(action_space), 2)] * 2, autoreset_mode=SAME)

    policy = drl.load(train(stacked, steps=40, set={"features.flatten": True, "dqn.warmup_steps": 20}))
    observations, _ = stacked().reset(seed=0)
    observations["action_mask"][:, 0] = 1
    observations["action_mask"][:, 1] = [0, 0, 1, 0, 1, 0, 0] if action_space == DIALS else np.arange(7) == 5
    assert policy.act_batch(observations).tolist() == [[2, 1] if action_space == DIALS else 5] * 2


def test_a_memory_from_init_from_keeps_its_rollouts_length_in_a_large_batch():
    def many():
        return gym.make_vec("CartPole-v1", 256, vectorization_mode="vector_entry_point")

    start = train("CartPole-v1", "ppo", GRU, steps=1)
    inherited, asked = (
        Request("ppo", [{"env": many} | changes], ()).resolve()
        for changes in ({"init_from": start}, {"model": {"recurrent": "gru"}})
    )
    assert inherited.rollout == asked.rollout
