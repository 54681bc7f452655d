"""`init_from`: which weights a new run takes, that it keeps them, and which run it then is."""

import pickle
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import ROOT, assert_same_state, curve, saved_loop, train
from toy_envs import Loop

import drl
from drl.algorithms import DQNAlgorithm, Resources, Section
from drl.experiments.request import Request
from drl.sweeps.plan import Plan
from drl.training.startup import start_or_continue

PRETRAINED = ROOT / "checkpoints/pretrained"
STATES = np.random.default_rng(0).normal(0, 0.1, (5, 4)).astype(np.float32)
STILL = {"optimizer.learning_rate": 1e-30}
QUICK = {"eval.episodes": 1, "machine.threads": 1}


def tune(start, recipe="dqn", env="CartPole-v1", set=None, **settings):
    settings = {"steps": 240, "out": "tuned", "device": "cpu", "quiet": True} | settings
    return drl.train(recipe, env, init_from=start, set=QUICK | (set or {}), **settings)


def planned(start, recipe, env, **settings):
    """The settings and the fit, without training."""
    request = Request(recipe, [{"env": env, "init_from": start, "device": "cpu", **settings}], ())
    config = request.resolve()
    return config, config.fit(request.start, request.source.spaces)


def q_values(run, states=STATES):
    policy = drl.load(run)
    return np.array([policy.q_values(state) for state in states])


def saved_epsilon(run):
    return curve(run, "train/epsilon")[-1][1]


def paying(factor):
    return lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)


@pytest.mark.parametrize("head", ["scalar", "histogram", "categorical", "implicit"])
def test_values_outlive_the_new_runs_first_rewards_in_both_networks(head):
    first = train(paying(7.0), set={"dqn.head": head, "dqn.noisy": head == "categorical"}, steps=200)
    before = q_values(first)
    tuned = tune(first, "dqn", paying(7.0), set=STILL | {"dqn.warmup_steps": 40}, steps=64)
    assert tuned.updates and (tuned.config.model.hidden, tuned.config.dqn.head) == ([16], first.config.dqn.head)
    np.testing.assert_allclose(q_values(tuned), before, rtol=1e-5)
    agent = saved_loop(tuned)["agent"]
    for name, weights in drl.load(first).network.state_dict().items():
        torch.testing.assert_close(agent["target"][name], weights)


def test_a_loaded_policy_acts_from_the_first_step_unless_the_user_says_otherwise():
    first = train(steps=16)
    assert saved_epsilon(tune(first)) == pytest.approx(0.02)
    assert saved_epsilon(tune(first, out="b", set={"dqn.random_warmup": True})) == 1
    assert planned(first, "dqn", "CartPole-v1", dqn={"epsilon": {"start": 0.5}})[0].dqn.epsilon.start == 0.5
    assert planned(first, "dqn", "CartPole-v0")[0].dqn.epsilon.start == 0.1
    assert planned(first, first.path / "config.toml", "CartPole-v1")[0].dqn.epsilon.start == 0.02
    other_head = planned(first, "c51", "CartPole-v1")[0].dqn
    assert (other_head.head, other_head.epsilon.start, other_head.random_warmup) == ("categorical", 1, True)


@pytest.mark.parametrize("recipe", ["dqn", "c51"])
@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_values_follow_rewards_that_are_in_other_units(recipe, factor):
    first = train(paying(1.0), recipe, steps=200)
    tuned = tune(first, recipe, paying(factor), set=STILL, steps=64)
    np.testing.assert_allclose(q_values(tuned), factor * q_values(first), rtol=1e-3)


@pytest.mark.parametrize(("first", "then"), [("dqn", "pqn"), ("pqn", "dqn"), ("pqn", "pqn")])
def test_q_values_carry_over_between_algorithms(first, then):
    start = train(paying(7.0), first, steps=200)
    np.testing.assert_allclose(q_values(tune(start, then, paying(7.0), set=STILL, steps=32)), q_values(start), 1e-4)


