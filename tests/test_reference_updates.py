"""One update of PPO and one of PQN, from a recipe's settings, against the same update worked in plain PyTorch.

The reference gets only the first weights and what the environments saw. It uses none of drl's maths.
"""

from contextlib import closing
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional

from drl.algorithms import Resources
from drl.experiments.request import Request

TURNS, EPOCHS, GAMMA, LAMBDA = 14, 4, 0.9, 0.7
DISCRETE, CONTINUOUS = gym.spaces.Discrete(3), gym.spaces.Box(-np.inf, np.inf, (2,))


class Move(NamedTuple):
    observation: torch.Tensor
    action: torch.Tensor
    reward: float
    arrival: torch.Tensor
    terminated: bool
    truncated: bool


class Diary(gym.Env):
    """Random observations and rewards, in episodes of 2 to 4 steps that end in either way."""

    observation_space = gym.spaces.Box(-9, 9, (3,))

    def __init__(self, action_space, diaries):
        self.action_space, self.turns = action_space, []
        diaries.append(self.turns)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns.append(None)
        self.left, self.seen = self.np_random.integers(2, 5), self.np_random.standard_normal(3, np.float32)
        return self.seen, {}

    def step(self, action):
        before, self.seen, self.left = self.seen, self.np_random.standard_normal(3, np.float32), self.left - 1
        reward, dies = float(np.float32(3 * self.np_random.normal() + 1)), self.np_random.random() < 0.5
        ending = bool(not self.left and dies), bool(not self.left and not dies)
        self.turns.append(Move(torch.tensor(before), torch.tensor(action), reward, torch.tensor(self.seen), *ending))
        return self.seen, reward, *ending, {}


def first_update(recipe, action_space, **sections):
    """The weights before and after it, and each environment's moves. A turn that resets is no move."""
    diaries = []
    rollout = {"steps": TURNS, "epochs": EPOCHS, "minibatches": 1, "trace_decay": LAMBDA}
    shared = {"num_envs": 3, "gamma": GAMMA, "model": {"hidden": [5, 4]}, "rollout": rollout, "device": "cpu"}
    request = Request(recipe, [{"env": lambda: Diary(action_space, diaries)}, shared, sections], ())
    config = request.resolve()
    diaries.clear()
    trainer = config.build_trainer(Resources(request.source))
    before = {name: weights.detach().clone() for name, weights in trainer.network().named_parameters()}
    with closing(trainer.loop) as loop:
        for _ in loop:
            if loop.updates:
                break
    assert loop.updates == EPOCHS
    paths = [[move for move in turns[1 : TURNS + 1] if move] for turns in diaries]
    assert {(move.terminated, move.truncated) for path in paths for move in path} == {(0, 0), (1, 0), (0, 1)}
    return before, dict(trainer.network().named_parameters()), paths


def layer(weights, name, inputs):
    return functional.linear(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])


def typical_return(paths):
    """The root mean square of the discounted sums of past rewards. A time limit starts a new sum too."""
    sums = []
    for path in paths:
        total = 0
        for move in path:
            sums.append(total := GAMMA * total + move.reward)
            total *= not (move.terminated or move.truncated)
    return float(np.sqrt(np.mean(np.square(sums))))


def observations_and_actions(paths):
    moves = [move for path in paths for move in path]
    return torch.stack([move.observation for move in moves]), torch.stack([move.action for move in moves])


def descend(weights, loss, optimizer, max_norm):
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), max_norm)
        optimizer.step()
    return weights


