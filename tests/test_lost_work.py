"""Signals, failing environments and the clock: each saves the run, and none changes its result."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
from support import assert_same_state, curve, saved_loop
from support import train as train_deep
from toy_envs import Loop

import drl
from drl.experiments.request import Request
from drl.training import signals
from drl.training.forecast import Forecast

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def train(env, recipe, set=None, **settings):
    settings = {"steps": 400, "out": "run", "quiet": True} | settings
    if recipe in ("sarsa", "monte-carlo"):
        return drl.train(recipe, env, set={"eval.episodes": 2, "features.kind": "raw"} | (set or {}), **settings)
    return train_deep(env, recipe, set=set, **settings)


def troubled(trouble, call="step", count=250):
    """CartPole, with `trouble` at one call of a method. Calls count once the run has its folder."""
    calls = itertools.count(1)

    class Troubled(gym.Wrapper):
        def step(self, action):
            self.count("step")
            return self.env.step(action)

        def reset(self, *, seed=None, options=None):
            self.count("reset")
            return self.env.reset(seed=seed)

        def count(self, name):
            if name == call and Path("run/config.toml").exists() and next(calls) == count:
                trouble()

    gym.register(name := f"Troubled{len(gym.registry)}-v0", lambda: Troubled(gym.make("CartPole-v1")))
    return name


def assert_continues_exactly(env, recipe, **options):
    drl.resume("run", quiet=True)
    train(env, recipe, out="whole", **options)
    assert_same_state("run", "whole")
    assert curve("run", "episode/return") == curve("whole", "episode/return")


@pytest.fixture
def handle():
    usual = {}
    yield lambda number, handler: usual.setdefault(number, signal.signal(number, handler))
    for number, handler in usual.items():
        signal.signal(number, handler)


@posix
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_every_stop_signal_saves(name, handle):
    handle(number := getattr(signal, name), signal.SIG_DFL)
    with pytest.raises(SystemExit) as stop:
        train(troubled(lambda: signal.raise_signal(number)), "sarsa")
    assert (stop.value.code, drl.load("run").steps, saved_loop("run")["steps"]) == (128 + number, 300, 300)
    assert signal.getsignal(number) == signal.SIG_DFL


def test_an_environment_that_raises_keyboard_interrupt_itself_loses_nothing():
    def close_window():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(troubled(close_window), "sarsa")
    assert drl.load("run").steps == saved_loop("run")["steps"] == 249


@posix
def test_signals_that_a_program_ignores_or_uses_are_left_to_it(handle):
    heard = []
    handle(signal.SIGHUP, signal.SIG_IGN)
    handle(signal.SIGUSR1, lambda number, frame: heard.append(number))
    env = troubled(lambda: [signal.raise_signal(number) for number in (signal.SIGHUP, signal.SIGUSR1)])
    assert (train(env, "sarsa").steps, heard) == (400, [signal.SIGUSR1])


@pytest.mark.parametrize(
    ("recipe", "call", "count", "least"),
    [
        ("rainbow", "step", 250, 240),
        ("pqn", "step", 250, 240),
        ("reinforce", "reset", 12, 60),
        ("sarsa", "step", 250, 249),
        ("monte-carlo", "reset", 6, 40),
        ("sarsa", "step", 405, 400),  # in the last evaluation
    ],
)
def test_an_environments_error_loses_nothing(recipe, call, count, least):
    env = troubled(lambda: 1 / 0, call, count)
    with pytest.raises(ZeroDivisionError):
        train(env, recipe)
    assert drl.load("run").steps == saved_loop("run")["steps"] >= least
    assert_continues_exactly(env, recipe)


@pytest.mark.parametrize(("call", "count"), [("step", 2), ("step", 3), ("reset", 1), ("reset", 2)])
def test_a_classic_run_goes_back_exactly_at_an_episodes_start(call, count, monkeypatch):
    monkeypatch.setattr("drl.loops.online._RESEED_STEPS", 2)
    env = troubled(lambda: 1 / 0, call, count)
    with pytest.raises(ZeroDivisionError):
        train(env, "sarsa", steps=50, max_episode_steps=1 + (call == "reset"))
    assert_continues_exactly(env, "sarsa", steps=50, max_episode_steps=1 + (call == "reset"))


def test_a_later_groups_error_saves_the_policy():
    options = {"set": {"envs.groups": 2}, "max_episode_steps": 5}  # so that the groups stay in step
    env = troubled(lambda: 1 / 0, "step", 4 * 62 + 3)
    with pytest.raises(ZeroDivisionError, match="step 0 is kept, and the policy of step 250"):
        train(env, "ppo", **options)
    assert drl.load("run").steps == 250
    assert_continues_exactly(env, "ppo", **options)


@posix
@pytest.mark.parametrize(("recipe", "count"), [("dqn", 250), ("ppo", 250), ("sarsa", 250), ("sarsa", 405)])
def test_a_signal_gets_past_a_hung_environment(recipe, count, handle, monkeypatch, capsys):
    def hang():
        signal.raise_signal(signal.SIGINT)
        time.sleep(100)

    monkeypatch.setattr(os, "_exit", lambda status: None)
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.2)
    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(env := troubled(hang, "step", count), recipe, quiet=False)
    assert "not answering" in capsys.readouterr().err
    assert drl.load("run").steps == saved_loop("run")["steps"] >= 240
    assert_continues_exactly(env, recipe)


DEADLOCK = """
import ctypes, os, signal, sys, threading
import gymnasium as gym
from drl import cli
from drl.training import signals

