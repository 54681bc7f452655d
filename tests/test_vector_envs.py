"""Gymnasium's vector environments, in each autoreset mode, against a twin that steps single environments."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from support import assert_same_state, train
from toy_envs import Loop

import drl
from drl.envs import ResumableEnvs, find_env

MODES = NEXT, SAME, DISABLED = list(AutoresetMode)
SIZE = 3


class Counting(gym.Env):
    """Shows (tag, episode, step). Episodes last 1 to 4 steps, and every other one is truncated."""

    observation_space, action_space = spaces.Box(0, np.inf, (3,)), spaces.Discrete(3, start=1)

    def __init__(self, tag):
        self.tag, self.episode, self.time, self.bonus = tag, -1, 0, 0

    def reset(self, *, seed=None, options=None):
        assert not options
        self.episode, self.time = self.episode + 1, 0
        return self.observe()

    def observe(self):
        self.mask = np.arange(3) != (self.tag + self.episode + self.time) % 3
        return np.float32([self.tag, self.episode, self.time]), {"action_mask": self.mask, "time": self.time}

    def step(self, action):
        assert self.mask[action - 1]
        self.time += 1
        (observation, info), ends = self.observe(), self.time > (self.tag + self.episode) % 4
        return (
            observation,
            float(action + self.bonus),
            ends and not self.episode % 2,
            ends and self.episode % 2 > 0,
            info,
        )


class Native(gym.vector.VectorEnv):
    """A user's own: it stacks nothing like Gymnasium's, and resets single members only in the Disabled mode."""

    num_envs = SIZE
    single_observation_space, single_action_space = Counting.observation_space, Counting.action_space

    def __init__(self, mode):
        self.metadata, self.mode = {"autoreset_mode": mode}, mode
        self.games, self.ended = [Counting(tag) for tag in range(SIZE)], np.zeros(SIZE, bool)

    def action_masks(self):
        return np.array([game.mask for game in self.games])

    def observe(self):
        return np.array([game.observe()[0] for game in self.games])

    def reset(self, *, seed=None, options=None):
        for index in np.flatnonzero(options["reset_mask"]) if self.mode == DISABLED and options else range(SIZE):
            self.ended[index] = not self.games[index].reset()
        return self.observe(), {}

    def step(self, actions):
        rows = [
            (game.reset()[0], 0, False, False) if ended else game.step(action)[:4]
            for game, action, ended in zip(self.games, actions, self.ended, strict=True)
        ]
        _, rewards, terminated, truncated = map(np.array, zip(*rows, strict=True))
        self.ended, infos = terminated | truncated, {"time": np.array([game.time for game in self.games])}
        if self.mode == SAME:
            infos |= {"final_obs": self.observe(), "final_info": infos | {"action_mask": self.action_masks()}}
            for index in np.flatnonzero(self.ended):
                self.ended[index] = not self.games[index].reset()
        return self.observe(), rewards, terminated, truncated, infos


def members(mode, kind=SyncVectorEnv, make=Counting):
    return kind([lambda tag=tag: make(tag) for tag in range(SIZE)], autoreset_mode=mode)


def recorded(mode):
    return wrappers.TransformReward(wrappers.RecordEpisodeStatistics(members(mode)), lambda rewards: rewards / 2)


def choice(observation, mask):
    return np.flatnonzero(mask)[int(observation.sum()) % 2]


def episodes_seen(source, turns=40, reseed_steps=1000):
    """By (tag, episode): every row that a trainer would learn from, and then the score and the final info's time."""
    seen, under_way = {}, {}
    with closing(ResumableEnvs(source.vector(SIZE), np.random.default_rng(0), reseed_steps)) as group:
        for _ in range(turns):
            expected_steps, step = group.steps_under_way, group.recv()
            assert expected_steps == np.count_nonzero(~step.first)
            for lane, row in enumerate(zip(step.observation.tolist(), step.mask.tolist(), strict=True)):
                if step.first[lane]:
                    assert not (step.reward[lane] or step.last[lane])
                    under_way[lane] = [row]
                    continue
                under_way[lane].append((*row, step.action[lane], step.reward[lane], step.terminated[lane]))
                if step.last[lane]:
                    seen[tuple(row[0][:2])] = [*under_way[lane], step.score[lane], group.envs.final_infos[lane]["time"]]
            group.send(np.array(list(map(choice, step.observation, step.mask))))
    return seen


def twins_episode(tag, episode, limit=99, scale=1):
    env = Counting(int(tag))
    env.episode = int(episode) - 1
    observation, score, last = env.reset()[0], 0, False
    rows = [(observation.tolist(), env.mask.tolist())]
    while not last and env.time < limit:
        observation, reward, terminated, truncated, _ = env.step((action := choice(observation, env.mask)) + 1)
        rows.append((observation.tolist(), env.mask.tolist(), action, reward * scale, terminated))
        score, last = score + reward, terminated or truncated
    return [*rows, score, env.time]


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("make", [members, Native, recorded, lambda mode: wrappers.DictInfoToList(members(mode))])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_transitions_of_single_environments(mode, make, limit):
    seen = episodes_seen(find_env(lambda: make(mode), max_episode_steps=limit))
    assert seen == {key: twins_episode(*key, limit or 99, 0.5 if make is recorded else 1) for key in seen}
    assert seen.keys() >= {(tag, episode) for tag in range(SIZE) for episode in range(8)}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", MODES)
def test_members_in_other_processes(mode):
    with closing(members(mode, AsyncVectorEnv)) as vector:
        seen = episodes_seen(find_env(vector))
    assert seen == {key: twins_episode(*key) for key in seen}
    assert len(seen) > 24