def test_policy_gradients_keep_their_normalisers_and_lend_their_encoder():
    first = drl.load(train(recipe="ppo", steps=200))
    tuned = drl.load(tune(first, "a2c", set=STILL, steps=8))
    for name, weights in first.network.state_dict().items():
        torch.testing.assert_close(tuned.network.state_dict()[name], weights)

    config, fit = planned(first, "dqn", "CartPole-v1")
    assert fit.fresh == ["head"] and "actor" in fit.left_out
    states, encoder = torch.from_numpy(STATES), config.starting_with(fit).initial_network(first.spaces).encoder
    torch.testing.assert_close(encoder(states), first.network.encoder(first.network.observations(states)))

    config, fit = planned(train(steps=16, out="q"), "ppo", "CartPole-v1")
    assert fit.fresh == ["actor", "critic"] and not config.actor_critic.normalise_observations


def test_a_reward_normaliser_comes_down_to_far_smaller_rewards():
    first = train(paying(1.0), "ppo", steps=200)
    tuned = tune(first, "ppo", paying(1e-5), set={"rollout.steps": 8}, steps=300)
    assert drl.load(tuned).network.reward_sums.root_mean_square() < 1e-3


def test_a3c_shares_the_loaded_weights():
    first = train(recipe="a2c", steps=100)
    request = Request("a3c", [{"env": "CartPole-v1", "init_from": first}], ())
    config, source = request.resolve(), request.source
    trainer = config.starting_with(config.fit(request.start, source.spaces)).build_trainer(Resources(source))
    torch.testing.assert_close(trainer.loop.state_dict()["agent"]["network"], drl.load(first).network.state_dict())


def test_tables_carry_over_between_classic_agents_and_dqn():
    robot, states = PRETRAINED / "robot.safetensors", range(9)
    sarsa = tune(robot, "sarsa", "drl/RobotMaze-v0", set={"classic.step_size": 1e-30})
    np.testing.assert_allclose(q_values(sarsa, states), q_values(robot, states), atol=1e-20)
    dqn = tune(robot, "dqn", "drl/RobotMaze-v0", set=STILL, out="dqn")
    np.testing.assert_allclose(q_values(dqn, states), q_values(robot, states), rtol=1e-5, atol=1e-20)
    with pytest.raises(drl.UserError, match=r"Nothing in init_from fits.*for other actions"):
        tune(robot, "sarsa", "FrozenLake-v1", env_options={"desc": ["SFF", "FFF", "FFG"]}, out="lake")
    assert not Path("lake").exists()


def test_linear_weights_come_with_their_bias():
    settings = {"set": QUICK | {"features.kind": "raw"}, "steps": 200, "quiet": True}
    first = drl.train("q-learning", "CartPole-v1", **settings)
    tuned = tune(first, "q-learning", set={"classic.step_size": 1e-30})
    np.testing.assert_allclose(q_values(tuned), q_values(first), rtol=1e-5)


def test_another_games_head_is_left_out_though_it_has_the_same_shape():
    config, fit = planned(PRETRAINED / "pong.safetensors", "dqn-fast", "ALE/Pong-v5")
    assert fit.same_task and fit.keeps_policy and not fit.left_out and not config.dqn.egocentric
    invaders = Request("dqn-fast", [{"env": "ALE/SpaceInvaders-v5", "device": "cpu"}], ())
    config, spaces = invaders.resolve(), invaders.source.spaces
    config, fit = planned(drl.Policy(config.blank_network(spaces), spaces, config, 0), "dqn", "ALE/Pong-v5")
    focus = "encoder.inputs.focus"
    assert set(fit.fresh) == {"head", f"{focus}.guess_weight", f"{focus}.guess_bias"}
    assert not fit.weights.keys() & {"unit", "returns.edges", "returns.support"}
    assert config.dqn.random_warmup and config.dqn.egocentric


def test_it_says_what_it_left_out_and_the_users_settings_win(capsys):
    first = train(set={"model.hidden": [16, 8]}, steps=16)
    tune(first, set={"model.hidden": [16, 4]}, steps=16)
    said = capsys.readouterr().err
    assert "encoder.layers.1 (shape [8, 16], not [4, 16])" in said
    assert "These start afresh: encoder.layers.1, encoder.norms.1, head." in said


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (PRETRAINED / "pong.safetensors", "Nothing in init_from fits"),
        ("missing.safetensors", "init_from: there is no policy at missing"),
        (ROOT / "README.md", "not a drl policy file"),
        (3, "init_from must be"),
    ],
)
def test_a_start_that_cannot_be_used_is_refused(start, message):
    with pytest.raises(drl.UserError, match=message):
        tune(start)
    assert not Path("tuned").exists()


