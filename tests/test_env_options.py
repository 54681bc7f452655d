"""An option means what was typed, and stays with its run."""

from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from test_conventions import Signs

import drl
from drl.envs import find_env
from drl.envs.substitutes import find_substitute


class Tunable(Signs):
    def __init__(self, noisy=False, wind="on", fuel=None, split="train", **further):
        pass


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for name, options in (("Tunable-v0", {}), ("TunableTest-v0", {"split": "test"})):
        monkeypatch.setitem(gym.registry, name, EnvSpec(name, Tunable, kwargs=options))


@pytest.mark.parametrize("word", ["no", "No", "off", "n", "False", "0"])
def test_words_for_false_are_false(word):
    assert find_env("FrozenLake-v1", {"is_slippery": word}).options == {"is_slippery": False}


def test_words_are_read_as_each_parameter_needs():
    typed = {"noisy": "yes", "wind": "off", "fuel": "None", "extra": "no", "config": {"fog": "off", "name": "n"}}
    meant = {"noisy": True, "wind": "off", "extra": False, "config": {"fog": False, "name": "n"}}
    assert find_env("Tunable-v0", typed).options == meant
    with pytest.raises(drl.UserError, match="noisy must be true or false, not 'never'"):
        find_env("Tunable-v0", {"noisy": "never"})


def test_a_run_that_saved_a_word_keeps_what_it_was_trained_with():
    assert find_substitute("Tunable-v0", "Tunable-v0", {"noisy": "no"}, 10).options == {"noisy": "no"}


def test_a_copy_of_a_maze_keeps_the_runs_options_and_limit():
    for name in ("maze.txt", "copy.txt"):
        Path(name).write_text("S...G")
    run = drl.train("sarsa", "maze.txt", steps=500, max_episode_steps=3, env_options={"move_cost": 7}, quiet=True)
    assert drl.evaluate(run, "copy.txt", episodes=1).mean == run.score == -21


@pytest.mark.parametrize(
    ("old", "options", "limit", "new", "carried", "carried_limit"),
    [
        ("Tunable-v0", {"noisy": True, "split": "dev"}, 3, "TunableTest-v0", {"noisy": True}, 3),
        ("Tunable-v0", {"noisy": True}, 10_000, "CartPole-v1", {}, 500),
        ("Tunable-v0", {"noisy": True}, 3, Signs, {}, 3),
        ("function/Signs-0", {}, 3, Tunable, {}, 3),
        ("FrozenLake-v1", {"is_slippery": False}, 100, "FrozenLake8x8-v1", {"is_slippery": False}, 200),
        ("drl/Maze-v0", {"size": 5, "slip": 0.1}, 7, "drl/RobotMaze-v0", {"slip": 0.1}, 7),
        ("drl/Maze-v0", {"size": 5}, 7, "drl/Maze-v0", {"size": 5}, 7),
        ("ALE/Freeway-v5", {"mode": 7, "frame_stack": 2}, 9, "pong", {"frame_stack": 2}, 9),
    ],
)
def test_what_was_given_carries_over_unless_replaced_or_inapplicable(old, options, limit, new, carried, carried_limit):
    source = find_substitute(new, old, options, limit)
    assert (source.options, source.max_episode_steps) == (carried, carried_limit)
