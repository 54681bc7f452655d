"""A run's events, and what a callback may do with them."""

import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import SMALL, assert_same_state, curve, saved_loop, train

import drl
from drl.nets import Encoder
from drl.training import monitor, trainer

FAMILIES = ["dqn", "ppo", "sarsa"]
OFTEN = {"log.every_steps": 100, "eval.every_steps": 200, "eval.episodes": 1}


class Levels(gym.Env):
    """What its methods change outlives a reset, and is in a list, which a checkpoint does not hold."""

    observation_space, action_space = gym.spaces.Box(-100, 100, (2,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.levels, self.info = [0.0], dict.fromkeys(["is_success", "level", "path"])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(4, 12))
        return self.observe(), {}

    def observe(self):
        return np.array([self.left, self.levels[-1]], np.float32)

    def step(self, action):
        self.left -= 1
        self.info.update(is_success=bool(action), level=np.float32(self.levels[-1]), path=(np.arange(2), "end"))
        return self.observe(), action * (1 + self.levels[-1]), self.left == 0, False, self.info

    def climb(self, by, noise=0.0):
        self.levels.append(self.levels[-1] + by + noise * (self.np_random.random() + np.random.rand()))
        return self.levels[-1]

    def lock(self):
        return threading.Lock()


def levels():
    return gym.wrappers.TimeLimit(Levels(), 50)


def quick(recipe="dqn", env=levels, set=None, **settings):
    if recipe != "sarsa":
        return train(env, recipe, OFTEN | (set or {}), **{"num_envs": 2} | settings)
    defaults = {"steps": 600, "out": "run", "quiet": True, "num_envs": 2}
    return drl.train(recipe, env, set=OFTEN | (set or {}), **defaults | settings)


def described(events):
    return [
        (event.steps, {tag: x for tag, x in event.metrics.items() if "speed" not in tag}, repr(event.episodes))
        for event in events
    ]


def stop_at(steps):
    def callback(event):
        if event.steps >= steps:
            event.stop()

    return callback


def test_events_carry_the_curves_and_the_episodes():
    events = []
    run = quick(steps=450, num_envs=1, callback=[lambda event: event.log("mine/x", torch.tensor(0.3)), events.append])
    assert [event.steps for event in events] == [100, 200, 300, 400, 450]
    assert [event.steps for event in events if "eval/return" in event.metrics] == [200, 400, 450]
    assert events[-1].metrics["eval/return"] == run.score
    assert set(events[-1].metrics) == set(run.history)
    episodes = [episode for event in events for episode in event.episodes]
    assert [episode.score for episode in episodes] == run.history["episode/return"][1].tolist()
    assert [episode.info["is_success"] for episode in episodes] == run.history["info/is_success"][1].tolist()
    assert events[0].metrics["episode/length"] == np.mean([episode.length for episode in events[0].episodes])
    assert 0 < events[0].metrics["info/is_success"] < 1
    assert [column.tolist() for column in run.history["mine/x"]] == [[100, 200, 300, 400, 450], [0.3] * 5]


@pytest.mark.parametrize("recipe", FAMILIES)
def test_events_are_the_same_whatever_interrupts_the_run(recipe, monkeypatch):
    whole, split = [], []
    quick(recipe, out="whole", callback=whole.append)
    monkeypatch.setattr(monitor, "_LONGEST_SILENCE_SECONDS", -1)
    settings = {"checkpoint.every_steps": 130}
    assert quick(recipe, callback=[split.append, stop_at(100)], set=settings).steps < 110

    def fail(event):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        drl.resume("run", levels, callback=[split.append, fail], quiet=True)
    assert saved_loop("run")["steps"] == split[-1].steps

    step, calls = Levels.step, iter(range(10**6))

    def breaking_step(env, action):
        if len(split) == 3 and next(calls) == 51:
            raise ConnectionError
        return step(env, action)

    monkeypatch.setattr(Levels, "step", breaking_step)
    with pytest.raises(ConnectionError):
        drl.resume("run", levels, callback=split.append, quiet=True)
    assert split[-1].steps + 10 < saved_loop("run")["steps"] < 400
    monkeypatch.setattr(Levels, "step", step)
    drl.resume("run", levels, callback=split.append, quiet=True)
    assert described(split) == described(whole)
    assert_same_state("whole", "run")


def test_a_callback_that_draws_numbers_and_uses_the_policy_changes_nothing():
    class Noisy(Encoder):
        features = 2

        def __init__(self, space):
            super().__init__()

        def forward(self, observations):
            return observations + torch.rand(2) + np.random.rand() + random.random()

    def meddle(event):
        random.random(), np.random.rand(), torch.rand(1)
        drl.evaluate(event.policy, levels, episodes=1)
        torch.set_grad_enabled(False)
        next(event.policy.network.parameters()).zero_()

    quick(steps=300, network=Noisy, out="plain")
    quick(steps=300, network=Noisy, callback=meddle)
    assert_same_state("plain", "run")


@pytest.mark.parametrize("recipe", ["dqn", "sarsa"])
def test_a_policy_stays_as_it_was(recipe):
    events, policies = [], []
    keeping = {"checkpoint.keep_every_steps": 200}
    run = quick(recipe, num_envs=1, set=keeping, callback=events.append)
    quick(recipe, num_envs=1, out="other", callback=lambda event: policies.append(event.policy))
    files = sorted((run.path / "policies").iterdir())
    assert [drl.load(file).steps for file in files] == [200, 400, 600]

    def values(policies):
        return [policy.q_values(np.array([1.0, 0.0])).tolist() for policy in policies]

    kept = values(map(drl.load, files))
    assert kept == values(policies[1::2]) == values(event.policy for event in events[1::2])
    assert kept[0] != kept[1] != kept[2]
    with pytest.raises(drl.UserError, match="moved on from step 100"):
        events[0].stop()


def test_weights_are_copied_only_for_events_that_are_kept_and_only_up_to_a_limit(monkeypatch):
    copies, events, to_tree = [], [], drl.Policy.to_tree
    monkeypatch.setattr(drl.Policy, "to_tree", lambda policy: copies.append(policy.steps) or to_tree(policy))
    quick("sarsa", set={"eval.episodes": 0, "eval.every_steps": 0}, callback=lambda event: None)
    assert copies == [600]
    monkeypatch.setattr(trainer, "_KEPT_EVENT_BYTES", 1)
    quick("sarsa", out="kept", callback=events.append)
    assert events[0].policy.steps == 100
    with pytest.raises(drl.UserError, match=r"event\.policy inside the callback"):
        _ = events[1].policy


def curriculum(event):
    if event.steps < 110 or 1400 <= event.steps < 2510:
        assert min(event.call_envs("climb", 1, noise=0.5)) > 1


@pytest.mark.parametrize(("recipe", "steps"), [("dqn", 400), ("ppo", 400), ("sarsa", 2500)])
def test_a_resume_repeats_the_calls_without_the_callback(recipe, steps, capsys):
    """Some calls are older than the journal, and the last comes at the very step of the checkpoint."""

    def last_call(event):
        if steps <= event.steps < steps + 10:
            event.call_envs("climb", by=np.float32(2))

    whole = quick(recipe, steps=steps + 200, out="whole", callback=[curriculum, last_call])
    assert whole.history["info/level"][1][-1] > 3
    quick(recipe, steps=steps + 200, callback=[curriculum, last_call, stop_at(steps)])
    drl.resume("run", levels)
    assert "not deterministic" not in capsys.readouterr().err
    assert curve("run", "info/level") == curve("whole", "info/level")
    assert_same_state("whole", "run")


def test_worker_processes_get_the_same_calls_and_survive_failed_ones():
    def callback(event):
        curriculum(event)
        with pytest.raises(drl.UserError, match="have a method 'fall'"):
            event.call_envs("fall")
        with pytest.raises(Exception, match="missing 1 required"):
            event.call_envs("climb")

    def lose_a_result(event):
        with pytest.raises(drl.UserError, match="cannot leave its worker"):
            event.call_envs("lock")

    here, there = [], []
    quick(steps=300, out="here", callback=[callback, here.append])
    quick(steps=300, set={"machine.env_processes": 1}, callback=[callback, lose_a_result, there.append])
    assert described(here) == described(there)


def test_a3c_calls_every_environment_and_again_when_it_resumes():
    def climb_once(event):
        assert event.call_envs("climb", 3) == [3, 3]
        event.stop()

    events = []
    quick("a3c", steps=700, set={"a3c.workers": 1}, callback=climb_once)
    drl.resume("run", levels, callback=events.append, quiet=True)
    assert {episode.info["level"] for event in events for episode in event.episodes} == {3}


def test_calls_that_cannot_be_repeated_are_refused():
    def callback(event):
        for call, message in {
            ("reset",): "cannot call reset",
            ("climb", print): "cannot save a builtin",
            ("levels", 2): "set_wrapper_attr",
        }.items():
            with pytest.raises(drl.UserError, match=message):
                event.call_envs(*call)
        for tag, value in (("episode/return", 1), (3, 1), ("x", "3"), ("x", np.ones(2)), ("x", None)):
            with pytest.raises(drl.UserError, match=r"event\.log takes"):
                event.log(tag, value)
        event.call_envs("set_wrapper_attr", "levels", [7])
        assert event.call_envs("levels") == [[7], [7]]

    assert quick(steps=20, callback=callback).steps >= 20
    with pytest.raises(drl.UserError, match="emulators with no methods"):
        train("pong", steps=4, num_envs=1, out="pong", set={"eval.episodes": 0}, callback=lambda e: e.call_envs("x"))


def test_a_stopped_run_is_finished_for_its_own_callback_only(capsys):
    run = quick("sarsa", callback=stop_at(300))
    assert (run.steps, drl.load(run).score) == (300, run.score) != (300, None)
    assert drl.report(run, "report").scores[0]["score"] == run.score
    assert quick("sarsa", callback=stop_at(300), quiet=False) == run
    assert "where its callback stopped it" in capsys.readouterr().err
    assert drl.resume(run, levels, callback=stop_at(400), quiet=True).steps == 400
    assert quick("sarsa").steps == 600


def test_the_habits_of_other_libraries_get_an_answer(caplog):
    class CheckpointCallback:
        def _on_step(self):
            return True

    async def waiting(event):
        pass

    mistakes = [
        (CheckpointCallback(), "Stable-Baselines3"),
        (lambda local_names, global_names: True, "missing a required"),
        ([print, "wandb"], "given 'wandb'"),
        (Levels, "is a class"),
        (waiting, "never run"),
    ]
    for callback, message in mistakes:
        with pytest.raises(drl.UserError, match=message):
            drl.train("dqn", "CartPole-v1", set=SMALL, callback=callback)
    assert quick("sarsa", callback=lambda event: False).steps == 600
    assert caplog.text.count("call event.stop()") == 1


def test_odd_infos_are_skipped_and_the_tags_are_limited(caplog):
    class Odd(Levels):
        def step(self, action):
            *outcome, _ = super().step(action)
            info = {"nan": np.nan, "huge": 10**400, "text": "3", "none": None, "vector": np.ones(3), "env": self}
            info |= {"one": np.ones(1), "tensor": torch.tensor(2), 7: np.True_, "cost": {"fuel": 0.5}}
            info["loop"] = loop = []
            loop.append(loop)
            return *outcome, info | {f"n{i}": i for i in range(120)}

    events = []
    run = quick("sarsa", Odd, steps=100, set={"log.episode_gap_steps": 0}, callback=events.append)
    tags = [tag for tag in run.history if tag.startswith("info/")]
    assert len(tags) == monitor.MOST_INFO_TAGS
    assert {tag for tag in tags if not tag[6:].isdigit()} == {"info/one", "info/tensor", "info/7", "info/cost/fuel"}
    assert (events[0].metrics["info/cost/fuel"], events[0].episodes[0].info["text"]) == (0.5, "3")
    assert caplog.text.count("left out") == 1