class Deadlocked(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 250:
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
            libc.pthread_mutex_lock(mutex)
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
            libc.pthread_mutex_lock(mutex)
        print("a line that nobody reads" * 100)
        return self.env.step(action)

signals._PATIENCE_SECONDS = 0.2
gym.register("Deadlocked-v0", lambda: Deadlocked(gym.make("CartPole-v1")))
cli.main("train sarsa --env Deadlocked-v0 --out run --set features.kind=raw".split())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a mutex that is valid when zeroed")
def test_a_deadlock_in_compiled_code_and_a_closed_pipe_lose_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-c", DEADLOCK], stdout=writer, stderr=subprocess.PIPE, timeout=200)
    os.close(writer)
    assert (result.returncode, b"not answering" in result.stderr) == (143, True), result.stderr
    assert drl.load("run").steps == saved_loop("run")["steps"] == 249


@pytest.mark.parametrize("recipe", ["dqn", "ppo", "sarsa"])
def test_the_clock_saves_and_changes_nothing(recipe):
    seen = []
    env = troubled(lambda: seen.append(saved_loop("run")["steps"]), "step", 110)
    train(env, recipe, steps=120, set={"checkpoint.every_seconds": 1e-9, "checkpoint.every_steps": 0})
    assert seen[0] >= 100
    assert 0 < train(env, recipe, steps=120, out="whole").config.checkpoint.every_seconds <= 300
    assert_same_state("run", "whole")


def test_a_goal_waits_for_a_full_window():
    settings = {"goal": {"score": 1, "episodes": 30, "every_steps": 100}, "max_episode_steps": 10}
    assert drl.train("sarsa", Loop, quiet=True, **settings).steps == 300


@pytest.mark.parametrize(
    ("recipe", "env", "pace", "said"),
    [
        ("dqn", "pong", 100, "about 27.6 more hours. The recipe dqn-fast"),
        ("dqn", "pong", 10_000, None),
        ("dqn", "CartPole-v1", 100, "give fewer `steps`"),
    ],
)
def test_a_long_run_says_so_once_updates_have_been_timed(recipe, env, pace, said):
    forecast = Forecast(Request(recipe, [{"env": env, "steps": "10M"}], ()).resolve(), updates=0)
    warm_up = [forecast.observe(2000 * second, 0, second) for second in range(40)]
    learning = [forecast.observe(78_000 + pace * second, second, 40 + second) for second in range(1, 40)]
    assert not any(warm_up)
    assert [said in line for line in learning if line] == ([True] if said else [])


def test_the_forecast_reaches_the_user(monkeypatch, capsys):
    monkeypatch.setattr("drl.training.forecast._MEASURED_SECONDS", 1e-9)
    monkeypatch.setattr("drl.training.forecast._LONG_SECONDS", 0)
    train("CartPole-v1", "sarsa", quiet=False)
    assert capsys.readouterr().err.count("more hours") == 1