def test_the_weights_say_which_run_it_is_and_it_resumes_without_them():
    drl.load(train(paying(1.0), "c51", steps=200)).save("a.safetensors")
    other = drl.load(train(steps=16, out="other"))
    options = {"env": paying(50.0), "horizon_steps": 400, "set": {"dqn.warmup_steps": 100, "dqn.batch_size": 4}}
    whole = tune("a.safetensors", out="whole", **options)
    part = tune("a.safetensors", steps=48, out=None, **options)

    Path("a.safetensors").rename("moved.safetensors")
    assert tune("a.safetensors", steps=48, out=None, **options).path == part.path
    assert tune("moved.safetensors", out="whole", **options).seconds == whole.seconds
    other.save("a.safetensors")
    assert tune("a.safetensors", steps=48, out=None, **options).path != part.path
    with pytest.raises(drl.UserError, match="held other weights"):
        tune("a.safetensors", out=part.path, **options)
    with pytest.raises(drl.UserError, match=r"init_from is a\.safetensors, not none"):
        tune(None, out=part.path, **options)

    with pytest.raises(drl.UserError, match="no longer holds the weights"):
        drl.train(part.path / "config.toml", options["env"], out="again")

    assert_same_state(drl.resume(part, options["env"], steps=240, quiet=True), whole)

    for name in ("policy.safetensors", "best.safetensors", "summary.json", "state/state.safetensors"):
        (whole.path / name).unlink()  # as if it had been killed before its first checkpoint
    assert_same_state(drl.resume(whole, options["env"], quiet=True), part)


def test_a_sweeps_job_carries_the_weights():
    first = train(steps=16)
    before = q_values(first)
    changes = [{"init_from": first, "steps": 16, "device": "cpu", "eval": {"episodes": 1}}]
    job = Plan("dqn", ["CartPole-v1"], 1, changes, (), Path("sweep"), on_cluster=True).jobs({})[0]
    job = pickle.loads(pickle.dumps(job.start)), job.config
    shutil.rmtree(first.path)
    source, folder = drl.envs.find_env("CartPole-v1"), drl.storage.folder.RunFolder("node")
    np.testing.assert_allclose(q_values(start_or_continue(job[1], source, folder, True, start=job[0])), before)


def test_a_file_imports_no_network_without_permission(monkeypatch):
    Path("tuned_net.py").write_text(
        "import torch, drl.nets\n"
        "class Net(drl.nets.Encoder):\n"
        "    features = 3\n"
        "    def __init__(self, spaces): super().__init__(); self.layer = torch.nn.Linear(4, 3)\n"
        "    def forward(self, x): return self.layer(x)\n"
    )
    monkeypatch.syspath_prepend(".")
    first = train(network="tuned_net:Net", steps=16)
    before = q_values(first)
    del sys.modules["tuned_net"]
    monkeypatch.setattr("drl.envs.names._requested_modules", set())
    with pytest.raises(drl.UserError, match="--import tuned_net"):
        tune(first)
    assert "tuned_net" not in sys.modules
    np.testing.assert_allclose(q_values(tune(first, imports=["tuned_net"], steps=16)), before)


class Width(Section):
    width: int = 4


class Wide(DQNAlgorithm):
    network_settings = ("wide.width",)
    wide: Width = Width()

    def build_network(self, spaces, bfloat16=False):
        return drl.nets.QNetwork(drl.nets.MLP(drl.nets.OneHot(1), [self.wide.width]), spaces.num_actions)


def test_a_users_algorithm_names_the_settings_that_shape_its_network():
    options = {"steps": 16, "max_episode_steps": 5}
    first = drl.train(Wide, Loop, wide={"width": 9}, set=QUICK, quiet=True, **options)
    tuned = tune(first, Wide, Loop, seed=1, **options)
    assert tuned.config.wide.width == 9
    np.testing.assert_array_equal(q_values(tuned, [0]), q_values(first, [0]))
