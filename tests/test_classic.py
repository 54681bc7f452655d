"""The classic agents: their updates worked by hand, and whole runs against planning."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import assert_same_state, curve
from toy_envs import Corridor, Guess, Loop, Unrepeatable

import drl
from drl.agents import ExpectedSarsa, MonteCarlo, QLearning, Sarsa
from drl.agents.classic import Trail
from drl.core.errors import NumericalError
from drl.core.mdp import FiniteMDP
from drl.nets import Grids, LinearValues
from drl.planning import policy_evaluation

ROBOT = "drl/RobotMaze-v0"
LEFT, RIGHT, UP, DOWN = range(4)
CONTROL = ["q-learning", "sarsa", "expected-sarsa", "monte-carlo"]
PREDICTION = ["td-prediction", "mc-prediction"]


def train(recipe, env, **settings):
    return drl.train(recipe, env, **{"out": "run", "quiet": True} | settings)


def tabular(kind, states=9, actions=4, **options):
    return kind(LinearValues(states, actions), lambda state: ((state, 1.0),), **options)


def decision(agent, state, action, legal):
    values = agent.function.values(((state, 1.0),), legal)
    return ((state, 1.0),), action, action, values, values[list(legal).index(action)]


def test_the_six_updates_of_the_robot_maze():
    updates = []
    agent, env = tabular(QLearning, gamma=0.8, step_size=0.7, on_update=updates.append), gym.make(ROBOT)
    for actions in ([UP, RIGHT], [UP, UP, RIGHT, DOWN]):
        state, info = env.reset()
        for action in actions:
            taken = decision(agent, state, action, info["action_mask"].nonzero()[0])
            state, reward, ended, _, info = env.step(action)
            following = None if ended else agent.decide(state, info["action_mask"].nonzero()[0])
            agent.learn(Trail(), taken, reward, following, ended)
    assert [(update.features[0][0], update.output) for update in updates] == [
        (6, UP), (3, RIGHT), (6, UP), (3, UP), (0, RIGHT), (1, DOWN),
    ]  # fmt: skip
    assert [update.after for update in updates] == pytest.approx([-7, -77, -9.1, 0, -7, -77])


@pytest.mark.parametrize(("kind", "next_value"), [(QLearning, 8), (Sarsa, 2), (ExpectedSarsa, 0.8 * 8 + 0.2 * 5)])
def test_each_agent_bootstraps_from_its_own_target(kind, next_value):
    agent = tabular(kind, 2, 3, gamma=0.5, step_size=0.1, epsilon=0.2)
    agent.function.table[1] = [2, 8, 100]  # the last is illegal
    agent.learn(Trail(), decision(agent, 0, 1, [0, 1]), 1, decision(agent, 1, 0, [0, 1]), False)
    assert agent.function.table[0, 1] == pytest.approx(0.1 * (1 + 0.5 * next_value))


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (Sarsa, {"trace_decay": 0.5}, [0.25 * 4, 4]),
        (Sarsa, {"trace_decay": 0.5, "replacing": False}, [(0.25 + 0.25**2) * 4, 4]),
        (Sarsa, {}, [0, 4]),
        (MonteCarlo, {}, [1 + 0.5 * (4 - 1), 4]),  # returns of 2, 4 and 8
    ],
)
def test_credit_flows_back_through_an_episode(kind, options, expected):
    agent, trail = tabular(kind, 2, 1, gamma=0.5, step_size=0.5, **options), Trail()
    for state, reward, following in ((0, 0, 0), (0, 0, 1), (1, 8, None)):
        after = None if following is None else decision(agent, following, 0, [0])
        agent.learn(trail, decision(agent, state, 0, [0]), reward, after, after is None)
    assert agent.function.table[:, 0] == pytest.approx(expected)
    assert trail == Trail()


def test_q_learning_cuts_its_traces_when_it_explores():
    agent = tabular(QLearning, 2, 2, gamma=1, step_size=0.5, trace_decay=1)
    agent.function.table[1] = [0, 1]
    for action, kept in ((1, {0: 1}), (0, {})):
        agent.learn(trail := Trail(), decision(agent, 0, 0, [0, 1]), 0, decision(agent, 1, action, [0, 1]), False)
        assert trail.traces == kept


def test_boxes_and_tiles():
    boxes = Grids.boxes([[0, 1], [5]])
    assert [boxes.cells(np.float32(point)) for point in ([-9, 0], [0, 0], [7, 0], [0.5, 5])] == [[0], [1], [2], [4]]
    tiles = Grids.tiles([(0, 1), (-4, 4)], tiles=4, tilings=8)
    points = np.random.default_rng(0).uniform([0, -4], [1, 4], (300, 2)).astype(np.float32)
    cells = np.array([tiles.cells(point) for point in points])
    assert np.array_equal(cells, tiles(torch.from_numpy(points)))
    assert (cells // 25 == np.arange(8)).all()  # one in each tiling
    # Half a tile apart, two points share half of their tiles.
    assert len(set(tiles.cells(np.float32([0.3, 0.1]))) & set(tiles.cells(np.float32([0.425, 0.1])))) == 4


@pytest.mark.parametrize("recipe", [*CONTROL, "dqn"])
def test_default_recipes_find_the_robots_route(recipe):
    run = train(recipe, ROBOT)
    policy, env, plan = drl.load(run), gym.make(ROBOT).unwrapped, drl.solve(ROBOT)
    assert [policy.act(state, env.action_mask(state)) for state in (6, 7)] == [RIGHT, RIGHT]
    assert (run.score, run.config.network) == (80, "linear" if recipe == "dqn" else "tabular")
    if recipe == "q-learning":
        legal = np.isfinite(plan.q_values)
        assert np.array([policy.q_values(s) for s in range(9)])[legal] == pytest.approx(plan.q_values[legal], abs=1e-3)


@pytest.mark.parametrize("recipe", PREDICTION)
def test_prediction_matches_policy_evaluation(recipe):
    mdp = FiniteMDP.from_env(gym.make(ROBOT))
    learned = drl.load(train(recipe, ROBOT, steps="200k"))
    assert [learned.value(s) for s in range(9)] == pytest.approx(policy_evaluation(mdp, None, 0.8), abs=6)
    assert {learned.act(6, mdp.legal[6]) for _ in range(50)} == {RIGHT, UP}
    with pytest.raises(drl.UserError, match="no value for each action"):
        learned.q_values(6)

    train("q-learning", ROBOT, out="best", steps=5000)
    train(recipe, ROBOT, out="followed", steps=5000, classic={"policy": "best/policy.safetensors"})
    Path("best/policy.safetensors").unlink()  # the run carries its own copy
    assert drl.resume("followed", steps=6000, quiet=True).score == drl.evaluate("followed").mean == 80
    assert [drl.load("followed").value(s) for s in (6, 7)] == pytest.approx([62, 90], abs=0.1)


@pytest.mark.parametrize("recipe", CONTROL + PREDICTION)
def test_time_limits_and_masks(recipe):
    run = train(recipe, Loop, gamma=0.9, max_episode_steps=4, steps=20_000)
    assert drl.load(run).value(0) == pytest.approx(10, abs=0.05)
    run = train(recipe, Corridor, out="corridor", gamma=1, steps=5000)  # raises on an illegal action
    assert drl.load(run).value(0, [1, 0, 0]) == pytest.approx(-3, abs=0.01)


def test_sarsa_takes_the_safe_path_and_q_learning_the_edge():
    runs = {recipe: train(recipe, "CliffWalking-v1", out=recipe, steps="150k") for recipe in ("q-learning", "sarsa")}
    assert runs["q-learning"].score == -13
    assert runs["sarsa"].score in (-15, -17)
    while_exploring = {recipe: np.mean([s for _, s in curve(recipe, "episode/return")[-50:]]) for recipe in runs}
    assert while_exploring["sarsa"] > while_exploring["q-learning"] + 10


@pytest.mark.parametrize(
    ("recipe", "env", "steps", "solved"),
    [
        ("q-learning", "Taxi-v4", "200k", 7.5),
        ("q-learning", "FrozenLake-v1", "300k", 0.7),
        ("sarsa", "MountainCar-v0", None, -110),
        ("monte-carlo", "Blackjack-v1", "100k", -0.15),  # playing at random scores -0.39
    ],
)
def test_gymnasiums_problems_are_solved(recipe, env, steps, solved):
    run = train(recipe, env, steps=steps, eval={"every_steps": 0})
    assert drl.evaluate(run, episodes=100 if recipe == "sarsa" else 1000).mean >= solved


def test_the_crawler_learns_the_best_gait():
    policy, plan = drl.load(train("q-learning", "drl/Crawler-v0", steps="100k")), drl.solve("drl/Crawler-v0")
    state, info = gym.make("drl/Crawler-v0").reset()
    assert policy.value(state, info["action_mask"]) == pytest.approx(plan.start_value, rel=0.01)
    assert policy.score > 500


def test_the_bicycle_improves_and_draws_its_pictures():
    run = train("sarsa", "drl/Bicycle-v0", steps="150k", eval={"episodes": 1})
    assert drl.load(run).network.encoder.features == 3456
    trials = [seconds for _, seconds in curve(run, "episode/return")]
    assert np.mean(trials[-50:]) > 2 * np.mean(trials[:50])
    assert f"{len(trials):,} trials" in drl.show(run, "bicycle.png")
    assert Path("bicycle.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (gym.spaces.Discrete(3, start=-1), "one-hot"),
        (gym.spaces.MultiDiscrete([3, 4], start=[1, -2]), "one-hot"),
        (gym.spaces.Box(-1, 1, (3,), np.float64), "tiles"),
        (gym.spaces.Box(0, 255, (3,), np.uint8), "raw"),
        (gym.spaces.Box(-1, 1, (2,)), "raw"),
    ],
)
def test_features_train_and_reload(space, kind):
    settings = {"features": {"kind": kind}, "classic": {"initial_value": 0.5}}
    policy = drl.load(train("q-learning", lambda: Guess(space), steps=3000, **settings))
    assert np.array([policy.q_values(shown) for shown in Guess(space).shown]) == pytest.approx(np.eye(2), abs=0.02)


def test_dqn_can_use_the_same_features_and_learn_a_maze_from_pictures():
    settings = {"features.kind": "tiles", "dqn.warmup_steps": 100, "optimizer.learning_rate": 0.01}
    assert (
        train("dqn", lambda: Guess(gym.spaces.Box(0, 1, (2,))), network="linear", steps=1000, set=settings).score == 1
    )
    settings = {"env_options.observation": "picture", "model.channels": [8, 8, 8], "optimizer.learning_rate": 0.002}
    run = train("dqn", ROBOT, out="pictures", steps=4000, set=settings)
    assert (run.config.network, run.score) == ("cnn", 80)


@pytest.mark.parametrize(
    ("recipe", "env", "num_envs"),
    [
        ("q-learning", "FrozenLake-v1", 1),
        ("sarsa", "MountainCar-v0", 3),
        ("expected-sarsa", "drl/Bicycle-v0", 1),
        ("monte-carlo", "drl/Maze-v0", 2),
        ("td-prediction", "Blackjack-v1", 1),
        ("mc-prediction", ROBOT, 8),
    ],
)
def test_split_run(recipe, env, num_envs):
    options = {"horizon_steps": 2000, "num_envs": num_envs, "eval": {"episodes": 1}}
    whole = train(recipe, env, out="whole", steps=3333, **options)
    for steps in (1, 150, 1777, 3333):
        assert train(recipe, env, out="split", steps=steps, **options).steps == steps
    assert_same_state("whole", "split")
    assert curve("whole", "episode/return") == curve("split", "episode/return") != []
    assert whole.updates == 3333 or recipe in ("monte-carlo", "mc-prediction")


def test_an_env_that_does_not_repeat_is_restarted(capsys):
    for steps in (50, 100):
        train("sarsa", Unrepeatable, steps=steps, horizon_steps=50, max_episode_steps=80, quiet=False)
    assert "not deterministic: 1 did not" in capsys.readouterr().err


def test_a_run_on_a_maze_file_never_needs_the_file_again():
    Path("my maze.txt").write_text("s..\n##.\ng..")
    run = train("q-learning", "my maze.txt", out=None, steps=2000)
    assert (run.path, run.score) == (Path("checkpoints/q-learning-my-maze-0"), -6)
    Path("my maze.txt").write_text("s..\n...\ng..")
    with pytest.raises(drl.UserError, match="different run: its maze is laid out differently"):
        train("q-learning", "my maze.txt", out=run.path, steps=2000)
    edited = train("q-learning", "my maze.txt", out=None, steps=2000)
    assert (edited.path != run.path, edited.score) == (True, -2)
    Path("my maze.txt").unlink()
    assert drl.resume(run, steps=3000, quiet=True).score == drl.evaluate(run).mean == -6
    assert json.loads((run.path / "summary.json").read_text())["env"] == "my maze.txt"
    assert drl.train(run.path / "config.toml", out="again", quiet=True).score == -6
    with pytest.raises(drl.UserError, match="The policy is for"):
        drl.evaluate(run, "drl/Maze-v0")  # the built-in maze, not the saved one


def test_a_table_over_combinations_is_shown():
    run = train("monte-carlo", "Blackjack-v1", steps=10_000, eval={"episodes": 1})
    rows = {line.split(")")[0].strip(" ("): line.split()[-1] for line in drl.show(run).splitlines()}
    assert rows["20, 10, 0"] == "stick"
    assert "0, 0, 0" not in rows


def test_a_nan_stops_the_run():
    with pytest.raises(NumericalError, match="reward of nan"):
        train("sarsa", lambda: gym.wrappers.TransformReward(Loop(), lambda reward: np.nan))
    with pytest.raises(NumericalError, match="train/loss is"):
        train("sarsa", lambda: gym.wrappers.TransformReward(Loop(), lambda reward: 1e300), out="huge")


@pytest.mark.parametrize(
    ("recipe", "env", "settings", "message"),
    [
        ("sarsa", "pong", {}, "gives images. Use dqn"),
        ("sarsa", ROBOT, {"network": "mlp"}, "'tabular' or 'linear'"),
        ("sarsa", ROBOT, {"dqn.n_step": 3}, "dqn does not apply here, to sarsa"),
        ("sarsa", ROBOT, {"lambda": 0.5}, "Did you mean classic.trace_decay"),
        ("sarsa", ROBOT, {"features.kind": "tiles"}, "features.kind cannot be tiles"),
        ("sarsa", ROBOT, {"classic.policy": "file"}, "is for td-prediction"),
        ("sarsa", ROBOT, {"env_options.slip": 2}, "slip cannot be 2"),
        ("sarsa", ROBOT, {"env_options.slipp": 0}, "no option 'slipp'"),
        ("sarsa", "drl/Maze-v0", {"env_options.move_cost": 0}, "Add gamma=0.99"),
        ("sarsa", Unrepeatable, {"features.kind": "boxes"}, "need features.edges"),
        ("sarsa", "Acrobot-v1", {"features.tiles": 100}, "Too many features"),
        ("sarsa", "Acrobot-v1", {"network": "tabular"}, "tabular network needs discrete"),
        ("monte-carlo", ROBOT, {"classic.trace_decay": 0.5}, "Monte Carlo has neither"),
        ("td-prediction", ROBOT, {"classic.policy": "gone.safetensors"}, "no policy at"),
    ],
)
def test_mistakes_name_their_cause(recipe, env, settings, message, tmp_path):
    with pytest.raises(drl.UserError, match=message):
        train(recipe, env, set=settings)
    assert list(tmp_path.iterdir()) == []
