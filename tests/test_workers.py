"""A3C and environments in subprocesses: they work under spawn, report failures and leave nothing behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import assert_same_state, curve, flags, python, saved_loop, train

import drl
from drl.core.errors import WorkerError

IN_WORKERS = [("a3c", {}), ("ppo", {"machine.env_processes": 2})]


@pytest.mark.parametrize(("env", "recipe"), [("drl/RobotMaze-v0", "dqn"), ("Pendulum-v1", "ppo")])
def test_subprocesses_give_the_same_run(env, recipe):
    options = {"num_envs": 3, "horizon_steps": 300, "max_episode_steps": 40}
    train(env, recipe, out="here", **options)
    for steps in (300, 600):
        train(env, recipe, out="there", steps=steps, set={"machine.env_processes": 2}, **options)
    assert_same_state("here", "there")
    assert multiprocessing.active_children() == []


def test_a3c_keeps_to_its_budget_and_resumes_with_its_optimiser():
    first = train(recipe="a3c", steps=1000)
    run = drl.resume(first, steps=2000, quiet=True)
    assert 2000 <= run.steps < 2000 + 4
    assert run.updates > first.updates > 50
    # Both workers stepped the one optimiser. With no lock, they may lose a count now and then.
    assert saved_loop(run)["agent"]["optimizer"]["steps"]["0"].item() == pytest.approx(run.updates, abs=3)
    assert saved_loop(run)["agent"]["network"]["observations.count"] > 1500
    steps = [step for step, _ in curve(run, "episode/return")]
    assert steps == sorted(set(steps))


@pytest.mark.parametrize(("recipe", "settings"), IN_WORKERS)
@pytest.mark.parametrize(("how", "message"), [("raise", "(?s)toy_envs.py.*arm came off"), ("exit", "exit status 7")])
def test_a_workers_failure_is_shown_and_leaves_no_process(recipe, settings, how, message, monkeypatch):
    monkeypatch.setenv("FRAGILE", how)
    with pytest.raises(WorkerError, match=message):
        train("toy_envs:Fragile-v0", recipe, steps=5000, set=settings)
    assert multiprocessing.active_children() == []


def test_a_script_with_its_own_env_and_no_main_guard_works():
    Path("script.py").write_text("""
import gymnasium as gym, drl
print("started")

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}
    def step(self, action):
        return 1, float(action), True, False, {}

gym.register("Mine-v0", "__main__:Mine")
print(drl.train("ppo", "Mine-v0", steps=2000, set=["machine.env_processes=1"], quiet=True).score)
""")
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=100)
    assert result.stdout == "started\n1.0\n", result.stderr


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_a_hanging_worker_with_a_process_of_its_own_does_not_outlive_its_parent(ending):
    result = python(f"""
import multiprocessing, os, time
from drl.envs import SubprocessVector, find_env

def hang():
    (child := multiprocessing.get_context("spawn").Process(target=int)).start()
    child.join()
    open("hanging", "w").close()
    time.sleep(1000)

envs = SubprocessVector(lambda count: hang(), 1, find_env("CartPole-v1").spaces, 1)
while not os.path.exists("hanging"):
    time.sleep(0.05)
{ending}
""")  # this returns only when all who hold its pipes are gone
    assert result.returncode == 0


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "while_starting"), [("SIGINT", False), ("SIGINT", True), ("SIGKILL", False)])
def test_a_signal_leaves_no_process(name, while_starting):
    line = [sys.executable, "-m", "drl", "train", "a3c", "--env", "CartPole-v1", "--steps", "1B", "--out", "run"]
    parent = subprocess.Popen([*line, *flags({}, "a3c")], stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        wait_until(lambda: len(psutil.Process(parent.pid).children()) == 3)  # with multiprocessing's tracker
        wait_until(lambda: while_starting or curve("run", "episode/return"))
        children = psutil.Process(parent.pid).children()
        (os.killpg if name == "SIGINT" else os.kill)(parent.pid, getattr(signal, name))  # as a terminal does
        _, errors = parent.communicate(timeout=100)
    finally:
        parent.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert "Traceback" not in errors
    if name == "SIGINT":
        assert parent.returncode == 130
        assert (drl.load("run").steps > 0) != while_starting
