"""`drl train` means the run that its command describes: the same one goes on, and another never stands in for it."""

import datetime
import itertools
import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import tomli_w
import torch
from support import ROOT, assert_same_state, contents, train
from torch import nn

import drl
from drl import api, cli
from drl.config import recipes as recipe_files
from drl.config.overrides import from_assignments, merge
from drl.config.schema import dotted
from drl.experiments.matching import place
from drl.experiments.request import Request
from drl.experiments.user_code import checksums
from drl.nets import Encoder
from drl.reports.groups import group_seeds
from drl.reports.histories import read_histories
from drl.storage.folder import RunFolder
from drl.sweeps.plan import Plan, refuse_idle_settings
from drl.sweeps.variations import read_space


def quick(env="FrozenLake-v1", recipe="q-learning", set=None, **settings):
    return drl.train(recipe, env, **{"steps": 200, "quiet": True} | settings, set={"eval.episodes": 1} | (set or {}))


@pytest.fixture
def recipes(monkeypatch):
    """A copy of the built-in recipes, and a way to change one."""
    copy = shutil.copytree(recipe_files.RECIPES, Path("recipes").absolute())
    monkeypatch.setattr(recipe_files, "RECIPES", copy)

    def change(name, **settings):
        path = copy / name
        path.write_text(tomli_w.dumps(merge(tomllib.loads(path.read_text()), settings)))

    return change


def test_a_trial_does_not_spoil_the_real_run(capsys):
    trial, real = quick(steps=100), quick(steps=300)
    assert f"{trial.path} holds a different run: its schedules are for 100 steps, not 300" in capsys.readouterr().err
    assert (trial.path.name, real.path.name[:-6]) == ("q-learning-FrozenLake-v1-0", "q-learning-FrozenLake-v1-0-")
    assert_same_state(real, quick(steps=300, out="fresh"))
    assert (quick(steps=100), quick(steps=300)) == (trial, real)
    shutil.rmtree(trial.path)
    assert quick(steps=300) == real


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        ({}, {"gamma": 0.5}, "gamma is 0.99, not 0.5"),
        ({"gamma": 0.5}, {}, "gamma is 0.5, not 0.99"),
        ({"set": {"classic.epsilon": 0.3}}, {}, "classic.epsilon is 0.3"),
        ({"set": {"classic.epsilon": 0.3}}, {"set": {"classic.epsilon.end": 0.3}}, "classic.epsilon is 0.3"),
        ({"env_options": {"is_slippery": False}}, {}, "env_options.is_slippery is False"),
        ({"max_episode_steps": 7}, {}, "max_episode_steps is 7"),
        ({}, {"steps": 100}, "schedules are for 200 steps, not 100.*horizon_steps=200"),
        ({"horizon_steps": 100}, {}, "schedules are for 100 steps, not 200"),
        ({"horizon_steps": 50}, {"horizon_steps": 50, "steps": 100}, "training has reached step 200"),
    ],
)
def test_another_request_gets_another_folder_or_is_refused(first, second, difference):
    run = quick(**first)
    before = contents(run)
    with pytest.raises(drl.UserError, match=f"different run: its {difference}"):
        quick(out=run.path, **second)
    other = quick(**second)
    assert (other.path != run.path, quick(**second), quick(**first), contents(run)) == (True, other, run, before)


def test_the_way_on_is_spelt_as_the_user_would_type_it(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(cli, "exit_on_stop_signals", lambda: None)
    quick(out="run")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "q-learning", "--env", "FrozenLake-v1", "--steps", "200", "--gamma", "0.5", "--out", "run"])
    assert "Use another --out, or continue that run with: drl resume run\n" in capsys.readouterr().err
    with pytest.raises(drl.UserError, match=r"Use another `out`, or continue that run with: drl.resume\('run'\)$"):
        quick(gamma=0.5, out="run")
    for _ in range(2):
        quick(lambda: Configured({"r": 1}), out="mine", quiet=False)
    assert "To go on: drl.resume('mine', env=..., steps=400)" in capsys.readouterr().err


def test_a_larger_budget_is_the_same_run_if_no_schedule_depends_on_it():
    for settings in ({"horizon_steps": 100}, {"classic": {"epsilon": 0.2, "step_size": {"over": 150}}}):
        runs = [quick(steps=steps, **settings) for steps in (100, 200, 100)]
        assert [(run.path, run.steps) for run in runs[1:]] == [(runs[0].path, 200)] * 2


def test_resume_extends_a_run_and_says_which_schedules_have_ended(capsys):
    run = quick(set={"classic.step_size.over": 1000})
    longer = drl.resume(run, steps=400)
    assert "ended by step 200, and hold their last values: classic.epsilon.\n" in capsys.readouterr().err
    assert quick(set={"classic.step_size.over": 1000}) == longer


