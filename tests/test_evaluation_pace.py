"""What a person sees of an evaluation, and how soon one is repeated."""

from support import curve, train
from toy_envs import Loop

import drl
from drl.training import progress
from drl.training.monitor import Monitor


def test_a_long_evaluation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    run = train(steps=20, quiet=False)
    assert "Evaluating: 0/2 episodes over" in capsys.readouterr().err
    drl.evaluate(run, episodes=3)
    assert not capsys.readouterr().err
    drl.evaluate(run, episodes=3, quiet=False)
    assert "Evaluating: 0/3 episodes over" in capsys.readouterr().err


def test_a_missed_goal_waits_for_three_training_steps_for_each_one_evaluated(monkeypatch):
    monkeypatch.setattr(Monitor, "recent_score", 1000)
    monkeypatch.setattr(Monitor, "recent_episodes", 1000)
    goal = {"goal.score": 500, "goal.every_steps": 50, "eval.every_steps": 0, "eval.episodes": 1}
    run = train(Loop, steps=800, num_envs=1, max_episode_steps=100, set=goal)
    assert [step for step, _ in curve(run, "eval/return")] == [50, 400, 750, 800]