def reference_ppo(before, paths, reward_unit, *, clip, value_weight, entropy_weight, normalise, max_norm):
    weights = {name: tensor.clone().requires_grad_() for name, tensor in before.items()}

    def features(encoder, inputs):
        return layer(weights, f"{encoder}.layers.1", layer(weights, f"{encoder}.layers.0", inputs).tanh()).tanh()

    def value(inputs):
        return layer(weights, "critic", features("critic_encoder", inputs)).squeeze(-1)

    def policy(inputs):
        outputs = layer(weights, "actor", features("encoder", inputs))
        if "log_std" in weights:
            return Independent(Normal(outputs, weights["log_std"].exp()), 1)
        return Categorical(logits=outputs)

    observations, actions = observations_and_actions(paths)
    with torch.no_grad():
        advantages = []
        for path in paths:  # Schulman et al. (2016), equation 16
            backwards, later = [], 0
            for move in reversed(path):
                beyond = 0 if move.terminated else value(move.arrival)
                error = move.reward / reward_unit + GAMMA * beyond - value(move.observation)
                backwards.append(later := error + GAMMA * LAMBDA * later * (not (move.terminated or move.truncated)))
            advantages += reversed(backwards)
        advantages = torch.stack(advantages)
        returns, old_log_probs = advantages + value(observations), policy(observations).log_prob(actions)
    if normalise:
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)

    def loss():  # Schulman et al. (2017), equations 7 and 9
        ratio = (policy(observations).log_prob(actions) - old_log_probs).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
        value_loss, entropy = functional.mse_loss(value(observations), returns), policy(observations).entropy().mean()
        return -surrogate + value_weight * value_loss - entropy_weight * entropy

    return descend(weights, loss, torch.optim.Adam(weights.values(), 0.05, eps=0.01), max_norm)


def largest_gap(ours, theirs):
    assert ours.keys() == theirs.keys()
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


@pytest.mark.parametrize(("action_space", "normalise"), [(DISCRETE, False), (DISCRETE, True), (CONTINUOUS, True)])
def test_a_ppo_update_agrees_with_the_reference(action_space, normalise):
    terms = {"clip": 0.05, "value_weight": 0.3, "entropy_weight": 0.2}
    before, after, paths = first_update(
        "ppo",
        action_space,
        actor_critic=terms | {"normalise_advantages": normalise},
        rollout={"normalise_rewards": normalise},
        # With a tiny eps, Adam's first steps would follow only the signs of the gradients.
        optimizer={"learning_rate": 0.05, "eps": 0.01, "max_gradient_norm": 0.25},
    )
    unit, settings = typical_return(paths) if normalise else 1, terms | {"max_norm": 0.25}
    assert largest_gap(after, reference_ppo(before, paths, unit, normalise=normalise, **settings)) < 1e-5
    for name, value in settings.items():  # each of them matters to this update, so a wrong one would be seen
        wrong = reference_ppo(before, paths, unit, normalise=normalise, **settings | {name: 3 * value})
        assert largest_gap(after, wrong) > 1e-4, name


def reference_pqn(before, paths, reward_unit, *, trace_decay, max_norm):
    weights = {name: tensor.clone().requires_grad_() for name, tensor in before.items()}

    def q_values(inputs):
        for number in range(2):
            inputs = layer(weights, f"encoder.layers.{number}", inputs)
            gain, bias = (weights[f"encoder.norms.{number}.{part}"] for part in ("weight", "bias"))
            inputs = functional.layer_norm(inputs, gain.shape, gain, bias).relu()
        return layer(weights, "head", inputs)

    targets = []
    with torch.no_grad():
        for path in paths:  # Peng's Q(λ)
            backwards = []
            for move in reversed(path):
                beyond = q_values(move.arrival).max()
                if backwards and not move.truncated:
                    beyond = (1 - trace_decay) * beyond + trace_decay * backwards[-1]
                backwards.append(move.reward / reward_unit + GAMMA * beyond * (not move.terminated))
            targets += reversed(backwards)
    observations, actions = observations_and_actions(paths)

    def loss():
        return functional.mse_loss(q_values(observations)[range(len(actions)), actions], torch.stack(targets))

    return descend(weights, loss, torch.optim.Adam(weights.values(), 0.05, eps=0.01), max_norm)


@pytest.mark.parametrize("normalise", [False, True])
def test_a_pqn_update_agrees_with_the_reference(normalise):
    optimizer = {"learning_rate": 0.05, "eps": 0.01, "max_gradient_norm": 0.25}
    before, after, paths = first_update("pqn", DISCRETE, rollout={"normalise_rewards": normalise}, optimizer=optimizer)
    unit, settings = typical_return(paths) if normalise else 1, {"trace_decay": LAMBDA, "max_norm": 0.25}
    assert largest_gap(after, reference_pqn(before, paths, unit, **settings)) < 1e-5
    for name, value in settings.items():
        assert largest_gap(after, reference_pqn(before, paths, unit, **settings | {name: value / 2})) > 1e-4, name