@pytest.mark.parametrize("mode", MODES)
def test_reseeding_waits_for_whole_episodes(mode):
    seen = episodes_seen(find_env(lambda: Native(mode)), turns=60, reseed_steps=6)
    assert seen == {key: twins_episode(*key) for key in seen}
    assert len(seen) > 24


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_no_member_idles_while_a_long_episode_holds_up_the_new_seed(mode):
    """Blank rows would take the place of experience in a replay."""

    def uneven():
        games = [partial(gym.make, "MountainCar-v0", max_episode_steps=limit) for limit in (3, 3, 50)]
        return SyncVectorEnv(games, autoreset_mode=mode)

    steps, lengths = 0, set()
    with closing(ResumableEnvs(find_env(uneven).vector(SIZE), np.random.default_rng(0), 1)) as group:
        first_seeds = group.state_dict()["seeds"]
        for _ in range(110):
            steps, step = steps + group.steps_under_way, group.recv()
            lengths |= set(step.length[step.last].tolist())
            group.send(group.envs.idle_actions())
        assert (group.state_dict()["seeds"] != first_seeds).all()
    assert steps > 0.8 * 110 * SIZE
    assert lengths == {3, 50}


def test_the_mode_is_the_batchs_own_though_another_has_written_to_its_metadata():
    vector = members(SAME)
    vector.metadata["autoreset_mode"] = NEXT
    seen = episodes_seen(find_env(vector))
    assert seen == {key: twins_episode(*key) for key in seen}
    assert len(seen) > 24


def cartpoles(size=5, **options):
    return gym.make_vec("CartPole-v1", size, vectorization_mode="vector_entry_point", **options)


@pytest.mark.parametrize(
    ("make", "recipe", "reseed_steps"),
    [
        (cartpoles, "ppo", 10),
        (lambda: Native(SAME), "pqn", 1000),
        (lambda: members(SAME), "dqn", 10),
        (lambda: members(DISABLED), "reinforce", 10),
    ],
)
def test_a_split_run_is_exact(make, recipe, reseed_steps, capsys):
    def raise_bonus(event):
        if event.steps < 200:
            event.call_envs("set_wrapper_attr", "force_mag" if make is cartpoles else "bonus", 12.0)

    callback = None if recipe == "pqn" else raise_bonus
    changes = {"envs.reseed_steps": reseed_steps, "log.every_steps": 100}
    settings = {"horizon_steps": 400, "num_envs": None, "set": changes, "callback": callback, "quiet": False}
    for out, steps in [("whole", 400), ("split", 290), ("split", 400)]:
        train(make, recipe, out=out, steps=steps, **settings)
    assert_same_state("whole", "split")
    assert "not deterministic" not in "".join(capsys.readouterr())


def test_a_batch_that_does_not_repeat_says_so(capsys):
    def noisy():
        return wrappers.TransformObservation(cartpoles(), lambda batch: batch + np.random.default_rng().random())

    for steps in (60, 120):
        run = train(noisy, "ppo", steps=steps, horizon_steps=120, num_envs=None, quiet=False)
    assert "not deterministic" in "".join(capsys.readouterr())
    assert run.steps >= 120


def test_a_time_limit_is_no_death_in_the_same_step():
    def loops():
        return members(SAME, make=lambda tag: gym.wrappers.TimeLimit(Loop(), 2 + tag))

    run = train(loops, "dqn", steps=1500, gamma=0.9, set={"optimizer.learning_rate": 0.1, "dqn.target_sync_steps": 20})
    assert drl.load(run).value(0) == pytest.approx(10, abs=0.5)


def test_a_function_and_a_video_play_the_episodes_that_a_policy_does():
    def rendering():
        return gym.make_vec("FrozenLake-v1", 2, render_mode="rgb_array")

    policy = drl.load(drl.train("q-learning", rendering, steps=2000, out="run", quiet=True))
    together = drl.evaluate(policy, rendering, episodes=5)
    assert drl.evaluate(policy.act, rendering, episodes=5).lengths == together.lengths
    assert len(set(together.lengths)) > 2
    filmed = drl.watch(policy, "play.gif", env=rendering, episodes=2, max_steps=3)
    assert filmed.lengths == [min(3, length) for length in together.lengths[:2]]


def test_an_object_trains_itself_and_stays_open():
    vector = wrappers.RecordEpisodeStatistics(cartpoles(256))
    run = drl.train("ppo", vector, steps=5000, out="run", quiet=True)
    config = drl.load(run).config
    assert (config.num_envs, config.max_episode_steps) == (256, 500)
    assert (config.rollout.steps, config.rollout.epochs) == (16, 2)
    assert vector.episode_count == len(run.history["episode/return"][0]) > 0
    assert not vector.closed


class VecEnv:
    pass


class Undeclared(Native):
    def __init__(self):
        super().__init__(SAME)
        self.metadata = {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (VecEnv(), {}, "Stable-Baselines3 VecEnv"),
        (VecEnv, {}, "Stable-Baselines3 VecEnv"),
        (cartpoles, {"num_envs": 4}, "num_envs is 4, but the vector environment has 5"),
        (cartpoles, {"machine": {"env_processes": 2}}, "make it an AsyncVectorEnv"),
        (cartpoles, {"recipe": "sarsa"}, "one at a time"),
        (lambda: wrappers.NormalizeObservation(cartpoles()), {}, "NormalizeObservation adapts"),
        (lambda: wrappers.NormalizeReward(cartpoles()), {}, "NormalizeReward rescales"),
        (Undeclared, {}, "has no autoreset_mode"),
        ("CartPole-v1", {"num_envs": 1025}, "1,024 at most"),
    ],
)
def test_what_cannot_work_is_named(env, settings, message):
    with pytest.raises(drl.UserError, match=message):
        drl.train(**{"recipe": "ppo", "env": env, "steps": 50, "out": "run", "quiet": True} | settings)
