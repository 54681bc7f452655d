"""SAC and TD3: one update against the papers' formulas, what they learn, and all that a run offers."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import CONTINUOUS_RECIPES, assert_same_state, curve, saved_loop, train
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from toy_envs import Aim, Loop

import drl
from drl import nets
from drl.agents import SAC, TD3
from drl.core.records import Transitions
from drl.envs.actions import read_actions
from drl.ops.squashing import squashed_gaussian

both = pytest.mark.parametrize("recipe", CONTINUOUS_RECIPES)
RATE, MIX, UNIT = 0.1, 0.25, 2.0


def quick(recipe, env, set=None, **settings):
    sizes = {f"{recipe}.update_every_steps": 8, "max_episode_steps": 20, "steps": 200, "eval.episodes": 1}
    return train(
        env, recipe, {key: value for key, value in sizes.items() if key not in settings} | (set or {}), **settings
    )


def small_network(temperature):
    encoder = nets.MLP(nets.Flatten([3]), [5])
    critics = nets.TwinCritics(3 + 2, [4, 4], layer_norm=True)
    return nets.TwinCriticNetwork(encoder, nets.Flatten([3]), critics, 2, temperature=temperature)


def plain_q(weights, number, observations, actions):
    hidden = torch.cat([observations, actions], 1)
    for layer in ("critic.layers.0", "critic.layers.1"):
        hidden = hidden @ weights[f"{layer}.weight"][number] + weights[f"{layer}.bias"][number]
        hidden = (hidden - hidden.mean(1, keepdim=True)) / (hidden.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        hidden = hidden.relu()
    return (hidden @ weights["critic.last.weight"][number] + weights["critic.last.bias"][number])[:, 0]


def lower_q(weights, observations, actions):
    return torch.minimum(*(plain_q(weights, number, observations, actions) for number in (0, 1)))


def plain_head(weights, head, observations):
    hidden = (observations @ weights["encoder.layers.0.weight"].T + weights["encoder.layers.0.bias"]).relu()
    return hidden @ weights[f"{head}.weight"].T + weights[f"{head}.bias"]


def plain_draw(weights, observations, noise):
    mean = plain_head(weights, "actor", observations)
    std = (-5 + 7 * plain_head(weights, "deviation", observations).sigmoid()).exp()
    actions = (mean + std * noise).tanh()
    return actions, TransformedDistribution(Normal(mean, std), TanhTransform()).log_prob(actions).sum(1)


def descended(weights, loss, names):
    gradients = torch.autograd.grad(loss, [weights[name] for name in names])
    return weights | {name: weights[name] - RATE * gradient for name, gradient in zip(names, gradients, strict=True)}


@both
@pytest.mark.parametrize("actors_turn", [True, False])
def test_an_update_follows_the_papers(recipe, actors_turn):
    torch.manual_seed(0)
    temperature = 0.3 if recipe == "sac" else None
    network, lagging = small_network(temperature), small_network(temperature)
    optimizers = nets.SGD(network.critic.parameters(), RATE), nets.SGD(network.actor_parameters(), RATE)
    agent = {"sac": SAC, "td3": TD3}[recipe](network, *optimizers, batch_size=6, target_mix=MIX)
    agent.target.load_state_dict(lagging.state_dict())
    network.change_unit(UNIT, keep_values=False)
    now, later = torch.randn(2, 6, 3)
    noise, actor_noise = 2 * torch.randn(2, 6, 2)
    action, reward, shares = torch.rand(6, 2) * 2 - 1, torch.randn(6), torch.rand(6)
    discount = torch.tensor([0.9, 0.81, 0, 0.9, 0, 0.9])
    online, target = (
        {name: weight.detach().double().requires_grad_() for name, weight in one.named_parameters()}
        for one in (network, lagging)
    )

    batch = Transitions(now, action, reward, discount, later, None, None)
    errors = agent.update(batch, shares, noise, actor_noise if actors_turn else None)

    now, later, action = now.double(), later.double(), action.double()
    if recipe == "sac":
        next_action, log_prob = plain_draw(online, later, noise)
        next_value = lower_q(target, later, next_action) - 0.3 * log_prob
    else:
        next_action = (plain_head(target, "actor", later).tanh() + (0.2 * noise).clamp(-0.5, 0.5)).clamp(-1, 1)
        next_value = lower_q(target, later, next_action)
    wanted = (reward / UNIT + discount * next_value).detach()
    misses = torch.stack([plain_q(online, number, now, action) - wanted for number in (0, 1)])
    critics = [name for name in online if name.startswith("critic")]
    online = descended(online, (shares * misses.square()).mean(), critics)
    if actors_turn:
        if recipe == "sac":
            tried, log_prob = plain_draw(online, now, actor_noise)
            losses = 0.3 * log_prob - lower_q(online, now, tried) - online["log_temperature"] * (log_prob.detach() - 2)
        else:
            losses = -plain_q(online, 0, now, plain_head(online, "actor", now).tanh())
        online = descended(online, (shares * losses).mean(), [name for name in online if name not in critics])
        target = {name: (1 - MIX) * target[name] + MIX * online[name] for name in target}

    close = {"check_dtype": False, "atol": 1e-5, "rtol": 1e-4}
    torch.testing.assert_close(errors, misses.abs().mean(0), **close)
    torch.testing.assert_close(dict(network.named_parameters()), online, **close)
    torch.testing.assert_close(dict(agent.target.network.named_parameters()), target, **close)


def test_the_density_stays_exact_where_tanh_rounds_to_one():
    actions, log_prob = squashed_gaussian(torch.tensor([[30.0], [-30.0]]), torch.zeros(2, 1), torch.zeros(2, 1))
    assert actions.ravel().tolist() == [1, -1]
    assert log_prob.tolist() == pytest.approx([60 - np.log(4) - 0.5 * np.log(2 * np.pi)] * 2)


def test_a_new_unit_changes_no_value_and_no_temperature():
    network, observations = small_network(0.3), torch.randn(4, 3)
    before = network.predict(observations)["value"]
    network.change_unit(50.0, keep_values=True)
    torch.testing.assert_close(network.predict(observations)["value"], before)
    assert (network.log_temperature.exp() * network.unit).item() == pytest.approx(0.3)


def test_bfloat16_rounds_no_observation():
    encoder, critics = nets.MLP(nets.Flatten([1]), [4, 4]), nets.TwinCritics(2, [4, 4])
    network = nets.TwinCriticNetwork(encoder, nets.Flatten([1]), critics, 1, bfloat16=True).train()
    with torch.no_grad():  # the first layers subtract the 1,000 that the observations share
        for layer in (encoder.layers[0], critics.layers[0]):
            layer.weight.fill_(1)
            layer.bias.fill_(-1000)
    inputs, exact = torch.tensor([[1000.5], [1001.0]]), copy.deepcopy(network).eval()
    for outputs in (lambda one: one.choose(inputs), lambda one: one.q_values(inputs, torch.zeros(2, 1))):
        assert not torch.equal(outputs(network), outputs(exact))
        torch.testing.assert_close(outputs(network), outputs(exact), atol=0.01, rtol=0)


@both
def test_they_learn_in_raw_units_within_odd_bounds(recipe):
    sizes = {f"{recipe}.batch_size": 32, f"{recipe}.update_every_steps": 1, "model.hidden": [32]}
    policy = drl.load(train(Aim, recipe, sizes | {"optimizer.learning_rate": 5e-3}, steps=600))
    for side in (-1, 1):
        action = policy.act(observation := np.array([1e6 + 1000 * side]))
        assert (action[0] - [200, 0]) / [100, 1e-3] == pytest.approx([0.5 * side, -0.5 * side], abs=0.25)
        assert -300 < policy.value(observation) < 150


def test_the_scale_of_observations_and_rewards_changes_nothing():
    def rescaled(scale):
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: scale * reward)
        return gym.wrappers.TransformObservation(env, lambda seen: scale * seen, spaces.Box(-np.inf, np.inf, (3,)))

    scales, seen = (2.0**-20, 2.0**20), np.array([0.6, 0.8, 2.0], np.float32)
    tiny, huge = (drl.load(quick("sac", lambda s=s: rescaled(s), out=f"run{s}")) for s in scales)
    assert tiny.act(scales[0] * seen) == pytest.approx(huge.act(scales[1] * seen), abs=1e-3)
    assert tiny.value(scales[0] * seen) / scales[0] == pytest.approx(huge.value(scales[1] * seen) / scales[1], rel=1e-2)


class SteeredLoop(Loop):
    action_space = spaces.Box(-1, 1, (1,))


@both
def test_a_time_limit_is_no_death(recipe):
    fast = {"update_every_steps": 1, "n_step": 3, "target_mix": 1.0} | (
        {"temperature": 1e-4} if recipe == "sac" else {}
    )
    settings = {f"{recipe}.{key}": value for key, value in fast.items()}
    settings |= {"optimizer.learning_rate": {"start": 0.05, "end": 1e-3}, "max_episode_steps": 4}
    assert drl.load(train(SteeredLoop, recipe, settings, steps=400, gamma=0.9)).value(0) == pytest.approx(10, abs=0.3)


class Normed(nets.Encoder):
    def __init__(self, spaces):
        super().__init__()
        self.features, self.layers = 8, nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))

    def forward(self, observations):
        return self.layers(observations)


class Camera(gym.Env):
    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step([0])[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8), float(action[0]), False, False, {}


@pytest.mark.parametrize(
    ("recipe", "env", "settings"),
    [
        ("sac", "Pendulum-v1", {"replay.prioritised": True, "sac.n_step": 3, "sac.actor_every_updates": 3}),
        ("td3", "Pendulum-v1", {"network": Normed}),
        ("sac", Camera, {"sac.tune_temperature": False}),
    ],
)
def test_a_split_run_equals_a_whole_one(recipe, env, settings):
    quick(recipe, env, settings, out="whole")
    for steps in (156, 200):
        quick(recipe, env, settings, out="split", steps=steps, horizon_steps=200)
    assert_same_state("whole", "split")


def test_a_trained_sac_is_logged_sampled_exported_and_fine_tuned():
    from onnx.reference import ReferenceEvaluator

    policy, seen = drl.load(quick("sac", Aim)), np.array([[1e6 - 1000], [1e6], [1e6 + 1000]])
    for name in ("q", "loss", "gradient_norm", "policy_loss", "entropy", "temperature", "learning_rate"):
        assert np.isfinite(curve("run", f"train/{name}")[-1][1])
    assert len(np.unique(policy.act_batch(seen[[0, 0, 0]], sample=True)[:, 0, 0])) == 3

    actions, values = ReferenceEvaluator(str(drl.export(policy, "sac.onnx"))).run(None, {"observation": seen})
    assert actions == pytest.approx(policy.act_batch(seen), rel=1e-4, abs=1e-8)
    assert values == pytest.approx([policy.value(one) for one in seen], rel=1e-4)

    for recipe in CONTINUOUS_RECIPES:
        again = drl.load(quick(recipe, Aim, steps=8, init_from=policy, out=recipe))
        assert again.act_batch(seen) == pytest.approx(policy.act_batch(seen))
        assert again.value(seen[0]) == pytest.approx(policy.value(seen[0]))
        assert not getattr(again.config, recipe).random_warmup
    ppo = drl.load(train(Aim, "ppo", steps=4, init_from=policy, out="ppo"))
    torch.testing.assert_close(ppo.network.encoder.state_dict(), policy.network.encoder.state_dict())
    back = drl.load(quick("sac", Aim, steps=8, init_from=ppo, out="back"))
    assert back.act_batch(seen) == pytest.approx(policy.act_batch(seen))


@both
def test_the_warm_up_is_uniform_and_every_stored_action_is_within_bounds(recipe):
    quick(recipe, "Pendulum-v1", {"td3.explore_std": 5} if recipe == "td3" else {})
    stored = saved_loop("run")["replay"]["blocks"]["0"].read()["action"]
    assert stored.dtype == np.float32
    assert np.abs(stored).max() <= 1
    assert stored[4:80].std() == pytest.approx(3**-0.5, abs=0.1)


@pytest.mark.parametrize("space", [spaces.Box(40_000, 60_000, (2,), np.float16), spaces.Box(40_000, 60_000, ())])
def test_an_action_is_an_array_of_the_spaces_type_and_zero_is_its_middle(space):
    (action,) = read_actions(space).for_env(np.zeros((1, space.low.size), np.float32))
    assert (type(action), action.dtype, action.shape) == (np.ndarray, space.dtype, space.shape)
    assert action == pytest.approx(50_000, rel=1e-3)


class Handless(Loop):
    action_space = spaces.Box(-1, 1, (0,))


class Unbounded(Loop):
    action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))


@pytest.mark.parametrize(
    ("recipe", "env", "settings", "message"),
    [
        ("sac", "CartPole-v1", {}, r"sac needs continuous actions.*Use dqn or ppo"),
        ("td3", Unbounded, {}, r"td3 needs actions with finite bounds.*use ppo"),
        ("sac", Handless, {}, r"shape \(0,\) holds no numbers"),
        ("dqn", "Pendulum-v1", {}, r"continuous actions: sac, td3"),
        ("td3", "Pendulum-v1", {"eval.sample": True}, r"eval.sample is for policy gradients and sac"),
        ("sac", "Pendulum-v1", {"model.hidden": []}, r"model.hidden needs a layer"),
        ("sac", "Pendulum-v1", {"tau": 0.1}, r"Did you mean sac.target_mix"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(recipe, env, settings, message):
    with pytest.raises(drl.UserError, match=message):
        train(env, recipe, settings)
