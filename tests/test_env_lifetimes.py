"""Environments that remember earlier episodes, draw on other randomness, or can be open only once."""

import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import assert_same_state, curve
from test_conventions import RECIPES, Signs, train

import drl
from drl.policies import evaluation

NOTE = "not deterministic"


class Curriculum(Signs):
    episodes = 0

    def __init__(self):
        self.level, self.connected = np.float32(0), False

    def reset(self, *, seed=None, options=None):
        self.episodes, self.connected = self.episodes + 1, True
        self.pay = 1 + self.episodes // 3 + float(self.level)
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.level += np.float32(0.1 * reward)
        return observation, reward * self.pay, *rest


class Unseeded(Signs):
    def look(self):
        self.numbers = np.random.default_rng().uniform(-1, 1, 2).astype(np.float32)
        return self.numbers


class Diary(Signs):
    def __init__(self):
        self.results = []

    def step(self, action):
        self.results.append(action)
        return super().step(action)


class Global(Signs):
    def __init__(self):
        self.shift = np.random.uniform(0, 0.1)

    def look(self):
        self.numbers = np.float32([np.random.normal(), random.random() + torch.rand(()).item()]) + self.shift
        return self.numbers


def split(env, recipe, stop, steps=160, **settings):
    shared = {"num_envs": 1, "horizon_steps": steps, **settings}
    whole = train(env, recipe, steps, out="whole", **shared)
    train(env, recipe, stop, **shared)
    return whole, drl.resume("run", env, steps=steps)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("stop", [110, 112], ids=["between episodes", "in an episode"])
def test_numbers_that_outlive_a_reset_resume_exactly(recipe, stop, capsys):
    assert_same_state(*split(Curriculum, recipe, stop))
    assert NOTE not in capsys.readouterr().err


def test_a_classic_agents_curriculum_outlives_reseeding():
    assert_same_state(*split(Curriculum, "sarsa", 1207, 1300))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("env", [Unseeded, Diary])
def test_what_cannot_be_restored_is_said_even_between_episodes(env, recipe, capsys):
    train(env, recipe, stop := 1110 if recipe == "sarsa" else 110, num_envs=1)
    drl.resume("run", env, steps=stop + 5)
    assert NOTE in capsys.readouterr().err


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("stop", "num_envs"), [(110, 1), (23, 3)])
def test_global_randomness_resumes_exactly_and_scores_repeatably(recipe, stop, num_envs, capsys):
    whole, resumed = split(Global, recipe, stop, num_envs=num_envs)
    assert_same_state(whole, resumed)
    assert NOTE not in capsys.readouterr().err
    assert drl.evaluate(whole, Global) == drl.evaluate(whole, Global)


@pytest.mark.parametrize("recipe", RECIPES)
def test_earlier_evaluations_do_not_change_the_last(recipe):
    once, often = (train(Curriculum, recipe, 200, {"eval.every_steps": n}, out=f"run{n}") for n in (0, 40))
    assert len(curve(often, "eval/return")) > 1
    assert once.score == often.score


def test_environments_that_are_slow_to_open_are_shared_by_all_evaluations_but_the_last(monkeypatch):
    opened, once = [], train(Curriculum, steps=200, out="once")
    monkeypatch.setattr(evaluation, "_SLOW_OPENING_SECONDS", -1)
    monkeypatch.setattr(evaluation.GymSlots, "close", lambda slots: opened.append(slots))
    often = train(Curriculum, steps=200, set={"eval.every_steps": 40})
    assert (len(curve(often, "eval/return")) > 2, len(opened), often.score) == (True, 2, once.score)


def test_a_function_that_returns_one_object_is_refused_before_training():
    env = Signs()
    with pytest.raises(drl.UserError, match="same object twice"):
        train(lambda: env, num_envs=1, set={"eval.episodes": 1})
    assert not Path("run").exists()


class LateRig(Signs):
    """Connects in its first reset, and any copy's `close` ends the connection."""

    connected = None

    def reset(self, *, seed=None, options=None):
        if LateRig.connected not in (None, self):
            raise RuntimeError("already connected")
        LateRig.connected = self
        return super().reset(seed=seed)

    def step(self, action):
        assert LateRig.connected is self
        return super().step(action)

    def close(self):
        LateRig.connected = None


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_connection_is_enough(recipe):
    run = train(LateRig, recipe, 200, {"eval.every_steps": 40}, num_envs=1)
    assert run.score == train(Signs, recipe, 200, num_envs=1, out="plain").score


class Rig(Signs):
    in_use = False

    def __init__(self):
        if Rig.in_use:
            raise RuntimeError("the simulator is in use")
        Rig.in_use = True

    def close(self):
        Rig.in_use = False


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_open_simulator_is_enough(recipe, monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Rig-v0", gym.envs.registration.EnvSpec("Rig-v0", Rig))
    settings = {"eval.every_steps": 40, "goal.score": 0, "goal.episodes": 1, "goal.every_steps": 20}
    env = "Rig-v0" if recipe == "ppo" else Rig
    run = train(env, recipe, 200, settings, num_envs=1, quiet=False)
    assert capsys.readouterr().err.count("only evaluation will be at the end") == 1
    assert run.score == train(Signs, recipe, 200, num_envs=1, out="plain").score
    assert drl.evaluate(run, env).returns == drl.evaluate(run, Signs).returns
    with pytest.raises(drl.UserError, match=r"simulator is in use.*set num_envs to 1"):
        train(env, recipe, num_envs=2, out="two")
    assert not Rig.in_use