def test_a_run_outlives_a_change_of_its_recipe_but_not_of_the_users_file(recipes, capsys):
    Path("mine.toml").write_text('extends = "q-learning"\ngamma = 0.9')
    runs = [quick(recipe=recipe, steps=100, horizon_steps=100) for recipe in ("q-learning", "mine.toml")]
    recipes("q-learning/default.toml", classic={"epsilon": 0.5, "initial_value": 3}, eval={"epsilon": 0.5})
    for run, recipe in zip(runs, ("q-learning", "mine.toml"), strict=True):
        later = quick(recipe=recipe, horizon_steps=100)
        assert (later.path, later.config) == (run.path, run.config.model_copy(update={"steps": 200}))
        assert "The recipe has changed" in capsys.readouterr().err
    assert drl.train(runs[0].path / "config.toml", out="again", quiet=True).config.classic == runs[0].config.classic
    Path("mine.toml").write_text('extends = "q-learning"')
    assert quick(recipe="mine.toml", horizon_steps=100).path != runs[1].path
    with pytest.raises(drl.UserError, match="algorithm is q-learning, not sarsa"):
        quick(recipe="sarsa", horizon_steps=100, out=runs[0].path)


def test_options_for_watching_follow_the_latest_command():
    first = quick(set={"eval.epsilon": 1.0, "eval.episodes": 3}, env="CliffWalking-v1", max_episode_steps=20)
    second = quick(env="CliffWalking-v1", max_episode_steps=20)
    assert (second.path, second.steps, second.config.eval.epsilon) == (first.path, 200, 0)
    assert second.score == drl.evaluate(second, episodes=1).mean != first.score


OLD_CARTPOLE = {"model.hidden": [8], "dqn.batch_size": 4, "dqn.warmup_steps": 40, "replay.capacity": 400, "num_envs": 2}


def test_the_old_command_finds_a_folder_of_an_earlier_format(recipes):
    def placed(**changes):
        settings = {key: value for key, value in (OLD_CARTPOLE | {"steps": 150} | changes).items() if value}
        return place(Request("dqn", [{"env": "CartPole-v1"}, *from_assignments(settings)], ()))

    folder = RunFolder(shutil.copytree(ROOT / "tests/data/format-1/cartpole", "checkpoints/dqn-CartPole-v1-0"))
    saved = folder.read_config()
    recipes(
        "dqn/default.toml", steps=150, dqn={"n_step": 2, "batch_size": 4, "epsilon": 0.3}, model={"layer_norm": False}
    )
    for _ in ("as released", "after a resume has rewritten it"):
        found = placed()
        assert (found.folder.path, saved.differences(found.config)) == (folder.path, [])
        assert [placed(**change).is_new for change in ({"num_envs": None}, {"gamma": 0.5}, {"steps": 999})] == [
            True
        ] * 3
        drl.resume(folder.path, steps=170, quiet=True)


@pytest.mark.parametrize("name", ["a3c", "implicit", "ppo", "pqn", "rainbow"])
def test_each_stored_run_is_found_by_the_settings_that_set_it_apart(name):
    folder = RunFolder(shutil.copytree(ROOT / "tests/data/format-2" / name, "run"))
    saved = folder.read_config()
    base = {"env": saved.env, "env_options": saved.env_options, "out": "run", "steps": saved.steps}
    usual = dotted(Request(saved.recipe, [base], ()).resolve(sized_like=saved, released=True).model_dump())
    written = dotted(tomllib.loads(folder.config.read_text()))
    typed = {key: value for key, value in written.items() if usual.get(key) != value and key != "format"}
    found = place(Request(saved.recipe, [base, *from_assignments(typed)], ()))
    assert (found.is_new, found.config) == (False, saved)


TASK = """
import os, time
import gymnasium as gym, numpy as np
import helpers

PRIZE = 1
episodes, log = 0, []

def bonus(steps):
    return 2 * (steps == 99)

class Task(gym.Env):
    "A docstring."
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self):
        self.settings = {"late": 3, "process": os.getpid(), "began": time.time()}
        self.table = np.loadtxt("table.txt")

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        global episodes
        self.steps += 1
        if self.steps < 90:  # beyond what the probe plays
            return 0, action, False, False, {}
        episodes += 1
        log.append(self.steps)
        late = PRIZE + bonus(self.steps) + self.settings["late"] + self.table[1]
        late += helpers.extra() + float(open("rate.txt").read())
        return 0, late + 4, self.steps == 100, False, {}

gym.register("Task-v0", Task)
unrelated = 5
"""


