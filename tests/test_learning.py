"""Whole runs, on problems whose answers are known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import ROOT, assert_same_state, curve, saved_loop, train
from toy_envs import Corridor, Guess, Loop

import drl
from drl.core.errors import NumericalError
from drl.envs import find_env
from drl.policies.evaluation import Evaluator


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        ("tabular", {}),
        ("linear", {"dqn.n_step": 3, "dqn.loss": "huber", "dqn.double": False}),
        ("mlp", {"model.dueling": True, "dqn.target_sync_steps": 4, "dqn.target_mix": 0.5}),
        ("tabular", {"optimizer.kind": "rmsprop", "optimizer.eps": 1e-2, "dqn.n_step": 9}),
    ],
)
def test_a_time_limit_is_not_death(network, settings):
    settings = {"dqn.target_sync_steps": 16} | settings
    run = train(Loop, gamma=0.9, max_episode_steps=4, steps=5000, network=network, set=settings)
    assert drl.load(run).value(0) == pytest.approx(10, abs=0.15)


def test_masks_hold_in_warm_up_exploration_targets_and_evaluation():
    run = train(Corridor, gamma=1, network="tabular", steps=2000, set={"eval.epsilon": 0.5})  # raises on a breach
    policy = drl.load(run)
    masks = np.eye(3, dtype=np.int8)
    assert [policy.value(cell, masks[cell]) for cell in range(3)] == pytest.approx([-3, -2, -1], abs=0.05)
    assert [policy.act(cell, mask=masks[cell]) for cell in range(3)] == [0, 1, 2]
    assert run.score == -3


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(-1, 1, (3,), np.float64),
        spaces.Box(0, 255, (6,), np.uint8),
        spaces.Box(0, 255, (40, 44, 3), np.uint8),
        spaces.Box(0, 255, (9, 9), np.uint8),
        spaces.Box(0, 255, (2, 9, 9, 3), np.uint8),
        spaces.Box(0, 1, (2, 5, 5), np.float32),
        spaces.MultiDiscrete([3, 4], start=[1, -2]),
        spaces.MultiBinary(4),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (2,))]),
        spaces.Dict([("z", spaces.Box(0, 1, (2,))), ("a", spaces.Discrete(4))]),
    ],
    ids=str,
)
@pytest.mark.parametrize("recipe", ["dqn", "ppo", "pqn"])
def test_spaces_train_and_reload(space, recipe):
    settings = {"optimizer.learning_rate": 3e-3, "optimizer.kind": "adam"}
    settings |= {} if recipe == "ppo" and isinstance(space, spaces.Discrete) else {"model.init": "he"}
    settings |= {"dqn.update_every_steps": 2} if recipe == "dqn" else {}
    policy, env = drl.load(train(lambda: Guess(space), recipe, set=settings)), Guess(space)
    assert [policy.act(observation) for observation in env.shown] == [-1, 0]
    assert (policy.probabilities if recipe == "ppo" else policy.q_values)(env.shown[0]).dtype == np.float32


def test_what_is_unsupported_is_refused_by_name():
    def with_text():
        env = Loop()
        env.observation_space = spaces.Text(4)
        return env

    shared = Loop()
    for env, options, message in [
        (with_text, {}, "Text observations"),
        ("Pendulum-v1", {}, "Discrete action space.*Box"),
        ("CartPole-v1", {"network": "cnn"}, "cnn network needs image"),
        ("CartPole-v1", {"network": "tabular"}, "tabular network needs discrete"),
        (lambda: shared, {}, "same object twice"),
        (shared, {}, "a function that makes"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            train(env, **options)


def test_the_default_recipe_learns_cartpole():
    run = drl.train("dqn", "CartPole-v1", steps="15k", quiet=True)
    assert run.score > 150  # a random policy scores 22


def test_the_shipped_agent_wins_at_pong():
    assert drl.evaluate(ROOT / "checkpoints/pretrained/pong.safetensors", episodes=2).mean >= 18


@pytest.mark.parametrize(("name", "score"), [("robot", 80), ("maze", -13), ("crawler", 600), ("bicycle", 20)])
def test_the_shipped_teaching_agents_score(name, score):
    policy = drl.load(ROOT / f"checkpoints/pretrained/{name}.safetensors")
    env = (lambda: drl.make_env(policy.config.env, max_episode_steps=2010)) if name == "bicycle" else None
    assert drl.evaluate(policy, env, episodes=1).mean >= score


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_periods_are_in_steps_whatever_the_number_of_envs(num_envs, monkeypatch):
    saves = []
    monkeypatch.setattr(drl.Policy, "save", lambda policy, path: saves.append((path.stem, policy.steps)))
    periods = {"checkpoint.every_steps": 250, "eval.every_steps": 400}
    run = train(num_envs=num_envs, steps=1010, max_episode_steps=30, set=periods)
    assert 1010 <= run.steps < 1010 + num_envs
    assert run.updates == (run.steps - 100) // 4
    assert saved_loop(run)["agent"]["syncs"] == 22
    # The last evaluation has a save on either side of it.
    assert [steps // 10 for name, steps in saves if name == "policy"] == [25, 50, 75, 100, 101, 101]
    assert [step // 10 for step, _ in curve(run, "eval/return")] == [40, 80, 101]
    if num_envs == 1:  # the row that opens an episode is not a step
        lengths = curve(run, "episode/length")
        assert [step for step, _ in lengths] == np.cumsum([length for _, length in lengths]).tolist()


def test_one_seed_gives_one_run_however_it_is_watched():
    train(out="plain")
    torch.manual_seed(1), np.random.seed(1)
    train(out="watched", set={"log.every_steps": 7, "eval.every_steps": 130, "checkpoint.every_steps": 90})
    assert_same_state("plain", "watched")
    other = drl.load(train(out="other", seed=1)).network.head.weight
    assert not torch.equal(other, drl.load("plain").network.head.weight)
    seeds = [set(saved_loop(run)["groups"]["0"]["seeds"]) for run in ("plain", "other")]
    assert not seeds[0] & seeds[1]


def test_training_leaves_the_callers_torch_alone():
    before = torch.get_rng_state(), torch.get_num_threads(), torch.backends.cudnn.deterministic
    with torch.no_grad():
        drl.evaluate(train(), episodes=1)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.get_num_threads(), torch.backends.cudnn.deterministic) == before[1:]


def test_evaluation_does_not_depend_on_the_number_of_envs():
    policy = drl.load(train())
    results = [Evaluator(find_env("CartPole-v1"), 1, parallel).evaluate(policy, 9, 0, 0.5) for parallel in (1, 4, 16)]
    assert results[0] == results[1] == results[2]
    assert len(set(results[0].returns)) > 3
    assert drl.evaluate(policy, episodes=4, epsilon=0.5).returns == results[0].returns[:4]


def test_an_env_with_no_time_limit_gets_one():
    run = train(Loop, steps=10, set={"eval.episodes": 1})
    assert run.config.max_episode_steps == run.score == 10_000


def test_a_stuck_policy_is_evaluated_less_often():
    run = train(Loop, steps=2000, max_episode_steps=100, set={"eval.every_steps": 100})
    assert [step // 100 for step, _ in curve(run, "eval/return")] == [1, 7, 13, 19, 20]


def test_the_best_policy_is_that_of_the_best_evaluation():
    run = train(steps=1500, set={"eval.every_steps": 150})
    best = drl.load("run/best.safetensors")
    assert (best.score, best.steps) == max((score, step) for step, score in curve(run, "eval/return"))


def test_a_goal_ends_the_run_once_training_and_evaluation_both_reach_it():
    run = train(Corridor, steps="1M", set={"goal.score": -3, "goal.every_steps": 200})
    assert (run.steps // 100, run.score) == (2, -3)
    assert drl.resume(run, Corridor, quiet=True) == run
    assert drl.resume(run, Corridor, quiet=True, steps=500, set={"goal.score": "inf"}).steps >= 500


@pytest.mark.parametrize(
    ("wrapper", "spoil", "source"),
    [
        (gym.wrappers.TransformReward, lambda r: r * np.nan, "environment gave a reward of nan"),
        (gym.wrappers.TransformReward, lambda r: r * 1e30, "train/"),
        (lambda env, f: gym.wrappers.TransformObservation(env, f, None), lambda o: o * np.inf, "an observation"),
    ],
)
def test_a_nan_stops_the_run_names_its_source_and_spares_the_checkpoint(wrapper, spoil, source):
    calls = iter(range(10**6))

    def spoilt():
        return wrapper(gym.make("CartPole-v1"), lambda value: spoil(value) if next(calls) > 450 else value)

    with pytest.raises(NumericalError, match=f"{source}.*checkpoint of step 30"):
        train(spoilt, steps=2000, set={"checkpoint.every_steps": 300, "dqn.normalise_rewards": False})
    assert drl.load("run").steps == saved_loop("run")["steps"] < 310
    assert np.isfinite(drl.load("run").q_values(np.zeros(4))).all()


def test_a_batch_of_one_stays_finite():
    run = train(set={"dqn.batch_size": 1, "model.layer_norm": True, "optimizer.max_gradient_norm": 1})
    assert {bool(np.isfinite(loss)) for _, loss in curve(run, "train/loss")} == {True}
    assert run.updates > 100


def test_a_policy_explains_what_it_cannot_take():
    policy = drl.load(train())
    assert policy.value(torch.ones(4, requires_grad=True)) == policy.value(np.ones(4))
    for call, message in [
        (lambda: policy.act(np.zeros((2, 4))), r"shape \(4,\)"),
        (lambda: policy.act(np.zeros(4), mask=[0, 0]), "allows no action"),
        (lambda: policy.act(np.zeros(4), mask=[1]), r"mask of shape \(2,\)"),
        (lambda: policy.act(np.zeros(4), mask=[[1, 0], [1]]), "one flat list of 2"),
        (lambda: drl.evaluate(policy, "Acrobot-v1"), "The policy is for"),
        (lambda: drl.evaluate(policy, episodes=0), "episodes"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            call()
