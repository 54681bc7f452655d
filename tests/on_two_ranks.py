"""What test_ranks.py has torchrun run on two nodes. Starting processes is slow, so one start makes all the checks."""

import os
import signal
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import as_bytes, assert_same_state, curve, saved_loop, train

import drl
from drl.algorithms import DQNAlgorithm
from drl.cli import training
from drl.core.errors import UserError
from drl.core.records import Transitions
from drl.envs import ResumableEnvs
from drl.experiments.request import Request
from drl.memory.sequences import draw_sequences
from drl.runtime import process_groups, ranks
from drl.training.saving import Saver

RANK = ranks.launch().rank
CPU = torch.device("cpu")
CONSTANT_RATE = {"horizon_steps": 600, "optimizer.learning_rate": 1e-3}


class Faulty(gym.Wrapper):
    """On rank 1, it sends its process the signal that the environment variable FAULT names, once."""

    steps = 0

    def __init__(self, env):
        super().__init__(env)
        self.drawn_when_built = torch.rand(()).item()

    def step(self, action):
        self.steps += 1
        if RANK == 1 and self.steps == 100 and (name := os.environ.pop("FAULT", None)):
            Path(name).touch()
            signal.raise_signal(getattr(signal, name))
        return super().step(action)

    def rank(self):
        return RANK


def faulty():
    return Faulty(gym.make("CartPole-v1"))


class Unaveraged(DQNAlgorithm):
    def build_agent(self, spaces, device):
        agent = super().build_agent(spaces, device)

        def update(batch):
            agent.optimizer.step(agent.optimizer.gradients(agent.network.outputs(batch.observation)))

        agent.update = update
        return agent


def resolved(recipe, env, **settings):
    # With so large an epsilon Adam is nearly linear, so it neither hides a wrong scale nor magnifies rounding.
    optimizer = {"learning_rate": 0.1, "eps": 1.0}
    request = Request(recipe, [{"env": env, "model": {"hidden": [16]}, "optimizer": optimizer}, settings], ())
    return request.resolve(), request.source


def assert_same_change(change, team):
    """`change(rows)` is what learning from those rows of a pair does to a network's weights and statistics."""
    alone = change(slice(0, 2))
    with ranks.learning_with(team):
        together = change(slice(RANK, RANK + 1))
    assert alone.abs().max() > 1e-3 and not torch.allclose(change(slice(RANK, RANK + 1)), alone, atol=1e-4)
    torch.testing.assert_close(together, alone, atol=2e-5, rtol=1e-4)
    assert torch.equal(*team.gather(together))


def everything_in(network):
    return torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])


def rollouts_give_the_update_of_the_joined_batch(team):
    config, source = resolved("ppo", "CartPole-v1", rollout={"steps": 30, "epochs": 3, "minibatches": 1})

    def change(rows):
        agent = config.build_agent(source.spaces, CPU)
        agent.choose = lambda outputs, *_: np.ones(len(outputs), np.int64)  # episodes of 8 to 11 steps
        # Groups of unequal size give the ranks unequal numbers of rows.
        groups = [ResumableEnvs(source.vector(size), np.random.default_rng(size)) for size in (2, 3)[rows]]
        before = everything_in(agent.network)
        with closing(config.build_loop(agent, groups, capturable=True)) as loop:
            next(_ for _ in loop if loop.updates == 6)
        return everything_in(agent.network) - before

    assert_same_change(change, team)


