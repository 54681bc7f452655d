"""What goes wrong in the middle of a run gets a clear message, and loses nothing that was saved."""

import errno
import os
import random
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from interruptions import CASES, interrupt
from support import assert_same_state, contents, saved_loop, train
from toy_envs import is_probed

import drl
from drl import cli
from drl.runtime import machine


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("case", CASES[1:3], ids=lambda case: case[0])
def test_kills_at_random_moments_change_nothing(case):
    recipe, env, steps, settings = case
    assert interrupt((recipe, env, steps // 2, settings), 3, ".", random.Random(1)).total() >= 1


def failing_once(fail):
    calls = iter(range(10**6))

    def reward(given):
        return fail() if not is_probed() and next(calls) == 450 else given

    return lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), reward)


@pytest.mark.parametrize("recipe", ["dqn", "ppo"])
@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "checkpoint of step 4[45]"),
        (lambda: torch.empty(2**50), drl.UserError, "Out of memory at step 4.*checkpoint of step 4[45]"),
        (lambda: bytearray(2**55), drl.UserError, "Out of memory at step 4.*checkpoint of step 4[45]"),
    ],
)
def test_an_error_midway_names_the_checkpoint_and_the_run_goes_on_from_it(recipe, fail, error, message):
    options = {"set": {"checkpoint.every_steps": 300}}
    env = failing_once(fail)
    with pytest.raises(error, match=message):
        train(env, recipe, **options)
    assert saved_loop("run")["steps"] > 440
    assert_same_state(train(env, recipe, **options), train(env, recipe, out="whole", **options))


def test_a_rollout_that_cannot_fit_is_refused_before_the_first_step(monkeypatch):
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 10**9)
    with pytest.raises(drl.UserError, match=r"rollout needs .* are free.*rollout\.steps"):
        train("pong", "ppo", set={"rollout.steps": 100_000})
    assert not Path("run").exists()


@pytest.mark.parametrize("blocked", ["mkdir", "open"])
def test_a_read_only_folder_is_reported_and_left_alone(blocked, monkeypatch, capsys):
    train(steps=200)
    before, usual = contents("run"), getattr(Path, blocked)

    def refuse(path, mode="r", *args, **kwargs):  # root may write anywhere, so permissions would not do
        if mode in ("r", "rb") and blocked == "open":
            return usual(path, mode, *args, **kwargs)
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(Path, blocked, refuse)
        patch.setattr(cli, "exit_on_stop_signals", lambda: None)
        cli.main(["resume", "run", "--steps", "400"])
    assert stop.value.code in (1, 2)
    assert "Read-only file system" in capsys.readouterr().err
    assert contents("run") == before
