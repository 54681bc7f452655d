"""Evaluating in another environment than training's, or not at all."""

import json
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

import drl
from drl.cli import main
from drl.sweeps.plan import Plan
from drl.sweeps.search import require_one_scale

PRIZES = """
import gymnasium as gym
from test_eval_env import Prize
gym.register("Prize-v0", Prize)
gym.register("Rich-v0", Prize, kwargs={"prize": 9})
"""


class Prize(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, prize=1):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 1, self.prize, True, False, {}


def quick(env=Prize, **settings):
    defaults = {"steps": 200, "horizon_steps": 200, "out": "run", "quiet": True, "log": {"episode_gap_steps": 0}}
    return drl.train("q-learning", env, **defaults | settings)


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["drl", *words])
    try:
        main()
    except SystemExit as stop:
        return stop.code or 0
    return 0


@pytest.fixture
def prizes(monkeypatch):
    Path("prizes.py").write_text(PRIZES)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("prizes")
    del gym.registry["Prize-v0"], gym.registry["Rich-v0"]


def test_a_function_scores_the_run_and_is_needed_again():
    rich = partial(Prize, 9)
    run = quick(eval_env=rich)
    assert (run.score, set(run.history["episode/return"][1]), drl.load("run/best.safetensors").score) == (9, {1}, 9)
    assert quick(eval_env=rich) == run
    for other in ({}, {"eval_env": partial(Prize, 8)}):
        with pytest.raises(drl.UserError, match=r"holds a different run: its .*eval_env"):
            quick(**other)
    with pytest.raises(drl.UserError, match="as eval_env="):
        drl.resume(run, Prize, steps=300)
    with pytest.raises(drl.UserError, match=r"eval_env is function/Prize-.*, not function/Other"):
        drl.resume(run, Prize, eval_env=type("Other", (Prize,), {}), steps=300)
    assert drl.resume(run, Prize, eval_env=rich, steps=300, quiet=True).score == 9
    with pytest.raises(drl.UserError, match="scored in an eval_env that came from a Python function"):
        drl.evaluate(run)
    assert "eval_env=function/Prize" in drl.report(run, "report").scores[0]["env"]


def test_an_edit_to_its_code_makes_another_run(monkeypatch):
    class HeldOut(Prize):
        def step(self, action):
            return 1, 2, True, False, {}

    first = quick(eval_env=HeldOut, out=None)
    monkeypatch.setattr(HeldOut, "step", lambda self, action: (1, 3, True, False, {}))
    second = quick(eval_env=HeldOut, out=None)
    assert (first.score, second.score, first.path != second.path) == (2, 3, True)


def test_an_id_needs_permission_when_a_file_names_it(prizes, monkeypatch, capsys):
    drl_command = partial(command, monkeypatch)
    Path("mine.toml").write_text('extends = "q-learning"\neval_env = "prizes:Rich-v0"\nsteps = 100')
    assert drl_command("train", "mine.toml", "--env", "prizes:Prize-v0") == 2
    assert "--import prizes" in capsys.readouterr().err
    flags = "--env", "prizes:Prize-v0", "--eval-env", "prizes:Rich-v0", "--steps", "100", "--out", "run"
    assert drl_command("train", "q-learning", *flags) == 0
    assert "Score 9.00 on prizes:Rich-v0" in capsys.readouterr().out
    assert drl_command("eval", "run") == 2
    assert drl_command("eval", "run", "--import", "prizes", "--json") == 0
    assert json.loads(capsys.readouterr().out)["mean"] == 9
    assert drl.evaluate("run", "prizes:Prize-v0").mean == 1
    assert drl.train("mine.toml", "prizes:Prize-v0", imports=["prizes"], quiet=True).score == 9
    assert quick("prizes:Prize-v0", eval_env_options={"prize": 4}, out="options").score == 4


def test_a_maze_file_is_needed_only_once():
    Path("a.txt").write_text("S.G")
    Path("b.txt").write_text("SG.")
    run = quick("a.txt", eval_env="b.txt", steps=2000, horizon_steps=2000)
    Path("b.txt").unlink()
    assert run.score == drl.resume(run, steps=2100, quiet=True).score == drl.evaluate(run).mean
    assert run.score == drl.train("run/config.toml", out="again", quiet=True).score
    assert run.score > drl.evaluate(run, "a.txt").mean


def test_one_that_does_not_fit_is_refused_before_training():
    mistakes = {
        "CartPole-v1": "must have the spaces of env",
        "Nowhere-v0": "eval_env: There is no",
        Prize(): "eval_env: ",
    }
    for eval_env, message in mistakes.items():
        with pytest.raises(drl.UserError, match=message):
            quick(eval_env=eval_env)
    with pytest.raises(drl.UserError, match=r"eval_env has no effect with eval\.episodes=0"):
        quick(eval_env=Prize, eval={"episodes": 0})
    assert not Path("run").exists()


def test_a_run_without_evaluation_finishes_and_can_be_scored_later(monkeypatch, capsys):
    off = {"eval": {"episodes": 0}}
    run = quick(**off)
    assert (run.score, "eval/return" in run.history, (run.path / "best.safetensors").exists()) == (None, False, False)
    assert quick(**off, quiet=False) == run
    assert "already finished" in capsys.readouterr().err
    assert command(monkeypatch, "report", "run", "--out", "report") == 0
    assert "not evaluated (n=1)" in capsys.readouterr().out
    assert "unfinished" not in Path("report/index.html").read_text()
    with pytest.raises(drl.UserError, match="episodes cannot be 0"):
        drl.evaluate(run, Prize, episodes=0)
    assert drl.resume(run, Prize, eval={"episodes": 2}, quiet=True).score == 1


def test_without_evaluation_the_training_episodes_decide_the_goal():
    run = quick(steps=5000, eval={"episodes": 0}, goal={"score": 1, "every_steps": 300})
    assert (run.steps, drl.report(run, "report").notes) == (300, [])


def test_a_sweep_plans_with_an_eval_env_and_without_evaluation():
    def jobs(**settings):
        return Plan("q-learning", [Prize], 1, [{"steps": 100, **settings}], (), Path("sweep"), False).jobs({})

    assert jobs(eval_env=Prize)[0].eval_env_function is Prize
    with pytest.raises(drl.UserError, match="takes no callback"):
        drl.sweep("q-learning", Prize, seeds=1, out="sweep", callback=print)
    [job] = jobs(eval={"episodes": 0})
    with pytest.raises(drl.UserError, match=r"eval\.episodes cannot be 0"):
        require_one_scale([job])
    run = drl.train("q-learning", Prize, steps=100, eval={"episodes": 0}, out=job.path, quiet=True)
    assert (job.finished().steps, job.finished().score) == (run.steps, None)