def replays_give_the_update_of_the_joined_batch(team, recipe, env, optimizer=None):
    def change(rows):
        size = 8 * (rows.stop - rows.start)
        config, source = resolved(recipe, env, **{recipe: {"batch_size": 16}})
        config = config.share_of(RANK) if size == 8 else config
        agent, rng = config.build_agent(source.spaces, CPU), np.random.default_rng(0)
        agent.optimizer = optimizer(agent.network.parameters(), 0.1) if optimizer else agent.optimizer

        def draw(*shape):
            return torch.from_numpy(rng.normal(size=(2, 8, *shape)).astype(np.float32)[rows]).flatten(0, 1)

        before, shape, legal = everything_in(agent.network), source.spaces.shape, torch.ones(size, 2, dtype=bool)
        for _ in range(2):
            reward, never = 50 * draw(), np.zeros(size, bool)
            agent.observe(slice(0, size), reward.numpy(), never, never, 0)
            action = draw(1).tanh() if recipe == "sac" else (draw() > 0).long()
            batch = Transitions(3 + draw(*shape), action, reward, draw().sigmoid(), draw(*shape), legal, legal)
            agent.update(batch, **({"noise": draw(1), "actor_noise": draw(1)} if recipe == "sac" else {}))
        return everything_in(agent.network) - before

    assert_same_change(change, team)


def unequal_rollouts_give_equal_calls(team):
    """NCCL needs that, of the calls that are captured. Rank 1 has five times the steps of rank 0."""
    config, source = resolved("reinforce", "CartPole-v1", num_envs=2, rollout={"steps": 2, "minibatches": 3})
    agent, count, rng = config.build_agent(source.spaces, CPU), (2, 10)[RANK], np.random.default_rng(0)
    groups = [ResumableEnvs(source.vector(1), rng)]
    with closing(config.build_loop(agent, groups, capturable=True)) as loop, ranks.learning_with(team):
        sequences = draw_sequences(np.ones((count, 1), bool), np.zeros((count, 1, 4)), 2, 1, 3, True, rng)
        for drawn in (loop._draw_minibatches(count), sequences):
            minibatches = list(team.match_minibatches(drawn))
            shapes, other_shapes = team.gather([[array.shape for array in arrays] for arrays in minibatches])
            assert len(shapes) == 3 and shapes == other_shapes
            assert sorted(np.concatenate([rows[weights > 0] for rows, weights, *_ in minibatches])) == [*range(count)]
            assert np.mean(team.gather([weights.sum() for _, weights, *_ in minibatches]), 0) == pytest.approx(1)


def assert_same_weights(run):
    assert set(as_bytes(saved_loop(run)["ranks"]["1"]["agent"]["network"]).values()) == {"$rank 0"}  # to the last bit


def a_split_run_equals_a_whole_one(recipe, env, settings, steps=300):
    whole = train(env, recipe, CONSTANT_RATE | settings, out=f"{recipe}-whole", steps=steps)
    train(env, recipe, CONSTANT_RATE | settings, out=f"{recipe}-split", steps=steps - 120)
    split = drl.resume(f"{recipe}-split", steps=steps, quiet=True)
    assert whole.updates > 3 and (split.steps, split.score) == (whole.steps, whole.score)
    if RANK == 0:
        assert_same_state(whole, split)
        assert curve(whole, "episode/return") == curve(split, "episode/return")
        own = saved_loop(whole)
        other = own.pop("ranks")["1"]
        assert_same_weights(whole)
        assert (own["groups"]["0"]["seeds"] != other["groups"]["0"]["seeds"]).all()


def a_run_that_stopped_before_its_first_step_still_shares_init_from():
    signalling = mock.patch.object(Saver, "save_start", lambda _: signal.raise_signal(signal.SIGTERM))
    with signalling, pytest.raises(SystemExit):
        train(recipe="reinforce", init_from="reinforce-whole", out="tuned", steps=10)
    assert saved_loop("tuned")["steps"] == 0
    assert_same_weights(train(recipe="reinforce", init_from="reinforce-whole", out="tuned", steps=10))


