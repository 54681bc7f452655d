import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support import curve, python, saved_loop, train
from toy_envs import FakeAle

import drl
from drl.envs import AtariEnv, AtariVector, find_env
from drl.envs.ale import atari
from drl.envs.vector import NO_SEED
from drl.memory import FrameStack


@pytest.fixture
def fake_atari(monkeypatch):
    monkeypatch.setattr(atari, "AtariVectorEnv", FakeAle)


def ale_info(envs):
    """A reset of no environment changes nothing, and reports the emulators' counters."""
    return envs._ale.reset(options={"reset_mask": np.zeros(envs.num_envs, bool)})[1]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("pong", "ALE/Pong-v5"),
        ("Pong", "ALE/Pong-v5"),
        ("ALE/Pong-v5", "ALE/Pong-v5"),
        ("ale_py:ALE/Pong-v5", "ALE/Pong-v5"),
        ("PongNoFrameskip-v0", "ALE/Pong-v5"),
        ("space-invaders", "ALE/SpaceInvaders-v5"),
        ("Ms. Pac-Man", "ALE/MsPacman-v5"),
        ("PongNoFrameskip-v4", "PongNoFrameskip-v4"),
        ("Pong-v4", "PongNoFrameskip-v4"),
        ("PongDeterministic-v4", "PongNoFrameskip-v4"),
    ],
)
def test_every_spelling_advances_four_frames_a_step(spelling, name):
    source = find_env(spelling)
    assert (source.name, source.protocol) == (name, "sticky" if name.endswith("v5") else "classic")
    envs = source.vector(1)
    envs.reset([3])
    before = ale_info(envs)["episode_frame_number"][0]
    assert before <= (0 if source.protocol == "sticky" else 30)
    for _ in range(5):
        envs.step([0])
    assert ale_info(envs)["episode_frame_number"][0] == before + 20


def test_only_the_sticky_protocol_repeats_actions():
    def last_frames(protocol):
        envs = AtariVector("pong", 8, protocol=protocol)
        envs.reset(range(8))
        no_ops = ale_info(envs)["episode_frame_number"]
        for action in [2, 3] * 20:
            step = envs.step([action] * 8)
        return no_ops, step.observation

    no_ops, frames = last_frames("sticky")
    assert not no_ops.any()
    assert len({frame.tobytes() for frame in frames}) > 1
    no_ops, frames = last_frames("classic")
    assert len(set(no_ops)) > 1
    assert len({(n, frame.tobytes()) for n, frame in zip(no_ops, frames, strict=True)}) == len(set(no_ops))


def test_classic_breakout_presses_fire_and_reports_lost_lives():
    envs = AtariVector("breakout", 1, protocol="classic")
    steps = [envs.reset([0])]
    while not steps[-1].last[0] and len(steps) < 1000:
        steps.append(envs.step([0]))
    assert steps[-1].terminated[0]
    assert sum(step.life_lost[0] for step in steps) == 4
    assert sum(step.action[0] == 1 for step in steps) == 5


def test_sticky_breakout_waits_for_fire_and_is_cut_at_the_limit():
    envs = AtariVector("breakout", 1, max_episode_steps=200)
    envs.reset([0])
    steps = [envs.step([0]) for _ in range(201)]
    assert [step.length[0] for step in steps if step.truncated[0]] == [200]
    assert steps[-1].first[0]
    assert not any(step.terminated[0] or step.life_lost[0] for step in steps)


def test_make_env_shows_what_training_sees():
    env, envs = drl.make_env("breakout", max_episode_steps=12), AtariVector("breakout", 1, max_episode_steps=12)
    stack = FrameStack(1, (1, 84, 84))
    observation, _ = env.reset(seed=5)
    step = envs.reset(np.random.default_rng(5).integers(2**31, size=1))
    for action in [1, 2, 2, 3] * 5:
        assert np.array_equal(
            stack.push(torch.from_numpy(step.observation), torch.from_numpy(step.first))[0], observation
        )
        observation = env.reset()[0] if step.last[0] else env.step(action)[0]
        step = envs.step([action])
    assert env.observation_space.contains(observation)
    assert drl.make_env("breakout", full_action_space=True).action_space.n == 18


def test_the_single_game_passes_gymnasiums_checker():
    check_env(AtariEnv("pong"), skip_render_check=True)


