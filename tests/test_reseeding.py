"""Environments that are reseeded together, and groups that replay their journals together."""

from functools import partial
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import assert_same_state, saved_loop, train

import drl
from drl.envs import GymVector, ResumableEnvs
from drl.envs.vector import NO_SEED
from drl.loops.actors import Actors
from drl.runtime.capture import Capturer
from drl.training import progress


class Logged(GymVector):
    def __init__(self, log, count):
        super().__init__([gym.make("CartPole-v1") for _ in range(count)])
        self.log = log

    def _send(self, actions, restarting, seeds):
        self.log.append((self, 0 if seeds is None else np.count_nonzero(seeds != NO_SEED)))
        super()._send(actions, restarting, seeds)


def group(wait_steps, log=None, count=8):
    return ResumableEnvs(Logged([] if log is None else log, count), np.random.default_rng(0), 30, wait_steps)


def play(envs, turns, seed=0):
    steps = []
    for actions in np.random.default_rng(seed).integers(2, size=(turns, envs.envs.num_envs)):
        under_way = envs.steps_under_way
        steps.append(envs.recv())
        assert under_way == np.count_nonzero(~steps[-1].first)
        envs.send(actions)
    return steps


@pytest.mark.parametrize("count", [1, 8])
def test_waiting_makes_fewer_stalls_and_leaves_every_episode_whole(count):
    stalls = []
    for wait_steps in (0, 40):
        steps = play(envs := group(wait_steps, log := [], count), 400)
        stalls.append(sum(seeded > 0 for _, seeded in log))
        assert len(envs.state_dict()["journal"]) < 150
        for before, step in pairwise(steps):
            assert not step.first[~before.first & ~before.last].any()  # no episode is cut
            assert step.first[before.last].all()
            assert (step.length == np.where(step.first, 0, before.length + 1)).all()
            assert (step.score == step.length).all()
            assert (step.reward == ~step.first).all()
            assert not step.last[step.first].any()
    assert stalls[1] == stalls[0] if count == 1 else stalls[1] < stalls[0] / 2


@pytest.mark.parametrize("turns", range(38, 70, 6))
def test_waiting_environments_resume_exactly(turns):
    whole, resumed = group(40), group(40)
    play(whole, turns)
    resumed.load_state_dict(whole.state_dict())
    np.testing.assert_equal(play(resumed, 40, seed=1), play(whole, 40, seed=1))


def test_groups_replay_in_turn_and_report_progress():
    def actors(log):
        return Actors([group(0, log), group(0, log)], torch.argmax, Capturer(torch.device("cpu")))

    saved, resumed, reports = actors([]), actors(log := []), []
    for actor in saved:
        play(actor.group, 20)
    log.clear()
    resumed.load_state_dict(saved.state_dict(), lambda done, total: reports.append((done, total)))
    assert [envs for envs, _ in log] == [actor.group.envs for actor in resumed] * 21
    assert reports == [(done, 21) for done in range(1, 22)]


@pytest.mark.parametrize("recipe", ["rainbow", "ppo"])
def test_runs_with_waiting_environments_resume_exactly(recipe):
    run = partial(train, recipe=recipe, num_envs=6, horizon_steps=300, steps=300)
    waiting = {"envs.groups": 2, "envs.reseed_steps": 5, "envs.reseed_wait_steps": 30}
    first_part = run(out="split", steps=150, set=waiting)
    assert any(group["waiting"].any() for group in saved_loop(first_part)["groups"].values())
    assert_same_state(run(out="whole", set=waiting), run(out="split", set=waiting))


@pytest.mark.parametrize("recipe", ["dqn", "ppo"])
def test_a_slow_resume_shows_its_progress(recipe, monkeypatch, capsys):
    train(recipe=recipe, steps=40, horizon_steps=40)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    drl.resume("run", steps=50)
    assert "Resuming: 2/" in capsys.readouterr().err
