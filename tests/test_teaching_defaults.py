"""The classic recipes solve the teaching problems, or say that they did not."""

from pathlib import Path

import pytest

import drl

MAZE = "drl/Maze-v0"
CLIFF = "......\n......\nSXXXXG"


def last_words(capsys, recipe, env, **settings):
    run = drl.train(recipe, env, out="run", **settings)
    return run.score, capsys.readouterr().err.splitlines()[-1]


def test_monte_carlo_solves_a_maze_of_25_by_25(capsys):
    score, said = last_words(capsys, "monte-carlo", MAZE, env_options={"size": 25}, eval={"every_steps": 0})
    assert score == drl.solve(MAZE, env_options={"size": 25}).start_value == -60
    assert said.startswith("Evaluation")


@pytest.mark.parametrize("size", [25, 101])
@pytest.mark.parametrize("recipe", ["q-learning", "sarsa", "expected-sarsa", "monte-carlo"])
def test_an_agent_that_is_still_lost_says_so(capsys, recipe, size):
    _, said = last_words(capsys, recipe, MAZE, env_options={"size": size}, steps=500, max_episode_steps=300)
    assert said.startswith(f"{recipe} did not solve this maze: its route goes round in a circle")
    assert ("the best one scores -60." in said) == (size == 25)  # a large maze is not planned unasked
    assert ("whole episodes" if recipe == "monte-carlo" else "have not settled") in said


@pytest.mark.parametrize(
    ("recipe", "layout", "settings", "expected"),
    [
        ("sarsa", CLIFF, {"classic.epsilon": 0.4}, "takes a detour, and the best one scores -7. It learns what moves"),
        ("q-learning", "CS....G", {"gamma": 0.5, "env_options.charger_reward": 0.9}, "With gamma 0.5 even planning"),
        ("q-learning", CLIFF, {}, "Evaluation at step"),
        # The best policy, and an evaluation that is spoilt by random moves.
        ("q-learning", CLIFF, {"env_options.slip": 0.05, "eval.epsilon": 0.9}, "Evaluation at step"),
        ("q-learning", "CS.G", {"gamma": 0.9, "env_options.charger_reward": 9}, "Evaluation at step"),
        ("td-prediction", CLIFF, {}, "Evaluation at step"),
    ],
)
def test_the_reason_fits_and_a_sound_run_gets_none(capsys, recipe, layout, settings, expected):
    Path("maze.txt").write_text(layout)
    assert expected in last_words(capsys, recipe, "maze.txt", steps=20_000, set=settings)[1]


def test_reinforce_learns_the_robots_values_and_its_best_move_in_every_cell():
    run = drl.train("reinforce", "drl/RobotMaze-v0", quiet=True)
    policy = drl.load(run)
    assert [policy.value(6), policy.value(7)] == pytest.approx([62, 90], abs=4)
    assert drl.show(run).endswith("v  >  v\nv  X  v\n>  >  G")
