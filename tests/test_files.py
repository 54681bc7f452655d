"""Run folders and policy files: what is in them, and what they refuse."""

import json
import pickle
import shutil
import sys
from collections import namedtuple
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from gymnasium import spaces
from support import ROOT, as_bytes, contents, curve, events, saved_loop, train
from toy_envs import Loop

import drl
from drl.config.versions import FORMAT
from drl.envs import find_env
from drl.storage.folder import RunFolder
from drl.training import monitor


def test_a_run_folder_has_its_documented_entries():
    run = train("ALE/Pong-v5", out=None, steps=20, num_envs=2, max_episode_steps=30)
    assert run.path == Path("checkpoints/dqn-ALE-Pong-v5-0")  # nothing in it is forbidden on Windows
    assert sorted(path.name for path in run.path.iterdir()) == [
        "best.safetensors", "config.toml", "events.out.tfevents.000000", "policy.safetensors", "request.json", "state",
        "summary.json",
    ]  # fmt: skip
    summary = json.loads((run.path / "summary.json").read_text())
    assert {"steps", "updates", "seconds", "steps_per_second", "score", "versions", "hardware"} <= set(summary)
    assert summary["protocol"] == run.config.protocol == "sticky"


def test_tensorboard_gets_every_curve_and_the_settings():
    values = [value for event in events(train()) for value in event.summary.value]
    assert {value.tag for value in values} == {
        "episode/return", "episode/length", "eval/return", "eval/length", "train/loss", "train/q",
        "train/gradient_norm", "train/epsilon", "train/learning_rate", "speed/steps_per_second", "settings",
    }  # fmt: skip
    assert b"    batch_size = 8\n" in next(value for value in values if value.tag == "settings").tensor.string_val[0]


def test_curves_appear_while_the_first_episode_is_still_under_way(monkeypatch):
    monkeypatch.setattr(monitor, "_LONGEST_SILENCE_SECONDS", 0)
    on_disk = []

    class Watched(Loop):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 150 and not on_disk:
                on_disk.extend(len(curve("run", tag)) for tag in ("train/loss", "train/q", "speed/steps_per_second"))
            return super().step(action)

    train(Watched, steps=160, num_envs=1, max_episode_steps=200)
    assert min(on_disk) > 5


def test_the_policy_file_alone_suffices_and_needs_no_pickle(monkeypatch):
    train("FrozenLake-v1", env_options={"map_name": "8x8"})
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    drl.resume("run", steps=700, quiet=True)
    expected, weights = drl.evaluate("run", episodes=9), as_bytes(drl.load("run").network.state_dict())
    assert len(set(expected.lengths)) > 2  # every score may be 0, but the lengths depend on the policy and the map
    shutil.move("run/policy.safetensors", "agent.safetensors")
    shutil.rmtree("run")
    assert drl.load("agent.safetensors").spaces.discrete_sizes == [64]
    assert drl.evaluate("agent.safetensors", "FrozenLake-v1", episodes=9) == expected
    assert as_bytes(drl.load("agent.safetensors").network.state_dict()) == weights


def test_a_module_named_in_a_file_is_imported_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("private_envs.py").write_text("import toy_envs")
    assert drl.evaluate(train("private_envs:Trap-v0"), episodes=1).mean > 0
    del sys.modules["private_envs"]
    drl.load("run")
    for call in (
        lambda: drl.evaluate("run"),
        lambda: drl.resume("run", steps=900),
        lambda: drl.train("run/config.toml", out="other"),
    ):
        with pytest.raises(drl.UserError, match="--import private_envs"):
            call()
    assert "private_envs" not in sys.modules
    assert drl.evaluate("run", episodes=1, imports=["private_envs"]).mean > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: safetensors.numpy.save({"x": np.zeros(1)}),
    ],
    ids=["cut", "empty", "altered", "foreign"],
)
def test_damaged_files_get_a_plain_message(damage):
    train()
    for path, use in [
        (Path("run/policy.safetensors"), lambda: drl.load("run")),
        (Path("run/state/state.safetensors"), lambda: drl.resume("run", steps=900)),
        (next(Path("run/state").glob("*.zst")), lambda: drl.resume("run", steps=900)),
    ]:
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        before = contents("run")
        with pytest.raises(drl.UserError, match=f"{path.name} is .*damaged"):
            use()
        assert contents("run") == before
        path.write_bytes(whole)


def test_files_from_a_newer_release_say_so():
    train()
    header = json.dumps({"format": FORMAT + 1})
    safetensors.numpy.save_file({"x": np.zeros(1)}, "run/policy.safetensors", {"drl": header})
    Path("run/config.toml").write_text(f"format = {FORMAT + 1}")
    for use in (drl.load, drl.resume):
        with pytest.raises(drl.UserError, match="Upgrade drl"):
            use("run")


STORED_RUNS = [
    (int(values.parent.name.removeprefix("format-")), name)
    for values in sorted(ROOT.glob("tests/data/format-*/values.json"))
    for name in json.loads(values.read_text())
]


