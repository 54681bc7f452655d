"""Evaluating on emulators: the same games however they are played, and no time spent on waits."""

from contextlib import closing

import numpy as np
import pytest
from support import train
from toy_envs import FakeAle

import drl
from drl.envs import find_env
from drl.envs.ale import atari
from drl.policies.evaluation import Evaluator
from drl.policies.waiting import WaitDetector


def never_firing():
    policy = drl.load(train("breakout", steps=4, num_envs=1, max_episode_steps=4, set={"eval.episodes": 1}))
    policy.actions = lambda observations, *_: np.zeros(len(observations), np.int64)
    return policy


@pytest.fixture
def idler(monkeypatch):
    monkeypatch.setattr(atari, "AtariVectorEnv", FakeAle)
    return never_firing()


def play(policy, limit, episodes, epsilon, *, cores=1, parallel=16, skip=True, **options):
    source = find_env("breakout", max_episode_steps=limit)
    source.waits_for_player &= skip
    with closing(Evaluator(source, cores, parallel)) as evaluator:
        return evaluator.evaluate(policy, episodes, 0, epsilon, **options)


def test_skipping_waits_changes_no_score_or_length(idler):
    skipping, whole = (play(idler, 1500, 4, 0.005, skip=skip) for skip in (True, False))
    assert (skipping.returns, skipping.lengths, skipping.capped) == (whole.returns, whole.lengths, whole.capped)
    assert 0 < skipping.capped < 4
    assert skipping.skipped_steps > whole.skipped_steps == 0


def test_a_wait_that_nothing_can_end_is_counted_in_full_and_not_played(idler):
    result = play(idler, None, 3, 0)
    assert (result.returns, result.lengths, result.capped) == ([0] * 3, [27_000] * 3, 3)
    assert sum(result.lengths) - result.skipped_steps < 3 * 200


def test_the_games_do_not_depend_on_how_they_are_batched_or_on_filming(idler):
    first, *others = (
        play(idler, 900, 3, 0.01, **how) for how in ({}, {"cores": 2, "parallel": 2}, {"watch": lambda *_: None})
    )
    assert others == [first, first]
    assert len(set(first.lengths)) > 1


def test_real_breakout_serves_alike_after_a_skipped_wait():
    policy = never_firing()
    source = find_env("BreakoutNoFrameskip-v4", max_episode_steps=1200)  # no sticky actions, so no other randomness

    def pictures(skip):
        source.waits_for_player, seen = skip, {}

        def note(episode, env):
            env.unwrapped._game._fire = None  # leave FIRE to the random actions
            seen[episode.length] = episode.observation.tobytes()

        Evaluator(source, 1).evaluate(policy, 1, 0, 0.006, watch=note)
        return seen

    skipping, whole = pictures(True), pictures(False)
    assert len(skipping) < len(whole) - 100
    assert len(set(skipping.values())) > 30
    assert skipping.items() <= whole.items()


@pytest.mark.parametrize(
    ("action", "reward", "picture", "waits"),
    [
        (lambda t: 0, lambda t: 0, lambda t: t // 8 % 2, True),
        (lambda t: t % 2, lambda t: 0, lambda t: 0, False),
        (lambda t: 0, lambda t: t % 100 == 0, lambda t: 0, False),
        (lambda t: 0, lambda t: 0, lambda t: t // 100, False),
    ],
    ids=["blinking", "changing actions", "rewards", "a slow clock"],
)
def test_only_a_repeating_picture_with_one_action_and_no_reward_is_a_wait(action, reward, picture, waits):
    detector = WaitDetector()
    assert any(detector.is_waiting(action(t), reward(t), np.array([picture(t)])) for t in range(500)) == waits


def test_games_with_hidden_timers_are_played_in_full():
    assert not find_env("hangman").waits_for_player