@pytest.fixture
def edit(monkeypatch, tmp_path):
    """Changes one of the task's files. The next import is as in a new process."""

    def forget():
        gym.registry.pop("Task-v0", None)
        for module in ("task", "helpers"):
            sys.modules.pop(module, None)

    def edit(name, old, new):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))
        forget()

    files = {"task.py": TASK, "helpers.py": "def extra():\n    return 6", "table.txt": "0 7", "rate.txt": "8"}
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield edit
    forget()


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("task.py", "late + 4", "late + 5", "Task.step"),
        ("task.py", "PRIZE = 1", "PRIZE = 9", "PRIZE"),
        ("task.py", "2 * (steps", "9 * (steps", "bonus"),
        ("task.py", '"late": 3', '"late": 9', "env.settings.late"),
        ("helpers.py", "6", "9", "helpers.extra"),
        ("table.txt", "7", "9", "env.table"),
        ("rate.txt", "8", "9", "the file rate.txt"),
    ],
)
def test_edited_code_or_data_is_another_run(edit, file, old, new, named):
    run = quick("task:Task-v0")
    edit(file, old, new)
    with pytest.raises(drl.UserError, match=rf"code or data has changed.*{named}.*drl\.resume\("):
        quick("task:Task-v0", out=run.path)
    other = quick("task:Task-v0")
    assert (other.score > run.score, quick("task:Task-v0")) == (True, other)


def test_a_report_keeps_edited_code_apart(edit):
    quick("task:Task-v0"), quick("task:Task-v0", seed=1)
    edit("task.py", "PRIZE = 1", "PRIZE = 9")
    quick("task:Task-v0")
    (groups,), notes = group_seeds(read_histories([Path("checkpoints")])[0])
    assert [(group.agent, len(group.runs)) for group in groups] == [("q-learning code=1", 2), ("q-learning code=2", 1)]
    assert not notes


def test_comments_counters_and_unrelated_code_are_no_edit(edit):
    run = quick("task:Task-v0")
    assert quick("task:Task-v0") == run
    edit("task.py", "unrelated = 5", "unrelated = 6")
    edit(
        "task.py",
        "    def step(self, action):\n",
        '\n    def step(self, action):\n        "Why."\n        # And how.\n',
    )
    assert quick("task:Task-v0") == run


def test_resume_goes_on_with_mended_code_but_not_with_another_task(edit, capsys):
    run = quick("task:Task-v0")
    edit("task.py", "late + 4", "late + 5")
    assert drl.resume(run, steps=300, imports=["task"], quiet=True).steps == 300
    assert "has changed since" in capsys.readouterr().err
    edit("task.py", "late + 5", "late + 4")
    assert quick("task:Task-v0").path != run.path
    edit("task.py", "return 0, action,", "return 0, -action,")
    with pytest.raises(drl.UserError, match="other observations or rewards"):
        drl.resume(run, steps=400, imports=["task"])


def test_resume_refuses_another_environment():
    run = quick()
    for env in (lambda: gym.make("FrozenLake-v1", is_slippery=False), "FrozenLake8x8-v1"):
        with pytest.raises(drl.UserError, match="its env is FrozenLake-v1, not"):
            drl.resume(run, env, steps=400)


def test_a_run_that_failed_at_once_starts_again_when_mended(edit):
    edit("task.py", "self.steps += 1", "self.steps += 1 / 0")
    with pytest.raises(ZeroDivisionError):
        quick("task:Task-v0", out="run")
    edit("task.py", "1 / 0", "1")
    assert quick("task:Task-v0", out="run") == quick("task:Task-v0", out="run")


class Configured(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, settings):
        self.settings = settings

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.settings["r"], True, False, {}


def test_functions_are_told_apart_by_what_they_make():
    assert [quick(lambda r=r: Configured({"r": r})).score for r in (1, 100, 1)] == [1, 100, 1]
    assert len(list(Path("checkpoints").iterdir())) == 2


def test_the_probe_sees_what_checksums_cannot(monkeypatch):
    def make():
        return gym.wrappers.TransformReward(Configured({"r": 1}), lambda reward: float(os.environ["PRIZE"]))

    for prize in (1, 2):
        monkeypatch.setenv("PRIZE", str(prize))
        assert quick(make).score == prize


def with_gravity(gravity):
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    return env


class Row:
    def __init__(self, price):
        self.price = price