def test_a_run_of_every_format_is_stored():
    assert {version for version, _ in STORED_RUNS} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize(("version", "name"), STORED_RUNS)
def test_stored_runs_of_every_format_open_whole(version, name, capsys):
    stored = ROOT / f"tests/data/format-{version}"
    shutil.copytree(stored / name, "run")
    policy = drl.load("run")
    expected = json.loads((stored / "values.json").read_text())[name]
    observation = drl.make_env(policy.config.env, **policy.config.env_options).reset(seed=0)[0]
    assert policy.value(observation) == pytest.approx(expected, abs=1e-4)
    assert drl.load("run/best.safetensors").score is not None

    old_curve, old_blocks = (
        curve("run", "speed/steps_per_second"),
        saved_loop("run").get("replay", {}).get("blocks", {}),
    )
    old_rows = old_blocks["0"].read() if old_blocks else {}
    run = drl.resume("run", steps=policy.steps + 50)
    assert run.steps >= policy.steps + 50
    # Emulators and mazes use whole numbers, so they come back exactly on any machine.
    assert "not deterministic" not in capsys.readouterr().err or name in ("cartpole", "bicycle", "ppo")
    assert curve("run", "speed/steps_per_second")[: len(old_curve)] == old_curve != []
    for column, old in old_rows.items():
        assert np.array_equal(saved_loop("run")["replay"]["blocks"]["0"].read()[column][: len(old)], old)


def test_the_command_that_started_a_released_run_still_continues_it():
    shutil.copytree(ROOT / "tests/data/format-1/cartpole", "run")
    settings = {"model.hidden": [8], "dqn.batch_size": 4, "dqn.warmup_steps": 40, "replay.capacity": 400}
    options = {"num_envs": 2, "set": settings, "out": "run", "quiet": True}
    assert drl.train("dqn", "CartPole-v1", steps=150, **options).steps == drl.load("run").steps < 160
    assert drl.train("dqn", "CartPole-v1", steps=200, horizon_steps=150, **options).steps >= 200


def test_a_folder_that_holds_anything_else_is_refused_untouched():
    train()
    Path("notes").mkdir()
    Path("notes/config.toml").write_text("mine = true")
    Path("file").write_text("mine")
    shutil.copytree("run", "stateless", ignore=shutil.ignore_patterns("state.safetensors"))
    before = contents(".")
    for options, message in [
        ({"seed": 1}, "its seed is 0, not 1"),
        ({"env": "Acrobot-v1"}, "its env is CartPole-v1"),
        ({"set": {"dqn.double": False}}, "dqn.double is True, not False"),
        ({"out": "notes"}, "not a drl run"),
        ({"out": "file"}, "not a drl run"),
        ({"out": "file/run"}, "Cannot write"),
        ({"out": "stateless", "steps": 900, "horizon_steps": 600}, "no saved state"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            train(**options)
    with pytest.raises(drl.UserError, match="its gamma is"):
        drl.resume("run", gamma=0.5)
    assert contents(".") == before


def test_an_edited_config_cannot_change_a_run_midway():
    train()
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("gamma = 0.99", "gamma = 0.5"))
    with pytest.raises(drl.UserError, match=r"gamma is 0.99, not 0.5"):
        drl.resume("run", steps=900)


def test_a_changed_environment_is_not_taken_for_the_same_run():
    def loop(reward=1, actions=2):
        env = Loop()
        env.reward, env.action_space = reward, spaces.Discrete(actions)
        return env

    train(loop, max_episode_steps=5)
    with pytest.raises(drl.UserError, match="different run"):
        train(lambda: loop(reward=100), max_episode_steps=5)
    with pytest.raises(drl.UserError, match="other observations or rewards"):
        drl.resume("run", lambda: loop(actions=3))
    with pytest.raises(drl.UserError, match="resolved for"):
        drl.train("run/config.toml", "pong", out="other")


def test_options_equal_themselves_after_saving():
    for _ in range(2):
        assert train("FrozenLake-v1", env_options={"reward_schedule": (1, 0, 0)}).steps >= 600


def test_two_processes_cannot_share_a_folder():
    train()
    with RunFolder("run").locked(), pytest.raises(drl.UserError, match="Another process"):
        drl.resume("run", steps=900)


def test_free_disk_is_checked_at_the_start(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(drl.UserError, match="GB is free"):
        train()
    assert not Path("run").exists()


def test_function_envs_are_told_apart_by_their_lambdas_and_arrays():
    def scaled(factor):
        return lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)

    def aimed(goal):
        def make():
            env = Loop()
            env.goal = goal
            return env

        return make

    envs = [scaled(1), scaled(100), aimed(np.zeros(2)), aimed(np.ones(2)), aimed([1, 2]), aimed([1, 3])]
    assert len({find_env(env).name for env in envs}) == 6
    assert find_env(scaled(1)).name == find_env(envs[0]).name