def test_make_env_renders_atari_in_colour_when_asked():
    env, plain = (drl.make_env("pong", render_mode=mode, frame_stack=2) for mode in ("rgb_array", None))
    assert (env.render_mode, plain.render_mode) == ("rgb_array", None)
    assert np.array_equal(env.reset(seed=0)[0], plain.reset(seed=0)[0])
    assert np.array_equal(env.step(2)[0], plain.step(2)[0])
    frame = env.render()
    assert (frame.shape, frame.dtype, plain.render()) == ((210, 160, 3), np.uint8, None)
    assert np.ptp(frame, axis=2).max() > 100
    with pytest.raises(drl.UserError, match="HumanRendering"):
        drl.make_env("pong", render_mode="human")
    assert drl.make_env("FrozenLake-v1", render_mode="ansi").render_mode == "ansi"


@pytest.mark.usefixtures("fake_atari")
@pytest.mark.parametrize("env", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_scores_are_real_and_of_whole_games(env):
    run = train(env, num_envs=3, steps=300, set={"eval.epsilon": 1})
    assert {score for _, score in curve(run, "episode/return") + curve(run, "eval/return")} == {105}
    summary = json.loads(Path("run/summary.json").read_text())
    assert run.score == summary["score"] == summary["training_score"] == drl.evaluate(run, episodes=2).mean == 105

    stored = saved_loop(run)["replay"]["blocks"]["0"].read()
    assert set(stored["reward"]) == {0, 1}  # clipped for learning
    endings_per_game = stored["terminal"].sum() / len(curve(run, "episode/return"))
    assert round(endings_per_game) == (3 if summary["protocol"] == "classic" else 1)


@pytest.mark.usefixtures("fake_atari")
def test_a_policy_that_never_fires_is_capped_and_counted():
    policy = drl.load(train("breakout", steps=20, max_episode_steps=50))
    policy.network.head.bias.data[0] = 1e6
    result = drl.evaluate(policy, episodes=3, epsilon=0)
    assert (result.returns, result.lengths, result.capped) == ([0] * 3, [50] * 3, 3)
    assert str(result).endswith("(sticky protocol); 3 reached the step limit")


@pytest.mark.parametrize("game", ["combat", "joust", "warlords", "maze_craze", "ALE/Combat-v5", "nonesuch"])
def test_roms_that_would_end_the_process_are_refused(game):
    with pytest.raises(drl.UserError, match="no environment or file called"):
        train(game)
    with pytest.raises(ValueError, match="one-player"):
        AtariVector(game, 1)


def test_calls_that_would_hang_or_crash_ale_raise():
    for options in ({"num_envs": 0}, {"num_envs": 1, "threads": 0}, {"num_envs": 1, "max_episode_steps": 0}):
        with pytest.raises(ValueError, match="need 1 to"):
            AtariVector("pong", **options)
    envs = AtariVector("pong", 2)
    with pytest.raises(RuntimeError, match="without send"):
        envs.recv()
    with pytest.raises(RuntimeError, match="must be reset"):
        envs.send([0, 0])
    for seeds in ([0], [0, 2**31], [-2, 0]):
        with pytest.raises(ValueError, match="seeds must be"):
            envs.reset(seeds)
    opening = envs.reset([0, 1])
    for actions in ([0, 6], [-1, 0], [0], [0.5, 1]):
        with pytest.raises(ValueError, match="actions must be"):
            envs.send(actions)
    envs.send([0, 0])
    with pytest.raises(RuntimeError, match="twice"):
        envs.send([0, 0])
    assert np.array_equal(envs.reset([0, 1]).observation, opening.observation)  # not one call late
    envs.close()
    with pytest.raises(RuntimeError, match="closed"):
        envs.step([0, 0])


def test_reseeding_one_emulator_leaves_the_others_alone():
    plain, reseeded = (AtariVector("pong", 2, max_episode_steps=6) for _ in range(2))
    for envs in (plain, reseeded):
        envs.reset([1, 2])
    for turn in range(16):
        reseeded.send([2, 2], np.array([turn if turn in (5, 6) else NO_SEED, NO_SEED]))
        for ours, theirs in zip(reseeded.recv(), plain.step([2, 2]), strict=True):
            assert np.array_equal(ours[1], theirs[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_fork_raises_and_the_child_can_exit():
    result = python("""
import os, sys, drl
env = drl.make_env("pong")
env.reset(seed=0)
if os.fork() == 0:
    env.step(0)
os.wait()
env.step(0)
""")
    assert result.returncode == 0
    assert "do not survive fork" in result.stderr