@pytest.mark.parametrize(
    "make",
    [
        nn.LeakyReLU,
        scipy.stats.poisson,
        datetime.timedelta,
        with_gravity,
        lambda number: torch.distributions.Normal(0.0, float(number)),
        lambda number: np.vectorize(lambda x: number * x),
        lambda number: [Row(number if row == 30_001 else 0) for row in range(40_000)],
        lambda number: [{"price": np.float32(number if row == 30_001 else 0)} for row in range(40_000)],
    ],
)
def test_libraries_objects_and_large_tables_count_by_what_they_hold(make):
    first, same, other = (checksums({"held": make(number)}) for number in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize("kept_in", ["its class", "a file"])
def test_an_environment_that_training_has_changed_still_resumes(kept_in, capsys):
    class Promoted(Configured):
        played = 0

        def reset(self, *, seed=None, options=None):
            self.settings = {"r": 1 + (Promoted.played >= 150 if kept_in == "its class" else level.stat().st_size)}
            return super().reset()

        def step(self, action):
            Promoted.played += 1
            if Promoted.played == 150:
                level.write_text("2")
            return super().step(action)

    (level := Path("level")).touch()
    run = quick(lambda: Promoted({}))
    assert drl.resume(run, lambda: Promoted({}), steps=300, quiet=True).steps == 300
    assert "(the environment's observations or rewards" in capsys.readouterr().err


def test_an_environment_that_is_built_at_random_is_still_the_same_run():
    def make():
        env = Configured({"r": next(draws)})
        env.goal = env.settings["r"]
        return env

    draws = itertools.repeat(1)
    run = quick(make)
    draws = itertools.chain([2] * 7, itertools.cycle([1, 2]))
    assert quick(make).path == run.path


def scaled(weight):
    calls = []

    def loss(prediction, target, *rest):
        calls.append(None)
        return weight * (prediction - target).square()

    return loss


def squashed(limit, width=3):
    class Squashed(Encoder):
        def __init__(self, spaces):
            super().__init__()
            self.features, self.layer = width, nn.Linear(4, width)

        def forward(self, observations):
            return self.layer(observations).clamp(-limit, limit)

    return Squashed


@pytest.mark.parametrize(
    ("recipe", "key", "make"),
    [("dqn", "dqn.loss", scaled), ("ppo", "actor_critic.loss", scaled), ("pqn", "network", squashed)],
)
def test_networks_and_losses_that_share_a_name_are_told_apart(recipe, key, make):
    def run(part):
        return train(recipe=recipe, steps=120, out=None, set={key: part})

    first = run(part := make(0.01))
    value = drl.load(first).value(np.ones(4))
    assert (run(part), run(make(0.01))) == (first, first)
    assert run(make(100)).path != first.path
    assert drl.load(first).value(np.ones(4)) == value


def test_resume_refuses_a_network_that_the_weights_do_not_fit():
    run = train(network=squashed(1), steps=20)
    with pytest.raises(drl.UserError, match=r"weights do not fit .*Squashed.*size mismatch"):
        drl.resume(run, steps=40, network=squashed(1, width=5))


def plan(**changes):
    return Plan("dqn", ["CartPole-v1"], 2, from_assignments(changes), (), Path("sweep"), on_cluster=False)


def test_a_sweep_keeps_two_closures_apart():
    losses = read_space({"dqn.loss": [scaled(1), scaled(5)]})["dqn.loss"]
    jobs = [job for loss in losses for job in plan().jobs({"dqn.loss": loss})]
    assert len({job.path for job in jobs}) == 4
    used = [job.parts[job.config.dqn.loss](torch.ones(1), torch.zeros(1)).item() for job in jobs]
    assert used == [1, 1, 5, 5]


def test_a_sweep_refuses_only_settings_that_are_idle_in_all_its_runs():
    jobs = [job for noisy in (False, True) for job in plan(dqn={"noisy_std": 0.1}).jobs({"dqn.noisy": noisy})]
    refuse_idle_settings(jobs)
    with pytest.raises(drl.UserError, match="noisy_std has no effect"):
        refuse_idle_settings(jobs[:2])


def test_an_edited_policy_to_follow_is_another_run():
    for seed in (0, 1):
        shutil.copy(quick("CliffWalking-v1", seed=seed, max_episode_steps=9).path / "policy.safetensors", "followed")
        quick("CliffWalking-v1", "td-prediction", {"classic.policy": "followed"}, max_episode_steps=9)
    assert len(list(Path("checkpoints").glob("td-*"))) == 2


def test_requests_that_start_together_get_a_folder_each(monkeypatch):
    def overtaken(request):
        monkeypatch.setattr(api, "place", place)
        found = place(request)
        quick(gamma=0.5)
        return found

    monkeypatch.setattr(api, "place", overtaken)
    run = quick()
    assert (run.config.gamma, len(list(Path("checkpoints").iterdir()))) == (0.99, 2)


@pytest.mark.parametrize("start", [quick, lambda **settings: train(steps=120, **settings)], ids=["classic", "deep"])
def test_a_finished_run_writes_lost_files_again_and_needs_no_state(start):
    run = start(out="run")
    policy = Path("run/policy.safetensors")
    whole = policy.read_bytes()
    for lose in (policy.unlink, lambda: policy.write_bytes(whole[:99]), Path("run/summary.json").unlink):
        lose()
        assert (start(out="run").score, policy.read_bytes()) == (run.score, whole)
        assert json.loads(Path("run/summary.json").read_text())["steps"] == run.steps
    shutil.rmtree("run/state")
    assert start(out="run").score == run.score