def callbacks_see_the_whole_run():
    episodes, answers, draws = [], [], set()

    def callback(event):
        episodes.extend(event.episodes)
        answers.append(event.call_envs("rank"))
        draws.update(event.call_envs("drawn_when_built"))
        if event.steps > 400:
            event.stop()

    run = train(faulty, "ppo", {"log.every_steps": 100}, out="watched", steps=5000, callback=callback)
    assert 400 < run.steps < 600
    if RANK == 0:
        assert answers[0] == [0, 0, 1, 1] and len(draws) == 4
        ends = [episode.ended_at_step for episode in episodes]
        assert ends == sorted(set(ends)) and ends[-1] <= run.steps
        assert run.steps - 4 * 80 < sum(episode.length for episode in episodes) <= run.steps
    else:
        assert not answers


def mistakes_are_refused_on_every_rank():
    for recipe, settings, cause in [
        ("a3c", {}, "one process"),
        ("q-learning", {}, "one process"),
        ("ppo", {"num_envs": 3}, "num_envs must be a multiple of 2"),
        ("dqn", {"dqn.batch_size": 33}, "dqn.batch_size must be a multiple of 2"),
        ("a2c", {"rollout.steps": 1}, "rollout.steps must be at least 2"),
        ("dqn", {"seed": RANK}, "Rank 1 cannot start.*seed"),
        (("dqn", "no-such-recipe")[RANK], {}, "Rank 1 cannot start.*no-such-recipe"),
        (("no-such-recipe", "dqn")[RANK], {}, "no-such-recipe"),
    ]:
        with pytest.raises(UserError, match=cause):
            drl.train(recipe, "CartPole-v1", set=settings, out="refused")
    assert not Path("refused").exists()
    with pytest.raises(UserError, match="networks differ"):
        train(recipe=Unaveraged, out="unaveraged")
    with pytest.raises(ZeroDivisionError):
        train(callback=lambda event: 1 / 0, out="watched-badly", steps=10)


def a_machine_reports_a_mistake_once():
    with mock.patch.dict(os.environ, LOCAL_RANK=str(RANK)), pytest.raises((UserError, SystemExit)[RANK]):
        training.train("no-such-recipe")


def train_with_fault(out, fault=None):
    os.environ.update({"FAULT": fault} if fault and not Path(fault).exists() else {})
    return train(faulty, set={"checkpoint.every_steps": 150, "num_envs": 4, "dqn.update_every_steps": 16}, out=out)


def a_signal_to_one_rank_saves_all():
    with pytest.raises(SystemExit):
        train_with_fault("signalled", "SIGUSR1")
    assert 350 < saved_loop("signalled")["steps"] < 450  # past the checkpoint at 300
    train_with_fault("signalled")


if __name__ == "__main__":
    process_groups._SILENCE = timedelta(hours=1)  # a busy machine must not pass for one that is lost
    if not Path("SIGKILL").exists():
        with process_groups.joining(ranks.launch()) as team:
            unequal_rollouts_give_equal_calls(team)
            rollouts_give_the_update_of_the_joined_batch(team)
            replays_give_the_update_of_the_joined_batch(team, "dqn", "CartPole-v1")
            replays_give_the_update_of_the_joined_batch(team, "dqn", "CartPole-v1", torch.optim.SGD)
            replays_give_the_update_of_the_joined_batch(team, "sac", "Pendulum-v1")
        a_split_run_equals_a_whole_one("rainbow", "CartPole-v1", {"dqn.update_every_steps": 16, "replay.capacity": 200})
        a_split_run_equals_a_whole_one("sac", "Pendulum-v1", {"sac.update_every_steps": 16, "max_episode_steps": 20})
        a_split_run_equals_a_whole_one("reinforce", "CartPole-v1", {}, steps=600)
        a_split_run_equals_a_whole_one("pqn", "CartPole-v1", {"model.recurrent": "gru"})
        a_run_that_stopped_before_its_first_step_still_shares_init_from()
        callbacks_see_the_whole_run()
        mistakes_are_refused_on_every_rank()
        a_machine_reports_a_mistake_once()
        train_with_fault("unbroken")
        a_signal_to_one_rank_saves_all()
    train_with_fault("killed", "SIGKILL")
